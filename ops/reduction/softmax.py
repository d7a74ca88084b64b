"""Softmax and log-softmax along one axis, forward and backward."""

from dataclasses import dataclass

from ...layouts import DataType
from ...layouts.dtypes import promote
from ..ir.formula import Composite, Formula, Term
from ..ir.operation import OperationType
from ..ir.pointwise_modes import PointwiseMode
from ..ir.reduce import ReduceKind
from ..ir.tensor import Tensor


@dataclass(frozen=True)
class SoftmaxDesc:
    """The axis and compute type of a softmax, and whether it gives logarithms."""

    axis: int = -1
    """The axis that is normalised. It counts from the end if it is negative."""
    log: bool = False
    compute_type: DataType = DataType.FLOAT

    def describe(self) -> str:
        name = "log-softmax" if self.log else "softmax"
        return f"{name} along axis {self.axis} in {self.compute_type}"


@dataclass(frozen=True)
class _Softmax(Composite):
    """The checks that a softmax has in both directions."""

    desc: SoftmaxDesc

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = self.inputs[0].shape
        if not -len(shape) <= self.desc.axis < len(shape):
            raise self.refuse(f"axis is {self.desc.axis}, expected {-len(shape)} to {len(shape) - 1}")
        for port in self.ports:
            self.require_shape(port, shape)

    def _term(self, formula: Formula, tensor: Tensor) -> Term:
        return formula.term(tensor, promote(self.desc.compute_type, DataType.FLOAT))

    @property
    def _row_shape(self) -> tuple[int, ...]:
        """The shape of one value per row: the input's, with 1 on the softmax axis."""
        shape = self.inputs[0].shape
        return tuple(1 if axis == self.desc.axis % len(shape) else extent for axis, extent in enumerate(shape))


@dataclass(frozen=True)
class SoftmaxForward(_Softmax):
    """y is the softmax, or the log-softmax, of x."""

    type = OperationType.SOFTMAX_FORWARD
    written = ("y",)

    x: Tensor
    y: Tensor

    @property
    def tag(self) -> str:
        return "Softmax_fwd"

    def expand(self, formula: Formula) -> None:
        x = self._term(formula, self.x)
        shifted = x - x.reduce(self._row_shape, ReduceKind.MAXIMUM)
        weights = shifted.apply(PointwiseMode.EXP)
        total = weights.reduce(self._row_shape)
        if self.desc.log:
            (shifted - total.apply(PointwiseMode.LOG)).store(self.y)
        else:
            (weights * total.apply(PointwiseMode.RECIPROCAL)).store(self.y)


@dataclass(frozen=True)
class SoftmaxBackward(_Softmax):
    """The gradient dx of a softmax, from dy and the forward result y."""

    type = OperationType.SOFTMAX_BACKWARD
    written = ("dx",)

    y: Tensor
    dy: Tensor
    dx: Tensor

    @property
    def tag(self) -> str:
        return "Softmax_bwd"

    def expand(self, formula: Formula) -> None:
        y, dy = self._term(formula, self.y), self._term(formula, self.dy)
        if self.desc.log:
            (dy - y.apply(PointwiseMode.EXP) * dy.reduce(self._row_shape)).store(self.dx)
        else:
            (y * (dy - (y * dy).reduce(self._row_shape))).store(self.dx)
