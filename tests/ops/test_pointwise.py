"""Every pointwise mode, the conversions between types, and the kernel for groups without an anchor."""

import math

import pytest
import torch
from support.graphs import check, conv, graph_of, main_launches, plans_of, pointwise, random, run, tensor, virtual
from support.pointwise_references import REFERENCES

import tridnn.frontend as fe

SHAPE = [2, 16, 3, 5]


def operands_for(mode, dtype):
    """Eighths, so that there are ties and zeros, and every float type holds them."""
    arity, reference = REFERENCES[mode]
    operands = [(torch.randint(-24, 25, SHAPE) / 8).to(dtype) for _ in range(arity)]
    return operands, reference(*(operand.double() for operand in operands)).double()


def test_every_mode_has_a_reference():
    assert REFERENCES.keys() == fe.PointwiseMode.__members__.keys()
    assert len(REFERENCES) == 50


@pytest.mark.parametrize("mode", REFERENCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mode(any_handle, mode, dtype):
    operands, exact = operands_for(mode, dtype)
    values = {tensor(uid, SHAPE, dtype): operand for uid, operand in zip("xbt", operands, strict=False)}
    y = tensor("y", SHAPE, dtype)
    tolerance = {"rtol": 2e-6, "atol": 3e-7} if dtype == torch.float32 else {"rtol": 1e-13, "atol": 1e-15}
    plan = graph_of(any_handle, pointwise(mode, y, *values, compute_type=dtype, axis=1)).plan()
    torch.testing.assert_close(run(plan, values)[y].double(), exact, equal_nan=True, **tolerance)


@pytest.mark.parametrize("first", range(0, 50, 10))
def test_modes_after_a_convolution(handle, first):
    """Ten modes at a time, each on the result of a convolution with the identity, in one launch."""
    x, w = tensor("x", SHAPE, torch.float16, "nhwc"), tensor("w", [16, 16, 1, 1], torch.float16)
    b, t = tensor("b", SHAPE, torch.float16, "nhwc"), tensor("t", SHAPE, torch.float16, "nhwc")
    data, _ = operands_for("BINARY_SELECT", torch.float16)
    result = virtual("c", SHAPE)
    operations, expected = [conv(x, w, result)], {}
    for uid, (mode, (arity, reference)) in enumerate(list(REFERENCES.items())[first : first + 10]):
        y = tensor(uid, SHAPE, torch.float32, "nhwc")
        operations.append(pointwise(mode, y, *[result, b, t][:arity], axis=1))
        expected[y] = reference(*(operand.double() for operand in data[:arity])).double()
    graph = graph_of(handle, *operations)
    values = {x: data[0], w: torch.eye(16).view(16, 16, 1, 1), b: data[1], t: data[2]}
    for plan in check(graph, {desc: values[desc] for desc in graph.inputs}, expected):
        assert len(main_launches(plan)) == 1


@pytest.mark.parametrize("mode", ["ADD", "SUB", "MUL", "DIV", "MOD", "MIN", "MAX", "ABS", "NEG", "CMP_LT", "RELU_FWD"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_compute_is_exact(any_handle, mode, dtype):
    arity, reference = REFERENCES[mode]
    reference = (lambda x, b: torch.div(x, b, rounding_mode="trunc")) if mode == "DIV" else reference
    operands = [torch.randint(-(2**27), 2**27, [64]), torch.randint(1, 8, [64]) * torch.tensor([1, -1]).repeat(32)][
        :arity
    ]
    values = {tensor(uid, [64], dtype): operand for uid, operand in zip("xb", operands, strict=False)}
    y = tensor("y", [64], dtype)
    check(graph_of(any_handle, pointwise(mode, y, *values, compute_type=dtype)), values, {y: reference(*operands)})


def test_remainder_of_a_negative_index(any_handle):
    x, y = tensor("x", [512], torch.int32), tensor("y", [512], torch.int32)
    index, shifted = virtual("i", [512], torch.int32), virtual("s", [512], torch.int32)
    operations = [
        pointwise("GEN_INDEX", index, x, axis=0),
        pointwise("SUB", shifted, index, tensor("a", [1], torch.int32, const_value=64), compute_type=torch.int32),
        pointwise("MOD", y, shifted, tensor("b", [1], torch.int32, const_value=8), compute_type=torch.int32),
    ]
    check(graph_of(any_handle, *operations), {x: torch.zeros(512)}, {y: torch.fmod(torch.arange(512) - 64, 8)})


SPECIAL = [0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 127.5, -128.5, 255.5, 300, 3e9, -3e9, 1e30, math.inf, -math.inf, math.nan]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.int8, [0, 2, 2, 0, -2, 126, 127, -128, 127, 127, 127, -128, 127, 127, -128, 0]),
        (torch.uint8, [0, 2, 2, 0, 0, 126, 128, 0, 255, 255, 255, 0, 255, 255, 0, 0]),
        (
            torch.int32,
            [0, 2, 2, 0, -2, 126, 128, -128, 256, 300, INT32_MAX, ~INT32_MAX, *[INT32_MAX] * 2, ~INT32_MAX, 0],
        ),
        (
            torch.int64,
            [0, 2, 2, 0, -2, 126, 128, -128, 256, 300, 3 * 10**9, -3 * 10**9, *[INT64_MAX] * 2, ~INT64_MAX, 0],
        ),
        (torch.bool, [True] * 16),
    ],
)
def test_integers_round_to_even_and_saturate(any_handle, source, dtype, expected):
    x, y = tensor("x", [16], source), tensor("y", [16], dtype)
    graph = graph_of(any_handle, pointwise("IDENTITY", y, x, compute_type=source))
    check(graph, {x: torch.tensor(SPECIAL, dtype=source)}, {y: torch.tensor(expected)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
def test_a_virtual_tensor_is_rounded_to_its_type(any_handle, dtype):
    x, y, between = tensor("x", [257]), tensor("y", [257]), virtual("v", [257], dtype)
    data = torch.randn(257) * 30
    graph = graph_of(any_handle, pointwise("NEG", between, x), pointwise("NEG", y, between))
    expected = data.to(dtype).float() if dtype.is_floating_point else data.round()
    for plan in plans_of(graph):
        assert torch.equal(run(plan, {x: data})[y], expected)


def test_nan_through_relu_and_comparisons(any_handle):
    x, kept, dropped, differs = (tensor(uid, [2]) for uid in "xkdn")
    operations = [
        pointwise("RELU_FWD", kept, x),
        pointwise("CMP_NEQ", differs, x, x),
        fe.OperationBuilder(fe.OperationType.POINTWISE)
        .set_pw_desc(
            fe.PointwiseDescBuilder()
            .set_mode(fe.PointwiseMode.RELU_FWD)
            .set_mode(fe.NanPropagation.NOT_PROPAGATE_NAN)
            .build()
        )
        .set_x_desc(x)
        .set_y_desc(dropped)
        .build(),
    ]
    expected = {kept: [math.nan, math.inf], dropped: [0, math.inf], differs: [1.0, 0]}
    values = {x: torch.tensor([math.nan, math.inf])}
    check(graph_of(any_handle, *operations), values, {desc: torch.tensor(v) for desc, v in expected.items()})


@pytest.mark.parametrize("source", ["nchw", "nhwc", "chwn", "nhwc_odd", "x4", "x32"])
@pytest.mark.parametrize("destination", ["nchw", "nhwc", "nchw_gaps", "x32"])
def test_layout_conversion(handle, source, destination):
    data = random([3, 64, 5, 7], torch.int8)
    x, y = tensor("x", data.shape, torch.int8, source), tensor("y", data.shape, torch.int8, destination)
    check(graph_of(handle, pointwise("IDENTITY", y, x)), {x: data}, {y: data})


def test_both_operands_broadcast(any_handle):
    rows, columns = torch.randn(7, 1, 5), torch.randn(1, 9, 5)
    x, b, y = tensor("x", rows.shape), tensor("b", columns.shape), tensor("y", [7, 9, 5])
    graph = graph_of(any_handle, pointwise("SUB", y, x, b, alpha=2.0, alpha2=0.5))
    check(graph, {x: rows, b: columns}, {y: 2 * rows.double() - 0.5 * columns.double()})


def test_scalars_alone(any_handle):
    a, b = tensor("a", [1], torch.float64, by_value=True), tensor("b", [1], torch.int64, by_value=True)
    y = tensor("y", [1], torch.float64)
    graph = graph_of(any_handle, pointwise("MUL", y, a, b, compute_type=torch.float64))
    check(graph, {a: 0.1, b: 2**40 + 1}, {y: torch.tensor([0.1 * (2**40 + 1)], dtype=torch.float64)})
