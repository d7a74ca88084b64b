"""Inputs that have broken other libraries, where no other test has them. Without a GPU the large ones are shrunk."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.graphs import (
    assert_matches,
    check,
    check_short,
    configured,
    conv,
    graph_of,
    operation,
    plans_of,
    pointwise,
    random,
    reference_conv,
    run,
    tensor,
    virtual,
)

import tridnn.frontend as fe
from tridnn import layouts

INT8, HALF = torch.int8, torch.float16


@pytest.fixture
def size(handle):
    return lambda shrunk, whole: whole if handle.device.type == "cuda" else shrunk


@pytest.mark.parametrize(
    ("x_dim", "stride", "axis"),
    [([1, 1, 1], 1, 2), ([1, 1, 1, 5], 1, 2), ([1, 1, 1, 5, 5], 2, 2), ([1, 1, 5, 5, 1], 2, 4)],
)
def test_a_filter_that_does_not_fit_is_refused_alike_at_every_rank(x_dim, stride, axis):
    w_dim = [1, 1, *[4] * (len(x_dim) - 2)]
    with pytest.raises(fe.BadParamError, match=f"on axis {axis} the filter .* spans 4 .* the padded input's 3"):
        fe.classic.convolution_forward_output_dim(x_dim, w_dim, stride=stride, padding=1)


def test_fewer_filters_than_groups():
    x, w = torch.zeros(2, 8, 16, 7, dtype=INT8), torch.zeros(6, 1, 7, 1, dtype=INT8)
    with pytest.raises(fe.BadParamError, match="K = 6 filters do not divide into 8 groups"):
        fe.classic.convolution_forward(x, w, groups=8)


def test_a_1x1_filter_is_the_same_in_either_memory_format(handle):
    images, weights = random([2, 16, 3, 3], INT8), random([8, 16, 1, 1], INT8)
    x, w, y = (
        tensor("x", images.shape, INT8),
        tensor("w", weights.shape, INT8, "nhwc"),
        tensor("y", [2, 8, 3, 3], torch.int32),
    )
    assert weights.contiguous(memory_format=torch.channels_last).stride() != w.stride
    results = graph_of(handle, conv(x, w, y)).plan()({x: images.to(handle.device), w: weights.to(handle.device)})
    assert_matches(results[y].cpu(), reference_conv(images, weights))


def test_a_data_gradient_is_zero_between_the_taps(handle, size):
    N, C, K = size((3, 32, 16), (256, 2048, 1024))
    weights, gradients = torch.randint(-2, 3, [K, C, 1, 1]).half(), torch.randint(-2, 3, [N, K, 1, 1]).half()
    exact = F.pad((gradients.flatten(1).double() @ weights.flatten(1).double())[..., None, None], [0, 1, 0, 1])
    w, dy, dx = tensor("w", weights.shape, HALF), tensor("y", gradients.shape, HALF), tensor("x", exact.shape, HALF)
    desc = fe.ConvDescBuilder().set_spatial_stride([2, 2]).build()
    graph = graph_of(handle, operation("CONVOLUTION_BACKWARD_DATA", c_desc=desc, w_desc=w, dy_desc=dy, dx_desc=dx))
    check(graph, {w: weights, dy: gradients}, {dx: exact})


def test_a_transposed_convolution_with_output_padding(handle):
    x, w = random([1, 16, 7, 7], HALF).float(), random([16, 3, 3, 3], HALF).float()
    exact = F.conv_transpose2d(x.double(), w.double(), stride=2, padding=1, output_padding=1)
    check_short(
        handle, lambda x, w: [x.conv_backward_data(w, [1, 3, 14, 14], stride=2, padding=1).output()], (x, w), [exact]
    )


def test_int8_saturates_once_after_the_residual(handle, size):
    side = size(7, 149)
    images, weights = random([1, 32, side, side], INT8), random([32, 32, 3, 3], INT8)
    scaled = reference_conv(images, weights).round() / 512
    before = random(scaled.shape, INT8)
    assert ((scaled > 128) & (scaled + before < 127)).any()
    x, w, y = (tensor(uid, v.shape, INT8, "nhwc") for uid, v in zip("xwy", (images, weights, before), strict=True))
    check(graph_of(handle, conv(x, w, y, 1 / 512, 1)), {x: images, w: weights, y: before}, {y: scaled + before})


@pytest.mark.gpu
@pytest.mark.parametrize("order", [fe.TensorReordering.NONE, fe.TensorReordering.INT8x32], ids=lambda order: order.name)
def test_int8x32_with_a_large_batch_of_odd_images(handle, order):
    images, weights = random([256, 256, 10, 9], INT8), random([256, 256, 3, 3], INT8)
    exact = reference_conv(images, weights, pre=[1, 1]).round() / 4096
    if order is fe.TensorReordering.INT8x32:
        weights = layouts.from_vect_c(layouts.reorder_filter_int8x32(layouts.to_vect_c(weights, 32)))
    x, y = (tensor(uid, images.shape, INT8, "x32") for uid in "xy")
    w = tensor("w", weights.shape, INT8, "x32", reorder_type=order)
    check(graph_of(handle, conv(x, w, y, 1 / 4096, pre=[1, 1])), {x: images, w: weights}, {y: exact})


def test_a_saved_plan_stays_right_on_new_buffers(handle):
    shape = [2, 16, 4, 5]
    x, z, y = (tensor(uid, shape, INT8, "x4") for uid in "xzy")
    w, b, sums, shifted = (
        tensor("w", [16, 16, 3, 3], INT8, "x4"),
        tensor("b", [1, 16, 1, 1]),
        virtual(1, shape),
        virtual(2, shape),
    )
    operations = (
        conv(x, w, sums, 1 / 1024, pre=[1, 1]),
        pointwise("ADD", shifted, sums, b),
        pointwise("ADD", y, shifted, z),
    )
    for plan in plans_of(graph_of(handle, *operations)):
        saved = pickle.loads(pickle.dumps(plan))
        for _ in range(3):
            values = {desc: random(desc.shape, INT8) for desc in (x, w, b, z)}
            exact = reference_conv(values[x], values[w], pre=[1, 1]) / 1024 + values[b] + values[z]
            assert_matches(run(saved, values)[y], exact)


@pytest.mark.parametrize("option", ["stride", "dilation"])
def test_steps_near_32_bits_are_right_or_refused(handle, option):
    x, w = random([2, 3, 5], HALF), random([4, 3, 1], HALF)
    exact = F.conv1d(x.double(), w.double())[..., : 1 if option == "stride" else None]
    check_short(handle, lambda x, w: [x.conv(w, **{option: 2**31 - 2**16}).output()], (x, w), [exact])
    image = fe.GraphBuilder().input([2, 3, 5], HALF)
    with pytest.raises(fe.NotSupportedError, match="stride or dilation exceeds"):
        image.conv(image.builder.input([4, 3, 1], HALF), **{option: 2**31 - 1})
    with pytest.raises(fe.NotSupportedError, match="a stride or the window's volume is 2147483647, and the limit is"):
        image.max_pool(1, stride=2**31 - 1)


def test_an_average_counts_only_the_padding_that_is_declared(any_handle):
    """Rounding the output size up is spelled as padding after."""

    def both_ways(x):
        return [x.avg_pool(2, padding=[(0, 1)], count_include_pad=counted).output() for counted in (False, True)]

    expected = torch.tensor([1.5, 3.5, 5]), torch.tensor([1.5, 3.5, 2.5])
    check_short(any_handle, both_ways, [torch.arange(1.0, 6).view(1, 1, 5)], expected)
    desc = configured(
        fe.ResampleDescBuilder(), {"resample_mode": fe.ResampleMode.AVGPOOL, "spatial_dim": [2], "spatial_stride": [2]}
    )
    with pytest.raises(fe.BadParamError, match=r"has dim \[1, 1, 3\], expected \[1, 1, 2\]"):
        operation("RESAMPLE_FWD", resample_desc=desc, x_desc=tensor("x", [1, 1, 5]), y_desc=tensor("y", [1, 1, 3]))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_window_without_a_finite_value_sends_its_gradient_to_its_first_element(any_handle, value):
    x, dy = torch.full([1, 1, 4, 4, 4], value), torch.randn(1, 1, 2, 2, 2)
    dx = torch.zeros_like(x)
    dx[..., ::2, ::2, ::2] = dy

    def both_ways(x, dy):
        y, index = x.max_pool_with_index(2)
        return y.output(), dy.max_pool_backward(index, x.shape, 2).output()

    check_short(any_handle, both_ways, (x, dy), (torch.full_like(dy, value), dx))


def test_a_split_variance_survives_a_large_mean(handle, size):
    x = 100 + 0.01 * torch.randn(1, size(2, 1024), size(16384, 32768))
    exact = x.double().var((0, 2), correction=0).rsqrt()
    plans = check_short(handle, lambda x: [x.norm(fe.NormMode.BATCH_NORM, eps=0).inv_std.output()], [x], [exact])
    assert ("split_reduction",) in {plan.engine_config.engine_names for plan in plans}


def test_a_plain_float_stem_fuses_with_its_relu(handle, size):
    x, w = torch.randn(size([2, 3, 9, 9], [256, 3, 224, 224])), torch.randn(32, 3, 5, 5)
    g = fe.GraphBuilder(handle)
    data = {g.input_like(values): values for values in (x.to(handle.device), w.to(handle.device))}
    y = fe.Symbol.conv(*data).relu().output()
    plan = g.build().plan(reject=lambda config: fe.NumericalNote.TENSOR_CORE in config.numerical_notes)
    assert len(plan.engine_config.groups) == 1
    assert_matches(plan(data)[y][[0, -1]].cpu(), reference_conv(x[[0, -1]], w).relu())


def test_a_layer_norm_takes_a_pointwise_operation_after_it(handle):
    x = torch.randn(5, 70)
    (plan, *_) = check_short(
        handle, lambda x: [x.layer_norm().gelu().output()], [x], [F.gelu(F.layer_norm(x.double(), [70]))]
    )
    assert len(plan.launches) == 1


def test_a_store_stops_short_of_a_16_byte_boundary(handle):
    """The first 466 of 512 columns. `check` sees to it that the rest survive."""
    images, weights = random([1, 32, 32], INT8), random([466, 32, 1], INT8)
    x, w = tensor("x", images.shape, INT8, "nhwc"), tensor("w", weights.shape, INT8, "nhwc")
    y = tensor("y", [1, 466, 32], INT8, stride=[32 * 512, 1, 512])
    check(graph_of(handle, conv(x, w, y, 1 / 256)), {x: images, w: weights}, {y: reference_conv(images, weights) / 256})


def test_rows_of_511_bfloat16_values(handle):
    a, b = random([20, 511], torch.bfloat16), random([24, 511], torch.bfloat16)
    exact = a.double() @ b.double().T

    def products(a, b, images, filters):
        return (a @ b).output(), images.conv(filters).output()

    check_short(handle, products, (a, b.T, a[..., None], b[..., None]), (exact, exact))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
def test_every_half_rounds_to_the_nearest_fp8(handle, dtype):
    if dtype == torch.float8_e4m3fn and handle.device.type == "cuda" and handle.description.capability < 89:
        pytest.skip("needs compute capability 8.9")
    halves = torch.arange(-(2**15), 2**15).short().view(HALF)
    steps = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    steps = steps[steps.isfinite()]
    middles, magnitudes = (steps[1:] + steps[:-1]) / 2, halves.double().abs()
    down, up = (torch.searchsorted(middles, magnitudes.nan_to_num(), right=right) for right in (False, True))
    exact = steps[torch.where(down % 2 == 0, down, up)].copysign(halves.double()).masked_fill(halves.isnan(), math.nan)
    x, y = tensor("x", halves.shape, HALF), tensor("y", halves.shape, dtype)
    actual = run(graph_of(handle, pointwise("IDENTITY", y, x)).plan(), {x: halves})[y]
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=0, equal_nan=True)


def test_tuning_adds_nothing_to_an_output_that_accumulates(handle):
    x, w, y = (random(shape, torch.float64) for shape in ([2, 4, 8], [4, 4, 1], [2, 4, 8]))
    exact = F.conv1d(x, w) + y
    actual = fe.classic.convolution_forward(*(values.to(handle.device) for values in (x, w, y)), beta=1, tune=True)
    assert_matches(actual.cpu(), exact)
