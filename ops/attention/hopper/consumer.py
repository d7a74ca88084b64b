"""The Hopper kernel's consumers.

A consumer walks the blocks of keys from the last to the first. In each step it starts `q @ k^T` together with the
previous step's `p @ v`, and takes the softmax while the latter runs. The consumers take turns at the tensor cores, so
that one's softmax also hides behind the others' products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...hopper.compat import thread_barrier, tma_store
from ...hopper.pipeline import (
    PipelineState,
    consumer_release,
    consumer_wait,
    pass_turn,
    scheduling_fence,
    state_after,
    wait_turn,
)
from ...hopper.tile_queue import TileQueue, tile_at
from ...hopper.wgmma import as_matrix, indices_along, zero_accumulator
from ..scores import load_sample
from .softmax import Queries, Softmax, finish_softmax, first_softmax, softmax_step
from .tiles import ROWS, STAGES, Operands, Ring, tile_of

TENSOR_CORES = gl.constexpr(0)
"""The one resource that the consumers take turns at."""


class Shared(NamedTuple):
    """What every consumer is given."""

    args: gl.tuple
    outputs: gl.tuple
    """The tensor map of the staged result, if there is one."""
    table: gl.tensor
    queue: TileQueue
    operands: Operands
    order_barriers: gl.shared_memory_descriptor


class Sums(NamedTuple):
    """What a consumer carries from step to step."""

    acc: gl.tensor
    weights: gl.tensor
    """Those of the last step, which are not yet in `acc`."""
    softmax: Softmax


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def full_stage(ring: Ring, state: PipelineState) -> gl.shared_memory_descriptor:
    """A stage as a matrix, once it is full."""
    consumer_wait(ring.pipeline, state)
    return as_matrix(ring.stages.index(state.stage), ring.stages.shape[3], ring.stages.shape[4], False)


@gluon.jit
def start_products(q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, G: gl.constexpr) -> gl.base_value:
    unused = gl.zeros([ROWS, G.block_n], gl.float32, accumulator_layout(G.block_n))
    return hopper.warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def by_row(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def as_left_operand(weights: gl.tensor, DTYPE: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(G.block_v), 2)
    return gl.convert_layout(weights.to(DTYPE), LAYOUT, assert_trivial=True)


@gluon.jit
def later_step(
    sums: Sums,
    shared: Shared,
    queries: Queries,
    q: gl.shared_memory_descriptor,
    counts: gl.tuple,
    MASKED: gl.constexpr,
    G: gl.constexpr,
    P: gl.constexpr,
    SCORE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> Sums:
    """Any step but a tile's first. `counts` has its first key, and the steps and the turns that went before it."""
    key, step, turn = counts
    k_ring, v_ring = shared.operands.k, shared.operands.v
    now, before = state_after(step, STAGES), state_after(step - 1, STAGES)
    k = full_stage(k_ring, now)
    wait_turn(shared.order_barriers, TENSOR_CORES, CONSUMER, turn & 1, P.consumers)
    products = start_products(q, k, G)
    acc = by_row(sums.acc, sums.softmax.rescale)
    running = hopper.warpgroup_mma(sums.weights, full_stage(v_ring, before), acc, is_async=True)
    pass_turn(shared.order_barriers, TENSOR_CORES, CONSUMER, P.consumers)
    products = hopper.warpgroup_mma_wait(1, deps=(products,))
    consumer_release(k_ring.pipeline, now.stage, True)
    weights, softmax = softmax_step(products, sums.softmax, queries, key, MASKED, G, P, SCORE)
    acc, _, weights = hopper.warpgroup_mma_wait(0, deps=(running, sums.weights, weights))
    consumer_release(v_ring.pipeline, before.stage, True)
    return Sums(acc, as_left_operand(weights, q.dtype, G), softmax)


@gluon.jit
def negate(q: gl.shared_memory_descriptor, G: gl.constexpr) -> None:
    """For a negative scale, so that the largest product is still the largest score."""
    q.store(-q.load(accumulator_layout(G.block_k)))
    hopper.fence_async_shared()
    thread_barrier()


@gluon.jit
def run_epilogue(
    o: gl.tensor, queries: Queries, outputs: gl.tuple, buffers: gl.tuple, G: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = o.type.layout
    i, d = queries.row + indices_along(0, ROWS, LAYOUT), indices_along(1, G.block_v, LAYOUT)
    coords = (queries.sample.index, queries.head, i, d)
    masks = (gl.to_tensor(True), gl.to_tensor(True), i < G.queries, d < G.v_size)
    slots = (queries.sample.index, queries.head, queries.row // ROWS, 0)
    if len(outputs) > 0:
        tma.store_wait(0)
        thread_barrier()
        result = EPILOGUE(queries.args, (o,), coords, masks, slots)[0]
        as_matrix(buffers[0], ROWS, G.block_v, False).store(gl.broadcast(result, o)[0])
        hopper.fence_async_shared()
        thread_barrier()
        tma_store(outputs[0], [queries.sample.index, queries.head, queries.row, 0], buffers[0])
    else:
        EPILOGUE(queries.args, (o,), coords, masks, slots)


@gluon.jit
def consumer(
    shared: Shared,
    G: gl.constexpr,
    P: gl.constexpr,
    SAMPLE: gl.constexpr,
    SCORE: gl.constexpr,
    LOAD_SINK: gl.constexpr,
    STORE_STATS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """The role of one consumer."""
    queue, operands = shared.queue, shared.operands
    buffers = [gl.allocate_shared_memory(o.dtype, o.block_type.shape, o.layout) for o in shared.outputs]
    number = queue.first
    step = 0
    for position in range(queue.length):
        tile = tile_of(number, shared.table, G, P)
        number = tile_at(queue, position + 1)
        blocks, sample = tile.blocks, load_sample(shared.args, tile.sample, SAMPLE)
        queries = Queries(shared.args, sample, tile.head, tile.row + CONSUMER * ROWS)
        q = full_stage(operands.q, PipelineState(gl.to_tensor(CONSUMER), position & 1))
        if not P.changes_scores and sample.scale < 0:
            negate(q, G)

        key, first = blocks.last * G.block_n, state_after(step, STAGES)
        products = hopper.warpgroup_mma_wait(0, deps=(start_products(q, full_stage(operands.k, first), G),))
        consumer_release(operands.k.pipeline, first.stage, True)
        softmax = first_softmax(accumulator_layout(G.block_n))
        weights, softmax = softmax_step(products, softmax, queries, key, P.masks_first, G, P, SCORE)
        zeros = zero_accumulator([ROWS, G.block_v], gl.float32, accumulator_layout(G.block_v))
        sums = Sums(zeros, as_left_operand(weights, q.dtype, G), softmax)
        if P.masks_right:
            for n in range(1, blocks.masked):
                counts = (key - n * G.block_n, step + n, step + n - position - 1)
                sums = later_step(sums, shared, queries, q, counts, True, G, P, SCORE, CONSUMER)
        for n in range(blocks.masked, blocks.clear):
            counts = (key - n * G.block_n, step + n, step + n - position - 1)
            sums = later_step(sums, shared, queries, q, counts, False, G, P, SCORE, CONSUMER)
        if P.masks_left:
            for n in range(blocks.clear, blocks.steps):
                counts = (key - n * G.block_n, step + n, step + n - position - 1)
                sums = later_step(sums, shared, queries, q, counts, True, G, P, SCORE, CONSUMER)
        consumer_release(operands.q.pipeline, CONSUMER, True)
        step += blocks.steps

        last = state_after(step - 1, STAGES)
        acc = by_row(sums.acc, sums.softmax.rescale)
        running = hopper.warpgroup_mma(sums.weights, full_stage(operands.v, last), acc, is_async=True)
        factors = finish_softmax(sums.softmax, queries, G, P, LOAD_SINK, STORE_STATS)
        acc, _ = hopper.warpgroup_mma_wait(0, deps=(running, sums.weights))
        consumer_release(operands.v.pipeline, last.stage, True)
        scheduling_fence(shared.order_barriers)  # or ptxas may round the sums before the wait for them
        run_epilogue(by_row(acc, factors), queries, shared.outputs, buffers, G, EPILOGUE)
    tma.store_wait(0)
