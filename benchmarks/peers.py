"""Every way that cuDNN has to a case's result, and the fastest of them."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tridnn.frontend.search.timing import microseconds

from .case import BUFFER_SETS, Case, Data, Run, Tensors
from .cudnn_classic import classic_run
from .cudnn_graph import CudnnGraph
from .layers import Fused

_FINALISTS = 3
_SLACK = 10  # times our own tolerance, since some of its fastest filter gradients are less accurate


def fastest(runs: dict[str, Run], count: int, calls: int = BUFFER_SETS) -> dict[str, Run]:
    times = dict(zip(runs, microseconds(list(runs.values()), torch.device("cuda"), 2, calls), strict=True))
    return {name: runs[name] for name in sorted(runs, key=times.__getitem__)[:count]}


def working(data: Data, runs: dict[str, Run], checked: bool = True) -> dict[str, Run]:
    """Those that run and give the right output."""
    found = {}
    for name, run in runs.items():
        try:
            if data.is_right(run, _SLACK) if checked else run(0):
                found[name] = run
            else:
                _report(data.case, f"{name} gave a wrong output")
        except RuntimeError as error:
            _report(data.case, f"{name} failed: {error}")
    return found


class Peers:
    """Making one builds and compiles."""

    def __init__(self, case: Case) -> None:
        self._splits, self._calls = [], case.torch_calls()
        for number, stages in enumerate(case.in_cudnn()):
            try:
                self._splits.append([CudnnGraph(case, stage) for stage in stages])
            except RuntimeError as error:
                _report(case, f"spelling {number}, in {len(stages)} graph(s), was refused: {error}")
        if case.compiles:
            self._calls["torch.compile"] = compiled = torch.compile(case.in_torch, dynamic=False)
            compiled(SimpleNamespace(**{n: case.sample(n, t) for n, t in (case.activations | case.weights).items()}))

    def finalists(self, data: Data) -> tuple[dict[str, Run], int]:
        """And how many ways gave the right output."""
        runs: dict[str, Run] = {name: functools.partial(_call, call, data) for name, call in self._calls.items()}
        for number, graphs in enumerate(self._splits):
            runs |= {f"graph spelling {number}: {name}": run for name, run in _chains(graphs, data).items()}
        if isinstance(data.case, Fused) and data.case.is_int8:
            runs["classic"] = classic_run(data.case, data.sets)
        right = working(data, runs)
        return fastest(right, _FINALISTS), len(right)


def _call(call: Callable[[Any], Tensors], data: Data, number: int) -> Tensors:
    return call(SimpleNamespace(**data[number]))


def _chains(graphs: Sequence[CudnnGraph], data: Data) -> dict[str, Run]:
    """Every plan of a lone graph. Of several, every combination of the fastest few."""
    workspace = torch.empty(max(graph.workspace_size for graph in graphs) + 1, dtype=torch.uint8, device="cuda")

    def run(steps: Sequence[tuple[CudnnGraph, str]], call: int) -> Tensors:
        for graph, plan in steps:
            graph.execute(plan, data[call], workspace)
        return {name: data[call][name] for graph, _ in steps for name in graph.written}

    options: list[dict[str, Run]] = [{p: functools.partial(run, [(g, p)]) for p in g.plans} for g in graphs]
    if len(graphs) > 1:
        options = [fastest(working(data, runs, checked=False), _FINALISTS) for runs in options]
    return {
        " + ".join(plans): functools.partial(run, list(zip(graphs, plans, strict=True)))
        for plans in itertools.product(*options)
    }


def _report(case: Case, message: str) -> None:
    print(f"{case.group} {case.name}: cuDNN's {message[:300]}", file=sys.stderr)
