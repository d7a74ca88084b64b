"""Operations that compute nothing, and so can often be a way of addressing memory."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

from ...layouts.errors import BadParamError
from .formula import Composite, Formula
from .operation import Operation, OperationType
from .tensor import Tensor


@dataclass(frozen=True)
class View(Operation):
    """An operation whose result is some of x's elements. Its readers take them from x's memory."""

    written = ("y",)

    x: Tensor
    y: Tensor

    def stretch_along(self, axis: int) -> range | None:
        """If y is x with only a run of its positions along this axis, that run."""
        return None

    @abc.abstractmethod
    def of(self, x: Tensor) -> Tensor | None:
        """A descriptor with y's shape over the memory of `x`, which holds this operation's x. None if none exists."""

    def copy_from(self, x: Tensor, formula: Formula) -> None:
        """Add operations that compute y, for an `x` that has no such descriptor."""
        plain = formula.copy(x, formula.scratch.like(x))
        view = self.of(plain)
        assert view is not None, "a subclass that can fail on a plain tensor has a `copy_from` of its own"
        formula.copy(view, self.y)


class Padding(Composite):
    """An operation that surrounds x with more elements. Zeros may be left to the anchors that read them."""

    x: Tensor

    @property
    @abc.abstractmethod
    def zeros(self) -> tuple[Sequence[int], Sequence[int]] | None:
        """The widths before and after each axis, if it adds nothing but zeros and keeps the type."""


@dataclass(frozen=True)
class Concat(Operation):
    """y holds the parts one after another along `axis`. Each is rounded to y's type.

    `in_place_index` is cuDNN's promise that one part is bound to its place in y. Any part may be, with or without it.
    """

    type = OperationType.CONCAT
    written = ("y",)

    parts: tuple[Tensor, ...]
    y: Tensor
    axis: int
    in_place_index: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.naming_errors():
            shape = concatenated_shape(self.parts, self.axis)
        self.require_shape("y", shape)
        if self.in_place_index is not None and not 0 <= self.in_place_index < len(self.parts):
            raise self.refuse(f"the in-place index is {self.in_place_index}, expected 0 to {len(self.parts) - 1}")

    @property
    def tag(self) -> str:
        return "Concat"

    @property
    def ranges(self) -> list[range]:
        """The positions along the axis that each part takes in y."""
        found, start = [], 0
        for part in self.parts:
            found.append(range(start, start + part.shape[self.axis]))
            start = found[-1].stop
        return found


@dataclass(frozen=True)
class Join(Operation):
    """What is left of a concatenation once its parts lie in y's memory: y is complete when they all are stored."""

    type = OperationType.CONCAT
    written = ("y",)

    parts: tuple[Tensor, ...]
    y: Tensor

    @property
    def tag(self) -> str:
        return "Concat"


def concatenated_shape(parts: Sequence[Tensor], axis: int) -> tuple[int, ...]:
    """Raises BadParamError, naming the tensor and the axis, unless the parts agree on every other axis."""
    if not parts:
        raise BadParamError("there is nothing to concatenate, expected at least one tensor")
    first = parts[0]
    if not 0 <= axis < len(first.shape):
        raise BadParamError(f"the axis is {axis}, expected 0 to {len(first.shape) - 1}")
    for part in parts[1:]:
        if len(part.shape) != len(first.shape):
            raise BadParamError(
                f"{part.name} has {len(part.shape)} axes, expected {len(first.shape)} like {first.name}"
            )
        for other, (extent, expected) in enumerate(zip(part.shape, first.shape, strict=True)):
            if other != axis and extent != expected:
                raise BadParamError(
                    f"{part.name} has {extent} on axis {other}, expected {expected} like {first.name}; "
                    f"only axis {axis} may differ"
                )
    return (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
