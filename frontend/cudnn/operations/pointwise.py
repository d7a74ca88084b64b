"""The pointwise operations, by the names of their parameters."""

from typing import Any

from ....layouts import Layout
from ....ops.ir.pointwise import Pointwise, broadcast_shape
from ....ops.ir.pointwise_descriptor import PointwiseDesc
from ....ops.ir.pointwise_modes import PointwiseMode as M
from ..enums import data_type
from ..lowering import Lowering, Strides, ordered_like, row_major
from ..recording import Method, Recording
from ..tensors import tensor

NOT_SET = data_type.NOT_SET
_PORT = "OUT_0"


def _lower(graph: Lowering, mode: M, inputs: list[tensor], compute_type: data_type, **attributes: Any) -> None:
    """`inputs` are in cuDNN's order, in which a backward mode has the loss first."""
    rank = max(len(graph.attributes(each).dim) for each in inputs)
    operands = [graph.read(each, rank) for each in inputs]
    shape = broadcast_shape([operand.shape for operand in operands])
    if shape is None:
        raise ValueError(f"the dims {' and '.join(str(list(operand.dim)) for operand in operands)} do not broadcast")
    y = graph.write(_PORT, shape, _strides(graph, inputs, shape))
    ports: dict[str, Any] = dict(zip("bx" if mode.is_backward else "xbt", operands, strict=False))
    given = {name: value for name, value in attributes.items() if value is not None}
    graph.add_operation(Pointwise(PointwiseDesc(mode, graph.compute_type(compute_type), **given), y=y, **ports))


def _strides(graph: Lowering, inputs: list[tensor], shape: tuple[int, ...]) -> Strides | None:
    """Those of the last input with the output's dim. Failing that, a virtual output is ordered like the first input."""
    output = graph.attributes(graph.node.outputs[_PORT])
    if whole := [each.stride for each in map(graph.attributes, inputs) if each.dim == (output.dim or shape)]:
        storable = [stride for stride in whole if not Layout.strided(output.dim or shape, stride).may_overlap]
        if output.is_virtual or storable:
            return lambda _: (whole if output.is_virtual else storable)[-1]
        return row_major
    return ordered_like(graph.attributes(inputs[0]).stride) if output.is_virtual else None


def _unary(mode: M) -> Method[...]:
    def lower(graph: Lowering, input: tensor, compute_data_type: data_type = NOT_SET, name: str = "") -> None:
        _lower(graph, mode, [input], compute_data_type)

    return Method([_PORT], lower)


def _of_a_and_b(mode: M) -> Method[...]:
    def lower(graph: Lowering, a: tensor, b: tensor, compute_data_type: data_type = NOT_SET, name: str = "") -> None:
        _lower(graph, mode, [a, b], compute_data_type)

    return Method([_PORT], lower)


def _of_two_inputs(mode: M) -> Method[...]:
    def lower(
        graph: Lowering, input0: tensor, input1: tensor, compute_data_type: data_type = NOT_SET, name: str = ""
    ) -> None:
        _lower(graph, mode, [input0, input1], compute_data_type)

    return Method([_PORT], lower)


def _comparison(mode: M) -> Method[...]:
    def lower(
        graph: Lowering, input: tensor, comparison: tensor, compute_data_type: data_type = NOT_SET, name: str = ""
    ) -> None:
        _lower(graph, mode, [input, comparison], compute_data_type)

    return Method([_PORT], lower)


def _backward(mode: M) -> Method[...]:
    def lower(
        graph: Lowering, loss: tensor, input: tensor, compute_data_type: data_type = NOT_SET, name: str = ""
    ) -> None:
        _lower(graph, mode, [loss, input], compute_data_type)

    return Method([_PORT], lower)


def _bias(graph: Lowering, input: tensor, bias: tensor, compute_data_type: data_type = NOT_SET, name: str = "") -> None:
    _lower(graph, M.ADD, [input, bias], compute_data_type)


def _scale(
    graph: Lowering, input: tensor, scale: tensor, compute_data_type: data_type = NOT_SET, name: str = ""
) -> None:
    _lower(graph, M.MUL, [input, scale], compute_data_type)


def _relu(
    graph: Lowering,
    input: tensor,
    negative_slope: float | None = None,
    lower_clip: float | None = None,
    upper_clip: float | None = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    clips = {"relu_lower_clip": lower_clip, "relu_upper_clip": upper_clip}
    _lower(graph, M.RELU_FWD, [input], compute_data_type, relu_lower_clip_slope=negative_slope, **clips)


def _relu_backward(
    graph: Lowering,
    loss: tensor,
    input: tensor,
    negative_slope: float | None = None,
    lower_clip: float | None = None,
    upper_clip: float | None = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    clips = {"relu_lower_clip": lower_clip, "relu_upper_clip": upper_clip}
    _lower(graph, M.RELU_BWD, [loss, input], compute_data_type, relu_lower_clip_slope=negative_slope, **clips)


def _leaky_relu(
    graph: Lowering, input: tensor, negative_slope: float, compute_data_type: data_type = NOT_SET, name: str = ""
) -> None:
    _relu(graph, input, negative_slope, compute_data_type=compute_data_type)


def _leaky_relu_backward(
    graph: Lowering,
    loss: tensor,
    input: tensor,
    negative_slope: float,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _relu_backward(graph, loss, input, negative_slope, compute_data_type=compute_data_type)


def _swish(
    graph: Lowering,
    input: tensor,
    swish_beta: float | None = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    _lower(graph, M.SWISH_FWD, [input], compute_data_type, swish_beta=swish_beta)


def _swish_backward(
    graph: Lowering,
    loss: tensor,
    input: tensor,
    compute_data_type: data_type = NOT_SET,
    swish_beta: float | None = None,
    name: str = "",
) -> None:
    _lower(graph, M.SWISH_BWD, [loss, input], compute_data_type, swish_beta=swish_beta)


def _gen_index(
    graph: Lowering, input: tensor, axis: int, compute_data_type: data_type = NOT_SET, name: str = ""
) -> None:
    _lower(graph, M.GEN_INDEX, [input], compute_data_type, axis=axis)


def _binary_select(
    graph: Lowering,
    input0: tensor,
    input1: tensor,
    mask: tensor,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
) -> None:
    """input0 where the mask is true, and input1 elsewhere."""
    _lower(graph, M.BINARY_SELECT, [input0, input1, mask], compute_data_type)


class PointwiseMethods(Recording):
    """`pygraph`'s pointwise operations."""

    add = _of_a_and_b(M.ADD)
    sub = _of_a_and_b(M.SUB)
    mul = _of_a_and_b(M.MUL)
    div = _of_a_and_b(M.DIV)
    add_square = _of_a_and_b(M.ADD_SQUARE)
    logical_and = _of_a_and_b(M.LOGICAL_AND)
    logical_or = _of_a_and_b(M.LOGICAL_OR)
    max = _of_two_inputs(M.MAX)
    min = _of_two_inputs(M.MIN)
    mod = _of_two_inputs(M.MOD)
    pow = _of_two_inputs(M.POW)
    cmp_eq = _comparison(M.CMP_EQ)
    cmp_neq = _comparison(M.CMP_NEQ)
    cmp_gt = _comparison(M.CMP_GT)
    cmp_ge = _comparison(M.CMP_GE)
    cmp_lt = _comparison(M.CMP_LT)
    cmp_le = _comparison(M.CMP_LE)
    abs = _unary(M.ABS)
    ceil = _unary(M.CEIL)
    floor = _unary(M.FLOOR)
    neg = _unary(M.NEG)
    exp = _unary(M.EXP)
    log = _unary(M.LOG)
    sqrt = _unary(M.SQRT)
    rsqrt = _unary(M.RSQRT)
    reciprocal = _unary(M.RECIPROCAL)
    sin = _unary(M.SIN)
    cos = _unary(M.COS)
    tan = _unary(M.TAN)
    erf = _unary(M.ERF)
    identity = _unary(M.IDENTITY)
    logical_not = _unary(M.LOGICAL_NOT)
    tanh = _unary(M.TANH_FWD)
    sigmoid = _unary(M.SIGMOID_FWD)
    elu = _unary(M.ELU_FWD)
    gelu = _unary(M.GELU_FWD)
    gelu_approx_tanh = _unary(M.GELU_APPROX_TANH_FWD)
    softplus = _unary(M.SOFTPLUS_FWD)
    tanh_backward = _backward(M.TANH_BWD)
    sigmoid_backward = _backward(M.SIGMOID_BWD)
    elu_backward = _backward(M.ELU_BWD)
    gelu_backward = _backward(M.GELU_BWD)
    gelu_approx_tanh_backward = _backward(M.GELU_APPROX_TANH_BWD)
    softplus_backward = _backward(M.SOFTPLUS_BWD)
    bias = Method([_PORT], _bias)
    scale = Method([_PORT], _scale)
    relu = Method([_PORT], _relu)
    relu_backward = Method([_PORT], _relu_backward)
    leaky_relu = Method([_PORT], _leaky_relu)
    leaky_relu_backward = Method([_PORT], _leaky_relu_backward)
    swish = Method([_PORT], _swish)
    swish_backward = Method([_PORT], _swish_backward)
    gen_index = Method([_PORT], _gen_index)
    binary_select = Method([_PORT], _binary_select)
