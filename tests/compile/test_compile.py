"""Each engine compiles for the GPUs that it claims, fits their shared memory and uses their tensor cores.

None of this needs a GPU. It runs in a second process, because one that interprets cannot compile.
"""

import os
import re
from unittest import mock

import pytest
import torch
import triton
from support.compiling import machine_code, new_process, parameter_sizes, unwritten_addends
from support.directions import convolution
from support.graphs import OTHER_ALGORITHMS, conv, conv_desc, operation, pointwise, tensor, virtual
from support.pointwise_references import REFERENCES

import tridnn.frontend as fe
from tridnn.ops import selection
from tridnn.ops.ir.graph import Graph
from tridnn.ops.passes.partition import partition
from tridnn.ops.program import device, tritons
from tridnn.ops.program.launch import Immediate, TensorMap
from tridnn.ops.registry import ENGINES
from tridnn.ops.runtime import compiler

needs_known_triton = pytest.mark.skipif(not tritons.installed(), reason="the Hopper engine declines")


@pytest.fixture
def compiled(compiler_process):
    """Gives the binaries of a graph, for each config of an engine that `wanted` selects."""
    return lambda *arguments, **options: compiler_process.submit(compile_graph, *arguments, **options).result()


def on_tensor_cores(ptx):
    return any(name in ptx for name in ("mma.sync", "wgmma.mma_async", "tcgen05.mma"))


def compile_graph(operations, gpu, engine, wanted=slice(1), tf32=False):
    (group,) = partition(Graph.of(operations))
    choices = [c for c in selection.survey(group, gpu).choices if c.engine.name == engine and c.uses_tf32 == tf32]
    assert choices, selection.survey(group, gpu).declined
    programs = [selection.program_for([group], [choice], gpu) for choice in choices[wanted]]
    return [[checked(launch, gpu) for launch in program.launches] for program in programs]


def checked(launch, gpu):
    """The launcher lays out the parameters itself: a tensor map, then its extents and strides. Triton adds two."""
    binary = compiler.compile_launch(launch, gpu)
    expected = []
    for leaf in launch.leaves:
        if isinstance(leaf, TensorMap):
            expected += [128, *[4] * len(leaf.shape), *[8] * len(leaf.shape)]
        else:
            expected.append(4 if isinstance(leaf, Immediate) else 8)
    assert parameter_sizes(binary.ptx) == [*expected, 8, 8]
    for products in (
        re.findall(r"wgmma\.fence(.*?)wgmma\.commit_group", binary.ptx, re.DOTALL) * launch.kernel.is_gluon()
    ):
        sums = set(re.findall(r"%r\d+", " ".join(re.findall(r"mma_async\S* \{([^}]*)\}", products))))
        assert sums.isdisjoint(re.findall(r"mov\.\w+\s+(%r\d+),", products)), "sums are written after their fence"
    if "wgmma" in binary.ptx:
        assert not early_reads(binary), "sums are read before the wait for them"
    return binary


def early_reads(binary):
    """The machine instructions that touch a sum while the tensor cores may still be writing it."""
    busy, found = set(), []
    for instruction in machine_code(binary):
        if product := re.search(r"GMMA\.64x(\d+)x\S+ R(\d+)", instruction):
            busy.update(range(int(product[2]), int(product[2]) + int(product[1]) // 2))
        elif "DEPBAR.LE gsb0, 0x0" in instruction:
            busy.clear()
        elif busy.intersection(map(int, re.findall(r"\bR(\d+)", instruction))):
            found.append(instruction)
    return found


def layer(dtype, layout="nhwc", x_shape=(32, 128, 28, 28), w_shape=(128, 128, 3, 3), **geometry):
    """Convolution, residual, bias and ReLU."""
    mark = {"reorder_type": fe.TensorReordering.INT8x32} if layout == "x32" else {}
    geometry = geometry or {"pre": [extent // 2 for extent in w_shape[2:]]}
    shape = list(
        torch.convolution(
            torch.empty(x_shape, device="meta"),
            torch.empty(w_shape, device="meta"),
            None,
            geometry.get("stride", [1]),
            geometry["pre"],
            [1],
            False,
            [0],
            x_shape[1] // w_shape[1],
        ).shape
    )
    x, w = tensor("x", x_shape, dtype, layout), tensor("w", w_shape, dtype, layout, **mark)
    z, y = tensor("z", shape, dtype, layout), tensor("y", shape, dtype, layout)
    bias = tensor("b", [1, shape[1], *[1] * (len(shape) - 2)], **mark)
    c, added, shifted = (virtual(uid, shape) for uid in range(3))
    return [
        conv(x, w, c, **geometry),
        pointwise("ADD", added, c, z),
        pointwise("ADD", shifted, added, bias),
        pointwise("RELU_FWD", y, shifted),
    ]


@pytest.mark.parametrize("gpu", [device.A100, device.H100, device.B200], ids=["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("dtype", "layout", "tf32"),
    [
        (torch.float16, "nhwc", False),
        (torch.bfloat16, "nchw", False),
        (torch.int8, "x32", False),
        (torch.int8, "x4", False),
        (torch.float32, "nhwc", True),
        (torch.float32, "nchw", False),
        (torch.float64, "nhwc", False),
    ],
    ids=str,
)
def test_implicit_gemm(compiled, gpu, dtype, layout, tf32):
    ((*_, binary),) = compiled(layer(dtype, layout), gpu, "implicit_gemm", tf32=tf32)
    assert binary.shared_bytes <= gpu.shared_bytes
    if dtype != torch.float64:
        assert on_tensor_cores(binary.ptx) == (tf32 or dtype != torch.float32)
    if layout in ("nhwc", "x32"):
        assert "cp.async" in binary.ptx


@needs_known_triton
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float16, "nhwc"), (torch.int8, "nhwc"), (torch.int8, "x32")], ids=str
)
def test_hopper_configs(compiled, dtype, layout):
    for *_, binary in compiled(layer(dtype, layout), device.H100, "hopper_conv", slice(None, None, 2)):
        assert binary.shared_bytes <= device.H100.shared_bytes
        assert "wgmma.mma_async" in binary.ptx
        assert "cp.async.bulk.tensor.5d.global.shared" in binary.ptx  # the output leaves by TMA


def halo_binaries(operations):
    (group,) = partition(Graph.of(operations))
    best = next(c for c in selection.survey(group, device.H100).choices if getattr(c.config, "halo", 0))
    return [checked(launch, device.H100) for launch in selection.program_for([group], [best], device.H100).launches]


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize(
    "operations",
    [
        layer(torch.float16),
        layer(torch.int8, "x32"),
        layer(torch.int8, "nhwc", (128, 256, 28, 28), (256, 256, 3, 3), stride=[2, 2], pre=[1, 1]),
    ],
    ids=["fp16", "x32", "strided"],
)
def test_the_halo_has_no_fence_in_its_main_loop(compiler_process, operations):
    *_, binary = compiler_process.submit(halo_binaries, operations).result()
    loops = [block for block in re.split(r"^\$L__BB", binary.ptx, flags=re.MULTILINE) if "wgmma.mma_async" in block]
    assert loops
    assert not any("fence.proxy" in block for block in loops)


@needs_known_triton
@pytest.mark.parametrize(
    "operations",
    [
        layer(torch.bfloat16, "nchw"),
        layer(torch.int8, "x4"),
        layer(torch.float16, "nhwc", (2, 3, 33, 35), (20, 3, 7, 7), stride=[2, 3], pre=[3, 1]),
        layer(torch.float16, "nhwc", (2, 128, 5, 9, 9), (256, 64, 3, 3, 3)),
        layer(torch.int8, "x32", (2, 64, 100), (64, 64, 1)),
        layer(torch.int8, "nhwc", (64, 32, 28, 28), (128, 32, 1, 1)),
        layer(torch.int8, "nhwc", (128, 256, 28, 28), (256, 256, 3, 3), stride=[2, 2], pre=[1, 1]),
    ],
    ids=["nchw", "x4", "stem", "grouped 3-D", "1-D", "one step", "strided"],
)
def test_hopper_beyond_the_plain_case(compiled, operations):
    ((*_, binary),) = compiled(operations, device.H100, "hopper_conv")
    assert "wgmma.mma_async" in binary.ptx


def with_knobs(operations, name, knobs):
    (group,) = partition(Graph.of(operations))
    choice = selection.choice_with(next(e for e in ENGINES if e.name == name), knobs, group, device.H100)
    launch = selection.program_for([group], [choice], device.H100).launches[-1]
    return checked(launch, device.H100), launch.constants["G"]


def matmul(M, K, N, a_type=torch.float16, b_type=torch.float16):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    a, b = torch.empty(M, K, dtype=a_type, device="meta"), torch.empty(N, K, dtype=b_type, device="meta").T
    (g.input_like(a) @ g.input_like(b)).output(torch.half)
    return g.build().ops


def tile(block_m, block_n, consumers, **knobs):
    return {"block_m": block_m, "block_n": block_n, "consumers": consumers, "warps": 8 // consumers} | knobs


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("operations", "knobs", "in_halves"),
    [
        (matmul(1200, 8192, 1024), tile(128, 256, 1, transposed=0, parts=3), True),
        (matmul(1200, 8192, 1024), tile(128, 128, 2, transposed=0, parts=3), True),
        (layer(torch.int8, "x32", (4, 1024, 7, 7), (256, 1024, 3, 3)), tile(128, 64, 2, transposed=1, parts=8), False),
    ],
    ids=["lone", "two", "x32"],
)
def test_hopper_passes_pieces_in_whole_vectors(compiler_process, operations, knobs, in_halves):
    binary, G = compiler_process.submit(with_knobs, operations, "hopper_conv", knobs).result()
    assert G.buffers.in_halves == in_halves
    assert re.search(r"st\.global\S*\.v4\.b32", binary.ptx)
    assert re.search(r"atom\.global\S*\.release\S*\.exch", binary.ptx)
    assert "ld.acquire.gpu" in binary.ptx


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize("knobs", [tile(128, 128, 2, transposed=0), tile(256, 64, 2, transposed=1)], ids=str)
def test_pairs_of_pixels_take_two_loads_for_three_columns_of_taps(compiler_process, knobs):
    operations = layer(torch.int8, "x32", (64, 256, 28, 28), (256, 256, 3, 3), stride=[2, 2], pre=[1, 1])
    knobs = knobs | {"halo": 1, "repack": 0, "pairs": 1}
    binary, G = compiler_process.submit(with_knobs, operations, "hopper_conv", knobs).result()
    assert {load.column for load in G.pipeline.loads} == {0, 1}
    assert binary.shared_bytes <= device.H100.shared_bytes


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize(
    "knobs",
    [tile(128, 128, 2, pixels=104, cluster_n=2), tile(256, 128, 1, pixels=144, cluster_m=2)],
    ids=["sharing x", "sharing w"],
)
def test_amendments_reach_the_machine_code(compiler_process, knobs):
    knobs = knobs | {"transposed": 1}
    binary, _ = compiler_process.submit(with_knobs, matmul(1576, 1024, 3072), "hopper_conv", knobs).result()
    code = " ".join(machine_code(binary))
    assert set(re.findall(r"GMMA\.64x(\d+)", code)) == {str(knobs["pixels"])}
    assert re.findall(r"UTMALDG\.(\d)D\.MULTICAST", code) == ["5" if "cluster_n" in knobs else "3"]
    assert (code.count("UCGABAR_ARV"), code.count("UCGABAR_WAIT")) == (2, 1)
    assert ".reqnctapercluster 2" in binary.header
    assert "%clusterid" not in binary.ptx  # which would give a cluster's programs one number


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize("knobs", [{"splits": 1}, {"splits": 1, "parts": 4}], ids=["whole", "in pieces"])
def test_a_filter_gradient_without_splits_is_one_launch(compiler_process, knobs):
    shapes = [4, 320, 40, 40], [320, 320, 3, 3], {"pre": [1, 1]}
    graph, _, _ = convolution(fe.Handle.for_target("h100"), "w", shapes, torch.float16)
    binary, _ = compiler_process.submit(with_knobs, graph.ops, "hopper_filter_gradient", knobs).result()
    assert binary.name.startswith("hopper_wgrad")


@needs_known_triton
@pytest.mark.parametrize("block_n", [16, 32])
def test_a_filter_gradient_whose_three_stages_nearly_fill_shared_memory(compiler_process, block_n):
    graph, _, _ = convolution(fe.Handle.for_target("h100"), "w", ([16, 32, 28, 28], [256, 32, 1, 1], {}), torch.float16)
    knobs = {"block_m": 256, "block_n": block_n, "block_pixels": 128, "warps": 8, "splits": 1}
    binary, G = compiler_process.submit(with_knobs, graph.ops, "hopper_filter_gradient", knobs).result()
    assert G.pipeline.stages == 3
    assert binary.shared_bytes <= device.H100.shared_bytes


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize(("K", "block_n", "steps"), [(384, 128, 0), (4096, 128, 3), (4096, 256, 1)])
def test_hopper_multiplies_two_fp8_types_as_they_are(compiler_process, K, block_n, steps):
    operations = matmul(4096, K, 4096, torch.float8_e5m2, torch.float8_e4m3fn)
    binary, G = compiler_process.submit(
        with_knobs, operations, "hopper_conv", tile(128, block_n, 1, transposed=0, fp8=1)
    ).result()
    assert G.promotion_steps == steps
    assert "m64n128k32.f32.e5m2.e4m3" in binary.ptx


def batched_matmul(a_shape, b_shape):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    (g.input(a_shape, torch.half) @ g.input(b_shape, torch.half)).output(torch.half)
    return g.build()


@needs_known_triton
@pytest.mark.every_triton
def test_a_box_of_a_batched_matmul_keeps_to_one_b(compiler_process):
    operations = batched_matmul([6, 50, 20, 512], [6, 50, 512, 256]).ops
    _, G = compiler_process.submit(with_knobs, operations, "hopper_conv", tile(128, 128, 2, transposed=0)).result()
    assert (G.w_per_image, G.n.box, G.w.box, G.pipeline.resident_steps) == (True, 1, 20, 0)


@needs_known_triton
def test_hopper_declines_batches_that_broadcast():
    explanation = batched_matmul([6, 1, 64, 512], [1, 5, 512, 256]).plan().explain()
    assert "it takes one b in all, or one for each a" in explanation


@pytest.mark.parametrize(("a_batch", "b_batch"), [([8, 4], [1, 1]), ([1, 1], [8, 4]), ([8, 4], [8, 1])], ids=str)
def test_an_expanded_operand_of_a_batched_matmul_is_read_in_place(a_batch, b_batch):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    a, b = (g.input([*batch, 2048, 2048], torch.half).expand([8, 4, 2048, 2048]) for batch in (a_batch, b_batch))
    (a @ b).output(torch.half)
    assert g.build().config().memory == 0


@needs_known_triton
@pytest.mark.parametrize(
    ("wanted", "name", "knobs"),
    [("y", "hopper_conv", {"consumers": 2, "warps": 4}), ("w", "hopper_filter_gradient", {"halo": 1, "splits": 2})],
)
def test_sums_are_cut_only_if_the_knobs_that_are_set_say_so(wanted, name, knobs):
    shapes = ([1, 2048, 7, 7], [512, 2048, 3, 3]) if wanted == "y" else ([32, 192, 8, 8], [640, 192, 5, 5])
    graph, _, _ = convolution(fe.Handle.for_target("h100"), wanted, (*shapes, {"pre": [2, 2]}), torch.float16)
    (group,), engine = graph.groups, next(each for each in ENGINES if each.name == name)
    assert any(getattr(choice.config, "parts", 1) > 1 for choice in selection.survey(group, device.H100).choices)
    assert selection.choice_with(engine, knobs, group, device.H100).config.parts == 1


@needs_known_triton
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.every_triton
def test_hopper_runs_a_prologue_in_its_own_launch(compiled, dtype):
    shape, half = [128, 256, 28, 28], torch.float16
    x, scale = tensor("x", shape, dtype, "nhwc"), tensor("s", [1, 256, 1, 1], half)
    w, y = tensor("w", [256, 256, 1, 1], half, "nhwc"), tensor("y", shape, half, "nhwc")
    scaled = virtual("v", shape, layout="nhwc")
    ((binary,),) = compiled([pointwise("MUL", scaled, x, scale), conv(scaled, w, y)], device.H100, "hopper_conv")
    assert binary.threads == 512


@needs_known_triton
@pytest.mark.every_triton
def test_hopper_waits_for_sums_that_it_only_rounds(compiled):
    """`checked` reads the machine code."""
    x, y = (tensor(uid, [1, 16, 640, 361], torch.bfloat16) for uid in "xy")
    operations = [conv(x, tensor("w", [16, 16, 3, 3], torch.bfloat16), y, pre=[1, 1])]
    for *_, binary in compiled(operations, device.H100, "hopper_conv", slice(2)):
        assert "wgmma.mma_async" in binary.ptx


@needs_known_triton
@pytest.mark.every_triton
def test_hopper_reads_every_sum_that_it_negates(compiled):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    a, b, z = (g.input(dim, torch.half) for dim in ([3, 10, 32], [1, 32, 64], [3, 10, 64]))
    (y := (-(a @ b) * z).erf()).output(torch.half)
    y.reduce(fe.ReductionMode.AMAX, [-1]).output()
    for binary, _ in compiled(g.build().ops, device.H100, "hopper_conv", slice(2)):
        before, after = "\n".join(machine_code(binary)).rsplit("DEPBAR.LE gsb0, 0x0", 1)
        width, first = map(int, re.findall(r"GMMA\.64x(\d+)x\S+ R(\d+)", before)[-1])
        for register in range(first, first + width // 2):
            first_use = re.search(rf".*\bR{register}\b.*", after)[0]
            assert re.search(rf",.*\bR{register}\b", first_use), first_use


@pytest.mark.parametrize("wanted", "yw")
def test_depthwise_with_one_row_of_taps_and_one_column_a_thread(compiled, wanted):
    graph, _, _ = convolution(fe.Handle(), wanted, ([3, 6, 4], [6, 1, 4], {}), torch.float16)
    ((*_, binary),) = compiled(graph.ops, device.H100, "depthwise")
    assert binary.cubin


@pytest.mark.parametrize(
    ("engine", "dtype"),
    [
        *(("pointwise", dtype) for dtype in (torch.float32, torch.float64, torch.int32)),
        pytest.param("hopper_conv", torch.float32, marks=needs_known_triton),
    ],
    ids=str,
)
@pytest.mark.every_triton
def test_every_pointwise_mode(compiled, engine, dtype):
    shape = [1, 16, 4, 4]
    x, b = tensor("x", shape, torch.float16, "nhwc"), tensor("b", [1, 16, 1, 1], torch.int8)
    operations, last = [], x
    if engine == "hopper_conv":
        operations.append(conv(x, tensor("w", [16, 16, 1, 1], torch.float16), last := virtual("c", shape)))
    results = [torch.float32, torch.bfloat16, torch.int8, torch.float16, torch.int64, torch.uint8, torch.float8_e4m3fn]
    for uid, (mode, (arity, _)) in enumerate(REFERENCES.items()):
        y = tensor(uid, shape, results[uid % len(results)], "nhwc", virtual=uid < 49 and uid % 8 > 0)
        operations.append(pointwise(mode, y, *[last, b, x][:arity], compute_type=dtype, axis=2))
        last = y
    ((binary,),) = compiled(operations, device.H100, engine)
    assert binary.cubin


@needs_known_triton
@pytest.mark.parametrize(
    ("engine", "wanted", "shapes"),
    [
        ("hopper_conv", "x", ([8, 64, 15, 14], [128, 64, 3, 3], {"stride": [2, 2]})),
        ("hopper_filter_gradient", "w", ([8, 64, 16, 16], [64, 64, 3, 3], {"pre": [1, 1]})),
        ("folded_pixels", "x", ([2, 3, 32, 32], [64, 3, 7, 7], {"stride": [2, 2]})),
        ("merged_filter_gradient", "w", ([2, 128, 8, 8], [128, 4, 3, 3], {})),
    ],
    ids=["data gradient", "filter gradient", "folded", "merged"],
)
@pytest.mark.every_triton
def test_hopper_gradients(compiled, engine, wanted, shapes):
    graph, *_ = convolution(fe.Handle("cpu"), wanted, shapes, torch.float16)
    (binaries,) = compiled(graph.ops, device.H100, engine)
    assert any("wgmma.mma_async" in binary.ptx for binary in binaries)


@needs_known_triton
def test_hopper_multiplies_floats_as_tf32_only(compiled):
    ((binary,),) = compiled(layer(torch.float32), device.H100, "hopper_conv", tf32=True)
    assert ".tf32.tf32" in binary.ptx
    (group,) = partition(Graph.of(layer(torch.float32)))
    assert all(c.uses_tf32 for c in selection.survey(group, device.H100).choices if not c.engine.portable)


@pytest.mark.parametrize(("gpu", "wanted"), [(device.A100, "y"), (device.H100, "w"), (device.B200, "x")], ids=str)
@pytest.mark.every_triton
def test_depthwise(compiled, gpu, wanted):
    graph, *_ = convolution(fe.Handle("cpu"), wanted, ([4, 64, 14, 14], [64, 1, 3, 3], {"stride": [2, 2]}), torch.half)
    (binaries,) = compiled(graph.ops, gpu, "depthwise")
    assert any(binary.name.startswith("depthwise") and "fma.rn.f32" in binary.ptx for binary in binaries)


FAR_APART = conv(
    *(tensor(uid, [64, 64, size], torch.half, "nhwc") for uid, size in (("x", 28), ("w", 2), ("y", 28))),
    dilation=[2**30],
    pre=[2**30],
    post=[0],
)


@pytest.mark.parametrize(
    ("gpu", "operations", "reason"),
    [
        (device.A100, layer(torch.float16), r"compute capability 9\.0, and NVIDIA A100 has 8\.0"),
        (device.B200, layer(torch.float16), r"compute capability 9\.0"),
        pytest.param(device.H100, layer(torch.float64), "not DOUBLE", marks=needs_known_triton),
        pytest.param(device.H100, [FAR_APART], "reach in 32 bits", marks=needs_known_triton),
        pytest.param(
            device.H100, layer(torch.float16, stride=[9, 1], pre=[0, 0]), "stride is 9", marks=needs_known_triton
        ),
        pytest.param(
            device.H100, layer(torch.float16, w_shape=(128, 1, 3, 3)), "groups of 1 ", marks=needs_known_triton
        ),
    ],
)
def test_the_hopper_engine_declines_with_a_reason(gpu, operations, reason):
    (group,) = partition(Graph.of(operations))
    found = selection.survey(group, gpu)
    assert "implicit_gemm" in {choice.engine.name for choice in found.choices}
    assert re.search(reason, found.declined["hopper_conv"])


@pytest.mark.parametrize(
    ("gpu", "dtype", "layout"),
    [
        (device.A100, torch.bfloat16, "nhwc"),
        pytest.param(device.H100, torch.float32, "nchw", marks=pytest.mark.every_triton),
        (device.B200, torch.float16, "nhwc"),
    ],
    ids=["sm_80", "sm_90", "sm_100"],
)
@pytest.mark.parametrize("engine", sorted(OTHER_ALGORITHMS))
def test_the_other_algorithms(compiled, gpu, dtype, layout, engine):
    (binaries,) = compiled(layer(dtype, layout, (4, 64, 28, 28), (64, 64, 3, 3)), gpu, engine)
    multiplies_matrices = dtype != torch.float32 and engine not in ("direct", "fft", "fft_tiling")
    assert any(on_tensor_cores(binary.ptx) for binary in binaries) == multiplies_matrices


@pytest.mark.parametrize("gpu", [device.A100, device.H100], ids=["sm_80", "sm_90"])
@pytest.mark.every_triton
def test_narrow_operands_multiplied_as_doubles(compiled, gpu):
    x, w, y = tensor("x", [2, 16, 8], torch.half), tensor("w", [16, 16, 3], torch.half), tensor("y", [2, 16, 6])
    product = operation("CONVOLUTION_FORWARD", x_desc=x, w_desc=w, y_desc=y, c_desc=conv_desc(torch.float64))
    ((binary,),) = compiled([product], gpu, "implicit_gemm")
    assert ".f64.f64" in binary.ptx


@pytest.mark.every_triton
def test_a_single_element_rounded_to_int8(compiled):
    ((binary,),) = compiled(
        [pointwise("NEG", tensor("y", [1], torch.int8), tensor("x", [1]))], device.H100, "pointwise"
    )
    assert binary.cubin


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [(device.A100, torch.float8_e5m2), (device.A100, torch.bfloat16), (device.H100, torch.float8_e5m2)],
    ids=["sm_80-e5m2", "sm_80-bf16", "sm_90-e5m2"],
)
def test_a_narrow_result_that_is_used_again(gpu, dtype):
    """In a new process, since Triton keeps the FP8 conversions of the first GPU that it compiled one for."""
    x, narrow = tensor("x", [4096], torch.float16), tensor("n", [4096], dtype)
    operations = [pointwise("MUL", narrow, x, x), pointwise("ADD", tensor("y", [4096]), narrow, x)]
    with new_process() as pool:
        ((binary,),) = pool.submit(compile_graph, operations, gpu, "pointwise").result()
    assert (".reg .b16 a, b" in binary.ptx) == (gpu is device.H100 or dtype == torch.bfloat16)


def compile_without_a_cache(folder):
    (folder / "file").touch()
    places = {"TRITON_CACHE_DIR": str(folder / "file"), "TRIDNN_CACHE_DIR": str(folder / "file")}
    with mock.patch.dict(os.environ, places), triton.knobs.cache.scope():
        return compile_graph([pointwise("NEG", tensor("y", [977]), tensor("x", [977]))], device.A100, "pointwise")


def test_compiling_needs_no_writable_cache(compiler_process, tmp_path):
    ((binary,),) = compiler_process.submit(compile_without_a_cache, tmp_path).result()
    assert binary.cubin


def gradients(g, dtype):
    x, w, dy = g.input([8, 64, 15, 14], dtype), g.input([32, 64, 3, 3], dtype), g.input([8, 32, 8, 7], dtype)
    dx = x.relu_backward((dy * 2).conv_backward_data(w, x.shape, stride=2, padding=1))
    return (
        dx,
        dx.sum([0, 2, 3]),
        dy.conv_backward_filter(x, w.shape, stride=2, padding=1),
        dy.conv_backward_data(w, [8, 64, 10, 9]),
    )


def products(g, dtype):
    c = g.input([3, 200, 96], dtype).abs().to(dtype) @ g.input([1, 100, 96], dtype).transpose()
    return c, c.sum(0), c.min(1), c.prod(2), c.abs_max()


def statistics(g, dtype):
    y = (g.input([4, 64, 9, 9], dtype) + 1).to(dtype).conv(g.input([64, 64, 3, 3], dtype))
    return y, *y.gen_stats(), y.max(1), y.abs_max()


def norms(g, dtype):
    x, scale = g.input([16, 32, 40, 40], dtype), g.input([32], dtype)
    batch = x.norm(fe.NormMode.BATCH_NORM, scale, running=(scale, scale))
    return (
        batch.y,
        batch.running_var,
        x.softmax(1),
        x.layer_norm(),
        *x.norm_backward(fe.NormMode.GROUP_NORM, x, scale, groups=4),
    )


def resampling(g, dtype):
    x = g.input([2, 32, 12, 12], dtype)
    y, index = x.max_pool_with_index(3, 2, 1)
    backward = y.max_pool_backward(index, x.shape, 3, 2, 1), y.avg_pool_backward(x.shape, 3, 2, 1, False)
    scaled = [(x.interpolate(17, mode), y.interpolate_backward(x.shape, mode)) for mode in ("nearest", "bilinear")]
    return y, index, x.avg_pool(2), *backward, *scaled[0], *scaled[1]


def views(g, dtype):
    x, w = g.input([2, 64, 12, 12], dtype, [9216, 1, 768, 64]), g.input([64, 32, 3, 3], dtype, weight=True)
    joined = g.cat([x[:, 32:].pad((1, 1, 1, 1)).conv(w).relu(), x[:, 3:11].exp()], 1)
    return joined.pad((2, 1, 0, 3), "reflect"), joined.pixel_shuffle(2).adaptive_max_pool(5), x.flip(1)


def noise(g, dtype):
    return g.normal([5, 7], seed=g.scalar(torch.int64)).to(dtype), g.bernoulli([1], offset=g.input([1], torch.int64))


def compile_engines(build, dtype, gpu):
    """The PTX of each engine's best config for every group, by engine."""
    g, found = fe.GraphBuilder(fe.Handle("cpu")), {}
    for symbol in build(g, dtype):
        symbol.output()
    for group in g.build().groups:
        choices = [c for c in selection.survey(group, gpu).choices if c.engine.name not in OTHER_ALGORITHMS]
        for choice in {c.engine: c for c in reversed(choices) if not c.uses_tf32}.values():
            for launch in selection.program_for([group], [choice], gpu).launches:
                found[choice.engine.name] = found.get(choice.engine.name, "") + compiler.compile_launch(launch, gpu).ptx
    return found


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        (device.A100, torch.bfloat16),
        pytest.param(device.H100, torch.float16, marks=pytest.mark.every_triton),
        (device.H100, torch.float64),
        (device.B200, torch.float16),
    ],
    ids=["sm_80-bf16", "sm_90-fp16", "sm_90-fp64", "sm_100-fp16"],
)
@pytest.mark.parametrize(
    ("build", "names"),
    [
        (gradients, ["data_gradient", "filter_gradient"]),
        (products, ["matmul"]),
        (statistics, ["implicit_gemm"]),
        (norms, ["rows", "split_reduction"]),
        (resampling, ["resample"]),
        (views, ["gather", "implicit_gemm", "resample"]),
        (noise, ["rng"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_other_engines(compiler_process, gpu, dtype, build, names):
    ptx = compiler_process.submit(compile_engines, build, dtype, gpu).result()
    assert ptx.keys() >= set(names)
    if build in (gradients, products, statistics) and dtype != torch.float64:
        assert all(on_tensor_cores(ptx[name]) for name in names)


def tiny_tiles(g, dtype):
    """Of one element and of two, where inline assembly takes two bytes at a time, or four."""
    for channels in (1, 2):
        x, first, second = (g.input([1, channels, size, size], dtype) for size in (2, 1, 1))
        yield from (x.max_pool(2), x.avg_pool(2), (first * 0.5).to(dtype), (second * 2.0).softmax(1))


@pytest.mark.every_triton
def test_tiles_of_fewer_bytes_than_a_word(compiler_process):
    ptx = compiler_process.submit(compile_engines, tiny_tiles, torch.int8, device.H100).result()
    assert ptx.keys() >= {"resample", "rows"}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("build", [products, statistics])
@pytest.mark.every_triton
def test_products_of_bytes(compiler_process, build, dtype):
    ptx = compiler_process.submit(compile_engines, build, dtype, device.H100).result()
    assert on_tensor_cores(ptx["matmul" if build is products else "implicit_gemm"])


def compile_small_kernels(gpu):
    """The names of the kernels that batch work on weights, look rows up and interpolate cubically."""
    g = fe.GraphBuilder(fe.Handle("cpu"))
    table, scale = g.input([10, 16], torch.half, weight=True), g.input([8, 1, 1], torch.float32, weight=True)
    (table * 2).take(g.input([3, 5], torch.int64)).output()
    (g.input([1, 8, 4, 4], torch.half).interpolate(7, "bicubic") * scale.exp()).output()
    groups = g.build().groups
    program = selection.program_for(groups, [selection.survey(group, gpu).choices[0] for group in groups], gpu)
    return [launch.kernel.__name__ for launch in program.launches if checked(launch, gpu).cubin]


@pytest.mark.every_triton
def test_batches_look_ups_and_cubic_interpolation(compiler_process):
    names = compiler_process.submit(compile_small_kernels, device.H100).result()
    assert sorted(names) == ["batch_kernel", "rearrange_kernel", "resample_kernel"]


def compile_vectorized_depthwise(channels):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    x = g.input_like(torch.empty(64, channels // 32, 56, 56, 32, dtype=torch.int8, device="meta"), vectorized=True)
    x.conv(g.input([channels, 1, 3, 3], torch.int8), padding=1, groups=channels).output(torch.int8)
    (group,) = g.build().groups
    choices = [choice for choice in selection.survey(group, device.H100).choices if choice.engine.name == "depthwise"]
    choice = next(c for c in choices if c.config.block_channels == 64 and c.config.block_columns >= 8)
    return checked(selection.program_for([group], [choice], device.H100).launches[-1], device.H100).ptx


def test_a_depthwise_tile_that_does_not_divide_the_vectors_still_moves_whole_words(compiler_process):
    ptx = compiler_process.submit(compile_vectorized_depthwise, 160).result()
    assert "global.b32" in ptx
    assert "global.b8" not in ptx


def attention_passes(dtype, size, **options):
    """The operation of each pass, with every gradient."""
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    q, k, v, o, do = (g.input_like(torch.empty(2, 2, 300, size, dtype=dtype)) for _ in range(5))
    options |= {name: g.input_like(given) for name, given in options.items() if isinstance(given, torch.Tensor)}
    q.attention(k, v, **options).output()
    for gradient in do.attention_backward(q, k, v, o, g.input_like(torch.empty(2, 2, 300, 1)), **options)[:4]:
        if gradient is not None:
            gradient.output()
    return g.build().ops


def compile_attention(operations, gpu, engine):
    """The binaries of the engine's first exact choice for each group that it serves, if they have products."""
    launches = []
    for group in partition(Graph.of(operations)):
        for choice in [c for c in selection.survey(group, gpu).choices if c.engine.name == engine and not c.uses_tf32][
            :1
        ]:
            launches += selection.program_for([group], [choice], gpu).launches
    return [compiler.compile_launch(launch, gpu) for launch in launches if "SCORE" in launch.constants]


@pytest.mark.parametrize(
    ("gpu", "size", "dtype"),
    [("a100", 64, torch.half), ("l4", 512, torch.half), ("b200", 128, torch.half), ("h100", 160, torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("engine", ["attention", "attention_gradients"])
def test_attention_fits_in_shared_memory(compiler_process, gpu, size, dtype, engine):
    gpu, operations = device.TARGETS[gpu], attention_passes(dtype, size, bias=torch.empty(1, 2, 300, 300))
    binaries = compiler_process.submit(compile_attention, operations, gpu, engine).result()
    assert binaries
    assert all(on_tensor_cores(binary.ptx) and binary.shared_bytes <= gpu.shared_bytes for binary in binaries)
    assert not any(map(unwritten_addends, binaries))


LENGTHS = {"q_lengths": torch.empty(2, dtype=torch.int32), "kv_lengths": torch.empty(2, dtype=torch.int64)}
CHANGED_SCORES = {
    "alibi": True,
    "sink": torch.empty(2),
    "score_function": lambda s: s.tanh(),
    "dropout": 0.1,
    "seed": 1,
}


@needs_known_triton
@pytest.mark.every_triton
@pytest.mark.parametrize("engine", ["hopper_attention", "hopper_attention_gradients"])
@pytest.mark.parametrize(
    ("size", "options"),
    [(128, {"causal": True, "left_bound": 200, **LENGTHS}), (256, {}), (40, CHANGED_SCORES)],
    ids=["band", "widest", "changed scores"],
)
def test_hopper_attention(compiler_process, engine, size, options):
    operations = attention_passes(torch.bfloat16, size, **options)
    binaries = compiler_process.submit(compile_attention, operations, device.H100, engine).result()
    assert binaries
    assert all("wgmma.mma_async" in each.ptx and each.shared_bytes <= device.H100.shared_bytes for each in binaries)


@needs_known_triton
def test_no_tensor_map_starts_before_its_tensor():
    """TMA touches a map's base address for a box that lies wholly outside, as one past a sample's length does."""
    groups = partition(Graph.of(attention_passes(torch.half, 64, **LENGTHS)))
    surveys = [selection.survey(group, device.H100) for group in groups]
    choices = [min(survey.choices, key=lambda choice: choice.engine.portable) for survey in surveys]
    launches = selection.program_for(groups, choices, device.H100).launches
    maps = [leaf for launch in launches for leaf in launch.leaves if isinstance(leaf, TensorMap)]
    assert any(len(each.shape) == 5 for each in maps)
    assert all(each.tensor.offset >= 0 for each in maps)
