"""One kernel for all resampling. A tile is destination pixels by channels, and gathers from the source.

Forward, a pixel sums over the inputs that it covers, with the weights of `axis.py`. Backward, it sums over the outputs
that cover it, so no two programs write one element. Max pooling keeps the largest in the place of the sum, and its
gradient follows the stored index.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.language import INTERPRETED, capability, pdl_wait, size_of
from ..codegen.pointwise_functions import divide
from ..ir.size import SizeFormula
from .axis import MAXPOOL, ResampleAxis, divisor, tap_of, visit

# The odd bytes lead their 16-bit halves as they are, and the even ones after a shift.
_LARGER_BYTES = tl.constexpr("""{
    .reg .b32 a, b, even, odd;
    or.b32 b, $2, $3;
    max.s16x2 odd, $1, b;
    shl.b32 a, $1, 8;
    shl.b32 b, b, 8;
    max.s16x2 even, a, b;
    prmt.b32 $0, even, odd, 0x7351;
}""")


class Constants(NamedTuple):
    """The constexpr `G` of the resample kernel."""

    d: ResampleAxis
    h: ResampleAxis
    w: ResampleAxis
    pixels: SizeFormula
    channels: int
    block_pixels: int
    block_channels: int
    channel_tiles: int
    pads_with_zeros: bool
    propagates_nan: bool
    has_index: bool
    picks_bytes: bool
    """Whether each result is one of its int8 sources, which are then never widened."""
    index_type: tl.dtype
    unrolled: int
    """The visits in one iteration of the loop."""


@triton.jit
def larger_bytes(a: tl.tensor, b: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """The maximum of two int8 tiles, or a where b does not count and is 0. Hopper takes four at a time."""
    lowest = tl.broadcast(tl.where(counts, 0, -128).to(tl.int8), b)[0]  # Triton miscompiles a load's `other=-128`
    result = tl.maximum(a, b | lowest).to(tl.int8)
    if not INTERPRETED:
        if capability() >= 90 and result.numel >= 4:
            result = tl.inline_asm_elementwise(_LARGER_BYTES, "=r,r,r,r", [a, b, lowest], tl.int8, is_pure=True, pack=4)
    return result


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
    pixel_ok, c_ok = pixel < size_of(G.pixels, args, G.index_type == tl.int64), c < G.channels
    SEEKS_MAXIMUM: tl.constexpr = G.w.mode == MAXPOOL and not G.w.backward

    pdl_wait(USE_PDL)
    if G.picks_bytes:
        acc = tl.full((G.block_pixels, G.block_channels), -128, tl.int8)
    else:
        acc = tl.full((G.block_pixels, G.block_channels), float("-inf") if SEEKS_MAXIMUM else 0, WORKING)
    chosen = tl.full((G.block_pixels, G.block_channels), -1, tl.int32)
    VISITS: tl.constexpr = G.d.visits * G.h.visits * G.w.visits
    for number in tl.range(VISITS, loop_unroll_factor=G.unrolled):
        o, o_ok, o_weight = visit(d, number // (G.w.visits * G.h.visits), G.d, WORKING)
        p, p_ok, p_weight = visit(h, number // G.w.visits, G.h, WORKING)
        q, q_ok, q_weight = visit(w, number, G.w, WORKING)
        coords, masks = (n, o, p, q, c), (pixel_ok, o_ok, p_ok, q_ok, c_ok)
        value = LOAD(args, coords, masks)
        counts = (o_ok & p_ok & q_ok) | G.pads_with_zeros
        if G.picks_bytes:
            acc = larger_bytes(acc, value, counts) if SEEKS_MAXIMUM else value
        elif SEEKS_MAXIMUM:
            if not G.propagates_nan:
                value = tl.where(value == value, value, float("-inf"))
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
