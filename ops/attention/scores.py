"""From products to weights, for portable and Gluon kernels alike. i counts queries, and j keys."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.language import INTERPRETED
from ..rng.engine import philox_uniforms

LOG2E = tl.constexpr(math.log2(math.e))


class Sample(NamedTuple):
    """One entry of the batch, and the numbers that are given at run time."""

    index: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    scale: tl.tensor
    """It has the accumulators' type."""
    seed: tl.tensor
    offset: tl.tensor
    kept: tl.tensor
    """The probability that dropout keeps a weight."""


@triton.jit
def true() -> tl.tensor:
    """The mask of a scalar coordinate. Gluon has no scalar `full`, and Triton 3.9's interpreter gets the cast wrong."""
    return tl.full((), True, tl.int1) if INTERPRETED else tl.cast(1, tl.int1)


@triton.jit
def load_sample(args: tl.tuple, b: tl.tensor, SAMPLE: tl.constexpr) -> Sample:
    queries, keys, scale, seed, offset, kept = SAMPLE(args, (b,), (true(),))
    return Sample(b, queries, keys, scale, seed, offset, kept)


@triton.jit
def diagonal_shift(sample: Sample, G: tl.constexpr) -> tl.tensor:
    """The key on the first query's diagonal."""
    return (sample.keys - sample.queries) * G.bottom_right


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
) -> tl.tensor:
    """The logits for a tile of q @ k^T, which are minus infinity where query i does not see key j."""
    i_ok, j_ok = i < sample.queries, j < sample.keys
    scores = SCORE(args, (products * sample.scale,), (sample.index, h, i, j), (true(), true(), i_ok, j_ok))
    if G.alibi_heads:
        steps = tl.where(h < G.alibi_heads, 2 * h + 2, 2 * (h - G.alibi_heads) + 1).to(scores.dtype)
        scores += tl.exp2(steps * (-4 / G.alibi_heads)) * (j - i).to(scores.dtype)
    visible, diagonal = i_ok & j_ok, i + diagonal_shift(sample, G)
    if G.left_reach is not None:
        visible &= j >= diagonal - G.left_reach
    if G.right_reach is not None:
        visible &= j <= diagonal + G.right_reach
    return tl.where(visible, scores, float("-inf"))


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
    """The factor of each weight. It depends on the weight's position alone, so every kernel draws the same."""
    factor = tl.full((), 1, sample.scale.dtype)
    if G.has_dropout:
        index = ((sample.index.to(tl.int64) * G.heads + h) * G.queries + i) * G.keys + j
        uniform, _ = philox_uniforms(sample.seed, index, sample.offset)
        factor = tl.where(uniform < sample.kept, factor / sample.kept, 0.0)
    return factor
