"""The Hopper kernel's loading side: the warp that fills the ring, and those that run a prologue on what lands there.

Both walk the same steps. A prologue works in place: its input lands at the end of a stage, where a wider result that
is written from the start reaches it only after it has been read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .boxes import advance, as_block, box_pixels, indices_along, input_origin, map_coordinates, rows_from, rows_of
from .compat import fence_untracked, load_box, thread_barrier
from .steps import live_taps, tile_origin


@gluon.jit
def filter_coordinates(tap: gl.tensor, k: gl.tensor, c: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """k counts over all the groups, and c within one."""
    if G.flips:
        tap = G.d.taps * G.h.taps * G.ring.column * G.w.taps - 1 - tap
    if G.backward:
        k, c = k % G.group_filters, k // G.group_filters * G.group_channels + c
    return (tap, c, k) if G.filters_last else (tap, k, c)


@gluon.jit
def lowered(corner: gl.tuple, ROWS: gl.constexpr) -> gl.tuple:
    n, d, h, w, c = corner
    return n, d, h + ROWS, w, c


@gluon.jit
def landing_rows(
    x: tma.tensor_descriptor, ring: gl.tuple, stage: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr
) -> gl.shared_memory_descriptor:
    GROWTH: gl.constexpr = ring[0].dtype.primitive_bitwidth // x.dtype.primitive_bitwidth
    return rows_of(ring[0], stage, (GROWTH - 1) * G.ring.x_rows + FIRST, ROWS, x.dtype, G.ring)


@gluon.jit
def load_column(
    maps: gl.tuple, ring: gl.tuple, places: gl.tuple, corner: gl.tuple, taps: gl.tuple, G: gl.constexpr
) -> gl.tuple:
    """`taps` holds the first of the column, and its filter and channel."""
    x, w = maps
    x_stages, w_stages, filled, drained, landed, _ = ring
    stage, phase, x_stage, x_phase = places
    W_BYTES: gl.constexpr = G.block_n * G.block_c * w.dtype.primitive_bitwidth // 8
    PIXEL_BYTES: gl.constexpr = G.block_c * x[0].dtype.primitive_bitwidth // 8
    LOADS: gl.constexpr = G.ring.loads
    for i in gl.static_range(len(LOADS)):
        at = map_coordinates(lowered(corner, LOADS[i].start), G.x_vectors)
        for j in gl.static_range(len(LOADS[i].taps)):
            arrived = filled.index(stage)
            mbarrier.wait(drained.index(stage), phase ^ 1)  # the ring starts drained
            mbarrier.expect(arrived, W_BYTES + LOADS[i].pixels * PIXEL_BYTES * (j == 0 and len(G.pieces) == 0))
            if j == 0 and len(G.pieces) > 0:
                mbarrier.expect(landed.index(x_stage), LOADS[i].pixels * PIXEL_BYTES)
                pixels = as_block(landing_rows(x[i], ring, x_stage, 0, G.block_m, G), x[i])
                load_box(x[i], at, landed.index(x_stage), pixels)
            elif j == 0:
                pixels = as_block(rows_from(x_stages, x_stage, 0, G.ring.panels * G.block_m, G.ring), x[i])
                load_box(x[i], at, arrived, pixels)
            tap = taps[0] + LOADS[i].taps[j] * G.w.taps
            load_box(w, filter_coordinates(tap, taps[1], taps[2], G), arrived, w_stages.index(stage))
            stage, phase = advance(stage, phase, G.ring.stages)
        x_stage, x_phase = advance(x_stage, x_phase, G.ring.x_stages)
    return stage, phase, x_stage, x_phase


@gluon.jit
def piece_coordinates(
    corner: gl.tuple, FIRST: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The coordinates and masks of some rows of a stage."""
    n, d, h, w = box_pixels(FIRST + indices_along(0, ROWS, LAYOUT), G)
    n, d, h, w = corner[0] + n, corner[1] + d * G.d.stride, corner[2] + h * G.h.stride, corner[3] + w * G.w.stride
    c = corner[4] + indices_along(1, G.block_c, LAYOUT)
    return (n, d, h, w, c), (n < G.n.size, within(d, G.d), within(h, G.h), within(w, G.w), c < G.C)


@gluon.jit
def within(index: gl.tensor, A: gl.constexpr) -> gl.tensor:
    return index.to(gl.uint32) < A.size


@gluon.jit
def masked(values: gl.tensor, masks: gl.tuple, G: gl.constexpr) -> gl.tensor:
    """With zeros outside x, since f(0) need not be 0. A `where` would take the packed values apart."""
    inside = masks[0] & masks[1] & masks[2] & masks[3]
    if G.C % G.block_c:
        inside &= masks[4]
    BITS: gl.constexpr = values.dtype.primitive_bitwidth
    ones = gl.where(inside, -1, 0).to(gl.int16 if BITS == 16 else gl.int8)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [values, ones], values.dtype, True, 32 // BITS)


@gluon.jit
def compute_column(
    tensors: gl.tuple,
    ring: gl.tuple,
    places: gl.tuple,
    corner: gl.tuple,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    PROLOGUE: gl.constexpr,
) -> gl.tuple:
    x, args = tensors
    x_stages, _, _, _, landed, computed = ring
    stage, phase = places[2:]
    VECTOR: gl.constexpr = 128 // x.dtype.primitive_bitwidth
    ACROSS: gl.constexpr = G.block_c // VECTOR
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    fetched = FETCH(args, *piece_coordinates(corner, 0, G.pieces[0], G, LAYOUT))
    for i in gl.static_range(len(G.ring.loads)):
        mbarrier.wait(landed.index(stage), phase)
        coming = landing_rows(x, ring, stage, 0, G.pieces[0], G).load(LAYOUT)
        for piece in gl.static_range((G.ring.loads[i].pixels - 1) // G.pieces[0] + 1):
            given = coming
            if (piece + 1) * G.pieces[0] < G.ring.loads[i].pixels:
                coming = landing_rows(x, ring, stage, (piece + 1) * G.pieces[0], G.pieces[piece + 1], G).load(LAYOUT)
            at = lowered(corner, G.ring.loads[i].start)
            coords, masks = piece_coordinates(at, piece * G.pieces[0], G.pieces[piece], G, LAYOUT)
            result = masked(gl.broadcast(PROLOGUE(args, (given,) + fetched, coords, masks), given)[0], masks, G)
            thread_barrier()
            rows_of(x_stages, stage, piece * G.pieces[0], G.pieces[piece], x_stages.dtype, G.ring).store(result)
        hopper.fence_async_shared()
        thread_barrier()
        mbarrier.arrive(computed.index(stage))
        stage, phase = advance(stage, phase, G.ring.x_stages)
    return places[:2] + (stage, phase)


@gluon.jit
def supply_tiles(
    tensors: gl.tuple,
    work: gl.tuple,
    ring: gl.tuple,
    G: gl.constexpr,
    FETCH: gl.constexpr = None,
    PROLOGUE: gl.constexpr = None,
) -> None:
    """Without a prologue this loads x and w. With one it takes x and the hooks' arguments, and computes."""
    tiles, count, tile = work
    fence_untracked()
    places = (gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))  # a stage and its phase, and x's
    for turn in range(count):
        # A prologue may use the tile only for the bounds of the loops below, and Triton would then not carry it.
        n, o, p, q, k = tile_origin(tile if PROLOGUE is None else gl.load(tiles + turn), G)
        tile = gl.load(tiles + turn + 1)
        first_channel = k // G.group_filters * G.group_channels
        d_first, d_end = live_taps(o, G.d)
        h_first, h_end = live_taps(p, G.h)
        w_first, w_end = live_taps(q, G.w)
        for t in range(d_first, d_end, G.d.spread):
            for r in range(h_first, h_end, G.h.spread):
                for s in range(w_first, w_end, G.w.spread):
                    pixel = (n, input_origin(o, t, G.d), input_origin(p, r, G.h), input_origin(q, s, G.w))
                    tap = (t * (G.h.taps * G.ring.column) + r) * G.w.taps + s
                    for c in range(0, G.group_channels, G.block_c):
                        corner = pixel + (first_channel + c,)
                        if PROLOGUE is None:
                            places = load_column(tensors, ring, places, corner, (tap, k, c), G)
                        else:
                            places = compute_column(tensors, ring, places, corner, G, FETCH, PROLOGUE)
