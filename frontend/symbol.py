"""A tensor of a `GraphBuilder`. Its methods add operations and infer their results."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import torch

from ..layouts import DataType, fields
from ..layouts.algebra import packed_strides
from ..layouts.dtypes import promote
from ..layouts.errors import BadParamError
from ..ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ..ops.convolution.forward import ConvolutionForward
from ..ops.convolution.problem import Problem, check_ranks
from ..ops.pointwise.descriptor import PointwiseMode
from ..ops.pointwise.modes import RULES, Kind
from ..ops.pointwise.operation import Pointwise, broadcast_shape
from ..ops.tensor import Tensor
from .descriptors import TensorBuilder, pointwise_desc
from .geometry import Padding, PerAxis, paddings, per_axis
from .pointwise_methods import PointwiseMethods

if TYPE_CHECKING:
    from .graph_builder import GraphBuilder


class Style(NamedTuple):
    """How a result is stored if it becomes an output and nothing else is asked for."""

    data_type: DataType
    order: tuple[int, ...]
    lanes: int = 1
    has_channels: bool = False
    """Whether it comes from a convolution, so that a 1-D operand means one value per channel."""


@dataclass(frozen=True, eq=False)
class Symbol(PointwiseMethods):
    """Results stay in FLOAT (or DOUBLE, or a 32- or 64-bit integer) until `to` or `output` rounds them."""

    builder: "GraphBuilder" = field(repr=False)
    tensor: Tensor
    style: Style = field(repr=False)

    @classmethod
    def of_input(cls, builder: "GraphBuilder", tensor: Tensor) -> Self:
        return cls(builder, tensor, Style(tensor.data_type, tensor.layout.order, tensor.vector_count))

    @property
    def id(self) -> int:
        return self.tensor.id

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements, also where the channels are vectorised."""
        return self.tensor.shape

    def output(
        self,
        dtype: DataType | torch.dtype | None = None,
        *,
        stride: Sequence[int] | None = None,
        lanes: int | None = None,
    ) -> "Symbol":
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
        described.set_stride(packed_strides(dim, order) if stride is None else stride)
        return self._copy_to(described.set_vector_count_and_dimension(lanes, 1).build())

    def to(self, dtype: DataType | torch.dtype) -> "Symbol":
        """Round to this type, without storing."""
        return self._copy_to(self._virtual(self.shape, DataType.of(dtype, "dtype"), self.tensor.layout.order))

    def conv(
        self,
        w: "Symbol",
        bias: "Symbol | None" = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
    ) -> "Symbol":
        """Convolve as torch does. The groups follow from the channel counts, and `groups` only checks them."""
        w = self._own(w, "the filter")
        x = self.to(self.style.data_type) if self.style.data_type.is_float and self.tensor.is_virtual else self
        if w.tensor.is_virtual and w.style.data_type.is_float:
            w = w.to(w.style.data_type)
        desc = ConvDesc(promote(x.tensor.data_type, w.tensor.data_type), fields.instance(mode, ConvolutionMode, "mode"))
        check_ranks(desc, x.tensor, w.tensor)
        count = len(x.shape) - 2
        desc = replace(
            desc,
            spatial_stride=per_axis(stride, count, "stride", least=1),
            dilation=per_axis(dilation, count, "dilation", least=1),
        )
        before, after = paddings(padding, desc.windows(x.shape[2:], w.shape[2:]))
        problem = Problem(replace(desc, pre_padding=before, post_padding=after), x.tensor, w.tensor)
        if groups is not None and fields.integer(groups, "groups", least=1) != problem.groups:
            raise BadParamError(
                f"groups is {groups}, expected {problem.groups}: x has {problem.C} channels "
                f"and w has {problem.group_channels}"
            )
        channels_last = (0, *problem.spatial_axes, 1)
        y = self._virtual(problem.y_shape, desc.compute_type, channels_last)
        self.builder.add_operation(ConvolutionForward(problem.desc, x.tensor, w.tensor, y))
        keeps_channels_last = any(s.style.order[-1] == 1 and max(s.shape[2:]) > 1 for s in (x, w))
        order = channels_last if keeps_channels_last else tuple(range(problem.rank))
        data_type = x.style.data_type if x.style.data_type.size > 1 else desc.compute_type
        result = Symbol(self.builder, y, Style(data_type, order, x.style.lanes, has_channels=True))
        return result if bias is None else result.add(bias)

    def pointwise(self, mode: PointwiseMode, *others: "Symbol | float", **attributes: object) -> "Symbol":
        """Any mode, with `PointwiseDesc`'s attributes by name. Operands broadcast as in torch.

        There is one addition: a 1-D operand as long as a convolution result's channels has one value per channel.
        """
        rule = RULES[fields.instance(mode, PointwiseMode, "mode")]
        if len(others) != rule.arity - 1:
            raise BadParamError(f"{mode.name} takes {rule.arity - 1} more operand(s), and was given {len(others)}")
        operands = [self, *(self.operand(other) for other in others)]
        tensors = _at_one_rank(operands)
        shape = broadcast_shape([tensor.shape for tensor in tensors])
        if shape is None:
            raise BadParamError(
                f"{mode.name}: shapes {' and '.join(str(list(o.shape)) for o in operands)} do not broadcast"
            )

        compute_type = promote(*(tensor.data_type for tensor in tensors[:2]))
        if not compute_type.is_float and (rule.kind is Kind.REAL or mode is PointwiseMode.DIV):
            compute_type = DataType.FLOAT
        desc = pointwise_desc(mode, **({"compute_type": compute_type} | attributes))
        result_type = DataType.BOOLEAN if rule.kind is Kind.PREDICATE else desc.compute_type
        if mode is PointwiseMode.GEN_INDEX:
            result_type = DataType.INT32

        # The result is laid out like its first full-size operand, with a convolution's result taking precedence.
        full = sorted((o for o in operands if o.shape == shape), key=lambda o: not o.style.has_channels)
        style = full[0].style if full else Style(result_type, tuple(range(len(shape))))
        y = self._virtual(shape, result_type, full[0].tensor.layout.order if full else None)
        x, b, t = (*tensors, None, None)[:3]
        self.builder.add_operation(Pointwise(desc, x, y, b, t))  # type: ignore[arg-type]
        return Symbol(self.builder, y, style._replace(data_type=_stored_type(operands[:2], result_type)))

    def operand(self, other: "Symbol | float") -> "Symbol":
        """A symbol of this builder, from one or from a number."""
        if not isinstance(other, numbers.Real):
            return self._own(other, "an operand")
        own = self.tensor.data_type
        if isinstance(other, numbers.Integral) and not own.is_float:
            return self.builder.constant(other, DataType.INT32 if abs(int(other)) < 2**31 else DataType.INT64)
        return self.builder.constant(other, promote(own, DataType.FLOAT))

    def _own(self, other: object, what: str) -> "Symbol":
        if isinstance(other, torch.Tensor):
            raise BadParamError(f"{what} is a torch tensor, expected a symbol; declare it with input_like")
        symbol = fields.instance(other, Symbol, what)
        if symbol.builder is not self.builder:
            raise BadParamError(f"{what} ({symbol.tensor.name}) belongs to another GraphBuilder")
        return symbol

    def _virtual(self, shape: Sequence[int], data_type: DataType, order: Sequence[int] | None) -> Tensor:
        return Tensor.scratch(self.builder.new_id(), shape, data_type, order)

    def _copy_to(self, destination: Tensor) -> "Symbol":
        self.builder.add_operation(Pointwise.copy(self.tensor, destination))
        return Symbol(self.builder, destination, self.style._replace(data_type=destination.data_type))


def _at_one_rank(operands: Sequence[Symbol]) -> list[Tensor]:
    widest = max(operands, key=lambda operand: (len(operand.shape), operand.style.has_channels))
    rank, tensors = len(widest.shape), []
    for operand in operands:
        per_channel = widest.style.has_channels and operand.shape == widest.shape[1:2]
        after = rank - 2 if per_channel else 0
        tensors.append(operand.builder.unsqueeze(operand.tensor, rank - len(operand.shape) - after, after))
    return tensors


def _stored_type(operands: Sequence[Symbol], result_type: DataType) -> DataType:
    """As in torch: float tensors promote each other, and scalars do not widen them."""
    floats = {o.style.data_type for o in operands if o.style.data_type.is_float and not o.tensor.is_by_value}
    return floats.pop() if len(floats) == 1 and result_type.is_float else result_type
