"""A profile shows each kernel's method, operation, type and tile."""

import re

import pytest
import torch

import tridnn.frontend as fe
from tridnn.ops import registry, selection
from tridnn.ops.program import tritons
from tridnn.ops.runtime import compiler

HALF = torch.float16
DENSE = [4, 64, 28, 28], [64, 64, 3, 3]
STEM = [2, 3, 32, 32], [64, 3, 7, 7]
GROUPED = [2, 128, 8, 8], [128, 4, 3, 3]
DEPTHWISE = [4, 64, 14, 14], [64, 1, 3, 3]


def image(g, shape, dtype=HALF):
    return g.input_like(torch.empty(shape, dtype=dtype).contiguous(memory_format=torch.channels_last))


def fprop(shapes, dtype=HALF):
    return lambda g: image(g, shapes[0], dtype).conv(image(g, shapes[1], dtype))


def output_gradient(g, shapes):
    (N, _, H, W), (K, _, R, S) = shapes
    return image(g, [N, K, H - R + 1, W - S + 1])


def dgrad(shapes):
    return lambda g: output_gradient(g, shapes).conv_backward_data(image(g, shapes[1]), shapes[0])


def wgrad(shapes):
    return lambda g: output_gradient(g, shapes).conv_backward_filter(image(g, shapes[0]), shapes[1])


def batch_norm(g):
    return image(g, [16, 32, 40, 40]).norm(fe.NormMode.BATCH_NORM).y


def attention(g):
    q = g.input([2, 2, 40, 16], HALF)
    return q.attention(q, q)


def query_gradient(g):
    q = g.input([2, 2, 40, 16], HALF)
    return q.attention_backward(q, q, q, q, g.input([2, 2, 40, 1], torch.float32)).dq


CASES = {  # by engine: a graph, and the names of its launches without their tiles
    "implicit_gemm": (fprop(DENSE), ["implicit_gemm_fprop_f16"]),
    "hopper_conv": (fprop(DENSE), ["hopper_fprop_f16"]),
    "pointwise": (lambda g: (image(g, DENSE[0]) + 1).relu(), ["pointwise_add_relu_f16"]),
    "data_gradient": (dgrad(DENSE), ["implicit_gemm_dgrad_f16"]),
    "filter_gradient": (wgrad(DENSE), ["implicit_gemm_wgrad_f16", "split_k_wgrad_f16"]),
    "matmul": (lambda g: g.input([64, 96], HALF) @ g.input([96, 32], HALF), ["gemm_matmul_f16"]),
    "rows": (lambda g: g.input([64, 96], HALF).softmax(1), ["rows_maximum_sub_exp_f16"]),
    "split_reduction": (batch_norm, ["moments_sum_sub_mul_f16", "rows_sum_sub_mul_f32", "pointwise_sub_add_rsqrt_f16"]),
    "resample": (lambda g: image(g, DENSE[0]).avg_pool(2), ["resample_avgpool_f16"]),
    "rng": (lambda g: g.normal([5, 7]), ["rng_normal_f32"]),
    "gather": (lambda g: image(g, DENSE[0]).pad((1, 1), "reflect"), ["rearrange_remap_f16"]),
    "attention": (attention, ["attention_forward_f16"]),
    "hopper_attention": (attention, ["hopper_attention_forward_f16"]),
    "attention_gradients": (query_gradient, ["attention_delta_backward_f16", "attention_dq_backward_f16"]),
    "hopper_attention_gradients": (
        query_gradient,
        ["attention_delta_backward_f16", "hopper_attention_dq_backward_f16"],
    ),
    "precomputed_gemm": (fprop(DENSE), ["offset_tables_fprop_f16", "precomputed_gemm_fprop_f16"]),
    "explicit_gemm": (fprop(DENSE), ["im2col_fprop_f16", "explicit_gemm_fprop_f16"]),
    "direct": (fprop(DENSE), ["direct_fprop_f16"]),
    "winograd": (fprop(DENSE), ["winograd_filter_fprop_f16", "winograd_fprop_f16"]),
    "winograd_nonfused": (
        fprop(DENSE),
        ["winograd_filter_fprop_f16", "winograd_input_fprop_f16", "winograd_matmul_f16", "winograd_output_fprop_f16"],
    ),
    **dict.fromkeys(
        ["fft", "fft_tiling"],
        (
            fprop(DENSE),
            ["fft_spread_fprop_f16", "fft_spread_fprop_f16", "fft_product_fprop_f16", "fft_collect_fprop_f16"],
        ),
    ),
    "hopper_filter_gradient": (wgrad(DENSE), ["hopper_wgrad_f16", "split_k_wgrad_f16"]),
    "depthwise": (fprop(DEPTHWISE), ["pointwise_copy_f16", "depthwise_fprop_f16"]),
    "folded_pixels": (fprop(STEM), ["rearrange_copy_f16", "rearrange_copy_f16", "hopper_fprop_f16"]),
    "folded_filter_gradient": (
        wgrad(STEM),
        ["rearrange_copy_f16", "hopper_wgrad_f16", "split_k_wgrad_f16", "rearrange_wgrad_f16"],
    ),
    "merged_groups": (fprop(GROUPED), ["rearrange_copy_f16", "hopper_fprop_f16"]),
    "merged_filter_gradient": (wgrad(GROUPED), ["hopper_wgrad_f16", "split_k_wgrad_f16", "rearrange_wgrad_f16"]),
    "transposed_matmul": (
        lambda g: g.input([2048, 64], HALF).permute([1, 0]) @ g.input([2048, 96], HALF),
        ["hopper_wgrad_f16", "split_k_wgrad_f16"],
    ),
    "exact_gemm": (fprop(DENSE, torch.float32), ["pointwise_copy_f32", "exact_gemm_fprop_f32"]),
}


def lowered(engine, build, tf32=False):
    """The engine's best config for a graph's last group on an H100, and its launches."""
    handle = fe.Handle.for_target("h100")
    g = fe.GraphBuilder(handle)
    build(g).output()
    *_, group = g.build().groups
    choices = selection.survey(group, handle.description).choices
    choice = next(c for c in choices if c.engine.name == engine and c.uses_tf32 == tf32)
    return choice.config, selection.program_for([group], [choice], handle.description).launches


@pytest.mark.parametrize(
    "engine", [engine for engine in registry.ENGINES if engine is not registry.EVALUATOR], ids=lambda e: e.name
)
def test_every_launch_says_its_method_operation_and_type(engine):
    if not engine.portable and not tritons.installed():
        pytest.skip("the Hopper engines decline")
    build, expected = CASES[engine.name]
    config, launches = lowered(engine.name, build)
    if "hopper_wgrad_f16" in expected and config.splits == 1:  # it finishes its own sums
        expected = [stem for stem in expected if not stem.startswith("split_k")]
    stems, _, tiles = zip(*(launch.name.rpartition("_") for launch in launches), strict=True)
    assert list(stems) == expected
    assert all(re.fullmatch(r"\d+(x\d+)*", tile) for tile in tiles)


def test_a_name_says_tf32_and_the_configs_tile():
    config, (launch,) = lowered("implicit_gemm", fprop(DENSE, torch.float32), tf32=True)
    assert launch.name == f"implicit_gemm_fprop_tf32_{config.block_m}x{config.block_n}x{config.block_k}"


def compiled_pointwise():
    _, (launch,) = lowered("pointwise", CASES["pointwise"][0])
    return launch.name, compiler.compile_launch(launch, fe.Handle.for_target("h100").description)


@pytest.mark.every_triton
def test_the_cubin_carries_the_name(compiler_process):
    name, binary = compiler_process.submit(compiled_pointwise).result()
    assert binary.name == name
    assert f".entry {name}(" in binary.ptx
    assert f".text.{name}".encode() in binary.cubin
