"""Watch the float model on the samples, one batch at a time, and turn what was seen into int8 layers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from ....layouts.errors import BadParamError
from ...pytorch.importer import simplified
from ...pytorch.nodes import tensor_name
from ...pytorch.programs.trace import Trace
from ..passes.editing import Editor, example, is_float
from ..passes.placement import Activation, Flow, activation_names
from ..passes.products import Product, named_products
from ..passes.recipe import Layer, Quantizer
from . import scales
from .filters import quantized_layer
from .histogram import Histogram
from .simulation import simulate


class Observer(Protocol):
    """The part of torch's observers that is used."""

    def __call__(self, values: Tensor, /) -> object: ...

    def calculate_qparams(self) -> tuple[Tensor, Tensor]: ...


class FloatGraph:
    """The float model's concrete graph for one shape of its inputs."""

    def __init__(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        self.trace = trace
        self.editor = Editor(simplified(trace.module, inputs), trace.module)
        self.products = named_products(self.editor)
        self.names = activation_names(self.editor, self.products)
        self.nodes = {name: node for node, name in self.names.items()}
        self.nodes |= {_input_of(name): product.x for name, product in self.products.items()}


def _input_of(layer: str) -> str:
    return f"the input of {layer}"


class _Mean(NamedTuple):
    """The sums of a product's input channels, and the number of terms in each."""

    sums: Tensor
    terms: int


class Calibration:
    """What the batches so far show of the activations around some layers. Its size does not grow with their number."""

    def __init__(self, graph: FloatGraph, layers: Collection[str], observer: Callable[[], Observer] | None) -> None:
        self._graph, self._products = graph, {name: graph.products[name] for name in layers}
        found = Flow(graph.editor, self._products.values()).activations()
        self._activations = {graph.names[activation.node]: activation for activation in found}
        for name, product in self._products.items():
            if not _is_served(product, found):  # its input is rounded once more, as it stands
                readers = {product: torch.arange(product.channels)}
                self._activations[_input_of(name)] = Activation(product.x, 1, readers, product.reads_zeros)
        self._observers = {name: observer() for name in self._activations} if observer else {}
        self._histograms = {
            name: Histogram(activation.channels, activation.node.meta["device"])
            for name, activation in self._activations.items()
            if not observer
        }
        self._means = dict.fromkeys(self._products, _Mean(torch.zeros(()), 0))

    def add(self, graph: FloatGraph, inputs: Sequence[Tensor], what: str) -> None:
        watched: dict[Node, list[str]] = {}
        for name, activation in self._activations.items():
            if (node := graph.nodes.get(name)) and is_float(node) and _has_channels_of(node, activation):
                watched.setdefault(node, []).append(name)
        layers = {product.node: name for name, product in graph.products.items() if name in self._products}

        def watch(node: Node, value: Any, values: Mapping[Node, Any]) -> None:
            for name in watched.get(node, ()):
                kept = value.masked_fill(value.isneginf(), 0)  # it pads a max pooling, and may saturate
                _require_finite(kept, node, inputs, what)
                self._observe(name, kept)
            if name := layers.get(node, ""):
                x, (sums, count) = values[Product(node).x], self._means[name]
                own = x.sum([0, *range(2, x.ndim)], dtype=torch.float64)
                _require_finite(own, Product(node).x, inputs, what)
                self._means[name] = _Mean(sums + own, count + x.numel() // x.shape[1])

        simulate(graph.editor.graph, graph.trace.module, inputs, watch)

    def decide(self) -> tuple[dict[str, Layer], dict[str, Quantizer]]:
        """The int8 layers, and the grids of the activations between them, by name."""
        editor, activations = self._graph.editor, self._activations
        if self._observers:
            grids = {name: _observed(self._observers[name], activation) for name, activation in activations.items()}
        else:
            limits = {activations[name]: histogram.limits() for name, histogram in self._histograms.items()}
            grids = dict(zip(activations, scales.quantizers(editor, limits), strict=True))
        layers = {}
        for name, product in self._products.items():
            inputs = Quantizer(torch.ones(product.channels).float(), torch.zeros(product.channels).float())
            for key, activation in activations.items():
                if (seen := activation.readers.get(product)) is not None:
                    for own, theirs in zip(inputs, grids[key], strict=True):
                        own[seen >= 0] = theirs.flatten()[seen[seen >= 0]]
            sums, count = self._means[name]
            layers[name] = quantized_layer(product, editor.value(product.w), inputs, sums / count)
        return layers, {name: grid for name, grid in grids.items() if name in self._graph.names.values()}

    def _observe(self, name: str, value: Tensor) -> None:
        if self._observers:
            self._observers[name](value.float().cpu())
            return
        activation = self._activations[name]
        if activation.axis is not None:
            value = value.movedim(activation.axis, 1)
        self._histograms[name].add(value.reshape(len(value) if value.ndim > 1 else 1, activation.channels, -1))


def _is_served(product: Product, activations: Sequence[Activation]) -> bool:
    """Whether each of a product's channels is a channel of some activation."""
    seen = [found.readers[product] >= 0 for found in activations if product in found.readers]
    return bool(seen) and bool((torch.stack(seen).sum(0) == 1).all())


def _has_channels_of(node: Node, activation: Activation) -> bool:
    shape = example(node).shape
    is_alike = len(shape) == example(activation.node).ndim
    return is_alike and (activation.axis is None or shape[activation.axis] == activation.channels)


def _require_finite(value: Tensor, node: Node, inputs: Sequence[Tensor], what: str) -> None:
    if not all(bound.isfinite() for bound in value.aminmax()):
        if not all(x.isfinite().all() for x in inputs):
            raise BadParamError(f"{what} holds NaN or infinity, expected finite values")
        raise BadParamError(f"{tensor_name(node)} gives NaN or infinity on the calibration set, in {what}")


def _observed(observer: Observer, activation: Activation) -> Quantizer:
    """An observer's scale, checked to be one positive number with a zero point of 0."""
    scale, zero_point = observer.calculate_qparams()
    if scale.numel() != 1 or zero_point.any() or not 0 < scale < math.inf:
        raise BadParamError(
            "the observer must give one positive scale and a zero point of 0; "
            "make it with dtype=torch.qint8 and qscheme=torch.per_tensor_symmetric"
        )
    ones = activation.shaped(torch.ones(activation.channels, dtype=torch.float32))
    return Quantizer(ones * float(scale), torch.zeros_like(ones))
