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
from ..codegen.language import pdl_wait
from ..codegen.names import kernel_name
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Declined, Engine, require_triton
from ..engine.tiles import BLOCK_KNOBS, check_block
from ..ir.pointwise import Pointwise
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch
from .epilogue import Band, lower_epilogue


class Config(NamedTuple):
    """The knobs of the pointwise and split-reduction engines: a tile in elements, and the warps that share it."""

    block_rows: int
    block_columns: int
    warps: int


class Tiling(NamedTuple):
    """The constexpr `G` of a kernel in which each program takes one tile of rows by columns."""

    rows: int
    columns: int
    block_rows: int
    block_columns: int
    row_tiles: int
    column_tiles: int
    wide: bool
    """Whether coordinates need 64 bits."""

    @classmethod
    def of(cls, space: Space, block_rows: int, block_columns: int) -> "Tiling":
        """The tiling of a space whose coordinates are "row" and "column"."""
        rows, columns = space.extents
        row_tiles, column_tiles = triton.cdiv(rows, block_rows), triton.cdiv(columns, block_columns)
        wide = max(rows + block_rows, columns + block_columns) >= INT32_LIMIT
        return cls(rows, columns, block_rows, block_columns, row_tiles, column_tiles, wide)

    @property
    def tile(self) -> tuple[int, int]:
        return self.block_rows, self.block_columns

    @property
    def programs(self) -> int:
        return self.row_tiles * self.column_tiles

    @property
    def bands(self) -> list[Band]:
        return [Band(["row"], 0, self.row_tiles), Band(["column"], 1, self.column_tiles)]


@triton.jit
def tile_of(program: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The rows, columns and slots of a program's tile in the `Tiling` G."""
    tile = program.to(tl.int64 if G.wide else tl.int32)
    row = (tile // G.column_tiles * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    column = (tile % G.column_tiles * G.block_columns + tl.arange(0, G.block_columns))[None, :]
    return row, column, (tile // G.column_tiles, tile % G.column_tiles)


@triton.jit
def pointwise_kernel(args: tl.tuple, G: tl.constexpr, EPILOGUE: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """Run the epilogue hook, which does all the loading and storing, on one tile."""
    row, column, slots = tile_of(tl.program_id(0), G)
    pdl_wait(USE_PDL)
    EPILOGUE(args, (), (row, column), (row < G.rows, column < G.columns), slots)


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
    tiling = Tiling.of(space, config.block_rows, config.block_columns)
    arguments = Arguments()
    epilogue = lower_epilogue(group, arguments, space, tiling.bands, device, scratch)
    constants = {"G": tiling, "EPILOGUE": epilogue.hook, "USE_PDL": device.has_pdl}
    name = kernel_name("pointwise", group, tiling.tile)
    main = Launch(pointwise_kernel, tiling.programs, (arguments.collected(),), constants, config.warps, name=name)
    return [main, *epilogue.finishing]


def repack(
    source: Tensor, destination: Tensor, device: Device, scratch: Scratch, prologue: Sequence[Pointwise] = ()
) -> list[Launch]:
    """Copy a tensor to another layout or type. `prologue` computes it, if it is not in memory."""
    group = Group(None, (*prologue, Pointwise.copy(source, destination)), (destination,), destination.shape)
    return lower(group, candidates(group, device)[0].config, device, scratch)


POINTWISE = Engine("pointwise", (types.NoneType,), candidates, lower, BLOCK_KNOBS, check_block)
