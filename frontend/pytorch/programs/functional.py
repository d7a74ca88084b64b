"""Run a program through the backend's own tracing, which decomposes its operators and takes out its writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from ..tracing import inference_graph, pad_circular
from .program import Program, Ref, Step

aten = torch.ops.aten


def functional(program: Program, inputs: Sequence[Tensor], device: torch.device) -> GraphModule:
    """The ATen graph for these fake inputs. Its only writes are a final `copy_` into each input that changes."""
    return inference_graph(GraphModule({}, _graph(program, len(inputs), device)), inputs)


def _graph(program: Program, input_count: int, device: torch.device) -> Graph:
    """torch.fx writes Python source from a graph's names and arguments, so this one holds none of the program's."""
    graph = Graph()
    nodes = [graph.placeholder(f"input{index}") for index in range(input_count)]
    for step in program.steps:
        if torch.Tag.inplace_view in getattr(step.operator, "tags", ()) and step.args[0].index < input_count:
            nodes[step.args[0].index] = graph.call_function(aten.alias.default, (nodes[step.args[0].index],))
        sources = _sources(step)
        node = graph.call_function(_runner(step, sources, device), tuple(nodes[index] for index in sources))
        node.meta["nn_module_stack"] = {step.layer: (step.layer, torch.nn.Module)}
        nodes.append(node)
    graph.output(tuple(nodes[output.index] if isinstance(output, Ref) else output for output in program.outputs))
    return graph


def _sources(step: Step) -> list[int]:
    leaves: list[Any] = []
    map_aggregate((step.args, dict(step.kwargs)), leaves.append)
    return [leaf.index for leaf in leaves if isinstance(leaf, Ref)]


def _runner(step: Step, sources: Sequence[int], device: torch.device) -> Callable[..., Any]:
    function = _SPELLINGS.get(step.operator, step.operator)

    def run(*values: Any) -> Any:
        args, kwargs = step.arguments(dict(zip(sources, values, strict=True)), device)
        if step.autocast is None:
            return function(*args, **kwargs)
        with torch.autocast(device.type, step.autocast):
            return function(*args, **kwargs)

    return run


def _on_rows(x: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    if x.ndim == 2:
        return multiply(x)
    y = multiply(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
    return y.view(*x.shape[:-1], y.shape[1])


def _matmul(x: Tensor, other: Tensor) -> Tensor:
    """As one `mm` where it can be. For some strides, torch would repeat the matrix for a `bmm`."""
    return _on_rows(x, lambda rows: rows.mm(other)) if other.ndim == 2 else aten.matmul(x, other)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or (bias is not None and bias.ndim > 1):
        return aten.linear(x, weight, bias)
    return _on_rows(x, lambda rows: rows.mm(weight.t()) if bias is None else bias.addmm(rows, weight.t()))


def _pad(x: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    return pad_circular(x, pad) if mode == "circular" and min(pad) >= 0 else aten.pad(x, pad, mode, value)


def _assert_scalar(condition: Any, message: str) -> None:
    if condition is not True:
        aten._assert_scalar(condition, message)


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.pad.default: _pad,
    aten._assert_scalar.default: _assert_scalar,
}
"""What is traced in each operator's place."""
