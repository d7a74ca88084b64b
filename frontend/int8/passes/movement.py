"""The operators that int8 values pass through, and what each does to a scale that goes with them."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...pytorch import rewrite
from ...pytorch.nodes import operator_name
from ...pytorch.quantized import AVERAGING, ON_FLOATS, PICKING
from ...pytorch.tracing import pad_circular
from .editing import argument, compact, example, is_float, source

aten = torch.ops.aten
_PERMUTING = {aten.permute.default, aten.t.default, aten.transpose.int}
_IN_ORDER = {
    *(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.clone.default, aten.alias.default, aten.detach.default),
}
_PADDING = {
    *(getattr(aten, f"{mode}_pad{count}d").default for mode in ("reflection", "replication") for count in (1, 2, 3)),
    *(aten.constant_pad_nd.default, pad_circular),
}
_SHUFFLING = {aten.pixel_shuffle.default, aten.pixel_unshuffle.default, aten.repeat.default}
_SELECTING = {aten.slice.Tensor, aten.select.int, aten.expand.default, aten.flip.default, aten.roll.default}

RESHAPING = _PERMUTING | _IN_ORDER
"""Operators that keep every element, once. A kernel's result passes through them without leaving its registers."""
_MOVING = {*RESHAPING, *_PADDING, *_SHUFFLING, *_SELECTING, *PICKING, aten.cat.default}


def moves(node: Node) -> bool:
    """Whether each element of its result is an element of its operands, or a zero."""
    if node.target is aten.constant_pad_nd.default and argument(node, 2, 0) != 0:
        return False
    return node.target in _MOVING and all(map(is_float, (node, *node.all_input_nodes)))


def averages(node: Node) -> bool:
    return node.target in AVERAGING and is_float(node) and not node.kwargs.get("dtype")


def adds_zeros(node: Node) -> bool:
    """Whether zeros that are not in its operand count in its result, which is then right only without a zero point."""
    if operator_name(node).startswith("avg_pool"):
        return any(argument(node, 3, ())) or argument(node, 6) is not None
    return node.target is aten.constant_pad_nd.default


def carried(node: Node, values_of: Callable[[Node], Tensor]) -> Tensor | None:
    """Values that broadcast to each operand of a node that moves or averages, as values that broadcast to its result.

    They are `compact`. None if the node mixes elements whose values differ.
    """
    shape = example(node).shape
    if node.target is aten.cat.default:
        return compact(_joined(node, values_of), len(shape))
    values, before = values_of(source(node)), example(source(node)).shape
    if values.numel() == 1:
        return values.reshape([1] * len(shape))
    target: Any = node.target
    if target in _IN_ORDER:
        return compact(_reshaped(values, before, shape), len(shape))
    if target in _PERMUTING:
        return target(values, *node.args[1:])
    if target is aten.expand.default:
        return compact(values, len(shape))
    if target in (aten.slice.Tensor, aten.select.int):
        axis = argument(node, 1, 0) % len(before)
        return compact(target(_stretched(values, axis, before[axis]), *node.args[1:]), len(shape))
    axes = mixed_axes(node)
    if any(values.shape[axis] > 1 for axis in axes):
        return None
    return values if values.ndim == len(shape) else values.squeeze(axes)


def _stretched(values: Tensor, axis: int, extent: int) -> Tensor:
    return values.expand([extent if other == axis else -1 for other in range(values.ndim)])


def _joined(cat: Node, values_of: Callable[[Node], Tensor]) -> Tensor:
    parts: Any = cat.args[0]
    axis = argument(cat, 1, 0) % example(cat).ndim
    common = torch.broadcast_shapes(*(values_of(part).narrow(axis, 0, 1).shape for part in parts))
    shapes = ([*common[:axis], example(part).shape[axis], *common[axis + 1 :]] for part in parts)
    return torch.cat([values_of(part).expand(shape) for part, shape in zip(parts, shapes, strict=True)], axis)


def _reshaped(values: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """As `values.expand(before).reshape(after)`, without writing out the axes at either end that repeat."""
    varying = [axis for axis, extent in enumerate(values.shape) if extent > 1]
    first, last = varying[0], varying[-1] + 1
    outer, inner = math.prod(before[:first]), math.prod(before[last:])
    start, stop = _dividing(after, outer), len(after) - _dividing(after[::-1], inner)
    middle = values.expand(*[1] * first, *before[first:last], *[1] * (len(before) - last)).reshape(1, -1, 1)
    middle = middle.expand(outer // math.prod(after[:start]), -1, inner // math.prod(after[stop:]))
    return middle.reshape(*[1] * start, *after[start:stop], *[1] * (len(after) - stop))


def _dividing(extents: Sequence[int], count: int) -> int:
    """How many of the first extents have a product that divides `count`."""
    return sum(count % product == 0 for product in itertools.accumulate(extents, int.__mul__))


def mixed_axes(node: Node) -> list[int]:
    """The operand's axes along which elements change places or are combined."""
    called: Any = node.target
    axes, target = list(range(example(source(node)).ndim)), ON_FLOATS.get(called, called)
    if target in (aten.flip.default, aten.mean.dim):
        return [axes[axis] for axis in argument(node, 1) or axes]
    if target is aten.roll.default:
        return [axes[axis] for axis in argument(node, 2) or axes]
    if target in _PADDING:
        return axes[len(axes) - len(argument(node, 1)) // 2 :]
    if target is rewrite.adaptive_max_pool:
        return axes[-len(argument(node, 1)) :]
    spatial = re.search(r"(\d)d$", operator_name(node))
    return axes[-int(spatial[1]) :] if spatial else axes
