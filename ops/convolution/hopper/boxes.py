"""What the Hopper kernels share: where a box lies, and the shared memory that it is copied to."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .renamed import reinterpret
from .schedule import SLAB_MULTIPLE

UNIT = gl.constexpr(SLAB_MULTIPLE)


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
def map_coordinates(at: gl.tuple, LANES: gl.constexpr) -> gl.tuple:
    """(n, d, h, w, c) in the order of a tensor map. NCHW_VECT_C has no depth, and its vectors come first."""
    n, d, h, w, c = at
    return (c // LANES, h, n, w, gl.to_tensor(0)) if LANES else (h, n, d, w, c)


@gluon.jit
def row_store(tensor_map: tma.tensor_descriptor, R: gl.constexpr, COLUMNS: gl.constexpr) -> gl.base_value:
    """Room for a ring's stages of x. With a halo it is cut into small units, so that a view can start at any."""
    ROWS: gl.constexpr = UNIT if R.reuse > 1 else R.x_rows
    swizzled: gl.constexpr = tensor_map.layout
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzled.swizzle_byte_width, swizzled.element_bitwidth)
    return gl.allocate_shared_memory(
        tensor_map.dtype, [R.x_stages * R.panels * R.x_rows // ROWS, ROWS, COLUMNS], layout
    )


@gluon.jit
def rows_from(
    store: gl.shared_memory_descriptor, stage: gl.tensor, panel: gl.tensor, below: gl.tensor, R: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Where a panel of a stage starts, for the tap this many rows below its first."""
    first = (stage * R.panels + panel) * (R.x_rows // UNIT) + below * (R.shift // UNIT)
    return store.index(first if R.reuse > 1 else stage)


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
