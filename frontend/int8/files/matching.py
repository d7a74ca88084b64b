"""Check that a float model is the one that a file was made from."""

import operator
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from ....layouts.errors import BadParamError, Error
from ...pytorch.nodes import is_operator, is_view, layer_name, operator_name
from ...pytorch.programs.architecture import Architecture
from ...pytorch.programs.calls import Spec
from ...pytorch.programs.trace import Trace

_SHOWN = 300  # characters of a layer's description


def with_code_of(model: nn.Module, stored: Architecture, device: torch.device) -> Architecture:
    """A file's architecture, which from now on traces this model. Its weights keep the file's types and strides."""
    given, _ = Architecture.of(model)
    specs = {name: _like(spec, stored.specs.get(name)) for name, spec in given.specs.items()}
    example = stored.known_example().on(device)
    expected = stored.traced(example.stand_in("meta"), {})
    bound = stored.binder.arguments(example, example.stand_in().tensors)
    try:
        call = given.call(bound.args, bound.kwargs)
        architecture = replace(given, specs={**stored.specs, **specs}, example=call.key, stored=stored.stored)
        difference = _first_difference(architecture.traced(call, {}), expected)
    except Error as error:
        difference = f"this one cannot take its samples ({error})"
    if difference:
        raise BadParamError(f"it was packed from another model: {difference}")
    return architecture


def _like(spec: Spec, stored: Spec | None) -> Spec:
    return stored._replace(device=spec.device) if stored and stored.shape == spec.shape else spec


def _first_difference(found: Trace, expected: Trace) -> str | None:
    for ours, theirs in zip(_layers(found), _layers(expected), strict=False):
        if ours != theirs:
            (name, call), (other_name, other_call) = ours, theirs
            place = "" if other_name == name else f" as {other_name}"
            return f"{name} is {call[:_SHOWN]}, where the packed model has {other_call[:_SHOWN]}{place}"
    return None


def _layers(trace: Trace) -> Iterator[tuple[str, str]]:
    """The name and the call of each operator but the views, and last the outputs."""
    graph, numbers = trace.module.graph, dict[Node, int]()

    def operand(node: Node) -> str:
        source, value = node, node.meta.get("val")
        while is_view(source) or source.target is operator.getitem:
            source = source.all_input_nodes[0]
        name = source.meta.get("name") if source.op == "get_attr" else None
        shape = [size if isinstance(size, int) else "?" for size in value.shape] if isinstance(value, Tensor) else ""
        return f"{name or f'#{numbers.setdefault(source, len(numbers))}'}{shape}"

    def described(node: Node) -> str:
        args, kwargs = map_arg((node.args, node.kwargs), operand)
        return ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items() if key != "device")])

    for node in graph.nodes:
        if is_operator(node) and not is_view(node):
            yield layer_name(node) or "its own code", f"{operator_name(node)}({described(node)})"
    yield "the output", described(graph.output_node())
