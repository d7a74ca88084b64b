"""The importer's policy for an int8 model: its passes, and how its activations lie in memory."""

import functools
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph, GraphModule

from ....layouts import DataType
from ....layouts.algebra import packed_strides
from ....layouts.errors import BadParamError
from ....ops.convolution.operations import Convolution
from ....ops.ir.graph import Graph as OperationGraph
from ....ops.ir.tensor import VECTOR_BYTES, Tensor
from ....ops.shape.reshape import Reshape
from ...pytorch.importer import Policy
from . import recipe as recipes
from .editing import Editor
from .integer import make_integer
from .padding import pad_channels
from .recipe import Recipe


class _Layout(NamedTuple):
    """How int8 images lie in memory."""

    lanes: int
    multiple: int
    """What their channels are padded to a multiple of."""


_LAYOUTS = {"x32": _Layout(lanes=32, multiple=32), "nhwc": _Layout(lanes=1, multiple=VECTOR_BYTES)}


def check_layout(layout: object) -> str:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise BadParamError(f"the layout is {layout!r}, expected {' or '.join(map(repr, _LAYOUTS))}")
    return layout


def int8_policy(recipe: Recipe, layout: str, tune: bool) -> Policy:
    lanes, multiple = _LAYOUTS[layout]

    def quantize(graph: Graph, module: GraphModule) -> None:
        editor = Editor(graph, module)
        to_integers(editor, recipe)
        pad_channels(editor, multiple)
        editor.finish()

    return Policy(tune=tune, passes=[quantize], arrange=functools.partial(_arranged, lanes=lanes))


def to_integers(editor: Editor, recipe: Recipe) -> None:
    """Turn a float or fake-quantised graph into its int8 form."""
    recipes.apply(recipe, editor)
    make_integer(editor)


def _arranged(graph: OperationGraph, lanes: int) -> OperationGraph:
    """The graph with its int8 images channels-last, or in NCHW_VECT_C where their channels fill the vectors."""
    images = {uid for uid, tensor in graph.tensors.items() if len(tensor.shape) > 2 and tensor.layout.order[-1] == 1}
    images |= {operation.inputs[0].id for operation in graph.operations if isinstance(operation, Convolution)}
    for operation in graph.operations:
        if isinstance(operation, Reshape):  # its two sides describe the same addresses
            images -= {operation.x.id, operation.y.id}
        images -= {tensor.id for tensor in operation.inputs if tensor.shape != graph.tensors[tensor.id].shape}

    def arranged(tensor: Tensor) -> Tensor:
        if tensor.id not in images or not tensor.is_virtual or tensor.data_type is not DataType.INT8:
            return tensor
        batch, channels, *pixel = tensor.shape
        if lanes == 1 or channels % lanes:
            return replace(tensor, stride=packed_strides(tensor.shape, (0, *range(2, len(tensor.shape)), 1)))
        dim = (batch, channels // lanes, *pixel)
        return replace(tensor, dim=dim, stride=packed_strides(dim), vector_count=lanes, vector_dimension=1)

    return OperationGraph.of([operation.with_tensors(arranged) for operation in graph.operations])
