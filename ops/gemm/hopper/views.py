"""Images as TMA sees them: which tensor axes make a box's four, and in what order a tensor map has those.

A box's rows go outermost, so that a halo of further rows extends it at its end. NCHW_VECT_C leaves no room for a depth.
"""

from collections.abc import Sequence

from ....layouts import Layout
from ...codegen.hooks import Space
from ...hopper.tma import TmaView, tma_view
from ...ir.tensor import Tensor
from ...passes.group import Group
from ...program.launch import TensorMap
from ..problem import ConvAxis, ImplicitGemmProblem

AxisMerge = Sequence[Sequence[int]]
"""The tensor axes behind a box's image, depth, row and column."""

_IMAGE, _DEPTH, _ROW, _COLUMN, _CHANNEL = range(5)


def _map_order(has_lanes: bool) -> tuple[int, ...]:
    return (_ROW, _IMAGE, _COLUMN) if has_lanes else (_ROW, _IMAGE, _DEPTH, _COLUMN)


def image_view(tensor: Tensor, layout: Layout, written: bool = False) -> TmaView | None:
    """The view of a tensor whose `layout` runs over image, depth, row, column and channel, if TMA can move it."""
    has_lanes = len(layout.axes[_CHANNEL]) == 2
    if has_lanes and layout.axes[_DEPTH]:
        return None
    return tma_view(tensor, layout.merge([axis] for axis in (*_map_order(has_lanes), _CHANNEL)), written)


def image_map(
    view: TmaView, box: Sequence[int], rows: int, channels: int, steps: Sequence[int], written: bool = False
) -> TensorMap:
    """`view.tensor_map`, for a box and steps that are given by image, depth, row and column."""
    order = _map_order(bool(view.lanes))
    return view.tensor_map([box[axis] for axis in order], rows, channels, [steps[axis] for axis in order], written)


def axis_merges(problem: ImplicitGemmProblem) -> list[AxisMerge]:
    """The ways to make a box's axes of the tensor's, best first. The last merges nothing.

    Without a window, neighbouring pixels need not be neighbours in the image. Axes can then be merged, and no box is
    cut short at the end of a row.
    """
    unmerged = problem.x_axes[:-1]
    if problem.w_per_image or problem.has_window:
        return [unmerged]
    images, *spatial = unmerged
    within_an_image = [axis for axes in spatial for axis in axes]
    return [[[], [], [], problem.pixel_axes], [images, [], [], within_an_image], unmerged]


def merged_conv_axes(problem: ImplicitGemmProblem, merge: AxisMerge) -> tuple[ConvAxis, ...]:
    """The problem's `conv_axes` after one of its `axis_merges`."""
    if merge == problem.x_axes[:-1]:
        return problem.conv_axes
    extents = Space(problem.x.shape, dict(zip("ndhw", merge, strict=True))).extents
    return tuple(map(ConvAxis.identity, extents))


def is_ready(operand: Tensor, group: Group, problem: ImplicitGemmProblem) -> bool:
    """Whether an operand's bytes can go to the tensor cores as they are."""
    return operand.data_type is problem.type_of(operand) and not group.prologue_of(operand)
