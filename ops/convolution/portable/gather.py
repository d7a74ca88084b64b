"""How the portable convolution kernels find their operands' elements."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from ...engine.protocol import Candidate
from ...ir.tensor import Tensor
from ...passes.group import Group
from ..operations import Convolution

_SCATTERED_COST, _PROLOGUE_COST, _ELEMENTWISE_COST = 1.35, 1.9, 3.0


@triton.jit
def inside_input(position: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Whether a position that a tap reads lies inside x. It is a constant if no tap overhangs the `ConvAxis` A."""
    LAST: tl.constexpr = (A.outputs - 1) * A.stride + (A.taps - 1) * A.dilation - A.padding
    OVERHANGS: tl.constexpr = A.padding > 0 or A.size <= LAST
    return (position >= 0) & (position < A.size) if OVERHANGS else tl.full((), True, tl.int1)


@triton.jit
def input_position(output: tl.tensor, tap: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """Where a tap of an output reads along the `ConvAxis` A, and whether that lies inside x."""
    position = (output % A.outputs).to(tl.int32) * A.stride - A.padding + tap % A.taps * A.dilation
    return position, inside_input(position, A)


def slowed_by_gathering(found: Sequence[Candidate], group: Group, image: Tensor, channels: int) -> list[Candidate]:
    """The candidates, with their estimates raised for an image that is slow to gather.

    The plain estimates hold for a channels-last operand, in runs that the asynchronous copies can take.
    """
    problem = group.anchor_as(Convolution).problem  # type: ignore[type-abstract]
    run = image.layout.run(problem.channel_axes[-1])
    factor = 1.0
    if math.gcd(run, channels) * image.data_type.size % 4 and problem.taps > 1:
        factor = _ELEMENTWISE_COST
    elif group.prologue_of(group.behind_views(image)):
        factor = _PROLOGUE_COST
    elif run < channels:
        factor = _SCATTERED_COST
    return [candidate._replace(microseconds=candidate.microseconds * factor) for candidate in found]
