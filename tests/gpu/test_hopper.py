"""The Hopper kernels' modes, each forced by its knobs. They cannot be interpreted, so this needs the GPU."""

import pytest
import torch
import torch.nn.functional as F
from support.directions import convolution
from support.geometries import GEOMETRIES
from support.graphs import assert_matches, reference_conv, short_graph
from support.hopper import LONE, SMALL, TRANSPOSED, UPRIGHT, check_knobs, plan_with

import tridnn.frontend as fe
from tridnn.layouts import to_vect_c
from tridnn.ops.program.schedule import HEADER_LENGTH, Schedule

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_hopper")]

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


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT], ids=["transposed", "upright"])
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("wanted", "yx")
def test_halo(handle, wanted, name, shape):
    check_knobs(*convolution(handle, wanted, LARGE[name], torch.float16), shape | {"halo": 1})


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float16, "nhwc"), (torch.int8, "x32")], ids=str)
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 2, 1), (7, 3, 1), (4, 2, 3), (3, 2, 2)])
def test_a_strided_halo(handle, taps, stride, dilation, dtype, layout):
    geometry = {"stride": [stride, 2], "dilation": [dilation, 1], "pre": [2, 1]}
    problem = convolution(handle, "y", ([21, 96, 49, 31], [64, 96, taps, 3], geometry), dtype, layout, 2**-12)
    check_knobs(*problem, UPRIGHT | {"halo": 1, "repack": 0})


@pytest.mark.parametrize(
    "knobs",
    [UPRIGHT | {"width": 1}, TRANSPOSED | {"width": 4}, UPRIGHT | {"consumers": 1, "warps": 8, "width": 2, "parts": 2}],
    ids=["upright", "transposed", "lone, in pieces"],
)
@pytest.mark.parametrize(
    "shapes",
    [
        ([21, 160, 29, 32], [96, 160, 3, 3], {"stride": [2, 2], "pre": [1, 1]}),
        ([5, 96, 19, 22], [64, 96, 2, 5], {"stride": [1, 2], "pre": [0, 2], "post": [1, 3], "flip": True}),
        ([40, 128, 65, 62], [128, 64, 4, 2], {"stride": [2, 2], "pre": [3, 0]}),
    ],
    ids=["3x3", "2x5, flipped", "4x2, grouped"],
)
def test_pixels_in_pairs(handle, shapes, knobs):
    if shapes[1][1] < 96:
        knobs = knobs | {"parts": 1}  # its channels take one step
    problem = convolution(handle, "y", shapes, torch.int8, "x32", 2**-12, beta=1.0)
    check_knobs(*problem, knobs | {"halo": 1, "repack": 0, "pairs": 1})


@pytest.mark.parametrize("knobs", [UPRIGHT, TRANSPOSED, UPRIGHT | {"consumers": 1, "warps": 8}], ids=["1", "2", "3"])
@pytest.mark.parametrize(("stride", "halo"), [(1, 0), (1, 1), (2, 1)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_prologue_in_the_kernel(handle, dtype, stride, halo, knobs):
    """The padding stays zero whatever the prologue makes of it, and so do the channels past the last."""
    x, w, scale, shift = (
        torch.randint(-2, 3, shape).half().contiguous(memory_format=torch.channels_last)
        for shape in ([37, 112, 29, 31], [96, 112, 3, 3], [37, 112, 1, 1], [1, 112, 1, 1])
    )

    def layer(x, w, scale, shift):
        return (x * scale + shift + 1).relu().conv(w, padding=1, stride=stride).output(torch.float16)

    graph, data, y = short_graph(handle, layer, x.to(dtype), w, scale, shift)
    plan = plan_with(graph, "hopper_conv", knobs | {"halo": halo, "repack": 0})
    assert len(plan.launches) == 1
    assert_matches(plan(data)[y].cpu(), F.conv2d((x * scale + shift + 1).relu().double(), w.double(), None, stride, 1))


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("rows", [100, 9000])
def test_a_wide_residual_through_one_buffer(handle, rows, transposed):
    a, b = (torch.randint(-2, 3, extents).half() for extents in ([rows, 776], [776, 1000]))
    z = torch.randint(-99, 99, [rows, 1000]).float()
    graph, data, y = short_graph(handle, lambda a, b, z: (a @ b + z).output(torch.float32), a, b, z)
    plan = plan_with(graph, "hopper_conv", UPRIGHT | {"block_n": 128, "transposed": transposed})
    assert_matches(plan(data)[y].cpu(), a.double() @ b.double() + z)


def test_a_product_in_bands(handle):
    a, b = (torch.randint(-2, 3, extents).half() for extents in ([3000, 1024], [1024, 7000]))
    graph, data, y = short_graph(handle, lambda a, b: (a @ b).output(), a, b)
    assert_matches(plan_with(graph, "hopper_conv", UPRIGHT | {"block_n": 128})(data)[y].cpu(), a.double() @ b.double())


@pytest.mark.parametrize("columns", [28, 30, 31])
def test_an_epilogue_along_the_pixels(handle, columns):
    x, w, z = (torch.randint(-2, 3, s).half() for s in ([21, 64, 29, columns], [96, 64, 3, 3], [21, 96, 29, columns]))
    exact = F.conv2d(x.double(), w.double(), padding=1) + z

    def layer(x, w, z):
        return (y := x.conv(w, padding=1) + z).output(), y.sum([0, 2, 3]).output()

    graph, data, (y, total) = short_graph(handle, layer, x, w, z)
    results = plan_with(graph, "hopper_conv", TRANSPOSED | {"width": 16})(data)
    assert_matches(results[y].cpu(), exact)
    assert_matches(results[total].cpu(), exact.sum((0, 2, 3), keepdim=True))


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT], ids=["transposed", "upright"])
def test_two_outputs_through_one_buffer(handle, shape):
    a, b = (torch.randint(-2, 3, extents).half() for extents in ([1, 4500, 72], [1, 72, 1096]))
    graph, data, symbols = short_graph(handle, lambda a, b: ((c := a @ b).output(), c.relu().output()), a, b)
    results, exact = plan_with(graph, "hopper_conv", shape)(data), a.double() @ b.double()
    for symbol, expected in zip(symbols, (exact, exact.relu()), strict=True):
        assert_matches(results[symbol].cpu(), expected)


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
@pytest.mark.parametrize("wide", [0, 1])
def test_filter_gradient(handle, shapes, knobs, wide):
    knobs = knobs | {"wide": wide}
    check_knobs(*convolution(handle, "w", shapes, torch.bfloat16, beta=0.5), knobs, "hopper_filter_gradient")


@pytest.mark.parametrize("knobs", [{"splits": 1}, {"splits": 3}, {"splits": 1, "parts": 4}], ids=str)
@pytest.mark.parametrize(("groups", "channels", "filters"), [(5, 24, 24), (3, 56, 104), (2, 136, 8)])
@pytest.mark.parametrize("wide", [0, 1])
def test_a_filter_gradient_whose_tiles_hang_over_its_groups(handle, groups, channels, filters, knobs, wide):
    knobs = knobs | {"wide": wide}
    shapes = [9, groups * channels, 13, 14], [groups * filters, channels, 3, 3], {"pre": [1, 1]}
    check_knobs(*convolution(handle, "w", shapes, torch.float16, beta=0.5), knobs, "hopper_filter_gradient")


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


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT], ids=["transposed", "upright"])
@pytest.mark.parametrize(
    ("batch", "rows", "dtype", "b_is_transposed", "parts"),
    [
        ([37], 300, torch.float16, False, 1),
        ([5, 7], 9, torch.bfloat16, True, 1),
        ([3], 130, torch.float16, True, 4),
        ([150], 70, torch.int8, False, 1),
    ],
)
def test_a_b_for_each_a(handle, batch, rows, dtype, b_is_transposed, parts, shape):
    a, b = (torch.randint(-2, 3, [*batch, *extents]).to(dtype) for extents in ([rows, 4112], [4112, 200]))
    scales = torch.randint(1, 4, [*batch, 1, 200]).float()

    def layer(a, b, scales):
        return (c := (a @ b) * scales).output(torch.float32), c.max(-1).output(torch.float32)

    graph, data, symbols = short_graph(handle, layer, a, b.mT.contiguous().mT if b_is_transposed else b, scales)
    results = plan_with(graph, "hopper_conv", shape | {"parts": parts})(data)
    a, b, scales = (tensor.double() for tensor in data.values())
    exact = a @ b * scales
    for symbol, expected in zip(symbols, (exact, exact.amax(-1, keepdim=True)), strict=True):
        assert torch.equal(results[symbol].double(), expected)


def test_sums_that_are_only_rounded_and_stored_one_by_one(handle):
    shapes = [2, 16, 640, 361], [16, 16, 3, 3], {"pre": [1, 1]}
    knobs = UPRIGHT | {"block_m": 256, "block_n": 16, "halo": 1, "width": 16}
    check_knobs(*convolution(handle, "y", shapes, torch.bfloat16, "nchw"), knobs)


def test_widening_where_the_tiles_have_different_taps(handle):
    x, w = (torch.randint(-2, 3, shape).double() for shape in ([128, 64, 20, 20], [64, 64, 3, 3]))
    operands = (t.contiguous(memory_format=torch.channels_last).to(torch.float8_e4m3fn) for t in (x, w))
    graph, data, y = short_graph(handle, lambda x, w: x.conv(w, padding=1).output(torch.float16), *operands)
    plan = plan_with(graph, "hopper_conv", UPRIGHT | {"halo": 1, "repack": 0})
    assert_matches(plan(data)[y].cpu(), F.conv2d(x, w, padding=1))


@pytest.mark.parametrize("halo", [0, 1])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
def test_interleaved_maps(handle, dtype, halo):
    shapes = [21, 96, 29, 31], [96, 96, 3, 3], {"pre": [1, 1]}
    problem = convolution(handle, "y", shapes, dtype, "x32", alpha=2**-12, beta=1.0)
    check_knobs(*problem, UPRIGHT | {"halo": halo, "width": 4, "repack": 0})


@pytest.mark.parametrize("shape", [TRANSPOSED, UPRIGHT, UPRIGHT | {"consumers": 1, "warps": 8}], ids=["1", "2", "3"])
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float16, "nhwc"), (torch.int8, "x32")], ids=str)
@pytest.mark.parametrize(
    ("wanted", "filters", "geometry", "halo"),
    [
        ("y", [160, 64, 1, 1], {}, 0),
        ("y", [96, 32, 3, 3], {"pre": [1, 1]}, 0),
        ("y", [64, 32, 3, 2], {"pre": [1, 1], "stride": [2, 1], "flip": True}, 1),
        ("x", [32, 64, 3, 3], {"pre": [1, 1]}, 1),
    ],
)
def test_a_resident_filter(handle, wanted, filters, geometry, halo, dtype, layout, shape):
    shapes = [40, filters[1], 64, 61], filters, geometry
    graph, values, expected = convolution(handle, wanted, shapes, dtype, layout, alpha=2**-10, beta=1.0)
    knobs = shape | {"halo": halo, "repack": 0}
    assert plan_with(graph, "hopper_conv", knobs).launches[-1].constants["G"].pipeline.resident_steps
    check_knobs(graph, values, expected, knobs)


def check_int8_prologue(handle, prologue, vectors, lanes, knobs, groups=1, taps=1):
    """`prologue` takes x and the vectors, as tensors or as symbols. It must run in the convolution's own launch."""
    channels = vectors[0].shape[1]
    shapes = [37, channels, 29, 31], [128, channels // groups, taps, taps]
    x, w = (torch.randint(-128, 128, s, dtype=torch.int8).contiguous(memory_format=torch.channels_last) for s in shapes)
    rounded = prologue(x, *vectors).round().clamp(-128, 127)
    exact = F.conv2d(rounded.double(), w.double(), padding=taps // 2, groups=groups)

    g = fe.GraphBuilder(handle)
    x = to_vect_c(x, lanes) if lanes > 1 else x
    symbols = [g.input_like(x, vectorized=lanes > 1), *map(g.input_like, (w, *vectors))]
    sums = prologue(symbols[0], *symbols[2:]).to(torch.int8).conv(symbols[1], padding=taps // 2)
    y = sums.output(lanes=1, stride=[128 * 29 * 31, 1, 128 * 31, 128])
    plan = plan_with(g.build(), "hopper_conv", knobs | {"repack": 0})
    assert len(plan.launches) == 1
    data = {symbol: t.to(handle.device) for symbol, t in zip(symbols, (x, w, *vectors), strict=True)}
    assert torch.equal(plan(data)[y].cpu().double(), exact)


@pytest.mark.parametrize("knobs", [UPRIGHT, TRANSPOSED, UPRIGHT | {"consumers": 1, "warps": 8}], ids=["1", "2", "3"])
@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (352, 1), (256, 2)])
@pytest.mark.parametrize("lanes", [1, 32])
def test_an_int8_prologue_with_vectors_fetched_ahead(handle, lanes, channels, groups, knobs):
    def prologue(x, scale, shift):
        return x * scale + shift

    vectors = [torch.randint(-8, 9, [1, channels, 1, 1]) / 4 for _ in range(2)]
    check_int8_prologue(handle, prologue, vectors, lanes, knobs | {"block_m": 128}, groups=groups)


@pytest.mark.parametrize(("block_m", "consumers", "warps"), [(64, 2, 4), (128, 1, 8), (256, 2, 4)])
@pytest.mark.parametrize(("channels", "lanes", "taps"), [(32, 1, 1), (352, 1, 1), (352, 32, 1), (128, 1, 3)])
def test_an_int8_prologue_with_a_gate_for_each_image(handle, channels, lanes, taps, block_m, consumers, warps):
    def prologue(x, scale, shift, gate):
        return (x * scale + shift) * gate

    vectors = [torch.randint(-8, 9, [images, channels, 1, 1]) / 4 for images in (1, 1, 37)]
    tile = {"block_m": block_m, "block_n": 8192 // block_m, "consumers": consumers, "warps": warps, "transposed": 0}
    check_int8_prologue(handle, prologue, vectors, lanes, tile | {"halo": int(taps > 1)}, taps=taps)


@pytest.mark.parametrize("transposed", [0, 1])
def test_four_staged_inputs_and_three_sums(handle, transposed):
    """As the gradient that reaches a residual block with two batch norms has them."""
    dy, w, *images = (
        torch.randint(-2, 3, shape).half().contiguous(memory_format=torch.channels_last)
        for shape in ([37, 64, 29, 31], [64, 160, 1, 1], *[[37, 160, 29, 31]] * 4)
    )

    def layer(dy, w, skipped, y, first, second):
        dx = (dy.conv_backward_data(w, y.shape) + skipped).where(y > 0, 0)
        return [dx.output(), *(terms.sum([0, 2, 3]).output() for terms in (dx, dx * first, dx * second))]

    graph, values, outputs = short_graph(handle, layer, dy, w, *images)
    skipped, y, first, second = (image.double() for image in images)
    dx = (F.conv_transpose2d(dy.double(), w.double()) + skipped) * (y > 0)
    expected = [dx, *(terms.sum((0, 2, 3), keepdim=True) for terms in (dx, dx * first, dx * second))]
    knobs = {"block_m": 128, "block_n": 64, "consumers": 2, "warps": 4, "transposed": transposed}
    results = plan_with(graph, "hopper_conv", knobs)(values)
    assert all(torch.equal(results[y].double().cpu(), exact) for y, exact in zip(outputs, expected, strict=True))


def is_cut(plan):
    """Whether any program's header names a helper."""
    (schedule,) = (leaf for launch in plan.launches for leaf in launch.leaves if isinstance(leaf, Schedule))
    return any(schedule.values[HEADER_LENGTH - 1 : HEADER_LENGTH * schedule.programs : HEADER_LENGTH])


@pytest.mark.parametrize(
    "shape", [TRANSPOSED, UPRIGHT, LONE | {"block_n": 128}, SMALL], ids=["transposed", "upright", "lone", "small"]
)
@pytest.mark.parametrize(
    ("wanted", "shapes", "dtype", "layout", "knobs"),
    [
        ("y", ([3, 1024, 7, 7], [200, 1024, 3, 3], {"pre": [1, 1]}), torch.float16, "nhwc", {"halo": 1, "parts": 16}),
        ("y", ([9, 1400, 9, 5], [96, 1400, 3, 3], {"pre": [2, 2]}), torch.bfloat16, "nchw", {"halo": 0, "parts": 5}),
        ("y", ([11, 1024, 7, 6], [256, 1024, 3, 3], {"pre": [1, 1]}), torch.int8, "x32", {"halo": 0, "parts": 8}),
        ("x", ([2, 64, 9, 8], [4096, 64, 3, 1], {"stride": [2, 2]}), torch.float16, "nhwc", {"halo": 0, "parts": 7}),
    ],
)
def test_sums_in_pieces(handle, wanted, shapes, dtype, layout, knobs, shape):
    graph, values, expected = convolution(handle, wanted, shapes, dtype, layout, alpha=2**-12, beta=1.0)
    assert is_cut(plan_with(graph, "hopper_conv", shape | knobs))
    check_knobs(graph, values, expected, shape | knobs)


@pytest.mark.parametrize("shape", [UPRIGHT | {"block_n": 128}, LONE | {"block_n": 64}], ids=["two", "lone"])
@pytest.mark.parametrize("residual", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [100, 1200, 2500, 5300])
def test_pieces_beside_whole_tiles_need_no_clean_workspace(handle, rows, residual, shape):
    """The same workspace serves again and again, with other data, and is never zeroed."""
    a, b = (torch.randint(-1, 2, extents).half() for extents in ([rows, 8200], [8200, 1000]))
    z = torch.randint(-99, 99, [rows, 1000]).to(residual)

    def layer(a, b, z):
        return (y := (a @ b + z).to(residual)).output(residual), y.max(0).output()

    graph, data, (y, largest) = short_graph(handle, layer, a, b, z)
    plan = plan_with(graph, "hopper_conv", shape | {"parts": 16})
    assert is_cut(plan)
    workspace = torch.randint(256, [plan.workspace_size], dtype=torch.uint8, device=handle.device)
    a, b, z = data.values()
    for _ in range(20):
        results, exact = plan(data, workspace), a.random_(-1, 2).double() @ b.double() + z
        assert torch.equal(plan(data, workspace)[y].double(), exact)
        assert torch.equal(plan(data, workspace)[largest].flatten().double(), exact.amax(0))
        assert not torch.equal(results[y].double(), exact)


@pytest.mark.parametrize(
    ("shapes", "knobs"),
    [
        (([4, 320, 40, 41], [320, 320, 3, 3], {"pre": [1, 1]}), {"halo": 1, "block_m": 64, "block_n": 64, "warps": 4}),
        (([10, 200, 28, 28], [264, 200, 1, 1], {}), {"halo": 0, "block_m": 128, "block_n": 128, "warps": 8}),
        (LARGE["dilated, flipped"], {"halo": 0, "block_m": 64, "block_n": 32, "warps": 4}),
    ],
)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("parts", [1, 13])
def test_a_filter_gradient_in_one_launch(handle, parts, layout, shapes, knobs):
    graph, values, expected = convolution(handle, "w", shapes, torch.bfloat16, layout, beta=0.5)
    knobs = knobs | {"splits": 1, "parts": parts}
    assert is_cut(plan_with(graph, "hopper_filter_gradient", knobs)) == (parts > 1)
    check_knobs(graph, values, expected, knobs, "hopper_filter_gradient")


@pytest.mark.parametrize(("dtype", "block_n"), [(torch.float16, 256), (torch.float32, 128)], ids=str)
@pytest.mark.parametrize("columns", [1000, 1096])
def test_an_output_in_halves(handle, columns, dtype, block_n):
    a, b = (torch.randint(-1, 2, extents).half() for extents in ([9000, 2056], [2056, columns]))
    graph, data, y = short_graph(handle, lambda a, b: (a @ b).output(dtype), a, b)
    plan = plan_with(graph, "hopper_conv", LONE | {"block_n": block_n})
    assert plan.launches[-1].constants["G"].buffers.in_halves
    a, b = data.values()
    assert torch.equal(plan(data)[y].double(), a.double() @ b.double())


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize("shape", [UPRIGHT, TRANSPOSED | {"block_m": 128}, LONE | {"block_n": 128}], ids="123")
@pytest.mark.parametrize(("x_type", "w_type"), [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)], ids=str)
@pytest.mark.parametrize(("channels", "knobs"), [(32, {"halo": 0}), (128, {"halo": 1}), (400, {"halo": 1, "parts": 2})])
def test_the_fp8_instructions(handle, channels, knobs, x_type, w_type, shape):
    """Small whole numbers are summed exactly. The second layer has a resident filter, and the first no promotion."""
    x, w = (torch.randint(-2, 3, s).double() for s in ([40, channels, 29, 31], [96, channels, 3, 3]))
    operands = (t.contiguous(memory_format=torch.channels_last).to(dtype) for t, dtype in ((x, x_type), (w, w_type)))
    graph, data, y = short_graph(handle, lambda x, w: x.conv(w, padding=1).output(torch.float16), *operands)
    plan = plan_with(graph, "hopper_conv", shape | knobs | {"fp8": 1})
    assert fe.NumericalNote.REDUCED_PRECISION_REDUCTION in plan.numerical_notes
    assert_matches(plan(data)[y].cpu(), reference_conv(x, w, pre=[1, 1]))


@pytest.mark.parametrize(("x_type", "w_type"), [(E4M3, E4M3), (E5M2, E4M3)], ids=str)
@pytest.mark.parametrize(("images", "channels", "parts"), [(40, 64, 1), (40, 400, 1), (3, 1040, 3)])
def test_fp8_sums_promoted_in_strips(handle, images, channels, parts, x_type, w_type):
    x, w = (torch.randint(-2, 3, s).double() for s in ([images, channels, 15, 13], [328, channels, 3, 3]))
    operands = (t.contiguous(memory_format=torch.channels_last).to(dtype) for t, dtype in ((x, x_type), (w, w_type)))
    bias = torch.randint(-9, 9, [1, 328, 1, 1]).float()
    graph, data, y = short_graph(
        handle, lambda x, w, bias: (x.conv(w, padding=2) + bias).output(torch.float16), *operands, bias
    )
    plan = plan_with(graph, "hopper_conv", LONE | {"block_n": 256, "halo": 0, "parts": parts, "fp8": 1})
    assert plan.launches[-1].constants["G"].promotes_in_strips
    assert_matches(plan(data)[y].cpu(), reference_conv(x, w, pre=[2, 2]) + bias)


@pytest.mark.parametrize("block_n", [128, 256])
@pytest.mark.parametrize("depth", [1024, 4096, 65536])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_the_error_of_fp8_sums_does_not_grow_with_their_length(handle, draw, depth, block_n, record_property):
    a, b = draw(256, depth).to(E4M3), draw(256, depth).to(E4M3).T
    graph, data, y = short_graph(handle, lambda a, b: (a @ b).output(torch.float16), a, b)
    plan = plan_with(graph, "hopper_conv", LONE | {"block_n": block_n, "parts": 1, "fp8": 1})
    a, b = (operand.double() for operand in data.values())
    error = ((plan(data)[y] - a @ b).abs() / (a.abs() @ b.abs())).max().item()
    record_property("error", error)
    assert error < 2**-7
