"""The pointwise operation: broadcasting, the types that its values pass through, and its meaning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert, promote
from .operation import Operation, OperationType, Reader
from .pointwise_descriptor import PointwiseDesc
from .pointwise_modes import RULES, Kind, PointwiseMode, Rule
from .tensor import Tensor
from .vector_hints import broadcast_hint

_ACCUMULATOR_ID = -(2**62)  # it lives in registers, so one id serves every kernel


def broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The shape that these shapes broadcast to, or None if they differ in rank or do not broadcast."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    extents = list(zip(*shapes, strict=True))
    if any(len(set(axis) - {1}) > 1 for axis in extents):
        return None
    return tuple(map(max, extents))


@dataclass(frozen=True)
class Pointwise(Operation):
    """y = f(alpha * x, alpha2 * b, t). In a backward mode b is dy and y is dx. An operand scaled by 0 is not read."""

    type = OperationType.POINTWISE
    written = ("y",)

    desc: PointwiseDesc
    x: Tensor
    y: Tensor
    b: Tensor | None = None
    t: Tensor | None = None
    alpha: float = 1.0
    alpha2: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        second = "set_dy_desc" if self.desc.mode.is_backward else "set_b_desc"
        for position, (setter, operand) in enumerate([(second, self.b), ("set_t_desc", self.t)], start=2):
            if (operand is None) == (position <= self.rule.arity):
                fault = "is missing" if operand is None else "does not apply"
                raise self.refuse(f"the mode takes {self.rule.arity} input(s), so {setter} {fault}")
        shape = broadcast_shape([tensor.shape for tensor in self.inputs])
        if shape is None:
            given = " and ".join(f"{list(tensor.shape)} ({tensor.name})" for tensor in self.inputs)
            hint = broadcast_hint(self.inputs)
            raise self.refuse(f"dims {given} do not broadcast; expected one rank, and each axis equal or 1{hint}")
        self.require_shape("y", shape)
        if self.desc.mode is PointwiseMode.GEN_INDEX and self.desc.axis >= len(shape):
            raise self.refuse(f"axis is {self.desc.axis}, expected 0 to {len(shape) - 1}")

    @classmethod
    def copy(cls, source: Tensor, destination: Tensor) -> "Pointwise":
        """A change of layout or type that rounds only once, to the destination."""
        return cls(PointwiseDesc(PointwiseMode.IDENTITY, source.data_type), source, destination)

    @classmethod
    def blend(cls, accumulator: DataType, y: Tensor, alpha: float = 1.0, beta: float = 0.0) -> "Pointwise":
        """y = alpha * x + beta * y, where x is a kernel's accumulator. With beta 0, y is not read."""
        result = Tensor.scratch(_ACCUMULATOR_ID, y.shape, accumulator)
        if alpha == 1 and beta == 0:
            return cls.copy(result, y)
        wide = result.data_type is DataType.DOUBLE or y.data_type in (DataType.DOUBLE, DataType.INT32, DataType.INT64)
        compute_type = DataType.DOUBLE if wide else DataType.FLOAT
        if beta == 0:
            return cls(PointwiseDesc(PointwiseMode.IDENTITY, compute_type), result, y, alpha=alpha)
        return cls(PointwiseDesc(PointwiseMode.ADD, compute_type), result, y, b=y, alpha=alpha, alpha2=beta)

    @property
    def tag(self) -> str:
        return self.desc.mode.name

    @property
    def rule(self) -> Rule:
        return RULES[self.desc.mode]

    @property
    def is_copy(self) -> bool:
        return self.desc.mode is PointwiseMode.IDENTITY and self.alpha == 1

    @property
    def keeps_bits(self) -> bool:
        """Whether it is a copy that changes no type."""
        return self.is_copy and self.x.data_type is self.compute_type is self.y.data_type

    @property
    def scaled_operands(self) -> dict[str, tuple[Tensor, float]]:
        """The numeric operands and their factors, by port. The selector t is a truth value and is not among them."""
        operands = {"x": (self.x, self.alpha)}
        if self.b:
            operands["b"] = (self.b, self.alpha2)
        return operands

    @property
    def operands_read(self) -> tuple[Tensor, ...]:
        """The inputs whose values matter."""
        if self.desc.mode is PointwiseMode.GEN_INDEX:
            return ()
        read = [tensor for tensor, factor in self.scaled_operands.values() if factor]
        if self.t:
            read.append(self.t)
        return tuple(read)

    @property
    def compute_type(self) -> DataType:
        """What the operands are rounded to. Callers say BOOLEAN for comparisons, and mean the operands' own type."""
        if self.desc.compute_type is DataType.BOOLEAN:
            return promote(*(tensor.data_type for tensor, _ in self.scaled_operands.values()))
        return self.desc.compute_type

    @property
    def working_type(self) -> DataType:
        """The register type in which the function is applied. A plain copy needs none."""
        if self.is_copy:
            return self.compute_type
        needs_reals = self.rule.kind is Kind.REAL or any(factor != 1 for _, factor in self.scaled_operands.values())
        return DataType.DOUBLE if needs_reals and not self.compute_type.is_float else self.compute_type.register_type

    @property
    def result_type(self) -> DataType:
        """What the result is rounded to on its way to y's type."""
        return DataType.BOOLEAN if self.rule.kind is Kind.PREDICATE else self.compute_type

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        if self.desc.mode is PointwiseMode.GEN_INDEX:
            return (self.rule.host(self.desc, read(self.x)),)
        operands = []
        for tensor, factor in self.scaled_operands.values():
            value = convert(convert(read(tensor), self.compute_type), self.working_type)
            if factor == 0:
                value = torch.zeros_like(value)
            elif factor != 1:
                value = value * factor
            operands.append(value)
        if self.t:
            operands.append(convert(read(self.t), DataType.BOOLEAN))
        return (convert(self.rule.host(self.desc, *operands), self.result_type),)
