"""Time work on a device, without the host's share."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def microseconds(
    runs: Sequence[Callable[[int], object]], device: torch.device, calls: int = 12, replays: int = 5
) -> list[float]:
    """The median time of one call to each function, which is given the number of the call.

    On a GPU, `calls` calls are replayed from a CUDA graph. The functions take turns, so a drifting clock favours none.
    """
    if device.type != "cuda":
        return [_on_host(run) for run in runs]
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        graphs = [_capture(run, calls) for run in runs]
        rounds = [[_replay(graph) for graph in graphs] for _ in range(replays + 1)]
    return [statistics.median(times[1:]) / calls for times in zip(*rounds, strict=True)]


def _on_host(run: Callable[[int], object]) -> float:
    start = time.perf_counter()
    run(0)
    return (time.perf_counter() - start) * 1e6


def _capture(run: Callable[[int], object], calls: int) -> torch.cuda.CUDAGraph:
    run(0)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for call in range(calls):
            run(call)
    finally:
        graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
