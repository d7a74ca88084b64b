"""The documentation's table of operations against types and layouts is true.

Each "yes" must give what the operation gives on row-major float64, which the other tests compare with torch.
"""

import re
from pathlib import Path

import pytest
import torch
from support.graphs import assert_matches, configs_of, conv_desc, graph_of, operation, plan_of, run, tensor

import tridnn.frontend as fe

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "operations.md").read_text()
(_, *COLUMNS), _, *ROWS = (
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in re.search(r"## What runs.*?((?:\n\|[^\n]*)+)", PAGE, re.DOTALL)[1].split("\n")[1:]
)
LAYOUTS = {"Any strides": "chwn_odd", "NCHW_VECT_C": "x4"}
SHAPE, CHANNEL = [4, 4, 4, 4], [1, 4, 1, 1]


def build(kind, dtype, layout):
    """An operation on data of this type and layout. Its output is DOUBLE."""
    compute_type = torch.int32 if dtype == torch.int8 and ("CONV" in kind or kind == "MATMUL") else torch.float64
    a, b = (tensor(uid, SHAPE, dtype, layout) for uid in "ab")
    m, i = (tensor(uid, CHANNEL, dtype, layout) for uid in "mi")
    y, small = (tensor("y", shape, torch.float64, layout) for shape in (SHAPE, CHANNEL))
    conv = conv_desc(torch.int8 if compute_type == torch.int32 else torch.float64, pre=[2, 2], post=[1, 1])
    pool = (
        fe.ResampleDescBuilder()
        .set_resample_mode(fe.ResampleMode.AVGPOOL)
        .set_spatial_dim([2, 2])
        .set_pre_padding([1, 1])
    )
    wide = {"compute_type": torch.float64}
    norm = wide | {"normalization_mode": fe.NormMode.LAYER_NORM, "x_desc": a}

    def built(builder):
        return builder.set_compute_type(compute_type).build()

    if kind in ("BN_FINALIZE_STATISTICS", "BN_BWD_WEIGHTS"):
        builder = fe.OperationBuilder(fe.OperationType[kind]).set_compute_type(torch.float64)
        if kind == "BN_BWD_WEIGHTS":
            return builder.set_x_desc(a).set_dy_desc(b).set_saved_mean_and_inv_var(m, i).set_d_scale(small).build()
        builder.set_sum_desc(m).set_sq_sum_desc(i).set_accum_count_tensor(tensor("n", [1], torch.int64, const_value=2))
        return builder.set_saved_inv_var(small).build()
    if kind in ("SLICE", "PAD"):
        builder = fe.OperationBuilder(fe.OperationType[kind]).set_x_desc(a)
        if kind == "SLICE":
            return builder.set_slice([1, 0, 3, 2], [2, 4, 2, 3], [1, 1, -1, 1]).set_y_desc(small).build()
        return builder.set_padding([0, 1, 2, -1], [0, -1, -2, 1]).set_pad_value(1).set_y_desc(y).build()
    coin = fe.RngDescBuilder().set_rng_distribution(fe.RngDistribution.BERNOULLI).build()
    add = fe.PointwiseDescBuilder().set_mode(fe.PointwiseMode.ADD)
    total = fe.ReductionDescBuilder().set_reduction_op(fe.ReductionMode.ADD)
    # Attention's weights are then exactly 1 in every type.
    uniform = {"scale": tensor("c", [1, 1, 1, 1], const_value=0)}
    stats = tensor("s", [4, 4, 4, 1], torch.float64)
    setters = {
        "CONVOLUTION_FORWARD": {"c_desc": conv, "x_desc": a, "w_desc": b, "y_desc": y},
        "CONVOLUTION_BACKWARD_DATA": {"c_desc": conv, "dy_desc": a, "w_desc": b, "dx_desc": y},
        "CONVOLUTION_BACKWARD_FILTER": {"c_desc": conv, "x_desc": a, "dy_desc": b, "dw_desc": y},
        "MATMUL": {"matmul_desc": built(fe.MatMulDescBuilder()), "a_mat_desc": a, "b_mat_desc": b, "c_mat_desc": y},
        "POINTWISE": {"pw_desc": built(add), "x_desc": a, "b_desc": b, "y_desc": y},
        "REDUCTION": {"reduction_desc": built(total), "x_desc": a, "y_desc": small},
        "SOFTMAX_FORWARD": {"softmax_desc": built(fe.SoftmaxDescBuilder()), "x_desc": a, "y_desc": y},
        "SOFTMAX_BACKWARD": {"softmax_desc": built(fe.SoftmaxDescBuilder()), "y_desc": a, "dy_desc": b, "dx_desc": y},
        "RESAMPLE_FWD": {"resample_desc": built(pool), "x_desc": a, "y_desc": y},
        "RESAMPLE_BWD": {"resample_desc": built(pool), "dy_desc": a, "dx_desc": y},
        "NORM_FORWARD": norm | {"norm_fwd_phase": fe.NormFwdPhase.TRAINING, "y_desc": y},
        "NORM_BACKWARD": norm | {"dy_desc": b, "dx_desc": y},
        "GEN_STATS": wide | {"x_desc": a, "sq_sum_desc": small},
        "RNG": {"rng_desc": coin, "y_desc": tensor("y", SHAPE, dtype, layout)},
        "CONCAT": {"input_descs": [a, b], "axis": 1, "y_desc": tensor("y", [4, 8, 4, 4], torch.float64, layout)},
        "EXPAND": {"x_desc": m, "y_desc": y},
        "PIXEL_SHUFFLE": {"x_desc": a, "y_desc": tensor("y", [4, 1, 8, 8], torch.float64)},
        "GATHER": {"x_desc": a, "idx_desc": tensor("i", [4], torch.int32), "axis": 1, "y_desc": y},
        "SDPA_FORWARD": {"q_desc": a, "k_desc": b, "v_desc": a, "o_desc": y} | uniform,
        "SDPA_BACKWARD": {f"{port}_desc": b for port in ("k", "o", "do")}
        | {"q_desc": a, "v_desc": a, "stats_desc": stats, "bias": stats, "dv_desc": y}
        | uniform,
        "RESHAPE": {
            "reshape_mode": fe.ReshapeMode.LOGICAL,
            "x_desc": a,
            "y_desc": tensor("y", [2, 128], torch.float64),
        },
    }
    return operation(kind, **setters[kind])


def result_of(handle, op):
    generator = torch.Generator().manual_seed(1)
    graph = graph_of(handle, op)
    inputs = sorted(graph.inputs, key=lambda desc: desc.id)
    values = {desc: torch.randint(0, 2, desc.shape, generator=generator).to(desc.data_type.dtype) for desc in inputs}
    return run(plan_of(configs_of(graph)[0]), values)[op.output_tensor].double()


def test_every_operation_has_a_row():
    assert {row[0] for row in ROWS} == fe.OperationType.__members__.keys() - {"PAGED_CACHE_LOAD"}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_row(handle, row):
    kind, *cells = row
    expected = result_of(handle, build(kind, torch.float64, "nchw"))
    for column, cell in zip(COLUMNS, cells, strict=True):
        variants = (
            [(torch.float32, LAYOUTS[column])]
            if column in LAYOUTS
            else [(fe.DataType[name].dtype, "nchw") for name in column.split(", ")]
        )
        for dtype, layout in variants:
            if cell == "yes":
                assert_matches(result_of(handle, build(kind, dtype, layout)), expected, label=f"{dtype} {layout}")
            else:
                assert cell == "no"
                with pytest.raises(fe.NotSupportedError):
                    build(kind, dtype, layout)
