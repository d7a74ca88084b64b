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
from ..scores import Sample, diagonal_shift, true


class Rows(NamedTuple):
    """A block of positions in one sample, with their head or a head for each. Those from `length` on read as zeros."""

    sample: tl.tensor
    head: tl.tensor
    positions: tl.tensor
    length: tl.tensor


@triton.jit
def place(HEADS: tl.constexpr, TILES: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """This program's sample, head, tile of rows, and part of the head size."""
    program = tl.program_id(0)
    return (
        program // PARTS // TILES // HEADS,
        program // PARTS // TILES % HEADS,
        program // PARTS % TILES,
        program % PARTS,
    )


@triton.jit
def down(x: tl.tensor) -> tl.tensor:
    """One number, or one for each row, in a shape that broadcasts to a tile."""
    return x[:, None] if len(x.shape) > 0 else x


@triton.jit
def coordinates(rows: Rows, part: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """A hook's `coords` and `masks` for one part of these rows."""
    positions, d = rows.positions[:, None], (part * BLOCK + tl.arange(0, BLOCK))[None, :]
    return (rows.sample, down(rows.head), positions, d), (true(), true(), positions < rows.length, d < SIZE)


@triton.jit
def load_rows(
    args: tl.tuple, LOAD: tl.constexpr, rows: Rows, part: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    coords, masks = coordinates(rows, part, BLOCK, SIZE)
    return LOAD(args, coords, masks)


@triton.jit
def load_column(args: tl.tuple, LOAD: tl.constexpr, rows: Rows) -> tl.tensor:
    """One number for each of these rows."""
    return LOAD(args, (rows.sample, rows.head, rows.positions), (true(), true(), rows.positions < rows.length))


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
        acc = multiply_add(a, tl.trans(b), acc, G.tf32)
    return acc


@triton.jit
def add_weighted(acc: tl.tensor, weights: tl.tensor, rows: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """acc + weights @ rows, with the weights rounded to the rows' type."""
    weights = convert(weights, rows.dtype)
    if rows.dtype == tl.float64:
        weights = opaque(weights)
    return multiply_add(weights, rows, acc, G.tf32)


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
    return start, end


@triton.jit
def keys_seen(first: tl.tensor, sample: Sample, G: tl.constexpr) -> tl.tuple:
    """The range of keys that the tile of queries from `first` on sees."""
    return reach(first, sample.queries, sample.keys, diagonal_shift(sample, G), G.left_reach, G.right_reach, G)


@triton.jit
def queries_seeing(first: tl.tensor, sample: Sample, G: tl.constexpr) -> tl.tuple:
    """The range of queries that see the tile of keys from `first` on."""
    return reach(first, sample.keys, sample.queries, -diagonal_shift(sample, G), G.right_reach, G.left_reach, G)
