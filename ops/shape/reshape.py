"""Reshaping. It expands to a copy from a second view of x, which then fuses like any pointwise operation."""

import enum
from dataclasses import dataclass, replace

from ...layouts import Layout
from ...layouts.algebra import packed_strides
from ..ir.formula import Composite, Formula
from ..ir.operation import OperationType
from ..ir.tensor import Tensor, TensorReordering


class ReshapeMode(enum.Enum):
    """Whether a reshape keeps its elements' addresses or their row-major order."""

    VIEW_ONLY = 0
    """y reads x's memory through its own dim and stride. Swapping two of each is a transpose."""
    LOGICAL = 1
    """y has x's elements in row-major order, whatever the strides of either, as `torch.reshape` gives."""


def _plain_view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor's memory as a packed row-major tensor of this shape."""
    return replace(
        tensor,
        dim=shape,
        stride=packed_strides(shape),
        vector_count=1,
        vector_dimension=-1,
        reorder_type=TensorReordering.NONE,
    )


@dataclass(frozen=True)
class Reshape(Composite):
    """y holds the elements of x in another shape."""

    type = OperationType.RESHAPE
    written = ("y",)

    x: Tensor
    y: Tensor
    reshape_mode: ReshapeMode = ReshapeMode.VIEW_ONLY

    def __post_init__(self) -> None:
        super().__post_init__()
        x, y = self.x, self.y
        if x.packed_element_count != y.packed_element_count:
            raise self.refuse(
                f"y ({y.name}) has dim {list(y.shape)}, "
                f"expected the {x.packed_element_count} elements of {list(x.shape)}"
            )
        if self.reshape_mode is ReshapeMode.VIEW_ONLY and _addresses(x) != _addresses(y):
            raise self.refuse(
                f"stride {list(y.stride)} of y ({y.name}) reaches other addresses than stride {list(x.stride)} of "
                f"x ({x.name}), so y is no view of x; use ReshapeMode.LOGICAL to copy"
            )

    @property
    def tag(self) -> str:
        return "Reshape"

    def expand(self, formula: Formula) -> None:
        x, y = self.x, self.y
        if self.reshape_mode is ReshapeMode.VIEW_ONLY:
            arrangement = ("dim", "stride", "vector_count", "vector_dimension", "reorder_type")
            view = replace(x, **{name: getattr(y, name) for name in arrangement})
        else:
            if x.layout != _plain_view(x, x.shape).layout:
                x = formula.copy(x, formula.scratch.tensor(x.shape, x.data_type))
            view = _plain_view(x, y.shape)
        formula.copy(view, y)


def _addresses(tensor: Tensor) -> Layout:
    """The set of a tensor's offsets, in a form that compares equal for equal sets."""
    return Layout.of(sorted(tensor.layout.factors, key=lambda factor: -factor.stride))
