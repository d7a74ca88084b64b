"""Rules for products, norms and reductions."""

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

aten = torch.ops.aten
_MANY_PIXELS = 256  # below this, the launches that a group norm by channel adds cost more than its loads save


def _affine(x: Value, scale: Value | None, bias: Value | None, trailing_axes: int = 0) -> Value:
    """x * scale + bias, with no rounding in between. The scale and the bias get this many more axes of extent 1."""
    operands = [v.through(lambda view: view[(..., *[None] * trailing_axes)]) for v in (scale, bias) if v is not None]
    if not operands:
        return x
    if len(operands) == 2:
        return pointwise(lambda x, scale, bias: x * scale + bias, x, *operands)
    return pointwise(Symbol.add if scale is None else Symbol.mul, x, *operands)


def _per_channel(x: Value, scale: Value | None, bias: Value | None) -> Value:
    return _affine(x, scale, bias, len(x.shape) - 2)


def _biased(product: Value, bias: Value | None) -> Value:
    """With a bias for each channel, which a batch norm that follows can take in."""
    y = _per_channel(product, None, bias)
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
    if beta == 1 and bias.shape == y.shape[1:]:
        return _biased(y, bias)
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


def _group_norm(x: Value, groups: int, gain: Value | None, bias: Value | None, eps: float) -> Value:
    _, channels, *pixel = x.shape
    if x.view.stride(1) == 1 and math.prod(pixel) >= _MANY_PIXELS and groups < channels:
        return _group_norm_by_channel(x.rounded(), groups, gain, bias, eps)
    grouped = x.through(lambda view: view.unflatten(1, (groups, -1)))
    y = _standardised(grouped, range(2, len(grouped.shape)), eps)
    return _per_channel(y.through(lambda view: view.view(x.shape)), gain, bias)


def _group_norm_by_channel(x: Value, groups: int, gain: Value | None, bias: Value | None, eps: float) -> Value:
    """For a channels-last image, in which a group's few channels are a small part of each line of memory.

    One pass over whole lines takes each channel's moments. What is then left of the norm is a scale and a shift for
    each channel of each image, which the next operation can apply as it loads x.
    """
    (batch, channels, *pixel), image = x.shape, x.symbol
    pixel_axes = range(2, len(x.shape))
    mean = image.mean(pixel_axes)
    centred = image - mean
    variance = (centred * centred).mean(pixel_axes)
    mean, variance = (moment.reshape((batch, groups, -1)) for moment in (mean, variance))
    group_mean = mean.mean(2)
    apart = mean - group_mean
    scale = ((variance + apart * apart).mean(2) + eps).rsqrt()

    def in_groups(parameter: Value) -> Symbol:
        return parameter.through(lambda view: view.view(1, groups, -1)).symbol

    scale = scale.expand(mean.shape) if gain is None else scale * in_groups(gain)
    shift = -(group_mean * scale) if bias is None else in_groups(bias) - group_mean * scale
    shape = (batch, channels, *[1] * len(pixel))
    factor, term = (_exact(symbol).through(lambda view: view.view(shape)) for symbol in (scale, shift))
    return _affine(x, factor, term)


def _batch_norm(x: Value, gain: Value | None, bias: Value | None, mean: Value, variance: Value, *rest: Any) -> Value:
    """With running statistics, it is one multiplication and one addition, in float32, which takes in x's own bias."""
    from_batch, _, eps, _ = rest
    if from_batch:
        return _per_channel(_standardised(x, [0, *range(2, len(x.shape))], eps), gain, bias)

    def along_channels(vector: Value) -> Symbol:
        return vector.through(lambda view: view.view(1, -1, *[1] * (len(x.shape) - 2))).symbol

    centre = along_channels(mean)
    product, earlier_bias = x.builder.biased.get(x.base.id, (None, None))
    if product and earlier_bias and (product.shape, product.view.stride()) == (x.shape, x.view.stride()):
        x, centre = product, centre - along_channels(earlier_bias)
    scale = (along_channels(variance) + eps).rsqrt()
    if gain is not None:
        scale = scale * along_channels(gain)
    shift = -(centre * scale) if bias is None else along_channels(bias) - centre * scale
    return _affine(x, _exact(scale), _exact(shift))


def _exact(symbol: Symbol) -> Value:
    """A value that torch does not have, and that is never rounded."""
    return Value.of(symbol, symbol.tensor.data_type.dtype)


def _reduction(reduce: Callable[[Symbol, Any], Symbol]) -> Rule:
    def rule(x: Value, axes: Sequence[int] | None = (), keepdim: bool = False, dtype: object = None) -> Value:
        _require_own_type(x, dtype)
        reduced = tuple(axes or range(len(x.shape)))
        y = Value.of(reduce(x.symbol, reduced), x.view.dtype)
        return y if keepdim else y.through(lambda view: view.squeeze(reduced))

    return rule


def _softmax(x: Value, axis: int, half_to_float: bool = False, *, log: bool) -> Value:
    return Value.of(x.symbol.softmax(axis, log=log), x.view.dtype)


def _require_own_type(x: Value, dtype: object) -> None:
    if dtype not in (None, x.view.dtype):
        raise NotSupportedError("it converts its input as it reduces")


ANY_TYPE_LAYERS: Rules = {
    aten.convolution.default: _convolution,
    aten.mm.default: _product,
    aten.addmm.default: _addmm,
    aten.bmm.default: lambda a, b: Value.of(a.symbol @ b.symbol, a.view.dtype),
    aten.layer_norm.default: _layer_norm,
    aten.group_norm.default: _group_norm,
    aten.batch_norm.default: _batch_norm,
    **dict.fromkeys((aten.mean.dim, aten.mean.default), _reduction(Symbol.mean)),
    **dict.fromkeys((aten.sum.dim_IntList, aten.sum.default), _reduction(Symbol.sum)),
    aten.amax.default: _reduction(Symbol.max),
    aten.amin.default: _reduction(Symbol.min),
    aten._softmax.default: functools.partial(_softmax, log=False),
    aten._log_softmax.default: functools.partial(_softmax, log=True),
    torch.ops.tridnn.conv.default: _own_convolution,
    torch.ops.tridnn.softmax.default: lambda x, axis, log: _softmax(x, axis, log=log),
}
LAYERS: Rules = {operator: for_floats(rule) for operator, rule in ANY_TYPE_LAYERS.items()}
