"""Choose each int8 activation's scale, the real value of one unit, from the float model's results on samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from ...layouts.errors import BadParamError
from .equalizing import channel_factors
from .network import Kind, Layer
from .tracing import Trace

LARGEST = 127
_BINS = 512


class Observer(Protocol):
    """The part of torch's observers that is used."""

    def __call__(self, values: Tensor, /) -> object: ...

    def calculate_qparams(self) -> tuple[Tensor, Tensor]: ...


def samples(batches: Iterable[Any] | Tensor) -> list[Tensor]:
    """The batches that are not empty, checked."""
    if not isinstance(batches, Iterable):
        raise BadParamError(f"the calibration set is a {type(batches).__name__}, expected batches or one batch")
    checked = list(_checked([batches] if isinstance(batches, Tensor) else batches))
    if not checked:
        raise BadParamError("the calibration set is empty, expected at least one sample")
    return checked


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
            shape = shape or batch.shape[1:]
            if batch.shape[1:] != shape:
                raise BadParamError(f"{what} has samples of shape {list(batch.shape[1:])}, expected {list(shape)}")
            yield batch.detach().clone()  # the caller may fill one buffer again and again


class Calibration(NamedTuple):
    """What the sample batches show of each layer: its equalising factors, its scale and its means."""

    factors: Mapping[Layer, Tensor]
    """What each layer's channels are divided by. The scales and means are those of the divided values."""
    scales: Mapping[Layer, float]
    means: Mapping[Layer, Tensor]
    """The mean of each channel, for the layers whose results are stored."""


def calibrate(trace: Trace, batches: Sequence[Tensor], observer: Callable[[], Observer] | None) -> Calibration:
    """Run the float model twice over the batches: for each channel's range, then for the equalised scales."""
    network = trace.network
    stored = [layer for layer in network.layers if layer in network.stored]
    peaks, sums = ({layer: torch.zeros(layer.shape[0]) for layer in stored} for _ in range(2))

    def measure(layer: Layer, values: Tensor) -> None:
        peaks[layer] = peaks[layer].maximum(values.abs().amax((0, 2)).cpu())
        sums[layer] += values.mean(2).sum(0).cpu()
        if not peaks[layer].isfinite().all():
            raise BadParamError(f"{layer.name} gives NaN or infinity on the calibration set")

    _Watcher(trace, measure).run_all(batches)
    if not peaks[network.layers[0]].any():
        raise BadParamError("the calibration set holds only zeros, expected inputs like those that the model will get")
    factors = channel_factors(network, peaks)
    observers = {
        layer: observer() if observer else _Histogram(layer, float((peaks[layer] / factors[layer]).max()))
        for layer in stored
    }

    def observe(layer: Layer, values: Tensor) -> None:
        values = values / factors[layer].to(values.device)[:, None]
        observers[layer](values.cpu() if observer else values)

    _Watcher(trace, observe).run_all(batches)
    scales: dict[Layer, float] = {}
    for layer in stored:
        scales[layer] = scales[layer.sources[0]] if layer.keeps_scale else _scale_of(observers[layer])
    count = sum(map(len, batches))
    return Calibration(factors, scales, {layer: sums[layer] / count / factors[layer] for layer in stored})


def _scale_of(observer: Observer) -> float:
    """An observer's scale, checked to be one positive number with a zero point of 0."""
    scale, zero_point = observer.calculate_qparams()
    if scale.numel() != 1 or zero_point.any() or not 0 < scale < math.inf:
        raise BadParamError(
            "the observer must give one positive scale and a zero point of 0; "
            "make it with dtype=torch.qint8 and qscheme=torch.per_tensor_symmetric"
        )
    return float(scale)


class _Histogram:
    """The default observer. torch's own are deprecated, and leave no room for inputs unlike the samples."""

    def __init__(self, layer: Layer, largest: float) -> None:
        self._largest = largest
        self._counts = torch.zeros(_BINS, dtype=torch.float64)
        # The fewer pixels a sample has, the less of the tail was seen. An input image's own range is bounded.
        pixels = math.prod(layer.shape[1:])
        self._headroom = 1 if layer.kind is Kind.INPUT and pixels > 1 else 1 + 2 * pixels**-0.25

    def __call__(self, values: Tensor) -> None:
        magnitudes = values[values != 0].abs().clamp(max=self._largest)  # zeros are exact with any scale
        self._counts += torch.histc(magnitudes.cpu(), _BINS, 0, self._largest or 1)  # CUDA's is not deterministic

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point of the range with the least squared error, from rounding and clipping."""
        edges = torch.arange(1, _BINS + 1, dtype=torch.float64)
        beyond = (edges - 0.5 - edges[:, None]).clamp(min=0)
        errors = self._counts.cumsum(0) * (edges / LARGEST) ** 2 / 12 + beyond**2 @ self._counts
        limit = edges[errors.argmin()] / _BINS * self._largest if self._largest else edges[0]
        return limit * self._headroom / LARGEST, torch.zeros(())


class _Watcher(Interpreter):
    """Runs the float model, and shows each stored layer's result to a function, as `[N, C, pixels]`."""

    def __init__(self, trace: Trace, watch: Callable[[Layer, Tensor], None]) -> None:
        super().__init__(trace.program.graph_module)
        self.extra_traceback = False
        self._trace = trace
        self._watch = watch
        first_nodes = {layer: node for node, layer in reversed(trace.layers.items())}
        self._watched = {first_nodes[layer]: layer for layer in trace.network.stored}

    @torch.no_grad()
    def run_all(self, batches: Iterable[Tensor]) -> None:
        example = self._trace.input.meta["val"]
        for batch in batches:
            given = self._trace.weights | {self._trace.input: batch.to(example.device, example.dtype, copy=True)}
            self.run(*(given[node] for node in self.graph.find_nodes(op="placeholder")))

    def run_node(self, node: Node) -> Any:
        if node in self._trace.reshapes:  # traced for another batch size
            value = self.env[node.all_input_nodes[0]].reshape(-1, *node.meta["val"].shape[1:])
            return value.clone() if node.target is torch.ops.aten.clone.default else value
        if node.op == "call_function" and node.meta.get("val") is None:  # so were torch's assertions
            return None
        value = super().run_node(node)
        if layer := self._watched.get(node):
            self._watch(layer, value.float().reshape(len(value), layer.shape[0], -1))
        return value
