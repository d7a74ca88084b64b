"""The values that a quantiser rounds to, from each of the ways in which torch and torchao describe them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pytorch.quantized import fake_quantize
from ..passes.recipe import HIGHEST, LOWEST


class Grid(NamedTuple):
    """Each integer q in [low, high] stands for `(q - zero_point) * scale`. Both tensors broadcast to the values."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int

    def fake_quantize(self, x: Tensor) -> Tensor:
        if self.high - self.low > HIGHEST - LOWEST:  # such as a bias's, which as plain arithmetic stays a constant
            return self.dequantize(self.quantize(x)).to(x.dtype)
        return fake_quantize(x, *self)

    def quantize(self, x: Tensor) -> Tensor:
        return ((x * (1 / self.scale)).round() + self.zero_point).clamp(self.low, self.high)

    def dequantize(self, q: Tensor) -> Tensor:
        if q.dtype == torch.uint8:  # only int8 can be a filter
            return ((q.short() - 128).to(torch.int8).float() - (self.zero_point - 128)) * self.scale
        return (q.float() - self.zero_point) * self.scale


def per_tensor(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, *_: Any) -> Grid:
    return _grid(x, scale, zero_point, [1] * x.ndim, low, high)


def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, low: int, high: int, *_: Any) -> Grid:
    shape = [scale.numel() if other == axis % x.ndim else 1 for other in range(x.ndim)]
    return _grid(x, scale, zero_point, shape, low, high)


def per_block(
    x: Tensor,
    block: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    low: int | None = None,
    high: int | None = None,
) -> Grid:
    """With one scale for each block of these sizes. The limits default to those of `dtype`."""
    low, high = torch.iinfo(dtype).min if low is None else low, torch.iinfo(dtype).max if high is None else high
    if scale.numel() == 1:
        return per_tensor(x, scale, zero_point, low, high)
    counts = [size // extent for size, extent in zip(x.shape, block, strict=True)]
    scales, zero_points, _, _ = _grid(x, scale, zero_point, counts, low, high)
    for axis, extent in enumerate(block):
        if 1 < extent < x.shape[axis]:
            scales, zero_points = scales.repeat_interleave(extent, axis), zero_points.repeat_interleave(extent, axis)
    return Grid(scales, zero_points, low, high)


def dynamic(x: Tensor, low: int, high: int, eps: float, is_symmetric: bool) -> Grid:
    """The grid that spans all of x, and zero."""
    least, most = x.amin().float().clamp(max=0), x.amax().float().clamp(min=0)
    if is_symmetric:
        scale = (most.maximum(-least) / ((high - low) / 2)).clamp(min=eps)
        return per_tensor(x, scale, (low + high + 1) // 2, low, high)
    scale = ((most - least) / (high - low)).clamp(min=eps)
    return per_tensor(x, scale, (low - (least / scale).round()).clamp(low, high), low, high)


def _grid(x: Tensor, scale: Any, zero_point: Any, shape: Sequence[int], low: int, high: int) -> Grid:
    def shaped(values: Tensor | float | None) -> Tensor:
        if isinstance(values, Tensor):
            return values.float().reshape(shape)
        return torch.full(shape, values or 0, dtype=torch.float32, device=x.device)

    return Grid(shaped(scale), shaped(zero_point), low, high)
