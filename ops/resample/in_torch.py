"""Resampling for the evaluator, on float64 `[N, C, ...]` tensors."""

import math

import torch
import torch.nn.functional as F

from ..ir.pointwise_descriptor import NanPropagation
from .descriptor import PaddingMode, ResampleDesc, ResampleMode


def _windows(desc: ResampleDesc, x: torch.Tensor, filler: float | None) -> torch.Tensor:
    """Each output's window, flattened onto a last axis. A filler of None repeats the edges."""
    padding: list[int] = []
    for pre, post in zip(desc.pre_padding, desc.post_padding, strict=True):
        padding = [int(pre), int(post), *padding]  # torch lists the last axis first
    x = F.pad(x, padding, "replicate") if filler is None else F.pad(x, padding, value=filler)
    for axis, (window, stride) in enumerate(zip(desc.window_dim, desc.spatial_stride, strict=True), start=2):
        x = x.unfold(axis, int(window), int(stride))
    return x.flatten(-desc.spatial_dim_count)


def max_pool(desc: ResampleDesc, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The maxima, and the first position of each in its window."""
    zeros = desc.padding_mode is PaddingMode.ZERO_PAD
    if desc.nan_propagation is NanPropagation.NOT_PROPAGATE_NAN:
        x = torch.where(x.isnan(), -math.inf, x)
    windows = _windows(desc, x, 0.0 if zeros else -math.inf)
    largest = windows.amax(-1, keepdim=True)
    counts = _windows(desc, torch.ones_like(x[:1, :1]), float(zeros)) > 0
    return largest[..., 0], (((windows == largest) | windows.isnan()) & counts).byte().argmax(-1)


def linear(desc: ResampleDesc, x: torch.Tensor, sizes: tuple[int, ...]) -> torch.Tensor:
    """x resampled to these spatial sizes, in any mode but MAXPOOL. All of them are linear in x."""
    if desc.mode is ResampleMode.NEAREST:
        for axis, size in enumerate(sizes, start=2):
            x = x.index_select(axis, torch.arange(size, device=x.device) * x.shape[axis] // size)
        return x
    if desc.mode is ResampleMode.BILINEAR:
        return F.interpolate(x, sizes, mode=("linear", "bilinear", "trilinear")[len(sizes) - 1], align_corners=False)
    if desc.mode is ResampleMode.AVGPOOL_EXCLUDE_PADDING:
        return _windows(desc, x, 0.0).sum(-1) / _windows(desc, torch.ones_like(x[:1, :1]), 0.0).sum(-1)
    return _windows(desc, x, None if desc.padding_mode is PaddingMode.EDGE_VAL_PAD else 0.0).mean(-1)


def gradient(desc: ResampleDesc, dy: torch.Tensor, index: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor:
    """dx, of this shape, by autograd.

    Given its index, max pooling is linear like the rest, so the gradient can be taken anywhere.
    """
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
        dy = dy.clone()
        if index is None:
            return torch.autograd.grad(linear(desc, x, dy.shape[2:]), x, dy)[0]
        windows = _windows(desc, x, 0.0)
        chosen = index[..., None] == torch.arange(windows.shape[-1], device=dy.device)
        return torch.autograd.grad(windows, x, torch.where(chosen, dy[..., None], 0))[0]
