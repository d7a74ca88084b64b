"""Methods that move elements and compute nothing: reshaping, slicing, joining, padding and look-ups."""

import functools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Self

import torch

from ...layouts import DataType, Layout, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.ir.tensor import Tensor
from ...ops.ir.view import Concat, concatenated_shape
from ...ops.shape.gather import Gather, Pad, PadMode, padded_shape
from ...ops.shape.reshape import Reshape, ReshapeMode
from ...ops.shape.views import Expand, PixelShuffle, Slice, shuffled_shape, slice_ranges
from .core import Style, SymbolCore

Index = int | slice | EllipsisType | None


class ViewMethods(SymbolCore):
    """`Symbol`'s views, under torch's names.

    Slicing, joining and padding pass through memory, so they first round a float intermediate to its type in torch.
    """

    __iter__ = None  # or Python would iterate by indexing

    def reshape(self, shape: Sequence[int]) -> Self:
        """The same elements in another shape, in row-major order. One extent may be -1."""
        extents = fields.integers(shape, "the shape", least=-1)
        known = -math.prod(extents)
        if extents.count(-1) == 1 and known > 0:
            extents = tuple(max(1, math.prod(self.shape) // known) if extent < 0 else extent for extent in extents)
        y = self._virtual(fields.integers(extents, "the shape", least=1), self.tensor.data_type, None)
        self.builder.add_operation(Reshape(self.tensor, y, ReshapeMode.LOGICAL))
        return self.of(self.builder, y)._stored_as(self.style.data_type)

    def permute(self, axes: Sequence[int]) -> Self:
        given = fields.ordered(axes, "the axes")
        order = [self._axis(axis) for axis in given]
        if sorted(order) != list(range(len(self.shape))):
            raise BadParamError(f"the axes are {list(given)}, expected each of {len(self.shape)} once")
        x = self._strided()
        dim = tuple(x.dim[axis] for axis in order)
        stride = tuple(x.stride[axis] for axis in order)
        y = Tensor(self.builder.new_id(), dim, stride, x.data_type, is_virtual=True)
        self.builder.add_operation(Reshape(x, y))
        return type(self)(self.builder, y, Style(self.style.data_type, tuple(range(len(dim)))))

    def transpose(self, first: int = -2, second: int = -1) -> Self:
        swap = {self._axis(first): self._axis(second), self._axis(second): self._axis(first)}
        return self.permute([swap.get(axis, axis) for axis in range(len(self.shape))])

    def unsqueeze(self, axis: int) -> Self:
        """With a new axis of extent 1."""
        rank = len(self.shape)
        position = fields.integer(axis, "the axis", -rank - 1, rank) % (rank + 1)
        return self._with_unit_axes([*range(position), None, *range(position, rank)])

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Self:
        """Integers, slices, None and `...`, as in torch. A slice may step backwards, and must lie inside its axis."""
        items = self._spelled_out(index if isinstance(index, tuple) else (index,))
        bounds: list[tuple[int, int, int]] = []
        kept: list[int | None] = []
        for item in items:
            if item is None:
                kept.append(None)
                continue
            if isinstance(item, slice):
                kept.append(len(bounds))
            bounds.append(self._bounds(len(bounds), item))
        start, stop, step = zip(*bounds, strict=True)
        ranges = slice_ranges(self.tensor, start, stop, step)
        result = self
        if ranges != list(map(range, self.shape)):
            x = self._rounded()
            result = x._moved(tuple(map(len, ranges)))
            self.builder.add_operation(Slice(x.tensor, result.tensor, start, stop, step))
        return result._with_unit_axes(kept or [None])

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> tuple[Self, ...]:
        """Consecutive slices of these sizes, or of this one size, with a smaller last one."""
        axis = self._axis(axis)
        extent = self.shape[axis]
        if isinstance(sizes, Sequence):
            lengths = fields.integers(sizes, "the sizes", least=1)
        else:
            size = fields.integer(sizes, "the size", least=1)
            lengths = tuple(min(size, extent - start) for start in range(0, extent, size))
        if sum(lengths) != extent:
            raise BadParamError(
                f"the sizes are {list(lengths)}, expected a sum of {self.tensor.name}'s {extent} on axis {axis}"
            )
        x, parts, start = self._rounded(), [], 0
        for length in lengths:
            parts.append(x[(*[slice(None)] * axis, slice(start, start + length))])
            start += length
        return tuple(parts)

    def chunk(self, chunks: int, axis: int = 0) -> tuple[Self, ...]:
        """At most this many slices of one size, with a smaller last one."""
        return self.split(-(-self.shape[self._axis(axis)] // fields.integer(chunks, "chunks", least=1)), axis)

    def flip(self, axes: int | Sequence[int]) -> Self:
        """With these axes reversed."""
        flipped = [self._axis(axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]
        return self[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(len(self.shape)))]

    def roll(self, shifts: int | Sequence[int], axes: int | Sequence[int]) -> Self:
        """With the elements moved along these axes. Those that pass the end come back at the start."""
        shifts, axes = (values if isinstance(values, Sequence) else [values] for values in (shifts, axes))
        if len(shifts) != len(axes):
            raise BadParamError(f"the shifts are {list(shifts)}, expected one for each of the axes {list(axes)}")
        before = [0] * len(self.shape)
        for shift, axis in zip(fields.integers(shifts, "the shifts"), map(self._axis, axes), strict=True):
            before[axis] = (before[axis] + shift) % self.shape[axis]
        return self._padded(tuple(before), tuple(-width for width in before), PadMode.CIRCULAR)

    def followed_by(self, others: Sequence[Self], axis: int) -> Self:
        """This symbol and then the others, along an axis. `GraphBuilder.cat` calls it."""
        axis = self._axis(axis)
        parts = [self._own(part, "a symbol to join")._rounded() for part in (self, *others)]
        shape = concatenated_shape([part.tensor for part in parts], axis)
        # An axis of extent 1 has no true place in a part's order, and channels-last is what the kernels do best with.
        lead = max(parts, key=lambda part: (part._has_order_for(shape), part._is_channels_last))
        y = lead._moved(shape, _common_type([part.tensor.data_type for part in parts]))
        self.builder.add_operation(Concat(tuple(part.tensor for part in parts), y.tensor, axis))
        return y

    def pad(self, widths: Sequence[int], mode: str | PadMode = "constant", value: float | None = None) -> Self:
        """As `F.pad`: `widths` holds the widths before and after the last axis, then the one before it, and so on.

        The mode is "constant", "reflect", "replicate" or "circular". A negative width removes elements.
        """
        given, rank = fields.integers(widths, "the widths"), len(self.shape)
        if len(given) % 2 or len(given) > 2 * rank:
            raise BadParamError(f"the widths are {list(given)}, expected a pair for each of at most {rank} axes")
        if isinstance(mode, str) and mode not in map(str.lower, PadMode.__members__):
            raise BadParamError(f"mode is {mode!r}, expected 'constant', 'reflect', 'replicate' or 'circular'")
        kind = PadMode[mode.upper()] if isinstance(mode, str) else fields.instance(mode, PadMode, "mode")
        backwards = (0,) * (2 * rank - len(given)) + given[::-1]
        return self._padded(backwards[1::2], backwards[::2], kind, fields.real(value or 0, "the padding's value"))

    def expand(self, *shape: int | Sequence[int]) -> Self:
        """Repeated along its axes of extent 1, and along new ones before the first. -1 keeps an extent."""
        given = fields.integers(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape, "the shape")
        if len(given) < len(self.shape):
            raise BadParamError(f"the shape is {list(given)}, expected at least the axes of {list(self.shape)}")
        x = self._rounded()
        x = x._with_unit_axes([*[None] * (len(given) - len(x.shape)), *range(len(x.shape))])
        extents = [own if extent == -1 else extent for extent, own in zip(given, x.shape, strict=True)]
        y = x._moved(fields.integers(extents, "the shape", least=1))
        self.builder.add_operation(Expand(x.tensor, y.tensor))
        return y

    def pixel_shuffle(self, factor: int) -> Self:
        """From `[..., C * factor**2, H, W]` to `[..., C, H * factor, W * factor]`."""
        return self._shuffled(factor, is_inverse=False)

    def pixel_unshuffle(self, factor: int) -> Self:
        """From `[..., C, H * factor, W * factor]` to `[..., C * factor**2, H, W]`."""
        return self._shuffled(factor, is_inverse=True)

    def take(self, indices: Self, axis: int = 0) -> Self:
        """The slices along an axis that `indices` names, with the axes of `indices` in that one's place.

        On axis 0 of a table, this is an embedding. An index outside the axis gives NaN, or 0 for integers.
        """
        axis, x, idx = self._axis(axis), self._rounded(), self._own(indices, "the indices")
        y = x._moved((*x.shape[:axis], *idx.shape, *x.shape[axis + 1 :]))
        self.builder.add_operation(Gather(x.tensor, y.tensor, idx.tensor, axis))
        return y

    @property
    def _is_channels_last(self) -> bool:
        return len(self.shape) > 2 and self.tensor.layout.order[-1] == 1

    def _shuffled(self, factor: int, is_inverse: bool) -> Self:
        x = self._rounded()
        y = x._moved(shuffled_shape(x.tensor, fields.integer(factor, "the factor", least=1), is_inverse))
        self.builder.add_operation(PixelShuffle(x.tensor, y.tensor))
        return y

    def _padded(self, before: tuple[int, ...], after: tuple[int, ...], mode: PadMode, value: float = 0.0) -> Self:
        x = self._rounded()
        y = x._moved(padded_shape(self.tensor, before, after, mode))
        self.builder.add_operation(Pad(x.tensor, y.tensor, before, after, mode, value))
        return y

    def _moved(self, shape: tuple[int, ...], data_type: DataType | None = None) -> Self:
        """A new virtual tensor for some of this one's elements. It keeps the style, as far as the shape allows."""
        data_type = data_type or self.tensor.data_type
        if not self._has_order_for(shape):
            return self.of(self.builder, self._virtual(shape, data_type, None))
        style = self.style._replace(data_type=data_type)
        if len(shape) > 1 and shape[1] % style.lanes:
            style = style._replace(lanes=1)
        return type(self)(self.builder, self._virtual(shape, data_type, self.tensor.layout.order), style)

    def _with_unit_axes(self, axes: Sequence[int | None]) -> Self:
        """A view with these of its axes, and with a new one of extent 1 for each None. The others have extent 1."""
        if list(axes) == list(range(len(self.shape))):
            return self
        x = self._rounded()._strided()
        dim = tuple(1 if axis is None else x.dim[axis] for axis in axes)
        stride = tuple(1 if axis is None else x.stride[axis] for axis in axes)
        y = Tensor(self.builder.new_id(), dim, stride, x.data_type, is_virtual=True, label=self.tensor.label)
        self.builder.add_operation(Reshape(x, y))
        return self.of(self.builder, y)

    def _strided(self) -> Tensor:
        """This tensor, or a copy of it if it is vectorised, reordered or expanded."""
        x = self.tensor
        is_plain = x.layout == Layout.strided(x.dim, x.stride) and not x.layout.may_overlap
        return x if is_plain else self.to(x.data_type).tensor

    def _spelled_out(self, items: Sequence[Index]) -> list[int | slice | None]:
        """An index with whole slices in the place of its `...`, or after its end."""
        used = sum(item is not None and item is not ... for item in items)
        if used > len(self.shape) or sum(item is ... for item in items) > 1:
            raise BadParamError(
                f"{self.tensor.name} is indexed by {len(items)} items, expected at most its {len(self.shape)} axes "
                "and one ellipsis"
            )
        spelled: list[int | slice | None] = []
        for item in items if any(item is ... for item in items) else (*items, ...):
            spelled += [slice(None)] * (len(self.shape) - used) if item is ... else [item]
        return spelled

    def _bounds(self, axis: int, item: int | slice) -> tuple[int, int, int]:
        """The start, stop and step of one item of an index, counted from the axis's start."""
        extent, what = self.shape[axis], f"the index of {self.tensor.name} on axis {axis}"
        if not isinstance(item, slice):
            position = fields.integer(item, what, -extent, extent - 1) % extent
            return position, position + 1, 1
        step = 1 if item.step is None else fields.integer(item.step, f"the step in {what}")
        bounds = [0, extent] if step > 0 else [extent - 1, -1]
        for end, (name, given) in enumerate([("start", item.start), ("stop", item.stop)]):
            if given is not None:
                bound = fields.integer(given, f"the {name} in {what}", -extent, extent)
                bounds[end] = bound + extent if bound < 0 else bound
        return bounds[0], bounds[1], step


def _common_type(types: Sequence[DataType]) -> DataType:
    """The type that torch promotes these to. It has no rule for FP8."""
    if len(set(types)) > 1 and any(data_type.is_fp8 for data_type in types):
        return promote(*types)
    return DataType.of(functools.reduce(torch.promote_types, (data_type.dtype for data_type in types)))
