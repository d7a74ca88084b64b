"""What a symbol is: a tensor of a `GraphBuilder`, and how it would be stored."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch

from ...layouts import DataType, fields
from ...layouts.algebra import packed_strides
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor
from ..builders.tensor import TensorBuilder
from .recorder import Recorder


class Style(NamedTuple):
    """How a result is stored if it becomes an output and nothing else is asked for."""

    data_type: DataType
    order: tuple[int, ...]
    lanes: int = 1
    has_channels: bool = False
    """Whether it comes from a convolution, so that a 1-D operand means one value per channel."""


@dataclass(frozen=True, eq=False)
class SymbolCore:
    """A tensor of a `GraphBuilder` with its output style: the base of `Symbol`'s groups of methods."""

    builder: Recorder = field(repr=False)
    tensor: Tensor
    style: Style = field(repr=False)

    @classmethod
    def of(cls, builder: Recorder, tensor: Tensor) -> Self:
        """The symbol for a descriptor, whose style is the descriptor's own type and layout."""
        return cls(builder, tensor, Style(tensor.data_type, tensor.layout.order, tensor.vector_count))

    @property
    def id(self) -> int:
        return self.tensor.id

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents in elements, also where the channels are vectorised."""
        return self.tensor.shape

    def output(
        self,
        dtype: DataType | torch.dtype | None = None,
        *,
        stride: Sequence[int] | None = None,
        lanes: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Have the plan store this value. By default it takes the inputs' type and layout, NCHW_VECT_C included."""
        data_type = self.style.data_type if dtype is None else DataType.of(dtype, "the output's dtype")
        dim = list(self.shape)
        lanes = self.style.lanes if lanes is None else fields.integer(lanes, "the output's lanes", least=1)
        if lanes > 1:
            if len(dim) < 2 or dim[1] % lanes:
                raise BadParamError(
                    f"the output has shape {dim}, expected a multiple of {lanes} channels on axis 1 to fill its "
                    "vectors; pad the filters, or ask for output(lanes=1)"
                )
            dim[1] //= lanes
        order = None if max(lanes, self.style.lanes) > 1 else self.style.order
        described = TensorBuilder().set_id(self.builder.new_id()).set_dim(dim).set_data_type(data_type)
        if name is not None:
            described.set_name(name)
        described.set_stride(packed_strides(dim, order) if stride is None else stride)
        return self._copy_to(described.set_vector_count_and_dimension(lanes, 1).build())

    def set_name(self, name: str) -> Self:
        """This symbol, under a name that errors, `explain` and pictures show in the place of its id."""
        self.builder.name_tensor(self.id, fields.text(name, "the name"))
        return replace(self, tensor=replace(self.tensor, label=name))

    def to(self, dtype: DataType | torch.dtype) -> Self:
        """Round to this type, without storing."""
        return self._copy_to(self._virtual(self.shape, DataType.of(dtype, "dtype"), self.tensor.layout.order))

    def operand(self, other: Self | float) -> Self:
        """A symbol of this builder, from one or from a number."""
        if not isinstance(other, numbers.Real):
            return self._own(other, "an operand")
        own = self.tensor.data_type
        if isinstance(other, numbers.Integral) and not own.is_float:
            data_type = DataType.INT32 if abs(int(other)) < 2**31 else DataType.INT64
        else:
            data_type = promote(own, DataType.FLOAT)
        return self.of(self.builder, self.number(other, data_type))

    def number(self, value: Self | float, data_type: DataType = DataType.DOUBLE) -> Tensor:
        """The descriptor of a scalar, from a symbol or from a number."""
        if isinstance(value, SymbolCore):
            return self._own(value, "a scalar").tensor
        described = TensorBuilder().set_id(self.builder.new_id()).set_dim([1]).set_data_type(data_type)
        return described.set_const_value(value).build()

    def __bool__(self) -> bool:
        raise BadParamError("a symbol has no value until a plan runs; use where() to choose between values")

    def _own(self, other: object, what: str) -> Self:
        """`other`, checked to be a symbol of the same builder."""
        if isinstance(other, torch.Tensor):
            raise BadParamError(f"{what} is a torch tensor, expected a symbol; declare it with input_like")
        symbol = fields.instance(other, type(self), what)
        if symbol.builder is not self.builder:
            raise BadParamError(f"{what} ({symbol.tensor.name}) belongs to another GraphBuilder")
        return symbol

    def _axis(self, axis: object) -> int:
        """An axis counted from 0, from one that may count from the end."""
        rank = len(self.shape)
        return fields.integer(axis, "the axis", -rank, rank - 1) % rank

    def _virtual(self, shape: Sequence[int], data_type: DataType, order: Sequence[int] | None) -> Tensor:
        return Tensor.scratch(self.builder.new_id(), shape, data_type, order)

    def _result(self, shape: Sequence[int] | None = None, data_type: DataType | None = None) -> Self:
        """A new virtual tensor in this one's style. By default it has this shape, and a float type that holds it."""
        shape = tuple(shape or self.shape)
        style = self.style
        if data_type is None:
            data_type = promote(self.tensor.data_type, DataType.FLOAT)
            if not style.data_type.is_float:
                style = style._replace(data_type=data_type)
        else:
            style = style._replace(data_type=data_type)
        if not self._has_order_for(shape):
            return self.of(self.builder, self._virtual(shape, data_type, None))._stored_as(style.data_type)
        if shape[1:2] != self.shape[1:2]:
            style = style._replace(lanes=1)
        return type(self)(self.builder, self._virtual(shape, data_type, self.tensor.layout.order), style)

    def _has_order_for(self, shape: Sequence[int]) -> bool:
        """Whether this symbol's axis order can serve for `shape`. An axis of extent 1 has no true place in it."""
        if len(shape) != len(self.shape):
            return False
        return not any(old == 1 and new > 1 for new, old in zip(shape, self.shape, strict=True))

    def _rounded(self) -> Self:
        """This value in the float type that it would be stored in. Integers are left as they are."""
        stored = self.style.data_type
        if not stored.is_float or stored is self.tensor.data_type:
            return self
        return type(self)(self.builder, self.builder.converted(self.tensor, stored), self.style)

    def _stored_as(self, data_type: DataType) -> Self:
        """The same value, with another default type for `output`."""
        return type(self)(self.builder, self.tensor, self.style._replace(data_type=data_type))

    def _copy_to(self, destination: Tensor) -> Self:
        """Record a copy into `destination`, and return that tensor's symbol."""
        self.builder.add_operation(Pointwise.copy(self.tensor, destination))
        return type(self)(self.builder, destination, self.style._replace(data_type=destination.data_type))
