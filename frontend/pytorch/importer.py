"""From a graph of ATen operators to a callable that runs as much of it as it can in plans.

    one concrete graph per input shape -> `PASSES` -> regions, between torch's own operators -> plans

What differs between uses, such as inference and the two passes of training, is in the `Policy`.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, GraphModule

from ...ops.ir.graph import Graph as OperationGraph
from ..execution.weight_pool import WeightPool
from . import reports, rewrite
from .concrete import concrete_graph
from .nodes import constants_of
from .partition import cut
from .region import Setting
from .weights import WeightSets

PASSES: tuple[Callable[[Graph], None], ...] = (
    rewrite.keep_first_results,
    rewrite.detach_fillings,
    rewrite.drop_idle_restriding,
    rewrite.drop_copies_for_attention,
)


@dataclass(frozen=True)
class Policy:
    """What the importer may assume of a graph's inputs and outputs, each given by its position."""

    weights: Set[int] = frozenset()
    """Inputs that seldom change. They are read on every call, and the work on them alone is batched."""
    constants: Set[int] = frozenset()
    """Inputs whose values never change. All that follows from them is computed once, and held."""
    unpinned: Set[int] = frozenset()
    """Outputs that need not have the strides that torch gives them."""
    names: Mapping[int, str] = field(default_factory=dict)
    """What messages call the inputs."""
    tune: bool = False
    passes: Sequence[Callable[[Graph, GraphModule], None]] = ()
    """What to do to the graph after `PASSES`. Each may add constants to the module."""
    arrange: Callable[[OperationGraph], OperationGraph] | None = None
    """It gives a region's temporaries other layouts."""
    pool: WeightPool | None = None
    """Through it, plans share the constants that they hold."""


def simplified(module: GraphModule, inputs: Sequence[Any]) -> Graph:
    """The concrete graph for these inputs, after `PASSES`."""
    graph = concrete_graph(module, inputs)
    for simplify in PASSES:
        simplify(graph)
    return graph


class Imported:
    """A graph for one set of input shapes. It takes the graph's inputs as a list."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], policy: Policy) -> None:
        graph = simplified(module, inputs)
        for transform in policy.passes:
            transform(graph, module)
        placeholders = graph.find_nodes(op="placeholder")
        for index, name in policy.names.items():
            placeholders[index].meta["name"] = name
        constants = constants_of(graph, {placeholders[index] for index in policy.constants})
        weights = constants_of(graph, {placeholders[index] for index in (*policy.weights, *policy.constants)})
        setting = Setting(module, constants, weights, policy.tune, policy.arrange, policy.pool)
        self._program, regions, self._placements = cut(graph, setting, policy.unpinned)
        held = {node for region in regions for node in region.held}
        self._held = [index for index, node in enumerate(placeholders) if node in held]
        self._weight_sets = WeightSets()

    def __call__(self, inputs: Sequence[Any]) -> Any:
        reports.note_placements(self._placements)
        return self._program.forward(self._weight_sets.of([inputs[index] for index in self._held]), *inputs)
