"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ...ops.convolution.operations import ConvolutionBackwardData, ConvolutionBackwardFilter, ConvolutionForward
from ...ops.convolution.problem import Problem, check_ranks
from ...ops.ir.tensor import Tensor
from ...ops.matmul.operation import MatMul, MatMulDesc, product_shape
from .core import Style
from .geometry import Padding, PerAxis, paddings, per_axis
from .pointwise import PointwiseMethods

CORRELATION = ConvolutionMode.CROSS_CORRELATION


class ProductMethods(PointwiseMethods):
    """`Symbol`'s convolutions and matrix products."""

    def conv(
        self,
        w: Self,
        bias: Self | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        mode: ConvolutionMode = CORRELATION,
    ) -> Self:
        """Convolve as torch does. The groups follow from the channel counts, and `groups` only checks them."""
        x, w, sums = self._factors(w, "the filter")
        problem = _problem(x.tensor, w.tensor, sums, stride, padding, dilation, mode)
        if groups is not None and fields.integer(groups, "groups", least=1) != problem.groups:
            raise BadParamError(
                f"groups is {groups}, expected {problem.groups}: x has {problem.C} channels "
                f"and w has {problem.group_channels}"
            )
        y = x._convolved(w, problem.y_shape, sums)
        self.builder.add_operation(ConvolutionForward(problem.desc, x.tensor, w.tensor, y.tensor))
        if bias is None:
            return y
        shifted = y.add(bias)
        shape = y.operand(bias).shape
        if shifted.shape != y.shape or (len(shape) == 1 and shape[0] not in (1, problem.K)):
            raise BadParamError(f"the bias has shape {list(shape)}, expected [{problem.K}], one value per filter")
        return shifted

    def conv_backward_data(
        self,
        w: Self,
        x_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        mode: ConvolutionMode = CORRELATION,
    ) -> Self:
        """The data gradient (dgrad), with this symbol as dy. It is also the transposed convolution."""
        dy, w, sums = self._factors(w, "the filter")
        dx = dy._convolved(w, fields.integers(x_shape, "x_shape", least=1), sums)
        desc = _problem(dx.tensor, w.tensor, sums, stride, padding, dilation, mode).desc
        self.builder.add_operation(ConvolutionBackwardData(desc, dx.tensor, w.tensor, dy.tensor))
        return dx

    def conv_backward_filter(
        self,
        x: Self,
        w_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        mode: ConvolutionMode = CORRELATION,
    ) -> Self:
        """The filter gradient (wgrad), with this symbol as dy."""
        dy, x, sums = self._factors(x, "x")
        dw = x._convolved(dy, fields.integers(w_shape, "w_shape", least=1), sums)
        desc = _problem(x.tensor, dw.tensor, sums, stride, padding, dilation, mode).desc
        self.builder.add_operation(ConvolutionBackwardFilter(desc, x.tensor, dw.tensor, dy.tensor))
        return dw

    def matmul(self, other: Self) -> Self:
        """The matrix product. Both factors have two axes or more, and the batch axes broadcast as in torch."""
        a, b, sums = self._factors(other, "the second factor")
        rank = max(len(a.shape), len(b.shape))
        if min(len(a.shape), len(b.shape)) < 2:
            raise BadParamError(
                f"matmul: the shapes are {list(a.shape)} and {list(b.shape)}, expected two axes or more"
            )
        left, right = (self.builder.unsqueeze(s.tensor, rank - len(s.shape), 0) for s in (a, b))
        c = self._virtual(product_shape(left, right), sums, None)
        self.builder.add_operation(MatMul(MatMulDesc(sums), left, right, c))
        return self.of(self.builder, c)._stored_as(a._product_type(sums))

    __matmul__ = matmul

    def _factors(self, other: Self, what: str) -> tuple[Self, Self, DataType]:
        """Both operands, with float intermediates rounded to the type they would have in torch, and the sums' type."""
        other = self._own(other, what)
        a, b = self._rounded(), other._rounded()
        return a, b, promote(a.tensor.data_type, b.tensor.data_type)

    def _product_type(self, sums: DataType) -> DataType:
        """The type that a product is stored in: this symbol's, or the accumulator's for one-byte operands."""
        return self.style.data_type if self.style.data_type.size > 1 else sums

    def _convolved(self, other: Self, shape: Sequence[int], sums: DataType) -> Self:
        """A convolution's virtual result. As an output it is channels-last if either operand is."""
        channels_last = (0, *range(2, len(shape)), 1)[: len(shape)]
        keeps = any(s.style.order[-1] == 1 and max(s.shape[2:], default=1) > 1 for s in (self, other))
        order = channels_last if keeps else tuple(range(len(shape)))
        style = Style(self._product_type(sums), order, self.style.lanes, has_channels=True)
        return type(self)(self.builder, self._virtual(shape, sums, channels_last), style)


def _problem(
    x: Tensor, w: Tensor, sums: DataType, stride: PerAxis, padding: Padding, dilation: PerAxis, mode: ConvolutionMode
) -> Problem:
    """The checked sizes of a convolution, from arguments as torch takes them."""
    desc = ConvDesc(sums, fields.instance(mode, ConvolutionMode, "mode"))
    check_ranks(desc, x, w)
    count = len(x.shape) - 2
    strides = per_axis(stride, count, "stride", least=1)
    dilations = per_axis(dilation, count, "dilation", least=1)
    desc = replace(desc, spatial_stride=strides, dilation=dilations)
    before, after = paddings(padding, desc.windows(x.shape[2:], w.shape[2:]))
    return Problem(replace(desc, pre_padding=before, post_padding=after), x, w)
