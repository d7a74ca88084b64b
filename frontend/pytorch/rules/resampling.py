"""Rules for pooling and interpolation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...symbolic.symbol import Symbol
from .. import rewrite
from ..functions import WINDOWED, adaptive_max_pool
from ..values import Rule, Rules, Value, for_floats, on_symbol

aten = torch.ops.aten


def _batched(function: Callable[..., Symbol], spatial_axes: int) -> Rule:
    """torch's pooling also takes a single image, without its batch axis."""
    rule = for_floats(on_symbol(function))

    def batched(x: Value, *arguments: Any, **options: Any) -> Value:
        if len(x.shape) == spatial_axes + 2:
            return rule(x, *arguments, **options)
        return rule(x.through(lambda view: view[None]), *arguments, **options).through(lambda view: view[0])

    return batched


def _source_steps(x: Symbol, sizes: Sequence[int], scales: Sequence[float | None]) -> list[float]:
    """torch follows a scale factor where it has one, but copies an image whose size stays the same."""
    if tuple(sizes) == x.shape[2:] or not scales:
        scales = [None] * len(sizes)
    scales = [*scales, *[None] * (len(sizes) - len(scales))]
    return [1 / scale if scale else old / new for old, new, scale in zip(x.shape[2:], sizes, scales, strict=True)]


def _nearest(mode: str) -> Rule:
    def nearest(x: Symbol, sizes: Sequence[int], *scales: float | None) -> Symbol:
        return x.interpolate(sizes, mode, source_steps=_source_steps(x, sizes, scales))

    return on_symbol(nearest)


def _smooth(mode: str) -> Rule:
    def smooth(x: Symbol, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> Symbol:
        steps = () if align_corners or not any(scales) else _source_steps(x, sizes, scales)
        return x.interpolate(sizes, mode, align_corners=align_corners, source_steps=steps)

    return for_floats(on_symbol(smooth))


RESAMPLING: Rules = {
    **{op: _batched(function, int(op.overloadpacket.__name__[-2])) for op, function in WINDOWED.items()},
    rewrite.adaptive_max_pool: lambda x, sizes: _batched(adaptive_max_pool, len(sizes))(x, sizes),
    **{getattr(aten, f"upsample_nearest{count}d").default: _nearest("nearest") for count in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{count}d").default: _nearest("nearest-exact") for count in (1, 2, 3)},
    aten.upsample_linear1d.default: _smooth("linear"),
    aten.upsample_bilinear2d.default: _smooth("linear"),
    aten.upsample_trilinear3d.default: _smooth("linear"),
    aten.upsample_bicubic2d.default: _smooth("bicubic"),
}
