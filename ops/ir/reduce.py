"""The one reducing primitive. The nine reductions, softmax and the norms are all spelled with it."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert
from .operation import Operation, OperationType, Reader
from .tensor import Tensor


class ReduceKind(enum.IntEnum):
    """How a reduction combines two terms."""

    SUM = 0
    PRODUCT = 1
    MINIMUM = 2
    MAXIMUM = 3


_IN_TORCH: dict[ReduceKind, Callable[..., torch.Tensor]] = {
    ReduceKind.SUM: torch.sum,
    ReduceKind.PRODUCT: torch.prod,
    ReduceKind.MINIMUM: torch.amin,
    ReduceKind.MAXIMUM: torch.amax,
}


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
    """The register type in which the terms are combined."""
    divisor: int = 1
    root: bool = False
    is_partial: bool = False
    """Whether x holds partial results of this reduction, whose terms have been scaled already."""

    @property
    def tag(self) -> str:
        return self.kind.name

    @property
    def operands_read(self) -> tuple[Tensor, ...]:
        return (self.x,)

    @property
    def term_scale(self) -> float:
        """The power of two that kernels multiply a mean's terms by, so that their sum cannot overflow."""
        return 2.0 ** -(self.divisor - 1).bit_length() if self.working_type.is_float else 1.0

    @property
    def identity(self) -> float:
        """The term that changes no result, with which kernels fill the masked part of a tile."""
        if self.kind is ReduceKind.SUM:
            return 0
        if self.kind is ReduceKind.PRODUCT:
            return 1
        if self.working_type.is_float:
            return math.inf if self.kind is ReduceKind.MINIMUM else -math.inf
        limits = torch.iinfo(self.working_type.dtype)
        return limits.max if self.kind is ReduceKind.MINIMUM else limits.min

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        total = convert(read(self.x), self.working_type)
        if self.working_type.is_float:
            total = total.double()
        for axis, extent in enumerate(self.y.shape):
            if extent == 1:
                total = _IN_TORCH[self.kind](total, axis, keepdim=True)
        if self.divisor != 1:
            total = total / self.divisor
        if self.root:
            total = total.sqrt()
        return (total.to(self.working_type.dtype),)
