"""`torch.compile` with tridnn's backend."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, compiled, on_activations
from small_models import Function, convnext, head, mobilenet, on_evaluator, relative_error, resnet, settled, unit
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import pytorch

pytestmark = pytest.mark.usefixtures("inference")


@on_evaluator
@pytest.mark.parametrize(("network", "groups"), [(resnet, 8), (convnext, 7), (mobilenet, 8)])
def test_a_network_is_one_plan_with_a_group_per_layer(network, groups):
    model, x = network().half(), torch.randn(2, 3, 12, 10).half()
    ours, exact = compiled(model), copy.deepcopy(model).double()(x.double())
    assert relative_error(ours(x), exact) < 2e-3
    report = pytorch.report(ours, x)
    assert (report.left, len(report.plans), len(on_activations(report))) == ([], 1, groups)
    for tensor in (tensor for group in on_activations(report) for tensor in group.stored):
        assert (tensor.data_type, tensor.stride[1]) == (fe.DataType.HALF, 1)


def test_the_kernels_run_a_channels_last_network(handle):
    model = nn.Sequential(convnext()[:2], resnet()[2:]).to(handle.device, memory_format=torch.channels_last).half()
    x = torch.randn(1, 3, 8, 8).to(handle.device, torch.float16, memory_format=torch.channels_last)
    ours = compiled(model)
    assert relative_error(ours(x), copy.deepcopy(model).double()(x.double())) < 3e-3


@on_evaluator
def test_activations_and_arithmetic():
    def function(x, y, slope):
        activations = (F.relu6, F.gelu, F.silu, F.elu, F.selu, F.mish, F.hardswish, F.hardsigmoid, F.hardtanh)
        return (
            *(f(x) for f in (*activations, torch.sigmoid, torch.tanh, F.leaky_relu, torch.abs, torch.erf)),
            *(F.celu(x, 2), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.prelu(x, slope), x.clamp(max=1)),
            *(torch.add(x, y, alpha=2), 1 - x, x - y, x / y, 2 / x, x**2, x**3, x.maximum(y), x.minimum(y), x.half()),
        )

    x = 3 * torch.randn(2, 3, 4).double()
    x[0, 0, 0] = torch.nan
    assert not check(function, x, torch.randn(3, 1).double(), torch.rand(3).double()).left


@on_evaluator
def test_products_fold_their_norms():
    def function(m, x):
        volume = m.volume(x[..., None] * m.depth)
        return m.transposed(x), m.line(x.flatten(2)), volume, m.dense(x.flatten(1)), m.rows(x), x @ x.mT, m.norm(x)

    parts = {
        "transposed": nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(6)),
        "line": nn.Sequential(nn.Conv1d(4, 2, 3, padding="same", dilation=2), nn.BatchNorm1d(2, affine=False)),
        "volume": nn.Conv3d(4, 2, 2),
        "dense": nn.Sequential(nn.Linear(80, 3), nn.BatchNorm1d(3)),
    }
    extras = {"rows": nn.Linear(4, 3), "norm": nn.BatchNorm2d(4), "depth": nn.Parameter(torch.randn(3))}
    report = check(settled(Function(function, **parts, **extras)).double(), torch.randn(2, 4, 5, 4).double())
    assert not report.left
    assert pytorch.Placement("transposed.1", "batch_norm") in report.taken
    assert not any("RSQRT" in group.describe() for group in on_activations(report))


@on_evaluator
def test_pooling_and_norms():
    layers = [
        *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(2, 3, 1, ceil_mode=True)),
        *(nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, True, False), nn.AvgPool2d(2, ceil_mode=True)),
        *(nn.AvgPool2d(2, divisor_override=3), nn.AdaptiveAvgPool2d((1, 3)), nn.AdaptiveMaxPool2d(1)),
        *(nn.LayerNorm(6), nn.LayerNorm((4, 5, 6)), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
        *(nn.RMSNorm(6), nn.Softmax(1), nn.LogSoftmax(-1), nn.BatchNorm2d(4, track_running_stats=False)),
    ]

    def function(m, x):
        y = m.conv(x)
        return *(layer(y) for layer in m.layers), y.sum(1), y.amax((0, 2), keepdim=True), F.max_pool1d(y.flatten(2), 2)

    model = settled(Function(function, conv=nn.Conv2d(3, 4, 1), layers=nn.ModuleList(layers))).double()
    assert not check(model, torch.randn(2, 3, 5, 6).double()).left


@on_evaluator
def test_views_that_the_layout_does_not_allow():
    def function(x, w, other):
        y = F.conv2d(x, w).relu()
        shuffled = y.view(2, 2, 3, 4, 5).transpose(1, 2).reshape(2, 6, 4, 5)
        tokens = F.layer_norm(y.flatten(2).mT + other, (6,))
        return (
            shuffled + y,
            tokens,
            y.view(2, 3, 40) * other[0, :2].view(-1)[:1],
            F.layer_norm(y.view(2, 12, 10), (10,)),
        )

    x, other = torch.randn(2, 6, 5, 4).double()[:, ::2].mT, torch.randn(1, 20, 6).double()
    report = check(function, x, torch.randn(6, 3, 1, 1).double(), other)
    assert not report.left


@on_evaluator
def test_what_is_left_to_torch_is_reported_and_still_right():
    def function(m, x):
        y = m.first(x)
        joined = torch.cat([y, m.pool(y), m.side(x).cumsum(2)], 1)
        z = m.last(joined.view(2, -1).view(2, 12, 5, 5))
        return z, joined, z.argmax(1).short() + 1, y.as_strided((2, 2), (1, 3))

    parts = {"first": unit(3, 4), "side": unit(3, 4), "pool": nn.Softshrink(), "last": unit(12, 2)}
    report = check(settled(Function(function, **parts)), torch.randn(2, 3, 5, 5))
    assert len(report.plans) == 2
    assert [p.layer for p in report.taken if p.operator == "convolution"] == ["first.0", "side.0", "last.0"]
    assert "1 x softshrink in pool: tridnn has no such operation." in str(report)
    assert "1 x cumsum in the model: tridnn has no such operation." in str(report)
    assert "1 x add in the model: it involves torch.int16" in str(report)


@on_evaluator
def test_attention_joins_its_neighbours():
    def function(x, w):
        rows = F.conv2d(x, w)
        return F.scaled_dot_product_attention(rows, rows, rows) / x.shape[-1] ** 0.5

    report = check(function, torch.randn(2, 3, 5, 8), torch.randn(4, 3, 1, 1), dynamic=True)
    assert [placement.operator for placement in report.taken] == ["convolution", "scaled_dot_product_attention", "div"]


@on_evaluator
def test_mutation_aliasing_and_random_numbers_are_as_in_torch():
    def function(x):
        x.mul_(2)
        y = F.dropout(x.relu(), 0.5) + torch.rand_like(x)
        return y, y.view(-1)

    results = []
    for run in (function, compiled(function)):
        torch.manual_seed(0)
        x = torch.randn(2, 8)
        y, flat = run(x)
        results.append((x, y.add_(1), flat))
    torch.testing.assert_close(*results)


@on_evaluator
def test_new_shapes():
    model = settled(nn.Sequential(unit(3, 4, 3, 2), nn.MaxPool2d(2), head(4)))
    ours = compiled(model)
    for shape in [(2, 3, 8, 8), (3, 3, 12, 9), (2, 3, 10, 16), (3, 3, 12, 9)]:
        torch.testing.assert_close(ours(x := torch.randn(shape)), model(x))
    assert not pytorch.report(ours, x).left


def train_norm(model):
    model.train()(torch.randn(4, 3, 4, 4))
    model.eval()


@on_evaluator
def test_changed_weights():
    model, x = settled(unit(3, 4, 3)), torch.randn(2, 3, 4, 4)
    ours = compiled(model)
    changes = [
        lambda: model[0].weight.neg_(),
        lambda: model[0].weight.data.mul_(2),
        lambda: train_norm(model),
        lambda: model.load_state_dict(settled(unit(3, 4, 3)).state_dict()),
        lambda: setattr(model[0].weight, "data", torch.randn(4, 3, 3, 3)),
        lambda: setattr(model[1], "bias", nn.Parameter(torch.randn(4))),
    ]
    for change in changes:
        (plan,) = pytorch.report(ours, x).plans
        assert pytorch.report(ours, x).plans[0] is plan
        change()
        torch.testing.assert_close(ours(x), model(x))


@on_evaluator
def test_models_of_one_class_keep_their_own_weights_until_they_go():
    models, x = [settled(unit(3, 4)) for _ in range(2)], torch.randn(2, 3, 4, 4)
    ours = [compiled(model, options={"frozen": True}) for model in models]
    plans = [weakref.ref(pytorch.report(model, x).plans[0]) for model in ours]
    torch.testing.assert_close([model(x) for model in ours], [model(x) for model in models])
    assert pytorch.report(ours[0], x).plans[0] is plans[0]()
    del ours[1], models[1]
    gc.collect()
    assert plans[1]() is None


@on_evaluator
def test_autocast_and_inference_mode():
    with torch.inference_mode():
        model, x = resnet(), torch.randn(2, 3, 8, 8)
        with torch.autocast("cpu", torch.bfloat16):
            ours = compiled(model)
            y, report = ours(x), pytorch.report(ours, x)
        assert y.dtype == torch.bfloat16
        assert relative_error(y, model(x)) < 2e-2
    assert (report.left, len(report.plans)) == ([], 1)
    assert not any("RSQRT" in group.describe() for group in on_activations(report))


@on_evaluator
def test_tridnns_own_operators_join_the_region():
    def function(x, w):
        return pytorch.softmax(pytorch.conv(x, w, w[:, 0, 0].clone(), residual=x, activation="elu") * 2, 1)

    report = check(function, torch.randn(2, 3, 5), torch.randn(3, 3, 1))
    assert [placement.operator for placement in report.taken] == ["tridnn.conv", "mul", "tridnn.softmax"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": {"tuned": True}}, "no option 'tuned', expected tune, frozen or max_shapes"),
        ({"options": {"tune": "yes"}}, "the option tune is 'yes'"),
        ({"mode": "fastest"}, "the mode is 'fastest', expected 'default', 'reduce-overhead' or"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.relu, **options)(torch.ones(2))


@on_evaluator
def test_reduce_overhead_is_accepted():
    assert not check(settled(unit(3, 4)), torch.randn(2, 3, 4, 4), mode="reduce-overhead").left


def test_a_report_needs_a_compiled_model():
    with pytest.raises(fe.BadParamError, match=r"pass the result of torch\.compile"):
        pytorch.report(nn.ReLU(), torch.ones(2))


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_network_and_sees_its_weights_change():
    model, x = resnet(32).cuda().half(), torch.randn(4, 3, 16, 16).cuda().half()
    ours = compiled(model)
    assert not pytorch.report(ours, x).left
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ours(x)
    model[0][0].weight.data.neg_()
    expected = ours(x.normal_())
    assert relative_error(expected, copy.deepcopy(model).double()(x.double())) < 3e-3
    graph.replay()
    assert torch.equal(replayed, expected)
