"""Measure one layer in every group."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from tridnn import layouts
from tridnn.frontend.search.timing import microseconds

from .cases import BUFFER_SETS, Case, Layer, Run
from .cudnn_classic import classic_run
from .cudnn_graph import graph_runs, torch_runs
from .ours import Ours

_CALLS, _REPLAYS = 3 * BUFFER_SETS, 9
_FINALISTS = 3

Ways = dict[str, Callable[[], Run]]
"""cuDNN's ways to a result, by name. Making one can fail where cuDNN does not support it."""


class Measurement:
    """Making one builds and compiles. `rows` does the timing, and needs the GPU to itself."""

    def __init__(self, layer: Layer, groups: tuple[str, ...]) -> None:
        torch.manual_seed(0)
        self.layer = layer
        dtypes = {group: torch.float16 if group == "fp16" else torch.int8 for group in groups}
        cases = {dtype: Case(layer, dtype) for dtype in dict.fromkeys(dtypes.values())}
        peers = {dtype: _cudnn_ways(case) for dtype, case in cases.items()}
        self.entries = {g: (cases[dtype], Ours(cases[dtype], g == "x32"), peers[dtype]) for g, dtype in dtypes.items()}
        for _, ours, _ in self.entries.values():
            ours.compile_candidates()
        torch.cuda.synchronize()

    def rows(self) -> list[dict[str, Any]]:
        return [self._row(group, *entry) for group, entry in self.entries.items()]

    def _row(self, group: str, case: Case, ours: Ours, ways: Ways) -> dict[str, Any]:
        plan = ours.graph.plan(tune=True)
        tuned, untuned = ours.runner(plan), ours.runner(ours.graph.plan())
        if not (case.is_right(tuned) and case.is_right(untuned)):
            raise AssertionError(f"{group} {self.layer}: tridnn's output is wrong")
        peers = _fastest(case, ways, _FINALISTS, BUFFER_SETS)
        our_time, untuned_time, *times = microseconds(
            [tuned, untuned, *peers.values()], case.w.device, _REPLAYS, _CALLS
        )
        cudnn_time, way = min(zip(times, peers, strict=True))
        row = {
            "group": group,
            "layer": str(self.layer),
            "cudnn_us": round(cudnn_time, 2),
            "tridnn_us": round(our_time, 2),
            "ratio": round(cudnn_time / our_time, 3),
            "tridnn_untuned_us": round(untuned_time, 2),
            "tridnn_config": plan.engine_config.describe(),
            "cudnn_way": way,
            "cudnn_ways_tried": len(ways),
        }
        if group == "x32":
            own = _fastest(case, _cudnn_x32_ways(case, ours), 1, calls=1).values()
            row["cudnn_x32_us"] = round(microseconds(list(own), case.w.device, 3, BUFFER_SETS)[0], 1) if own else None
        return row


def _cudnn_ways(case: Case) -> Ways:
    runs = graph_runs(case) | (graph_runs(case, per_channel=False) if case.is_int8 else torch_runs(case))
    ways: Ways = {name: functools.partial(lambda run: run, run) for name, run in runs.items()}
    if case.is_int8:
        ways["classic"] = functools.partial(classic_run, case, case.xs, case.w, case.zs, case.bias, case.ys)
    return ways


def _cudnn_x32_ways(case: Case, ours: Ours) -> Ways:
    plain = layouts.to_vect_c(case.w, 32)
    return {
        "classic x32": functools.partial(classic_run, case, ours.xs, plain, ours.zs, case.bias, ours.ys),
        "classic x32, reordered": functools.partial(
            classic_run, case, ours.xs, ours.w, ours.zs, ours.bias, ours.ys, True
        ),
    }


def _fastest(case: Case, ways: Ways, count: int, calls: int) -> dict[str, Run]:
    """The fastest few of the ways that work and give the right output."""
    right = {}
    for name, make in ways.items():
        try:
            if case.is_right(run := make()):
                right[name] = run
            else:
                print(f"{case.layer}: cuDNN's {name} gave a wrong output", file=sys.stderr)
        except RuntimeError as error:
            print(f"{case.layer}: cuDNN's {name} failed: {error}", file=sys.stderr)
    times = dict(zip(right, microseconds(list(right.values()), case.w.device, 2, calls), strict=True))
    return {name: right[name] for name in sorted(right, key=times.__getitem__)[:count]}
