"""Choose each int8 activation's step, the real value of one unit, from the float model's results on sample batches."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from ...layouts.errors import BadParamError
from .network import Layer
from .tracing import Trace

LARGEST = 127
_BINS = 2048


def samples(batches: Iterable[Any] | Tensor) -> tuple[tuple[int, ...], Iterator[Tensor]]:
    """The shape of one sample, and the batches, which are read once and checked as they come."""
    if not isinstance(batches, Iterable):
        raise BadParamError(f"the calibration set is a {type(batches).__name__}, expected batches or one batch")
    checked = _checked([batches] if isinstance(batches, Tensor) else batches)
    if (first := next(checked, None)) is None:
        raise BadParamError("the calibration set is empty, expected at least one sample")
    return tuple(first.shape[1:]), itertools.chain([first], checked)


def _checked(batches: Iterable[Any]) -> Iterator[Tensor]:
    shape = None
    for number, item in enumerate(batches):
        batch = item[0] if isinstance(item, tuple | list) and item else item  # a DataLoader's images and labels
        what = f"calibration batch {number}"
        if not isinstance(batch, Tensor):
            raise BadParamError(
                f"{what} is a {type(batch).__name__}, expected a tensor, or a pair that starts with one"
            )
        if not batch.is_floating_point() or not 2 <= batch.ndim <= 5:
            raise BadParamError(f"{what} is {batch.dtype} of shape {list(batch.shape)}, expected floats as [N, C, ...]")
        if not batch.isfinite().all():
            raise BadParamError(f"{what} holds NaN or infinity, expected finite values")
        if batch.numel():
            if batch.shape[1:] != (shape := shape or batch.shape[1:]):
                raise BadParamError(f"{what} has samples of shape {list(batch.shape[1:])}, expected {list(shape)}")
            yield batch


class Histogram:
    """Of magnitudes. Its range grows by powers of two, which merges whole bins."""

    def __init__(self) -> None:
        self.counts, self.limit = torch.zeros(_BINS, dtype=torch.float64), 0.0

    def add(self, magnitudes: Tensor, largest: float) -> None:
        self.limit = self.limit or largest
        while self.limit < largest:
            self.counts = torch.cat([self.counts.view(-1, 2).sum(1), torch.zeros(_BINS // 2)])
            self.limit *= 2
        if largest:  # zeros are exact with any step
            self.counts += torch.histc(magnitudes[magnitudes > 0], _BINS, 0, self.limit).cpu()

    def step(self) -> float:
        """The one with the least squared error: rounding's within its range, and clipping's beyond."""
        if not self.limit:
            return 1.0
        edges = torch.arange(1, _BINS + 1, dtype=torch.float64)
        beyond = (edges - 0.5 - edges[:, None]).clamp(min=0)
        errors = self.counts.cumsum(0) * (edges / LARGEST) ** 2 / 12 + beyond**2 @ self.counts
        return float(edges[errors.argmin()]) * self.limit / _BINS / LARGEST


class _Observer(Interpreter):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.program.graph_module)
        self.extra_traceback, self._trace = False, trace
        first_nodes = {layer: node for node, layer in reversed(trace.layers.items())}
        self._watched = {node: layer for layer, node in first_nodes.items() if layer in trace.network.stored}
        self.histograms = {layer: Histogram() for layer in self._watched.values()}

    def run_node(self, node: Node) -> Any:
        if node in self._trace.reshapes:  # traced for another batch size
            value = self.env[node.all_input_nodes[0]].reshape(-1, *node.meta["val"].shape[1:])
            return value.clone() if node.target is torch.ops.aten.clone.default else value
        value = super().run_node(node) if node.op != "call_function" or node.meta.get("val") is not None else None
        if layer := self._watched.get(node):
            magnitudes = value.float().abs()
            if not (largest := magnitudes.max().item()) < float("inf"):
                raise BadParamError(
                    f"{layer.name} gives NaN or infinity on the calibration set, expected finite values"
                )
            self.histograms[layer].add(magnitudes, largest)
        return value


def calibrate(trace: Trace, batches: Iterable[Tensor]) -> dict[Layer, float]:
    """The step of each layer whose result is stored."""
    observer, example = _Observer(trace), trace.input.meta["val"]
    with torch.no_grad():
        for batch in batches:
            given = trace.weights | {trace.input: batch.to(example.device, example.dtype, copy=True)}
            observer.run(*(given[node] for node in trace.program.graph.find_nodes(op="placeholder")))
    steps: dict[Layer, float] = {}
    for layer in filter(trace.network.stored.__contains__, trace.network.layers):
        steps[layer] = steps[layer.sources[0]] if layer.keeps_step else observer.histograms[layer].step()
    return steps
