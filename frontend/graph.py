"""The operation graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from ..layouts import fields
from ..ops.engines import ENGINES
from ..ops.graph import Graph
from ..ops.group import Group
from ..ops.matmul.operation import MatMul
from ..ops.operation import Operation
from ..ops.partition import partition
from ..ops.tensor import Tensor
from .builders.base import Builder
from .engine_config import EngineConfig, choices_for
from .handle import Handle
from .plan import ExecutionPlan
from .tuning import fastest


@dataclass(frozen=True)
class OperationGraph:
    """A valid graph, and the device that it is meant for."""

    handle: Handle
    graph: Graph

    @property
    def ops(self) -> tuple[Operation, ...]:
        """In an order that computes each tensor before it is read."""
        return self.graph.operations

    @property
    def op_count(self) -> int:
        return len(self.ops)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.graph.outputs

    @property
    def tag(self) -> str:
        return self.graph.tag

    @property
    def engine_count(self) -> int:
        """The range of global engine indices. Not every engine serves every graph."""
        return len(ENGINES)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return partition(self.graph)

    def plan(self, tune: bool = False) -> ExecutionPlan:
        """The plan with the best estimate or, with `tune`, the one that measures fastest among those that are right.

        FLOAT products use TF32 if `torch.backends.cudnn.allow_tf32` allows it now, and for a matmul, torch's own
        switch for those does too.
        """
        options = [choices_for(group, self.handle, _torch_allows_tf32(group)) for group in self.groups]
        choices = tuple(
            fastest(group, tuple(candidates), self.handle) if tune else candidates[0]
            for group, candidates in zip(self.groups, options, strict=True)
        )
        return ExecutionPlan(EngineConfig(self.handle, self.graph, choices, self.groups))

    def describe(self) -> str:
        return "\n".join(item.describe() for item in (*self.graph.tensors.values(), *self.ops))  # type: ignore[attr-defined]


def _torch_allows_tf32(group: Group) -> bool:
    backends: Any = torch.backends
    try:
        allowed = backends.cudnn.allow_tf32
    except RuntimeError:  # torch refuses to answer once its newer, per-operator switch has been used
        allowed = backends.cudnn.conv.fp32_precision == "tf32"
    return bool(allowed) and (not isinstance(group.anchor, MatMul) or backends.cuda.matmul.fp32_precision == "tf32")


class OperationGraphBuilder(Builder):
    def set_handle(self, handle: Handle) -> Self:
        return self._set(handle=handle)

    def set_operation_graph(self, operations: Sequence[Operation]) -> Self:
        """The operations, in any order. Their tensors' ids connect them."""
        return self._set(operations=fields.sequence(operations, "the graph's operations"))

    def add_operation(self, operation: Operation) -> Self:
        return self._set(operations=(*self._fields.get("operations", ()), operation))

    def build(self) -> OperationGraph:
        operations = self._fields.get("operations", ())
        for index, operation in enumerate(operations):
            fields.instance(operation, Operation, f"the graph's operation {index}")  # type: ignore[type-abstract]
        return OperationGraph(Handle.of(self._fields.get("handle")), Graph.of(operations))
