"""Attention and its gradients through the short way, against torch's own in float64. The random tests combine more."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.attention import dropout_factors, unpaged
from support.attention_checks import assert_near, both_passes, check, exact_passes, operands, reference
from support.graphs import (
    POISON,
    compute,
    configs_of,
    operation,
    plan_with,
    plans_of,
    run,
    short_graph,
    tensor,
    uses_tf32,
)

import tridnn.frontend as fe
from tridnn.ops.runtime.compiler import KernelKey

BOTTOM_RIGHT = fe.DiagonalAlignment.BOTTOM_RIGHT
LOWEST = torch.finfo(torch.float32).min


@pytest.mark.every_triton
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_all_options_together(any_handle, dtype):
    check(
        any_handle,
        *operands(heads=(6, 2, 3), sizes=(24, 40), dtype=dtype),
        scale=0.25,
        bias=torch.randn(6, 37, 50).to(dtype),
        mask=torch.rand(2, 1, 37, 50) < 0.8,
        alignment=BOTTOM_RIGHT,
        left_bound=20,
        right_bound=3,
        alibi=True,
        q_lengths=torch.tensor([30, 37], dtype=torch.int32),
        kv_lengths=torch.tensor([50, 21]),
        sink=torch.randn(6).to(dtype),
        dropout=0.25,
        seed=-7,
        offset=2**40,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_defaults_are_torchs(any_handle, causal):
    q, k, v, _ = operands(heads=(9, 3, 3), queries=5, keys=5, sizes=(64, 64))
    o, plan = compute(any_handle, lambda q, k, v: q.attention(k, v, causal=causal).output(), q, k, v)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True)
    assert_near(o, exact, torch.float16 if uses_tf32(plan) else torch.float32)
    assert o.stride() == q.stride()


@pytest.mark.parametrize("alignment", fe.DiagonalAlignment)
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (150, 290), (290, 150)])
@pytest.mark.parametrize("bounds", [(None, 0), (40, 0), (1, 70), (10**12, 10**12)], ids=str)
def test_bands(any_handle, alignment, queries, keys, bounds):
    tensors = operands(1, (1, 1, 1), queries, keys, dtype=torch.float16)
    check(any_handle, *tensors, alignment=alignment, left_bound=bounds[0], right_bound=bounds[1])


@pytest.mark.parametrize("shape", [(2, 2, 70, 90), (1, 2, 70, 90), (2, 1, 1, 90), (70, 90), (2, 70, 1)], ids=str)
def test_the_gradient_of_a_broadcast_bias(any_handle, shape):
    check(any_handle, *operands(2, (2, 2, 2), 70, 90), bias=torch.randn(shape), sink=torch.randn(2))


@pytest.mark.parametrize("sizes", [(1, 1), (8, 8), (192, 128), (300, 40), (512, 512)], ids=str)
def test_head_sizes(any_handle, sizes):
    check(any_handle, *operands(1, (2, 1, 1), 20, 33, sizes, torch.bfloat16), causal=True)


@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_with_grouped_heads(any_handle, queries):
    """A tile then holds the queries of several heads."""
    options = {"alibi": True, "sink": torch.randn(12), "bias": torch.randn(12, queries, 90), "dropout": 0.5, "seed": 1}
    tensors = operands(2, (12, 2, 4), queries, 90, dtype=torch.float16)
    check(any_handle, *tensors, causal=True, alignment=BOTTOM_RIGHT, kv_lengths=torch.tensor([90, 2]), **options)


def test_a_row_that_sees_no_key_gives_zeros(any_handle):
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[:4, :4] = True
    o, dq, *_ = check(any_handle, *operands(1, (1, 1, 1), 8, 8, (8, 8), torch.float16), mask=mask)
    assert not o[:, :, 4:].any()
    assert not dq[:, :, 4:].any()


def test_a_row_of_the_lowest_float_gives_the_mean(any_handle):
    q, k, v, do = operands(1, (1, 1, 1), 3, 3, (4, 4), torch.float16)
    for o, *gradients in both_passes(any_handle, q, k, v, do, bias=torch.tensor([[0], [LOWEST], [0]])):
        assert_near(o[:, :, 1], v.double().mean(2), v.dtype)
        assert all(gradient.isfinite().all() for gradient in gradients)


def test_keys_past_the_end_of_a_tile_have_no_weight(any_handle):
    """Scored as 0, they would have the weight exp(200), which overflows."""
    q, k, v, do = operands(1, (1, 1, 1), 20, 9, dtype=torch.float16)
    check(any_handle, q, k, v, do, bias=torch.randn(20, 9) - 200)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_masks_come_after_the_scale(any_handle, scale):
    check(any_handle, *operands(dtype=torch.float16), scale=scale, causal=True, sink=torch.randn(4))


def test_broadcast_keys_and_values(any_handle):
    q, k, v, _ = operands(2, (2, 1, 1), 3, 33, (512, 512), torch.float16)
    k, v, mask = k[:1], v[:1], torch.rand(3, 33) < 0.7

    def build(q, k, v, mask):
        return q.attention(k.expand((2, 2, 33, 512)), v.expand((2, 2, 33, 512)), mask=mask).output()

    o, plan = compute(any_handle, build, q, k, v, mask)
    assert_near(o, reference(q.double(), k.double(), v.double(), mask=mask), q.dtype)
    assert len(plan.engine_config.groups) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65536, 8, 4, 64), (1, 65536, 10, 16)], ids=str)
def test_more_samples_or_heads_than_a_grid_has_rows(handle, shape):
    q, k, v = torch.randn(3, *shape, dtype=torch.float16, device=handle.device)
    o, _ = compute(handle, lambda q, k, v: q.attention(k, v).output(), q, k, v)
    assert_near(o, ((q.double() @ k.double().mT / shape[3] ** 0.5).softmax(-1) @ v.double()).cpu(), q.dtype)


def test_what_lies_past_a_length_is_never_used(any_handle):
    q, k, v, do = operands(batch=4)
    q_lengths, kv_lengths = torch.tensor([37, 5, -1, 2**40]), torch.tensor([3, 2**31, 50, 0])
    for x, lengths in ((q, q_lengths), (do, q_lengths), (k, kv_lengths), (v, kv_lengths)):
        x.masked_fill_((torch.arange(x.shape[2]) >= lengths[:, None])[:, None, :, None], math.nan)
    check(any_handle, q, k, v, do, q_lengths=q_lengths, kv_lengths=kv_lengths, sink=torch.randn(4))


@pytest.mark.every_triton
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_pages(any_handle, page_size):
    """Unused slots hold NaN, unused entries anything, and a page that does not exist reads as zeros."""
    q, lengths = torch.randn(2, 4, 1, 32).half(), torch.tensor([2 * page_size + 1, 5 * page_size])
    k, v = torch.randn(2, 9, 2, page_size, 32).half()
    table = torch.tensor([[7, 0, 3, 4, -(2**31)], [8, 2, 9, 1, 6]], dtype=torch.int32)
    for pool in (k, v):
        pool[3, :, 1:] = pool[4] = math.nan

    def build(q, k, v, table, lengths):
        return q.attention(k, v, k_pages=table, v_pages=table, kv_lengths=lengths).output()

    whole = (unpaged(pool.double().nan_to_num(), table, 5 * page_size) for pool in (k, v))
    o, _ = compute(any_handle, build, q, k, v, table, lengths)
    assert_near(o, reference(q.double(), *whole, kv_lengths=lengths), q.dtype)


RAGGED = {"q": torch.tensor([2, 72, 72, 75, 230]), "kv": torch.tensor([0, 150, 155, 155, 290], dtype=torch.int32)}


@pytest.mark.every_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("gaps", [0, 2])
def test_a_ragged_batch_is_its_samples_one_by_one(any_handle, dtype, gaps):
    """Rows that no sample has hold NaN."""
    tensors, sink = operands(1, (2, 1, 1), 233, 300, dtype=dtype), torch.randn(2)
    lengths = {side: (offsets.diff() - gaps).clamp(min=0) for side, offsets in RAGGED.items()}
    rows = {
        side: [start + torch.arange(n) for start, n in zip(RAGGED[side], lengths[side], strict=False)]
        for side in RAGGED
    }
    used = [torch.cat(rows[side]) for side in ("q", "kv", "kv", "q")]
    for x, own in zip(tensors, used, strict=True):
        x[:, :, ~torch.isin(torch.arange(x.shape[2]), own)] = math.nan
    options = {"alignment": BOTTOM_RIGHT, "right_bound": 40, "alibi": True, "sink": sink}
    samples = []
    for i, j in zip(rows["q"], rows["kv"], strict=True):
        own = [x[:, :, each] for x, each in zip(tensors, (i, j, j, i), strict=True)]
        samples.append(exact_passes(*own, **options) if len(i) else [own[0], own[0], own[1] * 0, own[2] * 0, 0])
    *expected, d_sinks = zip(*samples, strict=True)

    options |= {"q_offsets": RAGGED["q"], "kv_offsets": RAGGED["kv"], "max_queries": 160, "max_keys": 150}
    options |= {"q_lengths": lengths["q"], "kv_lengths": lengths["kv"]} if gaps else {}
    for *results, d_sink in both_passes(any_handle, *tensors, **options):
        for found, exact, own in zip(results, expected, (used[0], *used), strict=False):
            assert_near(found[:, :, own], torch.cat([part.double() for part in exact], 2), dtype)
        assert_near(d_sink, sum(d_sinks), dtype)


def test_ragged_queries_over_pages(any_handle):
    q, pool = torch.randn(1, 4, 9, 32).half(), torch.randn(6, 2, 16, 32).half()
    table, offsets, lengths = torch.tensor([[5, 0, 1], [2, 4, 3]]), torch.tensor([0, 8, 9]), torch.tensor([40, 17])

    def build(q, pool, table, offsets, lengths):
        options = {"q_offsets": offsets, "max_queries": 8, "kv_lengths": lengths, "max_keys": 40}
        return q.attention(pool, pool, k_pages=table, v_pages=table, **options).output()

    whole = unpaged(pool.double(), table, 40)
    exact = [reference(x.double(), *[whole[b, None, :, : lengths[b]]] * 2) for b, x in enumerate(q.split(8, 2))]
    assert_near(compute(any_handle, build, q, pool, table, offsets, lengths)[0], torch.cat(exact, 2), q.dtype)


def test_wild_offsets_reach_nothing_outside_the_tensors(handle):
    """Clamped, they leave the first sample rows 0 to 20, which is its most, and the third rows 25 to 30."""
    q, offsets = torch.randn(1, 2, 30, 16).half(), torch.tensor([-(2**40), 2**40, 25, 2**31, -7])

    def build(q, offsets):
        return q.attention(q, q, q_offsets=offsets, kv_offsets=offsets, max_queries=20, max_keys=20).output()

    graph, data, o = short_graph(handle, build, q, offsets)
    for plan in plans_of(graph):
        found = run(plan, {x.tensor: values for x, values in data.items()})[o.tensor].cpu()
        for rows in (slice(20), slice(25, 30)):
            assert_near(found[:, :, rows], reference(*[q[:, :, rows].double()] * 3), q.dtype)
        assert (found[:, :, 20:25].view(torch.uint8) == POISON).all()


@pytest.mark.every_triton
@pytest.mark.parametrize("splits", [2, 8])
def test_keys_split_among_programs(handle, splits):
    """Some splits get no key, and one sample has none at all."""
    q, k, v, _ = operands(3, (4, 2, 2), 2, 150, (16, 80), torch.float16)
    sink, lengths = torch.randn(4), torch.tensor([150, 33, 0])
    options = {"alignment": BOTTOM_RIGHT, "causal": True, "left_bound": 120, "dropout": 0.25, "seed": 5}

    def build(q, k, v, sink, lengths):
        o = q.attention(k, v, sink=sink, kv_lengths=lengths, **options)
        return [o.output(), o.abs().sum((2, 3)).output(), q.attention(k, v, return_stats=True)[1].output()]

    graph, data, outputs = short_graph(handle, build, q, k, v, sink, lengths)
    plan = plan_with(graph, "attention", block_n=32, splits=splits)
    o, total, stats = (plan(data)[y].cpu() for y in outputs)
    exact = reference(q.double(), k.double(), v.double(), sink=sink.double(), kv_lengths=lengths, **options)
    assert_near(o, exact, q.dtype)
    assert_near(total.view(3, 4), exact.abs().sum((2, 3)), q.dtype)
    assert_near(stats, (q.double() @ k.double().repeat_interleave(2, 1).mT / 4).logsumexp(-1, True), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 300])
def test_heads_that_are_loaded_an_element_at_a_time(handle, size):
    """With wgmma, ptxas 12.8 makes one descriptor here from a register that nothing has written."""
    sizes = ((553, size), (1907, size), (1907, 32), (553, 32))
    tensors = [torch.randn(1, *size, 6).half().permute(0, 3, 1, 2) for size in sizes]
    check(handle, *tensors)

    def build(q, k, v, do):
        return do.attention_backward(q, k, v, *q.attention(k, v, return_stats=True)).dq.output()

    with pytest.raises(fe.NotSupportedError, match="block_m must be under 64"):
        plan_with(short_graph(handle, build, *tensors)[0], "attention_gradients", block_m=64, block_n=32)


def test_dropout_has_no_pattern():
    """Of the reference, which the other tests hold the kernels to."""
    kept = dropout_factors((2, 2, 512, 512), 0.5, seed=0, offset=0) - 1
    others = [dropout_factors(kept.shape, 0.5, seed, offset) - 1 for seed, offset in ((1, 0), (0, 1))]
    others += [kept.roll(1, 0), kept.roll(1, 1), kept.mT.roll(1, 2), 1]
    others += [kept.roll((down, across), (2, 3)) for down in range(5) for across in range(-4, 5) if down or across]
    assert max(abs((kept * other).mean()) for other in others) < 5 / kept.numel() ** 0.5
    for axis in (2, 3):
        assert kept.sum(axis).var().item() == pytest.approx(512, rel=0.15)


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=str)
def test_other_lengths_need_no_other_kernels(target, order):
    def kernels(queries, keys):
        g = fe.GraphBuilder(handle := fe.Handle.for_target(target))
        shapes = ((16, 8, rows, 64) for rows in (queries, keys, keys, queries))
        q, k, v, do = (g.input_like(torch.empty_permuted(s, order, dtype=torch.half, device="meta")) for s in shapes)
        o, stats = q.attention(k, v, causal=True, return_stats=True)
        for y in do.attention_backward(q, k, v, o.output(), stats.output(), causal=True)[:3]:
            y.output()
        launches = configs_of(g.build())[0].program.launches
        return [KernelKey.of(launch, handle.description) for launch in launches if "attention" in launch.name]

    assert len(kernels(2047, 2045)) == 4
    assert kernels(2047, 2045) == kernels(2048, 2048) == kernels(2040, 4090)


def test_statistics(any_handle):
    q, k, v, _ = operands(dtype=torch.float64)
    sink, lengths = torch.randn(4, dtype=torch.float64), torch.tensor([37, 9])

    def build(q, k, v, sink, lengths):
        return q.attention(k, v, sink=sink, q_lengths=lengths, return_stats=True)[1].output()

    exact = (q @ k.mT / 4).logsumexp(-1, keepdim=True).logaddexp(sink.view(-1, 1, 1))
    exact[1, :, 9:] = -math.inf
    torch.testing.assert_close(compute(any_handle, build, q, k, v, sink, lengths)[0], exact)


def test_packed_qkv_and_an_epilogue_are_one_launch(handle):
    qkv, gate = torch.randn(2, 30, 3, 4, 16).half(), torch.randn(2, 4, 30, 16).half()

    def build(qkv, gate):
        q, k, v = (part.reshape((2, 30, 4, 16)).permute((0, 2, 1, 3)) for part in qkv.split(1, 2))
        return (q.attention(k, v) * gate.sigmoid()).output()

    o, plan = compute(handle, build, qkv, gate)
    assert_near(o, reference(*qkv.double().permute(2, 0, 3, 1, 4)) * gate.double().sigmoid(), qkv.dtype)
    assert (len(plan.launches), plan.workspace_size) == (1, 0)


@pytest.mark.parametrize("axes", [(3,), (2,), (0, 2, 3)], ids=str)
def test_an_epilogue_may_reduce(any_handle, axes):
    q, k, v, _ = operands(queries=150, dtype=torch.float16)
    graph, data, y = short_graph(any_handle, lambda q, k, v: q.attention(k, v).abs().sum(axes).output(), q, k, v)
    exact = reference(q.double(), k.double(), v.double()).abs().sum(axes)
    for plan in plans_of(graph):
        assert_near(plan(data)[y].cpu().view(exact.shape), exact, q.dtype)
    assert len(graph.groups) == 1


def planned(batch, length, wanted=slice(None)):
    g = fe.GraphBuilder(fe.Handle.for_target("a100"))
    q, k, v, o, do = (
        g.input_like(torch.empty(batch, 2, length, 64, dtype=torch.half, device="meta")) for _ in range(5)
    )
    stats, bias = (g.input_like(torch.empty(batch, 2, *shape, device="meta")) for shape in ((length, 1), (1, length)))
    for gradient in do.attention_backward(q, k, v, o, stats, bias=bias)[:4][wanted]:
        gradient.output()
    return g.build()


@pytest.mark.parametrize(
    ("wanted", "kernels"), [(slice(1), ["dq"]), (slice(2, 3), ["dv"]), (slice(4), ["dk_dv", "dbias", "dq"])], ids=str
)
def test_only_the_wanted_gradients_are_computed(wanted, kernels):
    program = configs_of(planned(3, 4096, wanted))[0].program
    names = [launch.name.split("_backward")[0] for launch in program.launches if "attention" in launch.name]
    assert names == [f"attention_{kernel}" for kernel in ("delta", *kernels)]
    assert program.workspace_size <= 2 * (3 * 2 * 4096) * 4  # delta, and a bias gradient of that size


Q, K = (2, 4, 5, 8), (2, 2, 7, 8)
REFUSED = [
    ({"k_desc": tensor("k", (2, 3, 7, 8))}, r"k \(tensor 'k'\) has 3 heads, expected a divisor of q's 4"),
    ({"k_desc": tensor("k", (2, 2, 7, 16))}, r"k \(tensor 'k'\) has dim \[2, 2, 7, 16\], expected \[2, 2, 7, 8\]"),
    ({"v_desc": tensor("v", (2, 2, 6, 8))}, r"v \(tensor 'v'\) has dim \[2, 2, 6, 8\], expected \[2, 2, 7, 8\]"),
    ({"v_desc": tensor("v", (2, 7, 8))}, "expected 4 axes"),
    ({"v_desc": tensor("v", K, torch.float16)}, "q, k and v have one data type"),
    ({"o_desc": tensor("o", (2, 4, 7, 8))}, r"o \(tensor 'o'\) has dim .*, expected \[2, 4, 5, 8\]"),
    ({"bias": tensor("b", (1, 1, 5, 7), torch.bool)}, "give it as the mask"),
    ({"bias": tensor("b", (1, 2, 5, 7))}, r"expected each axis as in \[2, 4, 5, 7\] or 1"),
    ({"mask_desc": tensor("m", (1, 1, 5, 7))}, "is FLOAT, expected BOOLEAN"),
    ({"seq_len_q_desc": tensor("n", (2, 1, 1, 1))}, "is FLOAT, expected INT32 or INT64"),
    ({"page_table_k_desc": tensor("t", (3, 1, 1, 1), torch.int32)}, r"expected \[2, 1, 1, 1\]"),
    (
        {"k_desc": tensor("k", (9, 2, 2, 8)), "page_table_k_desc": tensor("t", (2, 1, 3, 1), torch.int32)},
        "lists 3 pages of 2 keys, expected room for 7",
    ),
    ({"sdpa_desc": fe.SdpaDescBuilder().set_dropout_probability(0.1).build()}, "dropout needs seed_desc"),
    ({"ragged_offset_q_desc": tensor("r", (3, 1, 1, 1), torch.int32)}, "has all its rows along axis 2"),
    ({"ragged_offset_kv_desc": tensor("r", (2, 1, 1, 1), torch.int32)}, "each sample's start, and the last one's end"),
    ({"ragged_offset_kv_desc": tensor("r", (3, 1, 1, 1), torch.int32)}, "needs max_seq_len_kv"),
    ({"sdpa_desc": fe.SdpaDescBuilder().set_max_seq_len_q(3).build()}, "without ragged_offset_q the tensors' dims"),
    ({"dq_desc": tensor("g", Q)}, "set_dq_desc does not apply"),
]


@pytest.mark.parametrize(("change", "message"), REFUSED, ids=[message[:24] for _, message in REFUSED])
def test_refused_operations(change, message):
    ports = {f"{port}_desc": tensor(port, shape) for port, shape in zip("qkvo", (Q, K, K, Q), strict=True)}
    with pytest.raises(fe.BadParamError, match=message):
        operation("SDPA_FORWARD", **ports | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True, "right_bound": 2}, "causal, which is a right bound of 0, and right_bound is 2"),
        ({"left_bound": 0}, "left bound is 0, expected at least 1"),
        ({"right_bound": -1}, "right bound is -1, expected at least 0"),
        ({"dropout": 1.0, "seed": 0}, "expected at least 0 and below 1"),
        ({"dropout": 0.5}, "has dropout and no seed"),
        ({"is_causal": True}, "has no option 'is_causal', expected scale, "),
        ({"q_offsets": 1}, "needs max_queries"),
        ({"alignment": "bottom_right"}, "DiagonalAlignment"),
        ({"mask": torch.ones(5, 5)}, "declare it with input_like"),
    ],
    ids=str,
)
def test_refused_options(options, message):
    q = fe.GraphBuilder().input_like(torch.empty(Q))
    with pytest.raises(fe.BadParamError, match=message):
        q.attention(q, q, **options)
