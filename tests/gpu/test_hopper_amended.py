"""The Hopper kernel's trimmed tiles and clusters, whose instructions are amended after Triton has compiled them."""

import pytest
import torch
from support.directions import convolution
from support.graphs import short_graph
from support.hopper import LONE, SMALL, TRANSPOSED, UPRIGHT, check_knobs, plan_with

import tridnn.frontend as fe

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_hopper")]

SQUARE = UPRIGHT | {"block_n": 128}
TRIMMED = {
    "two consumers": SQUARE | {"transposed": 1, "pixels": 104},
    "tall": LONE | {"block_m": 256, "block_n": 128, "transposed": 1, "pixels": 136},
    "narrow": TRANSPOSED | {"pixels": 248},
    "wide": LONE | {"transposed": 1, "pixels": 72},
    "small": SMALL | {"transposed": 1, "pixels": 40},
}


def check_product(handle, shapes, knobs, dtype=torch.float16, reduces=False, repeats=1):
    """Whole numbers make every sum exact. A product of two matrices takes b as a linear layer stores it."""
    a, b = (torch.randint(-1, 2, shape).to(dtype) for shape in shapes)
    has_room_for_a_residual = knobs["block_m"] * knobs["block_n"] <= 128 * 128
    z = torch.randint(-99, 99, [*a.shape[:-2], a.shape[-2] if has_room_for_a_residual else 1, b.shape[-1]]).half()

    def layer(a, b, z):
        y = a @ b + z
        return [y.output(torch.float16), *([y.min(-2).output(torch.float32)] if reduces else [])]

    graph, data, symbols = short_graph(handle, layer, a, b.T.contiguous().T if b.dim() == 2 else b, z)
    plan = plan_with(graph, "hopper_conv", knobs)
    a, b, z = (tensor.double() for tensor in data.values())
    exact = a @ b + z
    for _ in range(repeats):
        results = plan(data)
        for symbol, expected in zip(symbols, (exact, exact.amin(-2, keepdim=True)), strict=False):
            assert torch.equal(results[symbol].double(), expected)
    return plan.launches[0].constants["G"]


@pytest.mark.parametrize("name", TRIMMED)
@pytest.mark.parametrize(
    "shapes", [([5003, 776], [776, 1000]), ([37, 300, 264], [37, 264, 200])], ids=["plain", "batched"]
)
def test_a_trimmed_tile(handle, shapes, name):
    G = check_product(handle, shapes, TRIMMED[name], reduces=len(shapes[0]) == 2)
    assert G.box_pixels == TRIMMED[name]["pixels"]


@pytest.mark.parametrize(("dtype", "knobs"), [(torch.int8, {}), (torch.float8_e4m3fn, {"fp8": 1})], ids=str)
def test_a_trimmed_tile_of_bytes(handle, dtype, knobs):
    knobs = knobs | SQUARE | {"block_n": 64, "transposed": 1, "pixels": 80}
    check_product(handle, ([3001, 1040], [1040, 520]), knobs, dtype)


def test_a_trimmed_tile_in_pieces(handle):
    check_product(handle, ([700, 8200], [8200, 520]), TRIMMED["two consumers"] | {"parts": 4})


def test_a_trimmed_tile_with_a_resident_filter(handle):
    assert check_product(handle, ([40001, 136], [136, 128]), TRIMMED["two consumers"]).pipeline.resident_steps


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float16, "nchw"), (torch.float32, "nhwc")], ids=str)
@pytest.mark.parametrize("wanted", "yx")
def test_a_trimmed_1x1_convolution(handle, wanted, dtype, layout):
    problem = convolution(handle, wanted, ([9, 96, 19, 22], [160, 96, 1, 1], {}), dtype, layout, beta=1.0)
    check_knobs(*problem, TRANSPOSED | {"block_m": 128, "pixels": 88})


@pytest.mark.parametrize("tile", [SQUARE, LONE, SMALL, TRIMMED["tall"]], ids=["two", "lone", "small", "trimmed"])
@pytest.mark.parametrize("rows", [130, 1100, 9000])
@pytest.mark.parametrize("knob", ["cluster_m", "cluster_n"])
def test_a_product_in_clusters(handle, knob, rows, tile):
    """Where the boxes are odd in number, the last has a partner that lies outside the result."""
    check_product(handle, ([rows, 1032], [1032, 1000]), tile | {knob: 2}, repeats=20)


@pytest.mark.parametrize("knob", ["cluster_m", "cluster_n"])
@pytest.mark.parametrize(
    ("shapes", "dtype", "knobs"),
    [
        (([3000, 1024], [1024, 7160]), torch.float16, SQUARE),
        (([3000, 1040], [1040, 512]), torch.float8_e4m3fn, LONE | {"fp8": 1}),
        (([1, 3000, 24], [1, 24, 512]), torch.bfloat16, SQUARE),
    ],
    ids=["in bands", "promoted in strips", "one step, b by rows"],
)
def test_other_products_in_clusters(handle, shapes, dtype, knobs, knob):
    check_product(handle, shapes, knobs | {knob: 2}, dtype, repeats=5)


def test_a_cluster_that_shares_x_reduces_and_takes_a_b_for_each_a(handle):
    check_product(handle, ([5003, 776], [776, 1000]), SQUARE | {"cluster_n": 2}, reduces=True)
    check_product(handle, ([37, 300, 264], [37, 264, 200]), SQUARE | {"cluster_n": 2})


def test_the_spare_box_of_a_cluster_adds_nothing_to_the_result(handle):
    problem = convolution(handle, "y", ([1, 256, 33, 35], [96, 256, 1, 1], {}), torch.float16, beta=1.0)
    check_knobs(*problem, UPRIGHT | {"block_m": 64, "cluster_m": 2})


@pytest.mark.parametrize("tile", [UPRIGHT, TRANSPOSED], ids=["upright", "transposed"])
@pytest.mark.parametrize(
    ("wanted", "geometry", "dtype", "layout", "knobs"),
    [
        ("y", {"pre": [1, 1]}, torch.float16, "nhwc", {"halo": 1}),
        ("y", {"pre": [5, 4]}, torch.float16, "nchw", {"halo": 0}),
        ("y", {"pre": [1, 1], "stride": [2, 2]}, torch.int8, "x32", {"halo": 1, "repack": 0}),
        ("y", {"pre": [1, 1], "stride": [2, 2]}, torch.int8, "x32", {"halo": 1, "repack": 0, "pairs": 1}),
        ("y", {"pre": [1, 1]}, torch.int8, "x32", {"halo": 1, "repack": 0, "width": 4}),
        ("x", {"pre": [1, 1], "stride": [2, 4]}, torch.float16, "nhwc", {"halo": 0}),
    ],
)
def test_a_convolution_in_clusters(handle, wanted, geometry, dtype, layout, knobs, tile):
    problem = convolution(handle, wanted, ([21, 128, 29, 32], [128, 128, 3, 3], geometry), dtype, layout, 2**-12, 1.0)
    check_knobs(*problem, tile | knobs | {"cluster_n": 2})


@pytest.mark.parametrize("knobs", [TRIMMED["two consumers"], SQUARE | {"cluster_m": 2}], ids=["trimmed", "clusters"])
def test_one_kernel_serves_a_bucket(handle, knobs):
    kernels = {check_product(handle, ([rows, 264], [264, 256]), knobs) for rows in (1537, 1664, 1665, 1792)}
    assert len(kernels) == 1


def test_a_refusal_names_its_cause(handle):
    graph, _, _ = convolution(handle, "y", ([8, 64, 14, 14], [96, 64, 3, 3], {}), torch.float16)
    for knobs, cause in (
        ({"cluster_n": 2}, "an even number of tiles of filters"),
        ({"cluster_m": 2}, "needs a plain product"),
        ({"cluster_m": 2, "cluster_n": 2}, "x or w, and not both"),
        ({"pixels": 104}, "only the transposed tiles of a product"),
    ):
        with pytest.raises(fe.NotSupportedError, match=cause):
            plan_with(graph, "hopper_conv", UPRIGHT | {"halo": 0} | knobs)
