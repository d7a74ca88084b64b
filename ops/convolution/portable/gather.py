"""How the portable convolution kernels find their operands' elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...engine.protocol import Candidate
from ...ir.tensor import Tensor
from ...passes.group import Group
from ..descriptor import Window
from ..operations import Convolution

_SCATTERED_COST, _PROLOGUE_COST, _ELEMENTWISE_COST = 1.35, 1.9, 3.0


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


def slowed_by_gathering(found: Sequence[Candidate], group: Group, image: Tensor, channels: int) -> list[Candidate]:
    """The estimates hold for a channels-last operand, in runs that the asynchronous copies can take."""
    problem = group.anchor_as(Convolution).problem  # type: ignore[type-abstract]
    run, factor = image.layout.run(problem.channel_axes[-1]), 1.0
    if math.gcd(run, channels) * image.data_type.size % 4 and problem.taps > 1:
        factor = _ELEMENTWISE_COST
    elif group.prologue_of(group.behind_views(image)):
        factor = _PROLOGUE_COST
    elif run < channels:
        factor = _SCATTERED_COST
    return [candidate._replace(microseconds=candidate.microseconds * factor) for candidate in found]
