"""The portable backward kernels. Each result has one program that sums it in a fixed order, so the bits repeat.

Each kernel makes the weights p again from the statistics. With z the factors of dropout, the scores' gradient is
`ds = p * (z * (do @ v^T) - delta)`. Then `dq = scale * ds @ k`, `dk = scale * ds^T @ q` and `dv = (p * z)^T @ do`.
"""

import triton
import triton.language as tl

from ...codegen.language import pdl_wait, size_of
from ..scores import Sample, dropout, exp, finite, load_sample, scores_of, true
from .rows import (
    Rows,
    add_weighted,
    coordinates,
    dot_products,
    keys_seen,
    load_column,
    load_rows,
    place,
    queries_seeing,
)


@triton.jit
def score_gradients(
    args: tl.tuple,
    sample: Sample,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    KEYS_DOWN: tl.constexpr,
    G: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    LOAD_DO: tl.constexpr,
    LOAD_STATS: tl.constexpr,
    LOAD_DELTA: tl.constexpr,
) -> tl.tuple:
    """A tile of `p * z` and one of ds. They have a row for each query, or with KEYS_DOWN for each key."""
    queries = Rows(sample.index, h, i, sample.queries)
    keys, values = (
        Rows(sample.index, h // G.k_group, j, sample.keys),
        Rows(sample.index, h // G.v_group, j, sample.keys),
    )
    stats, delta = finite(load_column(args, LOAD_STATS, queries)), load_column(args, LOAD_DELTA, queries)
    if KEYS_DOWN:
        products = dot_products(args, sample, LOAD_K, keys, LOAD_Q, queries, G.block_k, G.k_size, G)
        d_weights = dot_products(args, sample, LOAD_V, values, LOAD_DO, queries, G.block_v, G.v_size, G)
        i, j, stats, delta = i[None, :], j[:, None], stats[None, :], delta[None, :]
    else:
        products = dot_products(args, sample, LOAD_Q, queries, LOAD_K, keys, G.block_k, G.k_size, G)
        d_weights = dot_products(args, sample, LOAD_DO, queries, LOAD_V, values, G.block_v, G.v_size, G)
        i, j, stats, delta = i[:, None], j[None, :], stats[:, None], delta[:, None]
    weights = exp(scores_of(args, products, sample, h, i, j, G, SCORE) - stats)
    factors = dropout(sample, h, i, j, G)
    return weights * factors, weights * (d_weights * factors - delta)


@triton.jit
def query_gradient_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    LOAD_DO: tl.constexpr,
    LOAD_STATS: tl.constexpr,
    LOAD_DELTA: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of dq. The last queries go first, as in the forward kernel."""
    TILES: tl.constexpr = triton.cdiv(G.queries, G.block_m)
    b, h, tile, part = place(G.heads, TILES, triton.cdiv(G.k_size, G.block_k))
    first = (TILES - 1 - tile) * G.block_m
    i = first + tl.arange(0, G.block_m)

    pdl_wait(USE_PDL)
    sample = load_sample(args, b, SAMPLE)
    dq = tl.zeros((G.block_m, G.block_k), sample.scale.dtype)
    start, end = keys_seen(first, sample, G)
    for key in range(start, end, G.block_n):
        j = key + tl.arange(0, G.block_n)
        _, ds = score_gradients(
            args, sample, h, i, j, False, G, LOAD_Q, LOAD_K, LOAD_V, SCORE, LOAD_DO, LOAD_STATS, LOAD_DELTA
        )
        k = load_rows(args, LOAD_K, Rows(b, h // G.k_group, j, sample.keys), part, G.block_k, G.k_size)
        dq = add_weighted(dq, ds, k, G)
    coords, masks = coordinates(Rows(b, h, i, G.queries), part, G.block_k, G.k_size)
    EPILOGUE(args, (dq * sample.scale,), coords, masks, (b, h, tile, part))


@triton.jit
def key_value_gradient_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    LOAD_DO: tl.constexpr,
    LOAD_STATS: tl.constexpr,
    LOAD_DELTA: tl.constexpr,
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,
    STORE_DK: tl.constexpr,
    STORE_DV: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of dk, of dv or of both, summed over the GROUP query heads that share it."""
    b, head, tile, part = place(G.heads // GROUP, triton.cdiv(G.keys, G.block_m), PARTS)
    j = tile * G.block_m + tl.arange(0, G.block_m)

    pdl_wait(USE_PDL)
    sample = load_sample(args, b, SAMPLE)
    dk = tl.zeros((G.block_m, G.block_k), sample.scale.dtype)
    dv = tl.zeros((G.block_m, G.block_v), sample.scale.dtype)
    start, end = queries_seeing(tile * G.block_m, sample, G)
    for member in range(GROUP):
        h = head * GROUP + member
        for query in range(start, end, G.block_n):
            i = query + tl.arange(0, G.block_n)
            queries = Rows(b, h, i, sample.queries)
            weights, ds = score_gradients(
                args, sample, h, i, j, True, G, LOAD_Q, LOAD_K, LOAD_V, SCORE, LOAD_DO, LOAD_STATS, LOAD_DELTA
            )
            if STORE_DV is not None:
                dv = add_weighted(dv, weights, load_rows(args, LOAD_DO, queries, part, G.block_v, G.v_size), G)
            if STORE_DK is not None:
                dk = add_weighted(dk, ds, load_rows(args, LOAD_Q, queries, part, G.block_k, G.k_size), G)

    if STORE_DV is not None:
        coords, masks = coordinates(Rows(b, head, j, G.keys), part, G.block_v, G.v_size)
        STORE_DV(args, (dv,), coords, masks, ())
    if STORE_DK is not None:
        coords, masks = coordinates(Rows(b, head, j, G.keys), part, G.block_k, G.k_size)
        STORE_DK(args, (dk * sample.scale,), coords, masks, ())


@triton.jit
def bias_gradient_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    LOAD_DO: tl.constexpr,
    LOAD_STATS: tl.constexpr,
    LOAD_DELTA: tl.constexpr,
    SUMMED: tl.constexpr,
    STORE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of the bias's gradient: ds, summed over each axis that SUMMED marks."""
    ROW_TILES: tl.constexpr = triton.cdiv(G.queries, G.block_m)
    COLUMN_TILES: tl.constexpr = triton.cdiv(G.keys, G.block_n)
    HEADS: tl.constexpr = G.heads if SUMMED[1] else 1
    ROWS: tl.constexpr = ROW_TILES if SUMMED[2] else 1
    COLUMNS: tl.constexpr = COLUMN_TILES if SUMMED[3] else 1
    b, h, row_tile, column_tile = place(G.heads // HEADS, ROW_TILES // ROWS, COLUMN_TILES // COLUMNS)
    i = row_tile * G.block_m + tl.arange(0, G.block_m)
    j = column_tile * G.block_n + tl.arange(0, G.block_n)

    pdl_wait(USE_PDL)
    total = tl.zeros((G.block_m, G.block_n), load_sample(args, b, SAMPLE).scale.dtype)
    for later in range(size_of(G.batch, args) if SUMMED[0] else 1):
        sample = load_sample(args, b + later, SAMPLE)
        for head in range(HEADS):
            for tile in range(ROWS * COLUMNS):
                rows, columns = i + tile // COLUMNS * G.block_m, j + tile % COLUMNS * G.block_n
                _, ds = score_gradients(
                    args, sample, h + head, rows, columns, False,
                    G, LOAD_Q, LOAD_K, LOAD_V, SCORE, LOAD_DO, LOAD_STATS, LOAD_DELTA,
                )  # fmt: skip
                total += ds
    for axis in tl.static_range(2):
        if SUMMED[2 + axis]:
            total = tl.broadcast_to(tl.sum(total, axis, keep_dims=True), (G.block_m, G.block_n))
    masks = (true(), true(), i[:, None] < G.queries, j[None, :] < G.keys)
    STORE(args, (total,), (b, h, i[:, None], j[None, :]), masks, ())
