"""Pooling and interpolation, forward and backward, against torch in float64."""

import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from support.graphs import check, check_short, configured, graph_of, operation, random, tensor

import tridnn.frontend as fe

POOLS = [  # shape, window, stride, padding
    ([2, 20, 9, 8], [3, 3], [2, 2], [1, 1]),
    ([1, 3, 7, 11], [2, 4], [3, 1], [0, 2]),
    ([3, 5, 23], [5], [2], [2]),
    ([1, 4, 5, 4, 6], [2, 3, 2], [2, 1, 2], [1, 1, 0]),
]


def check_both_ways(handle, x, reference, forward, backward):
    leaf = x.double().requires_grad_()
    y = reference(leaf)
    dy = random(y.shape, x.dtype)
    (dx,) = torch.autograd.grad(y, leaf, dy.double())
    check_short(handle, lambda x, dy: [forward(x).output(), backward(x, dy).output()], (x, dy), (y, dx))


@pytest.mark.parametrize("case", POOLS, ids=str)
def test_max_pool(any_handle, case):
    shape, *options = case
    x = torch.randint(-9, 0, shape).half()  # with ties, and nothing as large as the padding's zeros
    check_both_ways(
        any_handle,
        x.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda x: getattr(F, f"max_pool{len(shape) - 2}d")(x, *options),
        lambda x: x.max_pool(*options),
        lambda x, dy: dy.max_pool_backward(x.max_pool_with_index(*options)[1], shape, *options),
    )


@pytest.mark.parametrize("case", POOLS, ids=str)
@pytest.mark.parametrize("include", [True, False])
def test_average_pool(any_handle, case, include):
    shape, *options = case
    check_both_ways(
        any_handle,
        random(shape, torch.float32),
        lambda x: getattr(F, f"avg_pool{len(shape) - 2}d")(x, *options, count_include_pad=include),
        lambda x: x.avg_pool(*options, include),
        lambda x, dy: dy.avg_pool_backward(shape, *options, include),
    )


@pytest.mark.parametrize(
    ("shape", "size"),
    [([2, 3, 4, 5], [8, 13]), ([1, 2, 11, 9], [4, 9]), ([2, 2, 3], [20]), ([1, 2, 1, 3, 7], [3, 2, 1])],
    ids=str,
)
@pytest.mark.parametrize("nearest", [True, False])
def test_interpolation(any_handle, shape, size, nearest):
    mode = "nearest" if nearest else ("linear", "bilinear", "trilinear")[len(size) - 1]
    check_both_ways(
        any_handle,
        random(shape, torch.float64),
        lambda x: F.interpolate(x, size, mode=mode),
        lambda x: x.interpolate(size, mode),
        lambda x, dy: dy.interpolate_backward(shape, mode),
    )


def described(mode, **setters):
    return configured(fe.ResampleDescBuilder().set_resample_mode(fe.ResampleMode[mode]), setters)


@pytest.mark.parametrize(
    ("mode", "padding_mode"), [("MAXPOOL", "ZERO_PAD"), ("MAXPOOL", "EDGE_VAL_PAD"), ("AVGPOOL", "EDGE_VAL_PAD")]
)
def test_padding_modes_blending_and_a_gradient_without_an_index(any_handle, mode, padding_mode):
    values = (torch.randn(2, 4, 6, 7).double() - 1).requires_grad_()
    padded = F.pad(values, [2, 0, 1, 3], "constant" if padding_mode == "ZERO_PAD" else "replicate")
    exact = (F.max_pool2d if mode == "MAXPOOL" else F.avg_pool2d)(padded, [4, 3], [1, 2])
    gradient, before = torch.randn_like(exact), torch.randn_like(exact)
    geometry = {"spatial_dim": [4, 3], "spatial_stride": [1, 2], "pre_padding": [1, 2], "post_padding": [3, 0]}
    desc = described(mode, padding_mode=fe.PaddingMode[padding_mode], compute_type=torch.float64, **geometry)
    x, dx = (tensor(uid, values.shape, torch.float64, "x4") for uid in (1, 2))
    y, dy = (tensor(uid, exact.shape, torch.float64, "nhwc_odd") for uid in (3, 4))
    operations = [
        operation("RESAMPLE_FWD", resample_desc=desc, x_desc=x, y_desc=y, alpha=2.0, beta=-0.5),
        operation("RESAMPLE_BWD", resample_desc=desc, x_desc=x, dy_desc=dy, dx_desc=dx),
    ]
    expected = {y: 2 * exact.detach() - 0.5 * before, dx: torch.autograd.grad(exact, values, gradient)[0]}
    check(graph_of(any_handle, *operations), {x: values.detach(), y: before, dy: gradient}, expected)


@pytest.mark.parametrize(
    ("propagation", "largest", "positions"),
    [
        ("PROPAGATE_NAN", [-math.inf, math.nan, math.nan, 5], [1, 1, 0, 1]),
        ("NOT_PROPAGATE_NAN", [-math.inf, 2, -math.inf, 5], [1, 2, 0, 1]),
    ],
)
def test_the_index_is_valid_for_infinities_and_nan(any_handle, propagation, largest, positions):
    values = torch.tensor([[[-math.inf, -math.inf, 1, math.nan, 2, math.nan, math.nan, math.nan, 4, 5, 5]]])
    desc = described(
        "MAXPOOL", spatial_dim=[3], spatial_stride=[3], pre_padding=[1], nan_propagation=fe.NanPropagation[propagation]
    )
    x, y, index = tensor("x", values.shape), tensor("y", [1, 1, 4]), tensor("i", [1, 1, 4], torch.int8)
    graph = graph_of(any_handle, operation("RESAMPLE_FWD", resample_desc=desc, x_desc=x, y_desc=y, idx_desc=index))
    check(graph, {x: values}, {y: torch.tensor([[largest]]), index: torch.tensor([[positions]])})


def test_int8_averages_round_ties_to_even(any_handle):
    x = random([2, 16, 8, 9], torch.int8)
    exact = F.avg_pool2d(x.double(), [2, 3], divisor_override=1) / 6
    check_short(any_handle, lambda x: [x.avg_pool([2, 3]).output(torch.int8)], [x], [exact])


@pytest.mark.parametrize("channels", [3, 64])
def test_int8_is_picked_as_it_is(any_handle, channels):
    """The first image is all negative, so padding that counted as anything but the lowest value would show."""
    x = torch.randint(-128, 128, [2, channels, 7, 6], dtype=torch.int8).contiguous(memory_format=torch.channels_last)
    x[0] = -1 - x[0].abs().clamp(min=0)

    def layers(x):
        return [y.output() for y in (x.max_pool(3, 2, 1), x.max_pool(5, 1, 2), x.interpolate([14, 9]))]

    wide = x.double()
    exact = [F.max_pool2d(wide, 3, 2, 1), F.max_pool2d(wide, 5, 1, 2), F.interpolate(wide, (14, 9))]
    check_short(any_handle, layers, [x], exact)


def test_cudnns_fractions_for_doubling(any_handle):
    half = Fraction(1, 2)
    desc = described(
        "BILINEAR", spatial_dim=[2, 2], spatial_stride=[half, (1, 2)], pre_padding=[half] * 2, post_padding=[1, 1]
    )
    values, x, y = torch.randn(1, 2, 3, 4), tensor("x", [1, 2, 3, 4]), tensor("y", [1, 2, 6, 8])
    graph = graph_of(any_handle, operation("RESAMPLE_FWD", resample_desc=desc, x_desc=x, y_desc=y))
    check(graph, {x: values}, {y: F.interpolate(values.double(), scale_factor=2, mode="bilinear")})


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("nearest-exact", {"size": (11, 4)}),
        ("nearest-exact", {"scale_factor": (1.7, 0.6)}),
        ("nearest", {"scale_factor": (1.3, 2.9)}),
        ("bilinear", {"scale_factor": (1.7, 0.6)}),
        ("bilinear", {"size": (1, 13), "align_corners": True}),
        ("bicubic", {"size": (11, 4)}),
        ("bicubic", {"size": (3, 13), "align_corners": True}),
        ("bicubic", {"scale_factor": (0.6, 1.7)}),
    ],
    ids=str,
)
def test_torchs_other_interpolations(any_handle, mode, options):
    x = random([1, 3, 6, 7], torch.float32)
    size, steps = F.interpolate(x, mode=mode, **options).shape[2:], [1 / s for s in options.get("scale_factor", ())]
    own = {"align_corners": options.get("align_corners", False), "source_steps": steps}
    check_both_ways(
        any_handle,
        x,
        lambda x: F.interpolate(x, mode=mode, **options),
        lambda x: x.interpolate(size, mode, **own),
        lambda x, dy: dy.interpolate_backward(x.shape, mode, **own),
    )


def test_adaptive_pooling(any_handle):
    x, sizes = random([1, 3, 7, 5], torch.float32), [(1, 1), (3, 4), (10, 2)]

    def pooled(x):
        return [pool(size).output() for size in sizes for pool in (x.adaptive_avg_pool, x.adaptive_max_pool)]

    expected = [pool(x.double(), size) for size in sizes for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)]
    check_short(any_handle, pooled, [x], expected)


def test_dilated_max_pool(any_handle):
    geometry = [3, 2], [2, 1], 1, [2, 3]
    check_both_ways(
        any_handle,
        random([1, 3, 8, 7], torch.float32),
        lambda x: F.max_pool2d(x, *geometry),
        lambda x: x.max_pool(*geometry),
        lambda x, dy: dy.max_pool_backward(x.max_pool_with_index(*geometry)[1], x.shape, *geometry),
    )


@pytest.mark.parametrize(
    ("mode", "setters", "message"),
    [
        ("NEAREST", {"align_corners": True}, "align_corners is True, but does not apply"),
        ("BICUBIC", {"adaptive": True}, "adaptive is True, but does not apply"),
        ("BICUBIC", {"source_steps": [0]}, "source_steps"),
        ("AVGPOOL", {"spatial_dim": [2], "dilation": [2]}, "dilation is .*, but does not apply"),
        ("MAXPOOL", {"spatial_dim": [2], "adaptive": True}, "expected none for adaptive pooling"),
        ("MAXPOOL", {"spatial_dim": [2], "dilation": [2, 2]}, "dilation has 2 values"),
        ("MAXPOOL", {"spatial_dim": [2], "dilation": [2], "padding_mode": fe.PaddingMode.EDGE_VAL_PAD}, "EDGE_VAL_PAD"),
    ],
)
def test_options_that_do_not_suit_the_mode(mode, setters, message):
    with pytest.raises(fe.BadParamError, match=message):
        configured(fe.ResampleDescBuilder(), {"resample_mode": fe.ResampleMode[mode], **setters})
