"""The coordinates in which convolution kernels see their tensors."""

from ..codegen.hooks import Space
from ..ir.tensor import Tensor
from .problem import Problem


def image_space(tensor: Tensor, problem: Problem) -> Space:
    """The coordinates of x or y: image, depth, row, column and channel."""
    depth, height, width = problem.axes_3d
    return Space(tensor.shape, {"n": [0], "d": depth, "h": height, "w": width, "c": problem.channel_axes})


def filter_space(problem: Problem) -> Space:
    """The coordinates of w: filter, tap, and channel within the group."""
    axes = {
        "k": problem.filter_axes,
        "tap": problem.spatial_axes,
        "c": range(problem.filter_axes.stop, problem.spatial_axes.start),
    }
    return Space(problem.w.shape, axes)
