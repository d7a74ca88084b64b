"""Convolution, its gradients and the matrix product."""

import contextlib
from collections.abc import Sequence

from ....layouts import DataType, fields
from ....layouts.dtypes import promote
from ....layouts.errors import Error
from ....ops.convolution.descriptor import ConvDesc, ConvolutionMode
from ....ops.convolution.operations import ConvolutionBackwardData, ConvolutionBackwardFilter, ConvolutionForward
from ....ops.convolution.problem import Problem
from ....ops.gemm.operand_types import operand_type
from ....ops.ir.tensor import Tensor
from ....ops.matmul.operation import MatMul, MatMulDesc, product_shape
from .. import enums
from ..enums import data_type
from ..lowering import Lowering, channels_last, row_major
from ..recording import Method, Recording
from ..tensors import tensor

NOT_SET = data_type.NOT_SET
CORRELATION = enums.convolution_mode.CROSS_CORRELATION
Ints = Sequence[int]


def _factors(graph: Lowering, a: Tensor, b: Tensor, compute_type: data_type) -> tuple[Tensor, Tensor, DataType]:
    """The operands, converted if they do not go together as they are, and the type of their sums."""
    types = {a.data_type, b.data_type}
    sums = (
        DataType.INT32
        if types == {DataType.INT8}
        else promote(*types, graph.compute_type(compute_type), DataType.FLOAT)
    )
    if all(kind.is_fp8 for kind in types) and graph.chosen_compute_type(compute_type) is data_type.FAST_FLOAT_FOR_FP8:
        sums = DataType.FAST_FLOAT_FOR_FP8
    with contextlib.suppress(Error):
        operand_type(a, b, sums)
        return a, b, sums
    floats = [kind for kind in types if kind.is_float and not kind.is_fp8]
    common = floats[0] if len(floats) == 1 else sums if floats or DataType.INT8 in types else DataType.DOUBLE
    a, b = (x if x.data_type is common and not x.is_by_value else graph.converted(x, common) for x in (a, b))
    return a, b, promote(DataType.for_compute(sums, "the compute type"), common)


def _convolve(
    graph: Lowering,
    operands: tuple[tensor, tensor],
    geometry: tuple[Ints, Ints, Ints, Ints],
    mode: enums.convolution_mode,
    compute_type: data_type,
) -> None:
    """The node's one output port tells the direction. `geometry` is both paddings, the stride and the dilation."""
    names = ("pre_padding", "post_padding", "stride", "dilation")
    for name, values in zip(names, geometry, strict=True):
        if not values:
            raise ValueError(f"{name.removeprefix('pre_')} is not set, expected one value for each spatial axis")
    before, after, stride, dilation = map(fields.integers, geometry, names, (0, 0, 1, 1))
    first, second, sums = _factors(graph, graph.read(operands[0]), graph.read(operands[1]), compute_type)
    desc = ConvDesc(sums, ConvolutionMode[mode.name], None, stride, dilation, before, after)
    if "Y" in graph.node.outputs:
        y = graph.write("Y", Problem(desc, first, second).y_shape, channels_last)
        graph.add_operation(ConvolutionForward(desc, first, second, y))
    elif "DX" in graph.node.outputs:
        graph.add_operation(ConvolutionBackwardData(desc, graph.write("DX", (), channels_last), second, first))
    else:
        graph.add_operation(ConvolutionBackwardFilter(desc, first, graph.write("DW", (), channels_last), second))


def _fprop(
    graph: Lowering,
    image: tensor,
    weight: tensor,
    padding: Ints = (),
    stride: Ints = (),
    dilation: Ints = (),
    convolution_mode: enums.convolution_mode = CORRELATION,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _convolve(graph, (image, weight), (padding, padding, stride, dilation), convolution_mode, compute_data_type)


def _fprop_uneven(
    graph: Lowering,
    image: tensor,
    weight: tensor,
    pre_padding: Ints = (),
    post_padding: Ints = (),
    stride: Ints = (),
    dilation: Ints = (),
    convolution_mode: enums.convolution_mode = CORRELATION,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _convolve(
        graph, (image, weight), (pre_padding, post_padding, stride, dilation), convolution_mode, compute_data_type
    )


def _dgrad(
    graph: Lowering,
    loss: tensor,
    filter: tensor,
    padding: Ints = (),
    stride: Ints = (),
    dilation: Ints = (),
    convolution_mode: enums.convolution_mode = CORRELATION,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _convolve(graph, (loss, filter), (padding, padding, stride, dilation), convolution_mode, compute_data_type)


def _dgrad_uneven(
    graph: Lowering,
    loss: tensor,
    filter: tensor,
    pre_padding: Ints = (),
    post_padding: Ints = (),
    stride: Ints = (),
    dilation: Ints = (),
    convolution_mode: enums.convolution_mode = CORRELATION,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _convolve(graph, (loss, filter), (pre_padding, post_padding, stride, dilation), convolution_mode, compute_data_type)


def _wgrad(
    graph: Lowering,
    image: tensor,
    loss: tensor,
    padding: Ints = (),
    stride: Ints = (),
    dilation: Ints = (),
    convolution_mode: enums.convolution_mode = CORRELATION,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _convolve(graph, (image, loss), (padding, padding, stride, dilation), convolution_mode, compute_data_type)


def _wgrad_uneven(
    graph: Lowering,
    image: tensor,
    loss: tensor,
    pre_padding: Ints = (),
    post_padding: Ints = (),
    stride: Ints = (),
    dilation: Ints = (),
    convolution_mode: enums.convolution_mode = CORRELATION,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _convolve(graph, (image, loss), (pre_padding, post_padding, stride, dilation), convolution_mode, compute_data_type)


def _matmul(
    graph: Lowering, A: tensor, B: tensor, compute_data_type: data_type = NOT_SET, padding: float = 0.0, name: str = ""
) -> None:
    """`padding` has no effect, since this interface cannot give a sample fewer rows."""
    rank = max(len(graph.attributes(factor).dim) for factor in (A, B))
    a, b, sums = _factors(graph, graph.read(A, rank), graph.read(B, rank), compute_data_type)
    graph.add_operation(MatMul(MatMulDesc(sums), a, b, graph.write("C", product_shape(a, b), row_major)))


class ProductMethods(Recording):
    """`pygraph`'s convolutions and matrix product."""

    conv_fprop = Method(["Y"], _fprop, _fprop_uneven)
    conv_dgrad = Method(["DX"], _dgrad, _dgrad_uneven)
    conv_wgrad = Method(["DW"], _wgrad, _wgrad_uneven)
    matmul = Method(["C"], _matmul)
