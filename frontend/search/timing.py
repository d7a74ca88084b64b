"""Time work on a device, without the host's share."""

import enum
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from ...ops.runtime.torch_private import keep_gpu_busy

_MOST_SAMPLES = 100
_STABLE_GAIN = 0.05
_LONG_SAMPLE = 5000  # microseconds, past which more calls to a sample add nothing
_FIRST_HOLD, _LONGEST_HOLD = 1 << 20, 1 << 26  # cycles

Run = Callable[[int], object]
"""The work to time. It is given the number of the call."""


class SamplingTechnique(enum.Enum):
    """How many timings are taken of a candidate, and how they become one. The names are cuDNN's."""

    ONCE = 0
    MEDIAN_OF_THREE = 1
    TILL_STABLE = 2
    """The best of up to 100 samples, stopping at the first that gains under 5%."""


def microseconds(
    runs: Sequence[Run],
    device: torch.device,
    sampling: SamplingTechnique | int = SamplingTechnique.MEDIAN_OF_THREE,
    calls: int = 12,
    capture: bool = True,
) -> list[float]:
    """Microseconds per call of each function. A number for `sampling` asks for the median of that many samples.

    On a GPU, a sample is up to `calls` calls, replayed from a CUDA graph. While one is captured, other threads can
    neither synchronise the device nor draw random numbers. Without `capture`, the calls are queued in advance.
    """
    if device.type != "cuda":
        return sample([_host_sampler(run) for run in runs], sampling)
    if not capture:
        with torch.cuda.device(device):
            return sample([_queue_sampler(run, calls) for run in runs], sampling)
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        return sample([_graph_sampler(run, calls) for run in runs], sampling)


def sample(samplers: Sequence[Callable[[], float]], sampling: SamplingTechnique | int) -> list[float]:
    """One time for each sampler, by this technique or as the median of this many samples."""
    if sampling is SamplingTechnique.TILL_STABLE:
        return [_till_stable(sampler) for sampler in samplers]
    if isinstance(sampling, int):
        count = sampling
    elif sampling is SamplingTechnique.ONCE:
        count = 1
    else:
        count = 3
    rounds = [[sampler() for sampler in samplers] for _ in range(count)]  # in turn, so a drifting clock favours none
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _till_stable(sampler: Callable[[], float]) -> float:
    best = sampler()
    for _ in range(_MOST_SAMPLES - 1):
        before = best
        best = min(best, sampler())
        if best > (1 - _STABLE_GAIN) * before:
            break
    return best


def _host_sampler(run: Run) -> Callable[[], float]:
    """A function that times one call by the host's clock, in microseconds."""

    def sampler() -> float:
        start = time.perf_counter()
        run(0)
        return (time.perf_counter() - start) * 1e6

    return sampler


def _graph_sampler(run: Run, calls: int) -> Callable[[], float]:
    """A function that times a CUDA graph of up to `calls` calls, in microseconds per call."""
    calls = _calls_in_a_sample(run, calls)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for call in range(calls):
            run(call)
    finally:
        graph.capture_end()
    return lambda: _second_of_two(graph.replay) / calls


def _queue_sampler(run: Run, calls: int) -> Callable[[], float]:
    """A function that times up to `calls` queued calls, in microseconds per call.

    The GPU spins while the host queues the calls, so it never waits for the next one.
    """
    calls = _calls_in_a_sample(run, calls)
    hold = _FIRST_HOLD

    def sampler() -> float:
        nonlocal hold
        while True:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            keep_gpu_busy(hold)
            start.record()
            for call in range(calls):
                run(call)
            end.record()
            began_early = start.query()
            end.synchronize()
            if not began_early or hold >= _LONGEST_HOLD:
                return start.elapsed_time(end) * 1e3 / calls
            hold *= 4

    return sampler


def _calls_in_a_sample(run: Run, most: int) -> int:
    one_call = max(1.0, _second_of_two(lambda: run(0)))
    return max(1, min(most, int(_LONG_SAMPLE / one_call)))


def _second_of_two(work: Callable[[], object]) -> float:
    """The microseconds that the GPU spends on the second of two runs of `work`."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # warms up, and keeps the GPU busy while the timed work is queued
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
