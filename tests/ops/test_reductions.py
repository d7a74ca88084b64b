"""The nine reductions, and softmax."""

import math
from functools import partial

import pytest
import torch
from support.graphs import check, check_short, graph_of, operation, random, tensor

import tridnn.frontend as fe

REFERENCES = {
    "ADD": lambda x: x.sum(-1),
    "MUL": lambda x: x.prod(-1),
    "MIN": lambda x: x.amin(-1),
    "MAX": lambda x: x.amax(-1),
    "AMAX": lambda x: x.abs().amax(-1),
    "AVG": lambda x: x.mean(-1),
    "NORM1": lambda x: x.abs().sum(-1),
    "NORM2": lambda x: x.norm(dim=-1),
    "MUL_NO_ZEROS": lambda x: torch.where(x == 0, 1, x).prod(-1),
}


def check_reduction(handle, mode, values, axes, layout="nchw", y_type=torch.float32, compute_type=torch.float32):
    shape = [1 if axis in axes else extent for axis, extent in enumerate(values.shape)]
    rows = values.double().movedim(axes, tuple(range(-len(axes), 0))).reshape(*shape, -1)
    x, y = tensor("x", values.shape, values.dtype, layout), tensor("y", shape, y_type, "nchw_odd")
    desc = fe.ReductionDescBuilder().set_reduction_op(fe.ReductionMode[mode]).set_compute_type(compute_type).build()
    graph = graph_of(handle, operation("REDUCTION", reduction_desc=desc, x_desc=x, y_desc=y))
    return check(graph, {x: values}, {y: REFERENCES[mode](rows)})


@pytest.mark.parametrize("mode", REFERENCES)
@pytest.mark.parametrize(("axes", "layout"), [((0, 2), "nhwc"), ((1, 3), "nchw"), ((), "nchw")], ids=str)
def test_modes(any_handle, mode, axes, layout):
    values = (torch.randint(-8, 9, [3, 5, 4, 3]) / 4).half()
    check_reduction(any_handle, mode, values, axes, layout)


@pytest.mark.parametrize(
    ("shape", "axes", "layout"),
    [([3, 20011], (1,), "nchw"), ([9, 32, 7, 11], (0, 2, 3), "nhwc"), ([5, 32, 11, 13], (0, 1, 2, 3), "x32")],
    ids=str,
)
@pytest.mark.parametrize("mode", ["AVG", "MIN", "NORM2"])
def test_long_reductions_on_both_engines(handle, mode, shape, axes, layout):
    plans = check_reduction(handle, mode, random(shape, torch.float16) + 1, axes, layout)
    assert {plan.engine_config.engine_names for plan in plans} == {("rows",), ("split_reduction",)}


@pytest.mark.parametrize("mode", ["ADD", "MIN", "AMAX", "AVG"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_are_exact(any_handle, mode, dtype):
    check_reduction(any_handle, mode, torch.randint(2**24, 2**25, [4, 37], dtype=dtype), (1,), "nchw", dtype, dtype)


@pytest.mark.parametrize("mode", ["MIN", "MAX", "AMAX"])
def test_nan_and_infinities(any_handle, mode):
    values = torch.tensor([[1, math.nan, 3], [-math.inf] * 3, [math.inf, 0, -math.inf], [math.nan] * 3])
    check_reduction(any_handle, mode, values, (1,))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [([7], 0), ([5, 33], -1), ([4, 6, 5], 1), ([3, 2, 4, 2, 3], 0), ([3, 1], 1), ([2, 20011], 1)],
    ids=str,
)
@pytest.mark.parametrize("log", [False, True])
def test_softmax_forward_and_backward(any_handle, shape, axis, log):
    x = (random(shape, torch.float64) * 3 + 500).requires_grad_()
    dy = torch.randint(-16, 17, shape).double() / 8  # whose sum is exact, in the reference too
    y = x.log_softmax(axis) if log else x.softmax(axis)
    check_short(any_handle, lambda x: [x.softmax(axis, log=log).output()], [x], [y])
    check_short(
        any_handle,
        lambda dy, y: [dy.softmax_backward(y, axis, log=log).output()],
        [dy, y],
        torch.autograd.grad(y, x, dy),
    )


def test_softmax_through_the_builders_in_place(any_handle):
    values = random([6, 40, 5], torch.float16)
    values[0, 3:] = -math.inf
    x, y = (tensor(uid, values.shape, torch.float16) for uid in "xy")
    op = operation("SOFTMAX_FORWARD", softmax_desc=fe.SoftmaxDescBuilder().set_axis(1).build(), x_desc=x, y_desc=y)
    buffer = values.to(any_handle.device, copy=True)
    graph_of(any_handle, op).plan()({x: buffer, y: buffer})
    torch.testing.assert_close(buffer.cpu(), values.double().softmax(1).half())


@pytest.mark.parametrize(("shape", "axis"), [([3, 7], 1), ([300, 4], 0), ([1, 40_000], 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mean_whose_sum_would_overflow(any_handle, shape, axis, dtype):
    x = torch.full(shape, 2.0**126, dtype=dtype)
    check_short(any_handle, lambda x: [x.mean(axis).output()], [x], [x.double().mean(axis, keepdim=True)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
def test_many_small_images_are_pooled_by_single_warps(handle, dtype):
    x = random([17, 1000, 3, 3], dtype).contiguous(memory_format=torch.channels_last)
    plans = check_short(handle, lambda x: [x.mean([2, 3]).output()], [x], [x.double().mean((2, 3))])
    assert any("warps=1" in plan.engine_config.describe() for plan in plans)


@pytest.mark.parametrize("shape", [[1100, 24], [3, 401, 130], [2, 600, 3, 5]], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_short_rows_and_their_columns_are_reduced_in_one_pass(any_handle, shape, dtype):
    rows, columns = list(range(1 + (len(shape) > 2))), list(range(1 + (len(shape) > 2), len(shape)))

    def both_ways(x, gain, peak, total):
        y = (x - peak(x, columns)) * gain
        return [y, total(y * x, rows), total(x, rows), peak(y, rows), total(x, columns)]

    x, gain = (torch.randint(-4, 5, each).to(dtype) for each in (shape, [1] * len(rows) + shape[len(rows) :]))
    expected = both_ways(x.double(), gain.double(), partial(torch.amax, keepdim=True), partial(torch.sum, keepdim=True))

    def outputs(x, gain):
        return [y.output() for y in both_ways(x, gain, fe.Symbol.max, fe.Symbol.sum)]

    (plan, *_) = check_short(any_handle, outputs, [x, gain], expected)
    assert [len(group.reductions) for group in plan.engine_config.groups if group.reductions] == [5]
