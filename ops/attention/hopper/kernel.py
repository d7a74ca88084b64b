"""The Hopper kernel for attention's forward pass.

It is persistent and warp-specialised. One producer warp loads q, k and v by TMA, which reads zeros past their ends.
Two or three consumers each take 64 of a tile's queries, and share its blocks of k and v (`consumer.py`).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...codegen.language import pdl_wait
from ...hopper.compat import tma_load
from ...hopper.pipeline import PipelineState, make_order_barriers, producer_acquire, producer_commit, state_after
from ...hopper.tile_queue import TileQueue, read_queue, tile_at
from .consumer import Shared, consumer
from .tiles import ROWS, STAGES, Operands, Ring, make_ring, tile_of

FIRST, SECOND, THIRD = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def load_stage(source: tma.tensor_descriptor, origin: gl.tuple, ring: Ring, state: PipelineState) -> None:
    producer_acquire(ring.pipeline, state)
    full = producer_commit(ring.pipeline, state, source.block_type.nbytes)
    tma_load(source, [origin[0], origin[1], origin[2], 0], full, ring.stages.index(state.stage))


@gluon.jit
def tma_producer(
    maps: gl.tuple, table: gl.tensor, queue: TileQueue, operands: Operands, G: gl.constexpr, P: gl.constexpr
) -> None:
    """The role of the one warp that loads. Each block of k goes before the previous one of v, as they are used."""
    q, k, v = maps
    number = queue.first
    step = 0
    for position in range(queue.length):
        tile = tile_of(number, table, G, P)
        number = tile_at(queue, position + 1)
        b, k_head, v_head = tile.sample, tile.head // G.k_group, tile.head // G.v_group
        key = tile.blocks.last * G.block_n
        load_stage(k, (b, k_head, key), operands.k, state_after(step, STAGES))
        for each in gl.static_range(P.consumers):
            own = PipelineState(gl.to_tensor(each), position & 1)
            load_stage(q, (b, tile.head, tile.row + each * ROWS), operands.q, own)
        for _ in range(1, tile.blocks.steps):
            load_stage(k, (b, k_head, key - G.block_n), operands.k, state_after(step + 1, STAGES))
            load_stage(v, (b, v_head, key), operands.v, state_after(step, STAGES))
            key -= G.block_n
            step += 1
        load_stage(v, (b, v_head, key), operands.v, state_after(step, STAGES))
        step += 1


@gluon.jit
def hopper_attention_kernel(
    args: gl.tuple,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    outputs: gl.tuple,
    table: gl.tensor,
    schedule: gl.tensor,
    G: gl.constexpr,
    P: gl.constexpr,
    SAMPLE: gl.constexpr,
    SCORE: gl.constexpr,
    LOAD_SINK: gl.constexpr,
    STORE_STATS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    queue = read_queue(schedule)
    operands = Operands(
        make_ring(q, P.consumers, 1), make_ring(k, STAGES, P.consumers), make_ring(v, STAGES, P.consumers)
    )
    shared = Shared(args, outputs, table, queue, operands, make_order_barriers(1, P.consumers))
    pdl_wait(USE_PDL)
    # Each role but the first is given its warps and registers. No variable can hold the roles' constexprs.
    if P.consumers == 2:
        gl.warp_specialize(
            [
                (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, FIRST)),
                (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, SECOND)),
                (tma_producer, ((q, k, v), table, queue, operands, G, P)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, FIRST)),
                (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, SECOND)),
                (consumer, (shared, G, P, SAMPLE, SCORE, LOAD_SINK, STORE_STATS, EPILOGUE, THIRD)),
                (tma_producer, ((q, k, v), table, queue, operands, G, P)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
