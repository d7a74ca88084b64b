"""The kernels against outputs recorded from cuDNN."""

import pytest
import torch
from support.graphs import check, conv, conv_desc, golden, graph_of, plans_of, pointwise, run, tensor, virtual
from support.pointwise_references import REFERENCES

import tridnn.frontend as fe
from tridnn import layouts

INT8 = golden("cudnn_int8")
POINTWISE = golden("cudnn_pointwise")
CASES = sorted({key.split(".")[0] for key in INT8})
REORDERED = {"reorder_type": fe.TensorReordering.INT8x32}


def arrays(case):
    return {key.split(".")[1]: value for key, value in INT8.items() if key.startswith(f"{case}.")}


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("reorder")])
def test_reordering_gives_cudnns_bytes(handle, case):
    data = {name: value.to(handle.device) for name, value in arrays(case).items()}
    assert torch.equal(layouts.reorder_filter_int8x32(data["filter"]), data["filter_reordered"])
    assert torch.equal(layouts.unreorder_filter_int8x32(data["filter_reordered"]), data["filter"])
    if "bias" in data:
        assert torch.equal(layouts.reorder_bias_int8x32(data["bias"]), data["bias_reordered"])
        assert torch.equal(layouts.unreorder_bias_int8x32(data["bias_reordered"]), data["bias"])

    w, bias = data["filter"].clone(), data["bias"].clone() if "bias" in data else None
    desc = tensor("w", layouts.from_vect_c(w).shape, torch.int8, "x32", **REORDERED)
    fe.reorder_filter_and_bias_int8x32(handle, desc, conv_desc(torch.int8), w, w, bias, bias)
    assert torch.equal(w, data["filter_reordered"])
    assert bias is None or torch.equal(bias, data["bias_reordered"])


@pytest.mark.parametrize(
    ("case", "reordered"),
    [(case, False) for case in CASES if case.startswith("x")] + [(c, True) for c in CASES if c.startswith("x32")],
)
def test_int8_convolution_is_exact(any_handle, case, reordered):
    data, layout = arrays(case), case.split("_")[0]
    suffix, mark = ("_reordered", REORDERED) if reordered else ("", {})
    images, weights, side, result = (layouts.from_vect_c(data[name]) for name in ("x", f"filter{suffix}", "z", "y"))
    x, y, z = (tensor(uid, v.shape, torch.int8, layout) for uid, v in (("x", images), ("y", result), ("z", side)))
    w = tensor("w", weights.shape, torch.int8, layout, **mark)
    alpha, beta = data["alpha"].item(), data["beta"].item()
    geometry = {"pre": data["padding"].tolist(), "stride": data["stride"].tolist(), "flip": data["flip"].item()}
    if "bias" in data:
        bias = data[f"bias{suffix}"].view(1, -1, 1, 1)
        b = tensor("b", bias.shape, torch.float32, layout, **mark)
        sums = virtual("c", result.shape, torch.int32, layout)
        added, shifted = (virtual(uid, result.shape, torch.float32, layout) for uid in "as")
        operations = [
            conv(x, w, sums, **geometry),
            pointwise("ADD", added, sums, z, alpha=alpha, alpha2=beta),
            pointwise("ADD", shifted, added, b),
            pointwise("RELU_FWD", y, shifted),
        ]
        values = {x: images, w: weights, z: side, b: bias}
    else:
        operations, values = [conv(x, w, y, alpha, beta, **geometry)], {x: images, w: weights, y: side}
    check(graph_of(any_handle, *operations), values, {y: result}, every_config=True)


@pytest.mark.parametrize("key", [key for key in POINTWISE if key not in ("x", "b")])
@pytest.mark.every_triton
def test_pointwise_matches_cudnn(any_handle, key):
    mode, *settings = key.split(",")
    attributes = {name: float(value) for name, value in (setting.split("=") for setting in settings)}
    x, b, y = (tensor(uid, [16]) for uid in "xby")
    binary = fe.PointwiseDescBuilder().set_mode(fe.PointwiseMode[mode]).build().port_count == 3
    values = {x: POINTWISE["x"]} | ({b: POINTWISE["b"]} if binary else {})
    expected = POINTWISE[key]
    if "TANH" in mode:  # cuDNN's own tanh is approximate, so its values vouch for the formula, which then judges ours
        expected = REFERENCES[mode][1](*(value.double() for value in values.values())).float()
        torch.testing.assert_close(POINTWISE[key], expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    for plan in plans_of(graph_of(any_handle, pointwise(mode, y, *values, **attributes))):
        torch.testing.assert_close(run(plan, values)[y], expected, rtol=1e-5, atol=1e-6, equal_nan=True)
