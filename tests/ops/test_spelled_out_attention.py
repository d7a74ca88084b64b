"""Attention that a graph spells as matmuls and a softmax."""

import math

import pytest
import torch
from support.attention_checks import assert_near
from support.graphs import configs_of, plans_of, short_graph, uses_tf32

import tridnn.frontend as fe
from tridnn.frontend.storage.files import dump_plan
from tridnn.ops import selection
from tridnn.ops.passes.partition import partition


def anchors(graph):
    return [group.anchor.tag for group in graph.groups if group.anchor]


def results(handle, function, *tensors):
    graph, data, y = short_graph(handle, lambda *symbols: function(*symbols).output(), *tensors)
    return graph, [plan(data)[y].cpu() for plan in plans_of(graph) if not uses_tf32(plan)]


def plain(q, k, v):
    return (q @ k.transpose(-2, -1) * 0.25).softmax(-1) @ v


def masked(q, k, v, bias):
    return (q @ k.transpose(-2, -1) / 3 + bias).tanh().where(bias > -1, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("q_batch", "kv_batch", "bias_batch"),
    [((), (), ()), ((3,), (3,), (3,)), ((2, 3), (2, 1), (1, 3)), ((1, 3), (2, 3), ()), ((2, 2, 3), (2, 1, 3), (2, 1))],
    ids=str,
)
def test_any_batch_axes(any_handle, dtype, q_batch, kv_batch, bias_batch):
    shapes = (*q_batch, 20, 16), (*kv_batch, 37, 16), (*kv_batch, 37, 8), (*bias_batch, 20, 37)
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    graph, found = results(any_handle, masked, *tensors)
    assert anchors(graph) == ["SdpaFwd"]
    for y in found:
        assert_near(y, masked(*(x.double() for x in tensors)), dtype)


@pytest.mark.parametrize("function", [plain, lambda q, k, v: (q @ k.transpose() / 8).softmax(-1) @ v])
def test_a_scale_alone_takes_the_plain_kernel_and_no_workspace(function):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    function(*(g.input_like(torch.empty(4, 16, 4096, 128, dtype=torch.half, device="meta")) for _ in range(3))).output()
    program = configs_of(g.build())[0].program
    (launch,) = program.launches
    assert launch.name.startswith("hopper_attention")
    assert (launch.constants["G"].changes_scores, program.workspace_size) == (False, 0)


def test_scores_are_rounded_as_declared(any_handle):
    """In bfloat16 the products 256 and 257 are equal, so the two keys have one weight."""
    q, k, v = torch.ones(1, 2).half(), torch.tensor([[256, 0], [256, 1]]).half(), torch.eye(2).half()

    def function(q, k, v):
        return (q @ k.transpose()).to(torch.bfloat16).to(torch.float32).softmax(-1).to(torch.half) @ v

    graph, found = results(any_handle, function, q, k, v)
    assert anchors(graph) == ["SdpaFwd"]
    assert [y.tolist() for y in found] == [[[0.5, 0.5]]] * len(found)


def test_a_row_of_minus_infinities_gives_nan_as_the_softmax_does(any_handle):
    def function(q, k, v):
        scores = q @ k.transpose()
        return scores.where(scores.index(-1) < scores.index(-2), -math.inf).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 2, 5, 8).half()
    graph, found = results(any_handle, function, q, k, v)
    assert anchors(graph) == ["SdpaFwd"]
    exact = (q.double() @ k.double().mT).where(torch.ones(5, 5).tril(-1) > 0, -math.inf).softmax(-1) @ v.double()
    for y in found:
        assert y[:, :, 0].isnan().all()
        assert_near(y[:, :, 1:], exact[:, :, 1:], q.dtype)


def with_weights_stored(q, k, v):
    return (q @ k.transpose()).softmax(-1).output() @ v


def with_scores_read_twice(q, k, v):
    scores = q @ k.transpose()
    return scores.softmax(-1) @ v + scores.sum(-1)


LEFT_ALONE = [
    with_weights_stored,
    with_scores_read_twice,
    lambda q, k, v: (q @ k.transpose()).softmax(-2) @ v,
    lambda q, k, v: (q @ k.transpose()).softmax(-1, log=True) @ v,
    lambda q, k, v: (q @ k.transpose()).softmax(-1).transpose() @ v,
    lambda q, k, v: (q @ k.transpose()).softmax(-1).to(torch.bfloat16).to(torch.float32) @ v,
    lambda q, k, v: v.transpose() @ (q @ k.transpose()).softmax(-1),
]


@pytest.mark.parametrize("function", LEFT_ALONE)
def test_what_only_resembles_attention_is_left_alone(function):
    g = fe.GraphBuilder()
    function(*(g.input_like(torch.empty(2, 2, 8, 8)) for _ in range(3))).output()
    assert anchors(g.build()) == ["Matmul", "Matmul"]


def test_one_attention_may_feed_another(any_handle):
    def twice(q, k, v):
        return plain(plain(q, k, v), k, v)

    tensors = torch.randn(3, 2, 9, 9)
    graph, found = results(any_handle, twice, *tensors)
    assert anchors(graph) == ["SdpaFwd", "SdpaFwd"]
    assert_near(found[0], twice(*tensors.double()), torch.float32)


@pytest.mark.parametrize("overwritten", [0, 1])
def test_the_result_may_replace_q_or_k_as_it_could_after_the_first_matmul(any_handle, overwritten):
    tensors = torch.randn(3, 1, 2, 150, 16).half()
    graph, data, y = short_graph(any_handle, lambda *symbols: plain(*symbols).output(), *tensors.clone())
    buffer = list(data.values())[overwritten]
    graph.plan()({**data, y: buffer})
    assert_near(buffer.cpu(), plain(*tensors.double()), torch.float16)


def test_scores_with_very_many_addends_are_stored():
    g = fe.GraphBuilder(fe.Handle.for_target("l4"))
    q, *addends = (g.input_like(torch.empty(2, 64, 64)) for _ in range(80))
    (sum(addends, q @ q).softmax(-1) @ q).output()
    assert configs_of(g.build())


def test_a_plan_that_was_saved_with_two_matmuls_still_runs(any_handle):
    tensors = torch.randn(3, 2, 2, 9, 8).half()
    graph, data, y = short_graph(any_handle, lambda *symbols: plain(*symbols).output(), *tensors)
    device = any_handle.description
    text = dump_plan(
        graph.graph, [selection.survey(group, device).choices[0] for group in partition(graph.graph)], device
    )
    plan = fe.ExecutionPlanBuilder().set_handle(any_handle).load_from_json(text)
    assert anchors(plan.engine_config) == anchors(graph.config_from_tag(plan.tag)) == ["Matmul", "Matmul"]
    assert_near(plan(data)[y].cpu(), plain(*tensors.double()), torch.float16)
