"""How long the Hopper wgrad kernel takes."""

from typing import NamedTuple

from ...engine.cost import LINE_BYTES, longer, memory_microseconds
from ...gemm.copies import repack_microseconds
from ...gemm.hopper.cost import CACHED_BYTES, instruction_cycles, with_memory
from ...hopper.pieces import busiest_share
from ...ir.size import cdiv
from ..split_k import split_bytes
from .plan import OPERAND_BYTES, KernelPlan


class Rates(NamedTuple):
    """The cost model's constants, which `python -m benchmarks.rates fit` works out from saved timings."""

    multiplying: float = 1.06
    """The time of its wgmmas, whose operands are both transposed, over that of the fprop kernel's."""
    lone_warpgroup: float = 0.851
    """Their time where four warps issue them, over that where eight do."""
    line: float = 0.847
    """Cycles for each line of memory that TMA loads, or for a part of one."""
    unaligned: float = 1.42
    """How much longer that takes where pixels do not start on lines."""
    strided: float = 1.67
    """And where x has a stride."""
    shifted: float = 2.14
    """And where taps move x's boxes into the padding."""
    unshared_bytes: float = 47.6
    """Bytes of x per cycle and SM that the cache delivers to neighbouring taps, which all share one load of dy."""
    step: float = 177
    """Cycles that any step of the main loop takes."""
    piece: float = 34.8
    """Cycles to start and to end a tile, or a piece of one."""
    per_partial: float = 79.2
    """Cycles for each sum that a thread stores as a split's partial."""
    per_result: float = 21.6
    """Cycles for each sum that a thread passes through the epilogue."""
    exchange: float = 2040
    """Cycles until a piece's sums have reached the program that finishes its tile."""
    per_exchanged: float = 28.2
    """Cycles for each sum of a piece that a thread sends or adds."""
    rereading: float = 2.53
    """How often x and dy come from memory, where they exceed the cache and the programs are out of step."""
    reducing_microseconds: float = 0.37
    """For the launch that adds the partials, whatever their size."""
    reducing_share: float = 0.695
    """The time to read partials from the cache, over that from memory."""


RATES = Rates()


def microseconds(plan: KernelPlan) -> float:
    """The estimate for the kernel, the copies before it and the launch after it."""
    G, device, traffic = plan.constants, plan.device, plan.group.traffic
    share = busiest_share(plan.tiles * G.splits, device.multiprocessors, G.parts, plan.exchange_tiles)
    steps = share.whole * cdiv(plan.boxes, G.splits) + cdiv(share.parts * plan.boxes, G.splits * G.parts)
    sums = plan.sums / 256  # as if eight warps held them, since the SM's path to the cache sets the pace
    ending = RATES.piece + sums * (RATES.per_partial if G.splits > 1 else RATES.per_result)
    cycles = steps * _step_cycles(plan) + (share.whole + bool(share.parts)) * ending
    if share.helpers:
        cycles += RATES.exchange + (1 + share.helpers) * sums * RATES.per_exchanged + (share.pieces - 1) * RATES.piece
    if share.pieces > 1 and not share.whole and traffic > CACHED_BYTES:
        traffic = int(traffic * RATES.rereading)
    pairs = zip(plan.sources, plan.views, strict=True)
    others = sum(repack_microseconds(source, view.tensor, device) for source, view in pairs)
    if G.splits > 1:
        reading = RATES.reducing_share * memory_microseconds(G.splits * split_bytes(plan.group), device)
        others += RATES.reducing_microseconds + reading
    return others + with_memory(cycles, traffic, device)


def _step_cycles(plan: KernelPlan) -> float:
    G, taps = plan.constants, plan.constants.pipeline.column_taps
    loaded = (G.pipeline.x_rows * G.block_n + G.block_pixels * G.block_m) * OPERAND_BYTES
    wgmma = instruction_cycles(G.block_m, G.block_n, G.block_pixels * OPERAND_BYTES, OPERAND_BYTES, loaded / taps)
    multiplying = taps * wgmma * RATES.multiplying * (RATES.lone_warpgroup if G.warps == 4 else 1)
    x_cycles = G.pipeline.x_rows * _pixel_cycles(G.block_n, G.group_channels)
    x_cycles *= RATES.shifted if any(axis.padding for axis in plan.axes) else 1
    x_cycles *= RATES.strided if any(axis.stride > 1 for axis in plan.axes) else 1
    loading = x_cycles + G.block_pixels * _pixel_cycles(G.block_m, G.group_filters)
    if G.h.taps * G.w.taps > 1:
        loading = max(loading, G.pipeline.x_rows * G.block_n * OPERAND_BYTES / RATES.unshared_bytes)
    return RATES.step + longer(multiplying, loading)


def _pixel_cycles(block: int, channels: int) -> float:
    """To load one pixel of a tile that takes a block of a tensor's channels."""
    lines = cdiv(block * OPERAND_BYTES, LINE_BYTES)
    return lines * RATES.line * (RATES.unaligned if channels * OPERAND_BYTES % LINE_BYTES else 1)
