"""Spell an operation in pointwise operations and reductions, with ordinary arithmetic notation."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...layouts import DataType
from .operation import Operation
from .pointwise import Pointwise, broadcast_shape
from .pointwise_descriptor import PointwiseDesc
from .pointwise_modes import PointwiseMode
from .reduce import Reduce, ReduceKind
from .tensor import Scratch, Tensor


class Formula:
    """A growing list of operations, with the source of the temporaries between them."""

    def __init__(self, scratch: Scratch | None = None) -> None:
        self.operations: list[Operation] = []
        self.scratch = scratch or Scratch()

    def add(self, operation: Operation) -> None:
        self.operations.append(operation)

    def term(self, tensor: Tensor, working_type: DataType) -> "Term":
        return Term(self, tensor, working_type)

    def copy(self, source: Tensor, destination: Tensor) -> Tensor:
        """Add a copy, and return its destination."""
        self.add(Pointwise.copy(source, destination))
        return destination

    def in_memory(self, tensor: Tensor) -> Tensor:
        """The tensor, or a temporary that holds it if it is by-value and so has no address."""
        return self.copy(tensor, self.scratch.like(tensor)) if tensor.is_by_value else tensor


class Composite(Operation):
    """An operation that is spelled in others before the graph is partitioned, and so needs no kernel of its own."""

    @abc.abstractmethod
    def expand(self, formula: Formula) -> None:
        """Add the primitives and anchors that this operation stands for."""


@dataclass(frozen=True)
class Term:
    """A tensor in a formula. Arithmetic on it adds operations in `working_type`."""

    formula: Formula
    tensor: Tensor
    working_type: DataType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def apply(self, mode: PointwiseMode | PointwiseDesc, *others: "Operand") -> "Term":
        """Add a pointwise operation on this term and the others, and return its result."""
        rest = [self.like(other).tensor for other in others]
        operands = [self.tensor, *rest]
        shape = broadcast_shape([operand.shape for operand in operands])
        assert shape is not None, "operations check their shapes before they expand"
        order = next((operand.layout.order for operand in operands if operand.shape == shape), None)
        y = self.formula.scratch.tensor(shape, self.working_type, order)
        desc = mode if isinstance(mode, PointwiseDesc) else PointwiseDesc(mode, self.working_type)
        self.formula.add(Pointwise(desc, self.tensor, y, *rest))  # type: ignore[arg-type]
        return replace(self, tensor=y)

    def like(self, other: "Operand") -> "Term":
        """An operand as a term in this one's formula and type. A scalar takes this term's rank."""
        ones = (1,) * len(self.shape)
        if isinstance(other, Term):
            return other
        if not isinstance(other, Tensor):
            uid = self.formula.scratch.new_id()
            other = Tensor(uid, ones, ones, self.working_type, is_by_value=True, const_value=other)
        elif other.packed_element_count == 1:
            other = replace(other, dim=ones, stride=ones)
        return replace(self, tensor=other)

    def __add__(self, other: "Operand") -> "Term":
        return self.apply(PointwiseMode.ADD, other)

    def __sub__(self, other: "Operand") -> "Term":
        return self.apply(PointwiseMode.SUB, other)

    def __mul__(self, other: "Operand") -> "Term":
        return self.apply(PointwiseMode.MUL, other)

    def __truediv__(self, other: "Operand") -> "Term":
        return self.apply(PointwiseMode.DIV, other)

    def reduce(self, shape: Sequence[int], kind: ReduceKind = ReduceKind.SUM, divisor: int = 1) -> "Term":
        """Add a reduction to a temporary of this shape, and return its result."""
        y = self.formula.scratch.tensor(shape, self.working_type, self.tensor.layout.order)
        return self.reduce_into(y, kind, divisor)

    def mean(self, shape: Sequence[int]) -> "Term":
        return self.reduce(shape, divisor=math.prod(self.shape) // math.prod(shape))

    def reduce_into(self, y: Tensor, kind: ReduceKind = ReduceKind.SUM, divisor: int = 1, root: bool = False) -> "Term":
        """Add a reduction that writes y, and return y as a term."""
        if y.shape == self.shape:  # nothing to combine
            self.apply(PointwiseMode.SQRT if root else PointwiseMode.IDENTITY).store(y)
        else:
            self.formula.add(Reduce(kind, self.tensor, y, self.working_type, divisor, root))
        return replace(self, tensor=y)

    def store(self, y: Tensor | None) -> None:
        """Write an output, if the caller asked for it."""
        if y is not None:
            self.formula.copy(self.tensor, y)


Operand = Term | Tensor | float
