"""One description for every arrangement of a tensor in memory.

A logical axis is a list of (extent, stride) factors, outermost first: a coordinate is written in the mixed radix of
the extents, and each digit is multiplied by its stride. NCHW and NHWC have one factor per axis, broadcasting is a
stride of 0, NCHW_VECT_C has two factors on the channels, and cuDNN's int8x32 orders have up to three.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from .errors import NotSupportedError


class Factor(NamedTuple):
    """One digit of a coordinate: how many values it takes, and the elements between two of them."""

    extent: int
    stride: int


def packed_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the axes from outermost to innermost, and defaults to row-major."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def _coalesce(factors: Iterable[tuple[int, int]]) -> tuple[Factor, ...]:
    """An axis's factors in lowest terms: neighbours that continue each other are joined."""
    merged: list[Factor] = []
    for extent, stride in factors:
        if merged and merged[-1].stride == extent * stride:
            merged[-1] = Factor(merged[-1].extent * extent, stride)
        elif extent > 1:
            merged.append(Factor(extent, stride))
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    """A map from logical coordinates to offsets in elements.

    The factors are kept in lowest terms, so equal arrangements compare equal.
    """

    axes: tuple[tuple[Factor, ...], ...]

    @classmethod
    def of(cls, *axes: Iterable[tuple[int, int]]) -> "Layout":
        """The layout with these (extent, stride) factors on each axis, outermost first."""
        return cls(tuple(_coalesce(factor for factor in axis if factor[0] > 1) for axis in axes))

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[int]) -> "Layout":
        """The layout with one stride per axis."""
        return cls(tuple((Factor(n, stride),) if n > 1 else () for n, stride in zip(shape, strides, strict=True)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.extent for factor in axis) for axis in self.axes)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for axis in self.axes for factor in axis)

    @cached_property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((extent - 1) * stride for extent, stride in self.factors)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest. Those that do not move come first."""
        steps = [axis[-1].stride if axis and axis[-1].stride else math.inf for axis in self.axes]
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may share an address. They cannot if each stride clears all the smaller ones."""
        reach = 0
        for extent, stride in sorted(self.factors, key=lambda factor: factor.stride):
            if stride <= reach:
                return True
            reach += (extent - 1) * stride
        return False

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` are neighbours in memory."""
        factors = self.axes[axis]
        return factors[-1].extent if factors and factors[-1].stride == 1 else 1

    def vectorize(self, axis: int, lanes: int) -> "Layout":
        """The layout of the lanes, if this one counts whole vectors that lie along `axis`."""
        axes = [[(extent, stride * lanes) for extent, stride in factors] for factors in self.axes]
        axes[axis].append((lanes, 1))
        return Layout.of(*axes)

    def merge(self, groups: Iterable[Iterable[int]]) -> "Layout":
        """The layout with one axis per group of axes, which counts through them in row-major order."""
        return Layout.of(*([factor for axis in group for factor in self.axes[axis]] for group in groups))

    def split(self, axis: int, outer: int) -> "Layout":
        """The layout with `axis` cut in two, the first of extent `outer`."""
        head, tail = [], []
        left = outer
        for extent, stride in self.axes[axis]:
            taken = math.gcd(extent, left)
            if taken not in (extent, left):
                raise NotSupportedError(f"an axis stored as {list(self.axes[axis])} does not split into {outer} parts")
            head.append((taken, stride * (extent // taken)))
            tail.append((extent // taken, stride))
            left //= taken
        return Layout.of(*self.axes[:axis], head, tail, *self.axes[axis + 1 :])

    def broadcast_to(self, shape: Sequence[int]) -> "Layout":
        """The layout with each axis of extent 1 stretched to that of `shape`, at a stride of 0."""
        return Layout.of(*(axis or [(extent, 0)] for axis, extent in zip(self.axes, shape, strict=True)))

    def read(self, storage: torch.Tensor) -> torch.Tensor:
        """The logical tensor. Only the address of `storage` counts, not its shape."""
        return self._view(storage).reshape(self.shape)

    def write(self, storage: torch.Tensor, values: torch.Tensor) -> None:
        """Store a logical tensor, leaving any gaps as they are."""
        view = self._view(storage)
        view.copy_(values.expand(self.shape).reshape(view.shape))

    def _view(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.as_strided([f.extent for f in self.factors], [f.stride for f in self.factors])
