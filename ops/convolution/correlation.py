"""Forward convolution, its data gradient and a matrix product, all as one kind of sum.

The data gradient slides the flipped filter over dy with its elements spread apart by the stride. A matrix product has
a single tap, and its rows for pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...layouts import DataType
from ..engine import Declined
from ..group import Group
from ..hooks import Space
from ..matmul.operation import MatMul
from ..pointwise.operation import Pointwise
from ..tensor import Tensor
from .descriptor import Window
from .operations import Convolution, ConvolutionBackwardData


class Sweep(NamedTuple):
    """Along one axis, tap r of output o reads `(o * stride - padding + r * dilation) / spread`, if that is whole."""

    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    spread: int = 1

    @classmethod
    def along(cls, extent: int) -> "Sweep":
        """Each output reads its own position."""
        return cls(extent, extent)

    @classmethod
    def forward(cls, w: Window) -> "Sweep":
        return cls(w.size, w.outputs, w.taps, w.stride, w.dilation, w.pre_padding)

    @classmethod
    def backward(cls, w: Window) -> "Sweep":
        return cls(w.outputs, w.size, w.taps, 1, w.dilation, w.reach - 1 - w.pre_padding, spread=w.stride)


@dataclass(frozen=True)
class Correlation:
    """result[pixel, k] is the sum over taps and c of x[pixel moved by the tap, c] * w[tap, k, c]."""

    x: Tensor
    w: Tensor
    blend: Pointwise
    operand_type: DataType
    axes: Sequence[Sequence[int]]
    """Those behind the image, depth, row, column and channel, of x and of the result alike."""
    w_axes: Sequence[Sequence[int]]
    """Those behind the tap, k and c."""
    sweeps: tuple[Sweep, ...]
    groups: int = 1
    flips: bool = False
    backward: bool = False
    """Whether w counts c over all the groups and k within one. It is otherwise the other way round."""

    @classmethod
    def of(cls, group: Group) -> "Correlation":
        """For a filter gradient, it is that of the forward convolution."""
        if isinstance(group.anchor, MatMul):
            return cls._of_product(group, group.anchor)
        conv = group.anchor_as(Convolution)  # type: ignore[type-abstract]
        problem, backward = conv.problem, isinstance(conv, ConvolutionBackwardData)
        filters, channels = problem.filter_axes, [problem.filter_axes.stop]
        return cls(
            group.behind_views(conv.y if backward else conv.x),
            group.behind_views(conv.w),
            conv.blend,
            conv.operand_type,
            axes=[[0], *problem.axes_3d, problem.channel_axes],
            w_axes=[problem.spatial_axes, channels, filters] if backward else [problem.spatial_axes, filters, channels],
            sweeps=(Sweep.along(problem.N), *map(Sweep.backward if backward else Sweep.forward, problem.windows_3d)),
            groups=problem.groups,
            flips=conv.desc.flips != backward,
            backward=backward,
        )

    @classmethod
    def _of_product(cls, group: Group, product: MatMul) -> "Correlation":
        batch, rows, columns = product.bands
        if math.prod(product.b.shape[:-2]) > 1:
            raise Declined(f"it takes one b for the whole batch, and {product.b.name} has several")
        return cls(
            group.behind_views(product.a),
            group.behind_views(product.b),
            product.blend,
            product.operand_type,
            axes=[batch, [], [], rows, columns],
            w_axes=[batch, columns, rows],
            sweeps=(Sweep.along(math.prod(product.a.shape[:-2])), Sweep(), Sweep(), Sweep.along(product.a.shape[-2])),
        )

    @property
    def pixel_axes(self) -> list[int]:
        return [axis for axes in self.axes[:-1] for axis in axes]

    @property
    def group_channels(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes[-1]) // self.groups

    @property
    def filters(self) -> int:
        return math.prod(self.blend.y.shape[axis] for axis in self.axes[-1])

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    def space(self, shape: tuple[int, ...]) -> Space:
        """Over x or the result."""
        return Space(shape, dict(zip("ndhwk", self.axes, strict=True)))
