"""Interval arithmetic on float64 tensors: for each element, the range of results that a correct kernel can give.

Rounding is monotonic, so a conversion rounds both ends and an exact value stays exact. A comparison, a floor or a
maximum's position is left open only for the elements whose ranges straddle the step.
"""

import functools
import math
from dataclasses import dataclass

import torch

FUNCTION_ULPS = 8  # for a division or a library function


@dataclass(frozen=True, eq=False)
class Interval:
    """Arithmetic allows for the roundings of the left operand's `working` type, which is float32 or float64."""

    low: torch.Tensor
    high: torch.Tensor
    working: torch.dtype = torch.float64

    @classmethod
    def exactly(cls, values):
        values = torch.as_tensor(values, dtype=torch.float64)
        return cls(values, values)

    @property
    def shape(self):
        return tuple(self.low.shape)

    @property
    def eps(self):
        return torch.finfo(self.working).eps

    @property
    def middle(self):
        return (self.low + self.high) / 2

    @property
    def width(self):
        return self.high - self.low

    @property
    def magnitude(self):
        return torch.maximum(self.low.abs(), self.high.abs())

    @property
    def is_exact(self):
        return torch.equal(self.low, self.high)

    @property
    def is_whole(self):
        return self.is_exact and torch.equal(self.low, self.low.round())

    def contains(self, values):
        return (self.low <= values) & (values <= self.high)

    def to(self, dtype):
        """The documented conversion."""
        if dtype == torch.bool:
            return self.truth()
        working = torch.float32 if dtype.is_floating_point and dtype != torch.float64 else torch.float64
        return Interval(rounded(self.low, dtype), rounded(self.high, dtype), working)

    def like(self, other):
        return other if isinstance(other, Interval) else Interval.exactly(other).to(self.working)

    def map(self, function):
        """For a function that never decreases and never rounds, such as a maximum or a change of shape."""
        return Interval(function(self.low), function(self.high), self.working)

    def hull(self, *candidates):
        low, high = (functools.reduce(pick, candidates) for pick in (torch.minimum, torch.maximum))
        return Interval(low, high, self.working)

    def widened(self, error):
        return Interval(self.low - error, self.high + error, self.working).outward()

    def approximate(self, ulps=FUNCTION_ULPS):
        low, high = (end + sign * ulps * self.eps * end.abs() for sign, end in ((-1, self.low), (1, self.high)))
        return Interval(low, high, self.working).outward()

    def outward(self):
        """Holds a result whether it is rounded, flushed to zero, or left unrounded inside a fused multiply-add."""
        return Interval(-_upward(-self.low, self.working), _upward(self.high, self.working), self.working)

    def __neg__(self):
        return Interval(-self.high, -self.low, self.working)

    def __abs__(self):
        return self.hull(self.magnitude, self.nearest_zero().abs())

    def __add__(self, other):
        other = self.like(other)
        return Interval(self.low + other.low, self.high + other.high, self.working).outward()

    def __sub__(self, other):
        return self + -self.like(other)

    def __mul__(self, other):
        return self.corners(torch.mul, self.like(other)).outward()

    def __truediv__(self, other):
        """Not a number wherever the divisor may be zero."""
        other = self.like(other)
        return self.corners(torch.div, other.map(lambda end: end.where(~other.contains(0), math.nan))).approximate()

    def corners(self, function, other):
        return self.hull(*(function(a, b) for a in (self.low, self.high) for b in (other.low, other.high)))

    def nearest_zero(self):
        return torch.zeros_like(self.low).clamp(self.low, self.high)

    def square(self):
        return abs(self) * abs(self)

    def through(self, function, curvature=0):
        """For a smooth function that is monotonic, or else whose second derivative is within `curvature`."""
        x = self.approximate(2)
        ends = self.hull(function(x.low), function(x.high))
        return ends.widened(curvature * x.width**2 / 8).approximate()

    def verdict(self, surely, possibly):
        return Interval(surely.double(), possibly.double(), self.working)

    def truth(self):
        return self.verdict(~self.contains(0), self.magnitude > 0)

    def negation(self):
        return self.verdict(self.magnitude == 0, self.contains(0))

    def above(self, other):
        other = self.like(other)
        return self.verdict(self.low > other.high, self.high > other.low)

    def differs(self, other):
        other = self.like(other)
        return self.above(other).corners(torch.maximum, other.above(self))

    def select(self, chosen, other):
        """`chosen` where this is true, else `other`."""
        truth, other = self.truth(), chosen.like(other)
        ends = ((chosen.low, other.low), (chosen.high, other.high))
        return chosen.hull(*(torch.where(end > 0, *pair) for end in (truth.low, truth.high) for pair in ends))

    def linear(self, function, terms):
        """For sums, in any order, of at most `terms` elements with weights that are not negative."""
        low, high = (
            function(end) + sign * self._sum_error(function(end.abs()), terms, self.is_whole)
            for sign, end in ((-1, self.low), (1, self.high))
        )
        return Interval(low, high, self.working).outward()

    def bilinear(self, function, other, terms):
        """For sums, in any order, of at most `terms` products."""
        centre = function(self.middle, other.middle)
        error = self._sum_error(function(self.magnitude, other.magnitude), terms, self.is_whole and other.is_whole)
        if not (self.is_exact and other.is_exact):
            error += function(self.width / 2, other.magnitude) + function(self.middle.abs(), other.width / 2)
        return Interval(centre, centre, self.working).widened(error)

    def _sum_error(self, magnitudes, terms, whole):
        """The worst case, at an ulp a term since tensor cores truncate. Small whole numbers add up exactly."""
        return ((terms + 4) * self.eps * magnitudes).masked_fill(whole & (magnitudes * self.eps < 0.25), 0)

    def count(self, shape):
        return math.prod(self.shape) // math.prod(shape)

    def sum(self, shape):
        return self.linear(lambda end: folded(end, shape, torch.sum), self.count(shape))

    def mean(self, shape):
        return self.sum(shape) / self.count(shape)

    def max(self, shape):
        return self.map(lambda end: folded(end, shape, torch.amax))


def fault(name, actual, expected):
    """What is wrong with a result, if anything is."""
    assert actual.shape == expected.shape
    actual = actual.to(expected.low.device).double()
    wrong = (~expected.contains(actual) & ~(actual.isnan() & expected.low.isnan())).nonzero()
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"{name}: {len(wrong)} of {actual.numel()} elements are wrong. At {at} it is {actual[at].item()}, "
        f"expected {expected.low[at].item()} to {expected.high[at].item()}"
    )


def folded(values, shape, reduce):
    """Reduce the axes that are 1 in `shape`."""
    for axis, extent in enumerate(shape):
        values = reduce(values, axis, keepdim=True) if extent == 1 else values
    return values


def rounded(values, dtype):
    if not dtype.is_floating_point:
        return values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values if dtype == torch.float64 else values.float().to(dtype).double()


def _upward(values, working):
    single = values.float()
    if working == torch.float64:  # the reference rounds too, but what float32 can hold was hardly rounded
        above = values.where(single == values, values + values.abs() * torch.finfo(working).eps)
    else:
        above = single.where(single >= values, single.nextafter(single.new_full((), math.inf))).double()
    tiny = torch.finfo(working).smallest_normal
    return torch.where(above.abs() < tiny, (above > 0).double() * tiny, above)
