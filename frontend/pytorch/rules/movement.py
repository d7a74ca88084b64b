"""Rules for the operators that move elements and compute nothing."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ...symbolic.symbol import Symbol
from ..tracing import pad_circular
from ..values import Rule, Rules, Value, exact, on_symbol, pointwise
from .elementwise import converted

aten = torch.ops.aten


def _view(view_operator: Any) -> Rule:
    return lambda x, *arguments: x.through(lambda view: view_operator(view, *arguments))


def _expand(x: Value, sizes: Sequence[int], implicit: bool = False) -> Value:
    view = x.view.expand(sizes)
    if view.numel() == x.view.numel():
        return replace(x, view=view)
    return Value.of(x.symbol.expand(view.shape), view.dtype)


def _slice(x: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    axis %= len(x.shape)
    picked = range(x.shape[axis])[start:end:step]
    if len(picked) == x.shape[axis]:
        return x
    index = (*[slice(None)] * axis, slice(picked.start, picked[-1] + 1, step))
    return _part_of(x, x.narrowest.symbol[index])


def _part_of(x: Value, part: Symbol) -> Value:
    """A part of `x.narrowest`, in x's type."""
    return converted(exact(part), x.view.dtype)


def _select(x: Value, axis: int, index: int) -> Value:
    position = index % x.shape[axis]
    return _slice(x, axis, position, position + 1).through(lambda view: view.squeeze(axis))


def _split(x: Value, sizes: int | Sequence[int], axis: int = 0) -> tuple[Value, ...]:
    return tuple(_part_of(x, part) for part in x.narrowest.symbol.split(sizes, axis))


def _unbind(x: Value, axis: int = 0) -> tuple[Value, ...]:
    return tuple(part.through(lambda view: view.squeeze(axis)) for part in _split(x, 1, axis))


def _cat(parts: Sequence[Value], axis: int = 0) -> Value:
    dtype = functools.reduce(torch.promote_types, (part.view.dtype for part in parts))
    symbols = [converted(part, dtype).symbol for part in parts]
    return Value.of(parts[0].builder.cat(symbols, axis), dtype)


def _stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return _cat([part.through(lambda view: view.unsqueeze(axis)) for part in parts], axis)


def _repeat(x: Value, counts: Sequence[int]) -> Value:
    shape = (1,) * (len(counts) - len(x.shape)) + x.shape
    pairs = [pair for count, extent in zip(counts, shape, strict=True) for pair in ((1, count), (extent, extent))]
    pairs = [pair for pair in pairs if pair != (1, 1)]  # a graph's tensors have few axes
    spread, repeated = x.through(lambda view: view.view([own for own, _ in pairs])), [size for _, size in pairs]
    return _expand(spread, repeated).through(lambda view: view.view(list(map(operator.mul, counts, shape))))


def _copy(destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return _expand(converted(source, destination.view.dtype), destination.shape)


def _slice_scatter(
    x: Value, source: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    """What an assignment to a slice is traced as."""
    if step != 1:
        raise NotSupportedError("it assigns to a slice with a step")
    picked = range(x.shape[axis])[start:end]
    before = [_slice(x, axis, 0, picked.start)] if picked.start else []
    after = [_slice(x, axis, picked.stop)] if picked.stop < x.shape[axis] else []
    return _cat([*before, converted(source, x.view.dtype), *after], axis)


def _select_scatter(x: Value, source: Value, axis: int, index: int) -> Value:
    position = index % x.shape[axis]
    return _slice_scatter(x, source.through(lambda view: view.unsqueeze(axis)), axis, position, position + 1)


def _roll(x: Value, shifts: Sequence[int], axes: Sequence[int] = ()) -> Value:
    if axes:
        return Value.of(x.symbol.roll(shifts, axes), x.view.dtype)
    return _roll(x.through(lambda view: view.view(-1)), shifts, [0]).through(lambda view: view.view(x.shape))


def _constant_pad(x: Symbol, widths: Sequence[int], value: float = 0) -> Symbol:
    if x.tensor.data_type.dtype == torch.bool:
        value = bool(value)
    if float(value) != value and not math.isnan(value):
        raise NotSupportedError(f"its value {value} is too large to be exact")
    return x.pad(widths, "constant", float(value))


def _pad(mode: str) -> Rule:
    return on_symbol(lambda x, widths: x.pad(widths, mode))


def _index_select(x: Value, axis: int, indices: Value) -> Value:
    """As in torch, an index outside the axis is an error."""
    if indices.view.dtype not in (torch.int32, torch.int64):
        raise NotSupportedError("it is indexed by a mask")
    axis %= max(1, len(x.shape))
    table, positions = x.symbol, indices.symbol
    extent = table.shape[axis]
    message = f"an index is out of range for an axis of {extent} elements"
    x.builder.require((positions >= 0) & (positions < extent), message)
    return Value.of(table.take(positions, axis), x.view.dtype)


def _look_up(x: Value, axis: int, indices: Value) -> Value:
    """`_index_select`, in which indices with no axes remove the axis."""
    y = _index_select(x, axis, indices)
    return y if indices.shape else y.through(lambda view: view.squeeze(axis))


def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        raise NotSupportedError("it is indexed by several tensors")
    ((axis, index),) = given
    return _look_up(x, axis, pointwise(lambda i: (i + x.shape[axis]).where(i < 0, i), index))


_RESHAPES = (aten.view.default, aten.permute.default, aten.t.default, aten.transpose.int, aten.unsqueeze.default)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)

FREE: Rules = {
    **{view_operator: _view(view_operator) for view_operator in (*_RESHAPES, *_SQUEEZES)},
    **dict.fromkeys((aten.clone.default, aten.alias.default, aten.detach.default), lambda x, **layout: x),
    **dict.fromkeys(_SPLITS, _split),
    aten._unsafe_view.default: _view(aten.view.default),
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    operator.getitem: operator.getitem,
}
"""These move nothing, so each region that wants one has its own, and so does torch."""

MOVING: Rules = {
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.repeat.default: _repeat,
    aten.copy.default: _copy,
    aten.slice_scatter.default: _slice_scatter,
    aten.select_scatter.default: _select_scatter,
    aten.flip.default: on_symbol(Symbol.flip),
    aten.roll.default: _roll,
    aten.constant_pad_nd.default: on_symbol(_constant_pad),
    **{getattr(aten, f"reflection_pad{count}d").default: _pad("reflect") for count in (1, 2, 3)},
    **{getattr(aten, f"replication_pad{count}d").default: _pad("replicate") for count in (1, 2, 3)},
    pad_circular: _pad("circular"),
    aten.pixel_shuffle.default: on_symbol(Symbol.pixel_shuffle),
    aten.pixel_unshuffle.default: on_symbol(Symbol.pixel_unshuffle),
    aten.embedding.default: lambda table, indices, *for_gradients: _look_up(table, 0, indices),
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
}
