"""The portable forward kernel, which takes each softmax in one pass and rescales its sums as the maximum grows."""

import triton
import triton.language as tl

from ...codegen.language import pdl_wait
from ..scores import dropout, exp, finite, load_sample, scores_of, true
from .rows import Rows, add_weighted, coordinates, dot_products, down, keys_seen, load_column, load_rows, place


@triton.jit
def attention_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    PACKED: tl.constexpr,
    LOAD_SINK: tl.constexpr,
    STORE_STATS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of o. The last queries go first, since under a causal mask they take longest.

    With PACKED above 1, the tile holds all the queries of that many heads, which share their k and v.
    """
    TILES: tl.constexpr = triton.cdiv(G.queries, G.block_m)
    b, head, tile, part = place(G.heads // PACKED, TILES, triton.cdiv(G.v_size, G.block_v))
    first = (TILES - 1 - tile) * G.block_m
    head *= PACKED
    if PACKED > 1:
        row = tl.arange(0, G.block_m)
        h, i = head + row % PACKED, row // PACKED
    else:
        h, i = head, first + tl.arange(0, G.block_m)

    pdl_wait(USE_PDL)
    sample = load_sample(args, b, SAMPLE)
    queries = Rows(b, h, i, sample.queries)
    highest = tl.full((G.block_m,), float("-inf"), sample.scale.dtype)
    if LOAD_SINK is not None:
        highest = tl.where(i < sample.queries, load_column(args, LOAD_SINK, queries), highest)
    total = tl.full((G.block_m,), 1, sample.scale.dtype)  # the sink's weight
    acc = tl.zeros((G.block_m, G.block_v), sample.scale.dtype)
    start, end = keys_seen(first, sample, G)
    for key in range(start, end, G.block_n):
        j = key + tl.arange(0, G.block_n)
        keys, values = Rows(b, head // G.k_group, j, sample.keys), Rows(b, head // G.v_group, j, sample.keys)
        products = dot_products(args, sample, LOAD_Q, queries, LOAD_K, keys, G.block_k, G.k_size, G)
        scores = scores_of(args, products, sample, down(h), i[:, None], j[None, :], G, SCORE)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = exp(scores - finite(higher)[:, None]), exp(highest - finite(higher))
        highest, total = higher, total * rescale + tl.sum(weights, 1)
        weights *= dropout(sample, down(h), i[:, None], j[None, :], G)
        v = load_rows(args, LOAD_V, values, part, G.block_v, G.v_size)
        acc = add_weighted(acc * rescale[:, None], weights, v, G)

    total = tl.where(total == 0, 1.0, total)
    if STORE_STATS is not None:
        STORE_STATS(args, (highest + tl.log(total),), (b, h, i), (true(), part == 0, i < G.queries), ())
    coords, masks = coordinates(Rows(b, h, i, G.queries), part, G.block_v, G.v_size)
    EPILOGUE(args, (acc * (1 / total)[:, None],), coords, masks, (b, head, tile, part))
