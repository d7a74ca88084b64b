"""The engine for padding, reversal and look-ups. It writes the function that tells `rearrange` where to read."""

import math
from typing import NamedTuple

import triton

from ...layouts import DataType, Layout
from ..codegen.hooks import INT32_LIMIT, Arguments, HookWriter, Space, tuple_code
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Engine, powers_of_two, require_triton
from ..fusion.pointwise import Tiling
from ..ir.tensor import Scratch
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch
from .gather import Gather, PadMode, Picking, Remap
from .rearrange import Source, launch_rearrangement

_TILE, _WIDEST = 2048, 256  # elements


class Config(NamedTuple):
    """The knobs of the gather engine: a tile, whose columns run along the result's innermost axis."""

    block_rows: int
    block_columns: int


class _Position(NamedTuple):
    """The source text of a coordinate in x, and of whether it is inside x."""

    coordinate: str
    is_inside: str


def _space(group: Group) -> Space:
    *rows, column = group.full_layouts[0].order
    return Space(group.domain, {"row": rows, "column": [column]})


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    rows, columns = map(triton.next_power_of_2, _space(group).extents)
    block_columns = min(columns, _WIDEST)
    microseconds = LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device)
    return [Candidate(Config(min(rows, _TILE // block_columns), block_columns), microseconds)]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    op = group.anchor_as(Picking)  # type: ignore[type-abstract]
    space, arguments = _space(group), Arguments()
    writer = HookWriter(arguments, space)
    positions = _remapped(op, writer) if isinstance(op, Remap) else _looked_up(group, writer)
    indices, masks = (tuple_code(texts) for texts in zip(*positions, strict=True))
    locate = writer.finish("locate", "args, coords, masks, SIZES: tl.constexpr", f"{indices}, {masks}")
    coordinates = {f"x{axis}": [axis] for axis in range(len(op.x.shape))}
    source = Source(op.x, coordinates, locate, (), group.prologue_of(op.x), op.filler)
    tiling = Tiling(space, *config)
    return launch_rearrangement(source, group, op.blend, tiling, arguments, device, scratch)


def _own_position(writer: HookWriter, axis: int) -> _Position:
    """An element's coordinate along an axis of the result."""
    shape = writer.space.shape
    layout = Layout.strided(shape, [int(other == axis) for other in range(len(shape))])
    name = "column" if axis in writer.space.coordinates["column"] else "row"
    index = writer.assign(writer.offsets(layout, whole_tile=True)[name], DataType.INT32).code
    return _Position(index, f"{name}_ok")


def _remapped(op: Remap, writer: HookWriter) -> list[_Position]:
    positions = []
    for axis, (mapping, count, extent) in enumerate(zip(op.axes, op.y.shape, op.x.shape, strict=True)):
        index, is_inside = _own_position(writer, axis)
        if mapping != (0, 1):
            if 2 * (count + extent) >= INT32_LIMIT:
                index = f"tl.cast({index}, tl.int64)"
            index = writer.assign(f"{index} * {mapping.step} + {mapping.start}", DataType.INT32).code
        if mapping.leaves(count, extent):
            last = extent - 1
            if op.mode is PadMode.REFLECT:
                index = f"{last} - tl.abs({last} - tl.abs({index}))"
            elif op.mode is PadMode.REPLICATE:
                index = f"tl.minimum(tl.maximum({index}, 0), {last})"
            elif op.mode is PadMode.CIRCULAR:
                index = f"({index} + {extent}) % {extent}"
            else:
                is_inside += f" & ({index} >= 0) & ({index} <= {last})"
        positions.append(_Position(index, is_inside))
    return _spanning(positions)


def _looked_up(group: Group, writer: HookWriter) -> list[_Position]:
    op = group.anchor_as(Gather)
    rank, index_rank = len(op.y.shape), len(op.idx.shape)
    stored = group.behind_views(op.idx)
    spread = Layout.of(*[()] * op.axis, *stored.layout.axes, *[()] * (rank - op.axis - index_rank))
    loaded = writer.value(stored if stored.is_by_value else stored.rearranged(spread))
    wide = writer.assign(f"tl.cast({loaded.code}, tl.int64)", DataType.INT64).code
    extent = op.x.shape[op.axis]
    index = wide if math.prod(op.x.shape) >= INT32_LIMIT else f"tl.cast({wide}, tl.int32)"
    name = "column" if op.axis <= writer.space.coordinates["column"][0] < op.axis + index_rank else "row"
    picked = _Position(f"{index} + {name} * 0", f"row_ok & {name}_ok & ({wide} >= 0) & ({wide} < {extent})")
    before = [_own_position(writer, axis) for axis in range(op.axis)]
    after = [_own_position(writer, axis) for axis in range(op.axis + index_rank, rank)]
    return _spanning([*before, picked, *after])


def _spanning(positions: list[_Position]) -> list[_Position]:
    """For a source of one axis, a position that has the tile's rows as well as its columns."""
    if len(positions) > 1:
        return positions
    ((index, is_inside),) = positions
    return [_Position(f"{index} + row * 0", is_inside)]


_KNOBS = {"block_rows": powers_of_two(1, _TILE), "block_columns": powers_of_two(1, _WIDEST)}
GATHER = Engine("gather", (Picking,), Config, candidates, lower, _KNOBS)
