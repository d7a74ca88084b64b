"""The operations that only move memory, on tensors of 256 MB or more, as shares of a copy's bandwidth."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import tridnn.frontend as fe
from tridnn.frontend.search.timing import microseconds

from . import saving
from .case import like

_IMAGE, _ROWS = like(128, 128, 96, 96), like(36864, 4096, channels_last=False)
_PLANES, _BYTES = (
    like(*_IMAGE.shape, channels_last=False),
    like(256, 128, 96, 96, dtype=torch.int8, channels_last=False),
)

_silu, _pool = torch.nn.functional.silu, torch.nn.functional.max_pool2d
_batch_norm = functools.partial(torch.nn.functional.batch_norm, running_mean=None, running_var=None, training=True)

Build = Callable[[fe.Symbol], fe.Symbol]

# The input, the graph, the right answer, and how often the input has to be read.
CASES: dict[str, tuple[torch.Tensor, Build, Callable[[torch.Tensor], torch.Tensor], int]] = {
    "pointwise: scale, shift, SiLU": (_IMAGE, lambda x: (x * 2 + 1).silu().output(), lambda x: _silu(x * 2 + 1), 1),
    "sum of each row": (_ROWS, lambda x: x.sum(1).output(), lambda x: x.sum(1), 1),
    "sum of each channel": (_IMAGE, lambda x: x.sum([0, 2, 3]).output(), lambda x: x.sum((0, 2, 3)), 1),
    "softmax": (_ROWS, lambda x: x.softmax(1).output(), lambda x: x.softmax(1), 1),
    "layer norm": (_ROWS, lambda x: x.layer_norm().output(), lambda x: torch.layer_norm(x, [4096]), 1),
    "batch norm, training": (_IMAGE, lambda x: x.norm(fe.NormMode.BATCH_NORM).y.output(), _batch_norm, 2),
    "max pooling 3x3, stride 2": (_IMAGE, lambda x: x.max_pool(3, 2, 1).output(), lambda x: _pool(x, 3, 2, 1), 1),
    "NCHW to NHWC": (_PLANES, lambda x: x.output(stride=_IMAGE.stride()), lambda x: x, 1),
    "NHWC to NCHW": (_IMAGE, lambda x: x.output(stride=_PLANES.stride()), lambda x: x, 1),
    "NCHW to NCHW_VECT_C": (_BYTES, lambda x: x.output(lanes=32), lambda x: x.unflatten(1, (-1, 32)).movedim(2, -1), 1),
}


def graph_of(name: str, handle: fe.Handle) -> tuple[fe.OperationGraph, fe.Symbol, fe.Symbol]:
    example, build, _, _ = CASES[name]
    g = fe.GraphBuilder(handle)
    y = build(x := g.input_like(example))
    return g.build(), x, y


def measure(name: str) -> dict[str, Any]:
    (example, _, reference, reads), (graph, x, y) = CASES[name], graph_of(name, fe.Handle())
    values = (torch.empty_like(example, dtype=torch.float16, device="cuda").normal_() * 4).to(example.dtype)
    plan, copy = graph.plan(tune=True), torch.empty_like(values)
    out, expected = plan({x: values})[y], reference(values.float())
    if not (out.float().view(expected.shape) - expected).norm() <= 1e-3 * expected.norm():
        raise AssertionError(f"{name}: tridnn's output is wrong")
    runs = [lambda _: plan({x: values, y: out}), lambda _: copy.copy_(values)]
    ours, copying = microseconds(runs, values.device, 9)
    share = (reads * values.nbytes + out.nbytes) / ours / (2 * values.nbytes / copying)
    print(f"| {name} | {ours:.0f} | {share:.0%} |", flush=True)
    return {
        "case": name,
        "tridnn_us": ours,
        "copy_us": copying,
        "share": share,
        "config": plan.engine_config.describe(),
    }


def main() -> None:
    options = saving.parse(argparse.ArgumentParser(prog="python -m benchmarks.bandwidth", description=__doc__))
    print("| Operation | Microseconds | Share of a copy's bandwidth |\n|---|--:|--:|")
    saving.save(options.output, rows=list(map(measure, CASES)))


if __name__ == "__main__":
    main()
