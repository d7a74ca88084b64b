"""The portable forward kernels. Each softmax is taken in one pass, which rescales its sums as the maximum grows.

Where there are too few tiles of queries to fill the GPU, as in decoding, their keys are split among several programs,
and a second kernel merges what those have summed.
"""

import triton
import triton.language as tl

from ...codegen.language import pdl_wait
from ..scores import dropout, exp, finish_softmax, finite, load_sample, scores_of, true
from .rows import Rows, add_weighted, dot_products, down, keys_seen, load_rows, place, store_rows, where_visible


@triton.jit
def attention_kernel(
    args: tl.tuple,
    tiles: tl.tensor,
    splits: tl.tensor,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    PACKED: tl.constexpr,
    STORE_PARTIALS: tl.constexpr,
    LOAD_SINK: tl.constexpr,
    STORE_STATS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of o, or with STORE_PARTIALS its sums over a share of the keys.

    The last queries go first, since under a causal mask they take longest. With PACKED above 1, the tile holds all the
    queries of that many heads, which share their k and v.
    """
    PARTS: tl.constexpr = triton.cdiv(G.v_size, G.block_v)
    b, head, tile, share = place(G.heads // PACKED, tiles, splits * PARTS)
    split, part = share // PARTS, share % PARTS
    first = (tiles - 1 - tile) * G.block_m
    head *= PACKED
    if PACKED > 1:
        row = tl.arange(0, G.block_m)
        h, i = head + row % PACKED, row // PACKED
    else:
        h, i = head, first + tl.arange(0, G.block_m)

    pdl_wait(USE_PDL)
    sample = load_sample(args, b, SAMPLE)
    queries = Rows(sample.queries, h, i)
    highest = tl.full((G.block_m,), float("-inf"), sample.scale.dtype)
    total = tl.zeros((G.block_m,), sample.scale.dtype)
    acc = tl.zeros((G.block_m, G.block_v), sample.scale.dtype)
    start, end = keys_seen(first, sample, G)
    if STORE_PARTIALS is not None:
        length = tl.cdiv(tl.maximum(end - start, 0), splits * G.block_n) * G.block_n
        start, end = start + split * length, tl.minimum(start + (split + 1) * length, end)
    for key in range(start, end, G.block_n):
        j = key + tl.arange(0, G.block_n)
        keys, values = Rows(sample.keys, head // G.k_group, j), Rows(sample.keys, head // G.v_group, j)
        products = dot_products(args, sample, LOAD_Q, queries, LOAD_K, keys, G.block_k, G.k_size, G)
        scores, _, given_dropout = scores_of(args, products, sample, down(h), i[:, None], j[None, :], G, SCORE)
        scores = where_visible(scores, sample, i[:, None], j[None, :], G)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = exp(scores - finite(higher)[:, None]), exp(highest - finite(higher))
        highest, total = higher, total * rescale + tl.sum(weights, 1)
        weights *= dropout(sample, down(h), i[:, None], j[None, :], G) * given_dropout
        v = load_rows(args, LOAD_V, values, part, G.block_v, G.v_size)
        acc = add_weighted(acc * rescale[:, None], weights, v, G)

    if STORE_PARTIALS is not None:
        row, d = (i * splits + split)[:, None], (part * G.block_v + tl.arange(0, G.block_v))[None, :]
        masks = (true(), true(), i[:, None] < sample.queries.stored, d < G.v_size)
        STORE_PARTIALS(args, (acc, highest[:, None], total[:, None]), (b, down(h), row, d), masks)
    else:
        factors = finish_softmax(args, highest, total, sample.queries, h, i, G, LOAD_SINK, STORE_STATS)
        store_rows(args, EPILOGUE, acc * factors[:, None], queries, part, G.v_size, (b, head, tile, part))


@triton.jit
def merge_kernel(
    args: tl.tuple,
    queries: tl.tensor,
    G: tl.constexpr,
    SPLITS: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_PARTIALS: tl.constexpr,
    LOAD_SINK: tl.constexpr,
    STORE_STATS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute a part of one row of o from the partial sums of all its splits."""
    b, h, query, part = place(G.heads, queries, triton.cdiv(G.v_size, G.block_v))
    row, d = (query * SPLITS + tl.arange(0, SPLITS))[:, None], (part * G.block_v + tl.arange(0, G.block_v))[None, :]

    pdl_wait(USE_PDL)
    span = load_sample(args, b, SAMPLE).queries
    masks = (true(), true(), row < span.stored * SPLITS, d < G.v_size)
    sums, maxima, totals = LOAD_PARTIALS(args, (b, h, row, d), masks)
    highest = tl.max(maxima, 0)
    shares = exp(maxima - finite(highest)[None, :])
    i = query + tl.arange(0, 1)
    factors = finish_softmax(args, highest, tl.sum(totals * shares, 0), span, h, i, G, LOAD_SINK, STORE_STATS)
    o = tl.sum(sums * shares, 0, keep_dims=True) * factors[:, None]
    store_rows(args, EPILOGUE, o, Rows(span, h, i), part, G.v_size, (b, h, query, part))


@triton.jit
def rng_dump_kernel(
    args: tl.tuple,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    STORE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Store which weights of one tile dropout keeps."""
    b, h, row_tile, column_tile = place(G.heads, row_tiles, column_tiles)
    i = (row_tile * G.block_m + tl.arange(0, G.block_m))[:, None]
    j = (column_tile * G.block_n + tl.arange(0, G.block_n))[None, :]

    pdl_wait(USE_PDL)
    sample = load_sample(args, b, SAMPLE)
    is_kept = (dropout(sample, h, i, j, G) != 0).to(sample.scale.dtype)
    STORE(args, (is_kept,), (b, h, i, j), (true(), true(), i < sample.queries.most, j < sample.keys.most), ())
