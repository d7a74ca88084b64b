"""Inputs on which a compiler easily loses digits, strides or its way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, compiled
from small_models import on_evaluator, relative_error
from torch import nn

pytestmark = pytest.mark.usefixtures("inference")


@on_evaluator
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("size", "weight", "gain", "variance"), [(4000, 1, 0.01, 5e6), (1e-3, 100, 30, 0)])
def test_a_batch_norm_is_not_rounded_into_an_fp16_filter(size, weight, gain, variance, kind, frozen):
    model = nn.Sequential(kind(16, 16, 3, bias=False).half(), nn.BatchNorm2d(16)).eval()
    model[0].weight.mul_(weight), model[1].weight.fill_(gain), model[1].running_var.fill_(variance)
    x = (torch.randn(2, 16, 6, 6) * size).half()
    exact = copy.deepcopy(model).double()(x.double())
    found = compiled(model, options={"frozen": frozen})(x)
    assert relative_error(found, exact) <= 2 * relative_error(model(x), exact)


@on_evaluator
@pytest.mark.parametrize(
    "move",
    [
        lambda y: y.roll(-1, 0),
        lambda y: y.flip(2) + 1,
        lambda y: F.pad(y, (1, 1, 0, 0), "reflect"),
        lambda y: y.cumsum(1),
    ],
)
def test_torchs_own_results_keep_their_real_strides(move):
    def window(x):
        return move(x.relu()).as_strided((5, 10), (4, 1), 0)

    x = torch.arange(100.0).view(2, 5, 2, 5).contiguous(memory_format=torch.channels_last)
    assert torch.equal(compiled(window)(x), window(x))


@pytest.mark.parametrize(
    "norm", [lambda x: F.layer_norm(x, (16,)), lambda x: F.group_norm(x, 1), lambda x: x - x.mean(2, keepdim=True)]
)
def test_a_mean_does_not_overflow_on_the_way(any_handle, norm):
    assert compiled(norm)(torch.full((2, 2, 16), 2.0**126, device=any_handle.device)).eq(0).all()


def test_exponentials_near_zero(any_handle):
    def function(x):
        return F.celu(x, 1e4), F.elu(x), F.selu(x), x.expm1(), (-x).expm1()

    x = torch.tensor([-1e-3, -1e-8], device=any_handle.device)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=1e-4, atol=0)


@on_evaluator
def test_a_lazily_negated_tensor():
    def imaginary(x):
        spectrum = torch.fft.fft(x).conj()
        return spectrum.imag * 2, torch.cat([spectrum.imag[1:], spectrum.real])

    ours = compiled(imaginary)
    for x in torch.randn(2, 3, 4):
        torch.testing.assert_close(ours(x), imaginary(x))


@on_evaluator
def test_a_lazily_negated_input():
    ours, z = compiled(lambda x: x * 2), torch.randn(4, dtype=torch.complex64)
    for x in (z.imag, z.conj().imag, z.conj().imag, z.imag):
        torch.testing.assert_close(ours(x), x * 2)


@on_evaluator
@pytest.mark.parametrize("kind", ["weight", "frozen", "input", "views"])
def test_a_long_chain(kind):
    weight = nn.Parameter(torch.randn(2, 6))

    def chain(x):
        value = weight if kind in ("weight", "frozen") else x
        for _ in range(350):
            value = value.t() if kind == "views" else value * 1.0001
        return x * value

    x = torch.randn(2, 6)
    assert relative_error(compiled(chain, options={"frozen": kind == "frozen"})(x), chain(x)) < 1e-4


def test_infinities_zeros_and_nan(any_handle):
    def function(x):
        return {
            **{f"power {exponent}": x**exponent for exponent in (0.5, -0.5, -1, 0, 2.5, 3)},
            **{f.__name__: f(x) for f in (torch.expm1, F.elu, F.softplus, F.mish, F.hardswish, F.relu, F.hardtanh)},
            "celu": F.celu(x, -2.0),
            "leaky_relu": F.leaky_relu(x, 2.0),
            "clamp": x.clamp(-torch.inf, torch.inf),
            "add": torch.add(x, x, alpha=0),
            "amax": x.amax(),
            "bool": x.bool(),
            "pool": F.adaptive_max_pool1d(x[None], 3),
        }

    x = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-30, -1e30, 100, -100, 1, -2.5])
    assert not check(function, x.to(any_handle.device)).left


@on_evaluator
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_a_norm_does_not_round_between_its_scale_and_its_shift(kind):
    model = (nn.BatchNorm2d(8) if kind == "batch" else nn.GroupNorm(2, 8)).half().eval()
    model.weight.fill_(1.7)
    if kind == "batch":
        model.running_mean.fill_(200)
    x = (torch.randn(2, 8, 16, 16) + 200).half().contiguous(memory_format=torch.channels_last)
    assert relative_error(compiled(model)(x), copy.deepcopy(model).double()(x.double())) < 1e-3


@on_evaluator
@pytest.mark.parametrize("between", [lambda y: F.pad(y, (1, 1, 1, 1)), lambda y: torch.cat([y, y], 1), torch.erfc])
def test_as_strided_sees_eagers_memory_through_operators_that_take_any_strides(between):
    def function(x, w):
        return between(F.conv2d(x, w)).as_strided((5, 7), (9, 2)) + 1

    check(function, torch.randn(2, 8, 4, 4), torch.randn(8, 8, 1, 1))


@on_evaluator
def test_one_chunk_goes_to_as_strided_and_another_to_a_plan():
    def function(x):
        a, b = torch.cat([x, x + 1]).chunk(2)
        return a.as_strided((2, 2), (1, 2)) + 1, b + 1

    check(function, torch.randn(3, 4))


@on_evaluator
def test_a_filled_tensor_has_the_strides_that_its_views_were_traced_with():
    def function(x):
        y = x.t()
        return x.reshape(-1) * torch.ones_like(y).t().view(-1), y[None] + torch.full_like(y, 2).expand(3, -1, -1)

    check(function, torch.randn(4, 6))


@on_evaluator
def test_frozen_does_not_freeze_a_norms_ordinary_arguments():
    inputs = [torch.randn(2, 3, 4), *torch.rand(4, 3) + 1]
    ours = compiled(lambda *given: F.batch_norm(*given), options={"frozen": True})
    for changed in inputs:
        changed.mul_(2)
        torch.testing.assert_close(ours(*inputs), F.batch_norm(*inputs))
