"""Forward convolution (fprop), its data gradient (dgrad) and matmul, all as one implicit GEMM.

M counts output pixels, N counts filters, and the sum runs over filter taps and input channels. A dgrad slides the
flipped filter over dy with its elements set apart by the stride. A matmul has a single tap, and its rows for pixels.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...layouts import DataType
from ..codegen.hooks import Space
from ..ir.anchor import Anchor
from ..ir.pointwise import Pointwise
from ..ir.tensor import Tensor
from ..passes.group import Group


class ConvAxis(NamedTuple):
    """One axis of a convolution, as kernels see it.

    Tap r of output o reads position `(o * stride - padding + r * dilation) / input_dilation`, if that is whole.
    """

    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    input_dilation: int = 1
    box: int = 1
    """For a kernel that tiles the outputs in boxes, those in one. They are `input_dilation` apart, to share taps."""
    tiles: int = 1
    """For such a kernel, the boxes along this axis."""
    skips_padding: bool = True
    """Whether it leaves out the taps that lie in the padding for a whole box."""

    @classmethod
    def identity(cls, extent: int) -> "ConvAxis":
        """An axis on which each output reads its own position."""
        return cls(extent, extent)


@dataclass(frozen=True)
class ImplicitGemmProblem:
    """result[pixel, k] is the sum over taps and c of x[pixel moved by the tap, c] * w[tap, k, c]."""

    x: Tensor
    w: Tensor
    blend: Pointwise
    operand_type: DataType
    x_axes: Sequence[Sequence[int]]
    """The tensor axes behind the image, depth, row, column and channel, of x and of the result alike."""
    w_axes: Sequence[Sequence[int]]
    """The tensor axes behind w's tap, k and c."""
    conv_axes: tuple[ConvAxis, ...]
    """Of the image, depth, row and column."""
    groups: int = 1
    flips: bool = False
    backward: bool = False
    """Whether w counts c over all the groups and k within one. It is otherwise the other way round."""
    w_is_weights: bool = False
    """Whether callers usually prepare w, so that a copy of it costs nothing."""
    w_per_image: bool = False
    """Whether each image has a w of its own, as in a batched matmul. w's axis of taps then counts the images."""

    @classmethod
    def of(cls, group: Group) -> "ImplicitGemmProblem":
        """The problem of a group whose anchor is a `Product`."""
        return group.anchor_as(Product).gemm_problem(group)  # type: ignore[type-abstract]

    @property
    def has_window(self) -> bool:
        """Whether an output reads any position of x but its own."""
        return any(axis != ConvAxis.identity(axis.size) for axis in self.conv_axes)

    @property
    def has_fp8_operands(self) -> bool:
        return self.x.data_type.is_fp8 and self.w.data_type.is_fp8 and self.operand_type is DataType.HALF

    def in_fp8(self) -> "ImplicitGemmProblem":
        """The problem of the FP8 instructions, which take each operand in its own type."""
        return replace(self, operand_type=self.w.data_type)

    def type_of(self, operand: Tensor) -> DataType:
        """The type in which an operand is multiplied."""
        return operand.data_type if self.operand_type.is_fp8 else self.operand_type

    @property
    def pixel_axes(self) -> list[int]:
        """The tensor axes that M runs over."""
        return [axis for axes in self.x_axes[:-1] for axis in axes]

    @property
    def channel_axes(self) -> Sequence[int]:
        return self.x_axes[-1]

    @property
    def group_channels(self) -> int:
        """Input channels per group."""
        return math.prod(self.x.shape[axis] for axis in self.channel_axes) // self.groups

    @property
    def filters(self) -> int:
        """Output channels, over all the groups."""
        return math.prod(self.blend.y.shape[axis] for axis in self.channel_axes)

    @property
    def group_filters(self) -> int:
        """Output channels per group."""
        return self.filters // self.groups

    def space(self, shape: tuple[int, ...]) -> Space:
        """The coordinates n, d, h, w and k, over the shape of x or of the result."""
        return Space(shape, dict(zip("ndhwk", self.x_axes, strict=True)))


class Product(Anchor):
    """An anchor that sums products of two tensors: a convolution in any direction, or a matmul."""

    desc: Any

    @abc.abstractmethod
    def gemm_problem(self, group: Group) -> ImplicitGemmProblem:
        """The implicit GEMM, on what lies behind the group's views. A wgrad gives that of its forward convolution."""


class ChannelProduct(Product):
    """A product whose result is that of its `gemm_problem`: an fprop, a dgrad or a matmul, and not a wgrad."""


def asks_for_fast_fp8(group: Group) -> bool:
    """Whether a group has a product whose compute type admits the FP8 instructions."""
    return isinstance(group.anchor, Product) and group.anchor.desc.compute_type is DataType.FAST_FLOAT_FOR_FP8
