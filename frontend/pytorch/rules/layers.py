"""Rules for products and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....layouts import Layout
from ....layouts.algebra import packed_strides
from ....layouts.errors import NotSupportedError
from ...symbolic.symbol import Symbol
from .. import operators  # noqa: F401 (it registers torch.ops.tridnn)
from ..functions import POINTWISE
from ..fusion import Geometry, activation_named, each_axis
from ..values import Rule, Rules, Value, for_floats, pointwise
from .elementwise import converted
from .norms import ANY_TYPE_NORMS, affine, per_channel

aten = torch.ops.aten
_SUMS = (aten.sum.dim_IntList, aten.sum.default)


def _biased(product: Value, bias: Value | None) -> Value:
    """With a bias for each channel, which a batch norm that follows can take in."""
    y = per_channel(product, None, bias)
    if bias is not None:
        y.builder.biased[y.base.id] = product, bias
    return y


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
    return _biased(Value.of(y, x.view.dtype), bias)


def _own_convolution(x: Value, w: Value, bias: Value | None, residual: Value | None, *options: Any) -> Value:
    stride, padding, dilation, groups, activation = options
    y = _convolution(x, w, bias, stride, padding, dilation, False, (), groups)
    return pointwise(activation_named(activation).forward, affine(y, None, residual))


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
    if beta == 1 and bias.shape == y.shape[1:]:
        return _biased(y, bias)
    return pointwise(POINTWISE[aten.add.Tensor], y, bias, alpha=beta) if beta else y


def _reduction(reduce: Callable[[Symbol, Any], Symbol]) -> Rule:
    def rule(x: Value, axes: Sequence[int] | None = (), keepdim: bool = False, dtype: Any = None) -> Value:
        if dtype and dtype.is_floating_point:
            x = converted(x, dtype)
        _require_own_type(x, dtype)
        reduced = tuple(axis % len(x.shape) for axis in axes or range(len(x.shape)) if x.shape)
        y = x.reduced(reduce, reduced)
        return y if keepdim else y.through(lambda view: view.squeeze(reduced))

    return rule


def _sum(x: Value, *arguments: Any, **options: Any) -> Value:
    """It also counts truth values, as the gradient of a maximum does for its ties."""
    if x.view.dtype == torch.bool:
        return _reduction(Symbol.sum)(converted(x, torch.int64), *arguments, **options)
    return for_floats(_reduction(Symbol.sum))(x, *arguments, **options)


def _softmax(x: Value, axis: int, half_to_float: bool = False, *, log: bool) -> Value:
    return Value.of(x.symbol.softmax(axis, log=log), x.view.dtype)


def _safe_softmax(x: Value, axis: int, dtype: object = None) -> Value:
    """A row of minus infinities gives zeros."""
    _require_own_type(x, dtype)
    return Value.of(x.symbol.softmax(axis).where(x.symbol.max(axis).ne(-math.inf), 0), x.view.dtype)


def _require_own_type(x: Value, dtype: object) -> None:
    if dtype not in (None, x.view.dtype):
        raise NotSupportedError("it converts its input as it reduces")


ANY_TYPE_LAYERS: Rules = {
    aten.convolution.default: _convolution,
    aten.mm.default: _product,
    aten.addmm.default: _addmm,
    **ANY_TYPE_NORMS,
    aten.bmm.default: lambda a, b: Value.of(a.symbol @ b.symbol, a.view.dtype),
    **dict.fromkeys((aten.mean.dim, aten.mean.default), _reduction(Symbol.mean)),
    **dict.fromkeys(_SUMS, _reduction(Symbol.sum)),
    aten.amax.default: _reduction(Symbol.max),
    aten.amin.default: _reduction(Symbol.min),
    aten._softmax.default: functools.partial(_softmax, log=False),
    aten._safe_softmax.default: _safe_softmax,
    aten._log_softmax.default: functools.partial(_softmax, log=True),
    torch.ops.tridnn.conv.default: _own_convolution,
    torch.ops.tridnn.softmax.default: lambda x, axis, log: _softmax(x, axis, log=log),
}
LAYERS: Rules = {operator: for_floats(rule) for operator, rule in ANY_TYPE_LAYERS.items()}
LAYERS |= dict.fromkeys(_SUMS, _sum)
