"""The Hopper kernels' modes, each forced by its knobs. They cannot be interpreted, so this needs the GPU."""

import pytest
import torch
from directions import convolution
from geometries import GEOMETRIES
from support import assert_matches, engine_of, plan_of, run, short_graph

import tridnn.frontend as fe
from tridnn.ops.convolution.hopper.engine import require_hopper
from tridnn.ops.engine import Declined
from tridnn.ops.runtime.compiler import TRITON_VERSION

pytestmark = pytest.mark.gpu

TRANSPOSED = {"block_m": 256, "block_n": 64, "consumers": 2, "warps": 4, "transposed": 1}
UPRIGHT = {"block_m": 128, "block_n": 32, "consumers": 2, "warps": 4, "transposed": 0}
LARGE = {
    "odd": ([37, 96, 29, 31], [160, 96, 3, 3], {"pre": [1, 1]}),
    "dilated, flipped": ([9, 48, 40, 33], [64, 48, 4, 2], {"dilation": [2, 3], "pre": [5, 0], "flip": True}),
    "3-D, grouped": ([3, 128, 9, 22, 21], [128, 64, 2, 3, 3], {"pre": [1, 1, 0], "post": [0, 2, 1]}),
}
STRIDED = {
    "3x3": ([37, 96, 29, 32], [160, 96, 3, 3], {"stride": [2, 2], "pre": [1, 1]}),
    "1x1, which leaves zeros": ([37, 64, 29, 32], [128, 64, 1, 1], {"stride": [2, 2]}),
    "3-D": GEOMETRIES["3-D"],
    "odd sizes": GEOMETRIES["strided, odd sizes"],
}


@pytest.fixture(autouse=True)
def needs_hopper(handle):
    try:
        require_hopper(handle.description)
    except Declined as reason:
        pytest.skip(str(reason))


def plan_with(graph, engine, knobs):
    if knobs.get("halo") and TRITON_VERSION > (3, 6):
        pytest.skip("this Triton allows no halo")
    builder = fe.EngineConfigBuilder().set_engine(engine_of(graph, engine))
    for name, value in knobs.items():
        builder.set_knob_choice(name, value)
    return plan_of(builder.build())


def check_knobs(graph, values, expected, knobs, engine="hopper_conv"):
    plan = plan_with(graph, engine, knobs)
    for desc, actual in run(plan, values).items():
        assert_matches(actual, expected[desc], actual.dtype == torch.float32, plan.engine_config.describe())


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT], ids=["transposed", "upright"])
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("wanted", "yx")
def test_halo(handle, wanted, name, shape):
    check_knobs(*convolution(handle, wanted, LARGE[name], torch.float16), shape | {"halo": 1})


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.int8, "nhwc"), (torch.int8, "x32"), (torch.bfloat16, "nchw"), (torch.float32, "nhwc_gaps")],
    ids=str,
)
@pytest.mark.parametrize("wanted", "yx")
def test_transposed_types_and_layouts(handle, wanted, dtype, layout):
    problem = convolution(handle, wanted, LARGE["odd"], dtype, layout, alpha=2**-12, beta=1.0)
    check_knobs(*problem, TRANSPOSED | {"block_m": 128, "halo": 0})


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT], ids=["transposed", "upright"])
@pytest.mark.parametrize("channels", [64, 160])
def test_a_halo_of_vectors(handle, channels, shape):
    shapes = [21, channels, 29, 31], [96, channels, 3, 3], {"pre": [1, 1]}
    check_knobs(*convolution(handle, "y", shapes, torch.int8, "x32", 2**-12), shape | {"halo": 1, "repack": 0})


@pytest.mark.parametrize(
    ("wanted", "shapes"),
    [
        ("y", ([1, 64, 1, 4, 4], [64, 64, 3, 3, 3], {"pre": [2, 1, 1]})),
        ("x", ([8, 64, 1, 28, 28], [64, 64, 3, 3, 3], {"pre": [1, 1, 1], "stride": [2, 2, 2]})),
    ],
)
def test_vectors_with_a_depth_of_one(handle, wanted, shapes):
    check_knobs(*convolution(handle, wanted, shapes, torch.float16, "x32"), {})


@pytest.mark.parametrize("beta", [0.0, 1.0])
@pytest.mark.parametrize("name", STRIDED)
def test_strided_data_gradient(handle, name, beta):
    check_knobs(*convolution(handle, "x", STRIDED[name], torch.float16, beta=beta), UPRIGHT | {"halo": 0})


@pytest.mark.parametrize(
    ("shapes", "knobs"),
    [(shapes, {"halo": 0}) for shapes in (*LARGE.values(), *STRIDED.values())]
    + [(LARGE["odd"], {"halo": 1}), (LARGE["3-D, grouped"], {"halo": 1})]
    + [
        (
            ([16, 256, 14, 14], [320, 256, 1, 1], {}),
            {"block_m": 128, "block_n": 256, "block_pixels": 64, "warps": 8, "splits": 5},
        )
    ],
)
def test_filter_gradient(handle, shapes, knobs):
    check_knobs(*convolution(handle, "w", shapes, torch.bfloat16, beta=0.5), knobs, "hopper_filter_gradient")


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT], ids=["transposed", "upright"])
@pytest.mark.parametrize("b_is_transposed", [False, True])
def test_matmul_with_reductions(handle, b_is_transposed, shape):
    a, b = (torch.randint(-2, 3, extents).half() for extents in ([3, 1500, 520], [1, 520, 1096]))
    exact = a.double() @ b.double()

    def layer(a, b):
        return (c := a @ b).output(), c.sum([0, 1]).output(), c.max(2).output()

    graph, data, symbols = short_graph(handle, layer, a, b.mT.contiguous().mT if b_is_transposed else b)
    plan = plan_with(graph, "hopper_conv", shape)
    assert len(plan.launches) == 3  # b is read in place
    results = plan(data)
    for symbol, expected in zip(symbols, (exact, exact.sum((0, 1)), exact.amax(2)), strict=True):
        assert_matches(results[symbol].cpu(), expected.reshape(symbol.shape))
