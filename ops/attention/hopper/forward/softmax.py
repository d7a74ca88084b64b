"""The softmax of a consumer's queries, taken in one pass over their keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....hopper.wgmma import indices_along
from ...scores import LOG2E, Sample, dropout, exp, finite, scores_of
from ..tiles import ROWS, Tile
from ..warpgroup import within_band

_LEAST_SCALE = gl.constexpr(2.0**-126)  # in the place of 0, which would turn a masked score into NaN


class Softmax(NamedTuple):
    """For each query, its state after some steps."""

    highest: gl.tensor
    """The maximum so far, in the units of `score_unit`."""
    total: gl.tensor
    rescale: gl.tensor
    """The factor that the last step leaves for the sums before it."""


@gluon.jit
def score_unit(sample: Sample, G: gl.constexpr) -> gl.tensor:
    """The logit that a score of 1 stands for. If it is the scale, q has been given that one's sign."""
    return gl.to_tensor(1.0) if G.changes_scores else gl.maximum(gl.abs(sample.scale), _LEAST_SCALE)


@gluon.jit
def first_softmax(LAYOUT: gl.constexpr) -> Softmax:
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    return Softmax(zeros + float("-inf"), zeros, zeros)


@gluon.jit
def softmax_step(
    args: gl.tuple,
    products: gl.tensor,
    softmax: Softmax,
    tile: Tile,
    key: gl.tensor,
    MASKED: gl.constexpr,
    G: gl.constexpr,
    SCORE: gl.constexpr,
) -> gl.tuple:
    """The weights of the block from `key` on, which are not yet divided by their total, and the new state."""
    LAYOUT: gl.constexpr = products.type.layout
    i, j = tile.row + indices_along(0, ROWS, LAYOUT), key + indices_along(1, G.block_n, LAYOUT)
    scores, given_dropout = products, 1.0
    if G.changes_scores:
        scores, _, given_dropout = scores_of(args, products, tile.sample, tile.head, i, j, G, SCORE)
    if MASKED:
        scores = within_band(scores, tile, key, False, G)
    highest = gl.maximum(softmax.highest, gl.max(scores, 1))
    if G.changes_scores:
        weights, rescale = exp(scores - finite(highest)[:, None]), exp(softmax.highest - finite(highest))
    else:
        factor = score_unit(tile.sample, G) * LOG2E
        shift = (finite(highest) if MASKED else highest) * factor
        weights, rescale = gl.exp2(scores * factor - shift[:, None]), gl.exp2(softmax.highest * factor - shift)
    total = softmax.total * rescale + gl.sum(weights, 1)
    return weights * dropout(tile.sample, tile.head, i, j, G) * given_dropout, Softmax(highest, total, rescale)
