"""Depthwise convolution, and the two ways to restate a narrow one, in all three directions."""

import pytest
import torch
import torch.nn.functional as F
from support.directions import convolution
from support.graphs import assert_matches, configs_of, engine_of, plan_of, random, run, short_graph, with_knobs

import tridnn.frontend as fe
from tridnn.ops import registry, selection
from tridnn.ops.convolution.rewrites.merge_groups import merge_groups
from tridnn.ops.convolution.rewrites.rewrite import rewriting_engine
from tridnn.ops.convolution.rewrites.space_to_depth import space_to_depth

DEPTHWISE = {
    "3x3": ([2, 20, 7, 5], [20, 1, 3, 3], {"pre": [1, 1]}),
    "strided, flipped": ([2, 8, 9, 8], [8, 1, 5, 2], {"stride": [2, 3], "pre": [1, 0], "post": [3, 2], "flip": True}),
    "stride past the filter": ([1, 4, 8, 9], [4, 1, 2, 2], {"stride": [3, 1], "dilation": [1, 3], "pre": [4, 2]}),
    "1-D": ([3, 6, 40], [6, 1, 4], {"pre": [3], "post": [0]}),
}
FOLDED = {
    "stem": ([2, 3, 13, 12], [16, 3, 7, 7], {"stride": [2, 2], "pre": [3, 3]}),
    "unreached rows, flipped": ([1, 2, 12, 7], [9, 2, 4, 3], {"stride": [3, 1], "post": [0, 2], "flip": True}),
    "a row of taps that is padded": ([2, 3, 9, 10], [16, 3, 3, 3], {"pre": [1, 1], "flip": True}),
    "patches": ([2, 3, 8, 12], [24, 3, 4, 4], {"stride": [4, 4]}),
}
MERGED = {
    "groups of 8": ([1, 128, 4, 5], [128, 8, 3, 2], {"pre": [1, 1], "flip": True}),
    "tiles that hang over": ([1, 96, 4, 5], [96, 16, 2, 2], {}),
    "all of them": ([2, 12, 6, 5], [9, 4, 3, 3], {"stride": [2, 1], "pre": [1, 1]}),
}
RESTATING = {
    space_to_depth: ["folded_pixels", "folded_filter_gradient"],
    merge_groups: ["merged_groups", "merged_filter_gradient"],
}


def engine_name(handle, restate, wanted, monkeypatch):
    """The Hopper kernels cannot be interpreted, so without them the portable engines are put in their place."""
    name = RESTATING[restate][wanted == "w"]
    if handle.description.capability != 90:
        inner = {"y": registry.IMPLICIT_GEMM, "x": registry.DATA_GRADIENT, "w": registry.FILTER_GRADIENT}[wanted]
        stand_in = rewriting_engine(name, restate, inner)
        monkeypatch.setattr(selection, "ENGINES", tuple(stand_in if e.name == name else e for e in selection.ENGINES))
        monkeypatch.setattr(selection, "_ranked_choices", selection._ranked_choices.__wrapped__)
    return name


def check_engine(name, graph, values, expected, count=1):
    configs = [config for config in configs_of(graph) if config.engine_names == (name,)]
    assert configs
    for config in configs[:count]:
        for desc, actual in run(plan_of(config), values).items():
            assert_matches(actual, expected[desc], label=config.describe())
    return configs[0]


@pytest.mark.parametrize("name", DEPTHWISE)
@pytest.mark.parametrize("wanted", "yxw")
def test_depthwise(handle, wanted, name):
    check_engine("depthwise", *convolution(handle, wanted, DEPTHWISE[name], torch.float16))


@pytest.mark.parametrize("knobs", [{}, {"ahead": 2, "beside": 4, "splits": 3}], ids=["default", "unrolled"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_gradient_with_a_norms_sums(handle, stride, knobs):
    """The sums over the pixels run on from row to row. The one over the channels cannot."""
    x, w, dy = (
        torch.randint(-2, 3, shape).half().contiguous(memory_format=torch.channels_last)
        for shape in ([3, 24, 10, 14], [24, 1, 3, 3], [3, 24, 10 // stride, 14 // stride])
    )

    def layer(x, w, dy):
        dx = dy.conv_backward_data(w, x.shape, stride=stride, padding=1).where(x > 0, 0)
        return [y.output() for y in (dx, dx.sum([0, 2, 3]), (dx * x).sum([0, 2, 3]), dx.min([0, 2, 3]), dx.sum(1))]

    graph, data, outputs = short_graph(handle, layer, x, w, dy)
    dx = torch.nn.grad.conv2d_input(x.shape, w.double(), dy.double(), stride, 1, groups=24) * (x > 0)
    expected = dx, dx.sum((0, 2, 3)), (dx * x).sum((0, 2, 3)), dx.amin((0, 2, 3)), dx.sum(1)
    results = plan_of(with_knobs(engine_of(graph, "depthwise"), **knobs))(data)
    for y, exact in zip(outputs, expected, strict=True):
        assert torch.equal(results[y].double().cpu().flatten(), exact.flatten())


def depthwise_plan(graph, **knobs):
    small = {"block_columns": 2, "block_channels": 16, "ahead": 2, "splits": 1}
    return plan_of(with_knobs(engine_of(graph, "depthwise"), **small, **knobs))


@pytest.mark.parametrize("name", DEPTHWISE)
@pytest.mark.parametrize("wanted", "yxw")
def test_depthwise_with_columns_side_by_side(handle, wanted, name):
    graph, values, expected = convolution(handle, wanted, DEPTHWISE[name], torch.float16)
    for desc, actual in run(depthwise_plan(graph, beside=3), values).items():
        assert_matches(actual, expected[desc])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64], ids=str)
def test_depthwise_with_a_prologue_and_a_reduction(handle, dtype):
    x, w = random([2, 8, 6, 5], dtype), random([8, 1, 3, 3], dtype)
    exact = F.conv2d(x.double() + (dtype != torch.int8), w.double(), padding=1, groups=8).abs()

    def layer(x, w):
        y = (x if dtype == torch.int8 else x + 1).conv(w, padding=1).abs()
        return y.output(), y.sum([0, 2, 3]).output()

    graph, data, (y, total) = short_graph(handle, layer, x, w)
    results = plan_of(engine_of(graph, "depthwise").engine_configs[0])(data)
    assert_matches(results[y].cpu(), exact)
    assert_matches(results[total].cpu(), exact.sum((0, 2, 3), keepdim=True))


def test_the_largest_int8_depthwise_sums_are_exact(handle):
    x, w = (torch.full(shape, -128, dtype=torch.int8) for shape in ([1, 2, 9, 10], [2, 1, 9, 9]))
    w[1], x[0, :, 0, 0] = 127, 1
    graph, data, y = short_graph(handle, lambda x, w: x.conv(w).output(), x, w)
    found = plan_of(engine_of(graph, "depthwise").engine_configs[0])(data)[y]
    assert torch.equal(found.cpu().double(), F.conv2d(x.double(), w.double(), groups=2))


@pytest.mark.parametrize("beside", [1, 4])
@pytest.mark.parametrize("wanted", "yw")
def test_depthwise_keeps_an_infinity_to_its_own_results(handle, wanted, beside):
    graph, values, expected = convolution(handle, wanted, DEPTHWISE["3x3"], torch.float32)
    x = next(value for desc, value in values.items() if desc.id == ord("x"))
    x[1, 3, -1, -1] = float("inf")
    ((desc, actual),) = run(depthwise_plan(graph, beside=beside), values).items()
    assert (~actual.isfinite()).sum() == 4
    assert_matches(actual.where(actual.isfinite(), 0), expected[desc].where(actual.isfinite(), 0))


@pytest.mark.parametrize(
    ("restate", "shapes"),
    [(space_to_depth, shapes) for shapes in FOLDED.values()] + [(merge_groups, shapes) for shapes in MERGED.values()],
    ids=[*FOLDED, *MERGED],
)
@pytest.mark.parametrize("wanted", "yxw")
def test_restated(handle, monkeypatch, wanted, restate, shapes):
    name = engine_name(handle, restate, wanted, monkeypatch)
    layout = "nchw_odd" if shapes[2].get("flip") else "nhwc"
    config = check_engine(name, *convolution(handle, wanted, shapes, torch.float16, layout, alpha=0.5, beta=2.0))
    assert wanted == "w" or fe.NumericalNote.SPREADS_NAN in config.numerical_notes


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", "yxw")
@pytest.mark.parametrize(
    ("names", "shapes"),
    [
        (["depthwise"], ([37, 144, 29, 31], [144, 1, 3, 3], {"pre": [1, 1]})),
        (["depthwise"], ([9, 96, 57, 30], [96, 1, 5, 5], {"pre": [2, 2], "stride": [2, 2]})),
        (RESTATING[space_to_depth], ([19, 3, 225, 130], [64, 3, 7, 7], FOLDED["stem"][2])),
        (RESTATING[merge_groups], ([37, 256, 29, 31], [256, 8, 3, 3], {"pre": [1, 1]})),
    ],
    ids=["depthwise", "strided depthwise", "stem", "groups"],
)
def test_at_full_size(handle, wanted, names, shapes):
    if names != ["depthwise"] and handle.description.capability != 90:
        pytest.skip("needs a Hopper GPU")
    check_engine(names[-(wanted == "w")], *convolution(handle, wanted, shapes, torch.float16), count=2)
