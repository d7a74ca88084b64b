"""The operation graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ...layouts import fields
from ...ops.engine.notes import NumericalNote
from ...ops.ir.graph import Graph
from ...ops.ir.operation import Operation
from ...ops.ir.tensor import Tensor
from ...ops.passes.group import Group
from ...ops.registry import ENGINES
from ...ops.runtime.compiler import expect_kernels
from ...ops.selection import fusion_groups, unseen_count
from ..builders.base import Builder
from ..core.handle import Handle
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan
from ..search import tuning
from ..search.fallback import plan_with_fallback
from ..search.options import Options, Reject
from ..storage.choices import decode_with_groups, parse_tag
from ..storage.files import dump_graph, parse_graph


@dataclass(frozen=True)
class OperationGraph:
    """A valid graph, and the device that it is meant for."""

    handle: Handle
    graph: Graph

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.json_representation, self.handle)

    @property
    def ops(self) -> tuple[Operation, ...]:
        """The operations, in an order that computes each tensor before it is read."""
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
        """The fusion groups, in the order in which they run."""
        return fusion_groups(self.graph)

    @cached_property
    def json_representation(self) -> str:
        """What `OperationGraphBuilder.load_from_json` takes. It names no device."""
        return dump_graph(self.graph)

    def plan(
        self,
        tune: bool = False,
        *,
        allow: Iterable[NumericalNote] = (),
        reject: Reject | None = None,
        workspace_limit: int | None = None,
        budget: float | None = None,
    ) -> ExecutionPlan:
        """The plan with the best estimate or, with `tune`, the one that measures fastest among those that are right.

        Configs noted WINOGRAD or FFT are considered only if `allow` has that note. `reject` is asked about each fusion
        group's configs. Tuning stops after `budget` seconds. A config that fails to compile or to fit gives way to the
        next.

        FLOAT products may use TF32 if `torch.backends.cudnn.allow_tf32` allows it now, and for a matmul, torch's own
        switch for those does too.
        """
        expect_kernels(unseen_count(self.groups, self.handle.description), self.handle.description)
        options = Options(self.handle, self.graph, self.groups, allow, reject, workspace_limit)
        return plan_with_fallback(_best_config(options, tune, budget), options)

    def config(
        self,
        tune: bool = False,
        *,
        allow: Iterable[NumericalNote] = (),
        reject: Reject | None = None,
        workspace_limit: int | None = None,
        budget: float | None = None,
    ) -> EngineConfig:
        """The config that `plan` tries first."""
        options = Options(self.handle, self.graph, self.groups, allow, reject, workspace_limit)
        return _best_config(options, tune, budget)

    def config_from_tag(self, tag: str) -> EngineConfig:
        """The config that a plan's or a config's tag names."""
        entries = parse_tag(fields.instance(tag, str, "the tag").removeprefix(self.tag))
        choices, groups = decode_with_groups(entries, self.graph, self.groups, self.handle.description)
        return EngineConfig(self.handle, self.graph, choices, groups)

    def describe(self) -> str:
        return "\n".join(item.describe() for item in (*self.graph.tensors.values(), *self.ops))  # type: ignore[attr-defined]


def _unpickled(text: str, handle: Handle) -> OperationGraph:
    """The graph that a pickle holds as JSON. Pickles name this function."""
    return OperationGraph(handle, parse_graph(text))


def _best_config(options: Options, tune: bool, budget: float | None) -> EngineConfig:
    return tuning.tune(options, budget) if tune else options.config(choices[0] for choices in options.choices)


class OperationGraphBuilder(Builder):
    """Builds an `OperationGraph` from operations, or loads one from JSON. The handle is optional."""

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

    def load_from_json(self, text: str | bytes) -> OperationGraph:
        """In the place of `build`: the graph of a graph's or a plan's `json_representation`."""
        return OperationGraph(Handle.of(self._fields.get("handle")), parse_graph(text))
