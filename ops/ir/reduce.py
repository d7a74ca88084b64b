"""The one reducing primitive. The nine reductions, softmax and the norms are all spelled with it."""

import enum
import math
from dataclasses import dataclass

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert
from .operation import Operation, OperationType, Reader
from .tensor import Tensor


class ReduceKind(enum.IntEnum):
    SUM = 0
    PRODUCT = 1
    MINIMUM = 2
    MAXIMUM = 3


@dataclass(frozen=True)
class Reduce(Operation):
    """Combine x along the axes that are 1 in y, divide by `divisor`, and take the square root if `root` is set.

    A minimum or maximum is NaN if any term is.
    """

    type = OperationType.REDUCTION
    written = ("y",)

    kind: ReduceKind
    x: Tensor
    y: Tensor
    working_type: DataType
    """A register type."""
    divisor: int = 1
    root: bool = False

    @property
    def tag(self) -> str:
        return self.kind.name

    @property
    def operands_read(self) -> tuple[Tensor, ...]:
        return (self.x,)

    @property
    def identity(self) -> float:
        if self.kind in (ReduceKind.SUM, ReduceKind.PRODUCT):
            return int(self.kind is ReduceKind.PRODUCT)
        if self.working_type.is_float:
            return math.inf if self.kind is ReduceKind.MINIMUM else -math.inf
        limits = torch.iinfo(self.working_type.dtype)
        return limits.max if self.kind is ReduceKind.MINIMUM else limits.min

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        total = convert(read(self.x), self.working_type)
        total = total.double() if self.working_type.is_float else total
        reduce = (torch.sum, torch.prod, torch.amin, torch.amax)[self.kind]
        for axis in (axis for axis, extent in enumerate(self.y.shape) if extent == 1):
            total = reduce(total, axis, keepdim=True)
        total = total if self.divisor == 1 else total / self.divisor
        return ((total.sqrt() if self.root else total).to(self.working_type.dtype),)
