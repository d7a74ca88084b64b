"""The data and filter gradients of convolution, against autograd in float64."""

import pytest
import torch
from support.directions import convolution
from support.geometries import GEOMETRIES
from support.graphs import check, check_short, operation, random, tensor

import tridnn.frontend as fe
from tridnn.ops.convolution.descriptor import Window
from tridnn.ops.convolution.portable.dgrad import phases

CASES = GEOMETRIES | {
    "rows that no tap reaches": ([2, 16, 6, 6], [16, 16, 3, 3], {"stride": [2, 2]}),
    "stride and dilation with a common factor": (
        [1, 16, 17, 14],
        [16, 16, 3, 4],
        {"stride": [4, 3], "dilation": [2, 3], "pre": [3, 2]},
    ),
    "stride past the input": ([2, 16, 2, 1], [16, 16, 1, 1], {"stride": [3, 2], "pre": [0, 1]}),
    "many pixels": ([5, 8, 19, 18], [8, 8, 2, 2], {}),
}


def check_gradient(handle, wanted, shapes, dtype, layout="nhwc", alpha=1.0, beta=0.0, spelling="d"):
    return check(*convolution(handle, wanted, shapes, dtype, layout, alpha, beta, spelling))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("wanted", "xw")
def test_geometry(any_handle, wanted, name):
    check_gradient(any_handle, wanted, CASES[name], torch.float16)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.bfloat16, "nchw"),
        (torch.float32, "nchw_odd"),
        (torch.float64, "chwn"),
        (torch.float16, "x4"),
        (torch.int8, "nhwc_gaps"),
    ],
    ids=str,
)
@pytest.mark.parametrize("wanted", "xw")
def test_types_layouts_and_the_forward_spelling(any_handle, wanted, dtype, layout):
    check_gradient(any_handle, wanted, CASES["strided, odd sizes"], dtype, layout, alpha=2**-10, beta=0.5, spelling="")


def test_a_long_sum_is_split_and_still_blends(handle):
    plans = check_gradient(handle, "w", CASES["many pixels"], torch.float16, alpha=0.5, beta=2.0)
    assert len(plans[0].launches) == 2


def test_each_tap_belongs_to_one_phase():
    found = phases(Window(size=20, taps=7, stride=3, dilation=2, pre_padding=4))
    assert sum(phase.tap_count for phase in found) == 7


def test_both_spellings_of_a_port_are_refused():
    x = tensor("x", [1, 1, 1])
    with pytest.raises(fe.BadParamError, match="set_x_desc and set_dx_desc spell one port"):
        operation("CONVOLUTION_BACKWARD_DATA", x_desc=x, dx_desc=x)


def test_the_short_way(any_handle):
    x, w = (random(shape, torch.float64).requires_grad_() for shape in ([2, 4, 7, 8], [6, 2, 3, 3]))
    y = torch.nn.functional.conv2d(x, w, None, 2, 1, 1, 2)
    dy = torch.randn_like(y)

    def gradients(x, w, dy):
        options = {"stride": 2, "padding": 1}
        return dy.conv_backward_data(w, x.shape, **options).output(), dy.conv_backward_filter(
            x, w.shape, **options
        ).output()

    check_short(any_handle, gradients, (x, w, dy), torch.autograd.grad(y, (x, w), dy))
