"""The builder chain: its values, and what it refuses."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from support.graphs import (
    configured,
    conv,
    conv_desc,
    graph_of,
    operation,
    plan_of,
    plan_with,
    pointwise,
    tensor,
    virtual,
)

import tridnn.frontend as fe

X, W, Y = tensor("x", [1, 4, 5, 5]), tensor("w", [8, 4, 3, 3]), tensor("y", [1, 8, 3, 3])
V = virtual("v", Y.dim)
RELU = fe.PointwiseDescBuilder().set_mode(fe.PointwiseMode.RELU_FWD).build()


def test_everything_built_is_frozen_hashable_and_picklable(handle):
    graph = graph_of(handle, conv(X, W, V), pointwise("RELU_FWD", Y, V))
    heuristics = fe.EngineHeuristicsBuilder().set_operation_graph(graph).set_heur_mode(fe.HeurMode.A).build()
    engine = fe.EngineBuilder().set_operation_graph(graph).set_global_engine_idx(0).build()
    config = fe.EngineConfigBuilder().set_engine(engine).build()
    fallback = fe.EngineFallbackListBuilder().set_operation_graph(graph).build()
    for value in (
        X,
        conv_desc(),
        RELU,
        *graph.ops,
        handle,
        graph,
        heuristics,
        fallback,
        engine,
        config,
        plan_of(config),
    ):
        copy = pickle.loads(pickle.dumps(value))
        assert copy == value
        assert hash(copy) == hash(value)
        assert value.describe()
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)
    pack = fe.VariantPackBuilder().set_uids(["x"]).set_data_pointers([torch.ones(2)]).build()
    assert pickle.loads(pickle.dumps(pack)).uids == pack.uids == (ord("x"),)
    assert pack in {pack}


def test_a_builder_can_be_used_again():
    dim = [2, 3]
    builder = fe.TensorBuilder().set_id(0).set_dim(dim).set_data_type(fe.DataType.HALF)
    dim[0] = 99
    first = builder.build()
    second = builder.set_id("y").set_dim(torch.Size([4, 5, 6])).build()
    assert (first.id, first.dim, first.stride) == (0, (2, 3), (3, 1))
    assert (second.id, second.dim, second.stride) == (ord("y"), (4, 5, 6), (30, 6, 1))


def test_getters_and_cloning():
    source = tensor(0xD0D0CACA, np.array([4, 64, 2, 2]), torch.int8, "x32", alignment=32)
    assert (source.dim, source.shape, source.packed_element_count) == ((4, 2, 2, 2), (4, 64, 2, 2), 1024)
    clone = fe.TensorBuilder().clone_from(source, "c").set_data_type(fe.DataType.FLOAT).build()
    assert clone == dataclasses.replace(source, id=ord("c"), data_type=fe.DataType.FLOAT)
    desc = fe.ConvDescBuilder().set_pre_padding([1, 2]).build()
    assert (desc.spatial_dim_count, desc.spatial_stride, desc.post_padding) == (2, (1, 1), (0, 0))
    assert desc.math_mode is fe.ConvolutionMode.CONVOLUTION
    assert conv(X, W, Y).output_tensor is Y
    assert fe.Tensor_v8 is fe.Tensor


def test_operations_come_in_any_order(handle):
    graph = graph_of(handle, pointwise("RELU_FWD", Y, V), conv(X, W, virtual("v", Y.dim)))
    assert graph.tag == "ConvFwd_RELU_FWD_"
    assert plan_with(graph, "implicit_gemm").tag.startswith("ConvFwd_RELU_FWD_eng0_implicit_gemm_block_m=")


def test_an_engine_that_does_not_apply_says_why(handle):
    doubles = (dataclasses.replace(desc, data_type=fe.DataType.DOUBLE) for desc in (X, W, Y))
    engine = fe.EngineBuilder().set_operation_graph(graph_of(handle, conv(*doubles)))
    with pytest.raises(fe.NotSupportedError, match=r"hopper_conv\) does not run ConvFwd_: \w+") as caught:
        engine.set_global_engine_idx(1).build()
    assert caught.value.status is fe.Status.NOT_SUPPORTED


def described(**changes):
    builder = fe.TensorBuilder()
    for name, value in ({"id": "x", "dim": [2, 3], "data_type": torch.float32} | changes).items():
        if value is not None:
            getattr(builder, f"set_{name}")(*(value if isinstance(value, tuple) else [value]))
    return builder.build()


def pooling(**setters):
    return configured(fe.ResampleDescBuilder().set_resample_mode(fe.ResampleMode.MAXPOOL), setters)


def norm(mode, **setters):
    phase = fe.NormFwdPhase.INFERENCE
    return operation(
        "NORM_FORWARD", normalization_mode=fe.NormMode[mode], norm_fwd_phase=phase, x_desc=V, y_desc=Y, **setters
    )


MATMUL, SUM = fe.MatMulDescBuilder().build(), fe.ReductionDescBuilder().set_reduction_op(fe.ReductionMode.ADD).build()
REFUSALS = {
    "call set_id": lambda: described(id=None),
    "tensor 'x': dim is not set": lambda: described(dim=None),
    "id is -1, expected at least 0": lambda: described(id=-1),
    "id is 'xy', expected an integer or a single character": lambda: described(id="xy"),
    r"tensor 'x': dim\[1\] is 0, expected at least 1": lambda: described(dim=[2, 0]),
    r"dim\[0\] is 2.0, expected an integer": lambda: described(dim=[2.0, 3]),
    r"dim\[0\] is True, expected an integer": lambda: described(dim=[True, 3]),
    "dim is 4, expected a sequence": lambda: described(dim=4),
    "dim has 9 axes, expected 1 to 8": lambda: described(dim=[1] * 9),
    r"stride \[1\] has 1 axes, expected 2": lambda: described(stride=[1]),
    r"stride\[0\] is -3": lambda: described(stride=[-3, 1]),
    "alignment is 12, expected a power of two": lambda: described(alignment=12),
    "data_type is torch.complex64, expected one of": lambda: described(data_type=torch.complex64),
    "INT8x32, a whole vector": lambda: described(data_type=fe.DataType.INT8x32),
    "vector dimension is 2, expected 0 to 1": lambda: described(vector_count_and_dimension=(4, 2)),
    "expected all ones for a by-value tensor": lambda: described(by_value=True),
    "300, expected a whole number from -128 to 127": lambda: described(dim=[1], data_type=torch.int8, const_value=300),
    "expected the INT8x32 order on a FLOAT bias": lambda: described(reorder_type=fe.TensorReordering.INT8x32),
    r"dilation\[0\] is 0, expected at least 1": lambda: conv_desc(dilation=[0, 1]),
    r"pre_padding is \[1\], expected 2 values": lambda: conv_desc(stride=[1, 1], pre=[1]),
    "4 spatial axes, expected 1, 2 or 3": lambda: conv_desc(stride=[1] * 4),
    "math_mode is 'flip', expected .* ConvolutionMode": lambda: fe.ConvDescBuilder().set_math_mode("flip").build(),
    "call set_mode": lambda: fe.PointwiseDescBuilder().build(),
    "lower clip is 7.0, expected at most": lambda: pointwise("RELU_FWD", Y, V, relu_lower_clip=7, relu_upper_clip=6),
    "elu_alpha is '1', expected a real number": lambda: pointwise("ELU_FWD", Y, V, elu_alpha="1"),
    "expected set_axis": lambda: pointwise("GEN_INDEX", Y, V),
    "axis is 4, expected 0 to 3": lambda: pointwise("GEN_INDEX", Y, V, axis=4),
    "call set_c_desc": lambda: operation("CONVOLUTION_FORWARD", x_desc=X, w_desc=W, y_desc=Y),
    "call set_dx_desc": lambda: pointwise("RELU_BWD", None, V, V),
    "set_w_desc does not apply": lambda: operation("POINTWISE", pw_desc=RELU, x_desc=V, y_desc=Y, w_desc=W),
    "set_beta does not apply": lambda: operation("POINTWISE", pw_desc=RELU, x_desc=V, y_desc=Y, beta=1),
    "is a TensorBuilder, expected the Tensor from its build": lambda: operation("POINTWISE", x_desc=fe.TensorBuilder()),
    "set_b_desc is missing": lambda: pointwise("ADD", Y, V),
    "set_b_desc does not apply": lambda: pointwise("EXP", Y, V, V),
    r"\[1, 8, 3, 3\] \(tensor 'v'\) and \[8\] \(tensor 'b'\) do not broadcast": lambda: pointwise(
        "ADD", Y, V, tensor("b", [8])
    ),
    r"y \(tensor 'y'\) has dim \[1, 8, 3, 3\], expected \[1, 8, 5, 5\]": lambda: conv(X, W, Y, pre=[1, 1]),
    "axis 2 the filter .* spans 7 .* padded input's 5": lambda: conv(X, W, Y, dilation=[3, 1], stride=[2, 2]),
    r"has 4 channels, expected a multiple of the 3 of w \(tensor 'w'\)": lambda: conv(X, tensor("w", [8, 3, 3, 3]), Y),
    "K = 10 filters do not divide into 4 groups": lambda: conv(X, tensor("w", [10, 1, 3, 3]), Y),
    "of rank 3, expected 4 like x": lambda: conv(X, tensor("w", [8, 4, 3]), Y),
    "of rank 4, expected 5 for 3 spatial axes": lambda: conv(X, W, Y, stride=[1, 1, 1]),
    "'x' is FLOAT and tensor 'w' is HALF": lambda: conv(X, tensor("w", W.dim, torch.float16), Y),
    "compute type is FLOAT, expected INT32 for INT8 data": lambda: operation(
        "CONVOLUTION_FORWARD",
        x_desc=tensor("x", X.dim, torch.int8),
        w_desc=tensor("w", W.dim, torch.int8),
        y_desc=Y,
        c_desc=conv_desc(),
    ),
    "beta is 1.0, expected 0: virtual tensor 'v'": lambda: conv(X, W, V, beta=1),
    "gives several elements one address": lambda: conv(X, W, tensor("y", Y.dim, stride=[0, 9, 1, 1])),
    "a's 5 columns to equal b's 3 rows": lambda: operation(
        "MATMUL", matmul_desc=MATMUL, a_mat_desc=X, b_mat_desc=W, c_mat_desc=Y
    ),
    "batch axes do not broadcast": lambda: operation(
        "MATMUL", matmul_desc=MATMUL, a_mat_desc=V, b_mat_desc=W, c_mat_desc=Y
    ),
    r"ConvBwdData.*y \(tensor 'y'\) has dim \[1, 8, 3, 3\], expected \[1, 8, 2, 2\]": lambda: operation(
        "CONVOLUTION_BACKWARD_DATA", dx_desc=X, w_desc=W, dy_desc=Y, c_desc=conv_desc(stride=[2, 2])
    ),
    r"Reduction.*expected each axis as in \[1, 4, 5, 5\] or 1": lambda: operation(
        "REDUCTION", reduction_desc=SUM, x_desc=X, y_desc=Y
    ),
    "axis is 4, expected -4 to 3": lambda: operation(
        "SOFTMAX_FORWARD", softmax_desc=fe.SoftmaxDescBuilder().set_axis(4).build(), x_desc=V, y_desc=Y
    ),
    "no window holds only padding": lambda: pooling(spatial_dim=[2, 2], pre_padding=[0, 2]),
    "expected whole numbers for pooling": lambda: pooling(spatial_dim=[2, 2], spatial_stride=[(1, 2), 1]),
    r"window \[7, 2\] does not fit": lambda: operation(
        "RESAMPLE_FWD", resample_desc=pooling(spatial_dim=[7, 2]), x_desc=X, y_desc=Y
    ),
    "MAXPOOL without idx needs x": lambda: operation(
        "RESAMPLE_BWD", resample_desc=pooling(spatial_dim=[1, 1]), dy_desc=V, dx_desc=Y
    ),
    "call set_normalization_mode": lambda: operation("NORM_BACKWARD", x_desc=V, dy_desc=V, dx_desc=Y),
    "GROUP_NORM needs set_group_count": lambda: norm("GROUP_NORM"),
    "channels that divide into 3 groups": lambda: norm("GROUP_NORM", group_count=3),
    r"scale \(tensor 'x'\) has dim": lambda: norm("LAYER_NORM", scale=X),
    "INFERENCE needs saved_mean and saved_inv_var": lambda: norm("BATCH_NORM"),
    "it has no output": lambda: operation("GEN_STATS", x_desc=X),
    "takes the maximum first": lambda: (
        fe.RngDescBuilder().set_rng_distribution(fe.RngDistribution.UNIFORM).set_uniform_dist_params(0, 1).build()
    ),
    "expected the 100 elements": lambda: operation("RESHAPE", x_desc=X, y_desc=Y),
    "no operations": lambda: graph_of(None),
    "reads virtual tensor 'v', which no operation writes": lambda: graph_of(None, pointwise("EXP", Y, V)),
    "writes virtual tensor 'v', which no operation reads": lambda: graph_of(None, conv(X, W, V)),
    "tensor 'y' has two writers": lambda: graph_of(None, conv(X, W, Y), conv(X, W, Y)),
    r"cycle: .*EXP\(tensor 'y'\)": lambda: graph_of(None, pointwise("EXP", V, Y), pointwise("LOG", Y, V)),
    "one id has two descriptors.*tensor 'v'": lambda: graph_of(
        None, conv(X, W, V), pointwise("EXP", Y, virtual("v", Y.dim, torch.float16))
    ),
    "2 uids and 1 data pointers": lambda: fe.VariantPackBuilder().set_uids(["x", "y"]).set_data_pointers([1]).build(),
    "tensor 'x' is bound more than once": lambda: fe.VariantPackBuilder().set_data_pointers({"x": 1, 120: 2}).build(),
    "device is 'gpu'": lambda: fe.Handle("gpu"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named(message):
    with pytest.raises(fe.BadParamError, match=message) as caught:
        REFUSALS[message]()
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, fe.Error)
    assert caught.value.status is fe.Status.BAD_PARAM


@pytest.mark.parametrize(
    "ask",
    [
        lambda: fe.OperationBuilder(fe.OperationType.PAGED_CACHE_LOAD),
        lambda: fe.TensorBuilder().set_ragged_offset(X),
        lambda: fe.OperationBuilder(fe.OperationType.MATMUL).set_k_override_desc(X),
        lambda: fe.MatMulDescBuilder().set_padding_value(0),
        lambda: fe.OperationBuilder(fe.OperationType.NORM_FORWARD).add_peer_stat_tensor(X),
    ],
)
def test_what_is_out_of_scope_says_so(ask):
    with pytest.raises(fe.NotSupportedError, match="not supported"):
        ask()
