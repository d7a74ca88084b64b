"""Depthwise convolution and its gradients, without the tensor cores.

A tile is columns of output pixels, over all the images, by channels. A program slides it down the image, and loads each
row of x once for all the rows of taps that meet it. The taps stay in registers: the filter's in the forward kernel,
which also serves the data gradient, and their sums in the filter gradient's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...pointwise.functions import convert
from ...runtime.language import await_inputs
from ..correlation import Sweep


class Geometry(NamedTuple):
    h: Sweep
    w: Sweep
    columns: int
    channels: int
    flips: bool
    phases: int
    """The rows of x that a step loads."""
    depth: int
    """The rows of output that those meet."""
    block_columns: int
    block_channels: int
    column_tiles: int
    channel_tiles: int
    splits: int
    """Of the rows in the forward kernel, and of the column tiles in the filter gradient's."""
    block_rows: int


@triton.jit
def reached(position: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """Where x is read, and whether that exists."""
    exists = (position >= 0) & (position <= (A.size - 1) * A.spread)
    if A.spread > 1:
        exists &= tl.maximum(position, 0) % A.spread == 0
        position = tl.maximum(position, 0) // A.spread
    return position, exists


@triton.jit
def place(column_tile: tl.tensor, channel_tile: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The tile's images, columns and channels, and the masks of the first and the last."""
    column = (column_tile * G.block_columns + tl.arange(0, G.block_columns))[:, None]
    c = (channel_tile * G.block_channels + tl.arange(0, G.block_channels))[None, :]
    return column // G.w.outputs, column % G.w.outputs, c, column < G.columns, c < G.channels


@triton.jit
def load_rows(args: tl.tuple, tile: tl.tuple, row: tl.tensor, G: tl.constexpr, LOAD_X: tl.constexpr) -> tl.tuple:
    """For an output row's first `phases` rows of taps, a tile of x per tap."""
    n, q, c, n_ok, c_ok = tile
    loaded: tl.tuple = ()
    for phase in tl.static_range(G.phases):
        h, h_ok = reached(tl.cast(row, tl.int32) * G.h.stride - G.h.padding + phase, G.h)
        for s in tl.static_range(G.w.taps):
            w, w_ok = reached(q * G.w.stride - G.w.padding + s * G.w.dilation, G.w)
            loaded += (LOAD_X(args, (n, 0, h, w, c), (n_ok, n_ok, h_ok, w_ok, c_ok)),)
    return loaded


@triton.jit
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def depthwise_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_W: tl.constexpr,
    EPILOGUE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    channel_tile = tl.program_id(0) % G.channel_tiles
    column_tile = tl.program_id(0) // G.channel_tiles % G.column_tiles
    first = tl.program_id(0) // (G.channel_tiles * G.column_tiles) * G.block_rows
    tile = place(column_tile, channel_tile, G)
    n, q, c, n_ok, c_ok = tile
    TAPS: tl.constexpr = G.h.taps * G.w.taps
    STEP: tl.constexpr = G.h.stride * G.w.taps

    await_inputs(OVERLAP)
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):  # as whole tiles, which gives them x's arrangement among the threads
        weights += (LOAD_W(args, (c + n * 0, TAPS - 1 - tap if G.flips else tap, 0), (c_ok, c_ok, c_ok)),)
    zero = tl.zeros((G.block_columns, G.block_channels), ACCUMULATOR)
    sums = repeated(zero, G.depth)  # the i-th is that of the output i rows above
    coming = load_rows(args, tile, first, G, LOAD_X)
    for row in range(first, tl.minimum(first + G.block_rows, G.h.outputs) + G.depth - 1):
        inputs = [convert(value, ACCUMULATOR) for value in coming]
        coming = load_rows(args, tile, row + 1, G, LOAD_X)
        moved: tl.tuple = ()
        for above in tl.static_range(G.depth):
            total = sums[above - 1] if above > 0 else zero
            for i in tl.static_range(min(len(inputs), TAPS - above * STEP)):
                total += inputs[i] * weights[above * STEP + i]
            moved += (total,)
        sums = moved
        p = tl.cast(row, tl.int32) - (G.depth - 1)
        if p >= first:
            slots = (column_tile * G.h.outputs + p, channel_tile)
            EPILOGUE(args, (sums[G.depth - 1],), (n, 0, p, q, c), (n_ok, n_ok, p >= 0, n_ok, c_ok), slots)


@triton.jit
def load_gradients(args: tl.tuple, tile: tl.tuple, row: tl.tensor, G: tl.constexpr, LOAD_DY: tl.constexpr) -> tl.tensor:
    n, q, c, n_ok, c_ok = tile
    p = tl.cast(row, tl.int32)
    return LOAD_DY(args, (n, 0, p, q, c), (n_ok, n_ok, p < G.h.outputs, n_ok, c_ok))


@triton.jit
def add_products(sums: tl.tuple, inputs: tl.tuple, gradients: tl.tensor, exists: tl.tensor) -> tl.tuple:
    if exists:
        added: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            added += (sums[i] + inputs[i] * gradients,)
        sums = added
    return sums


@triton.jit
def depthwise_filter_gradient_kernel(
    args: tl.tuple,
    parts: tl.tensor,
    G: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_DY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    channel_tile, split = tl.program_id(0) % G.channel_tiles, tl.program_id(0) // G.channel_tiles
    ACCUMULATOR: tl.constexpr = parts.dtype.element_ty
    TAPS: tl.constexpr = G.h.taps * G.w.taps
    STEP: tl.constexpr = G.h.stride * G.w.taps
    zero = tl.zeros((G.block_columns, G.block_channels), ACCUMULATOR)
    sums: tl.tuple = ()  # the i-th holds those of the taps that meet the output i rows above
    for above in tl.static_range(G.depth):
        sums += (repeated(zero, min(G.phases * G.w.taps, TAPS - above * STEP)),)

    await_inputs(OVERLAP)
    for column_tile in range(split, G.column_tiles, G.splits):
        tile = place(column_tile, channel_tile, G)
        gradients = repeated(zero, G.depth)
        coming, next_gradients = load_rows(args, tile, 0, G, LOAD_X), load_gradients(args, tile, 0, G, LOAD_DY)
        for row in range(G.h.outputs + G.depth - 1):
            inputs = [convert(value, ACCUMULATOR) for value in coming]
            moved: tl.tuple = (convert(next_gradients, ACCUMULATOR),)
            coming = load_rows(args, tile, row + 1, G, LOAD_X)
            next_gradients = load_gradients(args, tile, row + 1, G, LOAD_DY)
            added: tl.tuple = ()
            for above in tl.static_range(G.depth):
                if above > 0:
                    moved += (gradients[above - 1],)
                added += (
                    add_products(sums[above], inputs, moved[above], (row >= above) & (row - above < G.h.outputs)),
                )
            sums, gradients = added, moved

    c = channel_tile * G.block_channels + tl.arange(0, G.block_channels)
    for tap in tl.static_range(TAPS):
        offsets = (split * G.channels + c) * TAPS + (TAPS - 1 - tap if G.flips else tap)
        tl.store(parts + offsets, tl.sum(sums[tap // STEP][tap % STEP], 0), mask=c < G.channels)
