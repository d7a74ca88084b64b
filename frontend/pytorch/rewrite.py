"""Simplify a concrete graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...layouts import Layout
from ...ops.ir.tensor import VECTOR_BYTES
from .nodes import is_view, operator_name

aten = torch.ops.aten
RUNNING_NORM = aten._native_batch_norm_legit_no_training.default
_BATCH_NORM = aten.batch_norm.default


def adaptive_max_pool(x: Tensor, sizes: list[int]) -> Tensor:
    return getattr(aten, f"adaptive_max_pool{len(sizes)}d")(x, sizes)[0]


_FIRST_RESULTS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    aten.max_pool2d_with_indices.default: lambda *arguments: (aten.max_pool2d.default, *arguments),
    aten.max_pool3d_with_indices.default: lambda *arguments: (aten.max_pool3d.default, *arguments),
    aten.adaptive_max_pool2d.default: lambda *arguments: (adaptive_max_pool, *arguments),
    aten.adaptive_max_pool3d.default: lambda *arguments: (adaptive_max_pool, *arguments),
    aten.native_layer_norm.default: lambda *arguments: (aten.layer_norm.default, *arguments),
    aten.native_group_norm.default: lambda x, w, b, *rest: (aten.group_norm.default, x, rest[-2], w, b, rest[-1]),
    aten._native_batch_norm_legit.no_stats: lambda x, w, b, *rest: (_BATCH_NORM, x, w, b, None, None, *rest, True),
    RUNNING_NORM: lambda x, w, b, mean, var, *rest: (_BATCH_NORM, x, w, b, mean, var, False, *rest, True),
}
"""For each operator with several results, a call that gives only the first."""

_FILLINGS = {
    **dict.fromkeys((aten.zeros_like.default, aten.new_zeros.default), 0),
    **dict.fromkeys((aten.ones_like.default, aten.new_ones.default), 1),
    **dict.fromkeys((aten.full_like.default, aten.new_full.default), None),
}
"""For each operator that fills a new tensor, its value, or None if that is its last argument."""


def keep_first_results(graph: Graph) -> None:
    """Replace each operator whose further results nothing reads by one that gives only the first."""
    for node in list(graph.nodes):
        if node.target in _FIRST_RESULTS and not node.kwargs:
            read = [user for user in node.users if user.users]
            if len(read) == 1 and read[0].target is operator.getitem and read[0].args[1] == 0:
                (first,) = read
                first.target, *arguments = _FIRST_RESULTS[node.target](*node.args)
                first.args = tuple(arguments)
                first.meta |= {"nn_module_stack": node.meta.get("nn_module_stack"), "is_repeatable": True}
                for unused in (*node.users, node):
                    graph.erase_node(unused)


def filled(shape: tuple[int, ...], stride: tuple[int, ...], value: float, **placement: Any) -> Tensor:
    return torch.empty_strided(shape, stride, **placement).fill_(value)


def detach_fillings(graph: Graph) -> None:
    """`zeros_like` and its kin take only a shape from their operand. Without it, they are constants."""
    for node in graph.nodes:
        if node.target in _FILLINGS and "example" in node.meta and not node.kwargs.get("pin_memory"):
            example, value = node.meta["example"], _FILLINGS[node.target]
            node.args = (tuple(example.shape), example.stride(), node.args[-1] if value is None else value)
            node.target, node.kwargs = filled, {"dtype": example.dtype, "device": node.meta["device"]}
            node.meta["is_repeatable"] = True


def drop_idle_restriding(graph: Graph) -> None:
    """torch follows a global pooling with an `as_strided` that changes only the strides of axes of extent 1."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source, offset = node.args[0], node.args[3:] or node.kwargs
        before, after = source.meta.get("example"), node.meta.get("example")
        if not (before is None or after is None or offset):
            if Layout.strided(before.shape, before.stride()) == Layout.strided(after.shape, after.stride()):
                node.target, node.args = aten.alias.default, (source,)


def drop_copies_for_attention(graph: Graph) -> None:
    """Models make q, k and v contiguous out of habit. torch's attention kernels need only aligned, unbroken rows."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.args[0].meta.get("example")
        if source is not None and node.users and all(_attends_to(user, node) for user in node.users):
            *outer, innermost = source.stride()
            has_aligned_rows = all(stride and stride * source.itemsize % VECTOR_BYTES == 0 for stride in outer)
            if innermost == 1 and has_aligned_rows and _starts_at_zero(node.args[0]):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)


def _starts_at_zero(node: Node) -> bool:
    """Whether it only reshapes and permutes a fresh result."""
    while node.target in (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.transpose.int):
        node = node.all_input_nodes[0]
    return node.op == "call_function" and not is_view(node)


def _attends_to(user: Node, operand: Node) -> bool:
    return operator_name(user).startswith("_scaled_dot_product") and operand not in user.args[3:]
