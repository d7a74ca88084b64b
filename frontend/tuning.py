"""Pick a group's fastest choice by measurement, among those that compute the right values.

It all happens on buffers of its own, so no caller's data is read or written.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from ..layouts import DataType
from ..layouts.dtypes import convert
from ..layouts.errors import Error, NotSupportedError
from ..ops.device import Backend
from ..ops.engines import Choice, program_for
from ..ops.evaluator import evaluate
from ..ops.group import Group
from ..ops.program import Program
from ..ops.runtime.compiler import precompile
from ..ops.runtime.executor import Executor, executor_for
from ..ops.tensor import Tensor
from .handle import Handle
from .timing import microseconds

logger = logging.getLogger("tridnn")

_HOPELESS = 2.0  # times the best estimate
_CACHE_DEFEATING_BYTES = 128 << 20
_MOST_BUFFER_SETS = 4
_MOST_WRONG = 0.01  # the share of elements that rounding near a step in the epilogue may account for


def shortlist(choices: Sequence[Choice]) -> list[Choice]:
    """The choices that might win, and each engine's best in case the estimates are far out."""
    engines_best = {choice.engine: choice for choice in reversed(choices)}.values()
    return [c for c in choices if c.microseconds <= _HOPELESS * choices[0].microseconds or c in engines_best]


@functools.lru_cache(maxsize=1024)
def fastest(group: Group, choices: tuple[Choice, ...], handle: Handle) -> Choice:
    """The winner is remembered for the rest of the process."""
    if len(choices) == 1:
        return choices[0]
    executors = _executors(group, shortlist(choices), handle)
    generator = torch.Generator(handle.device).manual_seed(0)
    copies = min(_MOST_BUFFER_SETS, max(1, _CACHE_DEFEATING_BYTES // group.traffic))
    buffers = [{t.id: _sample(t, generator) for t in (*group.inputs, *group.stored)} for _ in range(copies)]
    right = _right_ones(group, executors, buffers[0], handle.device)
    size = max(executors[choice].program.workspace_size for choice in right)
    workspace = torch.empty(size, dtype=torch.uint8, device=handle.device)

    def call(executor: Executor, number: int) -> None:
        executor.run(buffers[number % copies], workspace)

    times = microseconds([functools.partial(call, executors[choice]) for choice in right], handle.device)
    for choice, time in zip(right, times, strict=True):
        logger.info(
            "%s: %.1f us (estimated %.1f) with %s", group.describe(), time, choice.microseconds, choice.describe()
        )
    return right[times.index(min(times))]


def _executors(group: Group, choices: Sequence[Choice], handle: Handle) -> dict[Choice, Executor]:
    outside = frozenset(tensor.id for tensor in (*group.inputs, *group.stored))
    programs = {c: Program(program_for([group], [c], handle.description).steps, outside) for c in choices}
    if handle.description.backend is Backend.CUDA:
        precompile((launch for program in programs.values() for launch in program.launches), handle.description)
    executors = {}
    for choice, program in programs.items():
        try:
            executors[choice] = executor_for(program, handle.device)
        except NotSupportedError as reason:
            logger.info("%s: dropped %s: %s", group.describe(), choice.describe(), reason)
    if not executors:
        raise NotSupportedError(f"no candidate for {group.describe()} fits {handle.description.name}")
    return executors


def _sample(tensor: Tensor, generator: torch.Generator) -> Any:
    """Small integers or eighths. Their sums of products are exact in any order, so right candidates agree closely."""
    if tensor.is_by_value:
        return 1
    values = torch.randint(-8, 9, (tensor.layout.span,), generator=generator, device=generator.device, dtype=torch.int8)
    return convert(values / 8 if tensor.data_type.is_float else values, tensor.data_type)


def _right_ones(
    group: Group, executors: dict[Choice, Executor], buffers: dict[int, Any], device: torch.device
) -> list[Choice]:
    def with_fresh_outputs() -> dict[int, Any]:
        return buffers | {tensor.id: buffers[tensor.id].clone() for tensor in group.stored}

    expected = with_fresh_outputs()
    evaluate(group.operations, group.stored, expected, device)
    wrong = {}
    for choice, executor in executors.items():
        executor.run(actual := with_fresh_outputs())
        wrong[choice] = max(_share_wrong(actual[t.id], expected[t.id], t.data_type) for t in group.stored)
    # All candidates run the same epilogue, so whatever it makes of a borderline value, it does in all of them.
    allowed = min(2 * min(wrong.values()), _MOST_WRONG)
    for choice, share in wrong.items():
        if share > allowed:
            logger.warning("%s: dropped %s: %.2g of its values are wrong", group.describe(), choice.describe(), share)
    right = [choice for choice, share in wrong.items() if share <= allowed]
    if not right:
        raise Error(
            f"tuning {group.describe()}: every candidate differs from the evaluator in more than {_MOST_WRONG:.0%} of "
            "its values. If the graph amplifies rounding errors that much, plan it without tune"
        )
    return right


def _share_wrong(actual: torch.Tensor, expected: torch.Tensor, data_type: DataType) -> float:
    wide = torch.float64 if data_type.size == 8 or data_type is DataType.INT32 else torch.float32
    actual, expected = actual.to(wide), expected.to(wide)
    relative, absolute = 0.0, 0.0
    if data_type.is_float:
        relative = max(2 * torch.finfo(data_type.dtype).eps, 1e-4)
        absolute = 1e-4 * expected.nan_to_num(0, 0, 0).abs().mean().item()
    return 1 - torch.isclose(actual, expected, relative, absolute, equal_nan=True).sum().item() / actual.numel()
