"""Depthwise convolution and its gradients, without the tensor cores.

A tile is columns of output pixels, over all the images, by channels. A program slides it down the image, and loads each
row of x once for all the rows of taps that meet it. The taps stay in registers: the filter's in the fprop kernel, which
also serves dgrad, and their sums in the wgrad kernel. A thread has several columns `beside` each other, which share
those registers and most of their loads.

Where the tiles do not divide the channels, they run on into the next columns, and come out even after a `period`.

The registers leave room for few warps, so each loads some rows ahead, of the epilogue's images too. The loop is
unrolled by as many, because moving a value that is still on its way to another register would wait for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.language import pdl_wait, size_of
from ...codegen.pointwise_functions import convert
from ...gemm.problem import ConvAxis
from ...ir.size import SizeFormula


class Constants(NamedTuple):
    """The constexpr `G` of the two depthwise kernels."""

    h: ConvAxis
    w: ConvAxis
    beside: int
    """The adjacent output columns that one thread computes."""
    offsets: tuple[int, ...]
    """The columns of x that a thread loads, from its first."""
    picks: tuple[tuple[int, ...], ...]
    """For each of a thread's outputs, the index in `offsets` that each tap of a row takes."""
    runs: int
    """The runs of `beside` outputs in one row of an image."""
    columns: SizeFormula
    """The runs in one row of all the images together."""
    period: int
    """The columns after which the channel tiles come out even."""
    channels: int
    flips: bool
    phases: int
    """The rows of x that a step loads."""
    depth: int
    """The rows of output that one step's rows of x meet."""
    block_columns: int
    block_channels: int
    channel_tiles: int
    splits: int
    """The programs that share the rows in the fprop kernel, or the column tiles in the wgrad kernel."""
    block_rows: int
    ahead: int
    """The steps by which loads run ahead of the arithmetic."""


@triton.jit
def reached(position: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The index in x of a position along an axis with input dilation, and whether x has an element there."""
    exists = (position >= 0) & (position <= (A.size - 1) * A.input_dilation)
    if A.input_dilation > 1:
        exists &= tl.maximum(position, 0) % A.input_dilation == 0
        position = tl.maximum(position, 0) // A.input_dilation
    return position, exists


@triton.jit
def column_tile_count(args: tl.tuple, G: tl.constexpr) -> tl.tensor:
    return tl.cdiv(size_of(G.columns, args), G.block_columns * G.period)


@triton.jit
def place(args: tl.tuple, column_tile: tl.tensor, channel_tile: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """A tile's images, first columns and channels, and then the masks of its images and of its channels."""
    column = (column_tile * G.block_columns + tl.arange(0, G.block_columns))[:, None]
    c = (channel_tile * G.block_channels + tl.arange(0, G.block_channels))[None, :]
    if G.period > 1:
        column = column * G.period + c // G.channels
        c %= G.channels
    return column // G.runs, column % G.runs * G.beside, c, column < size_of(G.columns, args), c < G.channels


@triton.jit
def has_output(tile: tl.tuple, BESIDE: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """The mask of each thread's BESIDE-th output column. The last run of a row may be short."""
    is_certain: tl.constexpr = (G.runs - 1) * G.beside + BESIDE < G.w.outputs
    return tile[3] if is_certain else tile[3] & (tile[1] + BESIDE < G.w.outputs)


@triton.jit
def load_rows(args: tl.tuple, tile: tl.tuple, row: tl.tensor, G: tl.constexpr, LOAD_X: tl.constexpr) -> tl.tuple:
    """One step's tiles of x: one per offset, for each of an output row's first `phases` rows of taps."""
    n, q, c, n_ok, c_ok = tile
    loaded: tl.tuple = ()
    for phase in tl.static_range(G.phases):
        h, h_ok = reached(tl.cast(row, tl.int32) * G.h.stride - G.h.padding + phase, G.h)
        for i in tl.static_range(len(G.offsets)):
            w, w_ok = reached(q * G.w.stride - G.w.padding + G.offsets[i], G.w)
            loaded += (LOAD_X(args, (n, 0, h, w, c), (n_ok, n_ok, h_ok, w_ok, c_ok)),)
    return loaded


@triton.jit
def by_tap(inputs: tl.tuple, BESIDE: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """One step's tiles of x, in the order of the taps of a thread's BESIDE-th output."""
    picked: tl.tuple = ()
    for tap in tl.static_range(G.phases * G.w.taps):
        picked += (inputs[tap // G.w.taps * len(G.offsets) + G.picks[BESIDE][tap % G.w.taps]],)
    return picked


@triton.jit
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def table_of(value: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tuple of ROWS tuples of COLUMNS copies of a value.

    It is not `repeated` twice, because Triton would confuse the call on a tuple of one value with the call on that
    value.
    """
    rows: tl.tuple = ()
    for _ in tl.static_range(ROWS):
        rows += (repeated(value, COLUMNS),)
    return rows


@triton.jit
def slide(sums: tl.tuple, inputs: tl.tuple, weights: tl.tuple, G: tl.constexpr) -> tl.tuple:
    """One column's running sums, moved down a row and with this step's products added.

    The i-th sum is that of the output i rows above, so the last is complete.
    """
    STEP: tl.constexpr = G.h.stride * G.w.taps
    moved: tl.tuple = ()
    for above in tl.static_range(G.depth):
        total = sums[above - 1] if above > 0 else tl.zeros_like(sums[0])
        for i in tl.static_range(min(len(inputs), len(weights) - above * STEP)):
            total += inputs[i] * weights[above * STEP + i]
        moved += (total,)
    return moved


@triton.jit
def as_integer(x: tl.tensor) -> tl.tensor:
    """A whole float32 below 2^22 as an int32. It is read from the bits of a sum, to spare the conversion unit."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def output_at(tile: tl.tuple, p: tl.tensor, p_ok: tl.tensor, BESIDE: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """The coordinates and masks of each thread's BESIDE-th output column in row p."""
    n, q, c, n_ok, c_ok = tile
    return (n, 0, p, q + BESIDE, c), (n_ok, n_ok, p_ok, has_output(tile, BESIDE, G), c_ok)


@triton.jit
def fetch_row(
    args: tl.tuple, tile: tl.tuple, rows: tl.tuple, step: tl.tensor, G: tl.constexpr, FETCH: tl.constexpr
) -> tl.tuple:
    """The epilogue's images for each column of the row that a step completes, if that is in the range `rows`."""
    p = tl.cast(step, tl.int32) - (G.depth - 1)
    fetched: tl.tuple = ()
    for b in tl.static_range(G.beside):
        coords, masks = output_at(tile, p, (p >= rows[0]) & (p < rows[1]), b, G)
        fetched += (FETCH(args, coords, masks),)
    return fetched


@triton.jit
def depthwise_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_W: tl.constexpr,
    FETCH: tl.constexpr,
    START: tl.constexpr,
    EPILOGUE: tl.constexpr,
    END: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute `block_rows` output rows of one tile, for an fprop or a dgrad."""
    channel_tile = tl.program_id(0) % G.channel_tiles
    column_tiles = column_tile_count(args, G)
    column_tile = tl.program_id(0) // G.channel_tiles % column_tiles
    first = tl.program_id(0) // (G.channel_tiles * column_tiles) * G.block_rows
    end = tl.minimum(first + G.block_rows, G.h.outputs)
    slots = (tl.program_id(0) // G.channel_tiles, channel_tile)
    tile = place(args, column_tile, channel_tile, G)
    n, q, c, n_ok, c_ok = tile
    TAPS: tl.constexpr = G.h.taps * G.w.taps

    pdl_wait(USE_PDL)
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):  # as whole tiles, which gives them x's arrangement among the threads
        weights += (LOAD_W(args, (c + n * 0, TAPS - 1 - tap if G.flips else tap, 0), (c_ok, c_ok, c_ok)),)
    sums = table_of(tl.zeros((G.block_columns, G.block_channels), ACCUMULATOR), G.beside, G.depth)
    totals = START((G.block_columns, G.block_channels))
    coming: tl.tuple = ()
    fetched: tl.tuple = ()
    for i in tl.static_range(G.ahead):
        coming += (load_rows(args, tile, first + i, G, LOAD_X),)
        fetched += (fetch_row(args, tile, (first, end), first + i, G, FETCH),)
    for row in range(first, end + G.depth - 1, G.ahead):
        later: tl.tuple = ()
        fetched_later: tl.tuple = ()
        for i in tl.static_range(G.ahead):
            inputs = [convert(value, ACCUMULATOR) for value in coming[i]]
            moved: tl.tuple = ()
            for b in tl.static_range(G.beside):
                moved += (slide(sums[b], by_tap(inputs, b, G), weights, G),)
            sums = moved
            later += (load_rows(args, tile, row + i + G.ahead, G, LOAD_X),)
            p = tl.cast(row, tl.int32) + i - (G.depth - 1)
            if (p >= first) & (p < end):
                for b in tl.static_range(G.beside):
                    total = sums[b][G.depth - 1]
                    if coming[i][0].dtype == tl.int8:
                        total = as_integer(total)
                    coords, masks = output_at(tile, p, p < end, b, G)
                    totals = EPILOGUE(args, (total,) + fetched[i][b], coords, masks, slots, totals)
            fetched_later += (fetch_row(args, tile, (first, end), row + i + G.ahead, G, FETCH),)
        coming, fetched = later, fetched_later
    END(args, totals, (n, 0, first, q, c), (n_ok, n_ok, first < end, n_ok, c_ok), slots)


@triton.jit
def load_both(
    args: tl.tuple, tile: tl.tuple, row: tl.tensor, G: tl.constexpr, LOAD_X: tl.constexpr, LOAD_DY: tl.constexpr
) -> tl.tuple:
    """One wgrad step's tiles of x, and those of dy."""
    p = tl.cast(row, tl.int32)
    gradients: tl.tuple = ()
    for b in tl.static_range(G.beside):
        coords, masks = output_at(tile, p, p < G.h.outputs, b, G)
        gradients += (LOAD_DY(args, coords, masks),)
    return load_rows(args, tile, p, G, LOAD_X), gradients


@triton.jit
def add_products(sums: tl.tuple, inputs: tl.tuple, gradients: tl.tuple, exists: tl.tensor) -> tl.tuple:
    """The sums of some taps with their products of x and dy added, if that row of dy exists."""
    if exists:
        added: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            total = sums[i]
            for b in tl.static_range(len(gradients)):
                total += inputs[b][i] * gradients[b]
            added += (total,)
        sums = added
    return sums


@triton.jit
def slide_gradients(
    sums: tl.tuple, gradients: tl.tuple, loaded: tl.tuple, tile: tl.tuple, row: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """The taps' sums and the window of dy's rows, after one wgrad step.

    The i-th gradients are those of the outputs i rows above, and the i-th sums those of the taps that meet them.
    """
    ACCUMULATOR: tl.constexpr = sums[0][0].dtype
    x = [convert(value, ACCUMULATOR) for value in loaded[0]]
    inputs: tl.tuple = ()
    for b in tl.static_range(G.beside):
        taps = by_tap(x, b, G)
        if (G.runs - 1) * G.beside + b >= G.w.outputs:  # the zero of a missing output must not meet an infinity
            taps = [tl.where(has_output(tile, b, G), value, 0) for value in taps]
        inputs += (taps,)
    moved: tl.tuple = ([convert(value, ACCUMULATOR) for value in loaded[1]],)
    added: tl.tuple = ()
    for above in tl.static_range(G.depth):
        if above > 0:
            moved += (gradients[above - 1],)
        added += (add_products(sums[above], inputs, moved[above], (row >= above) & (row - above < G.h.outputs)),)
    return added, moved


@triton.jit
def depthwise_wgrad_kernel(
    args: tl.tuple,
    partials: tl.tensor,
    G: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_DY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sum each tap of one tile of channels over one split's column tiles, and store the split-K partials."""
    channel_tile, split = tl.program_id(0) % G.channel_tiles, tl.program_id(0) // G.channel_tiles
    ACCUMULATOR: tl.constexpr = partials.dtype.element_ty
    TAPS: tl.constexpr = G.h.taps * G.w.taps
    STEP: tl.constexpr = G.h.stride * G.w.taps
    zero = tl.zeros((G.block_columns, G.block_channels), ACCUMULATOR)
    sums: tl.tuple = ()
    for above in tl.static_range(G.depth):
        sums += (repeated(zero, min(G.phases * G.w.taps, TAPS - above * STEP)),)

    pdl_wait(USE_PDL)
    for column_tile in range(split, column_tile_count(args, G), G.splits):
        tile = place(args, column_tile, channel_tile, G)
        gradients = table_of(zero, G.depth, G.beside)
        coming: tl.tuple = ()
        for i in tl.static_range(G.ahead):
            coming += (load_both(args, tile, i, G, LOAD_X, LOAD_DY),)
        for row in range(0, G.h.outputs + G.depth - 1, G.ahead):
            later: tl.tuple = ()
            for i in tl.static_range(G.ahead):
                sums, gradients = slide_gradients(sums, gradients, coming[i], tile, row + i, G)
                later += (load_both(args, tile, row + i + G.ahead, G, LOAD_X, LOAD_DY),)
            coming = later

    c = channel_tile * G.block_channels + tl.arange(0, G.block_channels)
    for tap in tl.static_range(TAPS):
        offsets = (split * (G.period * G.channels) + c) * TAPS + (TAPS - 1 - tap if G.flips else tap)
        tl.store(partials + offsets, tl.sum(sums[tap // STEP][tap % STEP], 0), mask=c < G.period * G.channels)
