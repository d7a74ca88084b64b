"""Simplify a concrete graph."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...layouts import Layout
from .attention import SEEDS, Operands, Settings, attention_result
from .nodes import conversion_growth, named_arguments, writes_input

aten = torch.ops.aten
RUNNING_NORM = aten._native_batch_norm_legit_no_training.default
_BATCH_NORM = aten.batch_norm.default
_FLASH = aten._scaled_dot_product_flash_attention.default
ATTENTION_KERNELS = (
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


def narrow_before_joining(graph: Graph) -> None:
    """Round a concatenation's parts and not the whole, which autocast makes in float32 if one part is."""
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        narrowed = next(iter(cat.users), cat)
        parts = named_arguments(cat)["tensors"]
        are_floats = all("example" in part.meta and part.meta["example"].is_floating_point() for part in parts)
        if len(cat.users) == 1 and conversion_growth(narrowed) < 0 and are_floats:
            dtype, copies = narrowed.meta["example"].dtype, []
            for part in parts:
                with graph.inserting_before(cat):
                    copies.append(graph.call_function(aten._to_copy.default, (part,), {"dtype": dtype}))
                copies[-1].meta = narrowed.meta | {"example": part.meta["example"].to(dtype)}
            cat.args, cat.meta = (copies, *cat.args[1:]), narrowed.meta
            narrowed.replace_all_uses_with(cat)
            graph.erase_node(narrowed)


def attention_arguments(node: Node, q: Tensor) -> tuple[Operands, Settings]:
    """What a call of one of torch's fused kernels is to tridnn's operator, but for a seed. `q` is an example."""
    given = named_arguments(node)
    operands = Operands(given["query"], given["key"], given["value"], given.get("attn_mask", given.get("attn_bias")))
    scale = int(q.shape[3]) ** -0.5 if given.get("scale") is None else given["scale"]
    right_bound, bottom_right = 0 if given.get("is_causal") else None, node.target is _FLASH
    return operands, Settings(scale, bottom_right, None, right_bound, False, given.get("dropout_p", 0.0))


def join_attention(graph: Graph) -> None:
    """Replace each of torch's fused attention kernels by one call with one result, if only that is read.

    It is torch's public call where that can say the same, and otherwise tridnn's, with a seed that torch draws.
    """
    for node in list(graph.nodes):
        if node.target in ATTENTION_KERNELS and (first := _only_result(node)):
            if not all("example" in source.meta for source in node.all_input_nodes):
                continue
            q, k = (named_arguments(node)[name].meta["example"] for name in ("query", "key"))
            operands, settings = attention_arguments(node, q)
            is_causal = settings.right_bound == 0
            if settings.dropout or (is_causal and settings.bottom_right and q.shape[2] != k.shape[2]):
                seed = _seed_before(node, operands.q) if settings.dropout else None
                first.target, first.args = attention_result, (*operands._replace(seed=seed), *settings)
            else:
                first.target, first.args = aten.scaled_dot_product_attention.default, (*operands[:4], 0.0, is_causal)
                first.kwargs = {"scale": settings.scale, "enable_gqa": q.shape[1] != k.shape[1]}
            _drop_for(first, node)


def gather_copies(graph: Graph) -> None:
    """Put new values into the inputs, such as running statistics, with one call for each type and device."""
    alike: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if writes_input(node) and not node.users and "example" in node.meta:
            alike[node.meta["example"].dtype, node.meta["device"]].append(node)
    for *earlier, last in alike.values():
        if earlier:
            last.target, last.meta = aten._foreach_copy_.default, {}
            last.args = tuple([node.args[position] for node in (*earlier, last)] for position in (0, 1))
            for node in earlier:
                graph.erase_node(node)


def stack_in_place(graph: Graph) -> None:
    """Permute a stack's parts and not the stack, so that it is made in the order that its reader wants.

    The gradients of q, k and v reach that of their packed tensor this way.
    """
    for stack in graph.find_nodes(op="call_function", target=aten.stack.default):
        parts, axis = named_arguments(stack)["tensors"], named_arguments(stack).get("dim", 0)
        permute = next(iter(stack.users), stack)
        if len(stack.users) == 1 and permute.target is aten.permute.default and "example" in permute.meta:
            rank = permute.meta["example"].ndim
            order, axis = [each % rank for each in permute.args[1]], axis % rank
            own_order = [each - (each > axis) for each in order if each != axis]
            with graph.inserting_before(permute):
                permuted = [graph.call_function(aten.permute.default, (part, own_order)) for part in parts]
            for node, part in zip(permuted, parts, strict=True):
                node.meta = part.meta | {"example": part.meta["example"].permute(own_order)}
            permute.target, permute.args = aten.stack.default, (permuted, order.index(axis))
            graph.erase_node(stack)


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
