"""Reductions that span several programs.

A program reduces what it holds, and stores that partial result in a slot of its own. A later launch combines the slots
in a fixed order, so the result does not depend on how the programs were scheduled.

Reducing across threads costs far more than a tile's other work. So a program that visits many tiles keeps running
totals, element by element, and reduces those once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...layouts import Layout
from ..codegen.hooks import (
    INT32_LIMIT,
    Arguments,
    HookWriter,
    Space,
    Value,
    constant_code,
    literal,
    size_code,
    tuple_code,
    type_code,
)
from ..ir.reduce import Reduce, ReduceKind
from ..ir.tensor import Scratch, Tensor
from ..program.launch import Hook

_FEW_RESULTS = 1024


class Band(NamedTuple):
    """Coordinates that a kernel tiles together. It passes the hook each band's tile number, in `slots`."""

    coordinates: Sequence[str]
    tile_axis: int | None
    """The axis of the tile that they run along, or None if the coordinates are scalars."""
    slots: int
    """The number of tiles that cover them."""

    def is_reduced_by(self, reduction: Reduce, space: Space) -> bool:
        return all(reduction.y.shape[axis] == 1 for name in self.coordinates for axis in space.coordinates[name])


def terms_of(writer: HookWriter, reduction: Reduce) -> Value:
    """A tile of a reduction's terms in its working type, with its identity wherever a mask is false."""
    terms = writer.convert(writer.value(reduction.x), reduction.working_type)
    if reduction.term_scale != 1 and not reduction.is_partial:
        terms = writer.assign(f"{terms.code} * {reduction.term_scale}", terms.data_type)
    return writer.masked(terms, constant_code(reduction.identity, terms.data_type))


def partials_of(reduction: Reduce, space: Space, slots: int, scratch: Scratch) -> tuple[Tensor, int]:
    """A temporary for a reduction's partials, and the stride between its slots in elements.

    It has y's shape, with the slots along one of the reduced axes. Where there are few results, each has its slots
    adjacent, so that it can have a program to itself.
    """
    shape = list(reduction.y.shape)
    along = next(axis for axis, extent in enumerate(shape) if extent < space.shape[axis])
    others = [axis for axis in reduction.y.layout.order if axis != along]
    are_few = math.prod(shape) <= min(slots, _FEW_RESULTS)
    shape[along] = int(slots)  # so that the strides leave room for the largest batch's
    partials = scratch.tensor(shape, reduction.working_type, [*others, along] if are_few else [along, *others])
    shape[along] = slots
    return replace(partials, dim=tuple(shape)), partials.stride[along]


def store_partials(
    writer: HookWriter, tiles: dict[Reduce, str], bands: Sequence[Band], scratch: Scratch
) -> list[Reduce]:
    """Emit the reduction of each tile of terms, and its store to the program's slot. Gives what is left to reduce.

    All the stores come last, since the terms would otherwise have to wait in registers for the first.
    """
    tiles = dict(tiles)
    by_axis = {band.tile_axis: band for band in bands if band.tile_axis is not None}
    for axis, band in sorted(by_axis.items(), reverse=True):
        along = [reduction for reduction in tiles if band.is_reduced_by(reduction, writer.space)]
        sums = [reduction for reduction in along if reduction.kind is ReduceKind.SUM]
        for pair in zip(sums[::2], sums[1::2], strict=False):
            if pair[0].y.shape == pair[1].y.shape:
                code = f"sum_both({tiles[pair[0]]}, {tiles[pair[1]]}, {axis})"
                both = writer.assign(code, pair[0].working_type).code
                tiles |= {reduction: f"{both}[{index}]" for index, reduction in enumerate(pair)}
                along = [reduction for reduction in along if reduction not in pair]
        for reduction in along:
            code = f"reduce_along({tiles[reduction]}, {axis}, {reduction.kind.name})"
            tiles[reduction] = writer.assign(code, reduction.working_type).code
    return [_store_partial(writer, reduction, total, bands, scratch) for reduction, total in tiles.items()]


def _store_partial(
    writer: HookWriter, reduction: Reduce, total: str, bands: Sequence[Band], scratch: Scratch
) -> Reduce:
    slot = "0"
    count = 1
    tile_axes = []
    kept: list[str] = []
    for index, band in enumerate(bands):
        if band.is_reduced_by(reduction, writer.space):
            slot = f"slots[{index}]" if count == 1 else f"({slot}) * {size_code(band.slots)} + slots[{index}]"
            count *= band.slots
            if band.tile_axis is not None:
                tile_axes.append(band.tile_axis)
        else:
            kept += band.coordinates
    partials, slot_stride = partials_of(reduction, writer.space, count, scratch)
    if partials.layout.span >= INT32_LIMIT:
        slot = f"tl.cast({slot}, tl.int64)"
    offsets = writer.offsets(Layout.strided(reduction.y.shape, partials.stride), whole_tile=True)
    offset = " + ".join(offsets[name] for name in kept) or "0"
    mask = writer.mask(kept)
    if len(tile_axes) == 1:  # with the axis kept, each register along it would store the same value again
        offset = f"reduce_along({offset}, {tile_axes[0]}, SUM)"
        mask = f"reduce_along(({mask}).to(tl.int32), {tile_axes[0]}, SUM) > 0"
    address = f"{writer.arguments.slot(partials, written=True)} + ({slot}) * {size_code(slot_stride)} + ({offset})"
    writer.emit(f"tl.store({address}, {total}, mask={mask or None})")
    return replace(reduction, x=partials, is_partial=True)


class RunningTotals(NamedTuple):
    """The hooks before and after a program's visits, and what is then left to reduce."""

    start: Hook
    """`START(SHAPE)` gives the totals of no terms."""
    end: Hook
    """`END(args, totals, coords, masks, slots)` stores their partials."""
    unfinished: list[Reduce]


def running_totals(
    reductions: Sequence[Reduce], arguments: Arguments, space: Space, bands: Sequence[Band], scratch: Scratch
) -> RunningTotals:
    tiles = [f"tl.full(SHAPE, {literal(each.identity)}, {type_code(each.working_type)})" for each in reductions]
    writer = HookWriter(arguments, space)
    totals = {reduction: f"totals[{index}]" for index, reduction in enumerate(reductions)}
    unfinished = store_partials(writer, totals, bands, scratch)
    start = Hook("start", "SHAPE: tl.constexpr", (f"return {tuple_code(tiles)}",))
    return RunningTotals(start, writer.finish("end", "args, totals, coords, masks, slots"), unfinished)


def added_to_totals(writer: HookWriter, reductions: Sequence[Reduce]) -> str:
    """The expression for the hook's parameter `totals`, with one more tile of each reduction's terms."""
    terms = [(terms_of(writer, reduction).code, reduction.kind.name) for reduction in reductions]
    return tuple_code([f"combine(totals[{index}], {code}, {kind})" for index, (code, kind) in enumerate(terms)])
