"""Layouts of a part of a tensor, and of the same elements in other memory. Each is None where strides cannot say it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .algebra import Factor, Layout


def sliced(layout: Layout, axis: int, picked: range) -> tuple[Layout, int] | None:
    """The layout of the `picked` positions along an axis, and the offset of its first element."""
    found = _sliced_factors(layout.axes[axis], picked) if picked.step > 0 or len(picked) == 1 else None
    if found is None:
        return None
    factors, offset = found
    return Layout.of(*layout.axes[:axis], factors, *layout.axes[axis + 1 :]), offset


def _sliced_factors(factors: Sequence[Factor], picked: range) -> tuple[list[Factor], int] | None:
    if not factors:
        return [], 0
    outer, *inner = factors
    block = math.prod(factor.extent for factor in inner)
    first_block, start = divmod(picked.start, block)
    if picked[-1] // block == first_block:
        blocks, within = Factor(1, 0), range(start, start + len(picked) * picked.step, picked.step)
    elif picked.step % block == 0:
        blocks, within = Factor(len(picked), outer.stride * (picked.step // block)), range(start, start + 1)
    elif block % picked.step == 0 and start < picked.step and len(picked) % (block // picked.step) == 0:
        within = range(start, block, picked.step)
        blocks = Factor(len(picked) // len(within), outer.stride)
    else:
        return None
    rest = _sliced_factors(inner, within)
    return None if rest is None else ([blocks, *rest[0]], first_block * outer.stride + rest[1])


class _Digit(NamedTuple):
    """One digit of an element's coordinates, with its stride in each of two layouts."""

    extent: int
    old_stride: int
    new_stride: int


def translated(view: Layout, old: Layout, new: Layout) -> Layout | None:
    """What becomes of a view of a tensor's memory when the tensor is laid out as `new` in the place of `old`."""
    if view == old:
        return new
    digits = _digits(old, new)
    if digits is None:
        return None
    axes = []
    for axis in view.axes:
        parts = [_translated_factor(factor, digits) for factor in axis]
        if None in parts:
            return None
        axes.append([factor for part in parts for factor in part or ()])
    return Layout.of(*axes)


def _digits(old: Layout, new: Layout) -> list[_Digit] | None:
    """The fewest digits that both layouts are sums over, from the smallest old stride up."""
    digits = []
    for old_axis, new_axis in zip(old.axes, new.axes, strict=True):
        olds, news = list(old_axis), list(new_axis)
        while olds:
            extent = min(olds[-1].extent, news[-1].extent)
            digits.append(_Digit(extent, olds[-1].stride, news[-1].stride))
            for factors in (olds, news):
                last = factors.pop()
                if last.extent % extent:
                    return None
                if last.extent > extent:
                    factors.append(Factor(last.extent // extent, last.stride * extent))
    merged: list[_Digit] = []
    for digit in sorted(digits, key=lambda digit: digit.old_stride):
        below = merged[-1] if merged else None
        if below and digit[1:] == (below.extent * below.old_stride, below.extent * below.new_stride):
            merged[-1] = below._replace(extent=below.extent * digit.extent)
        else:
            merged.append(digit)
    return merged


def _translated_factor(factor: Factor, digits: Sequence[_Digit]) -> list[Factor] | None:
    """The factors, outermost first, that take the same steps in the new layout."""
    extent, stride = factor
    if not stride:
        return [factor]
    found: list[Factor] = []
    for digit in digits:
        if extent > 1 and digit.old_stride <= stride < digit.old_stride * digit.extent:
            step, is_misaligned = divmod(stride, digit.old_stride)
            taken = min(extent, digit.extent // step)
            if is_misaligned or digit.extent % (step * taken) or extent % taken:
                return None
            found.insert(0, Factor(taken, digit.new_stride * step))
            extent, stride = extent // taken, stride * taken
    return found if extent == 1 else None
