"""A part of torch's graph that runs as one plan."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...layouts import Layout
from ...ops.ir.graph import Graph
from ...ops.ir.tensor import VECTOR_BYTES
from ...ops.runtime.torch_private import assert_on_device, tensor_guard
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..execution.binding import address_of
from ..execution.plan import ExecutionPlan
from ..execution.weight_pool import WeightPool
from ..planning.graph import OperationGraph
from ..search.options import torch_allows_tf32
from ..symbolic.symbol import Symbol
from . import reports
from .lowering import declared, lowered, spec_of, traced_spec
from .nodes import ancestors, evaluate, tensor_name, with_strides
from .values import Result, Value, ViewBuilder
from .weights import WeightSet, refuse_to_plan_in_capture


class Setting(NamedTuple):
    """What all the regions of one graph share."""

    module: torch.nn.Module
    constants: Set[Node]
    """The nodes whose values never change. torch computes them once, and plans hold them."""
    weights: Set[Node]
    """The nodes whose values seldom change, the constants among them."""
    tune: bool
    arrange: Callable[[Graph], Graph] | None
    pool: WeightPool | None


class _Lowered(NamedTuple):
    """A region's plan for one layout of its inputs, and how to bind it."""

    plan: ExecutionPlan
    input_ids: tuple[int, ...]
    input_positions: tuple[int, ...]
    """For each id, the input that it is a view of."""
    constants: Mapping[int, tuple[Node, TensorSpec]]
    outputs: Mapping[int, TensorSpec]
    """As torch gets them. The plan may write the same memory through another shape."""
    requirements: Mapping[int, str]
    """Outputs that must be true, with the message for when one is not."""


class _Recent(NamedTuple):
    """The last call's plan, with a fast test that the next call's inputs are laid out alike."""

    guard: Callable[..., bool]
    allows_tf32: bool
    lowered: _Lowered


class Region:
    """Operators that run as one plan, which is made for each layout of the inputs and each set of frozen weights."""

    __name__ = "region"  # for torch.fx

    def __init__(self, outputs: Mapping[Node, bool], members: Collection[Node], setting: Setting) -> None:
        """`outputs` says of each result whether it must have the strides that torch gave it."""
        self._outputs, self._setting = outputs, setting
        self._nodes = ancestors(outputs, members.__contains__)
        sources = dict.fromkeys(s for node in self._nodes for s in node.all_input_nodes if s not in self._nodes)
        self.inputs = [node for node in sources if node not in setting.constants]
        needed = ancestors((node for node in sources if node in setting.constants), lambda node: True)
        self.held = [node for node in needed if node.op == "placeholder"]
        """The graph's inputs that its constants are computed from."""
        self._device = next(iter(outputs)).meta["device"]
        self._lowered: dict[object, _Lowered] = {}
        self._recent: _Recent | None = None

    def __call__(
        self, weight_set: WeightSet, held: Sequence[torch.Tensor], *inputs: torch.Tensor
    ) -> list[torch.Tensor]:
        recent = self._recent
        if recent and recent.allows_tf32 == torch_allows_tf32() and recent.guard(*inputs) and _are_aligned(inputs):
            found = recent.lowered
        else:
            inputs = tuple(tensor.resolve_neg() for tensor in inputs)
            found = self._lowered_for(inputs)
        plan = weight_set.plan(id(found), self._device, lambda: self._prepare(found, held))
        reports.note_plan(plan)

        data = dict(zip(found.input_ids, map(inputs.__getitem__, found.input_positions), strict=True))
        for uid, spec in found.outputs.items():
            data[uid] = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=self._device)
        for uid in found.requirements:
            data[uid] = torch.empty(1, dtype=torch.bool, device=self._device)
        plan.executor.run(data)
        for uid, message in found.requirements.items():
            if self._device.type == "cuda":  # as torch's own kernels do, so that nothing waits
                assert_on_device(data[uid], message)
            elif not data[uid]:
                raise IndexError(message)
        return [data[uid] for uid in found.outputs]

    def _lowered_for(self, inputs: Sequence[torch.Tensor]) -> _Lowered:
        """After every check that the plan's executor relies on."""
        specs = []
        for node, tensor in zip(self.inputs, inputs, strict=True):
            specs.append(TensorSpec.of(tensor, node.name))
            address_of(tensor, node.name)
        key = tuple(specs), torch_allows_tf32()
        if key not in self._lowered:
            refuse_to_plan_in_capture(self._device)
            self._lowered.setdefault(key, self._lower(specs))
        guard = tensor_guard(inputs) if all(spec.is_aligned for spec in specs) else None
        self._recent = None if guard is None else _Recent(guard, key[1], self._lowered[key])
        return self._lowered[key]

    def _lower(self, specs: Sequence[TensorSpec]) -> _Lowered:
        builder, given = ViewBuilder(Handle(self._device)), dict(zip(self.inputs, specs, strict=True))
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Result:
            if node not in values:
                spec = given.get(node) or traced_spec(node)
                values[node] = declared(builder, node, spec, is_weight=node in self._setting.weights)
            return values[node]

        outputs: dict[int, TensorSpec] = {}
        for node in self._nodes:
            value = lowered(node, builder, value_of)
            if isinstance(value, Value) and len(node.users) > 1:
                value = value.rounded()
            if isinstance(value, Value) and node in self._outputs:
                y, outputs[y.id] = _stored(value, node, self._outputs[node])
                if value.is_computed and _is_laid_out_as(y, outputs[y.id], value):  # so that it is stored once
                    value = replace(value, base=y)
            values[node] = value
        graph = builder.build()
        if self._setting.arrange:
            graph = OperationGraph(graph.handle, self._setting.arrange(graph.graph))
        sources = {tensor.id: builder.sources[tensor.id] for tensor in graph.inputs}
        positions = {node: position for position, node in enumerate(self.inputs)}
        inputs = {uid: positions[node] for uid, (node, _) in sources.items() if node in given}
        constants = {uid: source for uid, source in sources.items() if uid not in inputs}
        plan = graph.plan(self._setting.tune)
        return _Lowered(plan, tuple(inputs), tuple(inputs.values()), constants, outputs, builder.requirements)

    def _prepare(self, found: _Lowered, held: Sequence[torch.Tensor]) -> ExecutionPlan:
        if not found.constants:
            return found.plan
        known: dict[Node, Any] = dict(zip(self.held, held, strict=True))

        def data(node: Node, spec: TensorSpec) -> torch.Tensor:
            value = with_strides(evaluate(node, known, self._setting.module).resolve_neg(), traced_spec(node).stride)
            return value.as_strided(spec.shape, spec.stride)

        with torch.no_grad():
            constants = {uid: data(*source) for uid, source in found.constants.items()}
            return found.plan.prepare(constants, self._setting.pool)


def _are_aligned(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether each has memory, and starts on a boundary for full-width loads."""
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    return all(addresses) and functools.reduce(operator.or_, addresses, 0) % VECTOR_BYTES == 0


def _is_laid_out_as(output: Symbol, spec: TensorSpec, value: Value) -> bool:
    """Whether an output has the memory of a value's base, with the same view of it for torch."""
    is_same_view = Layout.strided(spec.shape, spec.stride) == Layout.strided(value.shape, value.view.stride())
    return is_same_view and output.tensor.layout == value.base.tensor.layout


def _stored(value: Value, node: Node, is_pinned: bool) -> tuple[Symbol, TensorSpec]:
    """Add an output. Where it can, the base is stored straight into the memory of the view that torch gets."""
    wanted = node.meta["example"] if is_pinned else torch.empty_like(value.view)
    view = value.in_base_coordinates(wanted) if value.is_computed else None
    if view is None:
        y = value.symbol.output(stride=wanted.stride() or (1,), name=tensor_name(node))
    else:
        y = value.rounded().base.output(stride=view.stride(), name=tensor_name(node))
    return y, spec_of(wanted)
