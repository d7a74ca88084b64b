"""The norms and their statistics, against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import (
    assert_matches,
    check,
    check_short,
    compute,
    engine_of,
    graph_of,
    operation,
    plan_of,
    random,
    short_graph,
    tensor,
)

import tridnn.frontend as fe

SHAPE, CHANNEL = [3, 12, 5, 4], [1, 12, 1, 1]
NORMS = {  # the parameters' shape, the short way's options, and torch
    "BATCH_NORM": ([12], {}, lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=0.01)),
    "INSTANCE_NORM": ([12], {}, lambda x, w, b: F.instance_norm(x, weight=w, bias=b, eps=0.01)),
    "GROUP_NORM": ([12], {"groups": 3}, lambda x, w, b: F.group_norm(x, 3, w, b, 0.01)),
    "LAYER_NORM": ([5, 4], {}, lambda x, w, b: F.layer_norm(x, [5, 4], w, b, 0.01)),
    "RMS_NORM": ([4], {}, lambda x, w, b: F.rms_norm(x, [4], w, 0.01) + b),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("dtype", "memory_format"),
    [(torch.float16, torch.channels_last), (torch.float64, torch.contiguous_format)],
    ids=str,
)
def test_forward_and_backward(any_handle, name, dtype, memory_format):
    (parameter_shape, options, reference), mode = NORMS[name], fe.NormMode[name]
    x, dy = (random(SHAPE, dtype).to(memory_format=memory_format) for _ in range(2))
    w, b = (random(parameter_shape, dtype) for _ in range(2))
    leaves = [t.double().requires_grad_() for t in (x, w, b)]
    y = reference(*leaves)

    def both(x, w, b, dy):
        forward = x.norm(mode, w, b, eps=0.01, **options)
        backward = dy.norm_backward(mode, x, w, mean=forward.mean, inv_std=forward.inv_std)
        return [symbol.output() for symbol in (forward.y, *backward)]

    check_short(any_handle, both, (x, w, b, dy), (y, *torch.autograd.grad(y, leaves, dy.double())))


def test_backward_finds_the_statistics_again(any_handle):
    x, dy = random(SHAPE, torch.float32).double().requires_grad_(), random(SHAPE, torch.float32)
    descs = {f"{name}_desc": tensor(uid, SHAPE, layout="x4") for uid, name in enumerate(("x", "dy", "dx"))}
    op = operation("NORM_BACKWARD", normalization_mode=fe.NormMode.GROUP_NORM, group_count=2, **descs)
    (exact,) = torch.autograd.grad(F.group_norm(x, 2), x, dy.double())
    check(graph_of(any_handle, op), {descs["x_desc"]: x.detach(), descs["dy_desc"]: dy}, {descs["dx_desc"]: exact})


def test_running_statistics_update_in_place_on_both_engines(handle):
    values = random([16, 12, 9, 8], torch.float32).to(handle.device, memory_format=torch.channels_last) * 3 + 1
    g = fe.GraphBuilder(handle)
    x, mean, var = g.input_like(values), g.input(CHANNEL, torch.float32), g.input(CHANNEL, torch.float32)
    result = x.norm(fe.NormMode.BATCH_NORM, running=(mean, var), momentum=0.25)
    y, new_mean, new_var = (symbol.output() for symbol in (result.y, result.running_mean, result.running_var))
    configs = fe.EngineHeuristicsBuilder().set_operation_graph(g.build()).build().engine_configs
    assert {config.engine_names for config in configs} == {("rows",), ("split_reduction",)}
    for config in configs:
        ours = torch.rand(2, 12, device=handle.device)
        theirs = ours.double().cpu()
        data = {x: values, mean: ours[0], new_mean: ours[0], var: ours[1], new_var: ours[1]}
        out = fe.ExecutionPlanBuilder().set_engine_config(config).build()(data)[y]
        assert_matches(out.cpu(), F.batch_norm(values.double().cpu(), *theirs, training=True, momentum=0.25))
        assert_matches(ours.cpu(), theirs)


def test_batch_norm_inference(any_handle):
    x, mean, var, w, b = random(SHAPE, torch.float64), *(torch.rand(12, dtype=torch.float64) for _ in range(4))
    exact = F.batch_norm(x, mean, var, w, b)
    check_short(any_handle, lambda x, *vectors: [x.batch_norm(*vectors).output()], (x, mean, var, w, b), [exact])

    source, y = (tensor(uid, SHAPE, torch.float64) for uid in "xy")
    saved = [tensor(uid, CHANNEL, torch.float64) for uid in "mi"]
    builder = fe.OperationBuilder(fe.OperationType.NORM_FORWARD).set_x_desc(source).set_y_desc(y)
    builder.set_normalization_mode(fe.NormMode.BATCH_NORM).set_norm_fwd_phase(fe.NormFwdPhase.INFERENCE)
    graph = graph_of(any_handle, builder.set_saved_mean_and_inv_var(*saved).build())
    values = {source: x, saved[0]: mean.view(CHANNEL), saved[1]: (var + 1e-5).rsqrt().view(CHANNEL)}
    check(graph, values, {y: F.batch_norm(x, mean, var)})


def test_a_large_mean_does_not_swallow_the_variance(any_handle):
    x = 100 + 0.01 * torch.randn(2, 32768)
    inv_std, _ = compute(any_handle, lambda x: x.norm(fe.NormMode.LAYER_NORM, eps=0).inv_std.output(), x)
    torch.testing.assert_close(inv_std.double(), x.double().var(1, False, True).rsqrt(), rtol=1e-5, atol=0)


def split_plan(graph):
    return plan_of(engine_of(graph, "split_reduction").engine_configs[0])


@pytest.mark.parametrize("first", [100.0, 1e4], ids=["plain", "an outlier"])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_long_mean_and_variance_take_one_pass(handle, memory_format, first):
    x = (100 + 0.01 * torch.randn(5, 6, 41, 43)).to(memory_format=memory_format)
    x[0, :, 0, 0], x[3, 4, 7, 9] = first, float("inf")

    def statistics(x):
        mean = x.mean([0, 2, 3])
        return mean.output(), ((centred := x - mean) * centred).mean([0, 2, 3]).output()

    graph, data, (mean, variance) = short_graph(handle, statistics, x)
    results, exact = (plan := split_plan(graph))(data), x.double().movedim(1, 0).flatten(1)
    assert sum(next(iter(data)).id in {tensor.id for tensor in launch.reads} for launch in plan.launches) == 1
    torch.testing.assert_close(results[mean].cpu().double().flatten(), exact.mean(1), rtol=1e-6, atol=0)
    found = results[variance].cpu().double().flatten()
    torch.testing.assert_close(found, exact.var(1, False), rtol=5e-5, atol=0, equal_nan=True)


def test_squares_that_overflow_are_infinite(handle):
    x = torch.randn(1, 9000) * 1e30
    graph, data, y = short_graph(handle, lambda x: ((d := x - x.mean(1)) * d).sum(1).output(), x)
    assert split_plan(graph)(data)[y].item() == float("inf")


def test_squares_about_anything_but_the_mean_keep_their_own_pass(handle):
    x = torch.randn(2, 20000) + 3
    graph, data, y = short_graph(handle, lambda x: ((d := x - x.max(1)) * d).sum(1).output(), x)
    exact = (x.double() - x.amax(1, True)).square().sum(1, True)
    assert_matches(split_plan(graph)(data)[y].cpu(), exact)


def test_batch_norm_in_pieces(any_handle):
    x, w, b = (random(shape, torch.float64).requires_grad_() for shape in (SHAPE, [12], [12]))
    dy, running = random(SHAPE, torch.float64), torch.rand(2, 12, dtype=torch.float64)
    updated = running.clone()
    y = F.batch_norm(x, *updated, w, b, True)

    def pieces(x, w, b, dy, mean, var):
        total, squares = x.gen_stats()
        norm = total.bn_finalize(squares, 60, w, b, running=(mean, var))
        back = dy.bn_backward_weights(x, norm.mean, norm.inv_std, w)
        dx = dy * back.dy_scale + x * back.x_scale + back.bias
        results = (x * norm.scale + norm.bias, dx, back.d_scale, back.d_bias, norm.running_mean, norm.running_var)
        return [symbol.output() for symbol in results]

    check_short(any_handle, pieces, (x, w, b, dy, *running), (y, *torch.autograd.grad(y, (x, w, b), dy), *updated))
