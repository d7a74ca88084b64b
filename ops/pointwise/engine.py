"""The engine for groups without an anchor. Other engines use it to repack their operands.

The group's shape is folded to rows and columns. Tensors that agree on their order in memory make one long row. Where
they disagree, the columns follow the output and the rows follow the other order, so that both move in whole lines.
"""

import itertools
import math
import types
from typing import NamedTuple

import triton
import triton.language as tl

from ..device import Device
from ..engine import LAUNCH_MICROSECONDS, Candidate, Engine, Scratch, memory_microseconds, require_triton
from ..hooks import INT32_LIMIT, Arguments, Space, epilogue_hook
from ..partition import Group
from ..program import Launch
from ..runtime.language import await_inputs
from ..tensor import Tensor
from .operation import Pointwise


class Config(NamedTuple):
    block_rows: int
    block_columns: int
    warps: int


class Geometry(NamedTuple):
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    column_tiles: int
    wide: bool


@triton.jit
def pointwise_kernel(args: tl.tuple, G: tl.constexpr, EPILOGUE: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    tile = tl.program_id(0).to(tl.int64 if G.wide else tl.int32)
    row = (tile // G.column_tiles * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    column = (tile % G.column_tiles * G.block_columns + tl.arange(0, G.block_columns))[None, :]
    await_inputs(OVERLAP)
    EPILOGUE(args, (), (row, column), (row < G.rows, column < G.columns))


def _space(group: Group) -> Space:
    layouts = [t.layout for t in (*group.stored, *group.inputs) if t.shape == group.domain]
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
    rows, columns = (triton.next_power_of_2(extent) for extent in _space(group).extents)
    narrowest = min(tensor.data_type.size for tensor in (*group.inputs, *group.stored) if not tensor.is_by_value)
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
    space, arguments = _space(group), Arguments()
    rows, columns = space.extents
    column_tiles = triton.cdiv(columns, config.block_columns)
    wide = max(rows + config.block_rows, columns + config.block_columns) >= INT32_LIMIT
    constants = {
        "G": Geometry(rows, columns, config.block_rows, config.block_columns, column_tiles, wide),
        "EPILOGUE": epilogue_hook(arguments, space, group.epilogue, group.stored),
        "OVERLAP": device.overlaps_launches,
    }
    programs = triton.cdiv(rows, config.block_rows) * column_tiles
    return [Launch(pointwise_kernel, programs, (arguments.collected(),), constants, config.warps)]


def repack(source: Tensor, destination: Tensor, device: Device, scratch: Scratch) -> list[Launch]:
    """Copy a tensor to another layout or type."""
    group = Group(None, (Pointwise.copy(source, destination),), (destination,), destination.shape)
    return lower(group, candidates(group, device)[0].config, device, scratch)


POINTWISE = Engine("pointwise", (types.NoneType,), candidates, lower)
