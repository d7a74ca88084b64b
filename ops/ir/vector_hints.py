"""Sentences that explain an error by a mistake in describing a vectorised (NCHW_VECT_C) tensor.

cuDNN counts vectors on the vectorised axis and in the strides, and single filters in K. A mistake there tends to show
far from its cause. Each function gives text to append to an error message, or "" if the sizes do not point to one.
"""

from collections.abc import Iterable, Sequence

from .tensor import Tensor


def divided_dim(tensor: Tensor) -> list[int]:
    """The dims that were meant, if a descriptor's vectorised axis was given in elements."""
    dim = list(tensor.dim)
    dim[tensor.vector_dimension] //= tensor.vector_count
    return dim


def may_be_undivided(tensor: Tensor) -> bool:
    """Whether a tensor is vectorised, on an axis whose dim could be a whole number of vectors given in elements."""
    return tensor.vector_count > 1 and tensor.dim[tensor.vector_dimension] % tensor.vector_count == 0


def undivided_hint(tensor: Tensor, channels: int, others: Iterable[Tensor] = ()) -> str:
    """The hint for a tensor that should have `channels` channels, and has that many vectors of them.

    Those of `others` that look undivided too are named with it.
    """
    if not may_be_undivided(tensor) or tensor.dim[tensor.vector_dimension] != channels:
        return ""
    hint = (
        f". A vectorised axis counts vectors, so divide the channels by {tensor.vector_count} "
        f"in every vectorised descriptor: {tensor.name} needs set_dim({divided_dim(tensor)})"
    )
    suspects = [f"{other.name} needs set_dim({divided_dim(other)})" for other in others if may_be_undivided(other)]
    if suspects:
        hint += f"; if their channels are undivided too, {' and '.join(suspects)}"
    return hint


def shape_hint(tensor: Tensor, expected: Sequence[int], neighbours: Iterable[Tensor]) -> str:
    """The hint for a tensor that lacks the `expected` shape, among the other tensors of its operation."""
    if len(tensor.dim) != len(expected):
        return ""
    if tensor.vector_count > 1:
        return undivided_hint(tensor, expected[tensor.vector_dimension])
    for other in neighbours:
        lanes, axis = other.vector_count, other.vector_dimension
        if lanes > 1 and len(other.dim) == len(expected) and tensor.dim[axis] * lanes == expected[axis]:
            setter = f"set_vector_count_and_dimension({lanes}, {axis})"
            return f". If axis {axis} of {tensor.name} counts vectors, add {setter}"
    return ""


def broadcast_hint(operands: Sequence[Tensor]) -> str:
    """The hint for operands that do not broadcast to one shape."""
    for tensor in operands:
        for other in operands:
            hint = shape_hint(tensor, other.shape, [other])
            if hint:
                return hint
    return ""
