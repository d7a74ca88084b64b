"""A torch tensor as a symbol and a view of that symbol's memory.

Permuting and reshaping change only the view. Pointwise work, norms and linear layers then run in the symbol's own
coordinates, so a block that goes from NCHW to NHWC and back still fuses, and stays channels-last without a copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...layouts import DataType, Layout
from ...layouts.errors import NotSupportedError
from ...ops.ir.operation import Operation
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor
from ...ops.ir.view import View
from ...ops.shape.reshape import Reshape
from ...ops.shape.views import Expand
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..symbolic.graph_builder import GraphBuilder
from ..symbolic.symbol import Symbol


class ViewBuilder(GraphBuilder):
    """The builder of a region's graph. It knows each input's source, so another view of one is another input."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        self.sources: dict[int, tuple[Any, TensorSpec]] = {}
        self.depths: dict[int, int] = {}
        """For each result, the most operations on a path to it that start a fusion group."""
        self.biased: dict[int, tuple[Value, Value]] = {}
        """The product and the bias that make a layer's result, for a batch norm that follows."""
        self.widened: dict[int, Symbol] = {}
        """The narrower float that each of these results is a copy of."""
        self.requirements: dict[int, str] = {}
        """The outputs that `require` added, with their messages."""
        self.current_name = "input"
        """What new results are called."""

    def add_operation(self, operation: Operation) -> None:
        depth = max((self.depths.get(tensor.id, 0) for tensor in operation.inputs), default=0)
        spread = [self.depths.get(tensor.id, 0) < 0 for tensor in operation.inputs if tensor.packed_element_count > 1]
        if isinstance(operation, Expand) or (isinstance(operation, Pointwise) and spread and all(spread)):
            depth = -1  # whatever it meets should set the layout
        elif not isinstance(operation, Pointwise | View):
            depth += 1
        for tensor in operation.outputs:
            self.depths[tensor.id] = depth
            self.name_tensor(tensor.id, tensor.label or self.current_name)
        super().add_operation(operation)

    def declare(self, source: object, spec: TensorSpec, name: str, is_weight: bool) -> Symbol:
        """A new input, which is bound to `source` or to a view of it."""
        symbol = Symbol.of(self, replace(spec.declare(self).tensor, label=name, is_weight=is_weight))
        self.sources[symbol.id] = source, spec
        return symbol

    def require(self, condition: Symbol, message: str) -> None:
        """Have the call fail with this message, unless the condition holds everywhere."""
        holds = condition.to(DataType.INT32).min().output(DataType.BOOLEAN)
        self.requirements[holds.id] = f"{self.current_name}: {message}"

    def viewed(self, symbol: Symbol, view: torch.Tensor) -> Symbol:
        """A symbol's memory, through the shape and strides of `view`."""
        shape, stride = tuple(view.shape) or (1,), view.stride() or (1,)
        x = symbol.tensor
        if x.layout == Layout.strided(shape, stride):
            return symbol
        if symbol.id in self.sources:
            source, spec = self.sources[symbol.id]
            return self.declare(source, spec._replace(shape=shape, stride=stride), x.name, x.is_weight)
        y = Tensor(self.new_id(), shape, stride, x.data_type, is_virtual=True)
        self.add_operation(Reshape(x, y))
        return Symbol.of(self, y)


def copied(symbol: Symbol, like: Tensor, data_type: DataType) -> Symbol:
    """In a virtual tensor that is laid out like another."""
    y = replace(
        like,
        id=symbol.builder.new_id(),
        data_type=data_type,
        is_virtual=True,
        alignment=None,
        is_weight=False,
        label=None,
    )
    symbol.builder.add_operation(Pointwise.copy(symbol.tensor, y))
    return Symbol.of(symbol.builder, y)


@dataclass(frozen=True)
class Value:
    """A torch tensor in a graph."""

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
        return self.base.id not in self.builder.sources

    @property
    def symbol(self) -> Symbol:
        """With torch's shape and type."""
        return self.builder.viewed(self.rounded().base, self.view)

    @property
    def narrowest(self) -> "Value":
        """The same numbers from before any widening, so that a later group loads the fewer bytes."""
        narrow = self.builder.widened.get(self.base.id)
        if narrow is None or narrow.tensor.layout != self.base.tensor.layout:
            return self
        return replace(self, base=narrow).typed(narrow.tensor.data_type.dtype)

    @property
    def _order(self) -> tuple[int, ...]:
        """The view's axes, from the slowest in memory to the fastest."""
        return Layout.strided(self.shape, self.view.stride()).order

    def rounded(self) -> "Value":
        """In torch's type, as whatever passes between fusion groups is to be."""
        tensor, data_type = self.base.tensor, DataType.of(self.view.dtype, "a tensor's dtype")
        if tensor.data_type is not data_type:
            tensor = self.builder.converted(tensor, data_type)
        return replace(self, base=Symbol.of(self.builder, tensor))

    def typed(self, dtype: torch.dtype) -> "Value":
        """The same base, to be rounded to another type."""
        return replace(self, view=torch.empty_strided(self.shape, self.view.stride(), dtype=dtype, device="meta"))

    def through(self, view_of: Callable[[torch.Tensor], torch.Tensor]) -> "Value":
        """Another view. One that this layout does not allow is taken from a contiguous copy."""
        try:
            return replace(self, view=view_of(self.view))
        except (RuntimeError, ValueError):
            symbol = self.symbol
            packed = Tensor.scratch(0, symbol.shape, symbol.tensor.data_type)
            value = Value.of(copied(symbol, packed, packed.data_type), self.view.dtype)
            return replace(value, view=view_of(value.view))

    def in_order_of(self, other: "Value") -> "Value":
        """A copy whose axes lie in memory as those of another value of the same shape do."""
        symbol = self.symbol
        like = Tensor.scratch(0, symbol.shape, symbol.tensor.data_type, other._order)
        return Value.of(copied(symbol, like, like.data_type), self.view.dtype)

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
        found = self.in_base_coordinates(self._without(axes))
        return None if found is None else [axis for axis, size in enumerate(found.shape) if size == 1]

    def reduced(self, reduce: Callable[[Symbol, Sequence[int]], Symbol], axes: Sequence[int]) -> "Value":
        """With extent 1 along these axes. It reduces the base where it can, as the epilogue that makes that may."""
        x = self.narrowest.rounded()
        own_axes = x.base_axes(axes) if x.is_computed else None
        if not own_axes:
            return Value.of(reduce(x.symbol, axes), self.view.dtype)
        y = reduce(x.base, own_axes)
        packed = Tensor.scratch(0, y.shape, y.tensor.data_type, x.base.tensor.layout.order)
        if y.tensor.layout != packed.layout:
            y = copied(y, packed, packed.data_type)
        return Value(y, self._without(axes))

    def _without(self, axes: Sequence[int]) -> torch.Tensor:
        """A dense view in the same order, with extent 1 along these axes."""
        kept = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return torch.empty_permuted(kept, self._order, dtype=self.view.dtype, device="meta")

    def with_base(self, result: Symbol) -> "Value":
        """The same view of a result that has the base's shape."""
        if result.tensor.layout != self.base.tensor.layout:
            result = copied(result, self.base.tensor, result.tensor.data_type)
        return replace(self, base=result)


Result = Value | tuple[Value | None, ...]
Rule = Callable[..., Any]
Rules = dict[Any, Rule]


def exact(symbol: Symbol) -> Value:
    """A value that torch does not have, and that is never rounded."""
    return Value.of(symbol, symbol.tensor.data_type.dtype)


def on_symbol(function: Callable[..., Symbol]) -> Rule:
    """The rule that applies a function to its first operand, in torch's shape and type."""
    return lambda x, *arguments, **options: Value.of(function(x.symbol, *arguments, **options), x.view.dtype)


def on_narrowest(function: Callable[..., Symbol]) -> Rule:
    """As `on_symbol`, for a function whose result is the same if its operand has not been widened."""
    return lambda x, *arguments: Value.of(function(x.narrowest.symbol, *arguments), x.view.dtype)


def for_floats(rule: Rule) -> Rule:
    """A rule that declines tensors of integers and truth values."""

    def checked(*arguments: Any, **options: Any) -> Any:
        for x in arguments:
            if isinstance(x, Value) and not x.view.dtype.is_floating_point:
                raise NotSupportedError(f"tridnn does not take it in {x.view.dtype}")
        return rule(*arguments, **options)

    return checked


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

    whole = [index for index, value in values.items() if value.shape == shape]
    model = next((values[index] for index in whole if index not in depths and all(values[index].view.stride())), None)
    for index in whole:
        if model and shape and depths.get(index, 0) < 0:
            values[index] = values[index].in_order_of(model)
    for lead in (values[index] for index in computed if index in whole):
        views = {index: lead.in_base_coordinates(value.view) for index, value in values.items()}
        if all(view is not None for view in views.values()):
            return lead.with_base(applied(views))
    result = applied({index: value.view[(None,) * (len(shape) - value.view.ndim)] for index, value in values.items()})
    return Value.of(result, next(iter(values.values())).view.dtype).through(lambda view: view.view(shape))
