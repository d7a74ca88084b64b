"""The Hopper kernel's consumers, which multiply from the pipeline and then run the epilogue."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...hopper.compat import fence_untracked, thread_barrier
from ...hopper.pipeline import (
    advance,
    consumer_release,
    consumer_wait,
    make_barriers,
    pass_turn,
    scheduling_fence,
    state_after,
    wait_turn,
)
from ...hopper.stream_k import Exchange, add_pieces, piece_of, send_piece
from ...hopper.tile_queue import TileQueue, tile_at
from ...hopper.wgmma import as_matrix, pinned, zero_accumulator
from .boxes import stage_rows
from .operands import Operands
from .staging import buffer_for, load_plane, output_buffers_for, request_inputs, send_outputs, store_plane
from .steps import step_count, tile_coordinates, tile_origin

# What two consumers take turns at.
PIPELINE_TURN, BUFFER_TURN, TURNS = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class EpilogueTensors(NamedTuple):
    """What the consumers' epilogues reach."""

    args: gl.tuple
    """The hooks' pointers and scalars."""
    inputs: gl.tuple
    """The tensor maps of the staged inputs."""
    outputs: gl.tuple
    common_buffers: gl.tuple
    """The output buffer that both consumers use, if they use one."""
    exchange: Exchange
    """Empty unless sums are cut into pieces."""


@gluon.jit
def wgmma_operands(
    pixels: gl.shared_memory_descriptor, filters: gl.shared_memory_descriptor, PANEL: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """The left and the right operand for one panel of a step's channels."""
    DEPTH: gl.constexpr = G.block_c // G.pipeline.panels
    x = as_matrix(pixels, G.block_m, DEPTH, G.transposed)
    if G.filters_last:
        w = as_matrix(filters, G.block_c, G.block_n, G.transposed)
    else:
        w = as_matrix(filters, G.block_n, G.block_c, False)
        w = w.slice(PANEL * DEPTH, DEPTH, dim=1) if G.pipeline.panels > 1 else w
        w = w if G.transposed else w.permute((1, 0))
    return (w, x) if G.transposed else (x, w)


@gluon.jit
def multiply_step(
    operands: Operands,
    stages: gl.tuple,
    running: gl.base_value,
    LOAD: gl.constexpr,
    TAP: gl.constexpr,
    G: gl.constexpr,
) -> gl.base_value:
    """Issue the wgmmas for one of the taps that a load of x serves. `stages` has x's stage and w's."""
    for panel in gl.static_range(G.pipeline.panels):
        pixels = stage_rows(operands.x_stages, stages[0], panel * LOAD.pixels + LOAD.shifts[TAP], G.block_m, G.pipeline)
        a, b = wgmma_operands(pixels, operands.w_stages.index(stages[1]), panel, G)
        running = hopper.warpgroup_mma(a, b, running, is_async=True)
    return running


@gluon.jit
def stages_before(step: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """How many stages of the pipeline this many steps take."""
    return step // P.column_taps * len(P.loads) if P.resident_steps else step


@gluon.jit
def main_loop(
    operands: Operands, tile_start: gl.tensor, first: gl.tensor, end: gl.tensor, acc: gl.tensor, G: gl.constexpr
) -> gl.base_value:
    """Issue the wgmmas of these steps. The last step's are left running, and its stage is not yet released."""
    P: gl.constexpr = G.pipeline
    running = hopper.warpgroup_mma_init(acc)
    state = state_after(stages_before(first, P), P.stages)
    x_state = state_after(first // P.column_taps * len(P.loads), P.x_stages)
    previous = 0  # not `state.stage`: Triton would see the same value assigned in the loop, and never carry it
    for step in range(first, end, P.column_taps):
        place = step - tile_start
        for i in gl.static_range(len(P.loads)):
            for j in gl.static_range(len(P.loads[i].taps)):
                if j == 0 or not P.resident_steps:
                    consumer_wait(operands.pipeline, state)
                if len(G.prologue_chunks) > 0 and j == 0:
                    mbarrier.wait(operands.prologue.computed.index(x_state.stage), x_state.phase)
                w_stage = place if P.resident_steps else state.stage
                running = multiply_step(operands, (x_state.stage, w_stage), running, P.loads[i], j, G)
                place += 1
                if j == len(P.loads[i].taps) - 1 or not P.resident_steps:
                    running = hopper.warpgroup_mma_init(
                        hopper.warpgroup_mma_wait(P.panels * (j + 1 if P.resident_steps else 1), deps=(running,))
                    )
                    consumer_release(operands.pipeline, previous, step + i + (0 if P.resident_steps else j) > first)
                    previous = state.stage
                    state = advance(state, P.stages)
            x_state = advance(x_state, P.x_stages)
    return running


@gluon.jit
def finished_sums(
    operands: Operands,
    order_barriers: gl.shared_memory_descriptor,
    running: gl.base_value,
    first: gl.tensor,
    end: gl.tensor,
    G: gl.constexpr,
) -> gl.tensor:
    """Wait for the wgmmas that a `main_loop` left running, and release its last stage."""
    acc = hopper.warpgroup_mma_wait(0, deps=(running,))
    last = (stages_before(end, G.pipeline) + G.pipeline.stages - 1) % G.pipeline.stages
    consumer_release(operands.pipeline, last, end > first)
    scheduling_fence(order_barriers)  # or ptxas may round the sums before the wait for them
    return pinned(acc)


@gluon.jit
def multiply(
    operands: Operands,
    order_barriers: gl.shared_memory_descriptor,
    first: gl.tensor,
    end: gl.tensor,
    G: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """The sums of these steps. The other consumer is given the pipeline once their last wgmma is issued."""
    ACCUMULATOR: gl.constexpr = gl.int32 if operands.x_stages.dtype.is_int() else gl.float32
    SHAPE: gl.constexpr = [G.block_n, G.block_m] if G.transposed else [G.block_m, G.block_n]
    if G.promotion_steps:
        acc = gl.zeros(SHAPE, ACCUMULATOR, LAYOUT)
        for start in range(first, gl.maximum(end, first + 1), G.promotion_steps):
            stop = gl.minimum(start + G.promotion_steps, end)
            running = main_loop(operands, first, start, stop, zero_accumulator(SHAPE, ACCUMULATOR, LAYOUT), G)
            if G.consumers == 2:
                pass_turn(order_barriers, PIPELINE_TURN, CONSUMER, is_done=stop == end)
            acc += finished_sums(operands, order_barriers, running, start, stop, G)
    else:
        running = main_loop(operands, first, first, end, zero_accumulator(SHAPE, ACCUMULATOR, LAYOUT), G)
        if G.consumers == 2:
            pass_turn(order_barriers, PIPELINE_TURN, CONSUMER)
        acc = finished_sums(operands, order_barriers, running, first, end, G)
    return acc


@gluon.jit
def consumer(
    tensors: EpilogueTensors,
    queue: TileQueue,
    operands: Operands,
    order_barriers: gl.shared_memory_descriptor,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOAD_PLANE: gl.constexpr,
    STORE_PLANE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """The role of one consumer. Of two, each takes every other tile, and skips the steps of the rest."""
    args, inputs, outputs = tensors.args, tensors.inputs, tensors.outputs
    BITS: gl.constexpr = operands.x_stages.dtype.primitive_bitwidth
    COLUMNS: gl.constexpr = G.block_m if G.transposed else G.block_n
    # Triton cannot issue wider 8-bit wgmmas, nor ptxas any wider ones with the registers that a prologue leaves.
    WIDTH: gl.constexpr = min(COLUMNS, 128 if BITS == 8 or len(G.prologue_chunks) > 0 else 256)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    input_barriers = [make_barriers(1).index(0) for _ in inputs]
    SHARES_INPUT: gl.constexpr = G.buffers.reuses_input and G.buffers.one_for_both_consumers
    input_buffers = tensors.common_buffers if SHARES_INPUT else [buffer_for(tensor_map) for tensor_map in inputs]
    output_buffers = output_buffers_for(outputs, tensors.common_buffers, input_buffers, G)

    fence_untracked()
    number = queue.first
    first = 0
    for position in range(queue.length):
        piece = piece_of(number, G.channel_steps, G.parts)
        number = tile_at(queue, position + 1)
        origin = tile_origin(piece.tile, G)
        slots = (piece.tile // G.filter_tiles, piece.tile % G.filter_tiles)
        end = first + step_count(origin, piece, G)
        if position % G.consumers == CONSUMER:
            phase = position // G.consumers & 1
            if len(inputs) > 0 and not SHARES_INPUT:
                request_inputs(inputs, input_buffers, input_barriers, origin, piece.finishes, G)
            if LOAD_PLANE is not None:
                load_plane(args, output_buffers[0], origin, G, LOAD_PLANE)
            coords, masks = tile_coordinates(args, origin, G, LAYOUT)
            fetched = FETCH(args, coords, masks)
            if G.consumers == 2:  # a barrier holds one phase bit, so neither may run a whole ring ahead of the other
                wait_turn(order_barriers, PIPELINE_TURN, CONSUMER, phase)
            acc = multiply(operands, order_barriers, first, end, G, LAYOUT, CONSUMER)
            if G.parts == 1 or piece.finishes:
                if SHARES_INPUT:  # the other's main loop hides this load
                    wait_turn(order_barriers, BUFFER_TURN, CONSUMER, phase)
                    request_inputs(inputs, input_buffers, input_barriers, origin, True, G)
                if G.parts > 1 and not piece.starts:
                    acc = add_pieces(tensors.exchange, (acc,), G.parts)[0]
                given = (acc,) + fetched
                for i in gl.static_range(len(inputs)):
                    mbarrier.wait(input_barriers[i], phase)
                    given += (as_matrix(input_buffers[i], G.block_m, G.block_n, G.transposed).load(LAYOUT),)
                if LOAD_PLANE is not None:
                    given += (output_buffers[0].load(LAYOUT),)
                if len(output_buffers) > 0:
                    # The wait comes before the arithmetic, so that results can leave the registers as they are made.
                    if G.buffers.one_for_both_consumers and not SHARES_INPUT:
                        wait_turn(order_barriers, BUFFER_TURN, CONSUMER, phase)
                    tma.store_wait(0)
                    thread_barrier()
                    results = EPILOGUE(args, given, coords, masks, slots)
                    if G.plane_vector:
                        plane = gl.broadcast(results[0], acc)[0]
                        store_plane(args, output_buffers[0], plane, origin, G, STORE_PLANE)
                    else:
                        send_outputs(outputs, output_buffers, results, acc, origin, G)
                    if G.buffers.one_for_both_consumers:
                        tma.store_wait(0)
                        thread_barrier()
                        pass_turn(order_barriers, BUFFER_TURN, CONSUMER)
                else:
                    EPILOGUE(args, given, coords, masks, slots)
            else:  # the program's first piece, so it has the buffer's first turn
                send_piece(tensors.exchange, (acc,))
                if SHARES_INPUT:
                    request_inputs(inputs, input_buffers, input_barriers, origin, False, G)
                if G.buffers.one_for_both_consumers:
                    pass_turn(order_barriers, BUFFER_TURN, CONSUMER)
        first = end
    tma.store_wait(0)
