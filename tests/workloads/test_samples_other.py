"""cuDNN frontend's legacy samples that contain no convolution, in small sizes.

A sample's number is its position in the frontend's test_list.cpp.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from building import (
    BOOLEAN,
    DOUBLE,
    E4M3,
    FLOAT,
    HALF,
    INT8,
    INT32,
    INT64,
    SCALAR,
    BatchNorm,
    Workload,
    channel,
    fractions,
    largest_magnitude,
    per_channel_sum,
    rounded,
)
from support.graphs import assert_matches, random

import tridnn.frontend as fe

# Descriptors


def descriptor():
    builder = fe.TensorBuilder().set_dim([4, 32, 32, 32]).set_stride([32768, 1024, 32, 1])
    return builder.set_id(0xD0D0CACA).set_alignment(4).set_data_type(fe.DataType.FLOAT).build()


def test_sample_1_tensor_creation():
    desc = descriptor()
    assert (desc.id, desc.data_type, desc.alignment, desc.is_virtual) == (0xD0D0CACA, fe.DataType.FLOAT, 4, False)
    assert (desc.dim_count, desc.dim, desc.stride) == (4, (4, 32, 32, 32), (32768, 1024, 32, 1))
    assert desc.packed_element_count == 4 * 32**3
    assert desc == descriptor()


def test_sample_32_tensor_cloning():
    original = descriptor()
    clone = fe.TensorBuilder().clone_from(original, 7).set_data_type(fe.DataType.HALF).build()
    assert (clone.id, clone.data_type) == (7, fe.DataType.HALF)
    assert (clone.dim, clone.stride, clone.alignment) == (original.dim, original.stride, original.alignment)
    assert original == descriptor()


# Matmul


@pytest.mark.parametrize(
    ("dtype", "mode", "approximate"),
    [
        pytest.param(HALF, "GELU_APPROX_TANH_FWD", "tanh", id="sample_17"),
        pytest.param(FLOAT, "GELU_FWD", "none", id="sample_18"),
    ],
)
def test_samples_17_and_18_matmul_bias_act(any_handle, dtype, mode, approximate):
    work, shape = Workload(any_handle, dtype, "nchw", virtual_type=dtype), [1, 64, 64]
    a, b, bias = work.input("a", [1, 64, 32]), work.input("b", [1, 32, 64]), work.input("z", [1, 1, 64])
    shifted = work.pointwise("ADD", work.matmul(a, b, work.virtual(shape)), bias, into=work.tensor("B", shape))
    y = work.pointwise(mode, shifted, into=work.tensor("c", shape))
    stored = rounded(rounded(work[a] @ work[b], dtype) + work[bias], dtype)
    work.check({shifted: stored, y: F.gelu(stored, approximate=approximate)})


def test_sample_19_matmul_dgelu_dbias(any_handle):
    work, shape = Workload(any_handle, layout="nchw"), [1, 72, 48]
    a, b = work.input("a", [1, 72, 32]), work.input("b", [1, 32, 48])
    forward = work.input("z", shape, values=3 * fractions(shape))
    dx = work.pointwise("GELU_BWD", forward, work.matmul(a, b, work.virtual(shape)), into=work.tensor("c", shape))
    d_bias = work.reduce("ADD", dx, work.tensor("d", [1, 1, 48], FLOAT))
    z = work[forward].requires_grad_()
    (exact,) = torch.autograd.grad(F.gelu(z), z, work[a] @ work[b])
    for plan in work.plans():
        results = work.run(plan)
        assert_matches(results[dx], exact)
        assert_matches(results[d_bias], results[dx].double().sum(1, keepdim=True))  # of the values as they were rounded


BATCH, HEADS, LENGTH, DEPTH = 2, 3, 20, 16
TOKENS, KEYS, SCORES = [BATCH, HEADS, LENGTH, DEPTH], [BATCH, HEADS, DEPTH, LENGTH], [BATCH, HEADS, LENGTH, LENGTH]


def interleaved(parts=1, transposed=False):
    """The strides of [batch, head, token, depth] in memory that is [batch, token, part, head, depth]."""
    token = parts * HEADS * DEPTH
    return [LENGTH * token, DEPTH, *([1, token] if transposed else [token, 1])]


def test_sample_41_back_to_back_matmuls(any_handle):
    work = Workload(any_handle, layout="nchw", virtual_type=HALF)
    q, v = (work.input(uid, TOKENS, stride=interleaved(3)) for uid in "qv")
    k = work.input("k", KEYS, stride=interleaved(3, transposed=True))
    y = work.matmul(work.matmul(q, k, work.virtual(SCORES)), v, work.tensor("o", TOKENS, stride=interleaved()))
    work.check({y: rounded(work[q] @ work[k], HALF) @ work[v]})


def test_causal_attention_from_primitives(any_handle):
    work, rows = Workload(any_handle, layout="nchw"), [BATCH, HEADS, LENGTH, 1]
    q, k = (work.input(uid, TOKENS, values=2 * fractions(TOKENS), stride=interleaved()) for uid in "qk")
    # Without cancellation, a weight that rounds to HALF the other way moves no output by a whole step.
    v = work.input("v", TOKENS, values=fractions(TOKENS).abs(), stride=interleaved())
    transposed = work.add("RESHAPE", x_desc=k, y_desc=work.virtual(KEYS, HALF, stride=interleaved(transposed=True)))
    scaled = work.pointwise("MUL", q, work.by_value("s", 0.375, HALF), into=work.virtual(TOKENS, HALF))
    scores = work.matmul(scaled, transposed, work.virtual(SCORES))

    row, column = (work.pointwise("GEN_INDEX", scores, axis=axis, into=work.virtual(SCORES, INT32)) for axis in (2, 3))
    visible = work.pointwise("CMP_GE", row, column, into=work.virtual(SCORES, BOOLEAN), compute_type=BOOLEAN)
    masked = work.pointwise("BINARY_SELECT", scores, work.by_value("n", -math.inf), visible)

    centred = work.pointwise("SUB", masked, work.reduce("MAX", masked, work.virtual(rows)))
    powers = work.pointwise("EXP", centred)
    total = work.reduce("ADD", powers, work.virtual(rows))
    weights = work.pointwise("DIV", powers, total, into=work.virtual(SCORES, HALF))
    y = work.matmul(weights, v, work.tensor("o", TOKENS, stride=interleaved()))

    is_future = torch.ones(LENGTH, LENGTH, dtype=BOOLEAN).triu(1)
    exact = (0.375 * work[q] @ work[k].mT).masked_fill(is_future, -math.inf).softmax(-1)
    work.check({y: rounded(exact, HALF) @ work[v]})


# Pooling


def pooling(mode, window, stride, padding=0):
    fill = fe.PaddingMode.NEG_INF_PAD if mode == "MAXPOOL" else fe.PaddingMode.ZERO_PAD
    builder = fe.ResampleDescBuilder().set_resample_mode(fe.ResampleMode[mode]).set_padding_mode(fill)
    builder.set_compute_type(FLOAT).set_nan_propagation(fe.NanPropagation.PROPAGATE_NAN)
    builder.set_spatial_dim([window] * 2).set_spatial_stride([stride] * 2)
    return builder.set_pre_padding([padding] * 2).set_post_padding([padding] * 2).build()


def without_ties(shape):
    """No value occurs twice in one channel of one image."""
    return torch.rand(shape).flatten(2).argsort().view(shape).double() - 90


def max_pool(x, window, stride, padding=0):
    """The maxima, and their row-major positions inside their windows."""
    y, flat = F.max_pool2d(x, window, stride, padding, return_indices=True)
    top, left = (torch.arange(size) * stride - padding for size in y.shape[2:])
    return y, (flat // x.shape[3] - top[:, None]) * window + flat % x.shape[3] - left


def test_sample_16_int8_pool_scale_bias_act(any_handle):
    work, shape = Workload(any_handle, INT8), [2, 16, 4, 5]
    x, scale = work.input("x", [2, 16, 8, 10]), work.input("s", channel(shape), FLOAT, 3 * fractions(channel(shape)))
    bias = work.input("b", channel(shape), FLOAT, 16 * fractions(channel(shape)))
    desc = pooling("AVGPOOL_INCLUDE_PADDING", 2, 2)
    pooled = work.add("RESAMPLE_FWD", x_desc=x, y_desc=work.virtual(shape), resample_desc=desc)
    y = work.pointwise("RELU_FWD", work.scale_and_bias(pooled, scale, bias), into=work.tensor("y", shape))
    work.check({y: F.relu(F.avg_pool2d(work[x], 2) * work[scale] + work[bias])})


def test_sample_33_max_pooling_with_its_index(any_handle):
    work, x_shape, shape = Workload(any_handle), [1, 24, 10, 12], [1, 24, 5, 6]
    x = work.input("x", x_shape, values=without_ties(x_shape))
    y, index = work.tensor("y", shape), work.tensor("i", shape, INT8)
    work.add("RESAMPLE_FWD", x_desc=x, y_desc=y, idx_desc=index, resample_desc=pooling("MAXPOOL", 3, 2, 1))
    largest, position = max_pool(work[x], 3, 2, 1)
    work.check({y: largest, index: position})


def test_sample_34_average_pooling_backward(any_handle):
    work = Workload(any_handle)
    dy, dx = work.input("y", [1, 16, 5, 5]), work.tensor("x", [1, 16, 10, 10])
    work.add("RESAMPLE_BWD", dy_desc=dy, dx_desc=dx, resample_desc=pooling("AVGPOOL_EXCLUDE_PADDING", 2, 2))
    x = torch.zeros(dx.shape, dtype=DOUBLE, requires_grad=True)
    work.check({dx: torch.autograd.grad(F.avg_pool2d(x, 2), x, work[dy])[0]})


def test_sample_34_max_pooling_backward_from_the_index(any_handle):
    work, x = Workload(any_handle), without_ties([1, 16, 10, 10]).requires_grad_()
    y, position = max_pool(x, 2, 2)
    dy, index, dx = work.input("y", y.shape), work.input("i", y.shape, INT8, position), work.tensor("x", x.shape)
    work.add("RESAMPLE_BWD", dy_desc=dy, idx_desc=index, dx_desc=dx, resample_desc=pooling("MAXPOOL", 2, 2))
    work.check({dx: torch.autograd.grad(y, x, work[dy])[0]})


# Pointwise graphs


@pytest.mark.parametrize("y_type", [HALF, FLOAT], ids=["sample_28", "sample_29"])
def test_samples_28_and_29_dual_scale_bias_relu(any_handle, y_type):
    work, shape = Workload(any_handle), [3, 32, 7, 7]

    def branch(x_id, scale_id, bias_id):
        x = work.input(x_id, shape)
        scale, bias = work.input(scale_id, channel(shape), FLOAT), work.input(bias_id, channel(shape), FLOAT)
        return work.scale_and_bias(x, scale, bias), work[x] * work[scale] + work[bias]

    (left, exact_left), (right, exact_right) = branch(*"xsb"), branch(*"XSB")
    y = work.pointwise("RELU_FWD", work.pointwise("ADD", left, right), into=work.tensor("y", shape, y_type))
    work.check({y: F.relu(exact_left + exact_right)})


def test_sample_38_scale_transpose_convert_amax(any_handle):
    work, shape = Workload(any_handle), [32, 8, 5, 5]
    x = work.input("x", shape, values=random(shape, HALF))
    scaled = work.pointwise("MUL", x, work.device_scalar("s", 160.0))
    y = work.pointwise("IDENTITY", scaled, into=work.tensor("y", shape, E4M3, "chwn"))
    amax = work.reduce("AMAX", x, work.tensor("a", SCALAR, FLOAT))
    work.check({y: rounded(160 * work[x], E4M3), amax: largest_magnitude(work[x])})


# Batch norm


def test_sample_31_bn_finalize(any_handle):
    work, shape, epsilon, decay = Workload(any_handle, FLOAT), [1, 32, 1, 1], 0.05, 0.9
    x = fractions([1, 32, 5, 5]) + fractions(shape)
    sums = work.input("u", shape, values=per_channel_sum(x))
    squares = work.input("q", shape, values=per_channel_sum(x.square()))
    scale, bias, old_mean = (work.input(uid, shape) for uid in "sbm")
    old_variance = work.input("v", shape, values=1.5 + fractions(shape))
    eq_scale, eq_bias, new_mean, new_variance, saved_mean, saved_inverse = (work.tensor(uid, shape) for uid in "SBMVai")
    builder = (
        fe.OperationBuilder(fe.OperationType.BN_FINALIZE_STATISTICS)
        .set_compute_type(FLOAT)
        .set_bn_finalize_mode(fe.BNFinalizeMode.TRAINING)
        .set_sum_desc(sums)
        .set_sq_sum_desc(squares)
        .set_scale_and_bias(scale, bias)
        .set_eq_scale_and_bias(eq_scale, eq_bias)
        .set_prev_running_mean_and_var(old_mean, old_variance)
        .set_next_running_mean_and_var(new_mean, new_variance)
        .set_saved_mean_and_inv_var(saved_mean, saved_inverse)
        .set_epsilon_tensor(work.by_value("e", epsilon, DOUBLE))
        .set_exp_decay_factor_tensor(work.by_value("f", decay, DOUBLE))
        .set_accum_count_tensor(work.by_value("n", 25, INT64))
    )
    work.operations.append(builder.build())

    mean, inverse = x.mean([2, 3], keepdim=True), (x.var([2, 3], correction=0, keepdim=True) + epsilon).rsqrt()
    expected = {
        saved_mean: mean,
        saved_inverse: inverse,
        eq_scale: work[scale] * inverse,
        eq_bias: work[bias] - mean * work[scale] * inverse,
        new_mean: work[old_mean].lerp(mean, decay),
        new_variance: work[old_variance].lerp(x.var([2, 3], correction=1, keepdim=True), decay),
    }
    work.check(expected)


@pytest.mark.parametrize("step", [BatchNorm.forward, BatchNorm.backward], ids=["forward", "backward"])
def test_sample_48_batch_norm(any_handle, step):
    norm = BatchNorm(any_handle, [4, 32, 8, 8])
    norm.work.check(step(norm))


def test_sample_48_peer_statistics_are_not_supported(handle):
    peer = Workload(handle).tensor("p", [2, 128, 1, 1], FLOAT)
    with pytest.raises(fe.NotSupportedError, match="multi-GPU peer statistics"):
        fe.OperationBuilder(fe.OperationType.NORM_FORWARD).add_peer_stat_tensor(peer)
