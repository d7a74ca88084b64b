"""The operators of a quantised graph, as torch runs them. `rules/integer.py` has their forms in a plan.

Models hold only `fake_quantize`. The int8 passes turn it, and the products next to it, into the others.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import rewrite
from .functions import WINDOWED

aten = torch.ops.aten


@torch.library.custom_op("tridnn::fake_quantize", mutates_args=())
def _fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """The nearest `(q - zero_point) * scale` for an integer q in [low, high]. Both tensors broadcast to x."""
    units = ((x.float() * (1 / scale.float())).round() + zero_point).clamp(low, high)
    return torch.empty_like(x).copy_((units - zero_point) * scale)


@_fake_quantize.register_fake
def _(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    return torch.empty_like(x)


fake_quantize = torch.ops.tridnn.fake_quantize.default


def affine(x: Tensor, scale: Tensor | float | None, shift: Tensor | float | None, dtype: torch.dtype) -> Tensor:
    """x * scale + shift, in float32 or wider."""
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if scale is not None:
        y = y * (scale.to(y) if isinstance(scale, Tensor) else scale)
    if shift is not None:
        y = y + (shift.to(y) if isinstance(shift, Tensor) else shift)
    return y.to(dtype)


def to_int8(x: Tensor) -> Tensor:
    """The nearest int8, with ties to even. NaN becomes 0."""
    return x.round().clamp(-128, 127).nan_to_num().to(torch.int8)


def int8_convolution(x: Tensor, w: Tensor, bias: None, *geometry: Any) -> Tensor:
    """`aten.convolution` with int32 sums. torch takes them in float32, which is exact up to 2 ** 24."""
    return aten.convolution(x.float(), w.float(), None, *geometry).round().to(torch.int32)


def int8_mm(x: Tensor, w: Tensor) -> Tensor:
    """`aten.mm` with int32 sums."""
    return (x.float() @ w.float()).round().to(torch.int32)


def _on_int8(operator: Any, dtype: torch.dtype) -> Callable[..., Tensor]:
    def resampled(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return operator(x.float(), *arguments, **options).to(dtype)

    resampled.__name__ = f"int8_{getattr(operator, 'overloadpacket', operator).__name__}"
    return resampled


_MAX_POOLS = [aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default, rewrite.adaptive_max_pool]
_NEAREST = [f"{name}{count}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)]
_SMOOTH = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]

PICKING = {op: _on_int8(op, torch.int8) for op in (*_MAX_POOLS, *(getattr(aten, name).default for name in _NEAREST))}
"""For each resampling whose results are among its inputs, the one from int8 to int8."""

AVERAGING = {
    op: _on_int8(op, torch.float32)
    for op in (*WINDOWED, *(getattr(aten, name).default for name in _SMOOTH), aten.mean.dim)
    if op not in PICKING
}
"""For each operator that takes weighted means, the one from int8 to float32."""

ON_FLOATS = {on_int8: original for original, on_int8 in (PICKING | AVERAGING).items()}
"""For each resampling of int8, the operator that it stands for."""
