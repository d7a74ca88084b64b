"""The steps that attention's portable kernels share: finding blocks of rows, loading them and multiplying them.

A program owns `block_m` rows of one head and walks the rows of the other operand `block_n` at a time. A head that is
wider than a block is summed over in steps, and its results are shared among several programs, so every head size fits
in shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.language import multiply_add
from ...codegen.pointwise_functions import convert, opaque
from ..scores import Sample, Span, diagonal_shift, true


class Rows(NamedTuple):
    """A block of positions in one sample, with their head or a head for each. Those past the length read as zeros."""

    span: Span
    head: tl.tensor
    positions: tl.tensor


@triton.jit
def place(HEADS: tl.constexpr, tiles: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """This program's sample, head, tile of rows, and part of that tile's work."""
    program = tl.program_id(0)
    tile = program // parts
    return tile // tiles // HEADS, tile // tiles % HEADS, tile % tiles, program % parts


@triton.jit
def down(x: tl.tensor) -> tl.tensor:
    """One number, or one for each row, in a shape that broadcasts to a tile."""
    return x[:, None] if len(x.shape) > 0 else x


@triton.jit
def coordinates(rows: Rows, count: tl.tensor, part: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """A hook's `coords` and `masks` for one part of the head size, in those of these rows that are below `count`."""
    positions, d = rows.positions[:, None], (part * BLOCK + tl.arange(0, BLOCK))[None, :]
    coords = (rows.span.sample, down(rows.head), rows.span.first + positions, d)
    return coords, (true(), true(), positions < count, d < SIZE)


@triton.jit
def load_rows(
    args: tl.tuple, LOAD: tl.constexpr, rows: Rows, part: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    coords, masks = coordinates(rows, rows.span.length, part, BLOCK, SIZE)
    return LOAD(args, coords, masks)


@triton.jit
def store_rows(
    args: tl.tuple,
    STORE: tl.constexpr,
    values: tl.tensor,
    rows: Rows,
    part: tl.tensor,
    SIZE: tl.constexpr,
    slots: tl.tuple,
) -> None:
    """STORE may be an epilogue, whose reductions have their `slots`."""
    coords, masks = coordinates(rows, rows.span.stored, part, values.shape[1], SIZE)
    STORE(args, (values,), coords, masks, slots)


@triton.jit
def dot_products(
    args: tl.tuple,
    sample: Sample,
    LOAD_A: tl.constexpr,
    a_rows: Rows,
    LOAD_B: tl.constexpr,
    b_rows: Rows,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """The tile of each row of a with each row of b. If a head is one block, the compiler keeps the program's own."""
    acc = tl.zeros((G.block_m, G.block_n), sample.scale.dtype)
    for part in range(tl.cdiv(SIZE, BLOCK)):
        a = load_rows(args, LOAD_A, a_rows, tl.cast(part, tl.int32), BLOCK, SIZE)
        b = load_rows(args, LOAD_B, b_rows, tl.cast(part, tl.int32), BLOCK, SIZE)
        acc = multiply_add(a, tl.trans(b), acc, G.tf32, IN_PARTS=True)
    return acc


@triton.jit
def add_weighted(acc: tl.tensor, weights: tl.tensor, rows: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """acc + weights @ rows, with the weights rounded to the rows' type."""
    weights = convert(weights, rows.dtype)
    if rows.dtype == tl.float64:
        weights = opaque(weights)
    return multiply_add(weights, rows, acc, G.tf32, IN_PARTS=True)


@triton.jit
def where_visible(scores: tl.tensor, sample: Sample, i: tl.tensor, j: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Minus infinity where the bounds or the lengths hide key j from query i."""
    visible, diagonal = (i < sample.queries.length) & (j < sample.keys.length), i + diagonal_shift(sample, G)
    if G.left_reach is not None:
        visible &= j >= diagonal - G.left_reach
    if G.right_reach is not None:
        visible &= j <= diagonal + G.right_reach
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def reach(
    first: tl.tensor,
    length: tl.tensor,
    other_length: tl.tensor,
    shift: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    G: tl.constexpr,
) -> tl.tuple:
    """The range of the other operand's rows that the program's own meet, from the start of a block.

    Row r meets those from `r + shift - BEFORE` to `r + shift + AFTER`.
    """
    start, end = tl.zeros_like(first), tl.where(first < length, other_length, 0)
    if BEFORE is not None:
        start = tl.maximum(first + shift - BEFORE, 0) // G.block_n * G.block_n
    if AFTER is not None:
        end = tl.minimum(end, tl.minimum(first + G.block_m, length) + shift + AFTER)
    if G.few_walked is not None and G.few_walked <= G.block_n:  # with constants, no loop is left
        start, end = tl.cast(0, tl.int32), tl.cast(G.block_n, tl.int32)
    return start, end


@triton.jit
def keys_seen(first: tl.tensor, sample: Sample, G: tl.constexpr) -> tl.tuple:
    """The range of keys that the tile of queries from `first` on sees."""
    shift = diagonal_shift(sample, G)
    return reach(first, sample.queries.length, sample.keys.length, shift, G.left_reach, G.right_reach, G)


@triton.jit
def queries_seeing(first: tl.tensor, sample: Sample, G: tl.constexpr) -> tl.tuple:
    """The range of queries that see the tile of keys from `first` on."""
    shift = -diagonal_shift(sample, G)
    return reach(first, sample.keys.length, sample.queries.length, shift, G.right_reach, G.left_reach, G)
