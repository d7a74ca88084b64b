"""From products to weights, for portable and Gluon kernels alike. i counts a sample's queries, and j its keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.language import INTERPRETED
from .dropout import draw

LOG2E = tl.constexpr(math.log2(math.e))
OPERAND, SECOND_OPERAND, RESULT, SECOND_RESULT = map(tl.constexpr, range(4))
"""The positions in `Span.places`: those of q or k, of do or v, of o, dq or dk, and of dv."""


class Span(NamedTuple):
    """Where one sample's queries lie in their tensors, or its keys."""

    sample: tl.tensor
    """Its index along the first axis, which in a ragged batch is 0."""
    first: tl.tensor
    """Its first row, which is 0 except in a ragged batch."""
    length: tl.tensor
    stored: tl.tensor
    """The rows that it has in a result. Those past `length` are padding."""
    most: tl.tensor
    """The most rows of any sample."""
    places: tl.tuple
    """What TMA takes for `sample` in each of the side's operands and results. A ragged tensor has its own."""


class Sample(NamedTuple):
    """One entry of the batch, and the numbers that are given at run time."""

    index: tl.tensor
    queries: Span
    keys: Span
    scale: tl.tensor
    """It has the accumulators' type."""
    seed: tl.tensor
    offset: tl.tensor
    threshold: tl.tensor
    """The largest number with which dropout keeps a weight."""
    boost: tl.tensor
    """The factor of a weight that is kept."""


@triton.jit
def true() -> tl.tensor:
    """The mask of a scalar coordinate. Gluon has no scalar `full`, and Triton 3.9's interpreter gets the cast wrong."""
    return tl.full((), True, tl.int1) if INTERPRETED else tl.cast(1, tl.int1)


@triton.jit
def load_sample(args: tl.tuple, b: tl.tensor, SAMPLE: tl.constexpr) -> Sample:
    q, k, scale, seed, offset, threshold, boost = SAMPLE(args, (b,), (true(),))
    queries, keys = Span(q[0], q[1], q[2], q[3], q[4], q[5]), Span(k[0], k[1], k[2], k[3], k[4], k[5])
    return Sample(b, queries, keys, scale, seed, offset, threshold, boost)


@triton.jit
def load_column(args: tl.tuple, LOAD: tl.constexpr, queries: Span, h: tl.tensor, i: tl.tensor) -> tl.tensor:
    """One number for each of these queries, and 0 for those past the length."""
    return LOAD(args, (queries.sample, h, queries.first + i), (true(), true(), i < queries.length))


@triton.jit
def diagonal_shift(sample: Sample, G: tl.constexpr) -> tl.tensor:
    """The key on the first query's diagonal."""
    return (sample.keys.length - sample.queries.length) * G.bottom_right


@triton.jit
def score_coordinates(sample: Sample, h: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tuple:
    """The `coords` and `masks` that SCORE takes."""
    return (sample.index, h, i, j), (true(), true(), i < sample.queries.length, j < sample.keys.length)


@triton.jit
def scores_of(
    args: tl.tuple,
    products: tl.tensor,
    sample: Sample,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    G: tl.constexpr,
    SCORE: tl.constexpr,
) -> tl.tuple:
    """The logits for a tile of q @ k^T, before the bounds and the lengths hide any. Then the rest that SCORE gives."""
    coords, masks = score_coordinates(sample, h, i, j)
    scores, slopes, given_dropout = SCORE(args, (products * sample.scale,), coords, masks)
    if G.alibi_heads:
        steps = tl.where(h < G.alibi_heads, 2 * h + 2, 2 * (h - G.alibi_heads) + 1).to(scores.dtype)
        scores += tl.exp2(steps * (-4 / G.alibi_heads)) * (j - i).to(scores.dtype)
    return tl.broadcast(scores, products)[0], slopes, given_dropout


@triton.jit
def through_slopes(
    args: tl.tuple, d_scores: tl.tensor, slopes: tl.tensor, place: tl.tuple, G: tl.constexpr, SCORE: tl.constexpr
) -> tl.tensor:
    """The gradient of the scaled products from that of the scores. `place` is from `score_coordinates`."""
    if len(slopes.shape) == 0:
        d_products = d_scores * slopes
    else:
        changed = SCORE(args, (slopes, d_scores), place[0], place[1]) if G.has_score_gradient else d_scores * slopes
        d_products = tl.where(d_scores == 0, 0.0, changed)  # where a key is hidden, its slope may be NaN
    return d_products


@triton.jit
def finite(highest: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores. If all are minus infinity, so that its weights are 0, it is 0."""
    return tl.where(highest == float("-inf"), 0.0, highest)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Of a score less its row's maximum. `tl.exp` spends three more instructions on results too small to count."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * LOG2E)


@triton.jit
def dropout(sample: Sample, h: tl.tensor, i: tl.tensor, j: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The factor of each weight."""
    factors = tl.cast(1, sample.scale.dtype)
    if G.has_dropout:
        is_kept = draw(sample.seed, sample.offset, sample.index, h, i, j) <= sample.threshold.to(tl.uint32)
        factors = tl.where(is_kept, sample.boost, 0.0)
    return factors


@triton.jit
def finish_softmax(
    args: tl.tuple,
    highest: tl.tensor,
    total: tl.tensor,
    queries: Span,
    h: tl.tensor,
    i: tl.tensor,
    G: tl.constexpr,
    LOAD_SINK: tl.constexpr,
    STORE_STATS: tl.constexpr,
) -> tl.tensor:
    """Add the sink and store the statistics. Gives the factor that turns each query's sums into its result.

    `highest` is each query's largest logit, and `total` the sum of its weights relative to that.
    """
    share = 1.0
    if LOAD_SINK is not None:
        sink = load_column(args, LOAD_SINK, queries, h, i)
        higher = tl.maximum(highest, sink)
        share = exp(highest - finite(higher))
        highest, total = higher, total * share + exp(sink - finite(higher))
    exists, divisor = i < queries.length, total if G.empty_rows_give_nan else tl.where(total == 0, 1.0, total)
    if STORE_STATS is not None:
        stats = tl.where(exists, highest + tl.log(divisor), float("-inf"))
        given = (stats, tl.where(exists, highest, float("-inf")), tl.where(exists, total, 0.0))
        STORE_STATS(args, given, (queries.sample, h, queries.first + i), (true(), true(), i < queries.stored), ())
    return tl.where(exists, share / divisor, 0.0)
