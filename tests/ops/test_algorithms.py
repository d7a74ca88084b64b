"""Each forward algorithm against float64 torch, within the error that docs/reference/algorithms.md gives it."""

import pytest
import torch
import torch.nn.functional as F
from support.geometries import GEOMETRIES
from support.graphs import (
    OTHER_ALGORITHMS,
    assert_matches,
    configs_of,
    conv,
    engine_of,
    graph_of,
    plan_of,
    random,
    reference_conv,
    run,
    short_graph,
    tensor,
)

import tridnn.frontend as fe

NOTE, EXACT = fe.NumericalNote, ["direct", "explicit_gemm", "precomputed_gemm"]
ALL = sorted(OTHER_ALGORITHMS)
WINOGRAD_GEOMETRIES = {
    "winograd": {"plain", "odd channels", "single pixel", "wide groups", "narrow groups", "depthwise"},
    "winograd_nonfused": {"unequal padding, flipped", "padding past the filter"},
}
WINOGRAD_GEOMETRIES["winograd_nonfused"] |= WINOGRAD_GEOMETRIES["winograd"]


def documented_error(config, dtype):
    """The most that an element may be off, as a share of the result's root mean square."""
    notes = config.numerical_notes
    if dtype == torch.float64:
        return 1e-12 if NOTE.WINOGRAD in notes else 1e-13
    if NOTE.WINOGRAD in notes and dtype != torch.float32:
        return {torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    return 2e-4 if NOTE.WINOGRAD_TILE_6x6 in notes else 2e-5


def engine_configs(graph, engine):
    """The engine's best exact config for each set of notes."""
    found = [c for c in configs_of(graph) if engine in c.engine_names and not any(x.uses_tf32 for x in c.choices)]
    return list({config.numerical_notes: config for config in reversed(found)}.values())


def problem(handle, shapes, dtype, layout="nhwc", beta=0.0):
    x_shape, w_shape, geometry = shapes
    x, w = tensor("x", x_shape, dtype, layout), tensor("w", w_shape, dtype, layout)
    values = {desc: random(desc.shape, dtype) for desc in (x, w)}
    exact = reference_conv(values[x], values[w], **geometry)
    y = tensor("y", exact.shape, torch.int32 if dtype == torch.int8 else dtype, layout)
    values[y] = random(y.shape, y.data_type.dtype)
    return graph_of(handle, conv(x, w, y, beta=beta, **geometry)), values, y, exact + beta * values[y].double()


def check_engine(engine, handle, shapes, dtype, layout="nhwc", beta=0.0):
    graph, values, y, exact = problem(handle, shapes, dtype, layout, beta)
    configs = engine_configs(graph, engine)
    for config in configs:
        actual = run(plan_of(config), values)[y]
        assert_matches(actual, exact, label=config.describe(), summation=documented_error(config, dtype))
    return configs


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("engine", ALL)
def test_geometry(handle, engine, name):
    if check_engine(engine, handle, GEOMETRIES[name], torch.float32):
        assert name in WINOGRAD_GEOMETRIES.get(engine, GEOMETRIES)
    else:
        assert engine == "fft_tiling" or name not in WINOGRAD_GEOMETRIES[engine]
        with pytest.raises(fe.NotSupportedError, match=rf"\({engine}\) does not run ConvFwd_: (it|a block) "):
            engine_of(problem(handle, GEOMETRIES[name], torch.float32)[0], engine)


@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float16, "nhwc_gaps"), (torch.bfloat16, "nchw_odd"), (torch.float64, "nchw")], ids=str
)
@pytest.mark.parametrize("engine", ALL)
def test_types_and_layouts(handle, engine, dtype, layout):
    assert check_engine(engine, handle, ([2, 8, 9, 11], [12, 8, 3, 3], {"pre": [1, 1]}), dtype, layout, beta=0.5)


@pytest.mark.parametrize("layout", ["nhwc", "x4", "x32"])
@pytest.mark.parametrize("engine", EXACT)
@pytest.mark.every_triton
def test_int8_is_exact(handle, engine, layout):
    assert check_engine(engine, handle, ([2, 32, 5, 4], [32, 32, 2, 2], {"pre": [1, 0]}), torch.int8, layout)


@pytest.mark.parametrize("engine", sorted(OTHER_ALGORITHMS - set(EXACT)))
def test_transforms_decline_integers(handle, engine):
    with pytest.raises(fe.NotSupportedError, match="cannot be exact on integers"):
        engine_of(problem(handle, GEOMETRIES["plain"], torch.int8)[0], engine)


@pytest.mark.parametrize(("engine", "taps"), [("winograd_nonfused", 5), ("fft", 15), ("fft_tiling", 15)])
def test_large_filters(handle, engine, taps):
    shapes = [1, 2, 40, 37], [3, 2, taps, taps], {"pre": [taps // 2] * 2, "flip": True}
    assert check_engine(engine, handle, shapes, torch.float32, "nchw")


@pytest.mark.parametrize("engine", sorted(OTHER_ALGORITHMS - {"precomputed_gemm"}))
@pytest.mark.every_triton
def test_prologue_epilogue_and_reduction(handle, engine):
    x, shift, w = (random(shape, torch.float32) for shape in ([2, 6, 9, 11], [1, 6, 1, 1], [10, 6, 3, 3]))
    exact = F.conv2d((x + shift).double(), w.double(), padding=1).abs()

    def layer(x, shift, w):
        return (y := (x + shift).conv(w, padding=1).abs()).output(), y.sum([0, 2, 3]).output()

    graph, data, symbols = short_graph(handle, layer, x, shift, w)
    for config in engine_configs(graph, engine):
        results = plan_of(config)(data)
        for symbol, expected in zip(symbols, (exact, exact.sum((0, 2, 3), keepdim=True)), strict=True):
            assert_matches(results[symbol].cpu(), expected, summation=documented_error(config, torch.float32))
    assert engine_configs(graph, engine)


@pytest.mark.parametrize("engine", ALL)
def test_prepared_weights(handle, engine):
    x, w = random([1, 4, 9, 10], torch.float32), random([4, 4, 3, 3], torch.float32)
    graph, data, y = short_graph(handle, lambda x, w: x.conv(w, padding=1).output(), x, w)
    (images, weights), plan = data, plan_of(config := engine_configs(graph, engine)[0])
    prepared = plan.prepare({weights: data[weights]})
    actual = prepared({images: data[images]})[y].cpu()
    assert_matches(actual, reference_conv(x, w, pre=[1, 1]), summation=documented_error(config, torch.float32))
    assert (len(prepared.launches) < len(plan.launches)) == (engine not in ("direct", "explicit_gemm"))


def test_no_algorithm_is_an_alias(handle):
    graph = problem(handle, ([2, 16, 20, 20], [16, 16, 3, 3], {}), torch.float32)[0]
    programs = [engine_configs(graph, engine)[0].program for engine in ("implicit_gemm", *ALL)]
    methods = {
        tuple((x.kernel, x.constants.get("GATHER"), x.programs) for x in program.launches) for program in programs
    }
    assert len(methods) == 8


def test_offset_tables_are_the_workspace(handle):
    graph = problem(handle, ([2, 32, 6, 6], [32, 32, 3, 3], {"pre": [1, 1]}), torch.float16)[0]
    (config,) = engine_configs(graph, "precomputed_gemm")
    entries = 4 * (2 * 6 * 6 + 32 * 3 * 3)
    assert 4 * entries <= config.workspace_size == plan_of(config).workspace_size < 2 * 4 * entries


def test_im2col_is_chunked_to_the_limit(handle):
    graph, values, y, exact = problem(handle, ([3, 16, 14, 13], [16, 16, 3, 3], {"pre": [1, 1]}), torch.float16)
    whole, chunked = (
        graph.plan(reject=lambda config: config.engine_names != ("explicit_gemm",), workspace_limit=limit)
        for limit in (None, 1 << 16)
    )
    assert chunked.workspace_size <= 1 << 16 < whole.workspace_size == 2 * 3 * 14 * 13 * 16 * 9
    assert len(chunked.launches) > len(whole.launches) == 2
    assert_matches(run(chunked, values)[y], exact)


@pytest.mark.parametrize("name", ["one by one", "one by one, strided"])
def test_a_1x1_needs_no_im2col(handle, name):
    (config,) = check_engine("explicit_gemm", handle, GEOMETRIES[name], torch.float16)
    assert config.workspace_size == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shapes", "dtype", "layout"),
    [
        (([16, 128, 28, 28], [128, 128, 3, 3], {"pre": [1, 1]}), torch.float32, "nchw"),
        (([17, 96, 29, 27], [160, 96, 3, 3], {"pre": [1, 1]}), torch.float16, "nhwc"),
        (([8, 32, 64, 64], [32, 32, 15, 15], {"pre": [7, 7]}), torch.float32, "nchw"),
    ],
    ids=["3x3 fp32", "3x3 fp16", "15x15"],
)
@pytest.mark.parametrize("engine", ["implicit_gemm", *ALL])
def test_at_full_size(handle, engine, shapes, dtype, layout):
    assert check_engine(engine, handle, shapes, dtype, layout) or ("winograd" in engine and shapes[1][2] == 15)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["fft", "fft_tiling"])
def test_the_transforms_keep_to_the_reported_memory(handle, engine):
    x, w = random([8, 32, 64, 64], torch.float32), random([32, 32, 15, 15], torch.float32)
    graph, data, y = short_graph(handle, lambda x, w: x.conv(w, padding=7).output(), x, w)
    plan = plan_of(engine_configs(graph, engine)[0])
    data[y] = plan(data)[y]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    plan(data)
    assert plan.workspace_size < torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= plan.memory
