"""ATen's pointwise and windowed operators as functions of symbols. They take the operator's own arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..symbolic.symbol import Symbol
from .fusion import each_axis

aten = torch.ops.aten
Table = dict[Any, Callable[..., Symbol]]


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _clamp(x: Symbol, min: float | None = None, max: float | None = None) -> Symbol:
    if min is not None and max is not None and min > max:  # torch applies the lower bound first
        min = max
    return x.clamp(min, max)


def _hardsigmoid(x: Symbol) -> Symbol:
    return (x + 3).clamp(0, 6) * (1 / 6)


def _expm1(x: Symbol) -> Symbol:
    """exp(x) - 1, without losing the digits of a small x. ELU is that function below zero."""
    return x.elu().where(x <= 0, -x.exp() * (-x).elu())


def _log1p(x: Symbol) -> Symbol:
    """log(1 + x). Dividing by what was really added to 1 restores the digits of a small x."""
    rounded = x + 1
    return x.where(rounded.eq(1) | x.eq(math.inf), rounded.log() * (x / (rounded - 1)))


def _elu(x: Symbol, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Symbol:
    return _times(x.elu(alpha) if input_scale == 1 else x.where(x > 0, _expm1(x * input_scale) * alpha), scale)


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    return x.where(_times(x, beta) > threshold, x.softplus(beta))


def _power(x: Symbol, exponent: float) -> Symbol:
    """torch takes roots for a half, which differ from a power at -0 and at -inf."""
    if abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return x * x if exponent == 2 else x**exponent


_NAMESAKES = "abs ceil cos erf exp floor log neg reciprocal relu rsqrt sigmoid silu sin sqrt tan tanh gelu leaky_relu"

POINTWISE: Table = {
    **{getattr(aten, name).default: getattr(Symbol, name) for name in _NAMESAKES.split()},
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), lambda x, y, alpha=1: x + _times(y, alpha)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), lambda x, y, alpha=1: x - _times(y, alpha)),
    **dict.fromkeys((aten.rsub.Tensor, aten.rsub.Scalar), lambda x, y, alpha=1: y - _times(x, alpha)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), lambda x, y: x * y),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), lambda x, y: x / y),
    aten.expm1.default: _expm1,
    aten.log1p.default: _log1p,
    **dict.fromkeys((aten.sgn.default, aten.sign.default), lambda x: (x > 0) * 1.0 - (x < 0)),
    aten.pow.Tensor_Scalar: _power,
    # In torch a NaN operand wins, and tridnn's own minimum and maximum drop it.
    aten.maximum.default: lambda x, y: x.where((x > y) | x.ne(x), y),
    aten.minimum.default: lambda x, y: x.where((x < y) | x.ne(x), y),
    aten.clamp.default: _clamp,
    aten.clamp_min.default: _clamp,
    aten.clamp_max.default: lambda x, max: _clamp(x, None, max),
    aten.hardtanh.default: lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    aten.relu6.default: lambda x: x.clamp(0, 6),
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardswish.default: lambda x: x * _hardsigmoid(x),
    aten.elu.default: _elu,
    aten.celu.default: lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    aten.softplus.default: _softplus,
    aten.mish.default: lambda x: x * x.softplus().tanh(),
    aten._prelu_kernel.default: lambda x, slope: x.where(x > 0, x * slope),
}


def windows(
    x_shape: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: int | Sequence[int],
    ceil_mode: bool,
    dilation: int | Sequence[int] = 1,
) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    """The window, the stride and the padding pairs. Under `ceil_mode` the last window hangs over into more padding."""
    window, steps, pads = (each_axis(value, len(x_shape) - 2) for value in (kernel, stride or kernel, padding))
    gaps = each_axis(dilation, len(window))
    pairs = []
    for size, taps, step, pad, gap in zip(x_shape[2:], window, steps, pads, gaps, strict=True):
        last_start = size + 2 * pad - ((taps - 1) * gap + 1)
        overhang = -last_start % step if ceil_mode else 0
        starts_inside = last_start + overhang < size + pad
        pairs.append((pad, pad + overhang if starts_inside else pad))
    return window, steps, pairs


def _max_pool(
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Symbol:
    window, steps, pairs = windows(x.shape, kernel, stride, padding, ceil_mode, dilation)
    return x.max_pool(window, steps, pairs, each_axis(dilation, len(window)))


def _avg_pool(
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Symbol:
    window, steps, pairs = windows(x.shape, kernel, stride, padding, ceil_mode)
    if divisor_override is not None:
        return x.avg_pool(window, steps, pairs) * (math.prod(window) / divisor_override)
    counts_padding = count_include_pad and any(before for before, _ in pairs)
    if counts_padding and any(after > before for before, after in pairs):
        # The divisor counts the padding, but not ceil_mode's overhang.
        padded = x.pad([width for before, _ in reversed(pairs) for width in (before, before)])
        return padded.avg_pool(window, steps, [(0, after - before) for before, after in pairs], False)
    return x.avg_pool(window, steps, pairs, counts_padding)


def _adaptive(pool: Callable[..., Symbol], reduce: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def adaptive(x: Symbol, sizes: Sequence[int]) -> Symbol:
        wanted = each_axis(sizes, len(x.shape) - 2)
        return reduce(x, range(2, len(x.shape))) if max(wanted) == 1 else pool(x, wanted)

    return adaptive


def _family(name: str, function: Callable[..., Symbol], counts: Sequence[int] = (1, 2, 3)) -> Table:
    """The operators for these numbers of spatial axes."""
    return {getattr(aten, f"{name}{count}d").default: function for count in counts}


def adaptive_max_pool(x: Symbol, sizes: Sequence[int]) -> Symbol:
    return _adaptive(Symbol.adaptive_max_pool, Symbol.max)(x, sizes)


_adaptive_avg_pool = _adaptive(Symbol.adaptive_avg_pool, Symbol.mean)
WINDOWED: Table = {
    **_family("max_pool", _max_pool),
    **_family("avg_pool", _avg_pool),
    **_family("adaptive_avg_pool", _adaptive_avg_pool),
    **_family("_adaptive_avg_pool", _adaptive_avg_pool, counts=(2, 3)),
}
