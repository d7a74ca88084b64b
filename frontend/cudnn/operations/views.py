"""The operations that only rearrange."""

from collections.abc import Sequence

from ....layouts import fields
from ....layouts.errors import BadParamError
from ....ops.ir.pointwise import Pointwise
from ....ops.ir.tensor import Tensor
from ....ops.ir.view import Concat, concatenated_shape
from ....ops.shape.reshape import Reshape, ReshapeMode
from ....ops.shape.views import Slice, slice_ranges
from ...symbolic.symbol import Symbol
from .. import enums
from ..enums import data_type
from ..lowering import Lowering, Strides, channels_last, ordered_like
from ..recording import Method, Recording
from ..tensors import tensor

NOT_SET = data_type.NOT_SET


def _write_alike(graph: Lowering, input: tensor, shape: Sequence[int], strides: Strides) -> Tensor:
    """The output Y, which must have its input's type."""
    given = graph.inferred[input].data_type
    y = graph.write("Y", shape, strides, last_resort=given)
    if (made := graph.inferred[graph.node.outputs["Y"]].data_type) is not given:
        raise BadParamError(f"{y.name} is {made.name}, expected its input's {given.name}; call set_data_type on it")
    return y


def _reshape(
    graph: Lowering, input: tensor, name: str = "", reshape_mode: enums.reshape_mode = enums.reshape_mode.VIEW_ONLY
) -> None:
    x, mode = graph.read(input), ReshapeMode[reshape_mode.name]
    if mode is ReshapeMode.LOGICAL:
        y = _write_alike(graph, input, (), channels_last)
    else:
        y = graph.write("Y", (), channels_last, last_resort=graph.inferred[input].data_type)
    graph.add_operation(Reshape(x, y, mode))


def _transpose(
    graph: Lowering, input: tensor, permutation: Sequence[int], compute_data_type: data_type = NOT_SET, name: str = ""
) -> None:
    x = graph.read(input)
    if sorted(permutation) != list(range(len(x.dim))):
        raise BadParamError(f"the permutation is {list(permutation)}, expected each of 0 to {len(x.dim) - 1} once")
    view, stride = Symbol.of(graph, x).permute(permutation), graph.inferred[input].stride
    y = _write_alike(graph, input, view.shape, lambda _: [stride[axis] for axis in permutation])
    graph.add_operation(Pointwise.copy(view.tensor, y))


def _slice(
    graph: Lowering,
    input: tensor,
    slices: Sequence[slice] = (),
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    """The axes after the last slice are taken whole."""
    x, bounds = graph.read(input), []
    if len(slices) > len(x.dim):
        raise BadParamError(f"there are {len(slices)} slices, expected at most {len(x.dim)}, one for each axis")
    for axis, extent in enumerate(x.shape):
        picked = slices[axis] if axis < len(slices) else slice(None)
        fields.integer(1 if picked.step is None else picked.step, f"the step on axis {axis}", least=1)
        bounds.append(picked.indices(extent))
    start, stop, step = zip(*bounds, strict=True)
    stride = [own * distance for own, distance in zip(graph.inferred[input].stride, step, strict=True)]
    y = _write_alike(graph, input, tuple(map(len, slice_ranges(x, start, stop, step))), lambda _: stride)
    graph.add_operation(Slice(x, y, start, stop, step))


def _concatenate(
    graph: Lowering, inputs: Sequence[tensor], axis: int, in_place_index: int | None = None, name: str = ""
) -> None:
    parts = tuple(map(graph.read, inputs))
    y = graph.write("Y", concatenated_shape(parts, axis), ordered_like(graph.inferred[inputs[0]].stride))
    graph.add_operation(Concat(parts, y, axis, in_place_index))


class ViewMethods(Recording):
    """`pygraph`'s operations that only rearrange."""

    reshape = Method(["Y"], _reshape)
    transpose = Method(["Y"], _transpose)
    slice = Method(["Y"], _slice)
    concatenate = Method(["Y"], _concatenate)
