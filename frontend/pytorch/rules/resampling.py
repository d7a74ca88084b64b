"""Rules for pooling and interpolation."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ...symbolic.symbol import Symbol
from .. import rewrite
from ..functions import WINDOWED, adaptive_max_pool
from ..values import Rule, Rules, Value, for_floats, on_narrowest, on_symbol

aten = torch.ops.aten


def batched_rule(function: Callable[..., Symbol], spatial_axes: int) -> Rule:
    """torch's pooling also takes a single image, without its batch axis."""
    rule = on_symbol(function)

    def batched(x: Value, *arguments: Any, **options: Any) -> Value:
        if len(x.shape) == spatial_axes + 2:
            return rule(x, *arguments, **options)
        return rule(x.through(lambda view: view[None]), *arguments, **options).through(lambda view: view[0])

    return batched


def source_steps(
    x_shape: Sequence[int], sizes: Sequence[int], scales: Sequence[float | None], short_cuts: Sequence[int] = (1,)
) -> list[float]:
    """The input pixels per output pixel along each axis, which follow a scale factor where there is one.

    Some of torch's kernels ignore the factor for an axis that grows exactly by one of `short_cuts`, and others do not.
    """
    steps = []
    for old, new, scale in itertools.zip_longest(x_shape[2:], sizes, scales):
        if scale and scale != new / old and new / old in short_cuts:
            raise NotSupportedError(f"torch's kernels differ on a scale factor of {scale} that takes {old} to {new}")
        steps.append(1 / scale if scale else old / new)
    return steps


def _nearest(mode: str) -> Rule:
    def nearest(x: Symbol, sizes: Sequence[int], *scales: float | None) -> Symbol:
        steps = source_steps(x.shape, sizes, scales, short_cuts=(1, 2) if mode == "nearest" else (1,))
        return x.interpolate(sizes, mode, source_steps=steps)

    return on_narrowest(nearest)


def _smooth(mode: str) -> Rule:
    def smooth(x: Symbol, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> Symbol:
        steps = () if align_corners or not any(scales) else source_steps(x.shape, sizes, scales)
        return x.interpolate(sizes, mode, align_corners=align_corners, source_steps=steps)

    return on_narrowest(smooth)


_NEAREST: Rules = {
    **{getattr(aten, f"upsample_nearest{count}d").default: _nearest("nearest") for count in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{count}d").default: _nearest("nearest-exact") for count in (1, 2, 3)},
}
ANY_TYPE_RESAMPLING: Rules = {
    **_NEAREST,
    **{op: batched_rule(function, int(op.overloadpacket.__name__[-2])) for op, function in WINDOWED.items()},
    rewrite.adaptive_max_pool: lambda x, sizes: batched_rule(adaptive_max_pool, len(sizes))(x, sizes),
    aten.upsample_linear1d.default: _smooth("linear"),
    aten.upsample_bilinear2d.default: _smooth("linear"),
    aten.upsample_trilinear3d.default: _smooth("linear"),
    aten.upsample_bicubic2d.default: _smooth("bicubic"),
}
RESAMPLING: Rules = {operator: for_floats(rule) for operator, rule in ANY_TYPE_RESAMPLING.items()} | _NEAREST
