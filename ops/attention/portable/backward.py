"""The portable backward kernels. Each result has one program that sums it in a fixed order, so the bits repeat.

Each kernel makes the weights p again from the statistics. With z the factors of dropout, the scores' gradient is
`ds = p * (z * (do @ v^T) - delta)`. Then `dq = scale * ds @ k`, `dk = scale * ds^T @ q` and `dv = (p * z)^T @ do`.
delta, the dot product of each row of o with its gradient, comes from a kernel that runs before the others.
"""

import triton
import triton.language as tl

from ...codegen.language import pdl_wait, size_of
from ..scores import (
    Sample,
    dropout,
    exp,
    finite,
    load_column,
    load_sample,
    score_coordinates,
    scores_of,
    through_slopes,
    true,
)
from .rows import (
    Rows,
    add_weighted,
    dot_products,
    keys_seen,
    load_rows,
    place,
    queries_seeing,
    store_rows,
    where_visible,
)


@triton.jit
def delta_kernel(
    args: tl.tuple,
    tiles: tl.tensor,
    G: tl.constexpr,
    SAMPLE: tl.constexpr,
    LOAD_O: tl.constexpr,
    LOAD_DO: tl.constexpr,
    STORE_DELTA: tl.constexpr,
    LOAD_STATS: tl.constexpr,
    LOAD_SINK: tl.constexpr,
    STORE_SINK_TERMS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute delta for one tile of queries, and their terms of the sink's gradient."""
    b, h, tile, _ = place(G.heads, tiles, 1)
    i = tile * G.block_m + tl.arange(0, G.block_m)

    pdl_wait(USE_PDL)
    sample = load_sample(args, b, SAMPLE)
    span, delta = sample.queries, tl.zeros((G.block_m,), sample.scale.dtype)
    for part in range(tl.cdiv(G.v_size, G.block_v)):
        o = load_rows(args, LOAD_O, Rows(span, h, i), tl.cast(part, tl.int32), G.block_v, G.v_size)
        delta += tl.sum(o * load_rows(args, LOAD_DO, Rows(span, h, i), tl.cast(part, tl.int32), G.block_v, G.v_size), 1)
    STORE_DELTA(args, (delta,), (span.sample, h, span.first + i), (true(), true(), i < span.stored), ())
    if STORE_SINK_TERMS is not None:
        weights = exp(load_column(args, LOAD_SINK, span, h, i) - finite(load_column(args, LOAD_STATS, span, h, i)))
        terms = tl.where(i < span.length, -weights * delta, 0.0)
        STORE_SINK_TERMS(args, (terms,), (b, h, i), (true(), true(), i < span.most), ())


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
    """A tile of `p * z` and one of ds. They have a row for each query, or with KEYS_DOWN for each key.

    ds is taken back through the score function, if SCORE gives its slope.
    """
    queries = Rows(sample.queries, h, i)
    keys, values = Rows(sample.keys, h // G.k_group, j), Rows(sample.keys, h // G.v_group, j)
    stats = finite(load_column(args, LOAD_STATS, sample.queries, h, i))
    delta = load_column(args, LOAD_DELTA, sample.queries, h, i)
    if KEYS_DOWN:
        products = dot_products(args, sample, LOAD_K, keys, LOAD_Q, queries, G.block_k, G.k_size, G)
        d_weights = dot_products(args, sample, LOAD_V, values, LOAD_DO, queries, G.block_v, G.v_size, G)
        i, j, stats, delta = i[None, :], j[:, None], stats[None, :], delta[None, :]
    else:
        products = dot_products(args, sample, LOAD_Q, queries, LOAD_K, keys, G.block_k, G.k_size, G)
        d_weights = dot_products(args, sample, LOAD_DO, queries, LOAD_V, values, G.block_v, G.v_size, G)
        i, j, stats, delta = i[:, None], j[None, :], stats[:, None], delta[:, None]
    scores, slopes, given_dropout = scores_of(args, products, sample, h, i, j, G, SCORE)
    weights, factors = exp(where_visible(scores, sample, i, j, G) - stats), dropout(sample, h, i, j, G) * given_dropout
    d_scores = weights * (d_weights * factors - delta)
    return weights * factors, through_slopes(args, d_scores, slopes, score_coordinates(sample, h, i, j), G, SCORE)


@triton.jit
def query_gradient_kernel(
    args: tl.tuple,
    tiles: tl.tensor,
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
    b, h, tile, part = place(G.heads, tiles, triton.cdiv(G.k_size, G.block_k))
    first = (tiles - 1 - tile) * G.block_m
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
        k = load_rows(args, LOAD_K, Rows(sample.keys, h // G.k_group, j), part, G.block_k, G.k_size)
        dq = add_weighted(dq, ds, k, G)
    store_rows(args, EPILOGUE, dq * sample.scale, Rows(sample.queries, h, i), part, G.k_size, (b, h, tile, part))


@triton.jit
def key_value_gradient_kernel(
    args: tl.tuple,
    tiles: tl.tensor,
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
    b, head, tile, part = place(G.heads // GROUP, tiles, PARTS)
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
            queries = Rows(sample.queries, h, i)
            weights, ds = score_gradients(
                args, sample, h, i, j, True, G, LOAD_Q, LOAD_K, LOAD_V, SCORE, LOAD_DO, LOAD_STATS, LOAD_DELTA
            )
            if STORE_DV is not None:
                dv = add_weighted(dv, weights, load_rows(args, LOAD_DO, queries, part, G.block_v, G.v_size), G)
            if STORE_DK is not None:
                dk = add_weighted(dk, ds, load_rows(args, LOAD_Q, queries, part, G.block_k, G.k_size), G)

    if STORE_DV is not None:
        store_rows(args, STORE_DV, dv, Rows(sample.keys, head, j), part, G.v_size, ())
    if STORE_DK is not None:
        store_rows(args, STORE_DK, dk * sample.scale, Rows(sample.keys, head, j), part, G.k_size, ())


@triton.jit
def bias_gradient_kernel(
    args: tl.tuple,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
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
    HEADS: tl.constexpr = G.heads if SUMMED[1] else 1
    down = row_tiles if SUMMED[2] else 1
    across = column_tiles if SUMMED[3] else 1
    b, h, row_tile, column_tile = place(G.heads // HEADS, row_tiles // down, column_tiles // across)
    i = row_tile * G.block_m + tl.arange(0, G.block_m)
    j = column_tile * G.block_n + tl.arange(0, G.block_n)

    pdl_wait(USE_PDL)
    own = load_sample(args, b, SAMPLE)
    total = tl.zeros((G.block_m, G.block_n), own.scale.dtype)
    for later in range(size_of(G.batch, args) if SUMMED[0] else 1):
        sample = load_sample(args, b + later, SAMPLE)
        for head in range(HEADS):
            for tile in range(down * across):
                rows, columns = i + tile // across * G.block_m, j + tile % across * G.block_n
                _, ds = score_gradients(
                    args, sample, h + head, rows, columns, False,
                    G, LOAD_Q, LOAD_K, LOAD_V, SCORE, LOAD_DO, LOAD_STATS, LOAD_DELTA,
                )  # fmt: skip
                total += ds
    for axis in tl.static_range(2):
        if SUMMED[2 + axis]:
            total = tl.broadcast_to(tl.sum(total, axis, keep_dims=True), (G.block_m, G.block_n))
    masks = (true(), true(), i[:, None] < own.queries.most, j[None, :] < own.keys.most)
    STORE(args, (total,), (b, h, i[:, None], j[None, :]), masks, ())
