"""How each ATen operator is spelled in a graph. A rule takes the operator's arguments, with values for tensors.

A rule declines by raising one of tridnn's errors, whose message becomes the reason in the report.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...layouts import Layout
from ...layouts.algebra import packed_strides
from ...layouts.errors import NotSupportedError
from ..symbolic.symbol import Symbol
from . import operators, rewrite  # noqa: F401 (the first registers torch.ops.tridnn)
from .functions import POINTWISE, WINDOWED, adaptive_max_pool
from .fusion import Geometry, activation_named, each_axis
from .values import Value, pointwise

aten = torch.ops.aten
Rule = Callable[..., Value]


def _on_symbol(function: Callable[..., Symbol]) -> Rule:
    return lambda x, *arguments, **options: Value.of(function(x.symbol, *arguments, **options), x.view.dtype)


def _affine(x: Value, scale: Value | None, bias: Value | None, trailing_axes: int = 0) -> Value:
    """The scale and the bias get this many more axes of extent 1."""
    for function, operand in ((Symbol.mul, scale), (Symbol.add, bias)):
        if operand is not None:
            x = pointwise(function, x, operand.through(lambda view: view[(..., *[None] * trailing_axes)]))
    return x


def _per_channel(x: Value, scale: Value | None, bias: Value | None) -> Value:
    return _affine(x, scale, bias, len(x.shape) - 2)


def _convolution(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    geometry = Geometry.of(len(x.shape) - 2, stride, padding, dilation, groups)
    options = geometry._asdict()
    if transposed:
        del options["groups"]
        shape = geometry.transposed_shape(x.shape, w.shape, each_axis(output_padding, len(x.shape) - 2))
        y = x.symbol.conv_backward_data(w.symbol, shape, **options)
    else:
        y = x.symbol.conv(w.symbol, **options)
    return _per_channel(Value.of(y, x.view.dtype), None, bias)


def _own_convolution(x: Value, w: Value, bias: Value | None, residual: Value | None, *options: Any) -> Value:
    stride, padding, dilation, groups, activation = options
    y = _convolution(x, w, bias, stride, padding, dilation, False, (), groups)
    return pointwise(activation_named(activation).forward, _affine(y, None, residual))


def _product(x: Value, w: Value) -> Value:
    """Where the rows are the pixels of a channels-last image, a 1x1 convolution gives the product in the same form."""
    image, rank = x.rounded().base, len(x.base.shape)
    if x.is_computed and 3 <= rank <= 5 and x.view.is_contiguous() and x.shape[1:] == image.shape[1:2]:
        if image.tensor.layout == Layout.strided(image.shape, packed_strides(image.shape, (0, *range(2, rank), 1))):
            y = image.conv(w.through(lambda view: view.t()[(..., *[None] * (rank - 2))]).symbol)
            return Value(y, x.view.new_empty(x.shape[0], w.shape[1]))
    return Value.of(x.symbol @ w.symbol, x.view.dtype)


def _addmm(bias: Value, x: Value, w: Value, beta: float = 1, alpha: float = 1) -> Value:
    y = _product(x, w) if alpha == 1 else pointwise(Symbol.mul, _product(x, w), alpha)
    return pointwise(POINTWISE[aten.add.Tensor], y, bias, alpha=beta) if beta else y


def _standardised(x: Value, axes: Sequence[int], eps: float) -> Value:
    x = x.rounded()
    if not x.is_computed or (own_axes := x.base_axes(axes)) is None:
        return Value.of(_standardise(x.symbol, axes, eps), x.view.dtype)
    return x.with_base(_standardise(x.base, own_axes, eps))


def _standardise(x: Symbol, axes: Sequence[int], eps: float) -> Symbol:
    centred = x - x.mean(axes)
    return centred * ((centred * centred).mean(axes) + eps).rsqrt()


def _layer_norm(x: Value, shape: Sequence[int], scale: Value | None, bias: Value | None, eps: float) -> Value:
    return _affine(_standardised(x, range(len(x.shape))[-len(shape) :], eps), scale, bias)


def _group_norm(x: Value, groups: int, scale: Value | None, bias: Value | None, eps: float) -> Value:
    parameters = (None if value is None else value.symbol for value in (scale, bias))
    return Value.of(x.symbol.group_norm(groups, *parameters, eps=eps), x.view.dtype)


def _batch_norm(x: Value, scale: Value | None, bias: Value | None, mean: Value, variance: Value, *rest: Any) -> Value:
    """Those that `rewriting` did not take: instance norms, and norms whose statistics are not weights."""
    from_batch, _, eps, _ = rest
    if from_batch:
        return _per_channel(_standardised(x, [0, *range(2, len(x.shape))], eps), scale, bias)
    return _per_channel(Value.of(x.symbol.batch_norm(mean.symbol, variance.symbol, eps=eps), x.view.dtype), scale, bias)


def _reduction(reduce: Callable[[Symbol, Any], Symbol]) -> Rule:
    def rule(x: Value, axes: Sequence[int] | None = (), keepdim: bool = False, dtype: object = None) -> Value:
        _require_own_type(x, dtype)
        reduced = tuple(axes or range(len(x.shape)))
        y = Value.of(reduce(x.symbol, reduced), x.view.dtype)
        return y if keepdim else y.through(lambda view: view.squeeze(reduced))

    return rule


def _softmax(x: Value, axis: int, half_to_float: bool = False, *, log: bool) -> Value:
    return Value.of(x.symbol.softmax(axis, log=log), x.view.dtype)


def _converted(x: Value, dtype: torch.dtype | None = None, **placement: object) -> Value:
    """The caller gives every result its type, and has seen that the device stays the same."""
    return pointwise(lambda symbol: symbol.to(dtype or x.view.dtype), x.rounded())


def _require_own_type(x: Value, dtype: object) -> None:
    if dtype not in (None, x.view.dtype):
        raise NotSupportedError("it converts its input as it reduces")


def _view(operator: Any) -> Rule:
    return lambda x, *arguments: x.through(lambda view: operator(view, *arguments))


def _expand(x: Value, sizes: Sequence[int]) -> Value:
    if (view := x.view.expand(sizes)).numel() != x.view.numel():
        raise NotSupportedError("it repeats elements")
    return replace(x, view=view)


_RESHAPES = (aten.view.default, aten.permute.default, aten.t.default, aten.transpose.int, aten.unsqueeze.default)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)

FREE: dict[Any, Rule] = {
    **{operator: _view(operator) for operator in (*_RESHAPES, *_SQUEEZES)},
    aten._unsafe_view.default: _view(aten.view.default),
    aten.expand.default: _expand,
    **dict.fromkeys((aten.clone.default, aten.alias.default, aten.detach.default), lambda x, **layout: x),
}
"""These compute nothing, so each region that wants one has its own, and so does torch."""

RULES: dict[Any, Rule] = {
    **FREE,
    **{operator: functools.partial(pointwise, function) for operator, function in POINTWISE.items()},
    **{operator: _on_symbol(function) for operator, function in WINDOWED.items()},
    aten.convolution.default: _convolution,
    aten.mm.default: _product,
    aten.addmm.default: _addmm,
    aten.bmm.default: lambda a, b: Value.of(a.symbol @ b.symbol, a.view.dtype),
    aten.layer_norm.default: _layer_norm,
    aten.group_norm.default: _group_norm,
    aten.batch_norm.default: _batch_norm,
    aten.mean.dim: _reduction(Symbol.mean),
    aten.sum.dim_IntList: _reduction(Symbol.sum),
    aten.amax.default: _reduction(Symbol.max),
    aten.amin.default: _reduction(Symbol.min),
    aten._softmax.default: functools.partial(_softmax, log=False),
    aten._log_softmax.default: functools.partial(_softmax, log=True),
    aten._to_copy.default: _converted,
    rewrite.batch_norm: _per_channel,
    rewrite.adaptive_max_pool: _on_symbol(adaptive_max_pool),
    torch.ops.tridnn.conv.default: _own_convolution,
    torch.ops.tridnn.softmax.default: lambda x, axis, log: _softmax(x, axis, log=log),
}
