"""How soon ResNet-50 in fp16 answers: compiled with cold and warm caches, at new batch sizes, and from a bundle."""

import argparse
import functools
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tridnn.frontend import pytorch
from tridnn.frontend.pytorch import compiler as backend
from tridnn.ops.runtime import compiler

from . import saving
from .networks.catalog import network

_BATCH, _LARGEST = 128, 256
_MOST_ERROR = 0.02  # relative, against float32


def _resnet(device: str, count: int) -> tuple[nn.Module, Tensor]:
    """The model and its inputs, which are the same in every process."""
    torch.manual_seed(0)
    chosen = network("resnet50")
    model = chosen.with_random_weights(chosen.inputs(4, None, "cpu").float())
    return model.half().to(device), chosen.inputs(count, None, "cpu").to(device)


def _timed(call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return result, round(time.perf_counter() - start, 3)


def _is_right(found: Tensor, exact: Tensor) -> bool:
    """Whether each sample is."""
    return bool(((found.float() - exact).norm(dim=1) <= _MOST_ERROR * exact.norm(dim=1)).all())


def _exact(model: nn.Module, x: Tensor) -> Tensor:
    with torch.backends.cudnn.flags(enabled=False):
        return torch.cat([model.float()(part.float()) for part in x.chunk(4)])


@torch.no_grad()
def first_call() -> dict[str, Any]:
    """tridnn's share is all that follows torch's tracing: importing, planning, compiling, loading and running."""
    model, x = _resnet("cuda", _BATCH)
    compiled, shares, run = torch.compile(model, backend=pytorch.backend), [], backend._Inference.__call__

    def timed_run(graph: Any, inputs: list[Any]) -> Any:
        outputs, seconds = _timed(lambda: run(graph, inputs))
        shares.append(seconds)
        return outputs

    with mock.patch.object(backend._Inference, "__call__", timed_run):
        y, seconds = _timed(lambda: compiled(x))
    return {"seconds": seconds, "tridnn_seconds": sum(shares), "is_right": _is_right(y, _exact(model, x))}


class _Collections:
    """The seconds of Python's garbage collections. A full one may start at any allocation, and takes long."""

    def __init__(self) -> None:
        self.seconds = 0.0
        gc.callbacks.append(self._note)

    def _note(self, phase: str, _: object) -> None:
        self.seconds += time.perf_counter() * (1 if phase == "stop" else -1)


@torch.no_grad()
def every_batch_size() -> dict[str, Any]:
    """The first call at each size in turn. torch traces again at the second, with the batch left free."""
    model, x = _resnet("cuda", _LARGEST)
    compiled, collections = torch.compile(model, backend=pytorch.backend), _Collections()
    results, compiling, others, without_collections = [], {}, [], []
    with mock.patch.object(compiler, "_compile", wraps=compiler._compile) as compiles:
        for batch in range(1, _LARGEST + 1):
            compiles.reset_mock()
            collections.seconds = 0
            y, seconds = _timed(functools.partial(compiled, x[:batch].detach()))
            results.append(y)
            if compiles.called:
                compiling[batch] = {"kernels": compiles.call_count, "seconds": seconds}
            else:
                others.append(seconds)
                without_collections.append(round(seconds - collections.seconds, 3))
    exact = _exact(model, x)
    return {
        "sizes_that_compile": compiling,
        "median_seconds_of_others": statistics.median(others),
        "slowest_of_others": sorted(others)[-5:],
        "slowest_without_garbage_collection": max(without_collections),
        "is_right": all(_is_right(y, exact[: len(y)]) for y in results),
    }


@torch.no_grad()
def export(path: Path) -> dict[str, Any]:
    assert not torch.cuda.is_available()
    model, x = _resnet("cpu", 2)
    start = time.perf_counter()
    pytorch.export(model, (x,), path, target="h100", batch=(1, _LARGEST))
    return {"seconds": round(time.perf_counter() - start, 1), "mebibytes": round(path.stat().st_size / 2**20, 1)}


@torch.no_grad()
def load(path: Path) -> dict[str, Any]:
    """From the call of `load` to the first result, once torch has its CUDA context."""
    model, x = _resnet("cpu", _LARGEST)
    x, loaded = x.cuda(), []

    def first_result() -> Tensor:
        loaded.append(pytorch.load(path))
        return loaded[0](x[:_BATCH])

    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("a bundle compiles nothing")):
        y, seconds = _timed(first_result)
        later = [_timed(functools.partial(loaded[0], x[:batch])) for batch in (1, 2, 7, 16, 33, 65, 129, 256)]
    exact = _exact(model.cuda(), x)
    is_right = all(_is_right(found, exact[: len(found)]) for found in (y, *(found for found, _ in later)))
    return {"seconds": seconds, "most_seconds_of_other_sizes": max(taken for _, taken in later), "is_right": is_right}


def _in_a_new_process(caches: Path, function: Callable[..., Any], *arguments: object, **environment: str) -> Any:
    folders = {f"{name.upper()}_CACHE_DIR": str(caches / name) for name in ("tridnn", "triton", "torchinductor")}
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, folders | environment), ProcessPoolExecutor(1, spawn) as pool:
        figures = pool.submit(function, *arguments).result()
    print(f"{function.__name__}: {figures}", flush=True)
    return figures


def main() -> None:
    options = saving.parse(argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__))
    results: dict[str, Any] = {"cores": len(os.sched_getaffinity(0))}
    with tempfile.TemporaryDirectory() as name:
        folder, bundle = Path(name), Path(name) / "resnet50.bundle"
        for caches in ("cold", "warm"):
            results[f"first call, {caches}"] = _in_a_new_process(folder / "first", first_call)
        results["every batch size"] = _in_a_new_process(folder / "sizes", every_batch_size)
        results["export"] = _in_a_new_process(folder / "export", export, bundle, CUDA_VISIBLE_DEVICES="")
        results["load"] = _in_a_new_process(folder / "load", load, bundle)
    saving.save(options.output, **results)


if __name__ == "__main__":
    main()
