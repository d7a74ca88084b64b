"""The forward kernel's consumers.

In each step a consumer starts `q @ k^T` together with the previous step's `p @ v`, and takes the softmax while the
latter runs. The consumers take turns at the tensor cores, so that one's softmax also hides behind the others' products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....hopper.compat import thread_barrier
from ....hopper.pipeline import consumer_release, pass_turn, scheduling_fence, state_after, wait_turn
from ....hopper.tile_queue import TileQueue, tile_at
from ....hopper.wgmma import pinned, zero_accumulator
from ...scores import RESULT, finish_softmax
from ..tiles import ROWS, Ring, Tile, full_stage, own_state, tile_of
from ..warpgroup import accumulator_layout, as_left_operand, own_part, staging_buffers, start_products, store_result
from .plan import KEY_STAGES
from .softmax import Softmax, first_softmax, score_unit, softmax_step

STAGES = gl.constexpr(KEY_STAGES)
TENSOR_CORES = gl.constexpr(0)
"""The one resource that the consumers take turns at."""


class Shared(NamedTuple):
    """What every role is given."""

    args: gl.tuple
    outputs: gl.tuple
    """The tensor map of the staged result, if there is one."""
    tiles: gl.tensor
    """Of one head."""
    queue: TileQueue
    q: Ring
    """Each consumer has stages of its own in it, and takes one for each tile."""
    k: Ring
    v: Ring
    order_barriers: gl.shared_memory_descriptor


class Sums(NamedTuple):
    """What a consumer carries from step to step."""

    acc: gl.tensor
    weights: gl.tensor
    """Those of the last step, which are not yet in `acc`."""
    softmax: Softmax


@gluon.jit
def by_row(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def later_step(
    sums: Sums,
    shared: Shared,
    tile: Tile,
    q: gl.shared_memory_descriptor,
    counts: gl.tuple,
    MASKED: gl.constexpr,
    G: gl.constexpr,
    SCORE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> Sums:
    """Any step but a tile's first. `counts` has its number in the tile, and the steps and tiles before that tile."""
    CONSUMERS: gl.constexpr = G.block_m // ROWS
    n, earlier_steps, earlier_tiles = counts
    step = earlier_steps + n
    now, before = state_after(step, STAGES), state_after(step - 1, STAGES)
    k = full_stage(shared.k, now)
    wait_turn(shared.order_barriers, TENSOR_CORES, CONSUMER, (step - earlier_tiles - 1) & 1, CONSUMERS)
    products = start_products(q, k, G)
    acc = by_row(sums.acc, sums.softmax.rescale)
    running = hopper.warpgroup_mma(sums.weights, full_stage(shared.v, before), acc, is_async=True)
    pass_turn(shared.order_barriers, TENSOR_CORES, CONSUMER, CONSUMERS)
    products = hopper.warpgroup_mma_wait(1, deps=(products,))
    consumer_release(shared.k.pipeline, now.stage, True)
    key = tile.blocks.last - n * G.block_n
    weights, softmax = softmax_step(shared.args, products, sums.softmax, tile, key, MASKED, G, SCORE)
    acc, _, weights = hopper.warpgroup_mma_wait(0, deps=(running, sums.weights, weights))
    consumer_release(shared.v.pipeline, before.stage, True)
    return Sums(acc, as_left_operand(weights, q.dtype, G.block_v), softmax)


@gluon.jit
def negate(q: gl.shared_memory_descriptor, G: gl.constexpr) -> None:
    """For a negative scale, so that the largest product is still the largest score."""
    q.store(-q.load(accumulator_layout(G.block_k)))
    hopper.fence_async_shared()
    thread_barrier()


@gluon.jit
def consumer(
    shared: Shared,
    G: gl.constexpr,
    SAMPLE: gl.constexpr,
    SCORE: gl.constexpr,
    LOAD_SINK: gl.constexpr,
    STORE_STATS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """The role of one consumer."""
    args, queue, buffers = shared.args, shared.queue, staging_buffers(shared.outputs)
    number = queue.first
    step = 0
    for position in range(queue.length):
        tile = own_part(tile_of(args, number, shared.tiles, G.heads, False, G, SAMPLE), CONSUMER)
        number = tile_at(queue, position + 1)
        blocks, own = tile.blocks, own_state(shared.q, position, CONSUMER, G)
        q = full_stage(shared.q, own)
        if not G.changes_scores and tile.sample.scale < 0:
            negate(q, G)

        first = state_after(step, STAGES)
        products = hopper.warpgroup_mma_wait(0, deps=(start_products(q, full_stage(shared.k, first), G),))
        consumer_release(shared.k.pipeline, first.stage, True)
        softmax = first_softmax(accumulator_layout(G.block_n))
        weights, softmax = softmax_step(args, products, softmax, tile, blocks.last, True, G, SCORE)
        zeros = zero_accumulator([ROWS, G.block_v], gl.float32, accumulator_layout(G.block_v))
        sums = Sums(zeros, as_left_operand(weights, q.dtype, G.block_v), softmax)
        if G.right_reach is not None:
            for n in range(1, blocks.masked):
                sums = later_step(sums, shared, tile, q, (n, step, position), True, G, SCORE, CONSUMER)
        for n in range(blocks.masked, blocks.clear):
            sums = later_step(sums, shared, tile, q, (n, step, position), False, G, SCORE, CONSUMER)
        if G.left_reach is not None:
            for n in range(gl.maximum(blocks.clear, blocks.masked), blocks.steps):
                sums = later_step(sums, shared, tile, q, (n, step, position), True, G, SCORE, CONSUMER)
        consumer_release(shared.q.pipeline, own.stage, True)
        step += blocks.steps

        last = state_after(step - 1, STAGES)
        acc = by_row(sums.acc, sums.softmax.rescale)
        running = hopper.warpgroup_mma(sums.weights, full_stage(shared.v, last), acc, is_async=True)
        highest, total = sums.softmax.highest * score_unit(tile.sample, G), sums.softmax.total
        i = tile.row + gl.arange(0, ROWS, total.type.layout)
        factors = finish_softmax(args, highest, total, tile.own, tile.head, i, G, LOAD_SINK, STORE_STATS)
        acc, _ = hopper.warpgroup_mma_wait(0, deps=(running, sums.weights))
        consumer_release(shared.v.pipeline, last.stage, True)
        scheduling_fence(shared.order_barriers)  # or ptxas may round the sums before the wait for them
        acc = pinned(acc)
        store_result(args, by_row(acc, factors), tile, RESULT, shared.outputs, buffers, G.v_size, 0, G, EPILOGUE)
    tma.store_wait(0)
