"""Simplify a concrete graph: operators lose the further results that nothing reads, and batch norms are folded."""

import operator
from collections.abc import Callable
from typing import Any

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
    """Into the convolution or linear layer before each, if nothing else reads that. Returns the norms' names.

    The others become a multiplication and an addition. The new weights are nodes too, which join `constants`.
    """

    def constant(function: Callable[..., Tensor], *arguments: Any) -> Node:
        node = graph.call_function(function, arguments)
        example = function(*map_arg(arguments, lambda source: source.meta["example"]))
        node.meta |= {"example": example, "val": norm.meta["val"], "is_repeatable": True}
        constants.add(node)
        return node

    folded = []
    for norm in [node for node in graph.nodes if node.target is _BATCH_NORM]:
        x, gain, bias, mean, variance, training, _, eps, _ = norm.args
        if training or "example" not in x.meta or not constants.issuperset(filter(None, (gain, bias, mean, variance))):
            continue
        is_convolution = x.target is aten.convolution.default
        is_linear = x.target in (aten.mm.default, aten.addmm.default) and not x.kwargs
        if is_convolution or is_linear:
            source, w, b = x.args[:3] if is_convolution else (*x.args[-2:], x.args[0] if len(x.args) == 3 else None)
        with graph.inserting_before(norm):
            scale = constant(norm_scale, gain, variance, eps)
            if (is_convolution or is_linear) and len(x.users) == 1 and constants.issuperset(filter(None, (w, b))):
                is_transposed, groups = (x.args[6], x.args[8]) if is_convolution else (True, 1)
                w, b = constant(scaled_filter, w, scale, is_transposed, groups), constant(shift, scale, bias, mean, b)
                folded.append(layer_name(norm))
                norm.target = aten.convolution.default if is_convolution else aten.addmm.default
                norm.args = (source, w, b, *x.args[3:]) if is_convolution else (b, source, w)
                norm.meta["nn_module_stack"] = x.meta.get("nn_module_stack")
                graph.erase_node(x)
            else:
                norm.target, norm.args = batch_norm, (x, scale, constant(shift, scale, bias, mean, None))
    return folded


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
