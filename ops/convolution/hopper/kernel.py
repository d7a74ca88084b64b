"""The Hopper kernel for forward convolution, its data gradient and matrix products.

As a matrix product, M is a box of output pixels (rows x images x depth x columns), N is filters, and the reduction runs
over filter taps and input channels. TMA reads zeros outside a tensor, so shifting the box by a tap supplies the
padding, and taps that lie wholly in the padding are skipped.

One program stays on each multiprocessor and works through its row of a schedule. In it, one warp keeps a ring of
shared-memory stages filled, and one or two consumers multiply from the ring and run the epilogue. The epilogue's
full-size tensors are staged: they too travel by TMA, through a buffer per consumer.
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
from .renamed import load_box, store_box, thread_barrier


@gluon.jit
def tile_origin(tile: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The first image, depth, row, column and filter of a tile."""
    return box_origin(tile // G.filter_tiles, G) + (tile % G.filter_tiles * G.block_n,)


@gluon.jit
def live_taps(origin: gl.tensor, A: gl.constexpr) -> gl.tuple:
    """The bounds of the taps, `A.spread` apart, that reach the input from a box. `schedule.live_taps` has the same."""
    first = 0
    end = 1
    if A.taps * A.spread > 1:
        last = gl.minimum(origin + (A.box - 1) * A.spread, A.outputs - 1)
        first = gl.cdiv(gl.maximum(A.padding - last * A.stride, 0), A.dilation)
        first += (A.padding % A.spread + A.spread - (origin + first) % A.spread) % A.spread
        reach = (A.size - 1) * A.spread + 1 + A.padding - origin * A.stride
        end = gl.maximum(gl.minimum(gl.cdiv(gl.maximum(reach, 0), A.dilation), A.taps), first)
    return first, end


@gluon.jit
def tap_count(origin: gl.tensor, A: gl.constexpr) -> gl.tensor:
    first, end = live_taps(origin, A)
    return gl.cdiv(end - first, A.spread)


@gluon.jit
def step_count(origin: gl.tuple, G: gl.constexpr) -> gl.tensor:
    taps = tap_count(origin[1], G.d) * tap_count(origin[2], G.h) * tap_count(origin[3], G.w)
    return taps * (G.channel_steps * G.ring.reuse)


@gluon.jit
def buffer_for(tensor_map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tensor_map.dtype, tensor_map.block_type.shape, tensor_map.layout)


@gluon.jit
def filter_coordinates(tap: gl.tensor, k: gl.tensor, c: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """k counts over all the groups, and c within one."""
    if G.flips:
        tap = G.d.taps * G.h.taps * G.ring.reuse * G.w.taps - 1 - tap
    if G.backward:
        k, c = k % G.group_filters, k // G.group_filters * G.group_channels + c
    return (tap, c, k) if G.filters_last else (tap, k, c)


@gluon.jit
def load_tiles(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, work: gl.tuple, ring: gl.tuple, G: gl.constexpr
) -> None:
    x_stages, w_stages, filled, drained = ring
    tiles, count, tile = work
    W_BYTES: gl.constexpr = G.block_n * G.block_c * w.dtype.primitive_bitwidth // 8
    stage = 0
    x_stage = 0
    phase = 1  # the ring starts drained
    for turn in range(count):
        n, o, p, q, k = tile_origin(tile, G)
        tile = gl.load(tiles + turn + 1)
        first_channel = k // G.group_filters * G.group_channels
        d_first, d_end = live_taps(o, G.d)
        h_first, h_end = live_taps(p, G.h)
        w_first, w_end = live_taps(q, G.w)
        for t in range(d_first, d_end, G.d.spread):
            for r in range(h_first, h_end, G.h.spread):
                for s in range(w_first, w_end, G.w.spread):
                    corner = (n, input_origin(o, t, G.d), input_origin(p, r, G.h), input_origin(q, s, G.w))
                    for c in range(0, G.group_channels, G.block_c):
                        for below in gl.static_range(G.ring.reuse):
                            arrived = filled.index(stage)
                            mbarrier.wait(drained.index(stage), phase)
                            mbarrier.expect(arrived, W_BYTES + G.ring.x_bytes * (below == 0))
                            if below == 0:
                                pixels = as_block(rows_from(x_stages, x_stage, 0, 0, G.ring), x)
                                at = map_coordinates(corner + (first_channel + c,), G.x_lanes)
                                load_box(x, at, arrived, pixels)
                            tap = (t * (G.h.taps * G.ring.reuse) + r + below) * G.w.taps + s
                            filters = w_stages.index(stage)
                            load_box(w, filter_coordinates(tap, k, c, G), arrived, filters)
                            stage, phase = advance(stage, phase, G.ring.stages)
                        x_stage = advance(x_stage, 0, G.ring.x_stages)[0]


@gluon.jit
def operands(
    pixels: gl.shared_memory_descriptor, filters: gl.shared_memory_descriptor, PANEL: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    DEPTH: gl.constexpr = G.block_c // G.ring.panels
    x = as_matrix(pixels, G.block_m, DEPTH, G.transposed)
    if G.filters_last:
        w = as_matrix(filters, G.block_c, G.block_n, G.transposed)
    else:
        w = as_matrix(filters, G.block_n, G.block_c, False)
        w = w.slice(PANEL * DEPTH, DEPTH, dim=1) if G.ring.panels > 1 else w
        w = w if G.transposed else w.permute((1, 0))
    return (w, x) if G.transposed else (x, w)


@gluon.jit
def multiply(ring: gl.tuple, first: gl.tensor, end: gl.tensor, acc: gl.tensor, G: gl.constexpr) -> gl.base_value:
    """Start the products of these steps. The last is left running, and its stage is not yet handed back."""
    x_stages, w_stages, filled, drained = ring
    running = hopper.warpgroup_mma_init(acc)
    stage = first % G.ring.stages
    phase = first // G.ring.stages & 1
    x_stage = first // G.ring.reuse % G.ring.x_stages
    previous = 0  # not `stage`: Triton would see the same value assigned in the loop, and never carry it
    for step in range(first, end, G.ring.reuse):
        for below in gl.static_range(G.ring.reuse):
            mbarrier.wait(filled.index(stage), phase)
            for panel in gl.static_range(G.ring.panels):
                a, b = operands(rows_from(x_stages, x_stage, panel, below, G.ring), w_stages.index(stage), panel, G)
                running = hopper.warpgroup_mma(a, b, running, is_async=True)
            running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(G.ring.panels, deps=(running,)))
            mbarrier.arrive(drained.index(previous), pred=step + below > first)
            previous = stage
            stage, phase = advance(stage, phase, G.ring.stages)
        x_stage = advance(x_stage, 0, G.ring.x_stages)[0]
    return running


@gluon.jit
def tile_coordinates(origin: gl.tuple, G: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The coordinates and masks that hooks take."""
    index = indices_along(1 if G.transposed else 0, G.block_m, LAYOUT)
    n = origin[0] + index // (G.w.box * G.d.box) % G.n.box
    d = origin[1] + index // G.w.box % G.d.box * G.d.spread
    h = origin[2] + index // (G.w.box * G.d.box * G.n.box) * G.h.spread
    w = origin[3] + index % G.w.box * G.w.spread
    k = origin[4] + indices_along(0 if G.transposed else 1, G.block_n, LAYOUT)
    n_ok = (n < G.n.outputs) & (index < G.box_pixels)
    return (n, d, h, w, k), (n_ok, d < G.d.outputs, h < G.h.outputs, w < G.w.outputs, k < G.K)


@gluon.jit
def request_inputs(inputs: gl.tuple, buffers: gl.tuple, arrived: gl.tuple, origin: gl.tuple, G: gl.constexpr) -> None:
    if G.recycles:
        tma.store_wait(0)
    thread_barrier()
    for i in gl.static_range(len(inputs)):
        mbarrier.expect(arrived[i], G.box_pixels * G.block_n * inputs[i].dtype.primitive_bitwidth // 8)
        load_box(inputs[i], map_coordinates(origin, G.input_lanes[i]), arrived[i], buffers[i])


@gluon.jit
def send_outputs(
    outputs: gl.tuple, buffers: gl.tuple, results: gl.tuple, like: gl.tensor, origin: gl.tuple, G: gl.constexpr
) -> None:
    for i in gl.static_range(len(outputs)):
        as_matrix(buffers[i], G.block_m, G.block_n, G.transposed).store(gl.broadcast(results[i], like)[0])
    hopper.fence_async_shared()
    thread_barrier()
    for i in gl.static_range(len(outputs)):
        store_box(outputs[i], map_coordinates(origin, G.output_lanes[i]), buffers[i])


@gluon.jit
def consume_tiles(
    tensors: gl.tuple,
    work: gl.tuple,
    ring: gl.tuple,
    turns: gl.shared_memory_descriptor,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    ME: gl.constexpr,
) -> None:
    args, inputs, outputs = tensors
    tiles, count, tile = work
    BITS: gl.constexpr = ring[0].dtype.primitive_bitwidth
    ACCUMULATOR: gl.constexpr = gl.int32 if ring[0].dtype.is_int() else gl.float32
    SHAPE: gl.constexpr = [G.block_n, G.block_m] if G.transposed else [G.block_m, G.block_n]
    WIDTH: gl.constexpr = min(SHAPE[1], 16 * BITS)  # Triton cannot issue 8-bit instructions wider than 128
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    arrived = [barriers(1).index(0) for _ in inputs]
    input_buffers = [buffer_for(tensor_map) for tensor_map in inputs]
    output_buffers: gl.tuple = ()
    for i in gl.static_range(len(outputs)):
        output_buffers += (input_buffers[0] if G.recycles and i == 0 else buffer_for(outputs[i]),)

    first = 0
    for turn in range(count):
        origin = tile_origin(tile, G)
        slots = (tile // G.filter_tiles, tile % G.filter_tiles)
        tile = gl.load(tiles + turn + 1)
        end = first + step_count(origin, G)
        if turn % G.consumers == ME:
            lap = turn // G.consumers & 1
            if len(inputs) > 0:
                request_inputs(inputs, input_buffers, arrived, origin, G)
            coords, masks = tile_coordinates(origin, G, LAYOUT)
            fetched = FETCH(args, coords, masks)
            if G.consumers == 2:  # a barrier holds one phase bit, so neither may run laps ahead of the ring
                mbarrier.wait(turns.index(ME), lap ^ (1 - ME))
            running = multiply(ring, first, end, cleared(SHAPE, ACCUMULATOR, LAYOUT), G)
            if G.consumers == 2:
                mbarrier.arrive(turns.index(1 - ME))
            acc = hopper.warpgroup_mma_wait(0, deps=(running,))
            mbarrier.arrive(ring[3].index((end + G.ring.stages - 1) % G.ring.stages), pred=end > first)

            given = (acc,) + fetched
            for i in gl.static_range(len(inputs)):
                mbarrier.wait(arrived[i], lap)
                given += (as_matrix(input_buffers[i], G.block_m, G.block_n, G.transposed).load(LAYOUT),)
            if len(outputs) > 0:
                tma.store_wait(0)  # before the arithmetic, so that results can leave the registers as they are made
                thread_barrier()
                send_outputs(outputs, output_buffers, EPILOGUE(args, given, coords, masks, slots), acc, origin, G)
            else:
                EPILOGUE(args, given, coords, masks, slots)
        first = end
    tma.store_wait(0)


@gluon.jit
def hopper_conv_kernel(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    args: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: gl.tensor,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    row = schedule + gl.program_id(0) * G.row_length
    work = (row + 1, gl.load(row), gl.load(row + 1))
    ring = (
        row_store(x, G.ring, G.block_c // G.ring.panels),
        gl.allocate_shared_memory(w.dtype, [G.ring.stages] + w.block_type.shape, w.layout),
        barriers(G.ring.stages),
        barriers(G.ring.stages),
    )
    turns = barriers(2)
    tensors = (args, inputs, outputs)
    await_inputs(OVERLAP)
    if G.consumers == 2:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(1))),
                (load_tiles, (x, w, work, ring, G)),
            ],
            [G.warps, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (load_tiles, (x, w, work, ring, G)),
            ],
            [1],
            [40],
        )
