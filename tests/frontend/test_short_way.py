"""GraphBuilder: inferred shapes, types and layouts."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_matches, compute, main_launches, random, reference_conv, uses_tf32

import tridnn.frontend as fe
from tridnn import layouts

HALF = torch.float16


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("bias_shape", [[16], [16, 1, 1], [1, 16, 1, 1]], ids=str)
def test_convolution_bias_relu(any_handle, memory_format, bias_shape):
    x, w, b = (
        random([2, 8, 16, 16], HALF).to(memory_format=memory_format),
        random([16, 8, 3, 3], HALF),
        random(bias_shape, HALF),
    )
    y, _ = compute(any_handle, lambda x, w, b: x.conv(w, stride=1, padding=1).add(b).relu().output(), x, w, b)
    assert y.dtype == HALF
    assert y.is_contiguous(memory_format=memory_format)
    assert_matches(y, F.relu(reference_conv(x, w, pre=[1, 1]) + b.view(16, 1, 1)))


@pytest.mark.parametrize(
    ("options", "geometry"),
    [
        ({"padding": "same", "dilation": (1, 2)}, {"pre": [0, 2], "post": [1, 2], "dilation": [1, 2]}),
        ({"padding": "same", "stride": 2}, {"pre": [0, 0], "post": [1, 1], "stride": 2}),
        ({"padding": "valid", "groups": 2}, {}),
        (
            {"padding": [(2, 0), 1], "mode": fe.ConvolutionMode.CONVOLUTION},
            {"pre": [2, 1], "post": [0, 1], "flip": True},
        ),
    ],
)
def test_geometry_options(handle, options, geometry):
    x, w = random([1, 4, 7, 8], torch.float64), random([6, 2, 2, 3], torch.float64)
    assert_matches(
        compute(handle, lambda x, w: x.conv(w, **options).output(), x, w)[0], reference_conv(x, w, **geometry)
    )


def test_operators_and_a_computed_per_channel_scale_fuse(handle):
    def formula(c, mean, variance):
        normal = (c - mean) * (variance * variance + 1).rsqrt()
        return (2 - normal / 3).abs().where(normal > 0, -(normal**2)).clamp(-1, 1.5)

    x, w, mean, variance = (random(shape, torch.float64) for shape in ([2, 4, 5, 5], [6, 4, 3, 3], [6], [6]))
    y, plan = compute(handle, lambda x, w, *vectors: formula(x.conv(w), *vectors).output(), x, w, mean, variance)
    assert len(plan.launches) == 1
    assert_matches(y, formula(reference_conv(x, w), mean.view(6, 1, 1), variance.view(6, 1, 1)))


def test_a_second_convolution_takes_the_first_in_its_own_type(handle):
    x, w = (torch.randint(-2, 3, shape).to(HALF) for shape in ([1, 16, 6, 6], [16, 16, 3, 3]))
    y, plan = compute(handle, lambda x, w: (x.conv(w, padding=1).relu().conv(w, padding=1) + x).output(), x, w)
    assert len(main_launches(plan)) == 2
    assert_matches(y, reference_conv(reference_conv(x, w, pre=[1, 1]).relu(), w, pre=[1, 1]) + x)


def test_vectorised_int8_with_a_scalar_that_changes(any_handle):
    images, weights = random([2, 32, 4, 4], torch.int8), random([64, 32, 3, 3], torch.int8)
    g = fe.GraphBuilder(any_handle)
    data = {
        g.input_like(t, vectorized=True): t
        for t in (layouts.to_vect_c(t, 32).to(any_handle.device) for t in (images, weights))
    }
    (x, w), scale = data, g.scalar()
    sums = x.conv(w)
    y, raw = (sums * scale).output(torch.int8), sums.output(lanes=1)
    plan = g.build().plan()
    for factor in (2**-10, -(2**-12)):
        results = plan(data | {scale: factor})
        assert_matches(layouts.from_vect_c(results[y]).cpu(), reference_conv(images, weights) * factor)
        assert results[raw].dtype == torch.int32
        assert_matches(results[raw].cpu(), reference_conv(images, weights))


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_follows_torchs_switch(handle, monkeypatch, allowed):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    x, w = torch.randn(1, 16, 4, 4), torch.randn(16, 16, 3, 3)
    y, plan = compute(handle, lambda x, w: x.conv(w).output(), x, w)
    assert uses_tf32(plan) == allowed == (fe.NumericalNote.TENSOR_CORE in plan.numerical_notes)
    assert_matches(y, reference_conv(x, w), tf32=allowed)


def test_explain_shows_the_groups_the_reasons_and_the_source(handle):
    x, w = torch.randn(1, 4, 4, 4).double(), torch.randn(4, 4, 3, 3).double()  # which no Hopper engine takes
    _, plan = compute(handle, lambda x, w: x.conv(w).gelu().output(), x, w)
    text = plan.explain(source=True)
    for part in (
        "ConvFwd + GELU_FWD",
        "implicit_gemm(block_m=",
        "workspace 0",
        "declined hopper_conv: ",
        "normal_cdf(",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x, w: g.build(), "no outputs"),
        (lambda g, x, w: x.conv(torch.ones(4, 4, 3, 3)), "declare it with input_like"),
        (lambda g, x, w: x + fe.GraphBuilder().scalar(), "another GraphBuilder"),
        (lambda g, x, w: x.conv(w, stride=[1, 1, 1]), r"stride is \[1, 1, 1\], expected one number or 2"),
        (lambda g, x, w: x.conv(w, padding="full"), "padding is 'full'"),
        (lambda g, x, w: x.conv(w, groups=2), "groups is 2, expected 1"),
        (lambda g, x, w: x.conv(w) + x, r"shapes \[1, 4, 3, 3\] and \[1, 4, 5, 5\] do not broadcast"),
        (lambda g, x, w: x.output(lanes=32), "multiple of 32 channels"),
        (lambda g, x, w: x.pointwise(fe.PointwiseMode.ELU_FWD, alpha=1), "no attribute alpha"),
        (lambda g, x, w: g.input_like(torch.ones(2, 4, 4).mT, vectorized=True), "lanes innermost"),
        (lambda g, x, w: max(x, 0), "no value until a plan runs"),
    ],
)
def test_misuse(misuse, message):
    g = fe.GraphBuilder()
    with pytest.raises(fe.BadParamError, match=message):
        misuse(g, g.input([1, 4, 5, 5], HALF), g.input([4, 4, 3, 3], HALF))
