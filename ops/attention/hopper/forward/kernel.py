"""The Hopper kernel for attention's forward pass.

One producer warp loads q, k and v by TMA, which reads zeros past their ends. Two or three consumers each take 64 of a
tile's queries, and share its blocks of k and v (`consumer.py`).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....codegen.language import pdl_wait
from ....hopper.pipeline import make_order_barriers, state_after
from ....hopper.tile_queue import read_queue, tile_at
from ...scores import OPERAND, SECOND_OPERAND
from ..tiles import FIRST, ROWS, SECOND, THIRD, load_stage, make_ring, own_state, tile_of
from .consumer import STAGES, Shared, consumer


@gluon.jit
def tma_producer(maps: gl.tuple, shared: Shared, G: gl.constexpr, SAMPLE: gl.constexpr) -> None:
    """The role of the one warp that loads. Each block of k goes before the previous one of v, as they are used."""
    q, k, v = maps
    number = shared.queue.first
    step = 0
    for position in range(shared.queue.length):
        tile = tile_of(shared.args, number, shared.tiles, G.heads, False, G, SAMPLE)
        number = tile_at(shared.queue, position + 1)
        keys, key, k_head, v_head = tile.other, tile.blocks.last, tile.head // G.k_group, tile.head // G.v_group
        load_stage(k, OPERAND, keys, k_head, key, shared.k, state_after(step, STAGES))
        for each in gl.static_range(G.block_m // ROWS):
            own = own_state(shared.q, position, each, G)
            load_stage(q, OPERAND, tile.own, tile.head, tile.row + each * ROWS, shared.q, own)
        for _ in range(1, tile.blocks.steps):
            load_stage(k, OPERAND, keys, k_head, key - G.block_n, shared.k, state_after(step + 1, STAGES))
            load_stage(v, SECOND_OPERAND, keys, v_head, key, shared.v, state_after(step, STAGES))
            key -= G.block_n
            step += 1
        load_stage(v, SECOND_OPERAND, keys, v_head, key, shared.v, state_after(step, STAGES))
        step += 1


@gluon.jit
def hopper_attention_kernel(
    args: gl.tuple,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    outputs: gl.tuple,
    tiles: gl.tensor,
    schedule: gl.tensor,
    G: gl.constexpr,
    OWN_STAGES: gl.constexpr,
    SAMPLE: gl.constexpr,
    SCORE: gl.constexpr,
    LOAD_SINK: gl.constexpr,
    STORE_STATS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    CONSUMERS: gl.constexpr = G.block_m // ROWS
    queue = read_queue(schedule)
    rings = make_ring(q, OWN_STAGES * CONSUMERS, 1), make_ring(k, STAGES, CONSUMERS), make_ring(v, STAGES, CONSUMERS)
    shared = Shared(args, outputs, tiles, queue, rings[0], rings[1], rings[2], make_order_barriers(1, CONSUMERS))
    pdl_wait(USE_PDL)
    # Each role but the first is given its warps and registers. No variable can hold the roles' constexprs.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consumer, (shared, G, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, FIRST)),
                (consumer, (shared, G, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, SECOND)),
                (tma_producer, ((q, k, v), shared, G, SAMPLE)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (shared, G, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, FIRST)),
                (consumer, (shared, G, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, SECOND)),
                (consumer, (shared, G, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, THIRD)),
                (tma_producer, ((q, k, v), shared, G, SAMPLE)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
