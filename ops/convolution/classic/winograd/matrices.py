"""The three transforms of F(m, r), by Toom-Cook interpolation: outputs = A^T ((G taps) * (B^T inputs))."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from ....engine.protocol import Declined
from ...operations import ConvolutionForward

Matrix = tuple[tuple[float, ...], ...]

_POINTS = (0, 1, -1, 2, -2)  # and infinity
LARGEST_TILE = len(_POINTS) + 1


class Transforms(NamedTuple):
    """The three matrices of F(m, r) along one axis."""

    inputs: Matrix
    """B^T."""
    taps: Matrix
    """G."""
    outputs: Matrix
    """A^T."""


def _polynomial(roots: list[int], length: int) -> tuple[float, ...]:
    """The coefficients, lowest first, of the product of (t - root)."""
    coefficients = [1] + [0] * (length - 1)
    for root in roots:
        coefficients = [lower - root * own for lower, own in zip([0, *coefficients], coefficients, strict=False)]
    return tuple(map(float, coefficients))


@functools.cache
def transforms(m: int, r: int) -> Transforms:
    """The matrices that give m outputs from r taps."""
    size = m + r - 1
    points = list(_POINTS[: size - 1])
    others = [[other for other in points if other != point] for point in points]
    weights = [
        Fraction(1, math.prod(point - other for other in rest)) for point, rest in zip(points, others, strict=True)
    ]
    taps = [tuple(float(weight * point**i) for i in range(r)) for point, weight in zip(points, weights, strict=True)]
    return Transforms(
        inputs=tuple(_polynomial(roots, size) for roots in (*others, points)),
        taps=(*taps, tuple(float(i == r - 1) for i in range(r))),
        outputs=tuple((*(float(point**i) for point in points), float(i == m - 1)) for i in range(m)),
    )


def require_dense_floats(conv: ConvolutionForward) -> None:
    """Decline what neither Winograd engine can do."""
    windows = conv.problem.windows
    if not conv.operand_type.is_float:
        raise Declined("its transforms have fractions, so it cannot be exact on integers")
    if len(windows) > 2:
        raise Declined("it transforms one or two spatial axes, not three")
    if any(window.stride > 1 or (window.dilation > 1 and window.taps > 1) for window in windows):
        raise Declined("it needs stride and dilation 1")
    if conv.problem.pixels * LARGEST_TILE**2 >= 2**31:
        raise Declined("it numbers its tiles in 32 bits")
