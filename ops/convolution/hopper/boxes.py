"""What the Hopper kernels share: where a box lies, and the shared memory that it is copied to."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .compat import allocate_overlapping, overlapping_view, reinterpret, swizzled, untracked


@gluon.jit
def axis_origin(tile: gl.tensor, A: gl.constexpr) -> gl.tensor:
    return tile // A.spread * (A.spread * A.box) + tile % A.spread


@gluon.jit
def box_origin(box: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The first image, depth, row and column."""
    row = box // G.w.tiles
    plane = row // G.h.tiles
    return (
        axis_origin(plane // G.d.tiles, G.n),
        axis_origin(plane % G.d.tiles, G.d),
        axis_origin(row % G.h.tiles, G.h),
        axis_origin(box % G.w.tiles, G.w),
    )


@gluon.jit
def input_origin(origin: gl.tensor, tap: gl.tensor, A: gl.constexpr) -> gl.tensor:
    return (origin * A.stride - A.padding + tap * A.dilation) // A.spread


@gluon.jit
def map_coordinates(at: gl.tuple, V: gl.constexpr = None) -> gl.tuple:
    """(n, d, h, w, c) in the order of a tensor map. NCHW_VECT_C has no depth, and its vectors come first."""
    n, d, h, w, c = at
    if V is None or V.lanes == 0:
        ordered = (h, n, d, w, c)
    elif V.units == 0:
        ordered = (c // V.lanes, h, n, w, gl.to_tensor(0))
    else:
        ordered = (c // V.lanes, gl.to_tensor(0), h, n, w * V.units)
    return ordered


@gluon.jit
def box_pixels(index: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The image, depth, row and column within a box of the pixels that it holds at these places."""
    n = index // (G.w.box * G.d.box) % G.n.box
    return n, index // G.w.box % G.d.box, index // (G.w.box * G.d.box * G.n.box), index % G.w.box


@gluon.jit
def row_store(DTYPE: gl.constexpr, R: gl.constexpr, COLUMNS: gl.constexpr, PANEL: gl.constexpr) -> gl.base_value:
    """Room for a ring's stages of x."""
    if R.column > 1:
        store = allocate_overlapping(DTYPE, R.x_stages * R.panels * R.x_rows, COLUMNS)
    else:
        store = gl.allocate_shared_memory(DTYPE, [R.x_stages, R.x_rows, COLUMNS], swizzled(DTYPE, PANEL))
    return untracked(store)


@gluon.jit
def rows_from(
    store: gl.shared_memory_descriptor, stage: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr, R: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A stage of x or, with a halo, these rows of it."""
    return overlapping_view(store, stage, R.panels * R.x_rows, FIRST, ROWS) if R.column > 1 else store.index(stage)


@gluon.jit
def rows_of(
    store: gl.shared_memory_descriptor,
    stage: gl.tensor,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
    DTYPE: gl.constexpr,
    R: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Some rows of a stage. It holds more of them in a narrower type than its own."""
    GROWTH: gl.constexpr = store.dtype.primitive_bitwidth // DTYPE.primitive_bitwidth
    COLUMNS: gl.constexpr = store.shape[2]
    start = rows_from(store, stage, FIRST // GROWTH, ROWS // GROWTH, R)
    if R.column > 1:
        rows = reinterpret(start, DTYPE, [ROWS, COLUMNS], swizzled(DTYPE, COLUMNS))
    else:
        pieces = reinterpret(start, DTYPE, [GROWTH * R.x_rows // ROWS, ROWS, COLUMNS], swizzled(DTYPE, COLUMNS))
        rows = pieces.index(FIRST // ROWS)
    return rows


@gluon.jit
def as_block(buffer: gl.shared_memory_descriptor, tensor_map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(buffer, buffer.dtype, tensor_map.block_type.shape, tensor_map.layout)


@gluon.jit
def as_matrix(
    buffer: gl.shared_memory_descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A box as the pixels x channels matrix that it already is: panels as wide as the swizzle, one after another."""
    layout: gl.constexpr = gl.NVMMASharedLayout(buffer.layout.swizzle_byte_width, buffer.layout.element_bitwidth)
    matrix = reinterpret(buffer, buffer.dtype, [ROWS, COLUMNS], layout)
    return matrix.permute((1, 0)) if TRANSPOSED else matrix


@gluon.jit
def barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """They must be used. Triton would give their memory to a buffer, which the GPU then overwrites with their state."""
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=1)
    return made


@gluon.jit
def advance(index: gl.tensor, phase: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """The next place in a ring, and the phase of its barriers."""
    return gl.where(index == COUNT - 1, 0, index + 1), phase ^ (index == COUNT - 1).to(gl.int32)


@gluon.jit
def indices_along(AXIS: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.jit
def cleared(SHAPE: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Sums of zero, in registers of their own.

    Where a short loop is unrolled, LLVM would write plain zeros after the fence that has to follow them, and ptxas
    can then leave some of the registers as it found them.
    """
    zeros = gl.zeros(SHAPE, DTYPE, LAYOUT)
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,r", [zeros], zeros.dtype, is_pure=False, pack=1)
