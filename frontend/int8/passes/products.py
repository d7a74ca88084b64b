"""Convolutions, transposed convolutions and linear layers, seen alike: as groups of filters over channels."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ....ops.runtime import store
from ...pytorch.nodes import ancestors, layer_name
from .editing import Editor, arguments, example, is_float

aten = torch.ops.aten
PRODUCTS = (aten.convolution.default, aten.mm.default, aten.addmm.default)


@dataclass(frozen=True)
class Product:
    """A node that sums products of x and w. Axis 1 of x has the channels, and axis 1 of the result the filters."""

    node: Node

    @property
    def is_convolution(self) -> bool:
        return self.node.target is aten.convolution.default

    @property
    def x(self) -> Node:
        return arguments(self.node)[self.node.target is aten.addmm.default]

    @property
    def w(self) -> Node:
        return arguments(self.node)[1 + (self.node.target is aten.addmm.default)]

    @property
    def bias(self) -> Node | None:
        if self.is_convolution:
            return arguments(self.node)[2]
        return arguments(self.node)[0] if self.node.target is aten.addmm.default else None

    @property
    def geometry(self) -> tuple[Any, ...]:
        """A convolution's stride, padding, dilation, transposed, output padding and groups."""
        return arguments(self.node)[3:] if self.is_convolution else ()

    @property
    def groups(self) -> int:
        return self.geometry[5] if self.is_convolution else 1

    @property
    def is_transposed(self) -> bool:
        return self.is_convolution and self.geometry[3]

    @property
    def has_channels_first(self) -> bool:
        """Whether w has the channels on axis 0, and a group's filters on axis 1. Otherwise they are swapped."""
        return self.is_transposed or not self.is_convolution

    @property
    def reads_zeros(self) -> bool:
        """Whether some taps fall outside x, so that a zero point would shift each pixel by another amount."""
        return self.is_transposed or (self.is_convolution and any(self.geometry[1]))

    @property
    def taps_share(self) -> float:
        """The share of a filter's taps that one result sums over."""
        return 1 / math.prod(self.geometry[0]) if self.is_transposed else 1

    @property
    def channels(self) -> int:
        return example(self.x).shape[1]

    @property
    def filters(self) -> int:
        return example(self.node).shape[1]

    def grouped(self, w: Tensor) -> Tensor:
        """Values in the shape of w, as `[groups, filters of a group, channels of a group, taps]`."""
        w = w.reshape(self.groups, len(w) // self.groups, w.shape[1], -1)
        return w.transpose(1, 2) if self.has_channels_first else w

    def ungrouped(self, w: Tensor) -> Tensor:
        """The inverse of `grouped`."""
        return (w.transpose(1, 2) if self.has_channels_first else w).reshape(example(self.w).shape)

    def per_weight(self, vector: Tensor) -> Tensor:
        """A value for each channel of x, so that it broadcasts to the `grouped` weights."""
        return vector.reshape(self.groups, 1, -1, 1)

    def along_axis_1(self, vector: Tensor) -> Tensor:
        """A value for each channel or each filter, so that it broadcasts to x or to the result."""
        return vector.reshape(1, -1, *[1] * (example(self.node).ndim - 2))

    def apply(self, x: Tensor, w: Tensor) -> Tensor:
        """The product of other operands, without the bias."""
        return aten.convolution(x, w, None, *self.geometry) if self.is_convolution else x @ w


def refusal(product: Product, editor: Editor) -> str | None:
    """Why a product cannot be given int8 weights, if it cannot."""
    if not all(map(is_float, (product.node, product.x, product.w))):
        return "its tensors are not floats of a known shape, or one is empty"
    if product.w not in editor.constants:
        return "its second operand depends on the input, and is no weight"
    if not weight_names(product.w):
        return "its weights are made in forward, and are no parameters"
    if product.node.kwargs:
        return "it scales its product or its bias"
    return None


def weight_names(w: Node) -> list[str]:
    """The parameters and buffers that a constant is computed from."""
    attributes = (node for node in ancestors([w], lambda node: True) if node.op == "get_attr")
    return [node.meta["name"] for node in attributes if "name" in node.meta]


def origin(w: Node, editor: Editor) -> str:
    """How a constant is computed, in words that are equal for two traces only if its values are."""
    steps = {node: number for number, node in enumerate(ancestors([w], lambda node: True))}

    def described(node: Node) -> str:
        if node.op == "get_attr":
            return node.meta.get("name") or store.digest(repr(editor.value(node).tolist()))
        options = {key: value for key, value in node.kwargs.items() if key != "device"}
        name = getattr(node.target, "__name__", node.target)
        return f"{name}{map_arg((node.args, options), lambda operand: f'#{steps[operand]}')}"

    return "; ".join(map(described, steps))


def named_products(editor: Editor) -> dict[str, Product]:
    """The products that depend on the input, by the path of their layer, or else by the name of their weight."""
    products = [Product(n) for n in editor.graph.nodes if n.target in PRODUCTS and n not in editor.constants]

    def name(product: Product) -> str:
        weights = weight_names(product.w) if product.w in editor.constants else []
        return layer_name(product.node) or next(iter(weights), "product").removesuffix(".weight")

    return dict(zip(numbered(map(name, products)), products, strict=True))


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with `#2` after the second of a kind, and so on."""
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return found
