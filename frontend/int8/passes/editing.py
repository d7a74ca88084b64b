"""Edit a concrete graph, keeping what the importer needs to know of each node."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ...pytorch.nodes import constants_of, evaluate
from ...pytorch.quantized import affine

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
_TOLERANCE = 1e-6  # scales are kept in float32, so those that should cancel leave a few of its roundings


def example(node: Node) -> Tensor:
    """A meta tensor with the shape, strides and type of a node's result."""
    return node.meta["example"]


def is_tensor(node: object) -> bool:
    """Whether it is a node whose result is one tensor of a known shape, and not an empty one."""
    return isinstance(node, Node) and isinstance(node.meta.get("example"), Tensor) and example(node).numel() > 0


def is_float(node: object) -> bool:
    return isinstance(node, Node) and is_tensor(node) and example(node).is_floating_point()


def arguments(node: Node) -> tuple[Any, ...]:
    """A call's positional arguments, whose types its operator fixes."""
    return node.args


def argument(node: Node, position: int, default: Any = None) -> Any:
    """A call's positional argument, which tracing leaves out if it and all that follow are the defaults."""
    return node.args[position] if position < len(node.args) else default


def source(node: Node) -> Node:
    """The node that is a call's first argument."""
    return argument(node, 0)


class Editor:
    """A concrete graph, and the values of its constants.

    While a graph is edited, each `affine` holds its scale and shift as float64 tensors of its own rank, on the CPU.
    """

    def __init__(self, graph: Graph, module: GraphModule) -> None:
        self.graph, self._module = graph, module
        self.constants = constants_of(graph, ())
        self._added: dict[Node, Tensor] = {}
        self._split_by_slicing()

    def varying(self, node: Node) -> list[Node]:
        """A node's operands that depend on the model's inputs."""
        return [operand for operand in node.all_input_nodes if operand not in self.constants]

    def value(self, constant: Node) -> Tensor:
        return evaluate(constant, dict(self._added), self._module)

    def constant(self, value: Tensor, user: Node) -> Node:
        """A new constant, on the device of the node that is to read it."""
        with self.graph.inserting_before(user):
            node = self.graph.create_node("get_attr", "constant")
        self._added[node] = value = value.to(user.meta["device"])
        stand_in = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        node.meta |= {"example": stand_in, "val": stand_in, "device": user.meta["device"]}
        self.constants.add(node)
        return node

    def call(self, like: Node, target: Callable[..., Any], *arguments: Any, dtype: torch.dtype | None = None) -> Node:
        """A new node with the shape and the layer of `like`. It goes straight after that and its own operands."""
        with self.graph.inserting_before(self.graph.output_node()):
            node = self.graph.call_function(target, arguments)
        max(like, *node.all_input_nodes).append(node)
        stand_in = torch.empty_like(example(like), dtype=dtype)
        node.meta = like.meta | {"example": stand_in, "val": stand_in, "is_repeatable": True}
        if not self.varying(node):
            self.constants.add(node)
        return node

    def affine(self, x: Node, scale: Tensor | float, shift: Tensor | float, dtype: torch.dtype = torch.float32) -> Node:
        """A new node for x * scale + shift."""
        rank = example(x).ndim
        return self.call(x, affine, x, compact(scale, rank), compact(shift, rank), dtype, dtype=dtype)

    def reshape(self, node: Node, shape: Sequence[int], order: Sequence[int] | None = None) -> None:
        """Say that a node's result has another shape, or another order of axes in memory."""
        own = example(node)
        order = list(order or sorted(range(own.ndim), key=lambda axis: -own.stride()[axis]))
        node.meta["example"] = node.meta["val"] = torch.empty_permuted(shape, order, dtype=own.dtype, device="meta")

    def replace(self, node: Node, other: Node) -> None:
        node.replace_all_uses_with(other)
        self.discard(node)

    def discard(self, node: Node) -> None:
        """Erase a node if nothing reads it, and so on with its operands."""
        pending = [node]
        while pending:
            node = pending.pop()
            if not node.users and not node.is_impure() and "is_erased" not in node.meta:
                pending += node.all_input_nodes
                node.meta["is_erased"] = True
                self.graph.erase_node(node)

    def finish(self) -> None:
        """Make constants of the tensors that each `affine` holds, and give the module the constants that are read."""
        for node in self.graph.find_nodes(op="call_function", target=affine):
            x, scale, shift, dtype = node.args
            node.args = x, self._operand(scale, 1, node), self._operand(shift, 0, node), dtype
        for node, value in self._added.items():
            if node.users:
                node.target = f"int8_constant_{len(vars(self._module))}"
                setattr(self._module, node.target, value)

    def _operand(self, value: Any, neutral: float, user: Node) -> Node | float | None:
        if value.numel() > 1:
            return self.constant(value.float().contiguous(), user)
        return None if abs(float(value) - neutral) < _TOLERANCE * neutral or not value else float(value)

    def _split_by_slicing(self) -> None:
        """Give each part of a split a node of its own, so that every node that moves values has one result."""
        for node in self.graph.find_nodes(op="call_function", target=operator.getitem):
            whole, index = node.args
            if whole.target in (*_SPLITS, aten.unbind.int) and "example" in whole.meta:
                node.meta["nn_module_stack"] = whole.meta.get("nn_module_stack")
                if whole.target is aten.unbind.int:
                    node.target, node.args = aten.select.int, (whole.args[0], argument(whole, 1, 0), index)
                else:
                    axis = argument(whole, 2, 0)
                    sizes = [part.shape[axis] for part in whole.meta["example"][: index + 1]]
                    node.target, node.args = aten.slice.Tensor, (whole.args[0], axis, sum(sizes[:-1]), sum(sizes))
                self.discard(whole)


def compact(values: Tensor | float, rank: int) -> Tensor:
    """Values as a float64 tensor of this rank on the CPU, with an extent of 1 wherever they do not vary."""
    values = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    values = values.reshape((1,) * (rank - values.ndim) + values.shape)
    for axis in range(rank):
        if torch.allclose(first := values.narrow(axis, 0, 1), values, rtol=_TOLERANCE, atol=0):
            values = first
    return values
