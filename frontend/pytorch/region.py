"""A part of torch's graph that runs as one plan."""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...layouts import Layout
from ...ops.ir.graph import Graph
from ...ops.runtime.torch_private import without_dispatch_modes
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..execution.binding import address_of
from ..planning.batch_plans import Plans
from ..planning.graph import OperationGraph
from ..symbolic.symbol import Symbol
from .lowering import declared, lowered, spec_of, traced_spec
from .nodes import ancestors, evaluate, tensor_name, with_strides
from .runner import Lowered, Ports, Runner
from .values import Result, Value, ViewBuilder
from .weights import refuse_to_plan_in_capture


class Setting(NamedTuple):
    """What all the regions of one graph share."""

    module: torch.nn.Module
    constants: Set[Node]
    """The nodes whose values never change. torch computes them once, and plans hold them."""
    weights: Set[Node]
    """The nodes whose values seldom change, the constants among them."""
    tune: bool
    arrange: Callable[[Graph], Graph] | None
    has_free_batch: bool
    """Whether the graph is that of the stand-in batch."""
    target: Handle | None


@dataclass(frozen=True, eq=False)
class _Lowered(Lowered):
    """With the node that gives each constant, and the view of it that the programs take."""

    sources: Mapping[int, tuple[Node, TensorSpec]]


class Region(Runner):
    """Operators that run as one plan, which is made for each layout of the inputs and each set of frozen weights."""

    def __init__(self, outputs: Mapping[Node, bool], members: Collection[Node], setting: Setting) -> None:
        """`outputs` says of each result whether it must have the strides that torch gave it."""
        super().__init__(next(iter(outputs)).meta["device"])
        self._outputs, self._setting = outputs, setting
        self._nodes = ancestors(outputs, members.__contains__)
        sources = dict.fromkeys(s for node in self._nodes for s in node.all_input_nodes if s not in self._nodes)
        self.inputs = [node for node in sources if node not in setting.constants]
        needed = ancestors((node for node in sources if node in setting.constants), lambda node: True)
        self.held = [node for node in needed if node.op == "placeholder"]
        """The graph's inputs that its constants are computed from."""
        self._lowered: dict[tuple[TensorSpec, ...], Lowered] = {}
        self.foreseen: Lowered | None = None

    def foresee(self, known: dict[Node, TensorSpec]) -> None:
        """Settle for one layout before any call: that in `known`, or else as traced. The outputs' join `known`."""
        with without_dispatch_modes():
            self.foreseen = self._lower(tuple(known.get(node) or traced_spec(node) for node in self.inputs))
        known.update(zip(self._outputs, self.foreseen.ports.outputs.values(), strict=True))

    def lowered_for(self, specs: tuple[TensorSpec, ...]) -> Lowered:
        if self.foreseen:
            return self.foreseen
        if specs not in self._lowered:
            refuse_to_plan_in_capture(self.device)
            with without_dispatch_modes():
                self._lowered.setdefault(specs, self._lower(specs))
        return self._lowered[specs]

    def constants(self, lowered: Lowered, held: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        assert isinstance(lowered, _Lowered)
        known: dict[Node, Any] = dict(zip(self.held, held, strict=True))

        def copy(node: Node, spec: TensorSpec) -> torch.Tensor:
            value = with_strides(evaluate(node, known, self._setting.module).resolve_neg(), traced_spec(node).stride)
            address_of(value, tensor_name(node))
            return value.detach().as_strided((Layout.strided(spec.shape, spec.stride).span,), (1,)).clone()

        with torch.no_grad():
            return {uid: copy(*source) for uid, source in lowered.sources.items()}

    def input_name(self, position: int) -> str:
        return self.inputs[position].name

    def _lower(self, specs: tuple[TensorSpec, ...]) -> _Lowered:
        builder = ViewBuilder(self._setting.target or Handle(self.device))
        given = dict(zip(self.inputs, specs, strict=True))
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
        ports = Ports(specs, inputs, frozenset(constants), outputs, builder.requirements)
        return _Lowered(ports, Plans(graph, self._setting.tune, self._setting.has_free_batch), constants)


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
