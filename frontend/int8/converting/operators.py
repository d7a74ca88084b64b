"""Respell the quantising operators of torch and torchao in an exported graph, with `fake_quantize` and ATen alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from ...pytorch.nodes import operator_name
from . import grids

_GridOf = Callable[..., grids.Grid]
_FAKE_QUANTIZERS: dict[str, _GridOf] = {
    "fake_quantize_per_tensor_affine": grids.per_tensor,
    "fake_quantize_per_channel_affine": grids.per_channel,
}
_QUANTIZERS: dict[str, _GridOf] = {
    "quantized_decomposed.quantize_per_tensor": grids.per_tensor,
    "quantized_decomposed.quantize_per_channel": grids.per_channel,
    "torchao.quantize_affine": grids.per_block,
}
_DEQUANTIZERS = {name.replace(".quantize", ".dequantize"): grid_of for name, grid_of in _QUANTIZERS.items()}
_CHOOSERS = {"quantized_decomposed.choose_qparams": False, "quantized_decomposed.choose_qparams_symmetric": True}
"""The operators that find a dynamic scale, and whether each one's grid is symmetric."""


def is_quantizer(node: Node) -> bool:
    return node.op == "call_function" and "quantize_" in operator_name(node)


def respell_quantizers(graph: Graph) -> None:
    for node in reversed(graph.nodes):  # a `dequantize` must still see its `quantize`
        if node.op == "call_function" and (spelling := _spelling(node)):
            if node.users:
                _inline(node, spelling)
            graph.erase_node(node)


def _spelling(node: Node) -> Callable[..., Any] | None:
    """A function of the node's arguments that gives its result. A `dequantize` takes over its own `quantize`."""
    name, result = operator_name(node), node.meta.get("val")
    if name in _FAKE_QUANTIZERS:
        return _on_grid(grids.Grid.fake_quantize, _FAKE_QUANTIZERS[name], result)
    if name in _QUANTIZERS:
        return _on_grid(grids.Grid.quantize, _QUANTIZERS[name], result)
    if name in _DEQUANTIZERS:
        q = node.all_input_nodes[0]
        if _QUANTIZERS.get(operator_name(q)) is not _DEQUANTIZERS[name] or q.args[1:] != node.args[1:]:
            return _on_grid(grids.Grid.dequantize, _DEQUANTIZERS[name], result)
        node.args = q.args
        return _on_grid(grids.Grid.fake_quantize, _DEQUANTIZERS[name], result)
    if name in _CHOOSERS:
        return lambda x, low, high, eps, dtype: grids.dynamic(x, low, high, eps, _CHOOSERS[name])[:2]
    return node.target.decompose if name.startswith("torchao.") else None  # type: ignore[union-attr]


def _on_grid(method: Callable[[grids.Grid, Tensor], Tensor], grid_of: _GridOf, result: Any) -> Callable[..., Tensor]:
    return lambda x, *arguments, **_: method(grid_of(x, *arguments), x).to(result.dtype)


def _inline(node: Node, spelling: Callable[..., Any]) -> None:
    """Put the operators that `spelling` calls in the node's place."""
    operands = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(operands, values, strict=True)).get)
        return spelling(*args, **kwargs)

    part = make_fx(call)(*(operand.meta["val"] for operand in operands)).graph
    for step in part.nodes:
        step.meta["nn_module_stack"] = node.meta.get("nn_module_stack")
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(part, dict(zip(part.find_nodes(op="placeholder"), operands, strict=True)))
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    for item in list(node.users):  # each picks one of several results
        item.replace_all_uses_with(result[item.args[1]])
        node.graph.erase_node(item)
