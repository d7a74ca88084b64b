"""Reductions with too few rows to fill the device, such as a batch norm's or a sum of everything.

Each phase is cut into tiles along the reduced axes as well. It takes one launch for the partial results and one to
combine them, and a pointwise launch stores whatever needs the last phase. A mean and a variance share one pass.
"""

import types
from dataclasses import replace

import triton

from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Declined, Engine, require_triton
from ..engine.tiles import BLOCK_KNOBS, check_block
from ..ir.pointwise import Pointwise
from ..ir.reduce import Reduce
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group, sources
from ..program.device import Device
from ..program.launch import Launch
from . import moments, pointwise
from .rows import column_reductions, phases_of, rows_are_adjacent, space_of

_TILES = ((8192, 8), (4096, 4))  # elements and warps


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    if column_reductions(group):
        raise Declined("the group reduces both its rows and its columns")
    rows, columns = (triton.next_power_of_2(extent) for extent in space_of(group).extents)
    block_rows = min(rows, 128 // group.narrowest_element) if rows_are_adjacent(group) else 1
    pair, parts = _passes(group)
    passes = len(parts)
    finishing = len([part for part in parts if part.reductions])
    if pair:
        passes += 1
        finishing += 1
    microseconds = (passes + finishing) * LAUNCH_MICROSECONDS
    microseconds += memory_microseconds(group.traffic * (1 + passes) // 2, device)
    configs = [pointwise.Config(block_rows, elements // block_rows, warps) for elements, warps in _TILES]
    found = [Candidate(config, microseconds * 1.05) for config in configs if config.block_columns < columns]
    if not found:
        raise Declined("the reduced axes fit one tile")
    return found


def lower(group: Group, config: pointwise.Config, device: Device, scratch: Scratch) -> list[Launch]:
    pair, parts = _passes(group)
    launches = moments.lower(group, pair, config.block_rows, device, scratch) if pair else []
    for part in parts:
        if part.reductions:
            launches += pointwise.launch_tiles(part, space_of(group), config, device, scratch)
        else:
            launches += pointwise.lower(part, pointwise.candidates(part, device)[0].config, device, scratch)
    return launches


def _passes(group: Group) -> tuple[moments.Moments | None, list[Group]]:
    """The group's moments, which run first if it has any, and a group for each of its other passes."""
    if pair := moments.moments_in(group):
        rest = tuple(operation for operation in group.epilogue if operation not in pair)
        stored = tuple(tensor for tensor in group.stored if tensor not in (pair.mean.y, pair.squares.y))
        group = replace(group, epilogue=rest, stored=stored)
    return pair, _phase_by_phase(group) if group.stored else []


def _phase_by_phase(group: Group) -> list[Group]:
    """A group for each phase of reductions, and one more if the outputs need the last phase's results.

    Outputs are stored by the last pass, when nothing will read the inputs that they may replace.
    """

    def part(reductions: list[Reduce], outputs: list[Tensor], domain: tuple[int, ...]) -> Group:
        needed = sources(group.epilogue, [*(reduction.x for reduction in reductions), *outputs])
        operations: tuple[Pointwise | Reduce, ...] = (
            *(operation for operation in needed if isinstance(operation, Pointwise)),
            *reductions,
        )
        return Group(None, operations, (*(reduction.y for reduction in reductions), *outputs), domain)

    *early, last = phases_of(group) or [[]]
    outputs = [tensor for tensor in group.stored if all(tensor != reduction.y for reduction in group.reductions)]
    parts = [part(reductions, [], group.domain) for reductions in early]
    if last and not set(last).intersection(sources(group.epilogue, outputs)):
        return [*parts, part(last, outputs, group.domain)]
    widest = tuple(map(max, zip(*(tensor.shape for tensor in outputs), strict=True)))
    if last:
        parts.append(part(last, [], group.domain))
    return [*parts, part([], outputs, widest)]


SPLIT_REDUCTION = Engine(
    "split_reduction", (types.NoneType,), pointwise.Config, candidates, lower, BLOCK_KNOBS, check_block
)
