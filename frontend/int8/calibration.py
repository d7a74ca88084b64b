"""Choose each int8 activation's step, the real value of one unit, from the float model's results on sample batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from ...layouts.errors import BadParamError
from .network import Layer
from .tracing import Trace

LARGEST = 127


class Observer(Protocol):
    """The part of torch's observers that is used."""

    def __call__(self, values: Tensor, /) -> object: ...

    def calculate_qparams(self) -> tuple[Tensor, Tensor]: ...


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


class Calibration(NamedTuple):
    """Of each layer whose result is stored."""

    steps: dict[Layer, float]
    means: dict[Layer, Tensor]
    """Per channel."""


class _Statistics:
    def __init__(self, layer: Layer, observer: Observer | None) -> None:
        self._layer, self._observer = layer, observer
        self._largest, self._sums, self._count = 0.0, torch.zeros(layer.shape[0], dtype=torch.float64), 0

    def add(self, value: Tensor) -> None:
        value = value.float().reshape(len(value), self._layer.shape[0], -1)
        if not (largest := value.abs().max().item()) < math.inf:
            raise BadParamError(f"{self._layer.name} gives NaN or infinity on the calibration set")
        self._largest, self._count = max(self._largest, largest), self._count + len(value)
        self._sums += value.mean(2).sum(0).cpu()
        if self._observer is not None:
            self._observer(value.cpu())

    @property
    def mean(self) -> Tensor:
        return (self._sums / self._count).float()

    @property
    def step(self) -> float:
        if self._observer is None:
            # Other inputs will pass the largest value seen, and clipping them costs more than a coarser step does.
            # The fewer pixels a sample has, the less of the tail was seen.
            headroom = 1 + 2 * math.prod(self._layer.shape[1:]) ** -0.25
            return self._largest * headroom / LARGEST or 1.0
        scale, zero_point = self._observer.calculate_qparams()
        if scale.numel() != 1 or zero_point.any() or not 0 < scale < math.inf:
            raise BadParamError(
                "the observer must give one positive scale and a zero point of 0; "
                "make it with dtype=torch.qint8 and qscheme=torch.per_tensor_symmetric"
            )
        return float(scale)


class _Watcher(Interpreter):
    def __init__(self, trace: Trace, observer: Callable[[], Observer] | None) -> None:
        super().__init__(trace.program.graph_module)
        self.extra_traceback, self._reshapes = False, trace.reshapes
        self.statistics = {
            layer: _Statistics(layer, observer() if observer else None) for layer in trace.network.stored
        }
        first_nodes = {layer: node for node, layer in reversed(trace.layers.items())}
        self._watched = {first_nodes[layer]: found for layer, found in self.statistics.items()}

    def run_node(self, node: Node) -> Any:
        if node in self._reshapes:  # traced for another batch size
            value = self.env[node.all_input_nodes[0]].reshape(-1, *node.meta["val"].shape[1:])
            return value.clone() if node.target is torch.ops.aten.clone.default else value
        if node.op == "call_function" and node.meta.get("val") is None:  # so were torch's assertions
            return None
        value = super().run_node(node)
        if node in self._watched:
            self._watched[node].add(value)
        return value


def calibrate(trace: Trace, batches: Iterable[Tensor], observer: Callable[[], Observer] | None) -> Calibration:
    watcher, example = _Watcher(trace, observer), trace.input.meta["val"]
    with torch.no_grad():
        for batch in batches:
            given = trace.weights | {trace.input: batch.to(example.device, example.dtype, copy=True)}
            watcher.run(*(given[node] for node in trace.program.graph.find_nodes(op="placeholder")))
    steps: dict[Layer, float] = {}
    for layer in filter(trace.network.stored.__contains__, trace.network.layers):
        steps[layer] = steps[layer.sources[0]] if layer.keeps_step else watcher.statistics[layer].step
    return Calibration(steps, {layer: found.mean for layer, found in watcher.statistics.items()})
