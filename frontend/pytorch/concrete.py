"""A copy of torch's graph in which the sizes are the numbers of one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

Place = tuple[int, int | None]
"""An input's position, and an axis of it unless it is a number."""


def sizes_of(module: GraphModule, inputs: Sequence[Any]) -> dict[Any, int]:
    """The values that a call gives the graph's symbolic sizes."""
    return {symbol: size_at(place, inputs) for symbol, place in size_places(module).items()}


def size_places(module: GraphModule) -> dict[Any, Place]:
    """Where a call has each symbolic size. Most are inputs of their own, but a backward pass may lack some of those."""
    values = list(enumerate(node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")))
    places: dict[Any, Place] = {s.node.expr: (index, None) for index, s in values if isinstance(s, torch.SymInt)}
    for index, value in values:
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= places.keys():
                places.setdefault(size.node.expr, (index, axis))
    return places


def size_at(place: Place, inputs: Sequence[Any]) -> int:
    position, axis = place
    return inputs[position] if axis is None else inputs[position].shape[axis]


def concrete_graph(module: GraphModule, sizes: Mapping[Any, int]) -> Graph:
    """A node whose result is tensors of known shapes gets their "device" and a meta "example" in `meta`."""
    graph, copies = Graph(), dict[Node, Any]()
    for node in module.graph.nodes:
        value = node.meta.get("val")
        number = _number(value, sizes) if isinstance(value, torch.SymInt | torch.SymFloat) else None
        if number is None or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            _add_example(copies[node], value, sizes)
        if number is not None:
            copies[node] = number
    return graph


def _add_example(node: Node, traced: object, sizes: Mapping[Any, int]) -> None:
    is_several = isinstance(traced, tuple | list)
    tensors: list[Any] = list(traced) if isinstance(traced, tuple | list) else [traced]
    examples = [_example(tensor, sizes) for tensor in tensors]
    given = [tensor for tensor in tensors if tensor is not None]  # a gradient that is not wanted is None
    if given and sum(example is not None for example in examples) == len(given):
        node.meta["device"] = given[0].device
        node.meta["example"] = tuple(examples) if is_several else examples[0]


def _example(traced: object, sizes: Mapping[Any, int]) -> torch.Tensor | None:
    if not isinstance(traced, torch.Tensor) or traced.layout != torch.strided:
        return None
    shape, stride = ([_number(size, sizes) for size in values] for values in (traced.shape, traced.stride()))
    if None in (*shape, *stride):
        return None
    return torch.empty_strided(shape, stride, dtype=traced.dtype, device="meta")


def _number(size: int | torch.SymInt | torch.SymFloat, sizes: Mapping[Any, int]) -> Any:
    """None for a size that depends on the data."""
    if isinstance(size, int):
        return size
    expression = size.node.expr.xreplace(sizes)
    if getattr(expression, "free_symbols", None):
        return None
    return int(expression) if isinstance(size, torch.SymInt) else float(expression)
