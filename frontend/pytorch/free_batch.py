"""Whether a graph with symbolic sizes can be imported once for all its batch sizes, and what then follows the batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ...ops.ir.tensor import MAX_ELEMENTS
from ...ops.passes.stand_in import STAND_IN, follows_batch
from ..planning.batch_plans import NeedsOneBatchSize
from .nodes import named_arguments, tensor_name

aten = torch.ops.aten

_SHAPES = {"size", "shape", "repeats", "split_size", "split_sizes"}  # the arguments that only set a result's extents
_MOST_GROWTH = 2  # of a tensor, as by padding its channels


def batch_symbol(graph: Graph) -> Any:
    """The sympy symbol for the first size of the first input in which that is free, or None."""
    for node in graph.find_nodes(op="placeholder"):
        x = node.meta.get("val")
        if isinstance(x, torch.Tensor) and x.ndim and isinstance(x.shape[0], torch.SymInt):
            return x.shape[0].node.expr if x.shape[0].node.expr.is_Symbol else None
    return None


def require_proportion(graph: Graph, symbol: Any, others: Mapping[Any, int]) -> None:
    """Raise NeedsOneBatchSize unless each size is fixed, or in proportion to the batch. `others` fixes the rest."""

    def is_regular(size: object) -> bool:
        if not isinstance(size, torch.SymInt | torch.SymFloat):
            return not follows_batch(size)
        expression = size.node.expr.xreplace(others)
        if symbol not in getattr(expression, "free_symbols", ()):
            return not (isinstance(size, torch.SymInt) and expression % STAND_IN == 0 and expression != 0)
        return isinstance(size, torch.SymInt) and (expression / symbol).is_Integer

    faulty = [node for node in graph.nodes if not all(map(is_regular, _numbers(node)))]
    if faulty:
        names = dict.fromkeys(map(tensor_name, faulty))
        raise NeedsOneBatchSize(f"the sizes of {', '.join(names)} are not in proportion to the batch")


def require_room(graph: Graph) -> None:
    """Raise NeedsOneBatchSize if a tensor of the stand-in's graph is too large to describe."""
    for node in graph.nodes:
        for example in _leaves(node.meta.get("example")):
            if example is not None and example.numel() * _MOST_GROWTH > MAX_ELEMENTS:
                raise NeedsOneBatchSize(f"{tensor_name(node)} has {example.numel() // STAND_IN} elements to a sample")


def takes_batch_size(node: Node) -> bool:
    """Whether a call in the stand-in's graph has the batch size, or a multiple of it, among its arguments."""
    return any(map(follows_batch, _leaves((node.args, dict(node.kwargs)))))


def refusal(node: Node) -> str | None:
    """Why torch must run a call of the stand-in's graph that a plan for one batch size could take, if it must."""
    given = named_arguments(node)
    sized = {name for name, value in given.items() if any(map(follows_batch, _leaves(value)))}
    if sized - _SHAPES and not (node.target is aten.slice.Tensor and _cuts_the_batch(node, given.get("dim", 0))):
        return "it takes the batch size, which varies, as a number"
    if any(map(_has_batch, node.all_input_nodes)) and not _has_batch(node):
        return "it picks or combines the samples of a batch whose size varies"
    return None


def _cuts_the_batch(node: Node, axis: Any) -> bool:
    source = node.all_input_nodes[0].meta.get("example")
    return source is not None and follows_batch(source.shape[axis])


def _has_batch(node: Node) -> bool:
    examples = _leaves(node.meta.get("example"))
    return any(follows_batch(size) for example in examples if example is not None for size in example.shape)


def _numbers(node: Node) -> Iterator[object]:
    """A node's arguments, and its value or the sizes of that."""
    for leaf in _leaves((node.args, dict(node.kwargs), node.meta.get("val"))):
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
            yield from (*leaf.shape, *leaf.stride())
        else:
            yield leaf


def _leaves(nest: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(nest, leaves.append)
    return leaves
