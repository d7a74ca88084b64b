"""Round a value to int8 at the least cost: its scale joins one that is applied anyway, and saturation does its ReLU."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from ...pytorch.quantized import to_int8
from .affines import Affine
from .editing import Editor, argument, arguments, compact, example, is_float, is_tensor, source
from .recipe import HIGHEST, LOWEST

aten = torch.ops.aten
_NEGLIGIBLE = 1e-3  # of a step; what is left of a zero point that cancels


def quantized(editor: Editor, node: Node) -> Node | None:
    """A `fake_quantize` as an `affine` of int8. An unsigned range is moved down, with its zero point."""
    x, *grid, low, high = arguments(node)
    if high - low > HIGHEST - LOWEST or not editor.constants.issuperset(grid):
        return None
    scale, zero_point = (compact(editor.value(values), example(x).ndim) for values in grid)
    offset = 0 if low >= LOWEST and high <= HIGHEST else low - LOWEST
    zero_point = zero_point - offset
    q = _rounded(editor, x, 1 / scale, zero_point, low - offset, high - offset)
    return editor.affine(q, scale, -zero_point * scale, example(node).dtype)


def _rounded(editor: Editor, x: Node, scale: Tensor, shift: Tensor, low: float, high: float) -> Node:
    """An int8 node for x * scale + shift, limited to [low, high]."""
    inner = Affine.of(x)
    if inner and inner.is_int8:
        x, scale, shift = inner.x, compact(inner.scale * scale, scale.ndim), inner.shift * scale + shift
        is_same = scale.numel() == 1 and math.isclose(scale, 1, rel_tol=1e-6) and shift.abs().max() < _NEGLIGIBLE
        if is_same and (low, high) == (LOWEST, HIGHEST):
            return x
    if x.target is aten.cat.default and len(x.users) == 1 and all(map(is_tensor, x.all_input_nodes)):
        return _rounded_parts(editor, x, scale, shift, low, high)
    y = _scaled(editor, x, scale, shift)
    if y.target is aten.clamp.default and not y.users:
        low, high = min(max(low, argument(y, 1)), high), max(min(high, argument(y, 2)), low)
        y, unused = source(y), y
        editor.graph.erase_node(unused)
    if low > LOWEST or high < HIGHEST:  # rounding saturates at int8's own limits
        bounds = (low if low > LOWEST else -math.inf, high if high < HIGHEST else math.inf)
        y = editor.call(y, aten.clamp.default, y, *bounds)
    return editor.call(y, to_int8, y, dtype=torch.int8)


def _rounded_parts(editor: Editor, cat: Node, scale: Tensor, shift: Tensor, low: float, high: float) -> Node:
    """Round a concatenation's parts, each where it is computed."""
    axis, start, parts = argument(cat, 1, 0), 0, []
    for part in argument(cat, 0):
        extent = example(part).shape[axis]
        own_scale, own_shift = (v.narrow(axis, start, extent) if v.shape[axis] > 1 else v for v in (scale, shift))
        parts.append(_rounded(editor, part, own_scale, own_shift, low, high))
        start += extent
    return editor.call(cat, aten.cat.default, parts, axis, dtype=torch.int8)


def _scaled(editor: Editor, x: Node, scale: Tensor, shift: Tensor) -> Node:
    """A float32 node for x * scale + shift. Where it can, an earlier `affine` does that work, at no cost."""
    scale, shift = compact(scale, scale.ndim), compact(shift, shift.ndim)
    if inner := Affine.of(x):
        if len(x.users) == 1 or not is_float(inner.x):
            return _scaled(editor, inner.x, inner.scale * scale, inner.shift * scale + shift)
    elif len(x.users) == 1 and is_float(x) and (scale > 0).all():
        if pushed := _scaled_before(editor, x, scale, shift):
            return pushed
    return editor.affine(x, scale, shift)


def _scaled_before(editor: Editor, x: Node, scale: Tensor, shift: Tensor) -> Node | None:
    """As `_scaled`, for an operator that commutes with a positive scale, by scaling its operands."""
    if bounds := _clamp_bounds(x):
        limits = [compact(scale * bound + shift, scale.ndim) for bound in bounds]
        if all(limit.numel() == 1 for limit in limits):
            inner = _scaled(editor, source(x), scale, shift)
            return editor.call(x, aten.clamp.default, inner, *map(float, limits), dtype=torch.float32)
    if x.target is aten.leaky_relu.default and not shift.any():
        inner = _scaled(editor, source(x), scale, shift)
        return editor.call(x, aten.leaky_relu.default, inner, *x.args[1:], dtype=torch.float32)
    if x.target in (aten.add.Tensor, aten.sub.Tensor) and not x.kwargs:
        first, second = map(Affine.of, x.args)
        if first and second and example(first.x).shape == example(second.x).shape:
            if x.target is aten.sub.Tensor:
                second = Affine(second.x, -second.scale, -second.shift)
            if first.is_int8:  # the other is a product's result, which has a shift for each filter anyway
                first, second = second, first
            shifted = editor.affine(first.x, first.scale * scale, (first.shift + second.shift) * scale + shift)
            other = editor.affine(second.x, second.scale * scale, 0)
            return editor.call(x, aten.add.Tensor, shifted, other, dtype=torch.float32)
    return None


def _clamp_bounds(node: Node) -> tuple[float, float] | None:
    if node.target is aten.relu.default:
        return 0, math.inf
    if node.target is aten.hardtanh.default:
        return argument(node, 1, -1), argument(node, 2, 1)
    return None
