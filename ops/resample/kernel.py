"""One kernel for all resampling. A tile is destination pixels by channels, and gathers from the source.

Along each axis, an output o takes input i with a whole-number weight, over a divisor that depends on o alone. Forward,
a pixel sums over the inputs that it covers. Backward, it sums over the outputs that cover it, so no two programs write
one element. Max pooling keeps the largest in the place of the sum, and its gradient follows the stored index.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.language import pdl_wait
from ..codegen.pointwise_functions import divide
from .descriptor import ResampleMode

NEAREST = tl.constexpr(ResampleMode.NEAREST.value)
BILINEAR = tl.constexpr(ResampleMode.BILINEAR.value)
MAXPOOL = tl.constexpr(ResampleMode.MAXPOOL.value)
EXCLUDING = tl.constexpr(ResampleMode.AVGPOOL_EXCLUDE_PADDING.value)


class ResampleAxis(NamedTuple):
    """One spatial axis of a pooling or an interpolation, as the kernel sees it."""

    mode: int
    inputs: int
    outputs: int
    window: int
    stride: int
    padding: int
    repeats_edges: bool
    backward: bool
    destinations: int
    """The extent that is written: `inputs` if backward, else `outputs`."""
    sources: int
    """The extent that is read: `outputs` if backward, else `inputs`."""
    visits: int
    """The most sources that one destination takes."""


class Constants(NamedTuple):
    """The constexpr `G` of the resample kernel."""

    d: ResampleAxis
    h: ResampleAxis
    w: ResampleAxis
    pixels: int
    channels: int
    block_pixels: int
    block_channels: int
    channel_tiles: int
    pads_with_zeros: bool
    propagates_nan: bool
    has_index: bool
    index_type: tl.dtype
    unrolled: int
    """The visits in one iteration of the loop."""


@triton.jit
def centre(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Where a bilinear output samples, in units of 1 / (2 * outputs)."""
    return tl.minimum(tl.maximum((2 * o + 1) * A.inputs - A.outputs, 0), 2 * A.outputs * (A.inputs - 1))


@triton.jit
def first_source(destination: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The lowest position along an axis that a destination may take from."""
    if A.mode == NEAREST:
        first = (destination * A.sources + (A.destinations - 1 if A.backward else 0)) // A.destinations
    elif A.mode == BILINEAR and A.backward:
        first = tl.maximum((2 * destination - 1) * A.outputs - A.inputs, 0) // (2 * A.inputs)
    elif A.mode == BILINEAR:
        first = centre(destination, A) // (2 * A.outputs)
    elif A.backward:
        first = (tl.maximum(destination + A.padding - A.window + 1, 0) + A.stride - 1) // A.stride
        if A.repeats_edges:
            first = tl.where(destination == 0, 0, first)
    else:
        first = destination * A.stride - A.padding
    return first


@triton.jit
def weight(o: tl.tensor, i: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The whole-number weight of input i in output o. It is not positive if o does not cover i."""
    if A.mode == NEAREST:
        result = (o * A.inputs // A.outputs == i).to(o.dtype)
    elif A.mode == BILINEAR:
        result = 2 * A.outputs - tl.abs(centre(o, A) - 2 * A.outputs * i)
    else:  # the taps of the window that land on i
        start = o * A.stride - A.padding
        low = tl.where(i == 0, start, i) if A.repeats_edges else i
        high = tl.where(i == A.inputs - 1, start + A.window, i + 1) if A.repeats_edges else i + 1
        result = tl.minimum(high, start + A.window) - tl.maximum(low, start)
    return result


@triton.jit
def divisor(o: tl.tensor, A: tl.constexpr, WORKING: tl.constexpr) -> tl.tensor:
    """What output o's weighted sum is divided by, for one axis."""
    if A.mode == EXCLUDING:
        start = o * A.stride - A.padding
        result = tl.maximum(tl.minimum(start + A.window, A.inputs) - tl.maximum(start, 0), 1)
    elif A.mode == BILINEAR:
        result = tl.full(o.shape, 2 * A.outputs, o.dtype)
    elif A.mode == MAXPOOL:
        result = tl.full(o.shape, 1, o.dtype)
    else:
        result = tl.full(o.shape, A.window, o.dtype)
    return result.to(WORKING)


@triton.jit
def visit(destination: tl.tensor, number: tl.tensor, A: tl.constexpr, WORKING: tl.constexpr) -> tl.tuple:
    """One source of a destination: where it is, whether it counts, and its weight."""
    source = first_source(destination, A) + number % A.visits
    share = weight(source, destination, A) if A.backward else weight(destination, source, A)
    return source, (source >= 0) & (source < A.sources) & (share > 0), share.to(WORKING)


@triton.jit
def resample_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    WORKING: tl.constexpr,
    LOAD: tl.constexpr,
    LOAD_INDEX: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Gather one tile of destination pixels by channels, and run the epilogue on it."""
    pixel_tile = tl.program_id(0) // G.channel_tiles
    channel_tile = tl.program_id(0) % G.channel_tiles
    pixel = (pixel_tile.to(G.index_type) * G.block_pixels + tl.arange(0, G.block_pixels))[:, None]
    c = (channel_tile.to(G.index_type) * G.block_channels + tl.arange(0, G.block_channels))[None, :]
    w = pixel % G.w.destinations
    h = pixel // G.w.destinations % G.h.destinations
    d = pixel // (G.w.destinations * G.h.destinations) % G.d.destinations
    n = pixel // (G.w.destinations * G.h.destinations * G.d.destinations)
    pixel_ok, c_ok = pixel < G.pixels, c < G.channels
    SEEKS_MAXIMUM: tl.constexpr = G.w.mode == MAXPOOL and not G.w.backward

    pdl_wait(USE_PDL)
    acc = tl.full((G.block_pixels, G.block_channels), float("-inf") if SEEKS_MAXIMUM else 0, WORKING)
    chosen = tl.full((G.block_pixels, G.block_channels), -1, tl.int32)
    VISITS: tl.constexpr = G.d.visits * G.h.visits * G.w.visits
    for number in tl.range(VISITS, loop_unroll_factor=G.unrolled):
        o, o_ok, o_weight = visit(d, number // (G.w.visits * G.h.visits), G.d, WORKING)
        p, p_ok, p_weight = visit(h, number // G.w.visits, G.h, WORKING)
        q, q_ok, q_weight = visit(w, number, G.w, WORKING)
        coords, masks = (n, o, p, q, c), (pixel_ok, o_ok, p_ok, q_ok, c_ok)
        value = LOAD(args, coords, masks)
        if SEEKS_MAXIMUM:
            if not G.propagates_nan:
                value = tl.where(value == value, value, float("-inf"))
            counts = (o_ok & p_ok & q_ok) | G.pads_with_zeros
            if G.has_index:
                better = counts & ((chosen < 0) | (~(value <= acc) & (acc == acc)))
                acc = tl.where(better, value, acc)
                chosen = tl.where(better, number, chosen)
            else:
                acc = tl.where(counts, tl.maximum(acc, value, tl.PropagateNan.ALL), acc)
        elif G.w.mode == MAXPOOL:
            tap = d + G.d.padding - o * G.d.stride
            tap = tap * G.h.window + h + G.h.padding - p * G.h.stride
            tap = tap * G.w.window + w + G.w.padding - q * G.w.stride
            acc += tl.where(LOAD_INDEX(args, coords, masks) == tap, value, 0)
        elif G.w.backward:
            below = divisor(o, G.d, WORKING) * divisor(p, G.h, WORKING) * divisor(q, G.w, WORKING)
            acc += value * divide(o_weight * p_weight * q_weight, below)
        else:
            acc += value * (o_weight * p_weight * q_weight)
    if G.w.mode != MAXPOOL and not G.w.backward:
        acc = divide(acc, divisor(d, G.d, WORKING) * divisor(h, G.h, WORKING) * divisor(w, G.w, WORKING))
    EPILOGUE(args, (acc, chosen), (pixel, c), (pixel_ok, c_ok), (pixel_tile, channel_tile))
