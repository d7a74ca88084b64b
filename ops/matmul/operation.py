"""The matrix product: its checks and its meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ..engine.protocol import Declined
from ..gemm.operand_types import host_operands, host_sums, operand_type
from ..gemm.problem import ChannelProduct, ConvAxis, ImplicitGemmProblem
from ..ir.operation import OperationType, Reader
from ..ir.pointwise import Pointwise, broadcast_shape
from ..ir.tensor import Tensor
from ..passes.group import Group


@dataclass(frozen=True)
class MatMulDesc:
    """A matrix product's compute type."""

    compute_type: DataType = DataType.FLOAT

    def describe(self) -> str:
        return f"matmul in {self.compute_type}"


def product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """The shape of a @ b. Raises if the two do not fit."""
    given = f"a ({a.name}) has dim {list(a.shape)} and b ({b.name}) has dim {list(b.shape)}"
    if len(a.shape) != len(b.shape) or len(a.shape) < 2:
        raise BadParamError(f"{given}, expected [..., M, K] and [..., K, N] of one rank")
    if a.shape[-1] != b.shape[-2]:
        raise BadParamError(f"{given}, expected a's {a.shape[-1]} columns to equal b's {b.shape[-2]} rows")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    if batch is None:
        raise BadParamError(f"{given}, whose batch axes do not broadcast")
    return (*batch, a.shape[-2], b.shape[-1])


@dataclass(frozen=True)
class MatMul(ChannelProduct):
    """c = a @ b. Batch axes of size 1 broadcast, and a transpose is a matter of strides."""

    type = OperationType.MATMUL
    written = ("c",)
    prologue_ports = ("a", "b")
    label = "matmul"

    desc: MatMulDesc
    a: Tensor
    b: Tensor
    c: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.naming_errors():
            expected = product_shape(self.a, self.b)
            operand_type(self.a, self.b, self.desc.compute_type)  # raises for types that do not go together
        self.require_shape("c", expected)

    @property
    def tag(self) -> str:
        return "Matmul"

    @property
    def operand_type(self) -> DataType:
        return operand_type(self.a, self.b, self.desc.compute_type)

    @cached_property
    def blend(self) -> Pointwise:
        return Pointwise.blend(self.operand_type.register_type, self.c)

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        rank = len(self.c.shape)
        return range(rank - 2), [rank - 2], [rank - 1]

    def free_axes(self, port: str) -> Sequence[int]:
        return range(len(self.c.shape) - (2 if port == "b" else 1))

    def gemm_problem(self, group: Group) -> ImplicitGemmProblem:
        batch, rows, columns = self.bands
        is_batched = math.prod(self.b.shape[:-2]) > 1
        if is_batched and self.a.shape[:-2] != self.b.shape[:-2]:
            raise Declined(f"it takes one b in all, or one for each a, and {self.a.name} and {self.b.name} broadcast")
        a, b = group.behind_views(self.a), group.behind_views(self.b)
        for operand in (a, b):
            if is_batched and any(factor.stride == 0 for factor in operand.layout.factors):
                raise Declined(f"{operand.name} has a stride of 0, and a copy for TMA would hold every repeat")
        images, pixels = ConvAxis.identity(math.prod(self.a.shape[:-2])), ConvAxis.identity(self.a.shape[-2])
        return ImplicitGemmProblem(
            a,
            b,
            self.blend,
            self.operand_type,
            x_axes=[batch, [], [], rows, columns],
            w_axes=[batch, columns, rows],
            conv_axes=(images, ConvAxis(), ConvAxis(), pixels),
            w_per_image=is_batched,
        )

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        a, b = host_operands(self.operand_type, read(self.a), read(self.b))
        return (host_sums(a @ b, self.operand_type),)
