"""The main loop of the Hopper kernel's consumers: the wgmmas of a tile's steps, from the pipeline's stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...hopper.amended_instructions import arrive_in_cluster, narrow_wgmma
from ...hopper.compat import thread_barrier
from ...hopper.pipeline import advance, consumer_release, consumer_wait, pass_turn, scheduling_fence, state_after
from ...hopper.wgmma import as_matrix, joined, pinned, zero_accumulator
from .boxes import stage_rows
from .operands import Operands

# What two consumers take turns at.
PIPELINE_TURN, BUFFER_TURN, TURNS = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def wgmma_operands(
    pixels: gl.shared_memory_descriptor,
    filters: gl.shared_memory_descriptor,
    PANEL: gl.constexpr,
    SIDE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """The left and the right operand for one panel of a step's channels, and for one side of any pairs of pixels."""
    DEPTH: gl.constexpr = G.block_c // G.pipeline.panels
    x = as_matrix(pixels, G.block_m, G.pipeline.row_pixels * DEPTH, False)
    x = x.slice(SIDE * DEPTH, DEPTH, dim=1) if G.pipeline.row_pixels > 1 else x
    x = x.permute((1, 0)) if G.transposed else x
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
    SIDE: gl.constexpr = LOAD.sides[TAP] if G.pipeline.row_pixels > 1 else 0
    for panel in gl.static_range(G.pipeline.panels):
        pixels = stage_rows(operands.x_stages, stages[0], panel * LOAD.pixels + LOAD.shifts[TAP], G.block_m, G.pipeline)
        a, b = wgmma_operands(pixels, operands.w_stages.index(stages[1]), panel, SIDE, G)
        if G.pipeline.x_rows < G.block_m:
            running = narrow_wgmma(a, b, running, G.pipeline.x_rows)
        else:
            running = hopper.warpgroup_mma(a, b, running, is_async=True)
    return running


@gluon.jit
def release(operands: Operands, stage: gl.tensor, was_used: gl.tensor, G: gl.constexpr) -> None:
    """Hand a stage back to all the producers that write to it."""
    if G.cluster_size > 1:
        arrive_in_cluster(operands.pipeline.empty_barriers.index(stage), was_used)
    else:
        consumer_release(operands.pipeline, stage, was_used)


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
                    release(operands, previous, step + i + (0 if P.resident_steps else j) > first, G)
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
    release(operands, last, end > first, G)
    scheduling_fence(order_barriers)  # or ptxas may round the sums before the wait for them
    return pinned(acc)


@gluon.jit
def promoted_in_strips(
    operands: Operands, first: gl.tensor, end: gl.tensor, G: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """The FP8 sums of these steps, for a tile that leaves registers for only half a second set.

    Each step multiplies and promotes one half of the filters after the other. The two warpgroups meet only to release a
    stage, while their wgmmas run, so they drift apart until one multiplies while the other promotes.
    """
    P: gl.constexpr = G.pipeline
    STRIP: gl.constexpr = G.block_n // 2
    zeros = gl.zeros([G.block_m, STRIP], gl.float32, LAYOUT)
    sums = (zeros, zeros)
    for step in range(first, end):
        state = state_after(step, P.stages)
        consumer_wait(operands.pipeline, state)
        x = as_matrix(operands.x_stages.index(state.stage), G.block_m, G.block_c, False)
        w = as_matrix(operands.w_stages.index(state.stage), G.block_n, G.block_c, False)
        added: gl.tuple = ()
        for i in gl.static_range(2):
            running = hopper.warpgroup_mma(
                x, w.slice(i * STRIP, STRIP).permute((1, 0)), zeros, use_acc=False, is_async=True
            )
            if i == 0:
                release(operands, (step + P.stages - 1) % P.stages, step > first, G)
                thread_barrier()  # or Triton puts one before the next strip, where it holds the warpgroups in step
            added += (pinned(sums[i] + hopper.warpgroup_mma_wait(0, deps=(running,))),)
        sums = added
    release(operands, (end + P.stages - 1) % P.stages, end > first, G)
    return joined(sums[0], sums[1], LAYOUT)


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
    if G.promotes_in_strips:
        acc = promoted_in_strips(operands, first, end, G, LAYOUT)
    elif G.promotion_steps:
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
