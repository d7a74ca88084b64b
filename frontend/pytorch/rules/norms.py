"""Rules for the forward pass of norms. Those for training also give the statistics."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ...symbolic.symbol import Symbol
from ..joint_operators import normalized
from ..values import Rules, Value, exact, pointwise

aten = torch.ops.aten
_MANY_PIXELS = 256  # below this, the launches that a group norm by channel adds cost more than its loads save


def affine(x: Value, scale: Value | None, bias: Value | None, trailing_axes: int = 0) -> Value:
    """x * scale + bias, with no rounding in between. The scale and the bias get this many more axes of extent 1."""
    operands = [v.through(lambda view: view[(..., *[None] * trailing_axes)]) for v in (scale, bias) if v is not None]
    if not operands:
        return x
    if len(operands) == 2:
        return pointwise(lambda x, scale, bias: x * scale + bias, x, *operands)
    return pointwise(Symbol.add if scale is None else Symbol.mul, x, *operands)


def per_channel(x: Value, scale: Value | None, bias: Value | None) -> Value:
    return affine(x, scale, bias, len(x.shape) - 2)


def along_channels(vector: Value, x: Value) -> Symbol:
    """One value for each of x's channels, with x's rank."""
    return vector.through(lambda view: view.view(1, -1, *[1] * (len(x.shape) - 2))).symbol


def in_shape(symbol: Symbol, *shape: int) -> Value:
    return exact(symbol).through(lambda view: view.view(shape))


def in_groups(parameter: Value, groups: int) -> Symbol:
    return parameter.through(lambda view: view.view(1, groups, -1)).symbol


def _standardised(x: Value, axes: Sequence[int], eps: float) -> Value:
    x = x.rounded()
    if not x.is_computed or (own_axes := x.base_axes(axes)) is None:
        return Value.of(_standardise(x.symbol, axes, eps), x.view.dtype)
    return x.with_base(_standardise(x.base, own_axes, eps))


def _standardise(x: Symbol, axes: Sequence[int], eps: float) -> Symbol:
    centred = x - x.mean(axes)
    return centred * ((centred * centred).mean(axes) + eps).rsqrt()


def _layer_norm(x: Value, shape: Sequence[int], scale: Value | None, bias: Value | None, eps: float) -> Value:
    return affine(_standardised(x, range(len(x.shape))[-len(shape) :], eps), scale, bias)


def _group_norm(x: Value, groups: int, gain: Value | None, bias: Value | None, eps: float) -> Value:
    _, channels, *pixel = x.shape
    if x.view.stride(1) == 1 and math.prod(pixel) >= _MANY_PIXELS and groups < channels:
        return _group_norm_by_channel(x.rounded(), groups, gain, bias, eps)[0]
    grouped = x.through(lambda view: view.unflatten(1, (groups, -1)))
    y = _standardised(grouped, range(2, len(grouped.shape)), eps)
    return per_channel(y.through(lambda view: view.view(x.shape)), gain, bias)


def _group_norm_by_channel(
    x: Value, groups: int, gain: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    """For a channels-last image, in which a group's few channels are a small part of each line of memory.

    One pass over whole lines takes each channel's moments. What is then left of the norm is a scale and a shift for
    each channel of each image, which the next operation can apply as it loads x. It also gives each group's mean and
    inverse deviation.
    """
    (batch, channels, *pixel), image = x.shape, x.symbol
    pixel_axes = range(2, len(x.shape))
    mean = image.mean(pixel_axes)
    centred = image - mean
    variance = (centred * centred).mean(pixel_axes)
    mean, variance = (moment.reshape((batch, groups, -1)) for moment in (mean, variance))
    group_mean = mean.mean(2)
    apart = mean - group_mean
    inv_std = ((variance + apart * apart).mean(2) + eps).rsqrt()
    scale = inv_std.expand(mean.shape) if gain is None else inv_std * in_groups(gain, groups)
    shift = -(group_mean * scale) if bias is None else in_groups(bias, groups) - group_mean * scale
    shape = (batch, channels, *[1] * len(pixel))
    return affine(x, in_shape(scale, *shape), in_shape(shift, *shape)), exact(group_mean), exact(inv_std)


def _batch_norm(x: Value, gain: Value | None, bias: Value | None, mean: Value, variance: Value, *rest: Any) -> Value:
    """With running statistics, it is one multiplication and one addition, in float32, which takes in x's own bias."""
    from_batch, _, eps, _ = rest
    if from_batch:
        return per_channel(_standardised(x, [0, *range(2, len(x.shape))], eps), gain, bias)

    centre = along_channels(mean, x)
    product, earlier_bias = x.builder.biased.get(x.base.id, (None, None))
    if product and earlier_bias and (product.shape, product.view.stride()) == (x.shape, x.view.stride()):
        x, centre = product, centre - along_channels(earlier_bias, x)
    scale = (along_channels(variance, x) + eps).rsqrt()
    if gain is not None:
        scale = scale * along_channels(gain, x)
    shift = -(centre * scale) if bias is None else along_channels(bias, x) - centre * scale
    return affine(x, exact(scale), exact(shift))


def _training_batch_norm(
    x: Value, gain: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Symbol, Symbol, Symbol]:
    """The result, and the batch's mean, variance and inverse deviation.

    For 16-bit data both moments are plain sums, which the epilogue that makes x can take. What their difference loses
    in float32 is less than what x lost to its own rounding.
    """
    image, axes = x.symbol, [0, *range(2, len(x.shape))]
    mean = image.mean(axes)
    if x.view.dtype.itemsize == 2:
        variance = ((image * image).mean(axes) - mean * mean).clamp(0)
    else:
        centred = image - mean
        variance = (centred * centred).mean(axes)
    inv_std = (variance + eps).rsqrt()
    return _normalized(x, gain, bias, mean, inv_std), mean, variance, inv_std


def _normalized(x: Value, gain: Value | None, bias: Value | None, mean: Symbol, inv_std: Symbol) -> Value:
    scale = inv_std if gain is None else inv_std * along_channels(gain, x)
    if x.view.dtype.itemsize > 2:
        return per_channel(Value.of((x.symbol - mean) * scale, x.view.dtype), None, bias)
    shift = -(mean * scale) if bias is None else along_channels(bias, x) - mean * scale
    return Value.of(x.symbol * scale + shift, x.view.dtype)


def _normalized_again(x: Value, gain: Value | None, bias: Value | None, mean: Value, inv_std: Value) -> Value:
    return _normalized(x, gain, bias, along_channels(mean, x), along_channels(inv_std, x))


def _untracked_batch_norm(x: Value, gain: Value | None, bias: Value | None, *rest: Any) -> tuple[Value, ...]:
    y, mean, _, inv_std = _training_batch_norm(x, gain, bias, eps=rest[-1])
    return y, in_shape(mean, -1), in_shape(inv_std, -1)


def _tracked_batch_norm(
    x: Value, gain: Value | None, bias: Value | None, old_mean: Value, old_variance: Value, *rest: Any
) -> tuple[Value, ...]:
    """It also gives the new running statistics. The running variance is the unbiased one."""
    is_training, momentum, eps = rest
    if not is_training:
        raise NotSupportedError("in this form, tridnn takes it only in training")
    y, mean, variance, inv_std = _training_batch_norm(x, gain, bias, eps)
    count = math.prod(x.shape) // x.shape[1]
    new_mean = along_channels(old_mean, x) * (1 - momentum) + mean * momentum
    new_variance = along_channels(old_variance, x) * (1 - momentum) + variance * (momentum * count / max(count - 1, 1))
    return y, *(in_shape(statistic, -1) for statistic in (mean, inv_std, new_mean, new_variance))


def _training_layer_norm(
    x: Value, shape: Sequence[int], scale: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    rows, axes = x.narrowest.symbol, range(len(x.shape))[-len(shape) :]
    mean = rows.mean(axes)
    centred = rows - mean
    inv_std = ((centred * centred).mean(axes) + eps).rsqrt()
    return affine(Value.of(centred * inv_std, x.view.dtype), scale, bias), exact(mean), exact(inv_std)


def _training_group_norm(x: Value, gain: Value | None, bias: Value | None, *rest: Any) -> tuple[Value, ...]:
    *_, groups, eps = rest
    y, *statistics = _group_norm_by_channel(x.rounded(), groups, gain, bias, eps)
    return y, *(statistic.through(lambda view: view.view(-1, groups)) for statistic in statistics)


ANY_TYPE_NORMS: Rules = {
    aten.layer_norm.default: _layer_norm,
    aten.group_norm.default: _group_norm,
    aten.batch_norm.default: _batch_norm,
    aten.native_layer_norm.default: _training_layer_norm,
    aten.native_group_norm.default: _training_group_norm,
    aten._native_batch_norm_legit.no_stats: _untracked_batch_norm,
    aten._native_batch_norm_legit_functional.default: _tracked_batch_norm,
    normalized: _normalized_again,
}
