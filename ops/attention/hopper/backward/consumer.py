"""The backward kernel's consumers.

In each step a consumer multiplies the previous step's ds and weights, from its registers, with that step's blocks. It
follows with the products of both pairs of operands, and makes the new weights while the second of those runs. One
consumer's products fill the time that the other spends on ds.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ....hopper.pipeline import PipelineState, consumer_release, scheduling_fence, state_after
from ....hopper.tile_queue import TileQueue, tile_at
from ....hopper.wgmma import indices_along, pinned, zero_accumulator
from ...scores import (
    LOG2E,
    RESULT,
    SECOND_RESULT,
    Span,
    dropout,
    finite,
    load_column,
    score_coordinates,
    scores_of,
    through_slopes,
)
from ..tiles import ROWS, Tile, full_stage, own_state, stage_matrix, tile_of
from ..warpgroup import (
    accumulator_layout,
    as_left_operand,
    own_part,
    staging_buffers,
    start_products,
    store_result,
    within_band,
)


class Shared(NamedTuple):
    """What every role is given."""

    args: gl.tuple
    ds_outputs: gl.tuple
    """The tensor map of dq or dk, if it is staged. `dv_outputs` has that of dv."""
    dv_outputs: gl.tuple
    tiles: gl.tensor
    """Of one head."""
    queue: TileQueue
    own: gl.tuple
    """A ring for each own operand, in which each consumer has stages of its own."""
    walked: gl.tuple
    """A ring for each walked operand."""
    columns: gl.tuple
    """If queries are walked, their statistics and their delta. These share the first ring's barriers."""
    open_barrier: gl.shared_memory_descriptor


@gluon.jit
def step_place(tile: Tile, count: gl.tensor, G: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    """The query head of a tile's step, and the first row of its block."""
    return tile.head * P.group + count % P.group, tile.blocks.last - count // P.group * G.block_n


@gluon.jit
def load_columns(
    args: gl.tuple,
    queries: Span,
    h: gl.tensor,
    i: gl.tensor,
    G: gl.constexpr,
    LOAD_STATS: gl.constexpr,
    LOAD_DELTA: gl.constexpr,
) -> gl.tuple:
    """These queries' statistics, in the units of `weights_of`, and their delta."""
    stats = finite(load_column(args, LOAD_STATS, queries, h, i))
    return stats if G.changes_scores else stats * LOG2E, load_column(args, LOAD_DELTA, queries, h, i)


@gluon.jit
def column(
    shared: Shared, held: gl.tuple, WHICH: gl.constexpr, stage: gl.tensor, G: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """The statistics (0) or delta (1) of a step's queries, in a shape that broadcasts to its tile."""
    if P.keys_down:
        values = shared.columns[WHICH].index(stage).load(gl.SliceLayout(0, accumulator_layout(G.block_n)))[None, :]
    else:
        values = held[WHICH][:, None]
    return values


@gluon.jit
def weights_of(
    shared: Shared,
    products: gl.tensor,
    stats: gl.tensor,
    tile: Tile,
    count: gl.tensor,
    G: gl.constexpr,
    P: gl.constexpr,
    SCORE: gl.constexpr,
) -> gl.tuple:
    """A step's weights, their factors of dropout, and the slopes and coordinates that `through_slopes` takes."""
    LAYOUT: gl.constexpr = products.type.layout
    h, block = step_place(tile, count, G, P)
    rows, columns = tile.row + indices_along(0, ROWS, LAYOUT), block + indices_along(1, G.block_n, LAYOUT)
    i, j = (columns, rows) if P.keys_down else (rows, columns)
    if G.changes_scores:
        scores, slopes, given_dropout = scores_of(shared.args, products, tile.sample, h, i, j, G, SCORE)
        exponents = (scores - stats) * LOG2E
    else:
        exponents, slopes, given_dropout = products * (tile.sample.scale * LOG2E) - stats, gl.to_tensor(1.0), 1.0
    is_edge = count >= tile.blocks.clear * P.group
    if not P.keys_down or G.changes_scores or G.left_reach is not None:
        is_edge |= count < tile.blocks.masked * P.group
    if is_edge:
        scheduling_fence(shared.open_barrier)  # or the compiler drops the branch, and masks every step
        exponents = within_band(exponents, tile, block, P.keys_down, G)
    weights, kept = gl.exp2(exponents), dropout(tile.sample, h, i, j, G) * given_dropout
    return weights, kept, slopes, score_coordinates(tile.sample, h, i, j)


@gluon.jit
def start_sums(shared: Shared, sums: gl.tuple, factors: gl.tuple, stage: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """Start to add a step's share to dq or dk, and to dv."""
    ds_sum, dv = sums
    if P.sums_weights:
        dv = hopper.warpgroup_mma(factors[1], stage_matrix(shared.walked[1], stage), dv, is_async=True)
    if P.sums_ds:
        ds_sum = hopper.warpgroup_mma(factors[0], stage_matrix(shared.walked[0], stage), ds_sum, is_async=True)
    return ds_sum, dv


@gluon.jit
def finish_sums(
    shared: Shared, sums: gl.tuple, factors: gl.tuple, stage: gl.tensor, PENDING: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Wait for `start_sums`, which PENDING products have followed, and release the step's blocks."""
    ds_sum, dv = sums
    if P.sums_weights and P.sums_ds:
        ds_sum, dv, _, _ = hopper.warpgroup_mma_wait(PENDING, deps=(ds_sum, dv, factors[0], factors[1]))
    elif P.sums_ds:
        ds_sum, _ = hopper.warpgroup_mma_wait(PENDING, deps=(ds_sum, factors[0]))
    else:
        dv, _ = hopper.warpgroup_mma_wait(PENDING, deps=(dv, factors[1]))
    consumer_release(shared.walked[0].pipeline, stage, True)
    if P.sums_weights:
        consumer_release(shared.walked[1].pipeline, stage, True)
    return ds_sum, dv


@gluon.jit
def left_factors(
    shared: Shared,
    tile: Tile,
    own: gl.tuple,
    held: gl.tuple,
    products: gl.base_value,
    count: gl.tensor,
    state: PipelineState,
    G: gl.constexpr,
    P: gl.constexpr,
    SCORE: gl.constexpr,
) -> gl.tuple:
    """A step's ds and its weights, as wgmma takes them, from the first pair's products. One that is not needed is 0."""
    DTYPE: gl.constexpr = own[0].dtype
    second = full_stage(shared.walked[1], state)
    if P.sums_ds:
        d_weights = start_products(own[1], second, G)
    stats = column(shared, held, 0, state.stage, G, P)
    products = hopper.warpgroup_mma_wait(1 if P.sums_ds else 0, deps=(products,))
    weights, kept, slopes, place = weights_of(shared, products, stats, tile, count, G, P, SCORE)
    ds, p = 0, 0
    if P.sums_ds:
        d_weights, weights = hopper.warpgroup_mma_wait(0, deps=(d_weights, weights))
        if not P.sums_weights:
            consumer_release(shared.walked[1].pipeline, state.stage, True)
        delta = column(shared, held, 1, state.stage, G, P)
        d_products = through_slopes(shared.args, weights * (d_weights * kept - delta), slopes, place, G, SCORE)
        ds = as_left_operand(d_products, DTYPE, G.block_k)
    if P.sums_weights:
        p = as_left_operand(weights * kept, DTYPE, G.block_v)
    return ds, p


@gluon.jit
def consumer(
    shared: Shared,
    G: gl.constexpr,
    P: gl.constexpr,
    SAMPLE: gl.constexpr,
    SCORE: gl.constexpr,
    LOAD_STATS: gl.constexpr,
    LOAD_DELTA: gl.constexpr,
    STORE_DS: gl.constexpr,
    STORE_DV: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """The role of one consumer."""
    args, queue = shared.args, shared.queue
    ds_buffers, dv_buffers = staging_buffers(shared.ds_outputs), staging_buffers(shared.dv_outputs)
    number = queue.first
    step = 0
    for position in range(queue.length):
        tile = own_part(tile_of(args, number, shared.tiles, G.heads // P.group, P.keys_down, G, SAMPLE), CONSUMER)
        number = tile_at(queue, position + 1)
        held = ()
        if not P.keys_down:
            i = tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(G.block_n)))
            held = load_columns(args, tile.own, tile.head, i, G, LOAD_STATS, LOAD_DELTA)
        own_place = own_state(shared.own[0], position, CONSUMER, G)
        own = [full_stage(ring, own_place) for ring in shared.own]
        ds_sum, dv = 0, 0
        if P.sums_ds:
            ds_sum = zero_accumulator([ROWS, G.block_k], gl.float32, accumulator_layout(G.block_k))
        if P.sums_weights:
            dv = zero_accumulator([ROWS, G.block_v], gl.float32, accumulator_layout(G.block_v))
        sums, steps = (ds_sum, dv), tile.blocks.steps * P.group

        state = state_after(step, P.stages)
        products = start_products(own[0], full_stage(shared.walked[0], state), G)
        factors = left_factors(shared, tile, own, held, products, gl.to_tensor(0), state, G, P, SCORE)
        for count in range(1, steps):
            before, state = state.stage, state_after(step + count, P.stages)
            running = start_sums(shared, sums, factors, before, P)
            products = start_products(own[0], full_stage(shared.walked[0], state), G)
            sums = finish_sums(shared, running, factors, before, 1, P)
            factors = left_factors(shared, tile, own, held, products, count, state, G, P, SCORE)
        for each in gl.static_range(len(own)):
            consumer_release(shared.own[each].pipeline, own_place.stage, True)
        sums = finish_sums(shared, start_sums(shared, sums, factors, state.stage, P), factors, state.stage, 0, P)
        step += steps

        scheduling_fence(shared.open_barrier)  # or ptxas may round the sums before the wait for them
        if P.sums_weights:
            store_result(
                args,
                pinned(sums[1]),
                tile,
                SECOND_RESULT,
                shared.dv_outputs,
                dv_buffers,
                G.v_size,
                len(ds_buffers),
                G,
                STORE_DV,
            )
        if P.sums_ds:
            gradient = pinned(sums[0]) * tile.sample.scale
            store_result(
                args, gradient, tile, RESULT, shared.ds_outputs, ds_buffers, G.k_size, len(dv_buffers), G, STORE_DS
            )
    tma.store_wait(0)
