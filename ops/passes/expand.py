"""Expand composite operations into primitives and anchors."""

from ..ir.formula import Composite, Formula
from ..ir.graph import Graph


def primitives(graph: Graph) -> Graph:
    """The same graph in primitives, less whatever no output depends on."""
    formula = Formula()
    for operation in graph.operations:
        if isinstance(operation, Composite):
            operation.expand(formula)
        else:
            formula.add(operation)
    return Graph(Graph(tuple(formula.operations)).needed_for(tensor.id for tensor in graph.outputs))
