"""A program for one call's shapes, as the functional graph of ATen operators that the importer takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ....layouts.errors import NotSupportedError
from ....ops.runtime.torch_private import fake_tensor_mode, free_size
from .calls import Call, CallSpec, Spec
from .conditions import SymbolicSizes
from .functional import functional
from .nests import Nest, filled
from .program import OWN_DEVICE, Conditions, Program

aten = torch.ops.aten


class Ending(NamedTuple):
    """What becomes of a graph's outputs. After the model's own come the new values of what `forward` writes."""

    output_count: int
    """How many of them are the model's."""
    result: Nest
    written: tuple[int, ...]
    """For each further output, the input that it is the new value of."""

    def finish(self, outputs: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
        """Write what `forward` writes, and return what it returns."""
        if self.written:
            memory = {inputs[index].untyped_storage().data_ptr() for index in self.written}
            outputs = [y.clone() if _lies_in(y, memory) else y for y in outputs]
            for index, value in zip(self.written, outputs[self.output_count :], strict=True):
                inputs[index].detach().copy_(value)
        return filled(self.result, iter(outputs))


@dataclass(frozen=True)
class Trace:
    """A graph that writes to nothing."""

    module: GraphModule
    """It takes the call's tensors, and then the buffers that `forward` writes. Other weights are its attributes."""
    buffers: tuple[str, ...]
    """The names of the buffers among its inputs."""
    ending: Ending
    key: CallSpec
    conditions: tuple[Conditions, Conditions] | None = None
    """If its batch is free, what the program assumes of a call, and what tracing that assumed."""

    def inputs(self, call: Call, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return call.tensors + [tensors[name] for name in self.buffers]

    def serves(self, batch: int) -> bool:
        """Whether its batch is free, and may have this size."""
        own = (self.key.batch_size,)
        shapes = [(batch, *spec.shape[1:]) if spec.shape[:1] == own else spec.shape for spec in self.key.specs]
        return self.conditions is not None and all(each.hold_for(shapes) for each in self.conditions)


def _lies_in(output: Any, memory: set[int]) -> bool:
    return isinstance(output, Tensor) and output.untyped_storage().data_ptr() in memory


def trace_of(
    program: Program,
    key: CallSpec,
    dtypes: Sequence[torch.dtype],
    specs: Mapping[str, Spec],
    tensors: Mapping[str, Tensor],
    frees_batch: bool = False,
) -> Trace:
    """`dtypes` are the types in which the program takes the call's tensors, and `specs` describe its weights.

    With `frees_batch`, the batch size is a symbol, unless the program needs it as a number.
    """
    values = [tensors.get(name, specs[name].empty("meta")) for name in program.weights]
    values += [c.value.to(key.device if c.device == OWN_DEVICE else c.device) for c in program.constants]
    mode = fake_tensor_mode()
    batch = free_size(mode, key.batch_size or 1) if frees_batch else None
    with mode:
        given = [spec.empty() for spec in (key if batch is None else key.with_batch_size(batch)).specs]
        sizes = SymbolicSizes(given)
        inputs = [x.to(dtype) for x, dtype in zip(given, dtypes, strict=True)]
        inputs += [specs[name].empty(key.device) for name in program.weights]
        inputs += [Spec.of(constant).empty() for constant in values[len(program.weights) :]]
    module = functional(program, inputs, key.device)
    is_free = batch is not None and batch.node.expr.is_Symbol

    graph = module.graph
    placeholders, writes = graph.find_nodes(op="placeholder"), _take_out_writes(graph)
    for node, name in zip(placeholders, (*key.names, *program.weights), strict=False):
        node.meta["name"] = name
    arguments, weights = placeholders[: len(given)], placeholders[len(given) :]
    buffers = [node for node in weights if node in writes]
    if not all("name" in node.meta for node in buffers):
        raise NotSupportedError("the model writes into a tensor that is no input or buffer; register it as a buffer")
    written = tuple(map([*arguments, *buffers].index, writes))
    _cast_at_the_ends(graph, dict(zip(arguments, given, strict=True)), len(program.outputs))
    _make_attributes(module, {node: value for node, value in zip(weights, values, strict=True) if node not in writes})
    module.recompile()
    names, ending = tuple(node.meta["name"] for node in buffers), Ending(len(program.outputs), program.result, written)
    return Trace(module, names, ending, key, (program.conditions, sizes.conditions()) if is_free else None)


def _take_out_writes(graph: Graph) -> list[Node]:
    """Return each new value of an input as a further output, and list those inputs."""
    output, written = graph.output_node(), []
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = node.args[:2]
        node.replace_all_uses_with(value)
        output.args = ((*output.args[0], value),)  # type: ignore[misc]
        graph.erase_node(node)
        written.append(target)
    return written


def _cast_at_the_ends(graph: Graph, given: Mapping[Node, Tensor], output_count: int) -> None:
    """Take each input in the type that it is given in. Outputs follow the first input that was traced in their type."""

    def cast(source: Node, value: Tensor) -> Node:
        node = graph.call_function(aten._to_copy.default, (source,), {"dtype": value.dtype})
        node.meta["val"] = value
        return node

    callers_types: dict[torch.dtype, torch.dtype] = {}
    for node, x in given.items():
        value, users = node.meta["val"], list(node.users)
        callers_types.setdefault(value.dtype, x.dtype)
        if value.dtype != x.dtype:
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                converted, node.meta["val"] = cast(node, value), x
            for user in users:
                user.replace_input_with(node, converted)
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for index, node in enumerate(results[:output_count]):
        value = node.meta["val"] if isinstance(node, Node) else node
        if isinstance(value, Tensor) and callers_types.get(value.dtype, value.dtype) != value.dtype:
            with graph.inserting_before(output):
                results[index] = cast(node, value.to(callers_types[value.dtype]))
    output.args = (tuple(results),)


def _make_attributes(module: GraphModule, values: Mapping[Node, Tensor]) -> None:
    """Replace these placeholders by attributes of the module, which are numbered."""
    graph = module.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for index, (node, value) in enumerate(values.items()):
        if node.users:
            module.register_buffer(f"weight{index}", value)
            with graph.inserting_before(first):
                node.replace_all_uses_with(graph.get_attr(f"weight{index}"), propagate_meta=True)
        graph.erase_node(node)
