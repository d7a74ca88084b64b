"""Attention's score functions, and the derivatives that the backward pass works out for them."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.attention_checks import assert_near, operands
from support.graphs import configured, plans_of, pointwise, run, short_graph, tensor, uses_tf32

import tridnn.frontend as fe
from tridnn.ops.attention import in_torch

M = fe.PointwiseMode


def check(handle, ours, theirs, *captured, dtype=torch.float32, **sizes):
    """`ours` takes the scores and the captured tensors as symbols, and `theirs` in float64 torch."""
    tensors = operands(dtype=dtype, **{"heads": (2, 2, 2), **sizes})
    bias = torch.randn(tensors[0].shape[2], tensors[1].shape[2], dtype=torch.promote_types(dtype, torch.float32))

    def build(q, k, v, do, bias, *symbols):
        options = {"scale": 0.25, "bias": bias, "causal": True, "score_function": lambda s: ours(s, *symbols)}
        o, stats = q.attention(k, v, return_stats=True, **options)
        return [y.output() for y in (o, *do.attention_backward(q, k, v, o, stats, **options)[:4])]

    q, k, v, own_bias = leaves = [x.double().requires_grad_() for x in (*tensors[:3], bias)]
    scores = theirs(q @ k.mT / 4, *captured) + own_bias
    o = scores.where(torch.ones_like(bias, dtype=torch.bool).tril(), -math.inf).softmax(-1) @ v
    expected = [o, *torch.autograd.grad(o, leaves, tensors[3].double(), materialize_grads=True)]
    graph, data, outputs = short_graph(handle, build, *tensors, bias, *captured)
    for plan in plans_of(graph):
        if not uses_tf32(plan):
            results = plan(data)
            for y, exact in zip(outputs, expected, strict=True):
                assert_near(results[y].cpu(), exact, dtype)
    return graph


@pytest.mark.every_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_soft_capping(any_handle, dtype):
    def capped(s):
        return (s / 1.5).tanh() * 1.5

    check(any_handle, capped, capped, dtype=dtype)


def test_positions_and_captured_tensors(any_handle, monkeypatch):
    """Each query sees its own document, with a gain for each head and a penalty for distance."""
    monkeypatch.setattr(in_torch, "_BLOCK_SCORES", 4000)
    documents, gains = torch.randint(3, (2, 140)).sort().values, torch.rand(2, 1, 1) + 0.5

    def ours(s, documents, gains):
        same = documents.reshape((2, 1, 140, 1)).eq(documents.reshape((2, 1, 1, 140)))
        return (s * gains - (s.index(2) - s.index(3)).abs() * 0.125).where(same, -math.inf)

    def theirs(s, documents, gains):
        distances = (torch.arange(140)[:, None] - torch.arange(140)).abs()
        return (s * gains - distances * 0.125).where(documents[:, None, :, None] == documents[:, None, None], -math.inf)

    graph = check(any_handle, ours, theirs, documents, gains, dtype=torch.float16, queries=140, keys=140)
    assert all(tensor.shape != (2, 2, 140, 140) for group in graph.groups for tensor in group.stored)


def test_an_index_of_a_tensor_with_fewer_axes(any_handle):
    check(any_handle, lambda s, c: s * (c.index(0) / 50), lambda s, c: s * (torch.arange(50) / 50), torch.zeros(50))


def same(function):
    return function, function


def positive(s):
    return s * s + 0.5


FUNCTIONS = {
    "arithmetic": same(lambda s: (s * s - s) / positive(s) + -s),
    "extrema": (lambda s: s.minimum(s * s).maximum(-0.5), lambda s: s.minimum(s * s).clamp(min=-0.5)),
    "remainder": same(lambda s: (s * 3).fmod(positive(s))),
    "powers": same(lambda s: positive(s) ** s.sin() + s**2),
    "add_square": (lambda s: s.cos().pointwise(M.ADD_SQUARE, s), lambda s: s.cos() + s * s),
    "steps": same(lambda s: s.abs() + s.ceil() + s.floor()),
    "roots": same(lambda s: positive(s).sqrt() + positive(s).rsqrt() + positive(s).reciprocal() + positive(s).log()),
    "curves": same(lambda s: (s / 4).exp() + (s / 8).tan() + s.erf() + s.sigmoid()),
    "unchosen_nan": (lambda s: s.log().where(s > 1, s - 1), lambda s: s.clamp(min=1).log().where(s > 1, s - 1)),
    "steep_at_a_clip": same(lambda s: s.relu().sqrt() + s.relu() ** 0 + s.floor().abs().sqrt()),
    "clips": (lambda s: s.clamp(-1, 1) + s.leaky_relu(0.25), lambda s: s.clamp(-1, 1) + F.leaky_relu(s, 0.25)),
    "activations": (
        lambda s: s.elu(2) + s.gelu() + s.gelu("tanh") + s.softplus(2) + s.silu(),
        lambda s: F.elu(s, 2) + F.gelu(s) + F.gelu(s, approximate="tanh") + F.softplus(s, 2, 1000) + F.silu(s),
    ),
    "integers": (lambda s: s * s.floor().to(torch.int32) + (s > 0), lambda s: s * s.floor().int() + (s > 0)),
    "ignoring_the_scores": (lambda s: s.index(3) * 0.25, lambda s: s * 0 + torch.arange(s.shape[3]) * 0.25),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives(any_handle, name):
    check(any_handle, *FUNCTIONS[name], dtype=torch.float64, batch=1, queries=12, keys=12)


def test_the_builders_take_one_and_it_is_saved(any_handle):
    q, o, shift = tensor("q", (1, 2, 5, 8)), tensor("o", (1, 2, 5, 8)), tensor("c", (1, 2, 1, 5))
    s, t, u = (tensor(name, (1, 2, 5, 5), virtual=True) for name in "stu")

    function = [pointwise("ADD", t, s, shift, alpha=0.5), pointwise("SIN", u, t)]
    builder = fe.OperationBuilder(fe.OperationType.SDPA_FORWARD).set_score_function(s, function)
    attention = configured(builder, {"q_desc": q, "k_desc": q, "v_desc": q, "o_desc": o})
    graph = fe.OperationGraphBuilder().set_handle(any_handle).set_operation_graph([attention]).build()
    loaded = pickle.loads(pickle.dumps(graph))
    assert loaded.graph == graph.graph

    x, c = torch.randn(q.shape), torch.randn(shift.shape)
    exact = (x.double() @ x.double().mT / 2 + c).sin().softmax(-1) @ x.double()
    plan = next(plan for plan in plans_of(loaded) if not uses_tf32(plan))
    assert_near(run(plan, {q: x, shift: c})[o].cpu(), exact, torch.float32)
    with pytest.raises(fe.BadParamError, match="reads tensor 't' before it is made"):
        builder.set_score_function(s, function[::-1])
    text = graph.json_representation.replace('"operands": [2]', '"operands": [3]').replace(
        '"operands":[2]', '"operands":[3]'
    )
    with pytest.raises(fe.BadParamError, match=r"reads the values \[3\], expected one to three of 0 to 2"):
        fe.OperationGraphBuilder().set_handle(any_handle).load_from_json(text)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda s: s - s.max(-1), fe.BadParamError, "through Reduction, which is not pointwise"),
        (lambda s: 1.0, fe.BadParamError, "the score function's result is 1.0, expected a value of type Symbol"),
        ("tanh", fe.BadParamError, "score_function is a str"),
        (lambda s: s.pointwise(M.TANH_BWD, 1.0), fe.NotSupportedError, "TANH_BWD is a derivative already"),
        (lambda s: sum(s * n for n in range(70)), fe.NotSupportedError, "the limit is 128"),
        (lambda s: s + s.builder.input_like(torch.empty(3, 1, 1, 1)), fe.BadParamError, r"as in \[1, 1, 5, 5\] or 1"),
    ],
)
def test_refusals(function, error, message):
    g = fe.GraphBuilder()
    q, stats = g.input_like(torch.empty(1, 1, 5, 8)), g.input_like(torch.empty(1, 1, 5, 1))
    with pytest.raises(error, match=message):
        q.attention_backward(q, q, q, q, stats, score_function=function)
