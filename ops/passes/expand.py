"""Spell a graph in primitives and anchors."""

from ..ir.formula import Composite, Formula
from ..ir.graph import Graph
from ..ir.tensor import Scratch
from .views import join_zero_padding, lower_views, place_concatenations


def primitives(graph: Graph) -> Graph:
    """The same graph in primitives, anchors and joins, less whatever no output depends on."""
    formula = Formula(Scratch(min(0, *graph.tensors) - 1))
    for operation in join_zero_padding(graph).operations:
        if isinstance(operation, Composite):
            operation.expand(formula)
        else:
            formula.add(operation)
    expanded = Graph(tuple(formula.operations)).pruned(graph.outputs)
    return lower_views(place_concatenations(expanded, formula.scratch), formula.scratch).pruned(graph.outputs)
