"""A packed network as one graph, from the float input to the float outputs."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...layouts import DataType
from ...layouts.algebra import packed_strides
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.pointwise_descriptor import PointwiseDesc
from ...ops.ir.pointwise_modes import PointwiseMode
from ...ops.ir.tensor import Tensor
from ..builders.tensor import TensorBuilder
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..pytorch.functions import POINTWISE, WINDOWED
from ..pytorch.values import copied
from ..symbolic.graph_builder import GraphBuilder
from ..symbolic.symbol import Symbol
from .network import Kind, Layer
from .packing import Packing, Scheme

aten = torch.ops.aten
_ARITHMETIC = {
    aten.add.Tensor: PointwiseMode.ADD,
    aten.sub.Tensor: PointwiseMode.SUB,
    aten.mul.Tensor: PointwiseMode.MUL,
    aten.div.Tensor: PointwiseMode.DIV,
}


class NetworkPlan:
    """For inputs of one form, whose channels are padded already."""

    def __init__(
        self, scheme: Scheme, weights: Mapping[str, torch.Tensor], form: TensorSpec, handle: Handle, tune: bool
    ) -> None:
        graph = _Graph(scheme, weights, handle)
        self._input = graph.input(form).id
        for number, layer in enumerate(scheme.network.layers[1:], start=1):
            graph.add(number, layer)
        self._outputs = [graph.output(layer, form.dtype).id for layer, _ in scheme.network.outputs]
        self._network = scheme.network
        self.plan = graph.builder.build().plan(tune).prepare(graph.constants)

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        results = self.plan({self._input: x})
        pairs = zip(self._outputs, self._network.outputs, strict=True)
        return [results[y][:, : layer.shape[0]].reshape(len(x), *shape) for y, (layer, shape) in pairs]


class _Graph:
    def __init__(self, scheme: Scheme, weights: Mapping[str, torch.Tensor], handle: Handle) -> None:
        self.builder, self.constants = GraphBuilder(handle), dict[Symbol, torch.Tensor]()
        self._scheme, self._weights = scheme, weights
        self._wide: dict[Layer, Symbol] = {}  # results in float32, times their gain
        self._int8: dict[Layer, Symbol] = {}

    def input(self, form: TensorSpec) -> Symbol:
        layer, x = self._scheme.network.layers[0], form.declare(self.builder)
        self._wide[layer] = x * self._scheme.gains[layer]
        # As an output it gets a pass of its own. Fused, the first convolution would round each value once per tap.
        scaled, like = x * (1 / self._scheme.steps[layer]), self._int8_tensor(x.shape)
        self._int8[layer] = scaled.output(DataType.INT8, stride=like.stride, lanes=like.vector_count)
        return x

    def add(self, number: int, layer: Layer) -> None:
        y = self._wide[layer] = self._compute(number, layer)
        if layer in self._scheme.steps:
            rounded = _times(y, 1 / (self._scheme.steps[layer] * self._scheme.gains[layer]))
            self._int8[layer] = copied(rounded, self._int8_tensor(y.shape), DataType.INT8)

    def output(self, layer: Layer, dtype: torch.dtype) -> Symbol:
        return self._wide[layer].output(dtype, stride=_channels_last(self._wide[layer].shape), lanes=1)

    def _compute(self, number: int, layer: Layer) -> Symbol:
        scheme, x = self._scheme, layer.sources[0]
        gain = scheme.gains[layer]
        if layer.geometry:
            options = {name: value for name, value in layer.geometry._asdict().items() if name != "groups"}
            sums = self._int8[x].conv(self._filter(number, layer), **options)
            bias = self._vector(f"{number}.bias", layer, reordered=scheme.packing is Packing.X32)
            return sums * self._vector(f"{number}.scale", layer) + bias
        if layer.kind is Kind.WINDOWED:
            return _times(WINDOWED[layer.operator](self._int8[x], *layer.arguments[1:]), scheme.steps[x] * gain)
        if layer.kind is Kind.SOFTMAX:
            scores = self._real(x, 1)
            return _times(scores.where(scores.index(1) < layer.shape[0], -math.inf).softmax(1, **layer.options), gain)
        inner = gain if layer.is_homogeneous else 1
        if layer.operator in _ARITHMETIC and len(layer.sources) == 2 and not layer.options:
            return _times(self._combined(layer, inner), gain / inner)

        def operand(index: int, argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                return self._vector(f"{number}.operand{index}", layer)
            return self._real(argument, inner) if isinstance(argument, Layer) else argument

        operands = (operand(index, argument) for index, argument in enumerate(layer.arguments))
        return _times(POINTWISE[layer.operator](*operands, **layer.options), gain / inner)

    def _combined(self, layer: Layer, gain: float) -> Symbol:
        """With the steps as the operation's own alphas.

        A multiplication by itself would join the kernel that wrote the int8 operand, and store it again in float32.
        """
        (x, alpha), (b, alpha2) = (self._scaled(source, gain) for source in layer.sources)
        shape = (x.shape[0], x.shape[1], *layer.shape[1:])
        y = Tensor(self.builder.new_id(), shape, _channels_last(shape), DataType.FLOAT, is_virtual=True)
        desc = PointwiseDesc(_ARITHMETIC[layer.operator], DataType.FLOAT)
        self.builder.add_operation(Pointwise(desc, x.tensor, y, b.tensor, alpha=alpha, alpha2=alpha2))
        return Symbol.of(self.builder, y)

    def _real(self, layer: Layer, gain: float) -> Symbol:
        """A layer's result in float32, times `gain`."""
        x, factor = self._scaled(layer, gain)
        return x * factor if layer in self._int8 else _times(x, factor)

    def _scaled(self, layer: Layer, gain: float) -> tuple[Symbol, float]:
        """A layer's result as it is kept, and what makes it `gain` times the real one."""
        if layer in self._int8:
            return self._int8[layer], self._scheme.steps[layer] * gain
        return self._wide[layer], gain / self._scheme.gains[layer]

    def _filter(self, number: int, layer: Layer) -> Symbol:
        w = self._weights[f"{number}.filter"]
        is_vectorised = w.ndim > len(layer.shape) + 1
        return self._constant(w if is_vectorised else w.movedim(-1, 1), reordered=is_vectorised)

    def _vector(self, name: str, layer: Layer, reordered: bool = False) -> Symbol:
        return self._constant(self._weights[name].view(1, -1, *[1] * (len(layer.shape) - 1)), reordered)

    def _constant(self, values: torch.Tensor, reordered: bool) -> Symbol:
        self.constants[symbol := self.builder.input_like(values, reordered=reordered)] = values
        return symbol

    def _int8_tensor(self, shape: tuple[int, ...]) -> Tensor:
        lanes, described = self._scheme.lanes(shape[1]), TensorBuilder().set_id(0).set_data_type(DataType.INT8)
        if lanes == 1:
            return described.set_dim(shape).set_stride(_channels_last(shape)).build()
        return (
            described.set_dim([shape[0], shape[1] // lanes, *shape[2:]])
            .set_vector_count_and_dimension(lanes, 1)
            .build()
        )


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return packed_strides(shape, (0, *range(2, len(shape)), 1))


def _times(x: Symbol, factor: float) -> Symbol:
    """Gains and steps cancel up to the rounding of float64."""
    return x if math.isclose(factor, 1, rel_tol=1e-12) else x * factor
