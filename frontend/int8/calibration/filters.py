"""Round a product's weights to int8."""

import torch
from torch import Tensor

from ..passes.products import Product
from ..passes.recipe import HIGHEST, Layer, Quantizer


def quantized_layer(product: Product, w: Tensor, grid: Quantizer, means: Tensor) -> Layer:
    """A product with one scale per filter, for an input on this grid whose channels have these means."""
    scale, zero_point, means = (vector.to(w.device, torch.float32) for vector in (*grid, means))
    taps = product.grouped(w).float() * product.per_weight(scale)
    filter_scales = taps.abs().amax((2, 3), keepdim=True).clamp(min=torch.finfo(taps.dtype).tiny * HIGHEST) / HIGHEST
    exact = taps / filter_scales
    units = _rounded(exact)
    # The inputs' mean is far from zero after a ReLU, so the weights' rounding errors shift each filter's result.
    shifts = ((exact - units) * product.per_weight(means / scale)).sum((2, 3), keepdim=True) * product.taps_share
    filter_ = product.ungrouped(units.to(torch.int8))
    return Layer(filter_, filter_scales.flatten(), (shifts * filter_scales).flatten(), scale, zero_point)


def _rounded(taps: Tensor) -> Tensor:
    """Weights rounded so that each window's errors nearly cancel, since neighbouring pixels are alike.

    The taps that are nearest to a tie go the other way, until the sum along the last axis is within a half.
    """
    if taps.shape[-1] == 1:
        return taps.round()
    errors = taps.round() - taps
    excess = errors.sum(-1, keepdim=True).round()
    ranks = (errors * excess.sign()).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    return (taps.round() - excess.sign() * (ranks < excess.abs())).clamp(-HIGHEST, HIGHEST)
