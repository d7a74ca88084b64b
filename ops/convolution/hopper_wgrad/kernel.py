"""The Hopper kernel for the filter gradient.

M is filters, N is channels, and the reduction runs over boxes of dy's pixels, each beside the box of x that a tap moves
it to. A program takes one tile at one tap, or with a halo at a column of taps, over its share of the boxes. One
producer warp loads, and the rest are one consumer. `split_k.py` adds up the shares.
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
    make_pipeline,
    producer_acquire,
    producer_commit,
)
from ...hopper.wgmma import as_block, as_matrix, indices_along, zero_accumulator


class Work(NamedTuple):
    """What one program sums: its boxes of pixels, its first filter and channel, and its tap along each axis."""

    first_box: gl.tensor
    end_box: gl.tensor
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


@gluon.jit
def tma_producer(
    x: tma.tensor_descriptor, dy: tma.tensor_descriptor, work: Work, operands: Operands, G: gl.constexpr
) -> None:
    """The role of the one warp that loads."""
    fence_untracked()
    ELEMENTS: gl.constexpr = G.block_pixels * G.block_m + G.pipeline.x_rows * G.block_n
    channel = work.k // G.group_filters * G.group_channels + work.c
    state = first_state()
    for box in range(work.first_box, work.end_box):
        n, o, p, q = box_origin(box, G)
        corner = (n, input_origin(o, work.t, G.d), input_origin(p, work.r, G.h), input_origin(q, work.s, G.w), channel)
        producer_acquire(operands.pipeline, state)
        full = producer_commit(operands.pipeline, state, ELEMENTS * dy.dtype.primitive_bitwidth // 8)
        tma_load(dy, map_coordinates((n, o, p, q, work.k)), full, operands.dy_stages.index(state.stage))
        pixels = as_block(stage_rows(operands.x_stages, state.stage, 0, G.block_pixels, G.pipeline), x)
        tma_load(x, map_coordinates(corner), full, pixels)
        state = advance(state, G.pipeline.stages)


@gluon.jit
def wait_for_wgmmas(running: gl.tuple, LEFT: gl.constexpr) -> gl.tuple:
    """The accumulators, once at most this many wgmmas are left running."""
    sums = hopper.warpgroup_mma_wait(LEFT, deps=running)
    return (sums,) if len(running) == 1 else sums


@gluon.jit
def consumer(partial: gl.tensor, work: Work, operands: Operands, G: gl.constexpr) -> None:
    """The role of the warps that multiply. They store their sums, one tile for each tap, to `partial`."""
    fence_untracked()
    P: gl.constexpr = G.pipeline
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, G.block_n, 16])
    running: gl.tuple = ()
    for _ in gl.static_range(P.column_taps):
        running += (hopper.warpgroup_mma_init(zero_accumulator([G.block_m, G.block_n], gl.float32, LAYOUT)),)
    state = first_state()
    previous = -1
    for box in range(work.first_box, work.end_box):
        consumer_wait(operands.pipeline, state)
        gradients = as_matrix(operands.dy_stages.index(state.stage), G.block_pixels, G.block_m, True)
        started: gl.tuple = ()
        for below in gl.static_range(P.column_taps):
            pixels = stage_rows(operands.x_stages, state.stage, P.loads[0].shifts[below], G.block_pixels, P)
            inputs = as_matrix(pixels, G.block_pixels, G.block_n, False)
            started += (hopper.warpgroup_mma(gradients, inputs, running[below], is_async=True),)
        running = [hopper.warpgroup_mma_init(sums) for sums in wait_for_wgmmas(started, P.column_taps)]
        consumer_release(operands.pipeline, previous, box > work.first_box)
        previous = state.stage
        state = advance(state, P.stages)

    totals = wait_for_wgmmas(running, 0)
    filters, channels = work.k + indices_along(0, G.block_m, LAYOUT), work.c + indices_along(1, G.block_n, LAYOUT)
    TAPS: gl.constexpr = G.d.taps * G.h.taps * P.column_taps * G.w.taps
    for below in gl.static_range(P.column_taps):
        tap = (work.t * (G.h.taps * P.column_taps) + work.r + below) * G.w.taps + work.s
        offsets = (filters * TAPS + (TAPS - 1 - tap if G.flips else tap)) * G.group_channels + channels
        gl.store(partial + offsets, totals[below], mask=(filters < G.K) & (channels < G.group_channels))


@gluon.jit
def hopper_filter_gradient_kernel(
    args: gl.tuple,
    x: tma.tensor_descriptor,
    dy: tma.tensor_descriptor,
    partials: gl.tensor,
    G: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    # Neighbouring programs sum over the same boxes, so x and dy come from memory once.
    TAPS: gl.constexpr = G.d.taps * G.h.taps * G.w.taps
    tap = gl.program_id(0) % TAPS
    tile = gl.program_id(0) // TAPS % (G.filter_tiles * G.channel_tiles)
    split = gl.program_id(0) // (TAPS * G.filter_tiles * G.channel_tiles)
    boxes = size_of(G.boxes, args)
    work = Work(
        split * (boxes // G.splits) + gl.minimum(split, boxes % G.splits),
        (split + 1) * (boxes // G.splits) + gl.minimum(split + 1, boxes % G.splits),
        tile // G.channel_tiles * G.block_m,
        tile % G.channel_tiles * G.block_n,
        tap // (G.h.taps * G.w.taps),
        tap // G.w.taps % G.h.taps,
        tap % G.w.taps,
    )
    operands = Operands(
        allocate_x_stages(x.dtype, G.pipeline, G.block_n, G.block_n),
        untracked(gl.allocate_shared_memory(dy.dtype, [G.pipeline.stages] + dy.block_type.shape, dy.layout)),
        make_pipeline(G.pipeline.stages),
    )
    partial = partials + split * (G.K * TAPS * G.pipeline.column_taps * G.group_channels)
    pdl_wait(USE_PDL)
    gl.warp_specialize(
        [(consumer, (partial, work, operands, G)), (tma_producer, (x, dy, work, operands, G))],
        [1],
        [TMA_PRODUCER_REGISTERS],
    )
