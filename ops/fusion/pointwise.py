"""The engine for groups without an anchor. Other engines use it to repack their operands.

The group's shape is merged into rows and columns. Tensors that agree on their order in memory make one long row. Where
they disagree, the columns follow the output and the rows follow the other order, so that both move in whole lines.
"""

import itertools
import math
import types
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import INT32_LIMIT, Arguments, Space
from ..codegen.language import pdl_wait, size_of
from ..codegen.names import kernel_name
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Declined, Engine, require_triton
from ..engine.tiles import BLOCK_KNOBS, check_block
from ..ir.pointwise import Pointwise
from ..ir.size import Size, SizeFormula, cdiv, formula_of, known_divisor
from ..ir.tensor import VECTOR_BYTES, Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch
from .epilogue import lower_epilogue
from .partials import Band


class Config(NamedTuple):
    """The knobs of the pointwise and split-reduction engines: a tile in elements, and the warps that share it."""

    block_rows: int
    block_columns: int
    warps: int


class TileConstants(NamedTuple):
    """The constexpr `G` of a kernel in which each program takes one tile of rows by columns."""

    rows: SizeFormula
    columns: SizeFormula
    block_rows: int
    block_columns: int
    has_one_row_tile: bool
    is_ragged: bool
    """Whether the batch size decides if the columns end within a vector."""
    wide: bool
    """Whether coordinates need 64 bits."""


class Tiling(NamedTuple):
    """How tiles cover a space whose coordinates are "row" and "column"."""

    space: Space
    block_rows: int
    block_columns: int

    @property
    def tile(self) -> tuple[int, int]:
        return self.block_rows, self.block_columns

    @property
    def bands(self) -> list[Band]:
        rows, columns = self.space.extents
        return [Band(["row"], 0, cdiv(rows, self.block_rows)), Band(["column"], 1, cdiv(columns, self.block_columns))]

    @property
    def programs(self) -> int:
        return math.prod(band.slots for band in self.bands)

    @property
    def constants(self) -> TileConstants:
        rows, columns = self.space.extents
        return TileConstants(
            formula_of(rows),
            formula_of(columns),
            *self.tile,
            has_one_row_tile=rows <= self.block_rows,
            is_ragged=isinstance(columns, Size) and known_divisor(columns) % VECTOR_BYTES > 0,
            wide=max(rows + self.block_rows, columns + self.block_columns) >= INT32_LIMIT,
        )


@triton.jit
def tile_of(program: tl.tensor, args: tl.tuple, G: tl.constexpr) -> tl.tuple:
    """The coordinates, masks and slots of a program's tile, as hooks take them. G is a `TileConstants`."""
    tile = program.to(tl.int64 if G.wide else tl.int32)
    rows, columns = size_of(G.rows, args, G.wide), size_of(G.columns, args, G.wide)
    if G.has_one_row_tile:
        row_tile, column_tile = tile * 0, tile
    else:
        column_tiles = tl.cdiv(columns, G.block_columns)
        row_tile, column_tile = tile // column_tiles, tile % column_tiles
    row = (row_tile * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    column = (column_tile * G.block_columns + tl.arange(0, G.block_columns))[None, :]
    return (row, column), (row < rows, column < columns), (row_tile, column_tile)


@triton.jit
def pointwise_kernel(args: tl.tuple, G: tl.constexpr, EPILOGUE: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """Run the epilogue hook, which does all the loading and storing, on one tile."""
    coords, masks, slots = tile_of(tl.program_id(0), args, G)
    pdl_wait(USE_PDL)
    if G.is_ragged:  # a mask that may change within a vector would make every tile load its elements one by one
        if (slots[1] + 1) * G.block_columns <= size_of(G.columns, args, G.wide):
            EPILOGUE(args, (), coords, (masks[0], tl.full(masks[1].shape, True, tl.int1)), slots)
            return
    EPILOGUE(args, (), coords, masks, slots)


def _space(group: Group) -> Space:
    """The group's axes, dealt to "row" and "column" so that its tensors move in whole lines."""
    layouts = group.full_layouts
    order = [axis for axis in layouts[0].order if group.domain[axis] > 1]
    strides = [factor.stride for factor in layouts[0].merge([order]).factors]
    if strides != sorted(strides, reverse=True):  # vectorised: the lanes are innermost, their axis is not
        return Space(group.domain, {"row": order[:-1], "column": order[-1:]})
    for other in layouts[1:]:
        fastest = other.order[-1]
        if order and fastest != order[-1] and other.run(fastest) > 1:
            columns = order[order.index(fastest) + 1 :]
            return Space(group.domain, {"row": [a for a in other.order if a not in columns], "column": columns})
        if order and len(other.axes[order[-1]]) > 1:
            return Space(group.domain, {"row": order[:-1], "column": order[-1:]})
    return Space(group.domain, {"row": [], "column": order})


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    if group.reductions:
        raise Declined("the group has reductions")
    rows, columns = (triton.next_power_of_2(extent) for extent in _space(group).extents)
    narrowest = group.narrowest_element
    microseconds = LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device)
    found: dict[Config, Candidate] = {}
    for rank, (loads, warps) in enumerate(itertools.product((2, 1), (4, 8))):
        elements = 32 * warps * loads * 16 // narrowest  # each thread makes this many 16-byte loads
        while elements > 512 and math.prod(group.domain) < elements * device.multiprocessors:
            elements //= 2
        block_columns = min(columns, elements if rows == 1 else max(128 // narrowest, elements // rows))
        config = Config(min(rows, elements // block_columns), block_columns, warps)
        found.setdefault(config, Candidate(config, microseconds * (1 + rank / 100)))
    return list(found.values())


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    return launch_tiles(group, _space(group), config, device, scratch)


def launch_tiles(group: Group, space: Space, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    """Run a group over the "row" and "column" of a space. Any reductions in it must cover just one of the two."""
    tiling = Tiling(space, config.block_rows, config.block_columns)
    arguments = Arguments()
    epilogue = lower_epilogue(group, arguments, space, tiling.bands, device, scratch)
    constants = {"G": tiling.constants, "EPILOGUE": epilogue.hook, "USE_PDL": device.has_pdl}
    name = kernel_name("pointwise", group, tiling.tile)
    main = Launch(pointwise_kernel, tiling.programs, (arguments.collected(),), constants, config.warps, name=name)
    return [main, *epilogue.finishing]


def repack(
    source: Tensor, destination: Tensor, device: Device, scratch: Scratch, prologue: Sequence[Pointwise] = ()
) -> list[Launch]:
    """Copy a tensor to another layout or type. `prologue` computes it, if it is not in memory."""
    group = Group(None, (*prologue, Pointwise.copy(source, destination)), (destination,), destination.shape)
    return lower(group, candidates(group, device)[0].config, device, scratch)


POINTWISE = Engine("pointwise", (types.NoneType,), Config, candidates, lower, BLOCK_KNOBS, check_block)
