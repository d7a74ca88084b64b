"""Rules for the gradients of products, activations, pooling and views, and for dropout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....layouts import DataType
from ....ops.ir.pointwise_modes import PointwiseMode
from ...symbolic.symbol import Symbol
from ..functions import windows
from ..fusion import Geometry, activation_named, each_axis
from ..joint_operators import dropout_mask, max_pool_backward, max_pool_with_positions
from ..values import Rule, Rules, Value, exact, for_floats, on_narrowest, pointwise
from .resampling import batched_rule, source_steps

aten = torch.ops.aten


def _convolution(
    dy: Value,
    x: Value,
    w: Value,
    bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    """The gradients of x, of w and of the bias. The graph drops those that nothing reads."""
    options = _geometry(dy, stride, padding, dilation, groups)
    if transposed:
        dx, dw = dy.symbol.conv(w.symbol, **options), x.symbol.conv_backward_filter(dy.symbol, w.shape, **options)
    else:
        dx = dy.symbol.conv_backward_data(w.symbol, x.shape, **options)
        dw = dy.symbol.conv_backward_filter(x.symbol, w.shape, **options)
    return exact(dx), exact(dw), _bias(dy)


def _geometry(dy: Value, *geometry: Any) -> dict[str, Any]:
    """A convolution's options. The groups follow from the channels."""
    stride, padding, dilation, _ = Geometry.of(len(dy.shape) - 2, *geometry)
    return {"stride": stride, "padding": padding, "dilation": dilation}


def _bias(dy: Value) -> Value:
    return dy.reduced(Symbol.sum, [0, *range(2, len(dy.shape))]).through(lambda view: view.view(-1))


def _own_data_gradient(dy: Value, w: Value, x_shape: Sequence[int], *geometry: Any) -> Value:
    return exact(dy.symbol.conv_backward_data(w.symbol, x_shape, **_geometry(dy, *geometry)))


def _own_filter_gradient(x: Value, dy: Value, w_shape: Sequence[int], *geometry: Any) -> Value:
    return exact(dy.symbol.conv_backward_filter(x.symbol, w_shape, **_geometry(dy, *geometry)))


def _softmax(dy: Value, y: Value, axis: int, x_type: object = None, *, log: bool) -> Value:
    return exact(dy.symbol.softmax_backward(y.symbol, axis, log=log))


def _slope(function: Callable[..., Symbol]) -> Rule:
    """For a function of dy, the saved tensor and numbers. A slope can jump, so it sees that tensor rounded."""
    return lambda dy, x, *numbers, **options: pointwise(function, dy, x.rounded(), *numbers, **options)


def _by_mode(mode: PointwiseMode, *attributes: str) -> Callable[..., Symbol]:
    return lambda dy, x, *numbers: x.pointwise(mode, dy, **dict(zip(attributes, numbers, strict=True)))


def _gelu(dy: Symbol, x: Symbol, approximate: str = "none") -> Symbol:
    return activation_named("gelu" if approximate == "none" else "gelu_tanh").backward(x, dy)


def _elu(dy: Value, alpha: float, scale: float, input_scale: float, is_result: bool, saved: Value) -> Value:
    def gradient(dy: Symbol, x: Symbol) -> Symbol:
        below = (x + alpha * scale) if is_result else (x * input_scale).exp() * (alpha * scale)
        return (dy * below * input_scale).where(x <= 0, dy * scale)

    return _slope(gradient)(dy, saved)


def _mish(dy: Symbol, x: Symbol) -> Symbol:
    gate = x.softplus().tanh()
    return dy * (gate + x * x.sigmoid() * (1 - gate * gate))


_SLOPES: dict[str, Callable[..., Symbol]] = {
    "threshold": _by_mode(PointwiseMode.RELU_BWD, "relu_lower_clip"),
    "hardtanh": _by_mode(PointwiseMode.RELU_BWD, "relu_lower_clip", "relu_upper_clip"),
    "silu": _by_mode(PointwiseMode.SWISH_BWD),
    "gelu": _gelu,
    "mish": _mish,
    "sigmoid": lambda dy, y: dy * y * (1 - y),
    "tanh": lambda dy, y: dy * (1 - y * y),
    "leaky_relu": lambda dy, x, slope, is_result: dy.where(x > 0, dy * slope),
    "softplus": lambda dy, x, beta, threshold: dy.where(x * beta > threshold, dy * (x * beta).sigmoid()),
    "hardsigmoid": lambda dy, x: (dy * (1 / 6)).where(x.abs() < 3, 0),
    "hardswish": lambda dy, x: (dy * (x * (1 / 3) + 0.5)).where(x < 3, dy).where(~(x <= -3), 0),
}


def _max_pool_options(x_shape: Sequence[int], *geometry: Any) -> tuple[Any, ...]:
    window, stride, padding, dilation, ceil_mode = geometry
    return *windows(x_shape, window, stride, padding, ceil_mode, dilation), each_axis(dilation, len(x_shape) - 2)


def _max_pool(x: Value, *geometry: Any) -> tuple[Value, ...]:
    return tuple(map(exact, x.symbol.max_pool_with_index(*_max_pool_options(x.shape, *geometry))))


def _max_pool_gradient(dy: Value, positions: Value, x_shape: Sequence[int], *geometry: Any) -> Value:
    return exact(dy.symbol.max_pool_backward(positions.symbol, x_shape, *_max_pool_options(x_shape, *geometry)))


def _avg_pool(dy: Symbol, x: Value, kernel: Sequence[int], *options: Any) -> Symbol:
    stride, padding, ceil_mode, count_include_pad, divisor = options
    shape = dy.shape[:2] + x.shape[2 - len(dy.shape) :]
    window, steps, pairs = windows(shape, kernel, stride, padding, ceil_mode)
    if divisor is not None:
        return dy.avg_pool_backward(shape, window, steps, pairs) * (math.prod(window) / divisor)
    counts_padding = count_include_pad and any(before for before, _ in pairs)
    if counts_padding and any(after > before for before, after in pairs):
        # The divisor counts the padding, but not ceil_mode's overhang.
        padded = shape[:2] + tuple(size + 2 * before for size, (before, _) in zip(shape[2:], pairs, strict=True))
        dx = dy.avg_pool_backward(padded, window, steps, [(0, after - before) for before, after in pairs], False)
        return dx.pad([-before for before, _ in reversed(pairs) for _side in range(2)])
    return dy.avg_pool_backward(shape, window, steps, pairs, counts_padding)


def _adaptive_avg_pool(dy: Symbol, x: Value) -> Symbol:
    shape = dy.shape[:2] + x.shape[2 - len(dy.shape) :]
    if max(dy.shape[2:]) == 1:
        return (dy * (1 / math.prod(shape[2:]))).expand(shape)
    return dy.adaptive_avg_pool_backward(shape)


def _nearest(mode: str) -> Rule:
    def gradient(dy: Symbol, sizes: Sequence[int], x_shape: Sequence[int], *scales: float | None) -> Symbol:
        steps = source_steps(x_shape, sizes, scales, short_cuts=(1, 2) if mode == "nearest" else (1,))
        return dy.interpolate_backward(x_shape, mode, source_steps=steps)

    return on_narrowest(gradient)


def _smooth(mode: str) -> Rule:
    def gradient(dy: Symbol, sizes: Sequence[int], x_shape: Sequence[int], align_corners: bool, *scales: Any) -> Symbol:
        steps = () if align_corners or not any(scales) else source_steps(x_shape, sizes, scales)
        return dy.interpolate_backward(x_shape, mode, align_corners=align_corners, source_steps=steps)

    return on_narrowest(gradient)


def _slice(dy: Value, x_shape: Sequence[int], axis: int, start: int, end: int, step: int) -> Value:
    """dy in its place among zeros. With a step, each of its positions is first followed by zeros of its own."""
    axis %= len(x_shape)
    picked = range(x_shape[axis])[start:end:step]
    inner = [0, 0] * (len(x_shape) - 1 - axis)
    if step > 1:
        spread = dy.through(lambda view: view.unsqueeze(axis + 1)).symbol.pad([*inner, 0, step - 1])
        dy = Value.of(spread, dy.view.dtype).through(
            lambda view: view.view(*dy.shape[:axis], -1, *dy.shape[axis + 1 :])
        )
    return exact(dy.symbol.pad([*inner, picked.start, x_shape[axis] - picked.start - dy.shape[axis]]))


def _select(dy: Value, x_shape: Sequence[int], axis: int, index: int) -> Value:
    axis %= len(x_shape)
    position = index % x_shape[axis]
    return _slice(dy.through(lambda view: view.unsqueeze(axis)), x_shape, axis, position, position + 1, 1)


def _padding(dy: Value, x: Value, widths: Sequence[int], *, reflects: bool) -> Value:
    """Axis by axis, each margin of dy is added onto the positions that it was copied from."""
    dx = dy.symbol.pad([max(0, -width) for width in widths])
    for inner in range(len(widths) // 2):
        axis = len(x.shape) - 1 - inner
        before, after, size = max(0, widths[2 * inner]), max(0, widths[2 * inner + 1]), x.shape[axis]
        outer, padded = (slice(None),) * axis, dx
        dx = padded[(*outer, slice(before, before + size))]
        for start, width in ((0, before), (before + size, after)):
            if width:
                margin = padded[(*outer, slice(start, start + width))]
                margin = margin.flip([axis]) if reflects else margin.sum(axis)
                zeros = int(reflects), size - int(reflects) - margin.shape[axis]
                dx = dx + margin.pad([*[0, 0] * inner, *(zeros[::-1] if start else zeros)])
    return exact(dx)


_reflection, _replication = functools.partial(_padding, reflects=True), functools.partial(_padding, reflects=False)


def _dropout_mask(shape: Sequence[int], seed: Value, offset: int, probability: float) -> Value:
    drawn = seed.builder.bernoulli(shape or [1], probability, seed=seed.symbol, offset=offset)
    return exact(drawn.to(DataType.BOOLEAN))


_FOR_FLOATS: Rules = {
    aten.convolution_backward.default: _convolution,
    aten._softmax_backward_data.default: functools.partial(_softmax, log=False),
    aten._log_softmax_backward_data.default: functools.partial(_softmax, log=True),
    aten.elu_backward.default: _elu,
    **{getattr(aten, f"{name}_backward").default: _slope(function) for name, function in _SLOPES.items()},
    max_pool_with_positions: _max_pool,
    **{getattr(aten, f"avg_pool{n}d_backward").default: batched_rule(_avg_pool, n) for n in (2, 3)},
    **{getattr(aten, f"_adaptive_avg_pool{n}d_backward").default: batched_rule(_adaptive_avg_pool, n) for n in (2, 3)},
    **{getattr(aten, f"upsample_nearest{n}d_backward").default: _nearest("nearest") for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d_backward").default: _nearest("nearest-exact") for n in (1, 2, 3)},
    aten.upsample_linear1d_backward.default: _smooth("linear"),
    aten.upsample_bilinear2d_backward.default: _smooth("linear"),
    aten.upsample_trilinear3d_backward.default: _smooth("linear"),
    aten.upsample_bicubic2d_backward.default: _smooth("bicubic"),
    **{getattr(aten, f"reflection_pad{n}d_backward").default: _reflection for n in (1, 2, 3)},
    **{getattr(aten, f"replication_pad{n}d_backward").default: _replication for n in (1, 2, 3)},
    aten.slice_backward.default: _slice,
    aten.select_backward.default: _select,
    torch.ops.tridnn.conv_backward_data.default: _own_data_gradient,
    torch.ops.tridnn.conv_backward_filter.default: _own_filter_gradient,
    torch.ops.tridnn.conv_backward_bias.default: _bias,
    torch.ops.tridnn.activation_backward.default: _slope(lambda dy, x, name: activation_named(name).backward(x, dy)),
    torch.ops.tridnn.softmax_backward.default: lambda y, dy, axis, log: _softmax(dy, y, axis, log=log),
}
GRADIENTS: Rules = {
    **{operator: for_floats(rule) for operator, rule in _FOR_FLOATS.items()},
    max_pool_backward: _max_pool_gradient,
    dropout_mask: _dropout_mask,
    aten.native_dropout_backward.default: functools.partial(pointwise, lambda x, mask, scale: x * mask * scale),
}
