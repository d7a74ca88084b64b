"""Operations that pick elements by rules that no strides can follow: padding, reversal and look-ups in a table."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert, scalar
from ...layouts.errors import BadParamError
from ..ir.anchor import Anchor
from ..ir.formula import Formula
from ..ir.operation import OperationType, Reader
from ..ir.pointwise import Pointwise
from ..ir.tensor import Tensor
from ..ir.view import Padding


class PadMode(enum.Enum):
    """What lies beyond the ends of an axis. The names are torch's."""

    CONSTANT = 0
    REFLECT = 1
    """The axis mirrored about its first and last elements, which are not repeated."""
    REPLICATE = 2
    CIRCULAR = 3


class AxisMap(NamedTuple):
    """Along one axis, position i of a result reads position `start + i * step` of its source."""

    start: int = 0
    step: int = 1

    def leaves(self, count: int, extent: int) -> bool:
        """Whether any of `count` positions reads outside a source of this extent."""
        return not all(0 <= position < extent for position in (self.start, self.start + (count - 1) * self.step))


@dataclass(frozen=True)
class Picking(Anchor):
    """An anchor that copies elements of x, each from a position that its kernel works out."""

    written = ("y",)
    prologue_ports = ("x",)

    x: Tensor
    y: Tensor

    @property
    def operand_type(self) -> DataType:
        return self.x.data_type

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(self.x.data_type, self.y)

    @property
    def filler(self) -> float:
        """The value at positions outside x."""
        return math.nan if self.x.data_type.is_float else 0

    def _picked(self, x: torch.Tensor, axis: int, positions: torch.Tensor) -> torch.Tensor:
        """`index_select`, with the filler outside x."""
        filler = convert(torch.tensor(self.filler, dtype=self.x.data_type.register_type.dtype), self.x.data_type)
        outside = filler.to(x.device).expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])
        is_inside = (positions >= 0) & (positions < x.shape[axis])
        return torch.cat([x, outside], axis).index_select(axis, torch.where(is_inside, positions, x.shape[axis]))


@dataclass(frozen=True)
class Remap(Picking):
    """y takes x's elements by one `AxisMap` per axis. `mode` and `value` say what lies outside x."""

    type = OperationType.PAD
    label = "remap"

    axes: tuple[AxisMap, ...]
    mode: PadMode = PadMode.CONSTANT
    value: float = 0

    @property
    def tag(self) -> str:
        return "Remap"

    @property
    def filler(self) -> float:
        return self.value

    def free_axes(self, port: str) -> Sequence[int]:
        unmoved = (axis for axis, mapping in enumerate(self.axes) if mapping == AxisMap())
        return [axis for axis in unmoved if self.x.shape[axis] == self.y.shape[axis]]

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        values = read(self.x)
        for axis, ((start, step), count, extent) in enumerate(zip(self.axes, self.y.shape, self.x.shape, strict=True)):
            positions = start + step * torch.arange(count, device=values.device)
            if self.mode is PadMode.REFLECT:
                positions = extent - 1 - (extent - 1 - positions.abs()).abs()
            elif self.mode is PadMode.REPLICATE:
                positions = positions.clamp(0, extent - 1)
            elif self.mode is PadMode.CIRCULAR:
                positions = positions % extent
            values = self._picked(values, axis, positions)
        return (values,)


@dataclass(frozen=True)
class Pad(Padding):
    """y is x with more elements before and after it along each axis. A negative width removes that many."""

    type = OperationType.PAD
    written = ("y",)

    x: Tensor
    y: Tensor
    pre_padding: tuple[int, ...]
    post_padding: tuple[int, ...]
    pad_mode: PadMode = PadMode.CONSTANT
    pad_value: float = 0.0
    """For CONSTANT. It is rounded to x's type."""

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.naming_errors():
            shape = padded_shape(self.x, self.pre_padding, self.post_padding, self.pad_mode)
            scalar(self.pad_value, self.x.data_type, "the padding's value")
        self.require_shape("y", shape)
        if self.pad_value and self.pad_mode is not PadMode.CONSTANT:
            raise self.refuse(f"the padding's value is {self.pad_value}, but only CONSTANT takes one")

    @property
    def tag(self) -> str:
        return "Pad"

    @property
    def zeros(self) -> tuple[Sequence[int], Sequence[int]] | None:
        adds_zeros = self.pad_mode is PadMode.CONSTANT and self.pad_value == 0
        if not adds_zeros or self.x.data_type is not self.y.data_type or self.x.is_by_value:
            return None
        return self.pre_padding, self.post_padding

    def expand(self, formula: Formula) -> None:
        if not any(self.pre_padding + self.post_padding):
            formula.copy(self.x, self.y)
            return
        axes = tuple(AxisMap(-before) for before in self.pre_padding)
        value = scalar(self.pad_value, self.x.data_type, "the padding's value")
        formula.add(Remap(formula.in_memory(self.x), self.y, axes, self.pad_mode, value))


def padded_shape(x: Tensor, before: tuple[int, ...], after: tuple[int, ...], mode: PadMode) -> tuple[int, ...]:
    """Raises BadParamError, naming the axis, for widths that the mode cannot fill or that leave nothing."""
    if not len(before) == len(after) == len(x.shape):
        raise BadParamError(
            f"the padding is {list(before)} before and {list(after)} after, "
            f"expected one width for each of {x.name}'s {len(x.shape)} axes"
        )
    for axis, (extent, *widths) in enumerate(zip(x.shape, before, after, strict=True)):
        what = f"the padding {widths} of {x.name} on axis {axis}"
        if extent + sum(widths) < 1 or -min(widths) > extent:
            raise BadParamError(f"{what} removes too much; the axis has {extent} elements")
        if mode is PadMode.REFLECT and max(widths) >= extent:
            raise BadParamError(f"{what} is too wide to reflect, expected less than the axis's {extent} elements")
        if mode is PadMode.CIRCULAR and max(widths) > extent:
            raise BadParamError(f"{what} wraps around more than once, expected at most the axis's {extent} elements")
    return tuple(map(sum, zip(x.shape, before, after, strict=True)))


@dataclass(frozen=True)
class Gather(Picking):
    """The slices of x along `axis` that `idx` names. y has the axes of `idx` in the place of that one.

    An index outside the axis reads no memory. It gives NaN, or 0 for a type that has none.
    """

    type = OperationType.GATHER
    label = "gather"

    idx: Tensor
    axis: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.axis < len(self.x.shape):
            raise self.refuse(f"the axis is {self.axis}, expected 0 to {len(self.x.shape) - 1}")
        if self.idx.data_type.is_float or self.idx.data_type is DataType.BOOLEAN:
            raise self.refuse(f"idx ({self.idx.name}) is {self.idx.data_type}, expected an integer type")
        if self.x.is_by_value:
            raise self.refuse(f"{self.x.name} is by-value, expected a tensor in memory")
        self.require_shape("y", (*self.x.shape[: self.axis], *self.idx.shape, *self.x.shape[self.axis + 1 :]))

    @property
    def tag(self) -> str:
        return "Gather"

    def free_axes(self, port: str) -> Sequence[int]:
        return [axis for axis in range(len(self.ports[port].shape)) if (port, axis) != ("x", self.axis)]

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        return (self._picked(read(self.x), self.axis, read(self.idx).long().flatten()).reshape(self.y.shape),)
