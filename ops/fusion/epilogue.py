"""Lower a group's epilogue: its hook, and the launches that finish its reductions."""

from collections.abc import Sequence
from typing import NamedTuple

from ..codegen.hooks import Arguments, HookWriter, Space, tuple_code
from ..ir.pointwise import Pointwise
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook, Launch
from . import rows
from .partials import Band, RunningTotals, added_to_totals, running_totals, store_partials, terms_of


class Epilogue(NamedTuple):
    """A lowered epilogue: the hooks for the main kernel, and the launches that then finish its reductions."""

    hook: Hook
    finishing: list[Launch]
    totals: RunningTotals | None = None

    @property
    def walking_hooks(self) -> dict[str, Hook]:
        """The constants of a kernel that walks a band."""
        assert self.totals
        return {"START": self.totals.start, "EPILOGUE": self.hook, "END": self.totals.end}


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
    walked: Band | None = None,
) -> Epilogue:
    """`EPILOGUE(args, given, coords, masks, slots)` applies the operations and stores their results.

    The kernel supplies its accumulator, which `blend` turns into the anchor's result, and then the `given` tensors.
    It stores the `returned` ones itself.

    A program may visit many tiles of the `walked` band, which then has a slot for each program. The reductions over
    that band keep running totals, which the hook takes as a last argument and returns.
    """
    writer = HookWriter(arguments, space)
    writer.take([blend.x, *given] if blend else given)
    for operation in (blend, *group.epilogue) if blend else group.epilogue:
        if isinstance(operation, Pointwise):
            writer.apply(operation)
    reductions = [reduction for reduction in group.reductions if reduction.y in group.stored]
    running = [reduction for reduction in reductions if walked and walked.is_reduced_by(reduction, space)]
    tiles = {reduction: terms_of(writer, reduction).code for reduction in reductions if reduction not in running}
    parameters, result = "args, given, coords, masks, slots", None
    if walked:
        parameters, result = f"{parameters}, totals", added_to_totals(writer, running)
    unfinished = store_partials(writer, tiles, bands, scratch)
    elsewhere = {*returned, *(reduction.y for reduction in group.reductions)}
    for tensor in group.stored:  # after every load, so that an output may share its buffer with an input
        if tensor not in elsewhere:
            writer.store(tensor)
    if returned:
        result = tuple_code([writer.value(tensor).code for tensor in returned])

    totals = running_totals(running, arguments, space, bands, scratch) if walked else None
    unfinished += totals.unfinished if totals else []
    return Epilogue(
        writer.finish("epilogue", parameters, result), rows.finish_each(unfinished, device, scratch), totals
    )
