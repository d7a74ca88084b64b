"""The stated limits, and how work and memory grow with the size and the number of graphs."""

import cProfile
import gc
import pstats
import sys

import pytest
import torch
from support.graphs import assert_matches, compute, graph_of, pointwise, tensor

import tridnn.frontend as fe
from tridnn.ops import selection
from tridnn.ops.passes import partition
from tridnn.ops.program import device

FLOAT = torch.float32
on_the_evaluator = pytest.mark.parametrize("any_handle", ["evaluator"], indirect=True)


def test_the_highest_rank_runs(any_handle):
    x, b = torch.randn([2] * 8), torch.randn([2, 1] * 4)
    order = [7, 0, 5, 2, 3, 4, 1, 6]
    actual, _ = compute(any_handle, lambda x, b: (x.permute(order) * b).sum([1, 4]).output(), x, b)
    assert_matches(actual, (x.double().permute(order) * b).sum((1, 4), keepdim=True))


def test_a_rank_past_the_limit_is_refused_before_its_extents_are_read():
    with pytest.raises(fe.BadParamError, match="dim has 1000000 axes, expected 1 to 8"):
        tensor("x", [1], dim=[None] * 10**6)


@pytest.mark.parametrize(
    ("dim", "stride"), [([2**20, 2**20 + 1], [0, 0]), ([2, 2], [2**40, 1]), ([2**62, 2**62], [2**62, 1])], ids=str
)
def test_the_size_of_a_tensor(dim, stride):
    assert tensor("x", [2**20, 2**20]).nbytes == 2**42
    with pytest.raises(fe.NotSupportedError, match=f"tensor 'x': dim .* elements, and the limit is {2**40}"):
        tensor("x", dim, stride=stride)


def test_counts_that_kernels_hold_in_32_bits(handle):
    g = fe.GraphBuilder(handle)
    with pytest.raises(fe.NotSupportedError, match="the filters, or the channels times the taps"):
        g.input([1, 1, 1], torch.float64).conv(g.input([2**31, 1, 1], torch.float64, [0, 0, 0]))
    batch = g.input([2**32 + 1, 1, 1], torch.int8)
    (batch @ batch).output()
    with pytest.raises(fe.NotSupportedError, match=f"past the limit of {2**31 - 1} programs"):
        g.build().plan()


def test_too_many_operations_are_refused_before_they_are_checked():
    negation = pointwise("NEG", tensor("y", [1]), tensor("x", [1]))
    with pytest.raises(fe.BadParamError, match="two writers"):
        graph_of(None, *[negation] * 20_000)
    with pytest.raises(fe.NotSupportedError, match="20001 operations, and the limit is 20000"):
        graph_of(None, *[negation] * 20_001)


def chain_of_lower_rank(g, count):
    row = g.input([4], FLOAT)
    for _ in range(count - 1):
        row = row.sin()
    return [g.input([3, 4], FLOAT) + row]


def residual_network(g, count):
    x, w = g.input([1, 4, 5], FLOAT), g.input([4, 4, 1], FLOAT)
    for _ in range(count // 4):
        x = (x.conv(w) * 0.5 + x).relu()
    return [x]


def side_chain(g, count):
    """Each layer needs a longer stretch of the same pointwise work."""
    x, w, bias = g.input([1, 4, 5], FLOAT), g.input([4, 4, 1], FLOAT), g.input([4], FLOAT)
    for _ in range(count // 4):
        x = x.conv(w, bias := bias.cos())
    return [x]


def softmaxes(g, count):
    x = g.input([3, 4], FLOAT)
    for _ in range(count // 2):
        x = x.softmax() * 2
    return [x]


def many_outputs(g, count):
    x = g.input([1, 4, 5], FLOAT).conv(g.input([4, 4, 1], FLOAT))
    return [(x * factor).sum([0, 2]) for factor in range(count // 2)]


def calls_to_partition(shape, count):
    """Also the groups."""
    with cProfile.Profile() as profile:
        g = fe.GraphBuilder(fe.Handle("cpu"))
        for symbol in shape(g, count):
            symbol.output()
        groups = g.build().groups
    return pstats.Stats(profile).total_calls, groups


@pytest.mark.parametrize("shape", [chain_of_lower_rank, residual_network, side_chain, softmaxes, many_outputs])
def test_ten_times_the_operations_take_about_ten_times_the_work(shape):
    (small, _), (large, groups) = (calls_to_partition(shape, count) for count in (200, 2000))
    assert 8 * small < large < 12 * small
    assert max(len(group.operations) for group in groups) <= 2 * partition.FULL_GROUP


def test_work_that_overflows_a_group_goes_on_in_the_next(any_handle):
    def long_way(x, w):
        y = x.conv(w)
        for step in range(150):
            y = y + step
        return y.output()

    x, w = (torch.randint(-9, 9, shape).double() for shape in ([1, 4, 5], [4, 4, 1]))
    actual, plan = compute(any_handle, long_way, x, w)
    assert [len(group.epilogue) for group in plan.engine_config.groups] == [128, 23]
    assert torch.equal(actual, torch.conv1d(x, w) + sum(range(150)))


@on_the_evaluator
def test_ten_thousand_graphs_leave_nothing_behind(any_handle):
    def blocks_after(sizes):
        for size in sizes:
            x, y = tensor("x", [1], stride=[size]), tensor("y", [1])
            graph = graph_of(any_handle, pointwise("IDENTITY", y, x, alpha=size))
            plan = graph.plan()
            assert size % 10 or plan({x: torch.ones(1)})[y] == size
            selection.program_for(graph.groups, selection.survey(*graph.groups, device.H100).choices[:1], device.H100)
        gc.collect()
        return sys.getallocatedblocks()

    with_full_caches = blocks_after(range(2000))
    assert blocks_after(range(2000, 10_000)) - with_full_caches < 2000
