"""A plan in words."""

import textwrap
from collections.abc import Collection, Iterator

from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor
from ...ops.passes.group import Group
from ...ops.program.launch import Launch
from ...ops.program.program import Program
from ...ops.selection import lower, program_of, survey
from ...ops.shape.gather import Remap
from .engine_config import EngineConfig


def explain(config: EngineConfig, prepared: Collection[int] = (), source: bool = False) -> str:
    """A config's groups, engines, steps and declined engines, as text. Nothing is compiled.

    Steps that depend on the `prepared` ids alone were run once, and are marked so. Those on weights alone are
    marked as batched if they share a launch.
    """
    stages = lower(config.groups, config.choices, config.handle.description)
    _, program = program_of(stages).hoist(prepared)
    unbatched = Program(tuple(step for steps in stages for step in steps))
    once, _ = unbatched.hoist(prepared)
    lines = [
        f"Plan for {config.handle.describe()}",
        f"{len(config.groups)} group(s), {len(program.launches)} launch(es), workspace {program.workspace_size} bytes",
        f"Tag {config.graph.tag}{config.tag}",
    ]
    for number, (group, choice, stage) in enumerate(zip(config.groups, config.choices, stages, strict=True), start=1):
        notes = ", ".join(sorted(note.name for note in choice.notes)) or "none"
        lines += ["", f"Group {number}: {group.describe()}", f"  engine   {choice.describe()}", f"  notes    {notes}"]
        lines += [f"  reads    {tensor.describe()}" for tensor in group.inputs]
        lines += [f"  writes   {tensor.describe()}" for tensor in group.stored]
        lines += [f"  copies   {reason}" for reason in _copies(group)]
        for step in stage:
            verb = "runs" if step in program.steps else "prepared" if step in once.steps else "batched"
            written = ", ".join(tensor.name for tensor in step.writes)
            lines.append(f"  {verb:<8} {step.describe()}, into {written}")
            if source and isinstance(step, Launch):
                lines += [textwrap.indent(hook.source, " " * 11) for hook in step.hooks]
        found = survey(group, config.handle.description)
        others = dict.fromkeys(other.engine.name for other in found.choices if other.engine != choice.engine)
        lines += [f"  also     {name} could run this group" for name in others]
        lines += [f"  declined {name}: {reason}" for name, reason in found.declined.items()]
    return "\n".join(lines)


def _copies(group: Group) -> Iterator[str]:
    """Why the group moves elements from one place in memory to another, wherever it does nothing else to them."""
    if isinstance(group.anchor, Remap):
        yield f"{group.anchor.x.name}, since no strides read an axis backwards, past its ends or across its vectors"
    copies = {op.y.view_key: op for op in group.epilogue if isinstance(op, Pointwise) and op.keeps_bits}
    loaded = {tensor.id for tensor in group.inputs}
    stored: dict[int, Tensor] = {}  # where each of the group's own results goes first
    for destination in group.stored:
        source = destination
        while source.view_key in copies:
            source = copies[source.view_key].x
        if source is not destination and source.id in loaded:
            yield f"{source.name} to {destination.storage.name}, since {_reason(source, destination)}"
        elif (first := stored.setdefault(source.id, destination)) is not destination and destination.buffer:
            yield f"{first.name} to {destination.storage.name} as it is stored, since {_reason(first, destination)}"


def _reason(source: Tensor, destination: Tensor) -> str:
    is_part = destination.storage.id != destination.id
    if is_part and not source.is_virtual:
        return "it is in the caller's memory, and so cannot be made in the concatenation"
    if is_part and source.buffer:
        return "it lies in another tensor already, and so cannot be made in the concatenation"
    if is_part:
        return "its other readers need another layout or alignment than it has in the concatenation"
    if not destination.is_virtual:
        return "that is an output, with memory and strides of its own"
    return "its readers need an arrangement that no strides over its memory give"
