"""The Hopper kernel for forward convolution, its data gradient and matrix products.

As a matrix product, M is a box of output pixels (rows x images x depth x columns), N is filters, and the reduction runs
over filter taps and input channels. TMA reads zeros outside a tensor, so shifting the box by a tap supplies the
padding, and taps that lie wholly in the padding are skipped.

One program stays on each multiprocessor and works through its row of a schedule. In it, one warp keeps a ring of
shared-memory stages filled, and four more run the prologue if there is one (`loading.py`). One or two consumers
multiply from the ring and run the epilogue. Its full-size tensors are staged: they too travel by TMA, through a buffer
per consumer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.language import await_inputs
from .boxes import (
    advance,
    as_matrix,
    barriers,
    box_pixels,
    cleared,
    indices_along,
    map_coordinates,
    row_store,
    rows_from,
)
from .loading import supply_tiles
from .renamed import load_box, store_box, thread_barrier
from .steps import step_count, tile_origin


@gluon.jit
def buffer_for(tensor_map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tensor_map.dtype, tensor_map.block_type.shape, tensor_map.layout)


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
    x_stages, w_stages, filled, drained, _, computed = ring
    LOADS: gl.constexpr = G.ring.loads
    running = hopper.warpgroup_mma_init(acc)
    stage, phase = place_in_ring(first, G.ring.stages)
    x_stage, x_phase = place_in_ring(first // G.ring.column * len(LOADS), G.ring.x_stages)
    previous = 0  # not `stage`: Triton would see the same value assigned in the loop, and never carry it
    for step in range(first, end, G.ring.column):
        for i in gl.static_range(len(LOADS)):
            for j in gl.static_range(len(LOADS[i].taps)):
                mbarrier.wait(filled.index(stage), phase)
                if len(G.pieces) > 0 and j == 0:
                    mbarrier.wait(computed.index(x_stage), x_phase)
                for panel in gl.static_range(G.ring.panels):
                    pixels = rows_from(x_stages, x_stage, panel * LOADS[i].pixels + LOADS[i].shifts[j], G.ring)
                    a, b = operands(pixels, w_stages.index(stage), panel, G)
                    running = hopper.warpgroup_mma(a, b, running, is_async=True)
                running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(G.ring.panels, deps=(running,)))
                mbarrier.arrive(drained.index(previous), pred=step + i + j > first)
                previous = stage
                stage, phase = advance(stage, phase, G.ring.stages)
            x_stage, x_phase = advance(x_stage, x_phase, G.ring.x_stages)
    return running


@gluon.jit
def place_in_ring(count: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    return count % STAGES, count // STAGES & 1


@gluon.jit
def tile_coordinates(origin: gl.tuple, G: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The coordinates and masks that hooks take."""
    index = indices_along(1 if G.transposed else 0, G.block_m, LAYOUT)
    n, d, h, w = box_pixels(index, G)
    n, d, h, w = origin[0] + n, origin[1] + d * G.d.spread, origin[2] + h * G.h.spread, origin[3] + w * G.w.spread
    k = origin[4] + indices_along(0 if G.transposed else 1, G.block_n, LAYOUT)
    n_ok = (n < G.n.outputs) & (index < G.box_pixels)
    return (n, d, h, w, k), (n_ok, d < G.d.outputs, h < G.h.outputs, w < G.w.outputs, k < G.K)


@gluon.constexpr_function
def along_the_pixels(run: int, pixels: int, warps: int) -> gl.BlockedLayout:
    """Each warp keeps the 16 filters that it has summed, and its threads take runs of pixels."""
    across = min(32, pixels // run)
    return gl.BlockedLayout([16 * across // 32, run], [32 // across, across], [warps, 1], [1, 0])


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
        if G.takes_turns and i > 0:
            tma.store_wait(0)
            thread_barrier()
        as_matrix(buffers[i], G.block_m, G.block_n, G.transposed).store(gl.broadcast(results[i], like)[0])
        hopper.fence_async_shared()
        thread_barrier()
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
    # Triton cannot issue wider 8-bit instructions, nor ptxas any wider ones with the registers that a prologue leaves.
    WIDTH: gl.constexpr = min(SHAPE[1], 128 if BITS == 8 or len(G.pieces) > 0 else 256)
    SUMMING: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    LAYOUT: gl.constexpr = along_the_pixels(G.run, G.block_m, G.warps) if G.run else SUMMING
    arrived = [barriers(1).index(0) for _ in inputs]
    input_buffers = [buffer_for(tensor_map) for tensor_map in inputs]
    output_buffers: gl.tuple = ()
    for i in gl.static_range(len(outputs)):
        if G.takes_turns and i > 0:
            output_buffers += (output_buffers[0],)
        else:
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
            running = multiply(ring, first, end, cleared(SHAPE, ACCUMULATOR, SUMMING), G)
            if G.consumers == 2:
                mbarrier.arrive(turns.index(1 - ME))
            acc = hopper.warpgroup_mma_wait(0, deps=(running,))
            mbarrier.arrive(ring[3].index((end + G.ring.stages - 1) % G.ring.stages), pred=end > first)

            acc = gl.convert_layout(acc, LAYOUT)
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
    x: gl.tuple,
    w: tma.tensor_descriptor,
    args: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: gl.tensor,
    G: gl.constexpr,
    PROLOGUE: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    row = schedule + gl.program_id(0) * G.row_length
    work = (row + 1, gl.load(row), gl.load(row + 1))
    ring = (
        row_store(w.dtype, G.ring, G.block_c // G.ring.panels, G.x_lanes if G.x_lanes else G.block_c),
        gl.allocate_shared_memory(w.dtype, [G.ring.stages] + w.block_type.shape, w.layout),
        barriers(G.ring.stages),
        barriers(G.ring.stages),
        barriers(G.ring.x_stages if len(G.pieces) > 0 else 1),
        barriers(G.ring.x_stages if len(G.pieces) > 0 else 1),
    )
    turns = barriers(2)
    tensors = (args, inputs, outputs)
    await_inputs(OVERLAP)
    # Each role but the first is given its warps and registers. No variable can hold the roles' constexprs.
    if G.consumers == 2 and PROLOGUE is not None:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(1))),
                (supply_tiles, ((x[0], args), work, ring, G, PROLOGUE)),
                (supply_tiles, ((x, w), work, ring, G, gl.constexpr(None))),
            ],
            [G.warps, 4, 1],
            [200, 72, 40],
        )
    elif G.consumers == 2:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(1))),
                (supply_tiles, ((x, w), work, ring, G, gl.constexpr(None))),
            ],
            [G.warps, 1],
            [232, 40],
        )
    elif PROLOGUE is not None:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (supply_tiles, ((x[0], args), work, ring, G, PROLOGUE)),
                (supply_tiles, ((x, w), work, ring, G, gl.constexpr(None))),
            ],
            [4, 1],
            [72, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (supply_tiles, ((x, w), work, ring, G, gl.constexpr(None))),
            ],
            [1],
            [40],
        )
