"""The Hopper kernel's producers: the warp that issues TMA loads, and the warps that run a prologue on them.

Both walk the same steps. A prologue works in place: its input lands at the end of a stage, where a wider result that
is written from the start reaches it only after it has been read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...codegen.language import size_of
from ...hopper.amended_instructions import multicast_load
from ...hopper.compat import fence_untracked, thread_barrier, tma_load
from ...hopper.pipeline import PipelineState, advance, first_state, full_barrier, producer_acquire, producer_commit
from ...hopper.stream_k import piece_of
from ...hopper.tile_queue import TileQueue, tile_at
from ...hopper.wgmma import as_block, indices_along
from .boxes import box_pixels, input_origin, map_coordinates, stage_rows, typed_stage_rows
from .operands import Operands
from .steps import live_taps, tile_origin


@gluon.jit
def filter_coordinates(tap: gl.tensor, k: gl.tensor, c: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """Where a step's tile of w starts in its tensor map. k counts over all the groups, and c within one."""
    if G.flips:
        tap = G.d.taps * G.h.taps * G.pipeline.column_taps * G.w.taps - 1 - tap
    if G.backward:
        k, c = k % G.group_filters, k // G.group_filters * G.group_channels + c
    return (tap, c, k) if G.filters_last else (tap, k, c)


@gluon.jit
def corner_of(first: gl.tuple, LOAD: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    """The (n, d, h, w, c) at which a load starts, from that of its column's first. Pairs count twice the channels."""
    n, d, h, w, c = first
    return n, d, h + LOAD.start, w + LOAD.column, c * P.row_pixels


@gluon.jit
def landing_rows(
    x: tma.tensor_descriptor,
    stages: gl.shared_memory_descriptor,
    stage: gl.tensor,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
    G: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Some rows of the place, at the end of a stage, where a prologue's input lands."""
    GROWTH: gl.constexpr = stages.dtype.primitive_bitwidth // x.dtype.primitive_bitwidth
    return typed_stage_rows(stages, stage, (GROWTH - 1) * G.pipeline.x_rows + FIRST, ROWS, x.dtype, G)


@gluon.jit
def load_stage(
    tensor_map: tma.tensor_descriptor,
    at: gl.tuple,
    full: gl.shared_memory_descriptor,
    stage: gl.shared_memory_descriptor,
    state: PipelineState,
    STAGES: gl.constexpr,
    MULTICASTS: gl.constexpr,
) -> None:
    """Start the load of a stage of a ring, unless another program of the cluster does."""
    if MULTICASTS:
        multicast_load(tensor_map, at, full, stage, state.phase * STAGES + state.stage)
    else:
        tma_load(tensor_map, at, full, stage)


@gluon.jit
def load_x(
    x: tma.tensor_descriptor,
    operands: Operands,
    states: gl.tuple,
    corner: gl.tuple,
    LOAD: gl.constexpr,
    W_BYTES: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """Commit a stage of the pipeline to a box of x and this many bytes of w, and start loading the box."""
    state, x_state = states
    X_BYTES: gl.constexpr = LOAD.pixels * G.pipeline.row_pixels * G.block_c * x.dtype.primitive_bitwidth // 8
    at = map_coordinates(corner_of(corner, LOAD, G.pipeline), G.x_vectors)
    if len(G.prologue_chunks) > 0:
        producer_commit(operands.pipeline, state, W_BYTES)
        landed = operands.prologue.landed.index(x_state.stage)
        mbarrier.expect(landed, X_BYTES)
        tma_load(x, at, landed, as_block(landing_rows(x, operands.x_stages, x_state.stage, 0, G.block_m, G), x))
    else:
        full = producer_commit(operands.pipeline, state, W_BYTES + X_BYTES)
        rows = stage_rows(operands.x_stages, x_state.stage, 0, G.pipeline.panels * G.block_m, G.pipeline)
        load_stage(x, at, full, as_block(rows, x), x_state, G.pipeline.x_stages, G.multicasts_x)


@gluon.jit
def load_column(
    maps: gl.tuple, operands: Operands, states: gl.tuple, corner: gl.tuple, first: gl.tuple, G: gl.constexpr
) -> gl.tuple:
    """Load x and w for one column of taps, and give the next states of the pipeline and of x's ring.

    `corner` is where x's first box starts. `first` has the column's first tap, filter and channel, and the number of
    its first step among all the program's.
    """
    x, w = maps
    state, x_state = states
    first_tap, k, c, step = first
    P: gl.constexpr = G.pipeline
    W_BYTES: gl.constexpr = G.block_n * G.block_c * w.dtype.primitive_bitwidth // 8
    for i in gl.static_range(len(P.loads)):
        if P.resident_steps:
            producer_acquire(operands.pipeline, state)
            if step < P.resident_steps:
                load_x(x[i], operands, (state, x_state), corner, P.loads[i], W_BYTES * len(P.loads[i].taps), G)
                for j in gl.static_range(len(P.loads[i].taps)):
                    at = filter_coordinates(first_tap + P.loads[i].taps[j] * G.w.taps, k, c, G)
                    tma_load(w, at, full_barrier(operands.pipeline, state), operands.w_stages.index(step + j))
            else:
                load_x(x[i], operands, (state, x_state), corner, P.loads[i], 0, G)
            step += len(P.loads[i].taps)
            state = advance(state, P.stages)
        else:
            for j in gl.static_range(len(P.loads[i].taps)):
                producer_acquire(operands.pipeline, state)
                if j == 0:
                    load_x(x[i], operands, (state, x_state), corner, P.loads[i], W_BYTES, G)
                else:
                    producer_commit(operands.pipeline, state, W_BYTES)
                at = filter_coordinates(first_tap + P.loads[i].taps[j] * G.w.taps, k, c, G)
                full = full_barrier(operands.pipeline, state)
                load_stage(w, at, full, operands.w_stages.index(state.stage), state, P.stages, G.multicasts_w)
                state = advance(state, P.stages)
        x_state = advance(x_state, P.x_stages)
    return state, x_state


@gluon.jit
def chunk_coordinates(
    args: gl.tuple, corner: gl.tuple, FIRST: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The coordinates in x, and the masks, of some rows of a stage."""
    n, d, h, w = box_pixels(FIRST + indices_along(0, ROWS, LAYOUT), G)
    n, d, h, w = corner[0] + n, corner[1] + d * G.d.stride, corner[2] + h * G.h.stride, corner[3] + w * G.w.stride
    c = corner[4] + indices_along(1, G.block_c, LAYOUT)
    w_ok = is_inside(w, G.w) if G.w.size else w < size_of(G.columns, args)
    return (n, d, h, w, c), (n < size_of(G.images, args), is_inside(d, G.d), is_inside(h, G.h), w_ok, c < G.C)


@gluon.jit
def is_inside(index: gl.tensor, A: gl.constexpr) -> gl.tensor:
    return index.to(gl.uint32) < A.size


@gluon.jit
def zero_outside(values: gl.tensor, masks: gl.tuple, G: gl.constexpr) -> gl.tensor:
    """The values with zeros outside x, since f(0) need not be 0. A `where` would take the packed values apart."""
    inside = masks[0] & masks[1] & masks[2] & masks[3]
    if G.C % G.block_c:
        inside &= masks[4]
    BITS: gl.constexpr = values.dtype.primitive_bitwidth
    ones = gl.where(inside, -1, 0).to(gl.int16 if BITS == 16 else gl.int8)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [values, ones], values.dtype, True, 32 // BITS)


@gluon.constexpr_function
def prologue_layout(block_c: int, lanes: int, warps: int) -> gl.BlockedLayout:
    """The layout of a chunk of x, in which each thread keeps to eight channels, and each warp to one panel."""
    panel = lanes or block_c
    return gl.BlockedLayout([1, 8], [256 // panel, panel // 8], [warps * panel // block_c, block_c // panel], [1, 0])


@gluon.jit
def fetch_vectors(args: gl.tuple, channel: gl.tensor, G: gl.constexpr, FETCH: gl.constexpr) -> gl.tuple:
    """The prologue's per-channel inputs, for the step that starts at this channel."""
    LAYOUT: gl.constexpr = prologue_layout(G.block_c, G.x_vectors.lanes, G.prologue_warps)
    return FETCH(args, *chunk_coordinates(args, (0, 0, 0, 0, channel), 0, G.prologue_chunks[0], G, LAYOUT))


@gluon.jit
def compute_column(
    tensors: gl.tuple,
    operands: Operands,
    x_state: PipelineState,
    corner: gl.tuple,
    fetched: gl.tuple,
    G: gl.constexpr,
    PROLOGUE: gl.constexpr,
) -> PipelineState:
    """Run the prologue on the stages of x of one column of taps, and give the next state of x's ring."""
    x, args = tensors
    stages = operands.x_stages
    CHUNKS: gl.constexpr = G.prologue_chunks
    LOADS: gl.constexpr = G.pipeline.loads
    LAYOUT: gl.constexpr = prologue_layout(G.block_c, G.x_vectors.lanes, G.prologue_warps)
    for i in gl.static_range(len(LOADS)):
        stage = x_state.stage
        mbarrier.wait(operands.prologue.landed.index(stage), x_state.phase)
        coming = landing_rows(x, stages, stage, 0, CHUNKS[0], G).load(LAYOUT)
        for chunk in gl.static_range((LOADS[i].pixels - 1) // CHUNKS[0] + 1):
            given = coming
            if (chunk + 1) * CHUNKS[0] < LOADS[i].pixels:
                coming = landing_rows(x, stages, stage, (chunk + 1) * CHUNKS[0], CHUNKS[chunk + 1], G).load(LAYOUT)
            at = corner_of(corner, LOADS[i], G.pipeline)
            coords, masks = chunk_coordinates(args, at, chunk * CHUNKS[0], CHUNKS[chunk], G, LAYOUT)
            result = zero_outside(gl.broadcast(PROLOGUE(args, (given,) + fetched, coords, masks), given)[0], masks, G)
            thread_barrier()
            typed_stage_rows(stages, stage, chunk * CHUNKS[0], CHUNKS[chunk], stages.dtype, G).store(result)
        hopper.fence_async_shared()
        thread_barrier()
        mbarrier.arrive(operands.prologue.computed.index(stage))
        x_state = advance(x_state, G.pipeline.x_stages)
    return x_state


@gluon.jit
def walk_steps(
    tensors: gl.tuple,
    queue: TileQueue,
    operands: Operands,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    PROLOGUE: gl.constexpr,
) -> None:
    """Visit each column of taps of each of the program's tiles: to load it, or with a PROLOGUE to compute it."""
    fence_untracked()
    number = queue.first
    state, x_state = first_state(), first_state()
    step = 0
    fetched = () if PROLOGUE is None else fetch_vectors(tensors[1], 0, G, FETCH)
    for position in range(queue.length):
        # A prologue may use the number only for the bounds of the loops below, and Triton would then not carry it.
        piece = piece_of(number if PROLOGUE is None else tile_at(queue, position), G.channel_steps, G.parts)
        number = tile_at(queue, position + 1)
        n, o, p, q, k = tile_origin(piece.tile, G)
        first_channel = k // G.group_filters * G.group_channels
        if PROLOGUE is not None and G.group_channels < G.C:
            fetched = fetch_vectors(tensors[1], first_channel, G, FETCH)
        d_first, d_end = live_taps(o, G.d)
        h_first, h_end = live_taps(p, G.h)
        w_first, w_end = live_taps(q, G.w)
        for t in range(d_first, d_end, G.d.input_dilation):
            for r in range(h_first, h_end, G.h.input_dilation):
                for s in range(w_first, w_end, G.w.input_dilation):
                    pixel = (n, input_origin(o, t, G.d), input_origin(p, r, G.h), input_origin(q, s, G.w))
                    tap = n if G.w_per_image else (t * (G.h.taps * G.pipeline.column_taps) + r) * G.w.taps + s
                    for c in range(piece.first * G.block_c, piece.end * G.block_c, G.block_c):
                        corner = pixel + (first_channel + c,)
                        if PROLOGUE is None:
                            first = (tap, k, c, step)
                            state, x_state = load_column(tensors, operands, (state, x_state), corner, first, G)
                            step += G.pipeline.column_taps
                        else:
                            following = gl.where(c + G.block_c < G.group_channels, c + G.block_c, 0)
                            coming = fetch_vectors(tensors[1], first_channel + following, G, FETCH)
                            x_state = compute_column(tensors, operands, x_state, corner, fetched, G, PROLOGUE)
                            fetched = coming
    if G.cluster_size > 1:  # a program must outlive the other's arrivals at its barriers
        for _ in range(G.pipeline.stages):
            producer_acquire(operands.pipeline, state)
            state = advance(state, G.pipeline.stages)


@gluon.jit
def tma_producer(maps: gl.tuple, queue: TileQueue, operands: Operands, G: gl.constexpr) -> None:
    """The role of the one warp that loads. `maps` has x's tensor maps and w's."""
    walk_steps(maps, queue, operands, G, None, None)


@gluon.jit
def prologue_producer(
    tensors: gl.tuple,
    queue: TileQueue,
    operands: Operands,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    PROLOGUE: gl.constexpr,
) -> None:
    """The role of the warps that compute x. `tensors` has a tensor map of its input, and the hooks' arguments."""
    walk_steps(tensors, queue, operands, G, FETCH, PROLOGUE)
