"""The operands and accumulators of wgmma, Hopper's asynchronous matrix instruction."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from .compat import reinterpret


@gluon.jit
def as_block(buffer: gl.shared_memory_descriptor, tensor_map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """A buffer in the shape that TMA wants for a copy through this map."""
    return reinterpret(buffer, buffer.dtype, tensor_map.block_type.shape, tensor_map.layout)


@gluon.jit
def as_matrix(
    buffer: gl.shared_memory_descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A TMA box as the matrix that it already is: panels as wide as the swizzle, one after another."""
    layout: gl.constexpr = gl.NVMMASharedLayout(buffer.layout.swizzle_byte_width, buffer.layout.element_bitwidth)
    matrix = reinterpret(buffer, buffer.dtype, [ROWS, COLUMNS], layout)
    return matrix.permute((1, 0)) if TRANSPOSED else matrix


@gluon.jit
def indices_along(AXIS: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The row numbers (axis 0) or the column numbers (axis 1) of a tile, in a shape that broadcasts to it."""
    return gl.expand_dims(gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.jit
def strips(tile: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """A tile in the accumulator's layout, cut into strips of this many columns. Nothing leaves its thread."""
    if tile.shape[1] > COLUMNS:
        left, right = gl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute([0, 2, 1]))
        found = strips(left, COLUMNS) + strips(right, COLUMNS)
    else:
        found = (tile,)
    return found


@gluon.jit
def joined(left: gl.tensor, right: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """The tile of two strips side by side. Nothing leaves its thread."""
    tile = gl.join(left, right).permute([0, 2, 1]).reshape([left.shape[0], 2 * left.shape[1]])
    return gl.convert_layout(tile, LAYOUT, assert_trivial=True)


@gluon.jit
def zero_accumulator(SHAPE: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """An accumulator of zeros, in registers of its own.

    Where a short loop is unrolled, LLVM would write plain zeros after the fence that has to follow them, and ptxas
    can then leave some of the registers as it found them.
    """
    zeros = gl.zeros(SHAPE, DTYPE, LAYOUT)
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,r", [zeros], zeros.dtype, is_pure=False, pack=1)


@gluon.jit
def pinned(sums: gl.tensor) -> gl.tensor:
    """The same sums, whose uses LLVM cannot move above this line, and so not above a `scheduling_fence` before it.

    Between their wait and that fence, ptxas can take a sum for the zero that it started as.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], sums.dtype, is_pure=False, pack=1)
