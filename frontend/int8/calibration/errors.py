"""How far an int8 model is from the float one, on the batches that were kept."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ...pytorch.importer import simplified
from ...pytorch.quantized import fake_quantize
from ..passes.editing import Editor
from ..passes.lowering import to_integers
from ..passes.products import Product
from ..passes.recipe import HIGHEST, LOWEST, Layer, Recipe
from .simulation import Difference, simulate
from .watching import FloatGraph


class Batch(NamedTuple):
    """A calibration batch, as the inputs of a graph."""

    graph: FloatGraph
    inputs: Sequence[Tensor]


class Errors:
    """Each layer's own error, and the float model's outputs, against which a recipe is judged."""

    def __init__(self, batches: Sequence[Batch], layers: Mapping[str, Layer]) -> None:
        self._batches, self._layers = batches, layers
        self._differences: dict[str, Difference] = defaultdict(Difference)
        self._exact = [self._run_in_float(batch) for batch in batches]
        self.of_layers = {name: difference.relative for name, difference in self._differences.items()}

    def of_model(self, recipe: Recipe) -> float:
        """The largest relative error among the outputs. torch runs the same graph that the plans would."""
        editors: dict[FloatGraph, Editor] = {}
        differences: dict[int, Difference] = defaultdict(Difference)
        for (graph, inputs), exact in zip(self._batches, self._exact, strict=True):
            module = graph.trace.module
            if graph not in editors:
                editors[graph] = Editor(simplified(module, inputs), module)
                to_integers(editors[graph], recipe)
                editors[graph].finish()
            found = simulate(editors[graph].graph, module, inputs)
            for position, expected in enumerate(exact):
                if isinstance(expected, Tensor) and expected.numel():
                    differences[position].add(found[position], expected)
        return max((difference.relative for difference in differences.values()), default=0.0)

    def _run_in_float(self, batch: Batch) -> list[Any]:
        graph = batch.graph
        names = {product.node: name for name, product in graph.products.items() if name in self._layers}

        def watch(node: Node, exact: Any, values: Mapping[Node, Any]) -> None:
            if name := names.get(node):
                self._differences[name].add(_in_int8(Product(node), self._layers[name], values), exact.float())

        return simulate(graph.editor.graph, graph.trace.module, batch.inputs, watch)[: graph.trace.ending.output_count]


def _in_int8(product: Product, layer: Layer, values: Mapping[Node, Tensor]) -> Tensor:
    """What one layer gives in int8, from its exact input."""
    scale, shift, input_scale, zero_point = map(product.along_axis_1, layer[1:])
    units = fake_quantize(values[product.x].float(), input_scale, zero_point, LOWEST, HIGHEST) / input_scale
    y = product.apply(units, layer.filter.float()) * scale + shift
    if product.bias is None:
        return y
    return y + (product.along_axis_1(values[product.bias]) if product.is_convolution else values[product.bias])
