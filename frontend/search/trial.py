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
from triton.errors import TritonError

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError, Status
from ...ops.passes.group import Group
from ...ops.program.program import Program
from ...ops.runtime.compiler import CompileFailed, compiling
from ...ops.runtime.executor import Executor, executor_for
from ...ops.runtime.progress import progress
from ...ops.selection import Choice, program_for
from ..core.handle import Handle
from .reference_check import ReferenceCheck
from .timing import SamplingTechnique, microseconds

logger = logging.getLogger("tridnn")

_MOST_WRONG = 0.01  # the share of elements that rounding near a step in the epilogue may account for
ONE_AT_A_TIME = threading.RLock()  # two threads would time each other's kernels


class Dropped(NamedTuple):
    """Why a choice was not timed, and whether a lack of free memory was the cause."""

    status: Status
    reason: str
    for_memory: bool = False


class Outcome(NamedTuple):
    """A trial's times and its dropped choices. Choices that the budget left no time for are in neither."""

    microseconds: dict[Choice, float]
    dropped: dict[Choice, Dropped]

    def settles(self, choices: Sequence[Choice]) -> bool:
        """Whether more time or more free memory would change nothing."""
        return all(c in self.microseconds or (c in self.dropped and not self.dropped[c].for_memory) for c in choices)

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
    """The value of `time.monotonic()` after `budget` seconds, or infinity without a budget."""
    seconds = math.inf if budget is None else fields.real(budget, "the time budget")
    if not seconds >= 0:
        raise BadParamError(f"the time budget is {budget}, expected 0 seconds or more")
    return time.monotonic() + seconds


def try_choices(
    group: Group, choices: Sequence[Choice], handle: Handle, sampling: SamplingTechnique, deadline: float
) -> Outcome:
    """Compile, check and time a group's choices in order. Past the deadline, only until one is right."""
    fields.instance(sampling, SamplingTechnique, "the sampling technique")
    handle.require_device("timing candidates")
    if handle.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotSupportedError("candidates cannot be timed while a CUDA graph is being captured; tune beforehand")
    with ONE_AT_A_TIME, torch.no_grad(), torch.autocast(handle.device.type, enabled=False):
        trial = _Trial(group, handle)
        for choice, program in trial.compiled(choices, deadline):
            trial.check(choice, program)
        return trial.time(sampling)


class _Trial:
    """One group's trial: its candidates' executors, their shares of wrong values, and those that were dropped."""

    def __init__(self, group: Group, handle: Handle) -> None:
        self.group, self.handle = group, handle
        self.executors: dict[Choice, Executor] = {}
        self.wrong: dict[Choice, float] = {}
        self.dropped: dict[Choice, Dropped] = {}
        self.is_only_thread = threading.active_count() == 1

    @functools.cached_property
    def reference_check(self) -> ReferenceCheck:
        try:
            return ReferenceCheck(self.group, self.handle.device)
        except torch.OutOfMemoryError:
            raise NotSupportedError(
                f"timing {self.group.describe()} needs scratch copies of its {self.group.traffic} bytes of tensors, "
                "and the device has no room for them; free some memory, or plan it untuned"
            ) from None

    def compiled(self, choices: Sequence[Choice], deadline: float) -> Iterator[tuple[Choice, Program]]:
        """Each choice with its program, as its kernels finish compiling, until the deadline."""
        group, device = self.group, self.handle.description
        outside = frozenset(tensor.storage.id for tensor in (*group.inputs, *group.stored))
        programs = {choice: Program(program_for([group], [choice], device).steps, outside) for choice in choices}
        bar = progress(choices, f"Tuning {group.describe()[:40]}", "config", delay=0)
        with compiling(device) as start, bar:
            pending = {choice: start(program.launches) for choice, program in programs.items()}
            for choice in bar:
                has_one = min(self.wrong.values(), default=1) <= _MOST_WRONG
                left = deadline - time.monotonic() if has_one else math.inf
                if left <= 0 or wait(pending[choice], min(left, threading.TIMEOUT_MAX)).not_done:
                    logger.info("%s: the time budget ended before %s", group.describe(), choice.describe())
                    return
                yield choice, programs[choice]

    def check(self, choice: Choice, program: Program) -> None:
        """Run a choice against the reference and record its share of wrong values, or drop it if it cannot run."""
        reference = self.reference_check
        try:
            executor = executor_for(program, self.handle.device)
            self.wrong[choice] = reference.share_wrong(executor, choice)
            self.executors[choice] = executor
        except CompileFailed as reason:
            self.drop(choice, Status.EXECUTION_FAILED, str(reason))
        except NotSupportedError as reason:
            self.drop(choice, Status.NOT_SUPPORTED, str(reason))
        except TritonError as error:  # from the interpreter
            self.drop(choice, Status.EXECUTION_FAILED, f"Triton failed on it: {error}")
        except torch.OutOfMemoryError:
            self.drop_for_memory(choice, program)

    def time(self, sampling: SamplingTechnique) -> Outcome:
        """Drop the wrong candidates and time the rest. When memory runs out, the largest is dropped too."""
        # All candidates run the same epilogue, so whatever it makes of a borderline value, it does in all of them.
        allowed = min(2 * min(self.wrong.values(), default=0), _MOST_WRONG)
        for choice, share in self.wrong.items():
            if share > allowed:
                self.drop(choice, Status.INTERNAL_ERROR, f"{share:.2g} of its values are wrong")
        right = {choice: executor for choice, executor in self.executors.items() if choice not in self.dropped}
        while right:
            try:
                return Outcome(self.measure(right, sampling), self.dropped)
            except torch.OutOfMemoryError:
                hungriest = max(right, key=lambda choice: _memory(self.executors[choice].program))
                self.drop_for_memory(hungriest, right.pop(hungriest).program)
        return Outcome({}, self.dropped)

    def measure(self, executors: dict[Choice, Executor], sampling: SamplingTechnique) -> dict[Choice, float]:
        """The microseconds per call of each executor."""
        size = max(executor.program.workspace_size for executor in executors.values())
        buffers = self.reference_check.buffer_sets
        workspace = torch.empty(size, dtype=torch.uint8, device=self.handle.device)

        def call(executor: Executor, number: int) -> None:
            executor.run(buffers[number % len(buffers)], workspace)

        runs = [functools.partial(call, executor) for executor in executors.values()]
        measured = microseconds(runs, self.handle.device, sampling, capture=self.is_only_thread)
        times = dict(zip(executors, measured, strict=True))
        for choice, taken in times.items():
            message = "%s: %.1f us (estimated %.1f) with %s"
            logger.info(message, self.group.describe(), taken, choice.microseconds, choice.describe())
        return times

    def drop_for_memory(self, choice: Choice, program: Program) -> None:
        self.drop(choice, Status.NOT_SUPPORTED, f"the device has no room for its {_memory(program)} bytes", True)

    def drop(self, choice: Choice, status: Status, reason: str, for_memory: bool = False) -> None:
        self.dropped[choice] = Dropped(status, reason, for_memory)
        level = logging.INFO if status is Status.NOT_SUPPORTED else logging.WARNING
        logger.log(level, "%s: dropped %s: %s", self.group.describe(), choice.describe(), reason)


def _memory(program: Program) -> int:
    return program.workspace_size + program.transform_memory
