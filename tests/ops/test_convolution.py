"""Forward convolution against float64 torch, over geometry, layouts and types."""

import pytest
import torch
from support.geometries import GEOMETRIES
from support.graphs import (
    assert_matches,
    check,
    configs_of,
    conv,
    conv_desc,
    graph_of,
    operation,
    plan_of,
    random,
    reference_conv,
    run,
    tensor,
)

import tridnn.frontend as fe
from tridnn import layouts


def check_convolution(handle, shapes, dtype, layout="nhwc", y_dtype=None, alpha=1.0, beta=0.0):
    x_shape, w_shape, geometry = shapes
    images, weights = random(x_shape, dtype), random(w_shape, dtype)
    exact = alpha * reference_conv(images, weights, **geometry)
    x_layout, w_layout, y_layout = [layout] * 3 if isinstance(layout, str) else layout
    x, w = tensor("x", x_shape, dtype, x_layout), tensor("w", w_shape, dtype, w_layout)
    y = tensor("y", exact.shape, y_dtype or dtype, y_layout)
    values = {x: images, w: weights}
    if beta:
        values[y] = random(exact.shape, y_dtype or dtype)
        exact += beta * values[y].double()
    return check(graph_of(handle, conv(x, w, y, alpha, beta, **geometry)), values, {y: exact})


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_geometry(any_handle, name, dtype):
    check_convolution(any_handle, GEOMETRIES[name], dtype, alpha=2**-9 if dtype == torch.int8 else 1.0)


@pytest.mark.parametrize(
    ("dtype", "y_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.float32, torch.float32),
        (torch.float64, torch.float64),
        (torch.int8, torch.int32),
        (torch.int8, torch.float32),
        (torch.int8, torch.int8),
    ],
)
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 0.0), (0.25, -1.5)])
def test_types(any_handle, dtype, y_dtype, alpha, beta):
    check_convolution(any_handle, GEOMETRIES["plain"], dtype, y_dtype=y_dtype, alpha=alpha, beta=beta)


@pytest.mark.parametrize(
    "layout",
    [
        "nchw",
        "chwn",
        "nhwc_gaps",
        "nchw_gaps",
        "nhwc_odd",
        "nchw_odd",
        ("nchw", "nhwc", "nhwc"),
        ("nhwc", "nchw", "nchw"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["plain", "one by one"])
def test_strides(any_handle, name, layout):
    check_convolution(any_handle, GEOMETRIES[name], torch.float16, layout, beta=0.5)


@pytest.mark.parametrize("layout", ["x4", "x32", ("x32", "x32", "nhwc"), ("nhwc", "x32", "x32")], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ([3, 96, 5, 6], [64, 96, 3, 3], {"pre": [1, 1]}),
        ([3, 64, 7, 6], [96, 64, 1, 1], {}),
        ([2, 128, 9, 5], [64, 64, 2, 3], {"stride": [2, 1], "dilation": [1, 2], "pre": [1, 2], "flip": True}),
        ([1, 64, 3, 4, 3], [64, 64, 2, 2, 2], {"pre": [1, 0, 1]}),
        ([2, 64, 19], [64, 64, 3], {"pre": [1]}),
    ],
    ids=["3x3", "1x1", "grouped", "3-D", "1-D"],
)
def test_vectorised(any_handle, shapes, layout):
    check_convolution(any_handle, shapes, torch.int8, layout, alpha=2**-11, beta=0.5)


@pytest.mark.parametrize(("dtype", "y_dtype"), [(torch.float16, torch.float16), (torch.int8, torch.float32)])
def test_vectorised_floats(any_handle, dtype, y_dtype):
    check_convolution(any_handle, ([2, 64, 5, 6], [64, 64, 3, 3], {"pre": [1, 1]}), dtype, "x32", y_dtype)


@pytest.mark.parametrize("w_shape", [[40, 64, 3, 2], [8, 32, 2, 2, 3]])
def test_reordered_filter(any_handle, w_shape):
    images, weights = random([2, w_shape[1], *[4] * (len(w_shape) - 2)], torch.int8), random(w_shape, torch.int8)
    exact = reference_conv(images, weights, flip=True)
    x, y = tensor("x", images.shape, torch.int8, "x32"), tensor("y", exact.shape, torch.int32)
    w = tensor("w", w_shape, torch.int8, "x32", reorder_type=fe.TensorReordering.INT8x32)
    reordered = layouts.from_vect_c(layouts.reorder_filter_int8x32(layouts.to_vect_c(weights, 32)))
    check(graph_of(any_handle, conv(x, w, y, flip=True)), {x: images, w: reordered}, {y: exact})


def test_explicit_group_axis(any_handle):
    images, weights = random([2, 3, 16, 5, 5], torch.float16), random([3, 16, 16, 3, 3], torch.float16)
    exact = reference_conv(images.flatten(1, 2), weights.flatten(0, 1), pre=[1, 1]).unflatten(1, (3, 16))
    x, w, y = (tensor(uid, v.shape, torch.float16) for uid, v in (("x", images), ("w", weights), ("y", exact)))
    check(graph_of(any_handle, conv(x, w, y, pre=[1, 1])), {x: images, w: weights}, {y: exact})


def test_int32_sums_stay_exact_past_float_precision(any_handle):
    images, weights = (
        torch.full([1, 1280, 1, 1], 127, dtype=torch.int8),
        torch.full([16, 1280, 1, 1], 127).to(torch.int8),
    )
    images[0, 0] = 2
    x, w, y = (
        tensor("x", images.shape, torch.int8),
        tensor("w", weights.shape, torch.int8),
        tensor("y", [1, 16, 1, 1], torch.int32),
    )
    exact = 3 * reference_conv(images, weights)
    assert not torch.equal(exact.float().double(), exact)
    check(graph_of(any_handle, conv(x, w, y, alpha=3.0)), {x: images, w: weights}, {y: exact})


def test_broadcast_input(any_handle):
    """A stride of 0 repeats one image over the batch."""
    image, weights = random([1, 16, 5, 5], torch.float16), random([16, 16, 3, 3], torch.float16)
    g = fe.GraphBuilder(any_handle)
    images, weights = image.to(any_handle.device).expand(3, -1, -1, -1), weights.to(any_handle.device)
    x, w = g.input_like(images), g.input_like(weights)
    y = x.conv(w).output()
    assert_matches(g.build().plan()({x: images, w: weights})[y].cpu(), reference_conv(images.cpu(), weights.cpu()))


def test_the_default_mode_flips_the_filter(any_handle):
    x, w, y = tensor("x", [1, 1, 3]), tensor("w", [1, 1, 2]), tensor("y", [1, 1, 2])
    op = operation("CONVOLUTION_FORWARD", x_desc=x, w_desc=w, y_desc=y, c_desc=fe.ConvDescBuilder().build())
    values = {x: torch.tensor([[[1.0, 2, 4]]]), w: torch.tensor([[[1.0, 10]]])}
    check(graph_of(any_handle, op), values, {y: torch.tensor([[[12.0, 24]]])})


def test_notes_tell_exact_float_from_tf32(handle):
    images, weights = random([2, 32, 6, 6], torch.float32), random([32, 32, 3, 3], torch.float32)
    x, w, y = tensor("x", images.shape), tensor("w", weights.shape), tensor("y", [2, 32, 4, 4])
    configs = configs_of(graph_of(handle, conv(x, w, y)))
    exact = reference_conv(images, weights)

    def error(config):
        return (run(plan_of(config), {x: images, w: weights})[y] - exact).norm() / exact.norm()

    assert not configs[0].numerical_notes
    assert error(configs[0]) < 1e-6
    tf32 = next(config for config in configs if config.numerical_notes)
    assert tf32.numerical_notes == {fe.NumericalNote.TENSOR_CORE}
    assert (1e-5 if handle.device.type == "cuda" else 0) < error(tf32) < 2e-3  # the interpreter has no TF32


def test_double_accumulation_of_float_data(any_handle):
    images, weights = random([1, 8, 4, 4], torch.float32), random([4, 8, 3, 3], torch.float32)
    x, w, y = tensor("x", images.shape), tensor("w", weights.shape), tensor("y", [1, 4, 2, 2], torch.float64)
    op = operation("CONVOLUTION_FORWARD", x_desc=x, w_desc=w, y_desc=y, c_desc=conv_desc(torch.float64))
    check(graph_of(any_handle, op), {x: images, w: weights}, {y: reference_conv(images, weights)})
