"""Build a plan, and where a group's kernels fail to compile or to fit, move on to its next choice."""

import logging
from collections.abc import Sequence

from ...layouts.errors import NotSupportedError
from ...ops.passes.group import Group
from ...ops.program.device import Device
from ...ops.runtime import compiler
from ...ops.runtime.compiler import CompileFailed, KernelTooLarge
from ...ops.selection import Choice, program_for
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan
from .options import Options

logger = logging.getLogger("tridnn")


def plan_with_fallback(config: EngineConfig, options: Options) -> ExecutionPlan:
    """The plan of `config`, or of the nearest config among `options` whose kernels all compile and fit."""
    try:
        return ExecutionPlan(config)
    except (CompileFailed, KernelTooLarge):
        pass
    choices = [
        _first_that_compiles(group, list(dict.fromkeys([chosen, *others])), options.handle.description)
        for group, chosen, others in zip(config.groups, config.choices, options.choices, strict=True)
    ]
    return ExecutionPlan(options.config(choices))


def _first_that_compiles(group: Group, choices: Sequence[Choice], device: Device) -> Choice:
    """The first of a group's choices whose kernels all compile and fit. Those passed over are logged."""
    failures: dict[Choice, NotSupportedError] = {}
    for choice in choices:
        try:
            for launch in program_for([group], [choice], device).launches:
                compiler.compile_launch(launch, device)
        except (CompileFailed, KernelTooLarge) as failure:
            failures[choice] = failure
            continue
        for passed_over, reason in failures.items():
            level = logging.WARNING if isinstance(reason, CompileFailed) else logging.INFO
            logger.log(level, "%s: dropped %s: %s", group.describe(), passed_over.describe(), reason)
        return choice
    first = failures[choices[0]]
    raise NotSupportedError(
        f"none of the {len(choices)} configs for {group.describe()} compiles and fits. With the best, {first}"
    ) from first
