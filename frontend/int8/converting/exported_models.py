"""Models from `torch.export`, as PT2E makes them. Their graphs have a mode and input sizes compiled into them."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from ....layouts.errors import NotSupportedError
from ...pytorch.nodes import operator_name

aten = torch.ops.aten


def example_of(model: nn.Module) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
    """Arguments like those that a model was exported with, if it was, and they are plain tensors."""
    inputs = _exported_inputs(model) if isinstance(model, GraphModule) else {}
    names = [node.name.removesuffix("_1") for node in inputs]  # torch.fx renames `input`, which is a builtin's name
    if not inputs or names != [name.removesuffix("_1") for name in inspect.signature(model.forward).parameters]:
        return None
    return tuple(torch.empty(list(map(_hint, x.shape)), dtype=x.dtype, device=x.device) for x in inputs.values()), {}


def make_ready_for_inference(model: GraphModule) -> None:
    """Put an exported graph in eval mode, and have it refuse the sizes that it is not right for."""
    graph, inputs = model.graph, _exported_inputs(model)
    if not inputs:
        return
    for node in list(graph.nodes):
        if node.target is aten.batch_norm.default and node.args[3] is not None:
            node.update_arg(5, False)
        elif operator_name(node).removesuffix("_").endswith("dropout"):
            node.update_arg(2, False)
        elif node.target is aten.add_.Tensor and "num_batches_tracked" in str(node.all_input_nodes[0].target):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    with graph.inserting_after(max(graph.find_nodes(op="placeholder"))):
        for node, x in inputs.items():
            sizes = [size if isinstance(size, int) else size.node.maybe_as_int() for size in x.shape]
            graph.call_function(require_sizes, (node, node.name, sizes))
    model.recompile()


def require_sizes(x: Tensor, name: str, sizes: Sequence[int | None]) -> None:
    """Raise unless x has these sizes, among which None stands for any."""
    for axis, (found, wanted) in enumerate(zip(x.shape, sizes, strict=False)):
        if wanted is not None and found != wanted:
            raise NotSupportedError(
                f"the input {name} has size {found} along axis {axis}, and the model was exported for {wanted} alone; "
                "export it with dynamic_shapes for that axis, and quantise it again"
            )


def _exported_inputs(model: GraphModule) -> dict[Node, Tensor]:
    values = {node: node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")}
    return {node: value for node, value in values.items() if isinstance(value, Tensor)}


def _hint(size: Any) -> int:
    """A size, or the value that a symbolic one had when it was traced."""
    return size if isinstance(size, int) else size.node.hint
