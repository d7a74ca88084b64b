"""The operators that `joint.py` puts into a training graph, as torch runs them where no plan can."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .fusion import each_axis

aten = torch.ops.aten


def normalized(x: Tensor, gain: Tensor | None, bias: Tensor | None, mean: Tensor, inv_std: Tensor) -> Tensor:
    """A batch norm's result, from the statistics that it saved."""
    shape = (-1, *[1] * (x.ndim - 2))
    y = (x - mean.view(shape)) * (inv_std if gain is None else inv_std * gain).view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype)


def dropout_mask(shape: Sequence[int], seed: Tensor, offset: int, probability: float) -> Tensor:
    """True with this probability."""
    generator = torch.Generator(seed.device).manual_seed(int(seed) + offset)
    return torch.rand(shape, generator=generator, device=seed.device) < probability


def position_type(window: Sequence[int]) -> torch.dtype:
    return torch.int8 if math.prod(window) <= 128 else torch.int32


def max_pool_with_positions(x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    """The maxima, and their row-major positions in their windows. Those take a byte, where torch's indices take eight.

    `geometry` has the window, the stride, the padding, the dilation and `ceil_mode`.
    """
    y, indices = getattr(aten, f"max_pool{x.ndim - 2}d_with_indices")(x, *geometry)
    coordinates, positions = torch.unravel_index(indices, x.shape[2:]), torch.zeros_like(indices)
    for coordinate, (taps, starts, gap) in zip(coordinates, _windows(y, *geometry), strict=True):
        positions = positions * taps + (coordinate - starts) // gap
    return y, positions.to(position_type(each_axis(geometry[0], x.ndim - 2)))


def max_pool_backward(dy: Tensor, positions: Tensor, x_shape: Sequence[int], *geometry: Any) -> Tensor:
    windows = list(_windows(dy, *geometry))
    taps, indices = torch.unravel_index(positions.long(), [window[0] for window in windows]), 0
    for size, tap, (_, starts, gap) in zip(x_shape[2:], taps, windows, strict=True):
        indices = indices * size + starts + tap * gap
    backward = getattr(aten, f"max_pool{dy.ndim - 2}d_with_indices_backward")
    return backward(dy, dy.new_empty(x_shape), *geometry, indices)


def _windows(y: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Iterator[tuple[Any, ...]]:
    """For each spatial axis: the taps, where each output's window starts, and the gap between taps."""
    count = y.ndim - 2
    axes = (each_axis(values, count) for values in (window, stride or window, padding, dilation))
    for axis, (taps, step, pad, gap) in enumerate(zip(*axes, strict=True)):
        outputs = torch.arange(y.shape[2 + axis], device=y.device).view(-1, *[1] * (count - 1 - axis))
        yield taps, outputs * step - pad, gap
