"""Which activations are kept in int8: those that products read, and those that pass between kernels on the way.

A value is rounded where it is computed. It then stays int8 through views, concatenation and pooling.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from ...pytorch.functions import POINTWISE
from ...pytorch.nodes import operator_name, tensor_name
from .editing import Editor, argument, example, is_float
from .movement import RESHAPING, adds_zeros, averages, carried, moves
from .products import Product, numbered

aten = torch.ops.aten
_ELSEWHERE = -1  # in the place of a channel's number, for one that comes from another activation


@dataclass(frozen=True, eq=False)
class Activation:
    """A result that is rounded to int8."""

    node: Node
    axis: int | None
    """The axis of its channels, if each may have a scale of its own."""
    readers: Mapping[Product, Tensor]
    """For each product that reads it, which of its channels each of the product's is, or -1 for none."""
    is_symmetric: bool
    """Whether its zero must be the integer 0, since padding is added to it."""

    @property
    def channels(self) -> int:
        return 1 if self.axis is None else example(self.node).shape[self.axis]

    def shaped(self, vector: Tensor) -> Tensor:
        """A value for each channel, so that it broadcasts to the result."""
        return vector.reshape([-1 if axis == self.axis else 1 for axis in range(example(self.node).ndim)])


def is_pointwise(node: Node) -> bool:
    if node.target is aten.batch_norm.default:
        return not argument(node, 5)  # with running statistics
    return node.target in POINTWISE or node.target is aten._to_copy.default


def activation_names(editor: Editor, products: Mapping[str, Product]) -> dict[Node, str]:
    """A name for each computed result, from its shortest way to a layer or an output, such as `mul > add.1 > conv`.

    A trace for another shape may have more operators or fewer. A result then keeps its name or gets a new one, where
    numbering them would give it another's.
    """
    layers = {product.node: name for name, product in products.items()}
    ways: dict[Node, tuple[str, ...]] = {}

    def way_through(user: Node, node: Node) -> tuple[str, ...]:
        if user in layers:
            return (layers[user],)
        if moves(user) and user.target is not aten.cat.default:
            return ways[user]
        return (f"{operator_name(user)}.{user.all_input_nodes.index(node)}", *ways[user])

    for node in reversed(editor.graph.nodes):
        ways[node] = min((way_through(user, node) for user in node.users), key=len, default=())
    nodes = [node for node in editor.graph.nodes if node not in editor.constants and not moves(node)]
    return dict(zip(nodes, numbered(" > ".join((tensor_name(node), *ways[node])) for node in nodes), strict=True))


class Flow:
    """The part of a graph that lies between some int8 products."""

    def __init__(self, editor: Editor, products: Collection[Product]) -> None:
        self._editor, self._products = editor, {product.node: product for product in products}
        self._nodes = [node for node in editor.graph.nodes if node not in editor.constants and is_float(node)]
        self._sources = {node for product in products for node in self._computed(product.x)}
        self._after = {*self._products, *self._sources}  # what follows from int8 values by work that can stay so
        between = set()
        for node in self._nodes:
            is_local = moves(node) or is_pointwise(node) or _averages_pixels(node)
            if is_local and self._after.issuperset(editor.varying(node)):
                self._after.add(node)
                between.add(node)
        self.readers = set(self._products)
        """The nodes that read their operands rounded. Any other, such as a norm or an output, gets them in float."""
        for node in reversed(self._nodes):
            if node in between and not self.readers.isdisjoint(node.users):
                self.readers.add(node)

    def activations(self) -> list[Activation]:
        stored, kernels = set(self._sources), self._kernels()
        for node in self.readers - self._products.keys():
            for operand in self._editor.varying(node):
                if self._leaves_its_kernel(operand, node, kernels):
                    stored.update(self._computed(operand))
        return [self._activation(node, kernels[node]) for node in sorted(stored)]

    def _computed(self, node: Node) -> list[Node]:
        """The results that a node's elements are moved from, or the node itself."""
        found, pending = {}, [node]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = not moves(node)
                pending += self._editor.varying(node) if moves(node) else []
        return [node for node, is_computed in found.items() if is_computed]

    def _kernels(self) -> dict[Node, Node]:
        """For each result, the node in whose kernel it is likely to be computed: the deepest that starts one."""
        kernels: dict[Node, Node] = {}
        depths: dict[Node, int] = {}
        for node in self._editor.graph.nodes:
            before = [kernels[operand] for operand in self._editor.varying(node)]
            latest = max(before, key=lambda kernel: (depths[kernel], kernel), default=None)
            if latest and (is_pointwise(node) or node.target in RESHAPING or node.target is aten.expand.default):
                kernels[node] = latest
            else:
                kernels[node], depths[node] = node, depths[latest] + 1 if latest else 0
        return kernels

    def _leaves_its_kernel(self, operand: Node, user: Node, kernels: Mapping[Node, Node]) -> bool:
        """Whether a full-size operand reaches its user through memory."""
        is_broadcast = is_pointwise(user) and example(operand).numel() < example(user).numel()
        return kernels[operand] is not kernels[user] and not is_broadcast

    def _activation(self, node: Node, kernel: Node) -> Activation:
        """A result's description. Its channels are those that its readers see, or else the filters that made it."""
        reached = self._reached(node)
        readers = [p for moved in reached for user in moved.users if (p := self._products.get(user)) and p.x is moved]
        pads = any(adds_zeros(user) for moved in reached for user in moved.users if user in self.readers)
        is_symmetric = pads or any(product.reads_zeros for product in readers)
        shape, maker = example(node).shape, self._products.get(kernel)
        axes = [1, len(shape) - 1] if len(shape) > 1 else []
        if not readers:
            axes = [axis for axis in axes if maker and shape[axis] == maker.filters]
            axes = axes if maker and maker.is_convolution else axes[::-1]
        for axis in (*axes, None):
            found = Activation(node, axis, {}, is_symmetric)
            numbers = _channel_numbers(found, reached)
            seen = {product: _per_channel(numbers[product.x], product, found.channels) for product in readers}
            usable = {product: channels for product, channels in seen.items() if channels is not None}
            if len(usable) == len(seen):
                break
        return replace(found, readers=usable)

    def _reached(self, node: Node) -> list[Node]:
        """A result, and the nodes that move it on towards products."""
        found, pending = set(), [node]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += (user for user in node.users if user in self.readers and moves(user))
        return sorted(found)


def _averages_pixels(node: Node) -> bool:
    """Whether it is a pooling, an interpolation or a mean over an image. Any other mean is part of a norm."""
    if node.target is aten.mean.dim and averages(node):
        rank = example(node.all_input_nodes[0]).ndim
        return rank > 3 and sorted(axis % rank for axis in argument(node, 1) or ()) == list(range(2, rank))
    return averages(node)


def _channel_numbers(activation: Activation, reached: Collection[Node]) -> dict[Node, Tensor | None]:
    """For each node that an activation reaches, the channel that each element comes from. None where they mix."""
    numbers: dict[Node, Tensor | None] = {}

    def numbers_of(node: Node) -> Tensor:
        found = numbers.get(node)
        return torch.full([1] * example(node).ndim, _ELSEWHERE, dtype=torch.float64) if found is None else found

    for node in reached:
        if node is activation.node:
            numbers[node] = activation.shaped(torch.arange(activation.channels, dtype=torch.float64))
        elif any(numbers.get(operand, ()) is None for operand in node.all_input_nodes):
            numbers[node] = None
        else:
            numbers[node] = carried(node, numbers_of)
    return numbers


def _per_channel(numbers: Tensor | None, product: Product, channels: int) -> Tensor | None:
    """The numbers as one for each of a product's channels, if they vary along those and along nothing else."""
    if numbers is None or numbers.numel() != numbers.shape[1] or (numbers.numel() == 1 and channels > 1):
        return None
    return numbers.flatten().long().expand(product.channels)
