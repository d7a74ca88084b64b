"""The softmax of a consumer's queries, taken in one pass over their keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.wgmma import indices_along
from ..scores import LOG2E, Sample, exp, finite, scores_of
from .tiles import ROWS

_LEAST_SCALE = gl.constexpr(2.0**-126)  # in the place of 0, which would turn a masked score into NaN


class Queries(NamedTuple):
    """One consumer's part of a tile."""

    args: gl.tuple
    sample: Sample
    head: gl.tensor
    row: gl.tensor


class Softmax(NamedTuple):
    """For each query, its state after some steps."""

    highest: gl.tensor
    """The maximum so far, in the units of `score_unit`."""
    total: gl.tensor
    rescale: gl.tensor
    """The factor that the last step leaves for the sums before it."""


@gluon.jit
def score_unit(sample: Sample, P: gl.constexpr) -> gl.tensor:
    """The logit that a score of 1 stands for. If it is the scale, q has been given that one's sign."""
    return gl.to_tensor(1.0) if P.changes_scores else gl.maximum(gl.abs(sample.scale), _LEAST_SCALE)


@gluon.jit
def first_softmax(LAYOUT: gl.constexpr) -> Softmax:
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    return Softmax(zeros + float("-inf"), zeros, zeros)


@gluon.jit
def within_band(products: gl.tensor, row: gl.tensor, key: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """Minus infinity for the keys that a query does not see. Each is compared with its row's bounds as a constant."""
    LAYOUT: gl.constexpr = products.type.layout
    j = indices_along(1, G.block_n, LAYOUT)
    diagonal = row + (G.keys - G.queries) * G.bottom_right - key + indices_along(0, ROWS, LAYOUT)
    end = G.keys - key
    if G.right_reach is not None:
        end = gl.minimum(diagonal + G.right_reach + 1, end)
    visible = j < end
    if G.left_reach is not None:
        visible = visible & (j >= diagonal - G.left_reach)
    return gl.where(visible, products, float("-inf"))


@gluon.jit
def softmax_step(
    products: gl.tensor,
    softmax: Softmax,
    queries: Queries,
    key: gl.tensor,
    MASKED: gl.constexpr,
    G: gl.constexpr,
    P: gl.constexpr,
    SCORE: gl.constexpr,
) -> gl.tuple:
    """The weights of the block from `key` on, which are not yet divided by their total, and the new state."""
    if P.changes_scores:
        LAYOUT: gl.constexpr = products.type.layout
        i = queries.row + indices_along(0, ROWS, LAYOUT)
        j = key + indices_along(1, G.block_n, LAYOUT)
        scores = scores_of(queries.args, products, queries.sample, queries.head, i, j, G, SCORE)
        highest = gl.maximum(softmax.highest, gl.max(scores, 1))
        weights, rescale = exp(scores - finite(highest)[:, None]), exp(softmax.highest - finite(highest))
    else:
        scores = within_band(products, queries.row, key, G) if MASKED else products
        highest, factor = gl.maximum(softmax.highest, gl.max(scores, 1)), score_unit(queries.sample, P) * LOG2E
        shift = (finite(highest) if MASKED else highest) * factor
        weights, rescale = gl.exp2(scores * factor - shift[:, None]), gl.exp2(softmax.highest * factor - shift)
    return weights, Softmax(highest, softmax.total * rescale + gl.sum(weights, 1), rescale)


@gluon.jit
def finish_softmax(
    softmax: Softmax,
    queries: Queries,
    G: gl.constexpr,
    P: gl.constexpr,
    LOAD_SINK: gl.constexpr,
    STORE_STATS: gl.constexpr,
) -> gl.tensor:
    """Add the sink and store the statistics. Gives the factor that turns each query's sums into its result."""
    i = queries.row + gl.arange(0, ROWS, softmax.total.type.layout)
    coords, masks = (queries.sample.index, queries.head, i), (gl.to_tensor(True), gl.to_tensor(True), i < G.queries)
    highest, total, share = softmax.highest * score_unit(queries.sample, P), softmax.total, 1.0
    if LOAD_SINK is not None:
        sink = LOAD_SINK(queries.args, coords, masks)
        higher = gl.maximum(highest, sink)
        share = exp(highest - finite(higher))
        highest, total = higher, total * share + exp(sink - finite(higher))
    total = gl.where(total == 0, 1.0, total)
    if STORE_STATS is not None:
        STORE_STATS(queries.args, (highest + gl.log(total),), coords, masks, ())
    return share / total
