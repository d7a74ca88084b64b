"""Pooling and interpolation, with their gradients."""

import math
from collections.abc import Sequence
from typing import Self

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.convolution.descriptor import Window
from ...ops.resample.descriptor import ResampleDesc, ResampleMode
from ...ops.resample.operations import ResampleBackward, ResampleForward
from ..builders.descriptors import ResampleDescBuilder
from .core import SymbolCore
from .geometry import Padding, PerAxis, paddings, per_axis

_INTERPOLATIONS = {
    "nearest": ResampleMode.NEAREST,
    "nearest-exact": ResampleMode.NEAREST_EXACT,
    **dict.fromkeys(("linear", "bilinear", "trilinear"), ResampleMode.BILINEAR),
    "bicubic": ResampleMode.BICUBIC,
}


class ResampleMethods(SymbolCore):
    """`Symbol`'s pooling and interpolation.

    As in torch, a pooling's stride defaults to its window. A backward method takes this symbol as dy.
    """

    def max_pool(
        self, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0, dilation: PerAxis = 1
    ) -> Self:
        return self.max_pool_with_index(window, stride, padding, dilation)[0]

    def max_pool_with_index(
        self, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0, dilation: PerAxis = 1
    ) -> tuple[Self, Self]:
        """The maxima, and each one's row-major position inside its window."""
        desc = self._pooling(ResampleMode.MAXPOOL, self.shape, window, stride, padding, dilation)
        y = self._picked(self._pooled_shape(desc))
        index = self._result(y.shape, DataType.INT8 if math.prod(desc.window_dim) <= 128 else DataType.INT32)
        self.builder.add_operation(ResampleForward(desc=desc, x=self.tensor, y=y.tensor, idx=index.tensor))
        return y, index

    def avg_pool(
        self, window: PerAxis, stride: PerAxis | None = None, padding: Padding = 0, count_include_pad: bool = True
    ) -> Self:
        desc = self._pooling(_average(count_include_pad), self.shape, window, stride, padding)
        return self._forward(desc, self._result(self._pooled_shape(desc)))

    def adaptive_avg_pool(self, size: PerAxis) -> Self:
        """Pool to a spatial `size`. Each output averages the inputs that it overlaps."""
        desc = self._described(ResampleMode.AVGPOOL_EXCLUDE_PADDING).set_adaptive().build()
        return self._forward(desc, self._result(self._resized(size)))

    def adaptive_max_pool(self, size: PerAxis) -> Self:
        """Pool to a spatial `size`. Each output is the largest of the inputs that it overlaps."""
        desc = self._described(ResampleMode.MAXPOOL).set_adaptive().build()
        return self._forward(desc, self._picked(self._resized(size)))

    def interpolate(
        self, size: PerAxis, mode: str = "nearest", *, align_corners: bool = False, source_steps: Sequence[float] = ()
    ) -> Self:
        """Resize one to three spatial axes, by "nearest", "nearest-exact", "bilinear" or "bicubic".

        `source_steps` is torch's 1 / scale_factor for each axis. It defaults to the ratio of the sizes.
        """
        shape, desc = self._resized(size), self._interpolation(mode, align_corners, source_steps)
        return self._forward(desc, self._picked(shape) if desc.mode.is_nearest else self._result(shape))

    def max_pool_backward(
        self,
        index: Self,
        x_shape: Sequence[int],
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
    ) -> Self:
        desc = self._pooling(ResampleMode.MAXPOOL, x_shape, window, stride, padding, dilation)
        return self._backward(desc, x_shape, self._own(index, "the index"))

    def avg_pool_backward(
        self,
        x_shape: Sequence[int],
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
    ) -> Self:
        return self._backward(self._pooling(_average(count_include_pad), x_shape, window, stride, padding), x_shape)

    def adaptive_avg_pool_backward(self, x_shape: Sequence[int]) -> Self:
        _spatial_count(fields.integers(x_shape, "x_shape", least=1))
        return self._backward(self._described(ResampleMode.AVGPOOL_EXCLUDE_PADDING).set_adaptive().build(), x_shape)

    def interpolate_backward(
        self,
        x_shape: Sequence[int],
        mode: str = "nearest",
        *,
        align_corners: bool = False,
        source_steps: Sequence[float] = (),
    ) -> Self:
        _spatial_count(fields.integers(x_shape, "x_shape", least=1))
        return self._backward(self._interpolation(mode, align_corners, source_steps), x_shape)

    def _described(self, mode: ResampleMode) -> ResampleDescBuilder:
        return ResampleDescBuilder().set_resample_mode(mode).set_compute_type(promote(self.tensor.data_type))

    def _interpolation(self, mode: str, align_corners: bool, source_steps: Sequence[float]) -> ResampleDesc:
        if not isinstance(mode, str) or mode not in _INTERPOLATIONS:
            raise BadParamError(f"mode is {mode!r}, expected 'nearest' or 'bilinear', 'nearest-exact' or 'bicubic'")
        builder = self._described(_INTERPOLATIONS[mode])
        return builder.set_align_corners(align_corners).set_source_steps(source_steps).build()

    def _pooling(
        self,
        mode: ResampleMode,
        x_shape: Sequence[int],
        window: PerAxis,
        stride: PerAxis | None,
        padding: Padding,
        dilation: PerAxis = 1,
    ) -> ResampleDesc:
        """The descriptor of a pooling, from arguments as torch takes them."""
        shape = fields.integers(x_shape, "x_shape", least=1)
        count = _spatial_count(shape)
        taps, gaps = per_axis(window, count, "window", least=1), per_axis(dilation, count, "dilation", least=1)
        strides = taps if stride is None else per_axis(stride, count, "stride", least=1)
        before, after = paddings(padding, list(map(Window, shape[2:], taps, strides, gaps)))
        builder = self._described(mode).set_spatial_dim(taps).set_spatial_stride(strides)
        builder.set_pre_padding(before).set_post_padding(after)
        return builder.set_dilation(gaps if max(gaps) > 1 else ()).build()

    def _resized(self, size: PerAxis) -> tuple[int, ...]:
        return self.shape[:2] + per_axis(size, _spatial_count(self.shape), "size", least=1)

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
