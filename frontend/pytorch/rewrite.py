"""Simplify a concrete graph: operators lose the further results that nothing reads, and batch norms are folded."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ...layouts import Layout
from .nodes import layer_name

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


def keep_first_results(graph: Graph) -> None:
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


def drop_idle_restriding(graph: Graph) -> None:
    """torch follows a global pooling with an `as_strided` that changes only the strides of axes of extent 1."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source, offset = node.args[0], node.args[3:] or node.kwargs
        before, after = source.meta.get("example"), node.meta.get("example")
        if not (before is None or after is None or offset):
            if Layout.strided(before.shape, before.stride()) == Layout.strided(after.shape, after.stride()):
                node.target, node.args = aten.alias.default, (source,)


def fold_batch_norms(graph: Graph, constants: set[Node]) -> list[str]:
    """Into the convolution or linear layer before each, if nothing else reads that. Returns those norms' names.

    The others become a multiplication and an addition. The new weights are nodes too, which join `constants`.
    """
    folded = []
    for norm in [node for node in graph.nodes if node.target is _BATCH_NORM]:
        x, gain, bias, mean, variance, from_batch, _, eps, _ = norm.args
        if from_batch or "example" not in x.meta or not constants.issuperset(filter(None, norm.args[1:5])):
            continue
        constant = functools.partial(_constant_before, norm, constants)
        scale, product = constant(norm_scale, gain, variance, eps), _product(x)
        if product is None or len(x.users) > 1 or not constants.issuperset(filter(None, (product.w, product.bias))):
            norm.target, norm.args = batch_norm, (x, scale, constant(shift, scale, bias, mean, None))
            continue
        w = constant(scaled_filter, product.w, scale, product.is_transposed, product.groups)
        folded.append(layer_name(norm))
        norm.target, norm.args = product.call(w, constant(shift, scale, bias, mean, product.bias))
        norm.meta["nn_module_stack"] = x.meta.get("nn_module_stack")
        graph.erase_node(x)
    return folded


class _Product(NamedTuple):
    w: Node
    bias: Node | None
    is_transposed: bool
    groups: int
    call: Callable[[Node, Node], tuple[Any, tuple[Any, ...]]]
    """The operator and arguments of the same layer with another w and bias."""


def _product(node: Any) -> _Product | None:
    if node.target is aten.convolution.default:
        x, w, bias, *geometry = node.args
        return _Product(w, bias, geometry[3], geometry[5], lambda w, b: (node.target, (x, w, b, *geometry)))
    if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
        *added, x, w = node.args
        return _Product(w, added[0] if added else None, True, 1, lambda w, b: (aten.addmm.default, (b, x, w)))
    return None


def _constant_before(user: Node, constants: set[Node], function: Callable[..., Tensor], *arguments: Any) -> Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(function, arguments)
    example = function(*map_arg(arguments, lambda source: source.meta["example"]))
    node.meta |= {"example": example, "device": user.meta["device"], "is_repeatable": True}
    constants.add(node)
    return node


def batch_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    per_channel = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(bias.view(per_channel), x, scale.view(per_channel)).to(x.dtype)


def norm_scale(gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    """What a batch norm multiplies each channel by, in float32 or wider."""
    scale = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + eps).rsqrt()
    return scale if gain is None else scale * gain


def shift(scale: Tensor, bias: Tensor | None, mean: Tensor, earlier_bias: Tensor | None) -> Tensor:
    """What it then adds, with the bias of the layer before it."""
    centre = mean.to(scale.dtype) - (0 if earlier_bias is None else earlier_bias)
    return (0 if bias is None else bias) - centre * scale


def scaled_filter(w: Tensor, scale: Tensor, is_transposed: bool = False, groups: int = 1) -> Tensor:
    """With each output channel scaled. A transposed filter has those of one group along axis 1."""
    shape = (groups, 1, -1) if is_transposed else (groups, -1, 1)
    return (w.unflatten(0, (groups, -1)) * scale.view(*shape, *[1] * (w.ndim - 2))).flatten(0, 1).to(w.dtype)
