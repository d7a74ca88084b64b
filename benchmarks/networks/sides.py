"""One way to run one network at one batch size, and how it is timed."""

import abc
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tridnn.frontend.search.timing import microseconds

OURS, PEER = "tridnn", "inductor"
INT8_SIDES = {"int8 x32": "x32", "int8 nhwc": "nhwc"}
_SAMPLES = 5
_WARM_CALLS, _FEWEST_CALLS, _CALLED_MICROSECONDS = 3, 20, 100_000


@dataclass(frozen=True)
class Job:
    model: str
    batch: int
    side: str
    size: int | None
    device: str
    tune: bool
    peer_mode: str
    train: bool

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}, {self.side}"


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.double() - exact.double()).norm() / exact.double().norm())


class _AboutToRunError(Exception):
    """Inductor has compiled a graph, and would now run it."""


class Side(abc.ABC):
    """Making one compiles, and may run beside others. Its methods need the machine to themselves."""

    _job: Job
    _x: Tensor

    @abc.abstractmethod
    def check(self) -> dict[str, Any]:
        """This is the peer's first run, in which cudnn.benchmark and Inductor's autotuner time their candidates."""

    @abc.abstractmethod
    def _step(self) -> object:
        """What is timed."""

    def time(self) -> dict[str, float]:
        """Microseconds per call: of ordinary calls, and replayed from a CUDA graph."""
        self._called(_WARM_CALLS)
        calls = max(_FEWEST_CALLS, int(_CALLED_MICROSECONDS / self._called(_WARM_CALLS))) if self._x.is_cuda else 1
        called = self._called(calls)
        (replayed,) = microseconds([lambda _: self._step()], self._x.device, _SAMPLES)
        return {"called_us": called, "us": replayed}

    def profile(self) -> str:
        """The kernels of one call, in launch order. With dependent launch, a kernel's time includes its wait."""
        from torch.profiler import ProfilerActivity, profile

        self._called(_WARM_CALLS)
        with profile(activities=[ProfilerActivity.CUDA if self._x.is_cuda else ProfilerActivity.CPU]) as recorded:
            self._called(1)
        events = [event for event in recorded.events() or () if event.device_type.name.lower() == self._x.device.type]
        spans = sorted((event.time_range.start, event.time_range.elapsed_us(), event.name) for event in events)
        lines = [f"{self._job}: {len(spans)} kernels, {sum(taken for _, taken, _ in spans):.1f} us in all"]
        lines.append(f"{'start, us':>10} {'time, us':>10}  kernel")
        lines += [f"{start - spans[0][0]:10.1f} {taken:10.1f}  {name}" for start, taken, name in spans]
        return "\n".join(lines) + "\n"

    def release(self) -> None:
        """Give back the memory that torch has cached, since all the sides share one GPU."""
        torch.cuda.empty_cache()

    def _called(self, calls: int) -> float:
        """Microseconds per call by the wall clock, back to back, until the device has finished the last."""
        self._synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self._step()
        self._synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    def _synchronize(self) -> None:
        if self._x.is_cuda:
            torch.cuda.synchronize(self._x.device)


def compile_without_running(step: Callable[[], object]) -> None:
    """Inductor's kernels choose their configs when they first run, which has to wait for a quiet GPU."""
    from torch._inductor.output_code import CompiledFxGraph

    def refuse(*_: object) -> None:
        raise _AboutToRunError

    with mock.patch.object(CompiledFxGraph, "__call__", refuse), contextlib.suppress(_AboutToRunError):
        step()
        raise RuntimeError("the peer ran while the other sides were building")
