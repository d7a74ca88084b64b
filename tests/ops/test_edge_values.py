"""Scalars among tiles, the ends of the integer types, and settings of torch that must not reach a result."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.graphs import check, check_short, graph_of, pointwise, tensor, virtual
from support.pointwise_references import REFERENCES

import tridnn.frontend as fe

BINARY_MODES = [mode for mode, (arity, _) in REFERENCES.items() if arity == 2]


@pytest.mark.parametrize("scalar_first", [False, True])
def test_every_binary_mode_takes_a_scalar_beside_a_tile(any_handle, scalar_first):
    values, number = torch.tensor([[0, 0.5, 1.5, 2], [3, 1.5, 0, 4]]).double(), torch.tensor(1.5).double()
    x, s = tensor("x", values.shape), tensor("s", [1, 1], by_value=True)
    descs, operands = ((s, x), (number, values)) if scalar_first else ((x, s), (values, number))
    outputs = {tensor(uid, values.shape): mode for uid, mode in enumerate(BINARY_MODES)}
    graph = graph_of(any_handle, *(pointwise(mode, y, *descs) for y, mode in outputs.items()))
    expected = {y: REFERENCES[mode][1](*torch.broadcast_tensors(*operands)).double() for y, mode in outputs.items()}
    check(graph, {x: values, s: 1.5}, expected)


def test_every_mode_passes_nan_on_as_torch_does(any_handle):
    """A backward mode has its NaN in dy."""
    numbers = torch.tensor([math.nan, 0.5, 1, 2]).double()
    x, finite, b = tensor("x", [4, 4]), tensor("f", [4, 4]), tensor("b", [4, 4])
    values = {
        x: numbers[:, None].expand(4, 4),
        finite: numbers.nan_to_num(-1)[:, None].expand(4, 4),
        b: numbers.expand(4, 4),
    }
    operations, expected = [], {}
    for uid, (mode, (arity, function)) in enumerate(REFERENCES.items()):
        if arity < 3 and mode != "GEN_INDEX":
            operands = (finite if mode.endswith("_BWD") else x, b)[:arity]
            operations.append(pointwise(mode, y := tensor(uid, [4, 4]), *operands))
            expected[y] = function(*map(values.get, operands)).double()
    check(graph_of(any_handle, *operations), values, expected)


@pytest.mark.parametrize("number", [-1.0, 1.0])
def test_a_comparison_of_scalars_meets_a_tile(any_handle, number):
    values, s, zero = (
        torch.tensor([[0.0, 2, -3, 0]]),
        tensor("s", [1, 1], by_value=True),
        tensor(0, [1, 1], const_value=0),
    )
    x, flag, hidden = tensor("x", values.shape), tensor("f", [1, 1], torch.bool), virtual("h", [1, 1], torch.bool)
    chosen, joined = tensor("c", values.shape), tensor("j", values.shape, torch.bool)
    operations = [
        pointwise("CMP_GT", flag, s, zero),
        pointwise("LOGICAL_NOT", hidden, flag, compute_type=torch.bool),
        pointwise("BINARY_SELECT", chosen, x, s, flag),
        pointwise("LOGICAL_OR", joined, hidden, x, compute_type=torch.bool),
    ]
    positive = torch.tensor([[number > 0]])
    expected = {flag: positive, chosen: values.where(positive, number), joined: ~positive | (values != 0)}
    check(graph_of(any_handle, *operations), {x: values, s: number}, expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_division_at_the_ends_of_an_integer_type(any_handle, dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    ends = [least, least + 1, -7, -2, -1, 0, 1, 3, most]

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0

    def table(function):  # the least integer over -1 wraps
        return torch.tensor([[(function(a, b) - least) % (-2 * least) + least for b in ends] for a in ends])

    x, b = tensor("x", [9, 1], dtype), tensor("b", [1, 9], dtype)
    q, r = (tensor(uid, [9, 9], dtype) for uid in "qr")
    graph = graph_of(any_handle, *(pointwise(m, y, x, b, compute_type=dtype) for m, y in (("DIV", q), ("MOD", r))))
    values = {x: torch.tensor(ends)[:, None], b: torch.tensor(ends)[None]}
    check(graph, values, {q: table(quotient), r: table(lambda a, b: a - quotient(a, b) * b)})


def test_the_short_way_keeps_integers_that_float32_cannot_hold(any_handle):
    x = torch.tensor([[[2**24 + 1, -(2**30) - 1, 4099, 2**31 - 1]]], dtype=torch.int32)

    def methods(x):
        small = x.clamp(-5000, 4099)
        results = x.relu(), x.clamp(None, 2**25 + 1), x.floor(), x.ceil(), small**2, x.max_pool(2), x.interpolate(8)
        return [result.output() for result in results]

    expected = x.relu(), x.clamp(None, 2**25 + 1), x, x, x.clamp(-5000, 4099) ** 2, x[..., ::3], x.repeat_interleave(2)
    (plan, *_) = check_short(any_handle, methods, [x], expected)
    assert {y.data_type for y in plan.engine_config.graph.outputs} == {fe.DataType.INT32}


def test_a_pooled_int8_image_can_be_convolved(any_handle):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ([2, 8, 6], [4, 8, 2]))
    exact = F.conv1d(F.max_pool1d(x.double(), 2), w.double())
    check_short(any_handle, lambda x, w: [x.max_pool(2).conv(w).output()], (x, w), [exact])


def test_autocast_does_not_reach_a_plan(any_handle):
    a = torch.randn(1, 6, 6).half().double()  # which TF32 holds, and bfloat16 does not
    expected = a @ a, F.conv1d(a, a)
    with torch.autocast(any_handle.device.type, torch.bfloat16):
        check_short(any_handle, lambda a: [(a @ a).output(), a.conv(a).output()], [a.float()], expected)


def test_a_single_vector_can_be_permuted(any_handle):
    g, data = fe.GraphBuilder(any_handle), torch.arange(4.0, device=any_handle.device).view(1, 1, 1, 4)
    x = g.input_like(data, vectorized=True)
    y = x.permute([0, 2, 1]).index(-1).add(x.transpose()).output()
    assert g.build().plan()({x: data})[y].tolist() == [[[0, 2, 4, 6]]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, w, along: x.conv(w, along), r"the bias has shape \[5\], expected \[4\]"),
        (lambda x, w, along: x.norm_backward("batch", x, mean=x, inv_std=x), "mode is 'batch'"),
        (
            lambda x, w, along: x.norm_backward(
                fe.NormMode.GROUP_NORM, x, groups=2, mean=x.sum([1, 2]), inv_std=x.sum([1, 2])
            ),
            r"has dim \[1, 1, 1\], expected \[1, 2, 1\]",
        ),
        (lambda x, w, along: x.norm(fe.NormMode.BATCH_NORM, running=(None, None)), "a running statistic is None"),
        (lambda x, w, along: x.builder.input_like(torch.ones(2, 2, 0), vectorized=True), "at least one element"),
    ],
)
def test_misuse_that_would_give_a_number(misuse, message):
    g = fe.GraphBuilder()
    with pytest.raises(fe.BadParamError, match=message):
        misuse(*(g.input(dim, torch.float32) for dim in ([1, 4, 5], [4, 4, 1], [5])))
