"""The Hopper kernel for the filter gradient.

M is filters, N is channels, and the reduction runs over boxes of dy's pixels, each beside the box of x that a tap moves
it to. A program takes one tile at one tap, or with a halo at a column of taps, over its share of the boxes. One warp
loads, and the rest multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.language import await_inputs
from .boxes import (
    advance,
    as_block,
    as_matrix,
    barriers,
    box_origin,
    cleared,
    indices_along,
    input_origin,
    map_coordinates,
    row_store,
    rows_from,
)
from .compat import fence_untracked, load_box, untracked


@gluon.jit
def load_boxes(
    x: tma.tensor_descriptor, dy: tma.tensor_descriptor, work: gl.tuple, ring: gl.tuple, G: gl.constexpr
) -> None:
    x_stages, dy_stages, filled, drained = ring
    first, end, k, c, t, r, s = work
    fence_untracked()
    BYTES: gl.constexpr = (G.block_pixels * G.block_m + G.ring.x_rows * G.block_n) * dy.dtype.primitive_bitwidth // 8
    channel = k // G.group_filters * G.group_channels + c
    stage = 0
    phase = 1  # the ring starts drained
    for box in range(first, end):
        n, o, p, q = box_origin(box, G)
        corner = (n, input_origin(o, t, G.d), input_origin(p, r, G.h), input_origin(q, s, G.w), channel)
        arrived = filled.index(stage)
        mbarrier.wait(drained.index(stage), phase)
        mbarrier.expect(arrived, BYTES)
        load_box(dy, map_coordinates((n, o, p, q, k)), arrived, dy_stages.index(stage))
        pixels = as_block(rows_from(x_stages, stage, 0, G.block_pixels, G.ring), x)
        load_box(x, map_coordinates(corner), arrived, pixels)
        stage, phase = advance(stage, phase, G.ring.stages)


@gluon.jit
def finished(running: gl.tuple, LEFT: gl.constexpr) -> gl.tuple:
    """The sums, once at most this many products are left running."""
    sums = hopper.warpgroup_mma_wait(LEFT, deps=running)
    return (sums,) if len(running) == 1 else sums


@gluon.jit
def sum_boxes(part: gl.tensor, work: gl.tuple, ring: gl.tuple, G: gl.constexpr) -> None:
    x_stages, dy_stages, filled, drained = ring
    first, end, k, c, t, r, s = work
    fence_untracked()
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, G.block_n, 16])
    running: gl.tuple = ()
    for _ in gl.static_range(G.ring.column):
        running += (hopper.warpgroup_mma_init(cleared([G.block_m, G.block_n], gl.float32, LAYOUT)),)
    stage = 0
    phase = 0
    previous = -1
    for box in range(first, end):
        mbarrier.wait(filled.index(stage), phase)
        gradients = as_matrix(dy_stages.index(stage), G.block_pixels, G.block_m, True)
        started: gl.tuple = ()
        for below in gl.static_range(G.ring.column):
            pixels = rows_from(x_stages, stage, G.ring.loads[0].shifts[below], G.block_pixels, G.ring)
            inputs = as_matrix(pixels, G.block_pixels, G.block_n, False)
            started += (hopper.warpgroup_mma(gradients, inputs, running[below], is_async=True),)
        running = [hopper.warpgroup_mma_init(sums) for sums in finished(started, G.ring.column)]
        mbarrier.arrive(drained.index(previous), pred=box > first)
        previous = stage
        stage, phase = advance(stage, phase, G.ring.stages)

    totals = finished(running, 0)
    filters, channels = k + indices_along(0, G.block_m, LAYOUT), c + indices_along(1, G.block_n, LAYOUT)
    TAPS: gl.constexpr = G.d.taps * G.h.taps * G.ring.column * G.w.taps
    for below in gl.static_range(G.ring.column):
        tap = (t * (G.h.taps * G.ring.column) + r + below) * G.w.taps + s
        offsets = (filters * TAPS + (TAPS - 1 - tap if G.flips else tap)) * G.group_channels + channels
        gl.store(part + offsets, totals[below], mask=(filters < G.K) & (channels < G.group_channels))


@gluon.jit
def hopper_filter_gradient_kernel(
    x: tma.tensor_descriptor, dy: tma.tensor_descriptor, parts: gl.tensor, G: gl.constexpr, OVERLAP: gl.constexpr
) -> None:
    # Neighbouring programs sum over the same boxes, so x and dy come from memory once.
    TAPS: gl.constexpr = G.d.taps * G.h.taps * G.w.taps
    tap = gl.program_id(0) % TAPS
    tile = gl.program_id(0) // TAPS % (G.filter_tiles * G.channel_tiles)
    split = gl.program_id(0) // (TAPS * G.filter_tiles * G.channel_tiles)
    work = (
        split * (G.boxes // G.splits) + gl.minimum(split, G.boxes % G.splits),
        (split + 1) * (G.boxes // G.splits) + gl.minimum(split + 1, G.boxes % G.splits),
        tile // G.channel_tiles * G.block_m,
        tile % G.channel_tiles * G.block_n,
        tap // (G.h.taps * G.w.taps),
        tap // G.w.taps % G.h.taps,
        tap % G.w.taps,
    )
    ring = (
        row_store(x.dtype, G.ring, G.block_n, G.block_n),
        untracked(gl.allocate_shared_memory(dy.dtype, [G.ring.stages] + dy.block_type.shape, dy.layout)),
        barriers(G.ring.stages),
        barriers(G.ring.stages),
    )
    part = parts + split * (G.K * TAPS * G.ring.column * G.group_channels)
    await_inputs(OVERLAP)
    gl.warp_specialize([(sum_boxes, (part, work, ring, G)), (load_boxes, (x, dy, work, ring, G))], [1], [40])
