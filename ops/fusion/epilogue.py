"""Lower a group's epilogue: its hook, and the launches that finish its reductions.

A tile reduces what it holds, and stores that partial result in a slot of its own. A later launch combines the slots in
a fixed order, so the result does not depend on how the tiles were scheduled.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...layouts import Layout
from ..codegen.hooks import INT32_LIMIT, Arguments, HookWriter, Space, size_code, tuple_code
from ..ir.pointwise import Pointwise
from ..ir.reduce import Reduce
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook, Launch
from . import rows


class Band(NamedTuple):
    """Coordinates that a kernel tiles together. It passes the hook each band's tile number, in `slots`."""

    coordinates: Sequence[str]
    tile_axis: int | None
    """The axis of the tile that they run along, or None if the coordinates are scalars."""
    slots: int
    """The number of tiles that cover them."""


class Epilogue(NamedTuple):
    """A lowered epilogue: the hook for the main kernel, and the launches that then finish its reductions."""

    hook: Hook
    finishing: list[Launch]


def lower_epilogue(
    group: Group,
    arguments: Arguments,
    space: Space,
    bands: Sequence[Band],
    device: Device,
    scratch: Scratch,
    blend: Pointwise | None = None,
    given: Sequence[Tensor] = (),
    returned: Sequence[Tensor] = (),
) -> Epilogue:
    """`EPILOGUE(args, given, coords, masks, slots)` applies the operations and stores their results.

    The kernel supplies its accumulator, which `blend` turns into the anchor's result, and then the `given` tensors.
    It stores the `returned` ones itself.
    """
    writer = HookWriter(arguments, space)
    writer.take([blend.x, *given] if blend else given)
    unfinished: dict[tuple[int, ...], list[Reduce]] = {}
    for operation in (blend, *group.epilogue) if blend else group.epilogue:
        if isinstance(operation, Pointwise):
            writer.apply(operation)
        elif operation.y in group.stored:
            partials = _store_partial(writer, operation, bands, scratch)
            unfinished.setdefault(operation.y.shape, []).append(replace(operation, x=partials, is_partial=True))
    elsewhere = {*returned, *(reduction.y for reduction in group.reductions)}
    for tensor in group.stored:  # after every load, so that an output may share its buffer with an input
        if tensor not in elsewhere:
            writer.store(tensor)
    result = tuple_code([writer.value(tensor).code for tensor in returned]) if returned else None

    finishing = [launch for reductions in unfinished.values() for launch in rows.finish(reductions, device, scratch)]
    return Epilogue(writer.finish("epilogue", "args, given, coords, masks, slots", result), finishing)


def _store_partial(writer: HookWriter, reduction: Reduce, bands: Sequence[Band], scratch: Scratch) -> Tensor:
    """Emit the reduction of one tile and its store to the tile's slot. Returns the tensor of all the partials."""
    space, shape = writer.space, reduction.y.shape
    slot = "0"
    count = 1
    tile_axes = []
    kept: list[str] = []
    for index, band in enumerate(bands):
        if all(shape[axis] == 1 for name in band.coordinates for axis in space.coordinates[name]):
            slot = f"slots[{index}]" if count == 1 else f"({slot}) * {size_code(band.slots)} + slots[{index}]"
            count *= band.slots
            if band.tile_axis is not None:
                tile_axes.append(band.tile_axis)
        else:
            kept += band.coordinates
    partials, slot_stride = rows.partials_of(reduction, space, count, scratch)

    total = rows.terms_of(writer, reduction).code
    for axis in sorted(tile_axes, reverse=True):
        total = f"reduce_along({total}, {axis}, {reduction.kind.name})"
    if partials.layout.span >= INT32_LIMIT:
        slot = f"tl.cast({slot}, tl.int64)"
    offsets = writer.offsets(Layout.strided(shape, partials.stride), whole_tile=True)
    offset = " + ".join(offsets[name] for name in kept) or "0"
    mask = writer.mask(kept)
    if len(tile_axes) == 1:  # with the axis kept, each register along it would store the same value again
        offset = f"reduce_along({offset}, {tile_axes[0]}, SUM)"
        mask = f"reduce_along(({mask}).to(tl.int32), {tile_axes[0]}, SUM) > 0"
    address = f"{writer.arguments.slot(partials, written=True)} + ({slot}) * {size_code(slot_stride)} + ({offset})"
    writer.emit(f"tl.store({address}, {writer.assign(total, reduction.working_type).code}, mask={mask or None})")
    return partials
