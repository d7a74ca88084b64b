"""A launch that fills a tensor from chosen places in another, and with zeros where there is none."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook
from ...codegen.language import pdl_wait
from ...fusion.epilogue import Band, lower_epilogue
from ...fusion.pointwise import Geometry
from ...ir.pointwise import Pointwise
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch

_TILE, _WIDEST = 2048, 64


class Source(NamedTuple):
    tensor: Tensor
    coordinates: Mapping[str, Sequence[int]]
    locate: Any
    """A device function from a destination's row and column, their masks and `sizes`, to coordinates and masks."""
    sizes: tuple[Any, ...]
    prologue: Sequence[Pointwise] = ()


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
    slots = (tl.program_id(0).to(tl.int64 if G.wide else tl.int32) // G.column_tiles, tl.program_id(0) % G.column_tiles)
    row = (slots[0] * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    column = (slots[1] * G.block_columns + tl.arange(0, G.block_columns))[None, :]
    masks = (row < G.rows, column < G.columns)
    there, exists = LOCATE(row, column, masks, SIZES)
    pdl_wait(USE_PDL)
    EPILOGUE(args, (LOAD(args, there, exists),), (row, column), masks, slots)


def rearrange(source: Source, group: Group, blend: Pointwise, device: Device, scratch: Scratch) -> list[Launch]:
    """`blend` takes what is loaded, and the group's epilogue follows. The columns are axis 1, and the rows the rest."""
    space = Space(group.domain, {"row": [0, *range(2, len(group.domain))], "column": [1]})
    rows, columns = space.extents
    block_columns = min(_WIDEST, triton.next_power_of_2(columns))
    block_rows = min(_TILE // block_columns, triton.next_power_of_2(rows))
    bands = [Band(["row"], 0, triton.cdiv(rows, block_rows)), Band(["column"], 1, triton.cdiv(columns, block_columns))]
    arguments, over = Arguments(), Space(source.tensor.shape, source.coordinates)
    load = load_hook("load", arguments, over, source.tensor, blend.x.data_type, source.prologue)
    epilogue = lower_epilogue(group, arguments, space, bands, device, scratch, blend)
    constants = {
        "G": Geometry(rows, columns, block_rows, block_columns, bands[1].slots, rows + block_rows >= INT32_LIMIT),
        "SIZES": source.sizes,
        "LOCATE": source.locate,
        "LOAD": load,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    main = Launch(rearrange_kernel, bands[0].slots * bands[1].slots, (arguments.collected(),), constants)
    return [main, *epilogue.finishing]


def fill(destination: Tensor, source: Source, device: Device, scratch: Scratch) -> list[Launch]:
    group = Group(None, (), (destination,), destination.shape)
    return rearrange(source, group, Pointwise.blend(destination.data_type, destination), device, scratch)
