"""What calibration decided, and the pass that applies it to the float model's graph for any input shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ....layouts.errors import BadParamError, NotSupportedError
from ...pytorch.nodes import ancestors
from ...pytorch.quantized import fake_quantize
from .editing import Editor, example
from .placement import Flow, activation_names
from .products import Product, named_products, origin

LOWEST, HIGHEST = -128, 127


class Quantizer(NamedTuple):
    """The grid of an int8 activation: the integer q stands for `(q - zero_point) * scale`."""

    scale: Tensor
    zero_point: Tensor


class Layer(NamedTuple):
    """A product in int8. Its result is `scale * product(q - input_zero_point, filter) + shift`, plus the float bias."""

    filter: Tensor
    scale: Tensor
    shift: Tensor
    input_scale: Tensor
    input_zero_point: Tensor


@dataclass(frozen=True)
class Recipe:
    """A model's int8 layers and activations. Each is whole by itself, so it holds in whatever graph it is found."""

    sources: Mapping[str, str]
    """For each int8 layer, the `origin` of the float weights that it was made from."""
    tensors: Mapping[str, Tensor]
    """The fields of each `Layer` and `Quantizer`, as `name:field`."""

    @classmethod
    def of(
        cls, sources: Mapping[str, str], layers: Mapping[str, Layer], quantizers: Mapping[str, Quantizer]
    ) -> "Recipe":
        records: list[tuple[str, Layer | Quantizer]] = [*layers.items(), *quantizers.items()]
        fields = ((f"{name}:{field}", value) for name, record in records for field, value in record._asdict().items())
        return cls(sources, {name: value.contiguous() for name, value in fields})

    def to(self, device: torch.device) -> "Recipe":
        return Recipe(self.sources, {name: tensor.to(device) for name, tensor in self.tensors.items()})

    def layer(self, name: str, product: Product) -> Layer:
        """Raises BadParamError unless the tensors suit the product, which in a loaded model they may not."""
        per_filter, per_channel = (torch.float32, (product.filters,)), (torch.float32, (product.channels,))
        wanted = (torch.int8, example(product.w).shape), per_filter, per_filter, per_channel, per_channel
        for field, (dtype, shape) in zip(Layer._fields, wanted, strict=True):
            found = self.tensors.get(f"{name}:{field}")
            if found is None or (found.dtype, found.shape) != (dtype, shape):
                described = "absent" if found is None else f"{found.dtype} of shape {list(found.shape)}"
                raise BadParamError(f"the {field} of {name} is {described}, expected {dtype} of shape {list(shape)}")
        return Layer(*(self.tensors[f"{name}:{field}"] for field in Layer._fields))

    def quantizer(self, name: str, node: Node) -> Quantizer | None:
        """The grid of a result, if it has one that fits its present shape."""
        found = [self.tensors[key] for field in Quantizer._fields if (key := f"{name}:{field}") in self.tensors]
        shape = example(node).shape
        for values in found:
            if values.ndim != len(shape) or any(n not in (1, shape[axis]) for axis, n in enumerate(values.shape)):
                return None
        return Quantizer(*found) if len(found) == len(Quantizer._fields) else None


def apply(recipe: Recipe, editor: Editor) -> None:
    """Round the recipe's activations, and give its products their int8 filters. All of it is still in floats."""
    products = named_products(editor)
    names = activation_names(editor, products)
    chosen = {name: p for name, p in products.items() if recipe.sources.get(name) == origin(p.w, editor)}
    readers = Flow(editor, chosen.values()).readers
    for node, name in names.items():
        users = [user for user in node.users if user in readers]
        if users and "example" in node.meta and (quantizer := recipe.quantizer(name, node)):
            rounded = _rounded(editor, node, quantizer)
            for user in users:
                user.replace_input_with(node, rounded)
    for name, product in chosen.items():
        _replace(editor, product, recipe.layer(name, product))
    _require_weights(editor)


def _rounded(editor: Editor, x: Node, quantizer: Quantizer) -> Node:
    grid = (editor.constant(values, x.next) for values in quantizer)
    return editor.call(x, fake_quantize, x, *grid, LOWEST, HIGHEST)


def _replace(editor: Editor, product: Product, layer: Layer) -> None:
    """Make a product one of whole numbers. Rounding its input changes nothing where that was on the grid already."""
    node, dtype = product.node, example(product.node).dtype
    grid = Quantizer(product.along_axis_1(layer.input_scale), product.along_axis_1(layer.input_zero_point))
    x = editor.affine(_rounded(editor, product.x, grid), 1 / grid.scale.double(), 0)
    w = editor.affine(editor.constant(layer.filter, node), 1, 0)
    if product.is_convolution:
        y = editor.call(node, torch.ops.aten.convolution.default, x, w, None, *product.geometry, dtype=torch.float32)
    else:
        y = editor.call(node, torch.ops.aten.mm.default, x, w, dtype=torch.float32)
    y = editor.affine(y, product.along_axis_1(layer.scale), product.along_axis_1(layer.shift), dtype)
    editor.replace(node, with_bias(editor, product, y))


def with_bias(editor: Editor, product: Product, y: Node) -> Node:
    """A node for y plus a product's bias."""
    if (bias := product.bias) is None:
        return y
    if product.is_convolution:
        shape = product.along_axis_1(example(bias)).shape
        bias = editor.call(bias, torch.ops.aten.view.default, bias, list(shape))
        editor.reshape(bias, shape, list(range(len(shape))))
    return editor.call(y, torch.ops.aten.add.Tensor, y, bias)


def _require_weights(editor: Editor) -> None:
    """Raise if the graph still reads a float filter that the model no longer holds."""
    for node in ancestors([editor.graph.output_node()], lambda node: True):
        if node.op == "get_attr" and "name" in node.meta and editor.value(node).is_meta:
            raise NotSupportedError(
                f"for these inputs the model uses {node.meta['name']} in another way than it did for the first "
                "calibration batch, and only the int8 form was kept; put such a batch first, or name the layer "
                "in keep_float"
            )
