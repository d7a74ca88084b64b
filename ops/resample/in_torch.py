"""Resampling for the evaluator, on float64 `[N, C, ...]` tensors."""

import itertools
import math

import torch
import torch.nn.functional as F

from ..ir.pointwise_descriptor import NanPropagation
from .descriptor import PaddingMode, ResampleDesc, ResampleMode


def adaptive_window(inputs: int, outputs: int) -> int:
    """The most inputs that one output of an adaptive pooling overlaps."""
    return -(-(inputs + outputs - math.gcd(inputs, outputs)) // outputs)


def _windows(desc: ResampleDesc, x: torch.Tensor, sizes: tuple[int, ...], filler: float | None) -> torch.Tensor:
    """Each output's window, flattened onto a last axis. A filler of None repeats the edges."""
    if desc.adaptive:
        return _adaptive_windows(x, sizes, filler or 0.0)
    padding: list[int] = []
    for pre, post in zip(desc.pre_padding, desc.post_padding, strict=True):
        padding = [int(pre), int(post), *padding]  # torch lists the last axis first
    x = F.pad(x, padding, "replicate") if filler is None else F.pad(x, padding, value=filler)
    gaps = desc.dilation or (1,) * len(sizes)
    for axis, (reach, stride, gap) in enumerate(zip(desc.reaches, desc.spatial_stride, gaps, strict=True), start=2):
        x = x.unfold(axis, int(reach), int(stride))[..., ::gap]
    return x.flatten(-len(sizes))


def _adaptive_windows(x: torch.Tensor, sizes: tuple[int, ...], filler: float) -> torch.Tensor:
    """Windows that are smaller than the largest end in the filler."""
    for axis, outputs in enumerate(sizes, start=2):
        inputs = x.shape[axis]
        o = torch.arange(outputs, device=x.device)[:, None]
        taps = o * inputs // outputs + torch.arange(adaptive_window(inputs, outputs), device=x.device)
        taps = torch.where(taps * outputs < (o + 1) * inputs, taps, inputs)
        extended = F.pad(x.movedim(axis, -1), (0, 1), value=filler)
        x = extended[..., taps].movedim(-2, axis)
    return x.flatten(-len(sizes))


def max_pool(desc: ResampleDesc, x: torch.Tensor, sizes: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The maxima, and the first position of each in its window."""
    zeros = desc.padding_mode is PaddingMode.ZERO_PAD and not desc.adaptive
    if desc.nan_propagation is NanPropagation.NOT_PROPAGATE_NAN:
        x = torch.where(x.isnan(), -math.inf, x)
    windows = _windows(desc, x, sizes, 0.0 if zeros else -math.inf)
    largest = windows.amax(-1, keepdim=True)
    counts = _windows(desc, torch.ones_like(x[:1, :1]), sizes, float(zeros)) > 0
    return largest[..., 0], (((windows == largest) | windows.isnan()) & counts).byte().argmax(-1)


def linear(desc: ResampleDesc, x: torch.Tensor, sizes: tuple[int, ...]) -> torch.Tensor:
    """x resampled to these spatial sizes, in any mode but MAXPOOL. All of them are linear in x."""
    if not desc.mode.is_pooling:
        for axis, (size, step) in enumerate(itertools.zip_longest(sizes, desc.source_steps), start=2):
            along = _nearest if desc.mode.is_nearest else _interpolated
            x = along(desc, x.movedim(axis, -1), size, step).movedim(-1, axis)
        return x
    if desc.mode is ResampleMode.AVGPOOL_EXCLUDE_PADDING or desc.adaptive:
        return _windows(desc, x, sizes, 0.0).sum(-1) / _windows(desc, torch.ones_like(x[:1, :1]), sizes, 0.0).sum(-1)
    return _windows(desc, x, sizes, None if desc.padding_mode is PaddingMode.EDGE_VAL_PAD else 0.0).mean(-1)


def _nearest(desc: ResampleDesc, x: torch.Tensor, outputs: int, step: float | None) -> torch.Tensor:
    """Along the last axis."""
    inputs, o = x.shape[-1], torch.arange(outputs, device=x.device)
    is_centred = desc.mode is ResampleMode.NEAREST_EXACT
    if step is None:
        return x[..., (2 * o + is_centred) * inputs // (2 * outputs)]
    return x[..., ((o.float() + is_centred / 2) * step).long().clamp(max=inputs - 1)]


def _interpolated(desc: ResampleDesc, x: torch.Tensor, outputs: int, step: float | None) -> torch.Tensor:
    """Along the last axis, linearly or cubically. A tap of weight 0 is not read."""
    inputs, o = x.shape[-1], torch.arange(outputs, device=x.device, dtype=x.dtype)
    if desc.align_corners:
        centre = o * (inputs - 1) / max(1, outputs - 1)
    else:
        centre = ((o + 0.5) * inputs / outputs if step is None else (o + 0.5) * step) - 0.5
    if desc.mode is ResampleMode.BILINEAR:
        centre = centre.clamp(0, inputs - 1)
    radius = 1 if desc.mode is ResampleMode.BILINEAR else 2
    taps = centre.floor()[:, None] + torch.arange(1 - radius, 1 + radius, device=x.device)
    d = (taps - centre[:, None]).abs()
    if desc.mode is ResampleMode.BILINEAR:
        weights = 1 - d
    else:
        weights = torch.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return (torch.where(weights == 0, 0, x[..., taps.long().clamp(0, inputs - 1)]) * weights).sum(-1)


def gradient(desc: ResampleDesc, dy: torch.Tensor, index: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor:
    """dx, of this shape, by autograd.

    Given its index, max pooling is linear like the rest, so the gradient can be taken anywhere.
    """
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
        dy = dy.clone()
        if index is None:
            return torch.autograd.grad(linear(desc, x, dy.shape[2:]), x, dy)[0]
        windows = _windows(desc, x, dy.shape[2:], 0.0)
        chosen = index[..., None] == torch.arange(windows.shape[-1], device=dy.device)
        return torch.autograd.grad(windows, x, torch.where(chosen, dy[..., None], 0))[0]
