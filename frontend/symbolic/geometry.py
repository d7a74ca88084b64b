"""Stride, padding and dilation as torch users write them."""

import numbers
from collections.abc import Sequence

from ...layouts import fields
from ...layouts.errors import BadParamError
from ...ops.convolution.descriptor import Window

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def per_axis(value: PerAxis, count: int, what: str, least: int) -> tuple[int, ...]:
    """A value for each of `count` axes, from one number for all or from one each."""
    values = fields.integers([value] * count if isinstance(value, numbers.Number) else value, what, least)
    if len(values) != count:
        raise BadParamError(f"{what} is {list(values)}, expected one number or {count}")
    return values


def paddings(padding: Padding, windows: Sequence[Window]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after, from a number, a number or (before, after) pair per axis, "valid" or "same".

    "same" makes each output size the input's divided by the stride, rounded up, and puts the odd element after.
    """
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise BadParamError(f"padding is {padding!r}, expected 'same', 'valid' or numbers")
        if padding == "valid":
            return (0,) * len(windows), (0,) * len(windows)
        totals = [max(0, window.reach - 1 - (window.size - 1) % window.stride) for window in windows]
        return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    axes = [padding] * len(windows) if isinstance(padding, numbers.Number) else fields.ordered(padding, "padding")
    if len(axes) != len(windows):
        raise BadParamError(f"padding is {padding}, expected one number or an entry for each of {len(windows)} axes")
    before, after = zip(*(per_axis(axis, 2, "an axis's padding", least=0) for axis in axes), strict=True)  # type: ignore[arg-type]
    return before, after
