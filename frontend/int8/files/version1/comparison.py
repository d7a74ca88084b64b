"""Check that a float model has a version 1 file's layers, as far as folding its batch norms lets one tell."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from .....layouts.errors import NotSupportedError
from ....pytorch.fusion import each_axis
from ....pytorch.nodes import ancestors, layer_name, operator_name
from .layers import Layer, Source, Weights
from .network import FLOAT_MODEL

_RESHAPES = ("flatten", "view", "reshape", "squeeze", "unsqueeze", "unflatten", "contiguous", "clone", "detach", "to")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_UNLISTED = (*_RESHAPES, *_DROPOUTS, "batch_norm", "new_zeros")


class _Line(NamedTuple):
    """A layer in words. Lines sort by how many layers lead up to them, whatever order those were called in."""

    depth: int
    text: str
    name: str = "the next layer"


def compare_and_drop_float_model(layers: Sequence[Layer], graph: Graph) -> None:
    """Leave only the file's layers in the exported graph of a `Network`. Raises if the float model's differ."""
    pairs: Any = graph.output_node().args[0]
    ours, theirs = zip(*(pair.args for pair in pairs), strict=True)
    x = graph.find_nodes(op="placeholder")[-1]
    if difference := _first_difference(layers, x, ours, theirs):
        raise NotSupportedError(f"for samples of shape {_sample_shape(x)} its layers differ: {difference}")
    graph.output_node().args = (ours,)
    needed = ancestors([graph.output_node()], lambda node: True)
    for node in reversed(graph.nodes):
        if node.op != "placeholder" and node not in needed:
            graph.erase_node(node)


def _first_difference(layers: Sequence[Layer], x: Node, ours: Sequence[Node], theirs: Sequence[Node]) -> str | None:
    lines = sorted(_traced_lines(x, theirs)), sorted(_stored_lines(layers))
    for found, wanted in itertools.zip_longest(*lines, fillvalue=_Line(0, "nothing")):
        if found.text != wanted.text:
            return f"{found.name} is {found.text}, where the packed model has {wanted.text[:200]}"
    for our, their in zip(map(_sample_shape, ours), map(_sample_shape, theirs), strict=True):
        if our != their:
            return f"an output is of shape {their}, where the packed model has {our}"
    return None


def _sample_shape(node: Node) -> list[int]:
    return list(node.meta["val"].shape[1:])


def _stored_lines(layers: Sequence[Layer]) -> Iterator[_Line]:
    depths = [0]
    for operator, arguments, options, _ in layers[1:]:
        if operator == "convolution":
            text = _product(arguments[1].shape, **options)
        elif operator == "softmax":
            text = "log_softmax" if options.get("log") else "softmax"
        else:
            text = _operation(operator, arguments, options)
        depths.append(
            max(depths[argument.number] for argument in arguments if isinstance(argument, Source)) + bool(text)
        )
        if text:
            yield _Line(depths[-1], text)


def _traced_lines(x: Node, outputs: Sequence[Node]) -> Iterator[_Line]:
    depths = {x: 0}
    for node in ancestors(outputs, lambda node: True):
        sources = [depths[source] for source in node.all_input_nodes if source in depths]
        if sources and isinstance(node.meta.get("val"), Tensor):
            text = _node_text(node, [_as_stored(argument, depths) for argument in node.args])
            depths[node] = max(sources) + bool(text)
            if text:
                yield _Line(depths[node], text, layer_name(node).partition(FLOAT_MODEL)[2] or operator_name(node))


def _as_stored(argument: Any, varying: dict[Node, int]) -> Any:
    """A node's argument as a file would describe it."""
    if isinstance(argument, Node) and isinstance(argument.meta["val"], Tensor):
        return Source(0) if argument in varying else Weights(argument.meta["val"].shape)
    return argument


def _node_text(node: Node, arguments: list[Any]) -> str:
    operator = operator_name(node).removesuffix("_")
    if operator in ("conv1d", "conv2d", "conv3d", "linear") and isinstance(arguments[1], Weights):
        return _product(arguments[1].shape, *arguments[3:])
    if operator == "mean":
        axes = node.all_input_nodes[0].meta["val"].ndim - 2
        return _operation(f"adaptive_avg_pool{axes}d", [[1] * axes], {})
    if operator.endswith("softmax"):
        return operator
    return "" if operator in _UNLISTED else _operation(operator, arguments, node.kwargs)


def _product(shape: Sequence[int], stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> str:
    """A convolution or a linear layer."""
    text = f"a product with {shape[0]} filters of {math.prod(shape[1:])} weights"
    for name, value, default in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        values = value if isinstance(value, str) else each_axis(value, len(shape) - 2)
        if any(item != default for item in values):
            text += f", {name}={values}"
    return text if groups == 1 else f"{text}, groups={groups}"


def _operation(operator: str, arguments: Sequence[Any], options: Any) -> str:
    """Empty for what may be half of a batch norm."""
    if operator in ("add", "mul") and any(isinstance(argument, Weights) for argument in arguments):
        return ""
    given = [repr(argument) for argument in arguments if not isinstance(argument, Source | Weights)]
    given += [f"{name}={value!r}" for name, value in options.items()]
    return f"{'prelu' if operator == '_prelu_kernel' else operator}({', '.join(given)})"
