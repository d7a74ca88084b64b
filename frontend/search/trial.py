"""Try a group's choices: compile them on all cores, drop those whose values are wrong, and time the rest.

It all happens on buffers of its own, so no caller's data is read or written.
"""

import functools
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import NamedTuple

import torch
from tqdm import tqdm

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError, Status
from ...ops.engines import Choice, program_for
from ...ops.group import Group
from ...ops.program import Program
from ...ops.runtime.compiler import compiling
from ...ops.runtime.executor import Executor, executor_for
from ..handle import Handle
from .judge import Judge
from .timing import SamplingTechnique, microseconds

logger = logging.getLogger("tridnn")

_MOST_WRONG = 0.01  # the share of elements that rounding near a step in the epilogue may account for
_ONE_AT_A_TIME = threading.Lock()  # two threads would time each other's kernels


class Dropped(NamedTuple):
    status: Status
    reason: str


class Outcome(NamedTuple):
    """Choices that the budget left no time for are in neither."""

    microseconds: dict[Choice, float]
    dropped: dict[Choice, Dropped]

    def failure(self, group: Group) -> Error:
        """What to raise if nothing was timed."""
        if any(dropped.status is Status.INTERNAL_ERROR for dropped in self.dropped.values()):
            return Error(
                f"tuning {group.describe()}: every candidate differs from the evaluator in more than "
                f"{_MOST_WRONG:.0%} of its values. If the graph amplifies rounding errors that much, plan it untuned"
            )
        reasons = "; ".join(dict.fromkeys(dropped.reason for dropped in self.dropped.values()))
        return NotSupportedError(f"no candidate for {group.describe()} ran: {reasons}")


def deadline_after(budget: float | None) -> float:
    seconds = math.inf if budget is None else fields.real(budget, "the time budget")
    if not seconds >= 0:
        raise BadParamError(f"the time budget is {budget}, expected 0 seconds or more")
    return time.monotonic() + seconds


def try_choices(
    group: Group, choices: Sequence[Choice], handle: Handle, sampling: SamplingTechnique, deadline: float
) -> Outcome:
    """Choices are taken in order. Past the deadline, they are taken only until one is right."""
    fields.instance(sampling, SamplingTechnique, "the sampling technique")
    if handle.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotSupportedError("candidates cannot be timed while a CUDA graph is being captured; tune beforehand")
    with _ONE_AT_A_TIME, torch.no_grad(), torch.autocast(handle.device.type, enabled=False):
        trial = _Trial(group, handle)
        for choice, program in trial.compiled(choices, deadline):
            trial.check(choice, program)
        return trial.time(sampling)


class _Trial:
    def __init__(self, group: Group, handle: Handle) -> None:
        self.group, self.handle = group, handle
        self.executors: dict[Choice, Executor] = {}
        self.wrong: dict[Choice, float] = {}
        self.dropped: dict[Choice, Dropped] = {}

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.group, self.handle.device)

    def compiled(self, choices: Sequence[Choice], deadline: float) -> Iterator[tuple[Choice, Program]]:
        group, device = self.group, self.handle.description
        outside = frozenset(tensor.id for tensor in (*group.inputs, *group.stored))
        programs = {choice: Program(program_for([group], [choice], device).steps, outside) for choice in choices}
        with compiling(device) as start:
            pending = {choice: start(program.launches) for choice, program in programs.items()}
            for choice in tqdm(choices, f"Tuning {group.describe()[:40]}", leave=False, disable=None, unit="config"):
                has_one = min(self.wrong.values(), default=1) <= _MOST_WRONG
                left = deadline - time.monotonic() if has_one else math.inf
                if left <= 0 or wait(pending[choice], None if left == math.inf else left).not_done:
                    logger.info("%s: the time budget ended before %s", group.describe(), choice.describe())
                    return
                yield choice, programs[choice]

    def check(self, choice: Choice, program: Program) -> None:
        judge = self.judge
        try:
            executor = executor_for(program, self.handle.device)
            self.wrong[choice] = judge.share_wrong(executor, bool(choice.transforms))
            self.executors[choice] = executor
        except NotSupportedError as reason:
            self.drop(choice, Status.NOT_SUPPORTED, str(reason))
        except torch.OutOfMemoryError:
            needed = program.workspace_size + program.transform_memory
            self.drop(choice, Status.NOT_SUPPORTED, f"the device has no room for its {needed} bytes")

    def time(self, sampling: SamplingTechnique) -> Outcome:
        # All candidates run the same epilogue, so whatever it makes of a borderline value, it does in all of them.
        allowed = min(2 * min(self.wrong.values(), default=0), _MOST_WRONG)
        for choice, share in self.wrong.items():
            if share > allowed:
                self.drop(choice, Status.INTERNAL_ERROR, f"{share:.2g} of its values are wrong")
        right = {choice: executor for choice, executor in self.executors.items() if choice not in self.dropped}
        if not right:
            return Outcome({}, self.dropped)
        size, buffers = max(executor.program.workspace_size for executor in right.values()), self.judge.buffer_sets
        workspace = torch.empty(size, dtype=torch.uint8, device=self.handle.device)

        def call(executor: Executor, number: int) -> None:
            executor.run(buffers[number % len(buffers)], workspace)

        runs = [functools.partial(call, executor) for executor in right.values()]
        times = dict(zip(right, microseconds(runs, self.handle.device, sampling), strict=True))
        for choice, taken in times.items():
            message = "%s: %.1f us (estimated %.1f) with %s"
            logger.info(message, self.group.describe(), taken, choice.microseconds, choice.describe())
        return Outcome(times, self.dropped)

    def drop(self, choice: Choice, status: Status, reason: str) -> None:
        self.dropped[choice] = Dropped(status, reason)
        level = logging.WARNING if status is Status.INTERNAL_ERROR else logging.INFO
        logger.log(level, "%s: dropped %s: %s", self.group.describe(), choice.describe(), reason)
