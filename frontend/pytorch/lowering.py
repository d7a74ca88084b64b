"""Apply the rules to the nodes of a concrete graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from ...layouts.errors import Error, NotSupportedError
from ..classic.call import TensorSpec
from ..core.handle import Handle
from .nodes import tensor_name
from .rules import RULES
from .values import Result, Value, ViewBuilder

_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
)


def refusal(node: Node) -> str | None:
    """Why a node cannot join a region, if it cannot. Its rule is tried on inputs of the right shapes.

    It is not for a `getitem`, which runs on the side that makes its tuple.
    """
    if node.target not in RULES:
        return "tridnn has no such operation"
    nodes = (node, *node.all_input_nodes)
    if not all("example" in tensor.meta for tensor in nodes):
        return "it depends on a size or a number that only the data decides, or on a tensor that is not strided"
    examples, devices = (
        [e for each in nodes for e in _examples(each) if e is not None],
        {each.meta["device"] for each in nodes},
    )
    if other := next((example.dtype for example in examples if example.dtype not in _TYPES), None):
        return f"it involves {other}, which tridnn does not take"
    if not all(example.numel() for example in examples):
        return "one of its tensors is empty"
    if len(devices) > 1:
        return f"its tensors are on {' and '.join(sorted(map(str, devices)))}"
    try:
        handle = Handle(*devices)
        handle.describe()  # raises for a GPU that the kernels do not run on
        builder = ViewBuilder(handle)
        lowered(node, builder, lambda source: declared(builder, source, traced_spec(source)))
    except Error as error:
        return str(error)
    return None


def spec_of(example: torch.Tensor) -> TensorSpec:
    """Of a meta tensor that stands for freshly allocated memory."""
    return TensorSpec(tuple(example.shape), example.stride(), example.dtype, is_aligned=True)


def traced_spec(node: Node) -> TensorSpec:
    return spec_of(node.meta["example"])


def declared(builder: ViewBuilder, node: Node, spec: TensorSpec, is_weight: bool = False) -> Value:
    """A node's result as an input of the graph."""
    view = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta")
    return Value(builder.declare(node, spec, tensor_name(node), is_weight), view)


def lowered(node: Node, builder: ViewBuilder, value_of: Callable[[Node], Result]) -> Result:
    """Add a node's operations to the graph. Its result gets the type that torch gives it."""
    arguments, options = map_arg((node.args, node.kwargs), value_of)  # type: ignore[arg-type]
    builder.current_name = tensor_name(node)
    result = RULES[node.target](*arguments, **options)
    if isinstance(result, tuple):
        pairs = zip(result, _examples(node), strict=True)
        return tuple(None if value is None or example is None else _like(value, example) for value, example in pairs)
    return _like(result, node.meta["example"])


def _examples(node: Node) -> tuple[Any, ...]:
    example = node.meta["example"]
    return example if isinstance(example, tuple) else (example,)


def _like(value: Value, example: torch.Tensor) -> Value:
    if not example.ndim and value.shape == (1,):  # a graph's tensors have at least one axis
        value = replace(value, view=value.view[0])
    if value.shape != example.shape:
        raise NotSupportedError(f"tridnn's result would have shape {list(value.shape)}, not {list(example.shape)}")
    return value.typed(example.dtype)
