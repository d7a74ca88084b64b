"""One spelling for the parts of Gluon that differ among the known Tritons. Only those can import it."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..program import tritons
from ..program.tritons import OverlappingViews
from .tma import SWIZZLE_ROWS

_TRITON = tritons.installed()
assert _TRITON is not None

thread_barrier = getattr(gl, _TRITON.thread_barrier)
reinterpret = getattr(gl.shared_memory_descriptor, _TRITON.reinterpret)
tma_load = getattr(tma, _TRITON.tma_load)
tma_store = getattr(tma, _TRITON.tma_store)

UNIT = gl.constexpr(SWIZZLE_ROWS)
"""Rows. Overlapping views start at multiples of it."""
LARGEST_VIEW_BYTES = gl.constexpr(32 * 1024)

_BROADCASTS = gl.constexpr(_TRITON.overlapping_views is OverlappingViews.BROADCAST_LAYOUT)
_TRACKS_BYTES = gl.constexpr(_TRITON.tracks_shared_bytes)
_SPLITS_BYTES = gl.constexpr(_TRITON.splits_stored_bytes)
_SLICES = gl.constexpr(_TRITON.overlapping_views is OverlappingViews.STATIC_SLICE)


@gluon.constexpr_function
def swizzled(dtype: gl.dtype, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth)


@gluon.constexpr_function
def broadcast_unit(dtype: gl.dtype, columns: int) -> gl.SharedLinearLayout:
    """The layout of a unit whose zero bases make it count as the largest view. Nothing is accessed through it."""
    rows = UNIT.value
    copies = LARGEST_VIEW_BYTES.value * 8 // (rows * columns * dtype.primitive_bitwidth)
    along_columns = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    along_rows = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    return gl.SharedLinearLayout(along_columns + along_rows + [[0, 0]] * (copies.bit_length() - 1), alignment=1024)


@gluon.jit
def allocate_overlapping(DTYPE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.base_value:
    """Shared memory for `overlapping_view`. A row is at most 128 bytes."""
    LAYOUT: gl.constexpr = broadcast_unit(DTYPE, COLUMNS) if _BROADCASTS else swizzled(DTYPE, COLUMNS)
    return gl.allocate_shared_memory(DTYPE, [ROWS // UNIT, UNIT, COLUMNS], LAYOUT)


@builtin
def select_stage(units: Any, stage: Any, stage_units: Any, view_units: Any, _semantic: Any = None) -> Any:
    """Choose at run time among the constant slices that start at the stages. `gl.where` does not take views."""
    apart, length = stage_units.value, max(stage_units.value, view_units.value)
    chosen = _semantic.memdesc_slice(units, 0, length, 0)
    for other in range(1, 1 + (units.shape[0] - length) // apart):
        view = _semantic.memdesc_slice(units, other * apart, length, 0)
        is_other = _semantic.equal(stage, _semantic.to_tensor(other))
        chosen.handle = _semantic.builder.create_select(is_other.handle, view.handle, chosen.handle)
    return chosen


@gluon.jit
def overlapping_view(
    units: gl.shared_memory_descriptor,
    stage: gl.tensor,
    STAGE_ROWS: gl.constexpr,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """A swizzled matrix of ROWS rows, from row FIRST of a stage. Stages lie one after another in `units`."""
    COLUMNS: gl.constexpr = units.shape[2]
    LAYOUT: gl.constexpr = swizzled(units.dtype, COLUMNS)
    if _SLICES:
        start = select_stage(units, stage, STAGE_ROWS // UNIT, ROWS // UNIT).slice(FIRST // UNIT, ROWS // UNIT)
    else:
        start = units.index(stage * (STAGE_ROWS // UNIT) + FIRST // UNIT)
    if _BROADCASTS:
        VIEWS: gl.constexpr = LARGEST_VIEW_BYTES * 8 // (ROWS * COLUMNS * units.dtype.primitive_bitwidth)
        view = reinterpret(start, units.dtype, [VIEWS, ROWS, COLUMNS], LAYOUT).index(0)
    else:
        view = reinterpret(start, units.dtype, [ROWS, COLUMNS], LAYOUT)
    return view


@builtin
def poison_like(view: Any, _semantic: Any = None) -> Any:
    handle = _semantic.builder.create_poison(view.type.to_ir(_semantic.builder))
    return gl.shared_memory_descriptor(handle, view.dtype, view.shape, view.layout, view.type.alloc_shape)


@gluon.jit
def untracked(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """The same buffer, for one that is large and will be seen through many views.

    A Triton that tracks the bytes of every view takes seconds over them. So the buffer reaches it through a loop of one
    turn that might have left it undefined, and which LLVM removes. Triton then assumes that it overlaps everything.
    """
    if _TRACKS_BYTES:
        result = poison_like(buffer)
        for _ in range(gl.num_programs(1)):
            result = buffer
    else:
        result = buffer
    return result


@gluon.jit
def fence_untracked() -> None:
    """Call this before a loop over `untracked` buffers, or Triton puts the fence that it thinks they need inside."""
    if _TRACKS_BYTES:
        hopper.fence_async_shared()


@gluon.jit
def store_row_major(matrix: gl.shared_memory_descriptor, tile: gl.tensor) -> None:
    """`matrix.store(tile)`, for a tile in the accumulator's layout.

    A Triton that splits bytes is given pairs of them as 16-bit words, which saves three instructions for each pair.
    """
    if _SPLITS_BYTES and tile.dtype.primitive_bitwidth == 8:
        SHAPE: gl.constexpr = [tile.shape[0], tile.shape[1] // 2]
        low, high = gl.split(tile.to(gl.uint8, bitcast=True).reshape([SHAPE[0], SHAPE[1], 2]))
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(matrix.layout.swizzle_byte_width, 16)
        reinterpret(matrix, gl.uint16, SHAPE, LAYOUT).store(low.to(gl.uint16) | high.to(gl.uint16) << 8)
    else:
        matrix.store(tile)
