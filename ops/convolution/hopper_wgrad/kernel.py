"""The Hopper kernel for the filter gradient.

M is filters, N is channels, and the reduction runs over boxes of dy's pixels, each beside the box of x that a tap moves
it to. A tile is at one tap, or with a halo at a column of taps. The kernel is persistent: one producer warp loads, and
the rest are one consumer. Where a few programs share a tile's boxes, the last of them finishes it (`stream_k.py`).
Where many do, `split_k.py` adds up their shares.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...codegen.language import pdl_wait, size_of
from ...gemm.hopper.boxes import allocate_x_stages, box_origin, input_origin, map_coordinates, stage_rows
from ...hopper.budgets import TMA_PRODUCER_REGISTERS
from ...hopper.compat import fence_untracked, tma_load, untracked
from ...hopper.pipeline import (
    Pipeline,
    advance,
    consumer_release,
    consumer_wait,
    first_state,
    make_order_barriers,
    make_pipeline,
    producer_acquire,
    producer_commit,
    scheduling_fence,
    state_after,
)
from ...hopper.stream_k import Exchange, Piece, add_pieces, piece_of, read_exchange, send_piece
from ...hopper.tile_queue import TileQueue, read_queue, tile_at
from ...hopper.wgmma import as_block, as_matrix, indices_along, pinned, strips, zero_accumulator


class Work(NamedTuple):
    """What a program sums at once: its boxes of pixels, its first filter and channel, and its tap along each axis."""

    piece: Piece
    """Its steps are the boxes."""
    split: gl.tensor
    k: gl.tensor
    c: gl.tensor
    t: gl.tensor
    r: gl.tensor
    s: gl.tensor


class Operands(NamedTuple):
    """The stages of x and of dy, which one pipeline guards."""

    x_stages: gl.shared_memory_descriptor
    dy_stages: gl.shared_memory_descriptor
    pipeline: Pipeline


class Results(NamedTuple):
    """Where the consumer's sums go."""

    args: gl.tuple
    """The epilogue's pointers and scalars."""
    partials: gl.tuple
    """With splits, the pointer to their partials. There is then no epilogue."""
    exchange: Exchange
    """Empty unless sums are cut into pieces."""


@gluon.jit
def work_of(number: gl.tensor, boxes: gl.tensor, G: gl.constexpr) -> Work:
    """Neighbouring tiles sum over the same boxes, so x and dy come from memory once."""
    TAPS: gl.constexpr = G.d.taps * G.h.taps * G.w.taps
    piece = piece_of(number, boxes, G.parts)
    tap = piece.tile % TAPS
    tile = piece.tile // TAPS % (G.filter_tiles * G.channel_tiles)
    split = piece.tile // (TAPS * G.filter_tiles * G.channel_tiles)
    if G.splits > 1:
        first = split * (boxes // G.splits) + gl.minimum(split, boxes % G.splits)
        end = (split + 1) * (boxes // G.splits) + gl.minimum(split + 1, boxes % G.splits)
        piece = Piece(piece.tile, first, end, piece.starts, piece.finishes)
    PER_GROUP: gl.constexpr = (G.group_filters + G.block_m - 1) // G.block_m
    filter_tile, c = tile // G.channel_tiles, tile % G.channel_tiles * G.block_n
    k = filter_tile // PER_GROUP * G.group_filters + filter_tile % PER_GROUP * G.block_m
    return Work(piece, split, k, c, tap // (G.h.taps * G.w.taps), tap // G.w.taps % G.h.taps, tap % G.w.taps)


@gluon.jit
def tma_producer(maps: gl.tuple, queue: TileQueue, boxes: gl.tensor, operands: Operands, G: gl.constexpr) -> None:
    """The role of the one warp that loads."""
    fence_untracked()
    x, dy = maps
    ELEMENTS: gl.constexpr = G.block_pixels * G.block_m + G.pipeline.x_rows * G.block_n
    state = first_state()
    number = queue.first
    for position in range(queue.length):
        work = work_of(number, boxes, G)
        number = tile_at(queue, position + 1)
        channel = work.k // G.group_filters * G.group_channels + work.c
        for box in range(work.piece.first, work.piece.end):
            n, o, p, q = box_origin(box, G)
            pixel = (n, input_origin(o, work.t, G.d), input_origin(p, work.r, G.h), input_origin(q, work.s, G.w))
            producer_acquire(operands.pipeline, state)
            full = producer_commit(operands.pipeline, state, ELEMENTS * dy.dtype.primitive_bitwidth // 8)
            tma_load(dy, map_coordinates((n, o, p, q, work.k)), full, operands.dy_stages.index(state.stage))
            pixels = as_block(stage_rows(operands.x_stages, state.stage, 0, G.block_pixels, G.pipeline), x)
            tma_load(x, map_coordinates(pixel + (channel,)), full, pixels)
            state = advance(state, G.pipeline.stages)


@gluon.jit
def wait_for_wgmmas(running: gl.tuple, LEFT: gl.constexpr) -> gl.tuple:
    """The accumulators, once at most this many wgmmas are left running."""
    sums = hopper.warpgroup_mma_wait(LEFT, deps=running)
    return (sums,) if len(running) == 1 else sums


@gluon.jit
def multiply(operands: Operands, first: gl.tensor, end: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The sums of these steps, in one accumulator for each tap. Steps count over all of the program's tiles."""
    P: gl.constexpr = G.pipeline
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, G.block_n, 16])
    running: gl.tuple = ()
    for _ in gl.static_range(P.column_taps):
        running += (hopper.warpgroup_mma_init(zero_accumulator([G.block_m, G.block_n], gl.float32, LAYOUT)),)
    state = state_after(first, P.stages)
    previous = 0
    for step in range(first, end):
        consumer_wait(operands.pipeline, state)
        gradients = as_matrix(operands.dy_stages.index(state.stage), G.block_pixels, G.block_m, True)
        started: gl.tuple = ()
        for below in gl.static_range(P.column_taps):
            pixels = stage_rows(operands.x_stages, state.stage, P.loads[0].shifts[below], G.block_pixels, P)
            inputs = as_matrix(pixels, G.block_pixels, G.block_n, False)
            started += (hopper.warpgroup_mma(gradients, inputs, running[below], is_async=True),)
        running = [hopper.warpgroup_mma_init(sums) for sums in wait_for_wgmmas(started, P.column_taps)]
        consumer_release(operands.pipeline, previous, step > first)
        previous = state.stage
        state = advance(state, P.stages)
    totals = wait_for_wgmmas(running, 0)
    consumer_release(operands.pipeline, previous, end > first)
    return totals


@gluon.constexpr_function
def along_the_rows(columns: int, warps: int) -> gl.BlockedLayout:
    """The layout of a tile in which a warp stores whole lines. In wgmma's it stores eight pieces of 32 bytes."""
    across = min(32, columns // 4)
    return gl.BlockedLayout([1, 4], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def store_sums(results: Results, work: Work, totals: gl.tuple, G: gl.constexpr, EPILOGUE: gl.constexpr) -> None:
    """Pass each tap's sums through the epilogue, or store them as their split's partial."""
    LAYOUT: gl.constexpr = along_the_rows(G.strip, G.warps)
    TAPS: gl.constexpr = G.d.taps * G.h.taps * len(totals) * G.w.taps
    filters = work.k + indices_along(0, G.block_m, LAYOUT)
    group_end = (work.k // G.group_filters + 1) * G.group_filters if G.group_filters < G.K else G.K
    for below in gl.static_range(len(totals)):
        tap = (work.t * (G.h.taps * len(totals)) + work.r + below) * G.w.taps + work.s
        tap = TAPS - 1 - tap if G.flips else tap
        cut = strips(totals[below], G.strip)
        for i in gl.static_range(len(cut)):
            sums = gl.convert_layout(cut[i], LAYOUT)
            channels = work.c + i * G.strip + indices_along(1, G.strip, LAYOUT)
            k_ok, c_ok = filters < group_end, channels < G.group_channels
            if EPILOGUE is None:
                offsets = ((work.split * G.K + filters) * TAPS + tap) * G.group_channels + channels
                gl.store(results.partials[0] + offsets, sums, mask=k_ok & c_ok)
            else:
                EPILOGUE(results.args, (sums,), (filters, tap, channels), (k_ok, tap < TAPS, c_ok), ())


@gluon.jit
def consumer(
    results: Results, queue: TileQueue, boxes: gl.tensor, operands: Operands, G: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    """The role of the warps that multiply."""
    fence = make_order_barriers(0)
    fence_untracked()
    number = queue.first
    first = 0
    for position in range(queue.length):
        work = work_of(number, boxes, G)
        number = tile_at(queue, position + 1)
        end = first + work.piece.end - work.piece.first
        totals = multiply(operands, first, end, G)
        scheduling_fence(fence)  # or ptxas may round the sums before the wait for them
        totals = [pinned(sums) for sums in totals]
        if G.parts == 1 or work.piece.finishes:
            if G.parts > 1 and not work.piece.starts:
                totals = add_pieces(results.exchange, totals, G.parts)
            store_sums(results, work, totals, G, EPILOGUE)
        else:
            send_piece(results.exchange, totals)
        first = end


@gluon.jit
def hopper_filter_gradient_kernel(
    args: gl.tuple,
    x: tma.tensor_descriptor,
    dy: tma.tensor_descriptor,
    partials: gl.tuple,
    schedule: gl.tensor,
    workspace: gl.tuple,
    G: gl.constexpr,
    EPILOGUE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    queue, boxes = read_queue(schedule), size_of(G.boxes, args)
    operands = Operands(
        allocate_x_stages(x.dtype, G.pipeline, G.block_n, G.block_n),
        untracked(gl.allocate_shared_memory(dy.dtype, [G.pipeline.stages] + dy.block_type.shape, dy.layout)),
        make_pipeline(G.pipeline.stages),
    )
    results = Results(args, partials, read_exchange(schedule, workspace))
    pdl_wait(USE_PDL)
    gl.warp_specialize(
        [
            (consumer, (results, queue, boxes, operands, G, EPILOGUE)),
            (tma_producer, ((x, dy), queue, boxes, operands, G)),
        ],
        [1],
        [TMA_PRODUCER_REGISTERS],
    )
