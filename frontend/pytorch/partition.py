"""Cut a concrete graph into regions for tridnn, and a program that calls them between torch's own operators.

Operators run in stages, which take turns between torch and tridnn. Each goes to the earliest stage of its side that has
its inputs, so the regions are as few and as large as they can be.
"""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .nodes import is_operator, is_repeatable, is_view, operator_name
from .region import Region, refusal
from .reports import Placement
from .rules import FREE

aten = torch.ops.aten
_STRIDE_BLIND = (
    "cat",
    "slice",
    "select",
    "split",
    "split_with_sizes",
    "constant_pad_nd",
    "_unsafe_index",
    "max_pool2d",
)


class Cut(NamedTuple):
    program: GraphModule
    """It takes a `WeightSet`, and then the graph's inputs."""
    regions: list[Region]
    placements: list[Placement]


def cut(module: GraphModule, graph: Graph, constants: Set[Node], tune: bool) -> Cut:
    varying = [node for node in graph.nodes if node.op == "call_function" and node not in constants]
    refusals = {node: refusal(node) for node in varying}
    free = {node for node in varying if node.target in FREE and not refusals[node]}
    ours = {node for node in varying if not refusals[node]} - free
    stages, pinned = _stages(graph, ours, free), _pinned(graph, ours)

    members: dict[tuple[int, torch.device], set[Node]] = defaultdict(set)
    for node in filter(ours.__contains__, varying):
        members[stages[node], node.meta["device"]].add(node)
    regions: dict[int, dict[Region, list[Node]]] = defaultdict(dict)
    for (stage, _), nodes in members.items():
        if outputs := {node: node in pinned for node in sorted(nodes) if _leaves(node, nodes, free)}:
            regions[stage][Region(module, outputs, nodes | free, constants, tune)] = list(outputs)

    theirs = [node for node in graph.nodes if node not in ours]
    program = _program(sorted(theirs, key=stages.__getitem__), stages, regions, pinned)
    placements = [Placement.of(node, refusals[node]) for node in varying if is_operator(node) and node not in free]
    return Cut(GraphModule(module, program), [region for found in regions.values() for region in found], placements)


def _stages(graph: Graph, ours: Set[Node], free: Set[Node]) -> dict[Node, int]:
    """Even for torch, and odd for tridnn. Free nodes have their input's, and torch runs them after its regions."""
    stages, ordered = dict[Node, int](), 0
    for node in graph.nodes:
        stage = max((stages[source] for source in node.all_input_nodes), default=0)
        if node in ours:
            stage |= 1
        elif node not in free:
            stage += stage % 2
            if node.op == "output" or (node.op == "call_function" and not is_repeatable(node)):
                stage = ordered = max(stage, ordered)  # random numbers, for one, are drawn in the model's order
        stages[node] = stage
    stages[graph.output_node()] = max(stages.values()) + 1
    return stages


def _leaves(node: Node, region: Set[Node], free: Set[Node]) -> bool:
    """Whether anything outside a region reads one of its results."""
    return any(_leaves(user, region, free) if user in free else user not in region for user in node.users)


def _pinned(graph: Graph, ours: Set[Node]) -> set[Node]:
    """The results whose strides someone may rely on: the caller, or an operator such as `as_strided` or attention.

    All others stay as their kernels leave them, which for images means channels-last.
    """
    pinned = set()
    for node in graph.nodes:
        if not (node in ours or _takes_any_strides(node)):
            for source in node.all_input_nodes:
                while is_view(source):
                    source = source.all_input_nodes[0]
                pinned.add(source)
    return pinned


def _takes_any_strides(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or node.target in (*FREE, operator.getitem) or operator_name(node) in _STRIDE_BLIND


def _program(
    nodes: Sequence[Node],
    stages: Mapping[Node, int],
    regions: Mapping[int, Mapping[Region, Sequence[Node]]],
    pinned: Set[Node],
) -> Graph:
    program, copies, waiting = Graph(), dict[Node, Node](), sorted(regions)
    held = program.placeholder("held_weights")
    for node in nodes:
        while waiting and waiting[0] <= stages[node]:
            for region, outputs in regions[waiting.pop(0)].items():
                weights, inputs = ([copies[source] for source in part] for part in (region.weights, region.inputs))
                results = program.call_function(region, (held, weights, *inputs))
                copies |= {y: program.call_function(operator.getitem, (results, i)) for i, y in enumerate(outputs)}
        if not all(source in copies for source in node.all_input_nodes):
            continue  # a view of what never leaves its region
        copies[node] = program.node_copy(node, copies.__getitem__)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            copies[node].target = aten.reshape.default  # its input may not have the strides that it was traced with
        elif node in pinned and node.op == "call_function" and "example" in node.meta:
            copies[node] = program.call_function(_with_strides, (copies[node], node.meta["example"].stride()))
    program.eliminate_dead_code()
    return program


def _with_strides(tensor: torch.Tensor, strides: tuple[Any, ...]) -> torch.Tensor:
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
