"""A torch tensor as a symbol and a view of that symbol's memory.

Permuting and reshaping change only the view. Pointwise work, norms and linear layers then run in the symbol's own
coordinates, so a block that goes from NCHW to NHWC and back still fuses, and stays channels-last without a copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...layouts import DataType, Layout
from ...ops.ir.operation import Operation
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor
from ...ops.shape.reshape import Reshape
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..symbolic.graph_builder import GraphBuilder
from ..symbolic.symbol import Symbol


class ViewBuilder(GraphBuilder):
    """It knows where each input comes from, so that another view of an input is simply another input."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        self.sources: dict[int, tuple[Any, TensorSpec]] = {}
        self.depths: dict[int, int] = {}
        """For each result, the most operations on a path to it that are not pointwise."""

    def add_operation(self, operation: Operation) -> None:
        super().add_operation(operation)
        depth = max((self.depths.get(tensor.id, 0) for tensor in operation.inputs), default=0)
        self.depths |= {tensor.id: depth + (not isinstance(operation, Pointwise)) for tensor in operation.outputs}

    def declare(self, source: object, form: TensorSpec) -> Symbol:
        symbol = form.declare(self)
        self.sources[symbol.id] = source, form
        return symbol

    def viewed(self, symbol: Symbol, view: torch.Tensor) -> Symbol:
        shape, stride = tuple(view.shape) or (1,), view.stride() or (1,)
        if symbol.tensor.layout == Layout.strided(shape, stride):
            return symbol
        if symbol.id in self.sources:
            source, form = self.sources[symbol.id]
            return self.declare(source, form._replace(shape=shape, stride=stride))
        y = Tensor(self.new_id(), shape, stride, symbol.tensor.data_type, is_virtual=True)
        self.add_operation(Reshape(symbol.tensor, y))
        return Symbol.of(self, y)


def copied(symbol: Symbol, like: Tensor, data_type: DataType) -> Symbol:
    """In a virtual tensor that is laid out like another."""
    y = replace(like, id=symbol.builder.new_id(), data_type=data_type, is_virtual=True, alignment=None)
    symbol.builder.add_operation(Pointwise.copy(symbol.tensor, y))
    return Symbol.of(symbol.builder, y)


@dataclass(frozen=True)
class Value:
    base: Symbol
    """It may be wider than the view's type, while no one needs it rounded."""
    view: torch.Tensor
    """On the meta device. It reaches each of the base's elements once."""

    @classmethod
    def of(cls, symbol: Symbol, dtype: torch.dtype) -> "Value":
        return cls(symbol, torch.empty_strided(symbol.shape, symbol.tensor.stride, dtype=dtype, device="meta"))

    @property
    def builder(self) -> ViewBuilder:
        assert isinstance(self.base.builder, ViewBuilder)
        return self.base.builder

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view.shape)

    @property
    def is_computed(self) -> bool:
        return self.base.tensor.is_virtual

    @property
    def symbol(self) -> Symbol:
        """With torch's shape and type."""
        return self.builder.viewed(self.rounded().base, self.view)

    @property
    def _order(self) -> tuple[int, ...]:
        """The view's axes, from the slowest in memory to the fastest."""
        return Layout.strided(self.shape, self.view.stride()).order

    def rounded(self) -> "Value":
        """In torch's type, as whatever passes between fusion groups is to be."""
        base, data_type = Symbol.of(self.builder, self.base.tensor), DataType.of(self.view.dtype, "a tensor's dtype")
        return replace(self, base=base if base.tensor.data_type is data_type else base.to(data_type))

    def through(self, view_of: Callable[[torch.Tensor], torch.Tensor]) -> "Value":
        """Another view. One that this layout does not allow is taken from a contiguous copy."""
        try:
            return replace(self, view=view_of(self.view))
        except (RuntimeError, ValueError):
            symbol = self.symbol
            packed = Tensor.scratch(0, symbol.shape, symbol.tensor.data_type)
            value = Value.of(copied(symbol, packed, packed.data_type), self.view.dtype)
            return replace(value, view=view_of(value.view))

    def in_base_coordinates(self, other: torch.Tensor) -> torch.Tensor | None:
        """A view that broadcasts to this value, as one that broadcasts to the base. None if strides cannot say that."""
        order = self.base.tensor.layout.order
        try:
            view = other.expand(self.shape).permute(self._order).view([self.base.shape[axis] for axis in order])
        except (RuntimeError, ValueError):
            return None
        view = view.permute([order.index(axis) for axis in range(len(order))])
        return view[tuple(slice(None if step else 1) for step in view.stride())]

    def base_axes(self, axes: Sequence[int]) -> list[int] | None:
        """The base's axes that make up these, if whole ones do."""
        kept = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        found = self.in_base_coordinates(torch.empty_permuted(kept, self._order, device="meta"))
        return None if found is None else [axis for axis, size in enumerate(found.shape) if size == 1]

    def with_base(self, result: Symbol) -> "Value":
        """The same view of a result that has the base's shape."""
        if result.tensor.layout != self.base.tensor.layout:
            result = copied(result, self.base.tensor, result.tensor.data_type)
        return replace(self, base=result)


def pointwise(function: Callable[..., Symbol], *operands: Any, **options: Any) -> Value:
    """Apply a function of symbols to values and numbers, which broadcast as in torch."""
    values = {index: operand for index, operand in enumerate(operands) if isinstance(operand, Value)}
    shape = tuple(torch.broadcast_shapes(*(value.shape for value in values.values())))
    depths = {index: value.builder.depths[value.base.id] for index, value in values.items() if value.is_computed}
    computed = sorted(depths, key=depths.__getitem__, reverse=True)
    for index in computed:
        # The deepest operand is still in registers unless it is broadcast. The others come from earlier groups.
        if values[index].shape != shape or any(depths[i] >= depths[index] for i in computed if i != index):
            values[index] = values[index].rounded()

    def applied(views: dict[int, Any]) -> Symbol:
        symbols = {index: value.builder.viewed(value.base, views[index]) for index, value in values.items()}
        return function(*(symbols.get(index, operand) for index, operand in enumerate(operands)), **options)

    for lead in (values[index] for index in computed if values[index].shape == shape):
        views = {index: lead.in_base_coordinates(value.view) for index, value in values.items()}
        if all(view is not None for view in views.values()):
            return lead.with_base(applied(views))
    result = applied({index: value.view[(None,) * (len(shape) - value.view.ndim)] for index, value in values.items()})
    return Value.of(result, next(iter(values.values())).view.dtype)
