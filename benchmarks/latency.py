"""The host's costs: planning with cold and warm caches, tuning, and one call."""

import argparse
import itertools
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

import tridnn.frontend as fe
from tridnn.frontend.search import trial

from . import saving
from .case import like

_CALLS, _ROUNDS = 500, 7


def _layer(batch: int, size: int, is_scaled: bool = False) -> tuple[fe.OperationGraph, dict[fe.Symbol, Any]]:
    g, examples = fe.GraphBuilder(fe.Handle()), (like(batch, 128, size, size), like(128, 128, 3, 3), like(1, 128, 1, 1))
    x, w, bias = symbols = list(map(g.input_like, examples))
    scales = {g.scalar(torch.float32): 1.0} if is_scaled else {}
    y = (math.prod(scales, start=x.conv(w, padding=1)) + bias).relu().output()
    return g.build(), dict(zip([*symbols, y], (*examples, examples[0]), strict=True)) | scales


def plan_seconds(tune: bool) -> dict[str, float]:
    """In a new process, once torch has its CUDA context."""
    torch.empty(1, device="cuda").zero_().item()
    with mock.patch.object(trial, "microseconds", wraps=vars(trial)["microseconds"]) as clock:
        start = time.perf_counter()
        _layer(128, 28)[0].plan(tune)
        return {"seconds": round(time.perf_counter() - start, 3), "timings": clock.call_count}


def call_microseconds() -> dict[str, float]:
    graph, examples = _layer(1, 4)
    sets = [{symbol: torch.zeros_like(t, device="cuda") for symbol, t in examples.items()} for _ in range(_CALLS)]
    packs = [fe.VariantPackBuilder().set_data_pointers(data).build() for data in sets]
    plan, (x, w, *_), each = graph.plan(), sets[0].values(), itertools.cycle(packs)

    graph, examples = _layer(1, 4, is_scaled=True)
    scaled_sets: list[list[torch.Tensor | float]] = [[*data.values(), float(n)] for n, data in enumerate(sets)]
    scaled_packs = [fe.VariantPackBuilder().set_uids(list(examples)).set_data_pointers(d).build() for d in scaled_sets]
    scaled, each_scaled = graph.plan(), itertools.cycle(scaled_packs)

    def best(call: Callable[[], object]) -> float:
        times = []
        for _ in range(_ROUNDS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            times.append(time.perf_counter() - start)
        return round(min(times) / _CALLS * 1e6, 1)

    return {
        "a bound call": best(plan.bind(packs[0])),
        "plan.execute": best(lambda: plan.execute(packs[0])),
        "plan.execute, new addresses": best(lambda: plan.execute(next(each))),
        "plan.execute, new addresses and a new scalar": best(lambda: scaled.execute(next(each_scaled))),
        "F.conv2d": best(lambda: F.conv2d(x, w, padding=1)),
    }


def main() -> None:
    options = saving.parse(argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__))
    results: dict[str, Any] = {}
    for name, tune in (("default plan", False), ("tuning", True)):
        with tempfile.TemporaryDirectory() as empty:
            os.environ.update(TRIDNN_CACHE_DIR=f"{empty}/tridnn", TRITON_CACHE_DIR=f"{empty}/triton")
            for caches in ("cold", "warm"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    results[f"{name}, {caches}"] = pool.submit(plan_seconds, tune).result()
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TRIDNN_CACHE_DIR=f"{empty}/tridnn", TRITON_CACHE_DIR=f"{empty}/triton")
        results["microseconds per call"] = call_microseconds()
    print(*(f"{name}: {figures}" for name, figures in results.items()), sep="\n")
    saving.save(options.output, **results)


if __name__ == "__main__":
    main()
