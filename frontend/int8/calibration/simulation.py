"""Run a concrete graph in torch, to look at its values. It compiles nothing."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ..passes.editing import example, is_float

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)  # a real result may lack the strides of its trace
Watcher = Callable[[Node, Any, dict[Node, Any]], None]
"""It is given each node, its result, and its operands' values."""


def simulate(graph: Graph, module: GraphModule, inputs: Sequence[Tensor], watch: Watcher | None = None) -> list[Any]:
    """The graph's outputs. Each value is freed after its last use."""
    values: dict[Node, Any] = {}
    given = iter(inputs)
    last_users = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    for node in graph.nodes:
        arguments, options = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "output":
            return list(arguments[0])
        else:
            target = aten.reshape.default if node.target in _VIEWS else node.target
            values[node] = target(*arguments, **options)
            if is_float(node):  # as in a plan, a float32 operand does not widen the result
                values[node] = values[node].to(example(node).dtype)
        if watch:
            watch(node, values[node], values)
        for operand in node.all_input_nodes:
            if last_users[operand] is node:
                del values[operand]
    raise AssertionError("a graph ends with its output")


class Difference:
    """The relative error of one result, over some batches."""

    def __init__(self) -> None:
        self._errors: list[Tensor] = []
        self._energies: list[Tensor] = []

    def add(self, found: Tensor, exact: Tensor) -> None:
        """Compare a batch. Whole numbers are right or wrong, and so are infinities and results of another shape."""
        if found.shape != exact.shape:
            errors, sizes = torch.ones(1), torch.ones(1)
        elif exact.is_complex():
            errors, sizes = (found - exact).abs(), exact.abs()
        elif exact.is_floating_point():
            is_same = (found == exact) | (found.isnan() & exact.isnan())
            errors, sizes = (found - exact).masked_fill(is_same, 0), exact.nan_to_num(0, 0, 0)
        else:
            errors, sizes = (found != exact).float(), torch.ones_like(exact, dtype=torch.float32)
        for sums, values in ((self._errors, errors), (self._energies, sizes)):
            rows = torch.atleast_1d(values)[..., None].flatten(1)
            sums.append(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).cpu() ** 2)

    @property
    def relative(self) -> float:
        """Over all the samples together, or the median sample's if that is worse, since a loud one hides the rest."""
        errors, energies = torch.cat(self._errors), torch.cat(self._energies)
        if not errors.any():
            return 0.0
        ratios = torch.stack([errors.sum() / energies.sum(), torch.where(errors == 0, 0, errors / energies).median()])
        return float(ratios.nan_to_num(torch.inf, torch.inf).max().sqrt())
