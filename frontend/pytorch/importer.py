"""From a graph of ATen operators to a callable that runs as much of it as it can in plans.

    a concrete graph -> `PASSES` -> regions, between torch's own operators -> plans

A graph with a symbolic batch is made concrete for the stand-in batch, and then serves every size. What differs between
uses, such as inference and the two passes of training, is in the `Policy`.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...ops.ir.graph import Graph as OperationGraph
from ...ops.ir.tensor import VECTOR_BYTES
from ...ops.passes.stand_in import STAND_IN
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..planning.batch_plans import NeedsOneBatchSize
from . import free_batch, reports, rewrite
from .concrete import concrete_graph, sizes_of
from .lowering import traced_spec
from .nodes import constants_of
from .partition import cut
from .region import Setting
from .releases import release_points
from .weights import WeightSets

PASSES: tuple[Callable[[Graph], None], ...] = (
    rewrite.keep_first_results,
    rewrite.join_attention,
    rewrite.detach_fillings,
    rewrite.drop_idle_restriding,
    rewrite.narrow_before_joining,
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
    has_any_strides: bool = False
    """Whether the inputs may have other strides than they were traced with, as a forward pass's unpinned outputs do."""
    names: Mapping[int, str] = field(default_factory=dict)
    """What messages call the inputs."""
    tune: bool = False
    passes: Sequence[Callable[[Graph, GraphModule], None]] = ()
    """What to do to the graph after `PASSES`. Each may add constants to the module."""
    arrange: Callable[[OperationGraph], OperationGraph] | None = None
    """It gives a region's temporaries other layouts, or its operations another order."""
    frees_inputs: bool = False
    """Whether nothing else holds the inputs, so that ending a region frees those that it was the last to read."""
    max_shapes: int | None = None
    """The most batch sizes that keep their executors."""
    target: Handle | None = None
    """A GPU to plan for in the place of the graph's own device. The result can then only be saved."""


def simplified(module: GraphModule, inputs: Sequence[Any], has_free_batch: bool = False) -> Graph:
    """The concrete graph for these inputs, or for the stand-in batch, after `PASSES`."""
    sizes = sizes_of(module, inputs)
    if has_free_batch:
        symbol = free_batch.batch_symbol(module.graph)
        sizes.pop(symbol, None)
        free_batch.require_proportion(module.graph, symbol, sizes)
        sizes[symbol] = STAND_IN
    graph = concrete_graph(module, sizes)
    if has_free_batch:
        free_batch.require_room(graph)
    for simplify in PASSES:
        simplify(graph)
    return graph


class Imported:
    """A graph for one set of input shapes, or with a free batch for all its sizes from 2 on.

    It takes the graph's inputs as a list. Raises NeedsOneBatchSize if the batch cannot be free.
    """

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], policy: Policy, has_free_batch: bool = False
    ) -> None:
        graph = simplified(module, inputs, has_free_batch)
        for transform in policy.passes:
            transform(graph, module)
        placeholders = graph.find_nodes(op="placeholder")
        for index, name in policy.names.items():
            placeholders[index].meta["name"] = name
        for node in placeholders if policy.has_any_strides else ():
            node.meta["is_saved"] = True
        sized = set(filter(free_batch.takes_batch_size, graph.nodes)) if has_free_batch else set()
        constants = constants_of(graph, {placeholders[index] for index in policy.constants}, sized)
        weights = constants_of(graph, {placeholders[index] for index in (*policy.weights, *policy.constants)}, sized)
        options = policy.tune, policy.arrange, has_free_batch, policy.target
        breaks = release_points(graph, weights) if policy.frees_inputs else set()
        self.program, self.regions, self._placements = cut(
            graph, Setting(module, constants, weights, *options), policy.unpinned, breaks
        )
        held = {node for region in self.regions for node in region.held}
        self._held = [index for index, node in enumerate(placeholders) if node in held]
        self._weight_sets = WeightSets(policy.max_shapes)
        if has_free_batch:
            given = (pair for pair in zip(placeholders, inputs, strict=True) if isinstance(pair[1], torch.Tensor))
            unaligned = (node for node, x in given if x.storage_offset() * x.itemsize % VECTOR_BYTES)
            self.foresee({node: traced_spec(node)._replace(is_aligned=False) for node in unaligned})

    def foresee(self, known: dict[Node, TensorSpec]) -> None:
        """Settle each region's layouts now. `known` has the inputs whose specs are not those that were traced."""
        faults = []
        for region in self.regions:
            try:
                region.foresee(known)
            except NeedsOneBatchSize as fault:
                faults.append(str(fault))
        if faults:
            raise NeedsOneBatchSize("; ".join(faults))

    def __call__(self, inputs: list[Any], batch: int | None = None) -> Any:
        """It empties the list, so that an input that nothing else holds is freed after its last use."""
        reports.note_placements(self._placements)
        scope = self._weight_sets.of([inputs[index] for index in self._held]).scope(batch)
        inputs[:0] = scope, batch
        return self.program.forward(inputs)
