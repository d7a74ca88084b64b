"""The Hopper kernel for attention's backward pass, whose formulas are in `portable/backward.py`.

One launch computes dq: its own rows are those of q and do, and it walks k and v. Another computes dk and dv: its own
rows are those of k and v, and it walks q and do, so all its tiles are transposed. Either way the first own operand
times the first walked one gives the scores, and the second pair gives the weights' gradient.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....codegen.language import pdl_wait
from ....hopper.compat import thread_barrier
from ....hopper.pipeline import make_barriers, producer_acquire, state_after
from ....hopper.tile_queue import read_queue, tile_at
from ...scores import OPERAND, SECOND_OPERAND
from ..tiles import FIRST, ROWS, SECOND, fill_stage, load_stage, make_ring, own_state, tile_of
from .consumer import Shared, consumer, load_columns, step_place


@gluon.jit
def tma_producer(
    own: gl.tuple,
    walked: gl.tuple,
    shared: Shared,
    G: gl.constexpr,
    P: gl.constexpr,
    SAMPLE: gl.constexpr,
    LOAD_STATS: gl.constexpr,
    LOAD_DELTA: gl.constexpr,
) -> None:
    """The role of the one warp that loads. A tile's first block goes before its own rows, whose stages free later."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    number = shared.queue.first
    step = 0
    for position in range(shared.queue.length):
        tile = tile_of(shared.args, number, shared.tiles, G.heads // P.group, P.keys_down, G, SAMPLE)
        number = tile_at(shared.queue, position + 1)
        for count in range(tile.blocks.steps * P.group):
            h, block = step_place(tile, count, G, P)
            state = state_after(step, P.stages)
            if P.keys_down:
                i = block + gl.arange(0, G.block_n, LAYOUT)
                stats, delta = load_columns(shared.args, tile.other, h, i, G, LOAD_STATS, LOAD_DELTA)
                producer_acquire(shared.walked[0].pipeline, state)
                shared.columns[0].index(state.stage).store(stats)
                shared.columns[1].index(state.stage).store(delta)
                thread_barrier()
                fill_stage(walked[0], OPERAND, tile.other, h, block, shared.walked[0], state)
                load_stage(walked[1], SECOND_OPERAND, tile.other, h, block, shared.walked[1], state)
            else:
                load_stage(walked[0], OPERAND, tile.other, h // G.k_group, block, shared.walked[0], state)
                load_stage(walked[1], SECOND_OPERAND, tile.other, h // G.v_group, block, shared.walked[1], state)
            if count == 0:
                for each in gl.static_range(G.block_m // ROWS):
                    row, stage = tile.row + each * ROWS, own_state(shared.own[0], position, each, G)
                    load_stage(own[0], OPERAND, tile.own, tile.head, row, shared.own[0], stage)
                    if P.sums_ds:
                        load_stage(own[1], SECOND_OPERAND, tile.own, tile.head, row, shared.own[1], stage)
            step += 1


@gluon.jit
def hopper_gradient_kernel(
    args: gl.tuple,
    own: gl.tuple,
    walked: gl.tuple,
    ds_outputs: gl.tuple,
    dv_outputs: gl.tuple,
    tiles: gl.tensor,
    schedule: gl.tensor,
    G: gl.constexpr,
    P: gl.constexpr,
    SAMPLE: gl.constexpr,
    SCORE: gl.constexpr,
    LOAD_STATS: gl.constexpr,
    LOAD_DELTA: gl.constexpr,
    STORE_DS: gl.constexpr,
    STORE_DV: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """STORE_DS is the epilogue of the gradient that is summed from ds, which is dq or dk."""
    CONSUMERS: gl.constexpr = G.block_m // ROWS
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    queue = read_queue(schedule)
    own_rings = [make_ring(source, P.own_stages * CONSUMERS, 1) for source in own]
    walked_rings = [make_ring(source, P.stages, CONSUMERS) for source in walked]
    if P.keys_down:
        columns = [gl.allocate_shared_memory(gl.float32, [P.stages, G.block_n], FLAT) for _ in walked]
    else:
        columns = []
    shared = Shared(args, ds_outputs, dv_outputs, tiles, queue, own_rings, walked_rings, columns, make_barriers(1))
    pdl_wait(USE_PDL)
    # Each role but the first is given its warps and registers.
    gl.warp_specialize(
        [
            (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_STATS, LOAD_DELTA, STORE_DS, STORE_DV, FIRST)),
            (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_STATS, LOAD_DELTA, STORE_DS, STORE_DV, SECOND)),
            (tma_producer, (own, walked, shared, G, P, SAMPLE, LOAD_STATS, LOAD_DELTA)),
        ],
        [4, 1],
        [240, 24],
    )
