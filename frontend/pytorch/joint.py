"""Prepare the joint graph of a training step, and cut it into its forward and its backward pass.

What one pass saves for the other is settled here, so these rewrites see both. torch's own partitioner then saves the
fewest bytes that it can, within what is marked to be computed again. The nodes still have their traced values, whose
sizes may be symbolic.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...layouts.errors import Error
from ...ops.runtime.torch_private import min_cut_partition
from ..core.handle import Handle
from .attention import SEEDS, Operands
from .fusion import each_axis
from .joint_operators import dropout_mask, max_pool_backward, max_pool_with_positions, normalized, position_type
from .nodes import conversion_growth, is_view, named_arguments, writes_input
from .rewrite import ATTENTION_KERNELS, attention_arguments

aten = torch.ops.aten
_TRAINING_NORMS = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
_POOLINGS = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d_with_indices_backward.default,
}
_ADAPTIVE_POOLINGS = {
    aten.adaptive_max_pool2d.default: aten.max_pool2d_with_indices.default,
    aten.adaptive_max_pool3d.default: aten.max_pool3d_with_indices.default,
}
_ALIASES = (aten.detach.default, aten.alias.default, aten.clone.default)
_WHOLE_VIEWS = (
    *(aten.detach.default, aten.alias.default, aten.view.default, aten._unsafe_view.default, aten.expand.default),
    *(aten.permute.default, aten.t.default, aten.transpose.int, aten.unsqueeze.default, aten.squeeze.dim),
)
_SLOPES = [
    getattr(aten, f"{name}_backward").default
    for name in ("threshold", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "silu", "gelu", "mish")
]
_INHERITED = ("nn_module_stack", "fwd_nn_module_stack", "recompute", "ac_graph_id", "partitioner_tag", "seq_nr")


def forward_and_backward(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`.

    Of the backward pass's inputs, the weights and the norms' statistics have "is_weight" in their `meta`.
    """
    graph = joint.graph
    if _has_kernels(graph):
        seeds = _Seeds(graph)
        _own_dropout(graph, seeds)
        _own_attention(graph, seeds)
        _fix_adaptive_windows(graph)
        _own_max_pooling(graph)
        _drop_unread_statistics(graph)
        _normalize_again(graph)
        graph.eliminate_dead_code()
        _repeat_what_is_free(graph, options.get("static_lifetime_input_indices") or ())
        joint.recompile()
    return min_cut_partition(joint, inputs, **options)


def _has_kernels(graph: Graph) -> bool:
    """Whether tridnn runs on all the devices of a graph's inputs."""
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    try:
        for device in {x.device for x in values if isinstance(x, Tensor)}:
            Handle(device).describe()
    except Error:
        return False
    return True


def _inserted(before: Node, target: Any, arguments: Sequence[Any], value: Any) -> Node:
    """A new call with this traced value. It belongs to the same layer and checkpoint as the node that it precedes."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(arguments))
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta} | {"val": value}
    return node


def _shape(x: Node, before: Node) -> list[Any]:
    """The extents of x, with a node for each that is symbolic."""
    sizes = enumerate(x.meta["val"].shape)
    return [
        size if isinstance(size, int) else _inserted(before, aten.sym_size.int, (x, axis), size) for axis, size in sizes
    ]


def _results(node: Node) -> dict[int, Node]:
    """The `getitem`s of a call that are read, by position."""
    return {user.args[1]: user for user in node.users if user.users}  # type: ignore[misc]


def _behind_aliases(node: Node) -> Node:
    while node.target in _ALIASES:
        node = node.all_input_nodes[0]
    return node


def _readers(node: Node) -> Iterator[Node]:
    """The calls that read a result, also through its aliases."""
    for user in node.users:
        yield from _readers(user) if user.target in _ALIASES else [user]


class _Seeds:
    """torch draws one seed for each call of a graph and each device. Each use of it has an offset of its own."""

    def __init__(self, graph: Graph) -> None:
        self._first = next(node for node in graph.nodes if node.op != "placeholder")
        self._seeds: dict[torch.device, Node] = {}
        self._offsets = itertools.count()

    def next_for(self, x: Tensor) -> tuple[Node, int]:
        if x.device not in self._seeds:
            seed = _inserted(self._first, aten.randint.default, (SEEDS, [1]), x.new_empty(1, dtype=torch.int64))
            seed.kwargs, seed.meta = {"device": x.device}, {"val": seed.meta["val"], "is_seed": True}
            self._first = self._seeds[x.device] = seed
        return self._seeds[x.device], next(self._offsets)


def _own_dropout(graph: Graph, seeds: _Seeds) -> None:
    """Make each mask a function of a seed, so that plans can draw it, and a checkpoint can draw it again."""

    def mask_like(x: Node, probability: float, before: Node) -> Node:
        arguments = _shape(x, before), *seeds.next_for(x.meta["val"]), probability
        return _inserted(before, dropout_mask, arguments, torch.empty_like(x.meta["val"], dtype=torch.bool))

    for node in graph.find_nodes(op="call_function", target=aten.bernoulli.p):
        x, probability = node.all_input_nodes[0], named_arguments(node)["p"]
        if isinstance(probability, float) and node.kwargs.get("generator") is None:
            node.args, node.kwargs = (mask_like(x, probability, node),), {"dtype": node.meta["val"].dtype}
            node.target = aten._to_copy.default
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, probability, is_training = node.args
        if isinstance(probability, float) and probability < 1 and is_training is not False:
            mask = mask_like(x, 1 - probability, node)
            arguments = x, mask, 1 / (1 - probability)
            y = _inserted(node, aten.native_dropout_backward.default, arguments, node.meta["val"][0])
            for position, result in _results(node).items():
                result.replace_all_uses_with((y, mask)[position])
            _erase(node)


def _erase(node: Node) -> None:
    """Erase a call whose results nothing reads. torch would keep one that draws random numbers."""
    for unused in (*node.users, node):
        node.graph.erase_node(unused)


def _own_attention(graph: Graph, seeds: _Seeds) -> None:
    """Replace both passes of each of torch's fused kernels, since their statistics and their dropout go together."""
    for forward in [node for node in graph.nodes if node.target in ATTENTION_KERNELS]:
        results, o = _results(forward), forward.meta["val"][0]
        gradient = getattr(aten, f"{forward.target.overloadpacket.__name__}_backward").default
        readers = {reader for position in results.keys() - {0} for reader in _readers(results[position])}
        if 0 not in results or len(readers) > 1 or any(reader.target is not gradient for reader in readers):
            continue
        operands, settings = attention_arguments(forward, forward.all_input_nodes[0].meta["val"])
        if settings.dropout:
            seed, offset = seeds.next_for(o)
            operands = operands._replace(seed=_inserted(forward, aten.add.Tensor, (seed, offset), seed.meta["val"]))
        values = o, o.new_empty(*o.shape[:3], 1, dtype=torch.promote_types(o.dtype, torch.float32))
        ours = _inserted(forward, torch.ops.tridnn.attention.default, (*operands, *settings), values)
        saved = [_inserted(forward, operator.getitem, (ours, position), value) for position, value in enumerate(values)]
        results[0].replace_all_uses_with(saved[0])
        for backward in readers:
            _own_attention_gradients(backward, saved, operands, settings)
        for result in list(forward.users):
            for alias in reversed(list(_aliases_of(result))):
                graph.erase_node(alias)
        _erase(forward)


def _aliases_of(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        yield from _aliases_of(user)


def _own_attention_gradients(
    backward: Node, saved: Sequence[Node], operands: Operands, settings: Sequence[Any]
) -> None:
    results = _results(backward)
    wanted = sorted(results)  # torch's positions of q, k, v and the bias are ours
    arguments = backward.args[0], *saved, list(operands), wanted, *settings
    values = [results[position].meta["val"] for position in wanted]
    ours = _inserted(backward, torch.ops.tridnn.attention_backward.default, arguments, values)
    for index, position in enumerate(wanted):
        results[position].args = (ours, index)
    _erase(backward)


def _fix_adaptive_windows(graph: Graph) -> None:
    """An adaptive max pooling whose windows are all alike is a plain one."""
    for forward in [node for node in graph.nodes if node.target in _ADAPTIVE_POOLINGS]:
        x, count = forward.all_input_nodes[0], len(forward.args[1])
        pairs = list(zip(x.meta["val"].shape[-count:], forward.args[1], strict=True))
        if all(isinstance(old, int) and isinstance(new, int) and old >= new > 0 == old % new for old, new in pairs):
            window = [old // new for old, new in pairs]
            geometry = window, window, [0] * count, [1] * count, False
            gradient = getattr(aten, f"adaptive_max_pool{count}d_backward").default
            forward.target, forward.args = _ADAPTIVE_POOLINGS[forward.target], (x, *geometry)
            for backward in graph.find_nodes(op="call_function", target=gradient):
                dy, _, indices = backward.args
                if forward in _behind_aliases(indices).all_input_nodes:
                    backward.target, backward.args = _POOLINGS[forward.target], (dy, x, *geometry, indices)


def _own_max_pooling(graph: Graph) -> None:
    """Save a byte for each maximum, in the place of its 64-bit index and of x."""
    for forward in [node for node in graph.nodes if node.target in _POOLINGS]:
        x, indices = forward.all_input_nodes[0], _results(forward).get(1)
        readers = list(_readers(indices)) if indices else []
        count = 2 if forward.target is aten.max_pool2d_with_indices.default else 3
        if not indices or [reader.target for reader in readers] != [_POOLINGS[forward.target]]:
            continue
        if x.meta["val"].ndim != count + 2:
            continue
        (backward,) = readers
        dy, _, *geometry, _ = backward.args
        positions = indices.meta["val"].to(position_type(each_axis(named_arguments(forward)["kernel_size"], count)))
        forward.target, forward.args, forward.kwargs = max_pool_with_positions, (x, *geometry), {}
        forward.meta["val"], indices.meta["val"] = (forward.meta["val"][0], positions), positions
        backward.target, backward.args = max_pool_backward, (dy, indices, _shape(x, forward), *geometry)


def _drop_unread_statistics(graph: Graph) -> None:
    """A batch norm's gradient is given both the running statistics and the batch's, and reads one kind."""
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        for position in (3, 4) if named_arguments(node)["train"] else (5, 6):
            node.update_arg(position, None)


def _normalize_again(graph: Graph) -> None:
    """An activation's gradient works a batch norm's result out from x, which the norm's own gradient loads anyway."""
    for node in [node for node in graph.nodes if node.target in _SLOPES]:
        saved = node.args[1]
        source = _behind_aliases(saved)
        if node.target is aten.threshold_backward.default and source.target is aten.relu.default:
            source = _behind_aliases(source.all_input_nodes[0])
        norm = source.all_input_nodes[0] if source.target is operator.getitem else source
        if norm.target in _TRAINING_NORMS and source.args[1] == 0 and _results(norm).keys() >= {1, 2}:
            statistics = [_results(norm)[position] for position in (1, 2)]
            again = _inserted(node, normalized, (*norm.args[:3], *statistics), source.meta["val"])
            again.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.update_arg(1, again)
            for statistic in statistics:
                statistic.meta["is_weight"] = True


def _repeat_what_is_free(graph: Graph, static: Sequence[int]) -> None:
    """Save no view, no widened copy and no weight in another type.

    The backward pass converts all its weights in one launch. `static` has the positions of the parameters and buffers.
    """
    inputs = graph.find_nodes(op="placeholder")
    written = {node.args[0] for node in graph.nodes if writes_input(node)}
    weights = {inputs[position] for position in static} - written
    for node in weights:
        node.meta["is_weight"] = True
    for node in graph.nodes:
        source, value = next(iter(node.all_input_nodes), None), node.meta.get("val")
        if source is None or not isinstance(value, Tensor) or "recompute" in node.meta:
            continue
        if source in weights and (is_view(node) or node.target is aten._to_copy.default):
            weights.add(node)
        is_free = node in weights or node.target in _WHOLE_VIEWS or conversion_growth(node) > 0
        if is_free and node.target is not operator.getitem:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
