"""The device's side of `Reduce`, for kernels and generated hooks."""

import triton
import triton.language as tl

from ..ir.reduce import ReduceKind
from .language import INTERPRETED

SUM, PRODUCT, MINIMUM, MAXIMUM = (tl.constexpr(int(kind)) for kind in ReduceKind)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL) if a.dtype.is_floating() else tl.minimum(a, b)


@triton.jit
def _greatest(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL) if a.dtype.is_floating() else tl.maximum(a, b)


@triton.jit
def combine(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Two blocks, combined element by element as the `ReduceKind` KIND says."""
    if KIND == SUM:
        result = a + b
    elif KIND == PRODUCT:
        result = a * b
    else:
        result = _least(a, b) if KIND == MINIMUM else _greatest(a, b)
    return result


@triton.jit
def reduce_along(x: tl.tensor, AXIS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """x reduced along one axis, which is dropped."""
    if KIND == SUM:
        result = tl.sum(x, AXIS)
    elif KIND == PRODUCT:
        result = tl.reduce(x, AXIS, _times)
    elif INTERPRETED:  # the interpreter is a hundred times slower with our combining function, and its own skips NaN
        result = tl.min(x, AXIS) if KIND == MINIMUM else tl.max(x, AXIS)
        result += tl.sum(tl.where(x == x, 0, x), AXIS)
    else:
        result = tl.reduce(x, AXIS, _least if KIND == MINIMUM else _greatest)
    return result


@triton.jit
def _add_both(a: tl.tensor, b: tl.tensor, next_a: tl.tensor, next_b: tl.tensor) -> tl.tuple:
    return a + next_a, b + next_b


@triton.jit
def sum_both(a: tl.tensor, b: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The sums of two tiles along one axis. Taken together, they share their barriers and free their terms early."""
    return (tl.sum(a, AXIS), tl.sum(b, AXIS)) if INTERPRETED else tl.reduce((a, b), AXIS, _add_both)
