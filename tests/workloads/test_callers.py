"""The graphs that PyTorch, XLA and Apex build with cuDNN's frontend, in small sizes.

The callers are numbered from the most widely used to the least.
"""

import pytest
import torch
import torch.nn.functional as F
from building import (
    BFLOAT16,
    DOUBLE,
    E4M3,
    E5M2,
    FLOAT,
    HALF,
    INT8,
    INT32,
    SAME,
    SCALAR,
    BatchNorm,
    Workload,
    channel,
    fractions,
    largest_magnitude,
    outside_rows,
    per_channel_sum,
    reference_dgrad,
    reference_wgrad,
    rounded,
)
from support.graphs import configs_of, conv_desc, plan_of, random, reference_conv, uses_tf32

import tridnn.frontend as fe

X, W, Y = [2, 16, 6, 7], [32, 16, 3, 3], [2, 32, 6, 7]
KINDS = {"forward": "CONVOLUTION_FORWARD", "dgrad": "CONVOLUTION_BACKWARD_DATA", "wgrad": "CONVOLUTION_BACKWARD_FILTER"}


def plain_convolution(work, kind, x_shape, w_shape, **geometry):
    """Add any of the three kinds through the ports x, w and y, as the frameworks do. Returns the expected output."""
    x, w = random(x_shape, work.dtype).double(), random(w_shape, work.dtype).double()
    y = reference_conv(x, w, **geometry)
    dy = random(y.shape, work.dtype).double()
    written, exact = {
        "forward": ("y", y),
        "dgrad": ("x", reference_dgrad(dy, w, x_shape, **geometry)),
        "wgrad": ("w", reference_wgrad(x, dy, w_shape, **geometry)),
    }[kind]
    ports = {
        f"{uid}_desc": work.tensor(uid, values.shape)
        if uid == written
        else work.input(uid, values.shape, values=values)
        for uid, values in {"x": x, "w": w, "y": dy}.items()
    }
    work.add(KINDS[kind], c_desc=conv_desc(work.dtype, **geometry), **ports)
    return {ports[f"{written}_desc"]: exact}


def convolved(work, dtype=None):
    """A padded 3x3 convolution into a virtual tensor, and its values."""
    x, w = work.input("x", X), work.input("w", W)
    return work.conv(x, w, work.virtual(Y, dtype), **SAME), reference_conv(work[x], work[w], **SAME)


def back_propagated(work):
    """That convolution's data gradient into a virtual tensor, and its values."""
    dy, w = work.input("y", Y), work.input("w", W)
    return work.dgrad(dy, w, work.virtual(X), **SAME), reference_dgrad(work[dy], work[w], X, **SAME)


def relu_output(work, shape):
    """Apex gives RELU_BWD the forward output as its x, so half of the values are exactly 0."""
    return work.input("r", shape, values=fractions(shape).relu())


# PyTorch's convolution


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "layout", "alignment", "x_shape", "w_shape", "geometry"),
    [
        pytest.param(FLOAT, "nchw", 4, [2, 12, 9, 8], [8, 6, 3, 2], {"stride": [2, 1], "pre": [1, 0]}, id="grouped"),
        pytest.param(HALF, "nhwc", 2, [2, 8, 9, 8], [8, 1, 3, 3], {"dilation": [2, 1], "pre": [2, 1]}, id="depthwise"),
        pytest.param(
            BFLOAT16, "nhwc", 32, [2, 8, 4, 5, 6], [16, 8, 2, 3, 3], {"stride": [1, 2, 2], "pre": [0, 1, 1]}, id="3d"
        ),
        pytest.param(DOUBLE, "nchw", 8, [2, 3, 8, 7], [5, 3, 3, 3], {"stride": [2, 2], "pre": [1, 1]}, id="double"),
    ],
)
def test_caller_1_pytorch_convolution(any_handle, kind, dtype, layout, alignment, x_shape, w_shape, geometry):
    work = Workload(any_handle, dtype, layout, alignment=alignment)
    expected = plain_convolution(work, kind, x_shape, w_shape, **geometry)
    for plan in work.plans():
        work.verify(plan, expected, work.buffers(shift=alignment // dtype.itemsize))  # aligned as promised, no more


def test_caller_1_pytorch_finds_a_deterministic_plan_without_tf32_or_workspace(handle):
    work = Workload(handle, FLOAT, "nchw")
    expected = plain_convolution(work, "forward", X, W, **SAME)
    graph = work.graph()
    configs = configs_of(graph) + fe.EngineFallbackListBuilder().set_operation_graph(graph).build().fallback_list
    note = fe.NumericalNote
    unwanted = {note.NONDETERMINISTIC, note.DOWN_CONVERT_INPUTS, note.TENSOR_CORE}
    plans = (plan_of(config) for config in configs if not config.numerical_notes & unwanted)
    plan = next(plan for plan in plans if plan.workspace_size == 0)
    assert not uses_tf32(plan)
    work.verify(plan, expected)


@pytest.mark.parametrize(("dtype", "layout"), [(HALF, "nhwc"), (BFLOAT16, "nchw"), (FLOAT, "nhwc")], ids=str)
def test_caller_3_pytorch_convolution_add_relu(any_handle, dtype, layout):
    work = Workload(any_handle, dtype, layout)
    c, exact = convolved(work)
    z, bias, y = work.input("z", Y), work.input("b", channel(Y)), work.tensor("y", Y)
    added = work.pointwise("ADD", c, z, alpha=1.0, alpha2=0.75)
    work.pointwise("RELU_FWD", work.pointwise("ADD", added, bias), into=y)
    work.check({y: F.relu(exact + 0.75 * work[z] + work[bias])})


# XLA's convolution


def xla(handle, dtype, layout):
    """XLA promises 32 bytes of alignment, and says of every plain tensor that it has no vectors."""
    vectors = {} if layout.startswith("x") else {"vector_count_and_dimension": (1, -1)}
    return Workload(handle, dtype, layout, alignment=32, **vectors)


@pytest.mark.parametrize(
    ("kind", "dtype", "layout"),
    [("forward", BFLOAT16, "nchw"), ("dgrad", HALF, "nhwc"), ("wgrad", HALF, "nchw")],
    ids=str,
)
def test_caller_2_xla_convolution_with_a_flipped_filter(any_handle, kind, dtype, layout):
    work = xla(any_handle, dtype, layout)
    work.check(plain_convolution(work, kind, X, W, stride=[2, 1], pre=[1, 1], flip=True))


def test_caller_2_xla_int8_convolution(any_handle):
    work = xla(any_handle, INT8, "nhwc")
    x, w, y = work.input("x", X), work.input("w", W), work.tensor("y", Y, FLOAT)
    work.conv(x, w, y, **SAME)
    work.check({y: reference_conv(work[x], work[w], **SAME)})


@pytest.mark.parametrize(
    ("dtype", "alpha2", "mode", "attributes", "activation"),
    [
        pytest.param(HALF, None, None, {}, lambda x: x, id="bias_only"),
        pytest.param(HALF, 0.0, "RELU_FWD", {}, F.relu, id="relu_with_an_idle_side_input"),
        pytest.param(BFLOAT16, 1.5, "RELU_FWD", {"relu_upper_clip": 6.0}, F.relu6, id="relu6"),
        pytest.param(HALF, 1.5, "RELU_FWD", {"relu_lower_clip_slope": 0.2}, lambda x: F.leaky_relu(x, 0.2), id="leaky"),
        pytest.param(FLOAT, None, "ELU_FWD", {}, F.elu, id="elu"),
    ],
)
def test_caller_4_xla_fused_convolution(any_handle, dtype, alpha2, mode, attributes, activation):
    work = xla(any_handle, dtype, "nhwc")
    last, exact = convolved(work, FLOAT)
    work.virtual_type = dtype
    bias, y = work.input("b", channel(Y)), work.tensor("y", Y)
    if alpha2 is not None:
        z = work.input("z", Y)
        last = work.pointwise("ADD", last, z, alpha=1.25, alpha2=alpha2)
        exact = rounded(1.25 * exact + alpha2 * work[z], dtype)
    last = work.pointwise("ADD", last, bias, into=None if mode else y)
    if mode:
        work.pointwise(mode, last, into=y, **attributes)
    work.check({y: activation(rounded(exact + work[bias], dtype))})


def int8_operands(work, **filter_setters):
    """An x and a w of 64 channels. Their sums of products overflow int8 about half of the time."""
    x = work.input("x", [2, 64, 5, 6], values=torch.randint(-4, 5, [2, 64, 5, 6]))
    return x, work.input("w", [64, 64, 3, 3], values=torch.randint(-4, 5, [64, 64, 3, 3]), **filter_setters)


@pytest.mark.parametrize("layout", ["x4", "x32"])
def test_caller_5_xla_vectorised_convolution(any_handle, layout):
    work = xla(any_handle, INT8, layout)
    (x, w), y = int8_operands(work), work.tensor("y", [2, 64, 3, 3])
    work.conv(x, w, y, stride=[2, 2], **SAME)
    exact = reference_conv(work[x], work[w], stride=[2, 2], **SAME)
    assert exact.min() < -128 < 127 < exact.max()
    work.check({y: exact})


@pytest.mark.parametrize(
    ("layout", "y_type", "y_layout", "reordered"),
    [
        pytest.param("x4", INT8, "x4", False, id="x4"),
        pytest.param("x4", FLOAT, "nchw", False, id="x4_to_float"),
        pytest.param("x32", INT8, "x32", True, id="x32_reordered"),
    ],
)
def test_caller_5_xla_fused_vectorised_convolution(any_handle, layout, y_type, y_layout, reordered):
    work, shape = xla(any_handle, INT8, layout), [2, 64, 5, 6]
    order = fe.TensorReordering.INT8x32 if reordered else fe.TensorReordering.NONE
    x, w = int8_operands(work, reorder_type=order)
    bias = work.input("b", channel(shape), FLOAT, 40 * fractions(channel(shape)), reorder_type=order)
    z, y = work.input("z", shape, y_type, layout=y_layout), work.tensor("y", shape, y_type, y_layout)
    c = work.conv(x, w, work.virtual(shape, INT32), **SAME)
    added = work.pointwise("ADD", c, z, alpha=0.375, alpha2=0.5)
    work.pointwise("RELU_FWD", work.pointwise("ADD", added, bias), into=y)
    exact = F.relu(0.375 * reference_conv(work[x], work[w], **SAME) + 0.5 * work[z] + work[bias])
    assert exact.max() > 127

    for plan in work.plans():
        buffers = work.buffers()
        if reordered:
            filters, biases = buffers[w].data, buffers[bias].data.view(-1)
            desc = conv_desc(INT8, **SAME)
            fe.reorder_filter_and_bias_int8x32(any_handle, w, desc, filters.clone(), filters, biases.clone(), biases)
        work.verify(plan, {y: exact}, buffers)


# PyTorch's quantized operators


def quantized_bias(work, shape):
    """The bias at full size, and its product with a multiplier as the stored tensor 'd'. Gives both, and d's values."""
    per_channel = channel(shape) if len(shape) == 4 else [1, 1, shape[2]]
    bias = work.input("b", shape, FLOAT, (64 * fractions(per_channel)).expand(shape))
    multiplier = work.device_scalar("c", 384.0, rank=len(shape))
    product = work.pointwise("MUL", bias, multiplier, into=work.tensor("d", shape, FLOAT))
    return bias, product, 384 * work[bias]


def requantized(work, x):
    """Multiplies by 3 / 1024, into int8."""
    multiplier = work.device_scalar("s", 3 / 1024, rank=len(x.shape))
    return work.pointwise("MUL", x, multiplier, into=work.tensor("r", x.shape))


def quantized_convolution(work):
    """Of an image whose three channels are padded to four."""
    x = work.input("x", [2, 4, 6, 7], values=F.pad(random([2, 3, 6, 7], INT8), [0, 0, 0, 0, 0, 1]))
    w = work.input("w", [12, 4, 3, 3], values=F.pad(random([12, 3, 3, 3], INT8), [0, 0, 0, 0, 0, 1]))
    return work.conv(x, w, work.virtual([2, 12, 6, 7]), **SAME), reference_conv(work[x], work[w], **SAME)


def quantized_linear(work):
    """The weight is stored as [N, K], and transposed by its strides."""
    x, w = work.input("x", [1, 10, 36]), work.input("w", [1, 36, 20], stride=[720, 1, 36])
    return work.matmul(x, w, work.virtual([1, 10, 20])), work[x] @ work[w]


def test_caller_6_pytorch_quantized_convolution_without_bias(any_handle):
    work = Workload(any_handle, INT8)
    c, exact = quantized_convolution(work)
    work.check({requantized(work, c): exact * 3 / 1024})


def test_caller_6_pytorch_quantized_convolution_scales_its_bias_in_place(any_handle):
    work = Workload(any_handle, INT8)
    c, exact = quantized_convolution(work)
    bias, product, scaled = quantized_bias(work, c.shape)
    described_again = work.tensor("d", c.shape, FLOAT)
    y = requantized(work, work.pointwise("RELU_FWD", work.pointwise("ADD", c, described_again)))
    for plan in work.plans():
        buffers = work.buffers()
        buffers[product] = buffers[bias]
        work.verify(plan, {product: scaled, y: F.relu(exact + scaled) * 3 / 1024}, buffers)


def test_caller_10_pytorch_quantized_linear_without_bias(any_handle):
    work = Workload(any_handle, INT8, "nchw")
    c, exact = quantized_linear(work)
    work.check({requantized(work, c): exact * 3 / 1024})


def test_caller_10_pytorch_quantized_linear_works_with_one_id_for_the_scaled_bias(any_handle):
    work = Workload(any_handle, INT8, "nchw")
    c, exact = quantized_linear(work)
    bias, product, scaled = quantized_bias(work, c.shape)
    y = requantized(work, work.pointwise("RELU_FWD", work.pointwise("ADD", c, product)))
    for plan in work.plans():
        buffers = work.buffers()
        buffers[product] = buffers[bias]
        work.verify(plan, {product: scaled, y: F.relu(exact + scaled) * 3 / 1024}, buffers)


def test_caller_10_pytorch_quantized_linear_is_refused_when_only_a_buffer_links_two_ids(any_handle):
    work = Workload(any_handle, INT8, "nchw")
    c, _ = quantized_linear(work)
    bias, product, _ = quantized_bias(work, c.shape)
    unlinked = work.tensor("n", c.shape, FLOAT)
    requantized(work, work.pointwise("RELU_FWD", work.pointwise("ADD", c, unlinked)))
    buffers = work.buffers()
    buffers[product] = buffers[unlinked] = buffers[bias]
    cause = r"'d' shares memory with tensor 'n'.*before or after the write.*use the id of tensor 'd'"
    with pytest.raises(fe.BadParamError, match=cause):
        work.run(work.graph().plan(), buffers)
    assert torch.equal(buffers[bias].values(), work.values[bias])


# Apex's conv_bias_relu


def test_caller_7_apex_conv_bias(any_handle):
    work = Workload(any_handle)
    c, exact = convolved(work)
    bias, y = work.input("b", channel(Y)), work.tensor("y", Y)
    work.pointwise("ADD", c, bias, into=y)
    work.check({y: exact + work[bias]})


def test_caller_7_apex_conv_bias_relu(any_handle):
    work = Workload(any_handle)
    c, exact = convolved(work)
    bias, y = work.input("b", channel(Y)), work.tensor("y", Y)
    work.pointwise("RELU_FWD", work.pointwise("ADD", c, bias), into=y)
    work.check({y: F.relu(exact + work[bias])})


def test_caller_7_apex_conv_bias_mask_relu(any_handle):
    work = Workload(any_handle)
    c, exact = convolved(work)
    bias, mask, y = work.input("b", channel(Y)), work.input("m", Y, INT8, torch.rand(Y) < 0.5), work.tensor("y", Y)
    work.pointwise("RELU_FWD", work.pointwise("MUL", work.pointwise("ADD", c, bias), mask), into=y)
    work.check({y: F.relu((exact + work[bias]) * work[mask])})


def test_caller_8_apex_drelu_dbias(any_handle):
    work = Workload(any_handle)
    dy, relu = work.input("x", Y), relu_output(work, Y)
    dx = work.pointwise("RELU_BWD", relu, dy, into=work.tensor("R", Y))
    d_bias = work.reduce("ADD", dx, work.tensor("y", channel(Y), FLOAT))
    exact = work[dy] * (work[relu] > 0)
    work.check({dx: exact, d_bias: per_channel_sum(exact)})


def test_caller_8_apex_drelu_dscale(any_handle):
    work = Workload(any_handle)
    dy, relu, scale = work.input("x", Y), relu_output(work, Y), work.input("s", channel(Y))
    dx = work.pointwise("MUL", work.pointwise("RELU_BWD", relu, dy), scale, into=work.tensor("y", Y))
    work.check({dx: work[dy] * (work[relu] > 0) * work[scale]})


def test_caller_8_apex_dbias(any_handle):
    work = Workload(any_handle)
    dy = work.input("x", Y)
    work.check({work.reduce("ADD", dy, work.tensor("y", channel(Y), FLOAT)): per_channel_sum(work[dy])})


def test_caller_8_apex_dgrad_drelu_dbias(any_handle):
    work = Workload(any_handle)
    (gradient, exact), relu = back_propagated(work), relu_output(work, X)
    dx = work.pointwise("RELU_BWD", relu, gradient, into=work.tensor("R", X))
    d_bias = work.reduce("ADD", dx, work.tensor("b", channel(X), FLOAT))
    stored = rounded(exact * (work[relu] > 0), HALF)
    work.check({dx: stored, d_bias: per_channel_sum(stored)})


@pytest.mark.parametrize(
    ("w_shape", "geometry"),
    [pytest.param(W, SAME, id="3x3"), pytest.param([32, 16, 1, 1], {"stride": [2, 2]}, id="downsampling")],
)
def test_callers_8_and_9_apex_dgrad(any_handle, w_shape, geometry):
    work, y_shape = Workload(any_handle), Y if geometry is SAME else [2, 32, 3, 4]
    dy, w = work.input("y", y_shape), work.input("w", w_shape)
    dx = work.dgrad(dy, w, work.tensor("x", X), **geometry)
    work.check({dx: reference_dgrad(work[dy], work[w], X, **geometry)})


def test_callers_8_and_9_apex_wgrad(any_handle):
    work = Workload(any_handle)
    x, dy = work.input("x", X), work.input("y", Y)
    dw = work.wgrad(x, dy, work.tensor("w", W), **SAME)
    work.check({dw: reference_wgrad(work[x], work[dy], W, **SAME)})


# Apex's bottlenecks


@pytest.mark.parametrize("has_residual", [False, True], ids=["plain", "residual"])
def test_callers_7_and_9_apex_conv_scale_bias_relu(any_handle, has_residual):
    """Apex builds the residual's tensor and addition either way, and leaves them out by passing a shorter count."""
    work = Workload(any_handle)
    c, exact = convolved(work)
    scale, bias, residual = work.input("z", channel(Y)), work.input("b", channel(Y)), work.input("i", Y)
    shifted = work.scale_and_bias(c, scale, bias)
    added = work.pointwise("ADD", shifted, residual)
    if not has_residual:
        work.operations.pop()
    y = work.pointwise("RELU_FWD", added if has_residual else shifted, into=work.tensor("y", Y))
    work.check({y: F.relu(exact * work[scale] + work[bias] + has_residual * work[residual])})


def test_caller_9_apex_downsampling_conv_scale_bias(any_handle):
    work, shape = Workload(any_handle), [2, 64, 3, 4]
    x, w = work.input("x", X), work.input("w", [64, 16, 1, 1])
    scale, bias = work.input("z", channel(shape)), work.input("b", channel(shape))
    c = work.conv(x, w, work.virtual(shape), stride=[2, 2])
    y = work.scale_and_bias(c, scale, bias, into=work.tensor("y", shape))
    work.check({y: reference_conv(work[x], work[w], stride=[2, 2]) * work[scale] + work[bias]})


def test_caller_9_apex_dgrad_drelu_dscale(any_handle):
    work = Workload(any_handle)
    (gradient, exact), relu, scale = back_propagated(work), relu_output(work, X), work.input("s", channel(X))
    dx = work.pointwise("MUL", work.pointwise("RELU_BWD", relu, gradient), scale, into=work.tensor("x", X))
    work.check({dx: exact * (work[relu] > 0) * work[scale]})


def test_caller_9_apex_dgrad_add(any_handle):
    work = Workload(any_handle)
    (gradient, exact), skipped = back_propagated(work), work.input("i", X)
    work.check({work.pointwise("ADD", gradient, skipped, into=work.tensor("x", X)): exact + work[skipped]})


def test_caller_12_apex_conv_add_scale_bias_relu(any_handle):
    work = Workload(any_handle)
    c, exact = convolved(work)
    halo, scale, bias = work.input("i", Y), work.input("z", channel(Y)), work.input("b", channel(Y))
    shifted = work.scale_and_bias(work.pointwise("ADD", c, halo), scale, bias)
    y = work.pointwise("RELU_FWD", shifted, into=work.tensor("y", Y))
    work.check({y: F.relu((exact + work[halo]) * work[scale] + work[bias])})


def test_caller_12_apex_conv_scale_bias_add_relu_leaves_the_border_rows_raw(any_handle):
    work = Workload(any_handle)
    c, exact = convolved(work)
    scale, bias, residual = work.input("z", channel(Y)), work.input("b", channel(Y)), work.input("i", Y)
    active = work.pointwise("RELU_FWD", work.pointwise("ADD", work.scale_and_bias(c, scale, bias), residual))
    y = work.pointwise("BINARY_SELECT", c, active, work.outside_rows(active, 1, 4), into=work.tensor("y", Y))
    inner = F.relu(exact * work[scale] + work[bias] + work[residual])
    work.check({y: torch.where(outside_rows(Y, 1, 4), exact, inner)})


def test_caller_12_apex_dgrad_add_drelu_dscale(any_handle):
    work = Workload(any_handle)
    gradient, exact = back_propagated(work)
    halo, relu, scale = work.input("i", X), relu_output(work, X), work.input("s", channel(X))
    gated = work.pointwise("RELU_BWD", relu, work.pointwise("ADD", gradient, halo))
    dx = work.pointwise("MUL", gated, scale, into=work.tensor("x", X))
    work.check({dx: (exact + work[halo]) * (work[relu] > 0) * work[scale]})


def test_caller_12_apex_dgrad_drelu_dscale_leaves_the_border_rows_raw(any_handle):
    work = Workload(any_handle)
    (gradient, exact), relu, scale = back_propagated(work), relu_output(work, X), work.input("s", channel(X))
    scaled = work.pointwise("MUL", work.pointwise("RELU_BWD", relu, gradient), scale)
    dx = work.pointwise("BINARY_SELECT", gradient, scaled, work.outside_rows(scaled, 0, 4), into=work.tensor("x", X))
    work.check({dx: torch.where(outside_rows(X, 0, 4), exact, exact * (work[relu] > 0) * work[scale])})


# XLA's fused matmul and generic graphs


@pytest.mark.parametrize(
    ("dtype", "a_stride", "b_stride", "mode", "activation"),
    [
        pytest.param(HALF, [480, 40, 1], [960, 24, 1], "GELU_FWD", F.gelu, id="gelu"),
        pytest.param(BFLOAT16, [480, 1, 12], [960, 1, 40], "TANH_FWD", torch.tanh, id="tanh_transposed"),
        pytest.param(FLOAT, [576, 48, 1], [1080, 27, 1], "SIGMOID_FWD", torch.sigmoid, id="sigmoid_padded_rows"),
    ],
)
def test_caller_11_xla_fused_matmul(any_handle, dtype, a_stride, b_stride, mode, activation):
    work = xla(any_handle, dtype, "nchw")
    a, b = work.input("a", [1, 12, 40], stride=a_stride), work.input("b", [1, 40, 24], stride=b_stride)
    bias, y = work.input("z", [1, 1, 24]), work.tensor("c", [1, 12, 24])
    work.pointwise(mode, work.pointwise("ADD", work.matmul(a, b, work.virtual(y.shape)), bias), into=y)
    work.check({y: activation(work[a] @ work[b] + work[bias])})


@pytest.mark.parametrize(("dtype", "y_type"), [(E4M3, E4M3), (E5M2, BFLOAT16), (HALF, E5M2)], ids=str)
def test_caller_13_xla_generic_graph_with_amax(any_handle, dtype, y_type):
    work = xla(any_handle, dtype, "nhwc")
    c, exact = convolved(work)
    descale, y_scale, z = work.device_scalar("d", 0.75), work.device_scalar("s", 1 / 128), work.input("z", Y, FLOAT)

    def like_c(uid):
        return fe.TensorBuilder().clone_from(c, uid)

    scaled = work.pointwise("MUL", c, descale, into=like_c(1).build())
    added = work.pointwise("ADD", scaled, z, into=like_c(2).build())
    active = work.pointwise("RELU_FWD", added, into=like_c(3).build())
    y = work.pointwise("DIV", active, y_scale, into=like_c(4).set_virtual(False).set_data_type(y_type).build())
    amax = work.reduce("AMAX", active, work.tensor(5, SCALAR, FLOAT))
    exact = F.relu(0.75 * exact + work[z])
    assert 128 * exact.max() > torch.finfo(E4M3).max
    work.check({y: rounded(128 * exact, y_type), amax: largest_magnitude(exact)})


# Apex's group batch norm


def test_caller_14_apex_batch_norm_updates_its_running_statistics_in_place(any_handle):
    norm = BatchNorm(any_handle, [3, 24, 5, 7])
    expected = norm.forward()
    for plan in norm.work.plans():
        buffers = norm.work.buffers()
        buffers |= {new: buffers[old] for new, old in zip(norm.next, norm.previous, strict=True)}
        norm.work.verify(plan, expected, buffers)


def test_caller_14_apex_batch_norm_backward(any_handle):
    norm = BatchNorm(any_handle, [3, 24, 5, 7])
    norm.work.check(norm.backward())


@pytest.mark.parametrize("kind", ["NORM_FORWARD", "NORM_BACKWARD"])
def test_caller_14_apex_peer_statistics_are_not_supported(handle, kind):
    peers = [Workload(handle).tensor(uid, [2, 96, 1, 1], FLOAT) for uid in (1, 2)]
    with pytest.raises(fe.NotSupportedError, match="multi-GPU peer statistics"):
        fe.OperationBuilder(fe.OperationType[kind]).set_peer_stat_tensor(peers)
