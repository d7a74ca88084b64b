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
def main_loop(operands: Operands, first: gl.tensor, end: gl.tensor, acc: gl.tensor, G: gl.constexpr) -> gl.base_value:
    """Issue the wgmmas of these steps. The last step's are left running, and its stage is not yet released."""
    P: gl.constexpr = G.pipeline
    running = hopper.warpgroup_mma_init(acc)
    state = state_after(stages_before(first, P), P.stages)
    x_state = state_after(first // P.column_taps * len(P.loads), P.x_stages)
    previous = 0  # not `state.stage`: Triton would see the same value assigned in the loop, and never carry it
    for step in range(first, end, P.column_taps):
        place = step - first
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
    ACCUMULATOR: gl.constexpr = gl.int32 if operands.x_stages.dtype.is_int() else gl.float32
    SHAPE: gl.constexpr = [G.block_n, G.block_m] if G.transposed else [G.block_m, G.block_n]
    # Triton cannot issue wider 8-bit wgmmas, nor ptxas any wider ones with the registers that a prologue leaves.
    WIDTH: gl.constexpr = min(SHAPE[1], 128 if BITS == 8 or len(G.prologue_chunks) > 0 else 256)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    input_barriers = [make_barriers(1).index(0) for _ in inputs]
    SHARES_INPUT: gl.constexpr = G.buffers.reuses_input and G.buffers.one_for_both_consumers
    input_buffers = tensors.common_buffers if SHARES_INPUT else [buffer_for(tensor_map) for tensor_map in inputs]
    output_buffers = output_buffers_for(outputs, tensors.common_buffers, input_buffers, G)

    fence_untracked()
    tile = queue.first
    first = 0
    for position in range(queue.length):
        origin = tile_origin(tile, G)
        slots = (tile // G.filter_tiles, tile % G.filter_tiles)
        tile = tile_at(queue, position + 1)
        end = first + step_count(origin, G)
        if position % G.consumers == CONSUMER:
            phase = position // G.consumers & 1
            if len(inputs) > 0 and not SHARES_INPUT:
                request_inputs(inputs, input_buffers, input_barriers, origin, G)
            if LOAD_PLANE is not None:
                load_plane(args, output_buffers[0], origin, G, LOAD_PLANE)
            coords, masks = tile_coordinates(args, origin, G, LAYOUT)
            fetched = FETCH(args, coords, masks)
            if G.consumers == 2:  # a barrier holds one phase bit, so neither may run a whole ring ahead of the other
                wait_turn(order_barriers, PIPELINE_TURN, CONSUMER, phase)
            running = main_loop(operands, first, end, zero_accumulator(SHAPE, ACCUMULATOR, LAYOUT), G)
            if G.consumers == 2:
                pass_turn(order_barriers, PIPELINE_TURN, CONSUMER)
            acc = hopper.warpgroup_mma_wait(0, deps=(running,))
            last = (stages_before(end, G.pipeline) + G.pipeline.stages - 1) % G.pipeline.stages
            consumer_release(operands.pipeline, last, end > first)
            if SHARES_INPUT:  # the other's main loop hides this load
                wait_turn(order_barriers, BUFFER_TURN, CONSUMER, phase)
                request_inputs(inputs, input_buffers, input_barriers, origin, G)

            scheduling_fence(order_barriers)  # or ptxas may round the sums before the wait for them
            given = (pinned(acc),) + fetched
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
                    store_plane(args, output_buffers[0], gl.broadcast(results[0], acc)[0], origin, G, STORE_PLANE)
                else:
                    send_outputs(outputs, output_buffers, results, acc, origin, G)
                if G.buffers.one_for_both_consumers:
                    tma.store_wait(0)
                    thread_barrier()
                    pass_turn(order_barriers, BUFFER_TURN, CONSUMER)
            else:
                EPILOGUE(args, given, coords, masks, slots)
        first = end
    tma.store_wait(0)
