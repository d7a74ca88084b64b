"""A plan in words."""

import textwrap
from collections.abc import Collection

from ...ops.program.launch import Launch
from ...ops.program.program import Program
from ...ops.selection import lower, survey
from .engine_config import EngineConfig


def explain(config: EngineConfig, prepared: Collection[int] = (), source: bool = False) -> str:
    """A config's groups, engines, steps and declined engines, as text. Nothing is compiled.

    Steps that depend on the `prepared` ids alone were run once, and are marked so.
    """
    stages = lower(config.groups, config.choices, config.handle.description)
    _, program = Program(tuple(step for steps in stages for step in steps)).hoist(prepared)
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
        for step in stage:
            verb = "runs" if step in program.steps else "prepared"
            written = ", ".join(tensor.name for tensor in step.writes)
            lines.append(f"  {verb:<8} {step.describe()}, into {written}")
            if source and isinstance(step, Launch):
                lines += [textwrap.indent(hook.source, " " * 11) for hook in step.hooks]
        found = survey(group, config.handle.description)
        others = dict.fromkeys(other.engine.name for other in found.choices if other.engine != choice.engine)
        lines += [f"  also     {name} could run this group" for name in others]
        lines += [f"  declined {name}: {reason}" for name, reason in found.declined.items()]
    return "\n".join(lines)
