"""Warnings about int8x32 descriptors that are valid, and almost surely not what was meant.

They keep to vectors of 32. With 4 lanes the same sizes are ordinary slices and groups.
"""

import warnings

from ...layouts.algebra import packed_strides
from ...layouts.int8x32 import LANES
from ...ops.convolution.operations import Convolution
from ...ops.ir.operation import Operation
from ...ops.ir.tensor import Tensor
from ...ops.ir.vector_hints import undivided_hint

_CALLER_OF_BUILD = 3  # the stack level


def warn_of_element_strides(tensor: Tensor) -> None:
    """Warn if a tensor's strides are 32 times the packed ones, which leaves a gap of 31 vectors after each vector."""
    if tensor.vector_count != LANES or tensor.is_virtual or max(tensor.dim) == 1:
        return
    channels = tensor.vector_dimension
    channels_last = [*(axis for axis in range(tensor.dim_count) if axis != channels), channels]
    for order in (None, channels_last):
        packed = packed_strides(tensor.dim, order)
        if tensor.stride == tuple(LANES * stride for stride in packed):
            warnings.warn(
                f"{tensor.name}: stride {list(tensor.stride)} looks like elements, but a vectorised tensor's strides "
                f"count vectors of {LANES}; packed data needs set_stride({list(packed)})",
                UserWarning,
                stacklevel=_CALLER_OF_BUILD,
            )
            return


def warn_of_undivided_input(operation: Operation) -> None:
    """Warn if a convolution has 32 groups only because x's channels were not divided by 32.

    Real layers of 32 groups and 1024 channels or more, as in ResNeXt, have at least a vector of filters per group.
    """
    if not isinstance(operation, Convolution):
        return
    problem, x = operation.problem, operation.x
    hint = undivided_hint(x, problem.group_channels)
    if hint and x.vector_count == LANES and problem.group_filters < LANES:
        warnings.warn(
            f"{operation.describe()}: x ({x.name}) has {problem.C} channels (dim {list(x.dim)} times {LANES} lanes) "
            f"and w has {problem.group_channels}, which makes a convolution of {problem.groups} groups{hint}",
            UserWarning,
            stacklevel=_CALLER_OF_BUILD,
        )
