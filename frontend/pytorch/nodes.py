"""Questions about the nodes of a graph of ATen operators."""

import operator
import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ...ops.runtime.torch_private import argument_names, mutates_arguments


def is_operator(node: Node) -> bool:
    """Whether it is a call that makes tensors, and not one that picks from a tuple or computes a size."""
    makes_tensors = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    return node.op == "call_function" and node.target is not operator.getitem and makes_tensors


def is_view(node: Node) -> bool:
    """Whether its result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def conversion_growth(node: Node) -> int:
    """The bytes that each element gains, if a call only converts between floats, and otherwise 0."""
    if node.target is not torch.ops.aten._to_copy.default:
        return 0
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    if before is None or after is None or before.device != after.device:
        return 0
    return after.itemsize - before.itemsize if before.is_floating_point() and after.is_floating_point() else 0


def writes_input(node: Node) -> bool:
    """Whether it is one of the calls at the end of a functional graph that put new values into its inputs."""
    written = node.args[0] if node.op == "call_function" and node.args else None
    first = written[0] if isinstance(written, list) and written else written
    return isinstance(first, Node) and first.op == "placeholder" and mutates_arguments(node.target)


def operator_name(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    namespace = getattr(node.target, "namespace", "aten")
    return f"{namespace}." * (namespace != "aten") + getattr(packet, "__name__", str(packet))


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments that a call was given, by their names in its operator's schema."""
    return dict(zip(argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)


def layer_name(node: Node) -> str:
    """The path of the module whose code made the call, such as `layer1.0.conv1`. It is empty for the model itself."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("", None)}
    path, _ = next(reversed(stack.values()))
    path = re.sub(r"^.*?[LG]\['\w+'\]|\._modules|\.?_orig_mod", "", path)
    return ".".join(re.findall(r"[\w-]+", path))


def tensor_name(node: Node) -> str:
    """What messages call a node's result, such as `layer1.0.conv1/convolution`."""
    if node.op != "call_function":
        return node.meta.get("name", node.name)
    return "/".join(filter(None, (layer_name(node), operator_name(node))))


def constants_of(graph: Graph, weights: Container[Node], varying: Container[Node] = ()) -> set[Node]:
    """The weights, and all that is computed from nothing else, by any calls but the `varying` ones."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_pure = node.op == "call_function" and is_repeatable(node) and node not in varying
        if node in weights or node.op == "get_attr" or (is_pure and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def is_repeatable(node: Node) -> bool:
    """Whether it may be moved, or run more or less often. Nothing is known of other libraries' operators."""
    if node.target is operator.getitem or node.meta.get("is_repeatable"):
        return True
    tags = getattr(node.target, "tags", ())
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return is_aten and torch.Tag.nondeterministic_seeded not in tags and not node.is_impure()


def ancestors(nodes: Iterable[Node], is_included: Callable[[Node], bool]) -> dict[Node, None]:
    """These nodes and the included ones that lead to them, in the graph's order."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += filter(is_included, node.all_input_nodes)
    return dict.fromkeys(sorted(found))


def evaluate(node: Node, known: dict[Node, Any], module: torch.nn.Module) -> Any:
    """A constant's value. `known` starts with the weights, and keeps what is computed on the way."""
    for step in () if node in known else ancestors([node], lambda source: source not in known):
        if step.op == "get_attr":
            known[step] = operator.attrgetter(str(step.target))(module)
        else:
            arguments, options = map_arg((step.args, step.kwargs), known.__getitem__)
            known[step] = step.target(*arguments, **options)  # type: ignore[operator]
    return known[node]


def with_strides(tensor: torch.Tensor, strides: tuple[Any, ...]) -> torch.Tensor:
    """The tensor, or a copy of it if it has other strides."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
