"""Methods that change a shape: pooling, interpolation, reshaping and transposing."""

import math
from collections.abc import Sequence
from typing import Self

from ...layouts import DataType, Layout, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.convolution.descriptor import Window
from ...ops.ir.tensor import Tensor
from ...ops.resample.descriptor import ResampleDesc, ResampleMode
from ...ops.resample.operations import ResampleBackward, ResampleForward
from ...ops.shape.reshape import Reshape, ReshapeMode
from ..builders.descriptors import ResampleDescBuilder
from .core import Style, SymbolCore
from .geometry import Padding, PerAxis, paddings, per_axis


class ShapeMethods(SymbolCore):
    """`Symbol`'s pooling, interpolation, reshaping and transposing.

    As in torch, a pooling's stride defaults to its window. A backward method takes this symbol as dy.
    """

    def max_pool(self, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0) -> Self:
        return self.max_pool_with_index(window, stride, padding)[0]

    def max_pool_with_index(
        self, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0
    ) -> tuple[Self, Self]:
        """The maxima, and each one's row-major position inside its window."""
        desc = self._resampling(ResampleMode.MAXPOOL, self.shape, window, stride, padding)
        y = self._picked(self._pooled_shape(desc))
        index = self._result(y.shape, DataType.INT8 if math.prod(desc.window_dim) <= 128 else DataType.INT32)
        self.builder.add_operation(ResampleForward(desc=desc, x=self.tensor, y=y.tensor, idx=index.tensor))
        return y, index

    def avg_pool(
        self, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0, count_include_pad: bool = True
    ) -> Self:
        desc = self._resampling(_average(count_include_pad), self.shape, window, stride, padding)
        return self._forward(desc, self._result(self._pooled_shape(desc)))

    def interpolate(self, size: PerAxis, mode: str = "nearest") -> Self:
        """Resize to a spatial `size`, by "nearest" or "bilinear" (in one to three axes, with `align_corners=False`)."""
        shape = self.shape[:2] + per_axis(size, _spatial_count(self.shape), "size", least=1)
        desc = self._resampling(_interpolation(mode), self.shape)
        return self._forward(desc, self._picked(shape) if desc.mode is ResampleMode.NEAREST else self._result(shape))

    def max_pool_backward(
        self, index: Self, x_shape: Sequence[int], window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0
    ) -> Self:
        desc = self._resampling(ResampleMode.MAXPOOL, x_shape, window, stride, padding)
        return self._backward(desc, x_shape, self._own(index, "the index"))

    def avg_pool_backward(
        self,
        x_shape: Sequence[int],
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
    ) -> Self:
        return self._backward(self._resampling(_average(count_include_pad), x_shape, window, stride, padding), x_shape)

    def interpolate_backward(self, x_shape: Sequence[int], mode: str = "nearest") -> Self:
        return self._backward(self._resampling(_interpolation(mode), x_shape), x_shape)

    def reshape(self, shape: Sequence[int]) -> Self:
        """The same elements in another shape, in row-major order. One extent may be -1."""
        extents = fields.integers(shape, "the shape", least=-1)
        known = -math.prod(extents)
        if extents.count(-1) == 1 and known > 0:
            extents = tuple(max(1, math.prod(self.shape) // known) if extent < 0 else extent for extent in extents)
        y = self._virtual(fields.integers(extents, "the shape", least=1), self.tensor.data_type, None)
        self.builder.add_operation(Reshape(self.tensor, y, ReshapeMode.LOGICAL))
        return self.of(self.builder, y)._stored_as(self.style.data_type)

    def permute(self, axes: Sequence[int]) -> Self:
        given = fields.ordered(axes, "the axes")
        order = [self._axis(axis) for axis in given]
        if sorted(order) != list(range(len(self.shape))):
            raise BadParamError(f"the axes are {list(given)}, expected each of {len(self.shape)} once")
        x = self.tensor
        if x.layout != Layout.strided(x.dim, x.stride) or x.layout.may_overlap:  # vectorised, reordered or expanded
            x = self.to(x.data_type).tensor
        dim = tuple(x.dim[axis] for axis in order)
        stride = tuple(x.stride[axis] for axis in order)
        y = Tensor(self.builder.new_id(), dim, stride, x.data_type, is_virtual=True)
        self.builder.add_operation(Reshape(x, y))
        return type(self)(self.builder, y, Style(self.style.data_type, tuple(range(len(dim)))))

    def transpose(self, first: int = -2, second: int = -1) -> Self:
        swap = {self._axis(first): self._axis(second), self._axis(second): self._axis(first)}
        return self.permute([swap.get(axis, axis) for axis in range(len(self.shape))])

    def _resampling(
        self,
        mode: ResampleMode,
        x_shape: Sequence[int],
        window: PerAxis = 1,
        stride: PerAxis | None = None,
        padding: Padding = 0,
    ) -> ResampleDesc:
        """The descriptor of a pooling or an interpolation, from arguments as torch takes them."""
        shape = fields.integers(x_shape, "x_shape", least=1)
        count = _spatial_count(shape)
        builder = ResampleDescBuilder().set_resample_mode(mode)
        if mode.is_pooling:
            taps = per_axis(window, count, "window", least=1)
            strides = taps if stride is None else per_axis(stride, count, "stride", least=1)
            before, after = paddings(padding, list(map(Window, shape[2:], taps, strides)))
            builder.set_spatial_dim(taps).set_spatial_stride(strides).set_pre_padding(before).set_post_padding(after)
        return builder.set_compute_type(promote(self.tensor.data_type)).build()

    def _pooled_shape(self, desc: ResampleDesc) -> tuple[int, ...]:
        """The shape of a pooling's result. A window that does not fit is left for the operation to refuse."""
        return self.shape[:2] + tuple(max(1, size) for size in desc.output_sizes(self.shape[2:]))

    def _picked(self, shape: Sequence[int]) -> Self:
        """A result whose elements are some of this symbol's, so that integers keep their type."""
        own = self.tensor.data_type
        return self._result(shape, None if own.is_float else own)._stored_as(self.style.data_type)

    def _forward(self, desc: ResampleDesc, y: Self) -> Self:
        """Record a resampling of this symbol into `y`."""
        self.builder.add_operation(ResampleForward(desc=desc, x=self.tensor, y=y.tensor))
        return y

    def _backward(self, desc: ResampleDesc, x_shape: Sequence[int], index: Self | None = None) -> Self:
        """Record a resampling's gradient with this symbol as dy, and return dx."""
        dx = self._result(x_shape)
        idx = None if index is None else index.tensor
        self.builder.add_operation(ResampleBackward(desc=desc, dy=self.tensor, dx=dx.tensor, idx=idx))
        return dx


def _spatial_count(shape: Sequence[int]) -> int:
    if not 3 <= len(shape) <= 5:
        raise BadParamError(f"the shape is {list(shape)}, expected [N, C] and 1 to 3 spatial axes")
    return len(shape) - 2


def _average(count_include_pad: bool) -> ResampleMode:
    return ResampleMode.AVGPOOL_INCLUDE_PADDING if count_include_pad else ResampleMode.AVGPOOL_EXCLUDE_PADDING


def _interpolation(mode: str) -> ResampleMode:
    if mode not in ("nearest", "linear", "bilinear", "trilinear"):
        raise BadParamError(f"mode is {mode!r}, expected 'nearest' or 'bilinear'")
    return ResampleMode.NEAREST if mode == "nearest" else ResampleMode.BILINEAR
