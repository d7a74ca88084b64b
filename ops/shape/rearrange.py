"""A launch that fills a tensor from chosen places in another, and with a filler where there is none."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import Arguments, Space, load_hook
from ..codegen.language import pdl_wait
from ..codegen.names import kernel_name
from ..fusion.epilogue import lower_epilogue
from ..fusion.pointwise import Tiling, tile_of
from ..ir.pointwise import Pointwise
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch

_TILE, _WIDEST = 2048, 64


class Source(NamedTuple):
    """The tensor that a rearrangement reads, and how to find each destination element in it."""

    tensor: Tensor
    coordinates: Mapping[str, Sequence[int]]
    locate: Any
    """A device function from `args`, a destination's coordinates and masks, and `sizes`, to the source's."""
    sizes: tuple[Any, ...]
    prologue: Sequence[Pointwise] = ()
    filler: float = 0


@triton.jit
def rearrange_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    SIZES: tl.constexpr,
    LOCATE: tl.constexpr,
    LOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Gather one tile from the places that LOCATE gives, and run the epilogue on it."""
    coords, masks, slots = tile_of(tl.program_id(0), args, G)
    pdl_wait(USE_PDL)
    there, exists = LOCATE(args, coords, masks, SIZES)
    EPILOGUE(args, (LOAD(args, there, exists),), coords, masks, slots)


def rearrange(source: Source, group: Group, blend: Pointwise, device: Device, scratch: Scratch) -> list[Launch]:
    """The launches that gather a source into a group's domain, and run `blend` and the group's epilogue on it.

    The columns are axis 1, and the rows are the other axes.
    """
    space = Space(group.domain, {"row": [0, *range(2, len(group.domain))], "column": [1]})
    rows, columns = space.extents
    block_columns = min(_WIDEST, triton.next_power_of_2(columns))
    block_rows = min(_TILE // block_columns, triton.next_power_of_2(rows))
    tiling = Tiling(space, block_rows, block_columns)
    return launch_rearrangement(source, group, blend, tiling, Arguments(), device, scratch)


def launch_rearrangement(
    source: Source,
    group: Group,
    blend: Pointwise,
    tiling: Tiling,
    arguments: Arguments,
    device: Device,
    scratch: Scratch,
) -> list[Launch]:
    """`rearrange`, over any tiles of any "row" and "column". `arguments` holds those that `source.locate` uses."""
    over = Space(source.tensor.shape, source.coordinates)
    load = load_hook("load", arguments, over, source.tensor, blend.x.data_type, source.prologue, source.filler)
    epilogue = lower_epilogue(group, arguments, tiling.space, tiling.bands, device, scratch, blend)
    constants = {
        "G": tiling.constants,
        "SIZES": source.sizes,
        "LOCATE": source.locate,
        "LOAD": load,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    name = kernel_name("rearrange", group, tiling.tile)
    main = Launch(rearrange_kernel, tiling.programs, (arguments.collected(),), constants, name=name)
    return [main, *epilogue.finishing]


def fill(destination: Tensor, source: Source, device: Device, scratch: Scratch) -> list[Launch]:
    """The launch that gathers a source into a tensor, with no epilogue."""
    group = Group(None, (), (destination,), destination.shape)
    return rearrange(source, group, Pointwise.blend(destination.data_type, destination), device, scratch)
