"""cuDNN frontend's legacy samples that contain a convolution, in small sizes.

A sample's number is its position in the frontend's test_list.cpp. Where a sample has a 1x1 filter that it flips, the
test has a 3x3 one, so that a missing flip shows.
"""

import pickle

import pytest
import torch
import torch.nn.functional as F
from building import (
    E4M3,
    FLOAT,
    HALF,
    INT8,
    INT32,
    SAME,
    SCALAR,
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
from samples import (
    FLIPPED,
    W,
    X,
    Y,
    basic_convolution,
    conv_bias_act,
    conv_bias_scale_act,
    convolved,
    projected,
    vectorised_convolution,
)
from support.graphs import conv_desc, plan_of, reference_conv

import tridnn.frontend as fe


def engines_of(graph):
    """The engines that serve a graph, found by trying each global index."""
    for index in range(graph.engine_count):
        try:
            yield fe.EngineBuilder().set_global_engine_idx(index).set_operation_graph(graph).build()
        except fe.NotSupportedError:
            continue


def plans_by_index(graph):
    plans = [plan_of(fe.EngineConfigBuilder().set_engine(engine).build()) for engine in engines_of(graph)]
    assert plans
    return plans


# Ways to a plan


@pytest.mark.parametrize("mode", [fe.HeurMode.INSTANT, fe.HeurMode.B], ids=["sample_3", "sample_4"])
def test_samples_3_and_4_heuristics(any_handle, mode):
    work, expected = basic_convolution(any_handle)
    heuristics = fe.EngineHeuristicsBuilder().set_operation_graph(work.graph()).set_heur_mode(mode).build()
    assert heuristics.engine_config_count > 0
    builder = fe.ExecutionPlanBuilder().set_handle(any_handle).set_engine_config(heuristics.engine_configs[0])
    work.verify(builder.build(), expected)


@pytest.mark.parametrize("tune", [True, False], ids=["sample_7_measured", "sample_9_estimated"])
def test_samples_7_and_9_best_plan(handle, tune):
    work, expected = basic_convolution(handle)
    work.verify(work.graph().plan(tune=tune), expected)


def test_sample_26_a_plan_cached_by_its_graph_serves_new_data(any_handle):
    first, expected = basic_convolution(any_handle)
    cache = {first.graph(): first.graph().plan()}
    first.verify(cache[first.graph()], expected)
    second, expected = basic_convolution(any_handle)
    second.verify(cache[second.graph()], expected)


def test_sample_5_dgrad_from_the_fallback_list(any_handle):
    work = Workload(any_handle, FLOAT, "nchw")
    dy, w = work.input("y", [1, 32, 4, 4]), work.input("w", [32, 32, 3, 3])
    dx = work.dgrad(dy, w, work.tensor("x", [1, 32, 4, 4]), **FLIPPED)
    configs = fe.EngineFallbackListBuilder().set_operation_graph(work.graph()).build().fallback_list
    work.verify(plan_of(configs[0]), {dx: reference_dgrad(work[dy], work[w], dx.shape, **FLIPPED)})


@pytest.mark.parametrize(("size", "taps"), [(4, 1), (18, 3)], ids=["sample_2", "sample_23"])
def test_samples_2_and_23_wgrad_on_engines_by_index(handle, size, taps):
    work, out = Workload(handle, FLOAT, "nchw"), size - taps + 1
    x, dy = work.input("x", [1, 32, size, size]), work.input("y", [1, 32, out, out])
    dw = work.wgrad(x, dy, work.tensor("w", [32, 32, taps, taps]), flip=True)
    for plan in plans_by_index(work.graph()):
        work.verify(plan, {dw: reference_wgrad(work[x], work[dy], dw.shape, flip=True)})


def test_sample_6_conv_bias_act(any_handle):
    work = Workload(any_handle, FLOAT)
    work.check(conv_bias_act(work))


def test_sample_8_conv_bias_act_measured(handle):
    work = Workload(handle, HALF)
    expected = conv_bias_act(work)
    work.verify(work.graph().plan(tune=True), expected)


# Int8


def test_sample_24_int8x4_measured(handle):
    work = Workload(handle, INT8, "x4")
    _, expected = vectorised_convolution(work)
    work.verify(work.graph().plan(tune=True), expected)


def test_sample_25_int8x32_with_a_reordered_filter_on_every_engine(handle):
    work = Workload(handle, INT8, "x32")
    w, expected = vectorised_convolution(work, reorder_type=fe.TensorReordering.INT8x32)
    for plan in plans_by_index(work.graph()):
        buffers = work.buffers()
        plain = buffers[w].data.clone()
        fe.reorder_filter_and_bias_int8x32(handle, w, conv_desc(INT8, flip=True), plain, buffers[w].data)
        work.verify(plan, expected, buffers)


def test_sample_15_int8_conv_scale_bias_act(any_handle):
    work, shape = Workload(any_handle, INT8), [2, 48, 5, 5]
    c, exact = convolved(work, work.virtual(shape, INT32), [2, 128, 5, 5], [48, 128, 1, 1], geometry={})
    scale = work.input("s", channel(shape), FLOAT, fractions(channel(shape), 8) / 512)
    bias = work.input("b", channel(shape), FLOAT, 16 * fractions(channel(shape)))
    y = work.pointwise("RELU_FWD", work.scale_and_bias(c, scale, bias), into=work.tensor("y", shape))
    work.check({y: F.relu(exact * work[scale] + work[bias])})


# Float epilogues


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=["sample_10", "sample_11"])
def test_samples_10_and_11_conv_scale_bias_add_act(any_handle, dtype):
    work = Workload(any_handle, dtype, virtual_type=dtype)
    c, exact = convolved(work)
    scale, bias, residual = work.input("s", channel(Y)), work.input("b", channel(Y)), work.input("a", Y)
    added = work.pointwise("ADD", work.scale_and_bias(c, scale, bias), residual)
    y = work.pointwise("RELU_FWD", added, into=work.tensor("y", Y), relu_lower_clip_slope=0.01)
    scaled = rounded(rounded(exact, dtype) * work[scale], dtype)
    shifted = rounded(scaled + work[bias], dtype)
    work.check({y: F.leaky_relu(rounded(shifted + work[residual], dtype), 0.01)})


def test_sample_12_conv_bias_scale_act(any_handle):
    work, expected = conv_bias_scale_act(any_handle)
    work.check(expected)


def test_sample_13_a_serialised_plan(any_handle):
    work, expected = conv_bias_scale_act(any_handle)
    plan = work.graph().plan()
    restored = pickle.loads(pickle.dumps(plan))
    assert restored.tag == plan.tag
    work.verify(restored, expected)


def test_sample_14_conv_scale_bias_act_selected_by_row(any_handle):
    work = Workload(any_handle)
    c, exact = convolved(work)
    scale, bias = work.input("s", channel(Y)), work.input("b", channel(Y))
    active = work.pointwise("RELU_FWD", work.scale_and_bias(c, scale, bias))
    y = work.pointwise("BINARY_SELECT", c, active, work.outside_rows(active, 1, 5), into=work.tensor("y", Y))
    work.check({y: torch.where(outside_rows(Y, 1, 5), exact, F.relu(exact * work[scale] + work[bias]))})


def test_sample_20_conv_drelu(any_handle):
    work = Workload(any_handle)
    (c, exact), forward = convolved(work), work.input("f", Y)
    work.check({work.pointwise("RELU_BWD", forward, c, into=work.tensor("y", Y)): exact * (work[forward] > 0)})


def test_sample_21_dgrad_drelu(any_handle):
    work = Workload(any_handle, virtual_type=HALF)
    dy, w, forward = work.input("y", [2, 32, 5, 5]), work.input("w", W), work.input("f", X)
    dx = work.pointwise("RELU_BWD", forward, work.dgrad(dy, w, work.virtual(X)), into=work.tensor("x", X))
    work.check({dx: reference_dgrad(work[dy], work[w], X) * (work[forward] > 0)})


def test_sample_22_conv_column_reduction(any_handle):
    work = Workload(any_handle)
    c, exact = projected(work)
    work.check({work.reduce("ADD", c, work.tensor("y", channel(Y), FLOAT)): per_channel_sum(exact)})


def test_sample_35_conv_with_two_global_scales(any_handle):
    work = Workload(any_handle)
    c, exact = projected(work)
    first, second = work.device_scalar("a", 0.3), work.device_scalar("b", -1.7)
    y = work.pointwise("MUL", work.pointwise("MUL", c, first), second, into=work.tensor("y", Y))
    work.check({y: exact * work[first] * work[second]})


# FP8


def test_sample_36_fp8_conv_scale(any_handle):
    work = Workload(any_handle, E4M3)
    c, exact = convolved(work, x_shape=[2, 32, 7, 7], w_shape=[32, 32, 3, 3])
    y = work.pointwise("MUL", c, work.device_scalar("s", 0.375), into=work.tensor("y", Y))
    work.check({y: 0.375 * exact})


@pytest.mark.parametrize("backward", [False, True], ids=["sample_37_conv", "sample_39_dgrad"])
def test_samples_37_and_39_fp8_descale_descale_amax_scale(any_handle, backward):
    work = Workload(any_handle, E4M3)
    x, w = work.input("x", Y), work.input("w", [32, 32, 3, 3])
    if backward:
        product, exact = work.dgrad(x, w, work.virtual(Y), **SAME), reference_dgrad(work[x], work[w], Y, **SAME)
    else:
        product, exact = work.conv(x, w, work.virtual(Y), **SAME), reference_conv(work[x], work[w], **SAME)
    x_descaled = work.pointwise("MUL", product, work.device_scalar("a", 0.75))
    descaled = work.pointwise("MUL", x_descaled, work.device_scalar("b", 2.5))
    y = work.pointwise("MUL", descaled, work.device_scalar("s", 20.0), into=work.tensor("y", Y))
    amax = work.reduce("AMAX", descaled, work.tensor("m", SCALAR, FLOAT))
    exact = 0.75 * 2.5 * exact
    work.check({y: rounded(20 * exact, E4M3), amax: largest_magnitude(exact)})


# Batch norm around a convolution


def test_samples_27_and_30_scale_bias_act_conv_genstats(any_handle):
    work = Workload(any_handle)
    x, w = work.input("x", X), work.input("w", [32, 24, 1, 1])
    scale, bias = work.input("s", channel(X)), work.input("b", channel(X))
    active = work.pointwise("RELU_FWD", work.scale_and_bias(x, scale, bias), relu_lower_clip_slope=0.125)
    y = work.conv(active, w, work.tensor("y", Y))
    sums, squares = work.tensor("u", channel(Y), FLOAT), work.tensor("v", channel(Y), FLOAT)
    mode = fe.GenStatsMode.SUM_SQSUM
    work.add("GEN_STATS", x_desc=y, sum_desc=sums, sq_sum_desc=squares, gen_stats_mode=mode, compute_type=FLOAT)

    operand = rounded(F.leaky_relu(work[x] * work[scale] + work[bias], 0.125), HALF)  # it meets a HALF filter
    stored = rounded(reference_conv(operand, work[w]), HALF)
    work.check({y: stored, sums: per_channel_sum(stored), squares: per_channel_sum(stored.square())})


def test_sample_40_dgrad_drelu_bn_backward_weights(any_handle):
    work, shape, per_channel = Workload(any_handle), [2, 8, 7, 7], [1, 8, 1, 1]
    x, dy, w = work.input("x", shape), work.input("y", [2, 16, 7, 7]), work.input("w", [16, 8, 3, 3])
    mean, scale, bias = (work.input(uid, per_channel, FLOAT) for uid in "msb")
    inverse = work.input("i", per_channel, FLOAT, 1.5 + fractions(per_channel))
    normal = work.pointwise("MUL", work.pointwise("SUB", x, mean), inverse)
    gradient = work.dgrad(dy, w, work.virtual(shape), **SAME)
    gated = work.pointwise("RELU_BWD", work.scale_and_bias(normal, scale, bias), gradient, into=work.tensor("g", shape))
    d_scale, d_bias, eq_dy, eq_x, eq_bias = (work.tensor(uid, per_channel, FLOAT) for uid in "SBYXC")
    builder = fe.OperationBuilder(fe.OperationType.BN_BWD_WEIGHTS).set_compute_type(FLOAT)
    builder.set_x_desc(x).set_dy_desc(gated).set_saved_mean_and_inv_var(mean, inverse).set_scale(scale)
    builder.set_d_scale_and_d_bias(d_scale, d_bias).set_eq_scales_and_bias(eq_dy, eq_x, eq_bias)
    work.operations.append(builder.build())

    def normalised(values):
        return (values - work[mean]) * work[inverse]

    is_active = normalised(work[x]) * work[scale] + work[bias] > 0
    stored = rounded(reference_dgrad(work[dy], work[w], shape, **SAME) * is_active, HALF)
    total, weighted = per_channel_sum(stored), per_channel_sum(stored * normalised(work[x]))

    def dx(dy, x):
        """Affine in dy and x, so three points give the coefficients."""
        return work[scale] * work[inverse] * (dy - (total + normalised(x) * weighted) / (2 * 7 * 7))

    coefficients = {eq_dy: dx(1, 0) - dx(0, 0), eq_x: dx(0, 1) - dx(0, 0), eq_bias: dx(0, 0)}
    work.check({gated: stored, d_scale: weighted, d_bias: total} | coefficients)
