"""Cut a concrete graph into regions for tridnn, and a program that calls them between torch's own operators.

Operators run in stages, which take turns between torch and tridnn. Each goes to the earliest stage of its side that has
its inputs, so the regions are as few and as large as they can be. A floating operator has no stage of its own: it is a
view, work on weights alone, or a batch norm that the backward pass applies again. It is repeated where it is needed.
"""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen
from torch.fx.node import map_aggregate

from ...ops.passes.stand_in import STAND_IN, follows_batch
from ...ops.runtime.torch_private import without_dispatch_modes
from . import free_batch
from .joint_operators import normalized
from .lowering import refusal
from .nodes import ancestors, is_operator, is_repeatable, is_view, operator_name, with_strides, writes_input
from .region import Region, Setting
from .releases import PRODUCTS
from .reports import Placement
from .rules import FREE, MOVING, RESAMPLING

aten = torch.ops.aten
_STRIDE_BLIND = ("cat", "constant_pad_nd", "max_pool2d", "copy_", "_foreach_copy_")
_READS_MEMORY = "as_strided reads the memory behind it, which only torch is sure to lay out as in an eager call"


class Cut(NamedTuple):
    """A graph after it has been cut."""

    program: GraphModule
    """It takes a list, and empties it: a `Scope`, the batch size if that is free, and then the graph's inputs."""
    regions: list[Region]
    """In the order in which they run."""
    placements: list[Placement]


class _FromOneList(CodeGen):
    """The first lines of a program. A call with separate arguments would keep them all alive until it returned."""

    def gen_fn_def(self, free_vars: list[str], *_: Any, **__: Any) -> str:
        names = ", ".join(name.partition(":")[0].strip() for name in free_vars)
        return f"def forward(self, arguments):\n    {names} = arguments\n    arguments.clear()"


def cut(graph: Graph, setting: Setting, unpinned_outputs: Set[int], breaks: Set[Node]) -> Cut:
    """No region has products from both before and after one of the `breaks`."""
    varying = [node for node in graph.nodes if node.op == "call_function" and node not in setting.constants]
    with without_dispatch_modes():
        refusals = {node: None if node.target is operator.getitem else refusal(node) for node in varying}
    if setting.has_free_batch:
        refusals = {node: reason or free_batch.refusal(node) for node, reason in refusals.items()}
    eager = _with_eager_strides(graph, refusals)
    refusals |= {node: refusals[node] or _READS_MEMORY for node in eager}
    for node in varying:
        if node.target is operator.getitem:  # it runs on the side that makes its tuple
            refusals[node] = refusals.get(node.all_input_nodes[0], "torch has the tuple")
    taken = [node for node in varying if not refusals[node]]
    floating = _floating(taken, setting.weights)
    ours = set(taken) - floating
    stages, pinned = _stages(graph, ours, floating, breaks), _pinned(graph, set(taken), eager, unpinned_outputs)

    members: dict[tuple[int, torch.device], set[Node]] = defaultdict(set)
    for node in filter(ours.__contains__, varying):
        members[stages[node], node.meta["device"]].add(node)
    regions: dict[int, dict[Region, list[Node]]] = defaultdict(dict)
    for (stage, _), nodes in members.items():
        if outputs := {node: node in pinned for node in sorted(nodes) if _leaves(node, nodes, floating)}:
            regions[stage][Region(outputs, nodes | floating, setting)] = list(outputs)

    theirs = sorted((node for node in graph.nodes if node not in ours), key=stages.__getitem__)
    program = _program(theirs, stages, regions, pinned - eager)
    if setting.has_free_batch:
        _scale_with_batch(program)
    computing = (node for node in varying if is_operator(node) and not (writes_input(node) or "is_seed" in node.meta))
    listed = (node for node in computing if refusals[node] or node.target not in FREE)
    placements = [Placement.of(node, refusals[node]) for node in listed]
    in_order = [region for stage in sorted(regions) for region in regions[stage]]
    return Cut(GraphModule(setting.module, program), in_order, placements)


def _with_eager_strides(graph: Graph, refusals: Mapping[Node, str | None]) -> set[Node]:
    """The operators on the way to an `as_strided` from any whose traced strides may not be those of an eager call."""
    readers = [node for node in refusals if operator_name(node).startswith("as_strided")]
    found = set()
    for node in ancestors(readers, refusals.__contains__):
        is_unsure = refusals[node] or node.target in MOVING or node.target in RESAMPLING
        if is_unsure or any(source in found for source in node.all_input_nodes):
            found.add(node)
    return found


def _floating(taken: Sequence[Node], weights: Set[Node]) -> set[Node]:
    """The views, and the work on weights that torch never needs. A plan makes its own results' copies for torch."""
    is_ours: dict[Node, bool] = {}  # whether a result's memory is written by a plan
    for node in taken:
        is_ours[node] = node.target not in FREE or is_ours.get(node.all_input_nodes[0], False)
    floating, hidden = set(), set()  # torch needs none of the hidden
    for node in reversed(taken):
        is_hidden = all(user in hidden or (user in is_ours and user not in floating) for user in node.users)
        is_our_copy = node.target is aten.clone.default and is_ours[node] and not is_hidden
        is_our_result = node.target is operator.getitem and node.all_input_nodes[0].target not in FREE
        is_repeated = node.target in FREE or node.target is normalized
        if (is_repeated and not (is_our_copy or is_our_result)) or (is_hidden and node in weights):
            floating.add(node)
        if is_hidden:
            hidden.add(node)
    return floating


def _stages(graph: Graph, ours: Set[Node], floating: Set[Node], breaks: Set[Node]) -> dict[Node, int]:
    """Even for torch, and odd for tridnn. Floating nodes have their input's, and torch runs them after its regions."""
    stages: dict[Node, int] = {}
    ordered = earliest = 0
    for node in graph.nodes:
        if node in breaks:
            earliest = max(stages.values()) + 1
        stage = max((stages[source] for source in node.all_input_nodes), default=0)
        if node in ours:
            is_held_back = stage == 0 or node.target in PRODUCTS  # the rest may fuse with what it follows
            stage = max(stage, earliest if is_held_back else 0) | 1
        elif node not in floating:
            stage += stage % 2
            if node.op == "output" or (node.op == "call_function" and not is_repeatable(node)):
                stage = ordered = max(stage, ordered)  # random numbers, for one, are drawn in the model's order
        stages[node] = stage
    last = max(stages.values()) + 1
    for node in graph.nodes:
        if node.op == "output" or writes_input(node):  # after all that read the old values
            stages[node] = last
    return stages


def _leaves(node: Node, region: Set[Node], floating: Set[Node]) -> bool:
    """Whether anything outside a region reads one of its results."""
    seen, pending = set(), list(node.users)
    while pending:
        user = pending.pop()
        if user not in floating and user not in region:
            return True
        if user in floating and user not in seen:
            seen.add(user)
            pending += user.users
    return False


def _pinned(graph: Graph, taken: Set[Node], eager: Set[Node], unpinned_outputs: Set[int]) -> set[Node]:
    """The results whose strides someone may rely on: the caller, or an operator such as `as_strided` or attention.

    All others stay as their kernels leave them, which for images means channels-last.
    """
    pinned = set()
    for node in graph.nodes:
        is_blind = node in taken or (_takes_any_strides(node) and node not in eager)
        sources = [] if is_blind else node.all_input_nodes
        if node.op == "output":
            results = enumerate(node.args[0])
            sources = [y for index, y in results if isinstance(y, Node) and index not in unpinned_outputs]
        for source in sources:
            while is_view(source):
                source = source.all_input_nodes[0]
            pinned.add(source)
    return pinned


def _takes_any_strides(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or node.target in FREE or operator_name(node) in _STRIDE_BLIND


def _program(
    nodes: Sequence[Node],
    stages: Mapping[Node, int],
    regions: Mapping[int, Mapping[Region, Sequence[Node]]],
    pinned: Set[Node],
) -> Graph:
    """torch's nodes, with each stage's regions called before the first node that may need them."""
    program, waiting = Graph(), sorted(regions)
    program.set_codegen(_FromOneList())
    copies: dict[Node, Node] = {}
    scope, _ = program.placeholder("scope"), program.placeholder("batch_size")
    for node in nodes:
        while waiting and waiting[0] <= stages[node]:
            for region, outputs in regions[waiting.pop(0)].items():
                held, inputs = ([copies[source] for source in part] for part in (region.held, region.inputs))
                results = program.call_function(region, (scope, held, *inputs))
                copies |= {y: program.call_function(operator.getitem, (results, i)) for i, y in enumerate(outputs)}
        if not all(source in copies for source in node.all_input_nodes):
            continue  # a view of what never leaves its region
        copies[node] = program.node_copy(node, copies.__getitem__)
        example = node.meta.get("example")
        if node.target in (aten.view.default, aten._unsafe_view.default):
            copies[node].target = aten.reshape.default  # its input may not have the strides that it was traced with
        elif (
            node in pinned
            and isinstance(example, torch.Tensor)
            and (node.op == "call_function" or "is_saved" in node.meta)
        ):
            copies[node] = program.call_function(with_strides, (copies[node], example.stride()))
    program.eliminate_dead_code()
    return program


def _scale_with_batch(program: Graph) -> None:
    """Put multiples of the program's batch size in the place of those of the stand-in's."""
    batch = program.find_nodes(op="placeholder")[1]

    def scaled(value: Any) -> Any:
        return program.call_function(operator.mul, (batch, value // STAND_IN)) if follows_batch(value) else value

    for node in list(program.nodes):
        with program.inserting_before(node):
            node.args, node.kwargs = map_aggregate((node.args, dict(node.kwargs)), scaled)
