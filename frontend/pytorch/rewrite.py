"""Simplify a concrete graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...layouts import Layout
from .attention import SEEDS, Operands, Settings, attention_result
from .nodes import named_arguments

aten = torch.ops.aten
RUNNING_NORM = aten._native_batch_norm_legit_no_training.default
_BATCH_NORM = aten.batch_norm.default
_FLASH = aten._scaled_dot_product_flash_attention.default
_ATTENTION_KERNELS = (
    _FLASH,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)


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
    torch.ops.tridnn.attention.default: lambda *arguments: (attention_result, *arguments),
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
        if node.target in _FIRST_RESULTS and not node.kwargs and (first := _only_result(node)):
            first.target, *arguments = _FIRST_RESULTS[node.target](*node.args)
            first.args = tuple(arguments)
            _drop_for(first, node)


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


def join_attention(graph: Graph) -> None:
    """Replace each of torch's fused attention kernels by one call with one result, if only that is read.

    It is torch's public call where that can say the same, and otherwise tridnn's, with a seed that torch draws.
    """
    for node in list(graph.nodes):
        if node.target in _ATTENTION_KERNELS and (first := _only_result(node)):
            given = named_arguments(node)
            q, k, v = given["query"], given["key"], given["value"]
            examples = [x.meta.get("example") for x in (q, k, v)]
            if any(example is None for example in examples):
                continue
            (_, heads, queries, size), (_, k_heads, keys, _) = examples[0].shape, examples[1].shape
            bias, scale = given.get("attn_mask", given.get("attn_bias")), given.get("scale")
            is_causal, dropout = given.get("is_causal", False), given.get("dropout_p", 0.0)
            bottom_right = is_causal and node.target is _FLASH and queries != keys
            if dropout or bottom_right:
                operands = Operands(q, k, v, bias, seed=_seed_before(node, q) if dropout else None)
                scale, right_bound = size**-0.5 if scale is None else scale, 0 if is_causal else None
                first.target = attention_result
                first.args = (*operands, *Settings(scale, bottom_right, None, right_bound, False, dropout))
            else:
                first.target, first.args = aten.scaled_dot_product_attention.default, (q, k, v, bias, 0.0, is_causal)
                first.kwargs = {"scale": scale, "enable_gqa": heads != k_heads}
            _drop_for(first, node)


def _seed_before(node: Node, like: Node) -> Node:
    """A new call that draws a seed on the device of `like`."""
    with node.graph.inserting_before(node):
        seed = node.graph.call_function(aten.randint.default, (SEEDS, [1]), {"device": like.meta["device"]})
    seed.meta = {"example": like.meta["example"].new_empty(1, dtype=torch.int64), "device": like.meta["device"]}
    return seed


def _only_result(node: Node) -> Node | None:
    """The `getitem` of a call's first result, if nothing reads its others."""
    read = [user for user in node.users if user.users]
    is_first = len(read) == 1 and read[0].target is operator.getitem and read[0].args[1] == 0
    return read[0] if is_first else None


def _drop_for(first: Node, node: Node) -> None:
    """Erase a call, once its first result has become a call of its own."""
    first.meta |= {"nn_module_stack": node.meta.get("nn_module_stack"), "is_repeatable": True}
    for unused in (*node.users, node):
        node.graph.erase_node(unused)
