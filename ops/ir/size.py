"""Sizes that depend on the batch size, which kernels take at run time.

Engines plan for the largest batch of a bucket. A `Size` is an int with that batch's value, which also knows the formula
that gives it for any other. Arithmetic carries the formula along, so one lowering serves the whole bucket.
"""

import functools
import math
from typing import Any, NamedTuple


class SizeFormula(NamedTuple):
    """`(batch * per_sample + rounding) // unit * times + plus`, and no more than `most` unless that is 0."""

    per_sample: int
    rounding: int = 0
    unit: int = 1
    times: int = 1
    plus: int = 0
    most: int = 0

    def at(self, batch: int) -> int:
        value = (batch * self.per_sample + self.rounding) // self.unit * self.times + self.plus
        return min(value, self.most) if self.most else value

    @property
    def step(self) -> int:
        """What the difference between any two of its values is a multiple of, while they are below `most`."""
        return self.per_sample if self.unit == 1 else self.times

    def with_step(self, step: int, plus: int) -> "SizeFormula":
        return SizeFormula(step, plus=plus) if self.unit == 1 else self._replace(times=step, plus=plus)


class Size(int):
    """An extent, a stride or a count that depends on the batch size.

    It equals no plain int and is never false, since either might fail to hold for another batch. It is ordered by its
    value for the largest batch. Arithmetic that no formula can follow gives a Size without one, for estimates alone.
    """

    formula: SizeFormula | None
    largest_batch: int

    def __new__(cls, value: int, formula: SizeFormula | None, largest_batch: int) -> "Size":
        size = super().__new__(cls, value)
        size.formula, size.largest_batch = formula, largest_batch
        return size

    @classmethod
    def of(cls, formula: SizeFormula, largest_batch: int) -> int:
        """The Size with a formula, or a plain int if that has one value for all batches up to the largest."""
        value = formula.at(largest_batch)
        return value if value == formula.at(1) else cls(value, formula, largest_batch)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return int(self), self.formula, self.largest_batch

    def __repr__(self) -> str:
        """It is no valid source text, so the value for one batch cannot slip into a kernel."""
        return f"<up to {int(self)}>"

    def __hash__(self) -> int:
        return hash((int(self), self.formula))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and (int(self), self.formula) == (int(other), other.formula)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        if (own := _linear(self)) and not isinstance(other, Size):
            return _scaled(own, self.largest_batch, 1, other)
        if own and (theirs := _linear(other)) and own.with_step(0, 0) == theirs.with_step(0, 0):
            return self._following(own.with_step(own.step + theirs.step, own.plus + theirs.plus))
        return self._estimate(int(self) + int(other))

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        if (own := _linear(self)) and not isinstance(other, Size):
            return _scaled(own, self.largest_batch, other, 0)
        return self._estimate(int(self) * int(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        own, quotient = _linear(self), int(self) // int(other)
        if isinstance(other, Size):
            return quotient if own and self == other * quotient else self._estimate(quotient)
        if own and own.step % other == 0:
            return self._following(own.with_step(own.step // other, own.plus // other))
        if own and own.times == 1:
            return self._following(SizeFormula(own.per_sample, own.rounding + own.plus * own.unit, own.unit * other))
        return self._estimate(quotient)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rfloordiv__(self, other: int) -> int:
        return self._estimate(other // int(self))

    def __rmod__(self, other: int) -> int:
        return self._estimate(other % int(self))

    def _following(self, formula: SizeFormula) -> int:
        return Size.of(formula, self.largest_batch)

    def _estimate(self, value: int) -> "Size":
        return Size(value, None, self.largest_batch)


@functools.lru_cache(maxsize=4096)
def _scaled(formula: SizeFormula, largest_batch: int, factor: int, addend: int) -> int:
    """The size that is `factor` times a formula's, plus `addend`. Lowering asks for the same few again and again."""
    return Size.of(formula.with_step(formula.step * factor, formula.plus * factor + addend), largest_batch)


def _linear(size: int) -> SizeFormula | None:
    """A size's formula, if it has one that further arithmetic can follow."""
    formula = size.formula if isinstance(size, Size) else formula_of(size)
    return formula if formula and not formula.most else None


def formula_of(size: int) -> SizeFormula:
    """The formula of a Size, or the constant one of a plain int. It is the form in which a kernel takes either."""
    if not isinstance(size, Size):
        return SizeFormula(0, plus=size)
    assert size.formula, "no formula gives this size, so only an estimate may use it"
    return size.formula


def size_at(size: int, batch: int) -> int:
    """A size's value for one batch."""
    return formula_of(size).at(batch) if isinstance(size, Size) else size


def estimate_at(size: int, batch: int) -> int:
    """`size_at`, for an estimate. A Size without a formula is taken to be in proportion to the batch."""
    if isinstance(size, Size) and size.formula is None:
        return cdiv(int(size) * batch, size.largest_batch)
    return size_at(size, batch)


def largest_batch_of(*sizes: int) -> int:
    """That of the bucket that any of these sizes follows, or else 1."""
    return next((size.largest_batch for size in sizes if isinstance(size, Size)), 1)


def at_most(size: int, limit: int) -> int:
    """`min`, for every batch."""
    if isinstance(size, Size):
        return Size.of(formula_of(size)._replace(most=limit), size.largest_batch)
    return min(size, limit)


def known_divisor(size: int) -> int:
    """The largest number that divides a size for every batch."""
    formula = formula_of(size)
    return math.gcd(formula.step, formula.plus, formula.most)


def cdiv(size: int, unit: int) -> int:
    """The units that cover a size."""
    return (size + unit - 1) // unit
