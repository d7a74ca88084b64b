"""How the portable convolution kernels find their operands' elements."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..hooks import Space
from ..tensor import Tensor
from .descriptor import Window
from .problem import Problem


class Axis(NamedTuple):
    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int
    overhangs: bool
    """Whether any tap lands outside the input."""

    @classmethod
    def of(cls, window: Window) -> "Axis":
        last = (window.outputs - 1) * window.stride + window.reach - 1 - window.pre_padding
        overhangs = window.pre_padding > 0 or last >= window.size
        return cls(
            window.size, window.outputs, window.taps, window.stride, window.dilation, window.pre_padding, overhangs
        )


@triton.jit
def input_position(output: tl.tensor, tap: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """Where a tap of an output reads along one axis, and whether that lies inside x."""
    position = (output % A.outputs).to(tl.int32) * A.stride - A.padding + tap % A.taps * A.dilation
    return position, (position >= 0) & (position < A.size) if A.overhangs else tl.full((), True, tl.int1)


def image_space(tensor: Tensor, problem: Problem) -> Space:
    """x or y by image, depth, row, column and channel."""
    depth, height, width = problem.axes_3d
    return Space(tensor.shape, {"n": [0], "d": depth, "h": height, "w": width, "c": problem.channel_axes})


def filter_space(problem: Problem) -> Space:
    """w by filter, tap, and channel within the group."""
    axes = {
        "k": problem.filter_axes,
        "tap": problem.spatial_axes,
        "c": range(problem.filter_axes.stop, problem.spatial_axes.start),
    }
    return Space(problem.w.shape, axes)
