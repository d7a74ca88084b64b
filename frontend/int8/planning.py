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
    """A packed network's prepared plan, for inputs of one spec whose channels are padded already."""

    def __init__(
        self, scheme: Scheme, weights: Mapping[str, torch.Tensor], spec: TensorSpec, handle: Handle, tune: bool
    ) -> None:
        graph = _Graph(scheme, weights, handle)
        self._input = graph.input(spec).id
        for number, layer in enumerate(scheme.network.layers[1:], start=1):
            graph.add(number, layer)
        self._outputs = [graph.output(layer, spec.dtype).id for layer, _ in scheme.network.outputs]
        self._network = scheme.network
        self.plan = graph.builder.build().plan(tune).prepare(graph.constants)

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        results = self.plan({self._input: x})
        pairs = zip(self._outputs, self._network.outputs, strict=True)
        return [results[y][:, : layer.shape[0]].reshape(len(x), *shape) for y, (layer, shape) in pairs]


class _Graph:
    """A packed network's graph while it is built, with the weights that its plan is to hold."""

    def __init__(self, scheme: Scheme, weights: Mapping[str, torch.Tensor], handle: Handle) -> None:
        self.builder = GraphBuilder(handle)
        self.constants: dict[Symbol, torch.Tensor] = {}
        self._scheme, self._weights = scheme, weights
        self._wide: dict[Layer, Symbol] = {}  # results in float32, times their folded scale
        self._int8: dict[Layer, Symbol] = {}

    def input(self, spec: TensorSpec) -> Symbol:
        """Declare the float input, and quantise it."""
        layer = self._scheme.network.layers[0]
        x = spec.declare(self.builder)
        self._wide[layer] = x * self._scheme.folded_scales[layer]
        # As an output it gets a pass of its own. Fused, the first convolution would round each value once per tap.
        scaled = x * (1 / self._scheme.scales[layer])
        like = self._int8_tensor(x.shape)
        self._int8[layer] = scaled.output(DataType.INT8, stride=like.stride, lanes=like.vector_count)
        return x

    def add(self, number: int, layer: Layer) -> None:
        """Add a layer's operations, and round its result to int8 if it is stored."""
        y = self._wide[layer] = self._compute(number, layer)
        if layer in self._scheme.scales:
            rounded = _times(y, 1 / (self._scheme.scales[layer] * self._scheme.folded_scales[layer]))
            self._int8[layer] = copied(rounded, self._int8_tensor(y.shape), DataType.INT8)

    def output(self, layer: Layer, dtype: torch.dtype) -> Symbol:
        return self._wide[layer].output(dtype, stride=_channels_last(self._wide[layer].shape), lanes=1)

    def _compute(self, number: int, layer: Layer) -> Symbol:
        """A layer's result in float32, times its folded scale."""
        scheme = self._scheme
        x = layer.sources[0]
        folded_scale = scheme.folded_scales[layer]
        if layer.geometry:
            options = {name: value for name, value in layer.geometry._asdict().items() if name != "groups"}
            sums = self._int8[x].conv(self._filter(number, layer), **options)
            bias = self._vector(f"{number}.bias", layer, reordered=scheme.packing is Packing.X32)
            return sums * self._vector(f"{number}.scale", layer) + bias
        if layer.kind is Kind.WINDOWED:
            return _times(
                WINDOWED[layer.operator](self._int8[x], *layer.arguments[1:]), scheme.scales[x] * folded_scale
            )
        if layer.kind is Kind.SOFTMAX:
            scores = self._real(x, 1)
            return _times(
                scores.where(scores.index(1) < layer.shape[0], -math.inf).softmax(1, **layer.options), folded_scale
            )
        inner = folded_scale if layer.is_homogeneous else 1
        if layer.operator in _ARITHMETIC and len(layer.sources) == 2 and not layer.options:
            return _times(self._combined(layer, inner), folded_scale / inner)

        def operand(index: int, argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                return self._vector(f"{number}.operand{index}", layer)
            return self._real(argument, inner) if isinstance(argument, Layer) else argument

        operands = (operand(index, argument) for index, argument in enumerate(layer.arguments))
        return _times(POINTWISE[layer.operator](*operands, **layer.options), folded_scale / inner)

    def _combined(self, layer: Layer, folded_scale: float) -> Symbol:
        """Arithmetic on two layers' results, with their scales as the operation's own alphas.

        A multiplication by itself would join the kernel that wrote the int8 operand, and store it again in float32.
        """
        (x, alpha), (b, alpha2) = (self._scaled(source, folded_scale) for source in layer.sources)
        shape = (x.shape[0], x.shape[1], *layer.shape[1:])
        y = Tensor(self.builder.new_id(), shape, _channels_last(shape), DataType.FLOAT, is_virtual=True)
        desc = PointwiseDesc(_ARITHMETIC[layer.operator], DataType.FLOAT)
        self.builder.add_operation(Pointwise(desc, x.tensor, y, b.tensor, alpha=alpha, alpha2=alpha2))
        return Symbol.of(self.builder, y)

    def _real(self, layer: Layer, folded_scale: float) -> Symbol:
        """A layer's result in float32, times `folded_scale`."""
        x, factor = self._scaled(layer, folded_scale)
        return x * factor if layer in self._int8 else _times(x, factor)

    def _scaled(self, layer: Layer, folded_scale: float) -> tuple[Symbol, float]:
        """A layer's result as it is kept, and what makes it `folded_scale` times the real one."""
        if layer in self._int8:
            return self._int8[layer], self._scheme.scales[layer] * folded_scale
        return self._wide[layer], folded_scale / self._scheme.folded_scales[layer]

    def _filter(self, number: int, layer: Layer) -> Symbol:
        w = self._weights[f"{number}.filter"]
        is_vectorised = w.ndim > len(layer.shape) + 1
        return self._constant(w if is_vectorised else w.movedim(-1, 1), reordered=is_vectorised)

    def _vector(self, name: str, layer: Layer, reordered: bool = False) -> Symbol:
        """The input for a packed vector of one value per channel."""
        return self._constant(self._weights[name].view(1, -1, *[1] * (len(layer.shape) - 1)), reordered)

    def _constant(self, values: torch.Tensor, reordered: bool) -> Symbol:
        symbol = self.builder.input_like(values, reordered=reordered)
        self.constants[symbol] = values
        return symbol

    def _int8_tensor(self, shape: tuple[int, ...]) -> Tensor:
        """A descriptor with the layout of an int8 activation of this shape."""
        lanes = self._scheme.lanes(shape[1])
        described = TensorBuilder().set_id(0).set_data_type(DataType.INT8)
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
    """x times a factor, or x itself where scales have cancelled up to the rounding of float64."""
    return x if math.isclose(factor, 1, rel_tol=1e-12) else x * factor
