"""One kernel for all resampling. A tile is destination pixels by channels, and gathers from the source.

Forward, a pixel sums over the inputs that it covers, with the weights of `axis.py`. Backward, it sums over the outputs
that cover it, so no two programs write one element. Max pooling keeps the largest in the place of the sum, and its
gradient follows the stored index.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.language import pdl_wait
from ..codegen.pointwise_functions import divide
from .axis import MAXPOOL, ResampleAxis, divisor, tap_of, visit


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
            tap = (tap_of(o, d, G.d) * G.h.window + tap_of(p, h, G.h)) * G.w.window + tap_of(q, w, G.w)
            acc += tl.where(LOAD_INDEX(args, coords, masks) == tap, value, 0)
        elif G.w.backward:
            below = divisor(o, G.d, WORKING) * divisor(p, G.h, WORKING) * divisor(q, G.w, WORKING)
            acc += value * divide(o_weight * p_weight * q_weight, below)
        else:
            acc += value * (o_weight * p_weight * q_weight)
    if G.w.averages and not G.w.backward:
        acc = divide(acc, divisor(d, G.d, WORKING) * divisor(h, G.h, WORKING) * divisor(w, G.w, WORKING))
    EPILOGUE(args, (acc, chosen), (pixel, c), (pixel_ok, c_ok), (pixel_tile, channel_tile))
