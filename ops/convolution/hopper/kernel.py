"""The Hopper kernel for forward convolution, its data gradient and matrix products.

As a matrix product, M is a box of output pixels (rows x images x depth x columns), N is filters, and the reduction runs
over filter taps and input channels. TMA reads zeros outside a tensor, so shifting the box by a tap supplies the
padding, and taps that lie wholly in the padding are skipped.

One program stays on each multiprocessor and works through its row of a schedule. In it, one warp keeps a ring of
shared-memory stages filled, and four more run the prologue if there is one (`loading.py`). One or two consumers
multiply from the ring and run the epilogue. Its full-size tensors pass through shared memory (`staging.py`).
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
    cleared,
    row_store,
    rows_from,
)
from .compat import fence_untracked, thread_barrier, untracked
from .loading import supply_tiles
from .staging import (
    buffer_for,
    first_output_buffer,
    load_plane,
    output_buffers_for,
    request_inputs,
    send_outputs,
    store_plane,
)
from .steps import step_count, tile_coordinates, tile_origin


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
                    pixels = rows_from(
                        x_stages, x_stage, panel * LOADS[i].pixels + LOADS[i].shifts[j], G.block_m, G.ring
                    )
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
def consume_tiles(
    tensors: gl.tuple,
    work: gl.tuple,
    ring: gl.tuple,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOAD_PLANE: gl.constexpr,
    STORE_PLANE: gl.constexpr,
    ME: gl.constexpr,
) -> None:
    args, inputs, outputs, shared, turns = tensors
    tiles, count, tile = work
    BITS: gl.constexpr = ring[0].dtype.primitive_bitwidth
    ACCUMULATOR: gl.constexpr = gl.int32 if ring[0].dtype.is_int() else gl.float32
    SHAPE: gl.constexpr = [G.block_n, G.block_m] if G.transposed else [G.block_m, G.block_n]
    # Triton cannot issue wider 8-bit instructions, nor ptxas any wider ones with the registers that a prologue leaves.
    WIDTH: gl.constexpr = min(SHAPE[1], 128 if BITS == 8 or len(G.pieces) > 0 else 256)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    arrived = [barriers(1).index(0) for _ in inputs]
    input_buffers = [buffer_for(tensor_map) for tensor_map in inputs]
    output_buffers = output_buffers_for(outputs, shared, input_buffers, G)

    fence_untracked()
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
            if LOAD_PLANE is not None:
                load_plane(args, output_buffers[0], origin, G, LOAD_PLANE)
            coords, masks = tile_coordinates(origin, G, LAYOUT)
            fetched = FETCH(args, coords, masks)
            if G.consumers == 2:  # a barrier holds one phase bit, so neither may run laps ahead of the ring
                mbarrier.wait(turns.index(ME), lap ^ (1 - ME))
            running = multiply(ring, first, end, cleared(SHAPE, ACCUMULATOR, LAYOUT), G)
            if G.consumers == 2:
                mbarrier.arrive(turns.index(1 - ME))
            acc = hopper.warpgroup_mma_wait(0, deps=(running,))
            mbarrier.arrive(ring[3].index((end + G.ring.stages - 1) % G.ring.stages), pred=end > first)

            mbarrier.wait(turns.index(4), 1)  # a branch, or ptxas may round the sums before the wait for them
            given = (acc,) + fetched
            for i in gl.static_range(len(inputs)):
                mbarrier.wait(arrived[i], lap)
                given += (as_matrix(input_buffers[i], G.block_m, G.block_n, G.transposed).load(LAYOUT),)
            if LOAD_PLANE is not None:
                given += (output_buffers[0].load(LAYOUT),)
            if len(output_buffers) > 0:
                # The wait comes before the arithmetic, so that results can leave the registers as they are made.
                if G.shares_buffer:
                    mbarrier.wait(turns.index(2 + ME), lap ^ (1 - ME))
                tma.store_wait(0)
                thread_barrier()
                results = EPILOGUE(args, given, coords, masks, slots)
                if G.run:
                    store_plane(args, output_buffers[0], gl.broadcast(results[0], acc)[0], origin, G, STORE_PLANE)
                else:
                    send_outputs(outputs, output_buffers, results, acc, origin, G)
                if G.shares_buffer:
                    tma.store_wait(0)
                    thread_barrier()
                    mbarrier.arrive(turns.index(3 - ME))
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
    PROLOGUE_FETCH: gl.constexpr,
    PROLOGUE: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOAD_PLANE: gl.constexpr,
    STORE_PLANE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    row = schedule + gl.program_id(0) * G.row_length
    work = (row + 1, gl.load(row), gl.load(row + 1))
    filled = barriers(G.ring.stages)
    ring = (
        row_store(w.dtype, G.ring, G.block_c // G.ring.panels, G.x_vectors.lanes if G.x_vectors.lanes else G.block_c),
        untracked(gl.allocate_shared_memory(w.dtype, [G.ring.stages] + w.block_type.shape, w.layout)),
        filled,
        barriers(G.ring.stages),
        barriers(G.ring.x_stages) if len(G.pieces) > 0 else filled,
        barriers(G.ring.x_stages) if len(G.pieces) > 0 else filled,
    )
    turns = barriers(5)  # each consumer's at the ring, each one's at a shared buffer, and one that is always open
    tensors = (args, inputs, outputs, (first_output_buffer(outputs, G),) if G.shares_buffer else (), turns)
    await_inputs(OVERLAP)
    # Each role but the first is given its warps and registers. No variable can hold the roles' constexprs.
    if G.consumers == 2 and PROLOGUE is not None:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, gl.constexpr(0))),
                (consume_tiles, (tensors, work, ring, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, gl.constexpr(1))),
                (supply_tiles, ((x[0], args), work, ring, G, PROLOGUE_FETCH, PROLOGUE)),
                (supply_tiles, ((x, w), work, ring, G)),
            ],
            [G.warps, 4, 1],
            [200, 72, 40],
        )
    elif G.consumers == 2:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, gl.constexpr(0))),
                (consume_tiles, (tensors, work, ring, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, gl.constexpr(1))),
                (supply_tiles, ((x, w), work, ring, G)),
            ],
            [G.warps, 1],
            [232, 40],
        )
    elif PROLOGUE is not None:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, gl.constexpr(0))),
                (supply_tiles, ((x[0], args), work, ring, G, PROLOGUE_FETCH, PROLOGUE)),
                (supply_tiles, ((x, w), work, ring, G)),
            ],
            [4, 1],
            [72, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, gl.constexpr(0))),
                (supply_tiles, ((x, w), work, ring, G)),
            ],
            [1],
            [40],
        )
