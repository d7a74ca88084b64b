"""Rules for the backward pass of norms. Each gives the gradients of x, of the gain and of the bias."""

import math
from collections.abc import Sequence

import torch

from ...symbolic.symbol import Symbol
from ..values import Rules, Value, exact, for_floats
from .norms import along_channels, in_groups, in_shape

aten = torch.ops.aten


def _batch_norm(
    dy: Value,
    x: Value,
    gain: Value | None,
    running_mean: Value,
    running_variance: Value,
    saved_mean: Value,
    saved_inv_std: Value,
    is_training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    """The epilogue that makes dy can take both sums. dx then needs one more pass, with three factors per channel.

    As in the forward pass, 16-bit data is not centred first. The mean's share is taken from the sums.
    """
    if is_training:
        mean, inv_std = along_channels(saved_mean, x), along_channels(saved_inv_std, x)
    else:
        mean, inv_std = along_channels(running_mean, x), (along_channels(running_variance, x) + eps).rsqrt()
    gradient, axes, is_narrow = dy.symbol, [0, *range(2, len(x.shape))], x.view.dtype.itemsize == 2

    def terms() -> Symbol:
        return x.symbol if is_narrow else x.symbol - mean

    d_bias, products = gradient.sum(axes), (gradient * terms()).sum(axes)
    d_gain = (products - d_bias * mean if is_narrow else products) * inv_std
    if is_training:
        share = -x.shape[1] / math.prod(x.shape)
        slope, level = d_gain * (inv_std * share), d_bias * share
        gradient = gradient + (terms() * slope + (level - slope * mean if is_narrow else level))
    dx = gradient * (inv_std if gain is None else inv_std * along_channels(gain, x))
    return exact(dx), in_shape(d_gain, -1), in_shape(d_bias, -1)


def _layer_norm(
    dy: Value, x: Value, shape: Sequence[int], mean: Value, inv_std: Value, gain: Value | None, *_: object
) -> tuple[Value, ...]:
    rank, gradient, rows = len(x.shape), dy.narrowest.symbol, x.narrowest.symbol
    leading, trailing = range(rank - len(shape)), range(rank - len(shape), rank)

    def standardised() -> Symbol:
        """The sums along the rows and those across them may be in different groups, so each makes its own."""
        return (rows - mean.symbol) * inv_std.symbol

    normal = standardised()
    scaled = gradient if gain is None else gradient * gain.through(lambda view: view[(None,) * len(leading)]).symbol
    dx = (scaled - normal * (scaled * normal).mean(trailing) - scaled.mean(trailing)) * inv_std.symbol
    d_gain, d_bias = (gradient * standardised()).sum(leading), gradient.sum(leading)
    return exact(dx), in_shape(d_gain, *shape), in_shape(d_bias, *shape)


def _group_norm(
    dy: Value,
    x: Value,
    mean: Value,
    inv_std: Value,
    gain: Value | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    """As in the forward pass, each channel of each image is summed first, and then the channels of a group."""
    grouped, pixel_axes = (batch, groups, channels // groups), range(2, len(x.shape))

    def by_channel(symbol: Symbol) -> Symbol:
        return in_shape(symbol.expand(grouped), batch, channels, *[1] * len(pixel_axes)).symbol

    centre, inverse = (value.through(lambda view: view[..., None]).symbol for value in (mean, inv_std))
    gradient, centre = dy.symbol, by_channel(centre)
    sums = gradient.sum(pixel_axes).reshape(grouped)
    products = (gradient * (x.symbol - centre)).sum(pixel_axes).reshape(grouped) * inverse
    scale = inverse if gain is None else inverse * in_groups(gain, groups)
    slope, level = (products * scale).mean(2) * inverse / pixels, (sums * scale).mean(2) / pixels
    dx = gradient * by_channel(scale) - (x.symbol - centre) * by_channel(slope) - by_channel(level)
    return exact(dx), in_shape(products.sum(0), -1), in_shape(sums.sum(0), -1)


NORM_GRADIENTS: Rules = {
    aten.native_batch_norm_backward.default: for_floats(_batch_norm),
    aten.native_layer_norm_backward.default: for_floats(_layer_norm),
    aten.native_group_norm_backward.default: for_floats(_group_norm),
}
