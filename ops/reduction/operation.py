"""cuDNN's nine reductions."""

import enum
import math
from dataclasses import dataclass

from ...layouts import DataType
from ...layouts.dtypes import promote
from ..ir.formula import Composite, Formula
from ..ir.operation import OperationType
from ..ir.pointwise_modes import PointwiseMode
from ..ir.reduce import ReduceKind
from ..ir.tensor import Tensor


class ReductionMode(enum.Enum):
    """cuDNN's reduction operators, with its numbers."""

    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    AMAX = 4
    AVG = 5
    NORM1 = 6
    NORM2 = 7
    MUL_NO_ZEROS = 8


_KINDS = {
    ReductionMode.MUL: ReduceKind.PRODUCT,
    ReductionMode.MUL_NO_ZEROS: ReduceKind.PRODUCT,
    ReductionMode.MIN: ReduceKind.MINIMUM,
    ReductionMode.MAX: ReduceKind.MAXIMUM,
    ReductionMode.AMAX: ReduceKind.MAXIMUM,
}


@dataclass(frozen=True)
class ReductionDesc:
    """A reduction's operator and compute type."""

    reduction_op: ReductionMode
    compute_type: DataType = DataType.FLOAT

    def describe(self) -> str:
        return f"reduction {self.reduction_op.name} in {self.compute_type}"


@dataclass(frozen=True)
class Reduction(Composite):
    """y is x reduced along the axes that are 1 in y and larger in x."""

    type = OperationType.REDUCTION
    written = ("y",)

    desc: ReductionDesc
    x: Tensor
    y: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_broadcast("y", self.x.shape)

    @property
    def tag(self) -> str:
        return "Reduction"

    def expand(self, formula: Formula) -> None:
        mode = self.desc.reduction_op
        working = promote(self.desc.compute_type)
        if mode in (ReductionMode.AVG, ReductionMode.NORM2) and not working.is_float:
            working = DataType.DOUBLE
        terms = formula.term(self.x, working)
        if mode in (ReductionMode.AMAX, ReductionMode.NORM1):
            terms = terms.apply(PointwiseMode.ABS)
        elif mode is ReductionMode.NORM2:
            terms = terms * terms
        elif mode is ReductionMode.MUL_NO_ZEROS:
            terms = terms.apply(PointwiseMode.BINARY_SELECT, 1, terms)
        count = math.prod(self.x.shape) // math.prod(self.y.shape) if mode is ReductionMode.AVG else 1
        terms.reduce_into(self.y, _KINDS.get(mode, ReduceKind.SUM), count, root=mode is ReductionMode.NORM2)
