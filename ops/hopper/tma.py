"""Which layouts TMA can move in boxes, and the tensor maps that do so."""

from collections.abc import Sequence
from typing import NamedTuple

from ...layouts import Layout
from ..codegen.hooks import INT32_LIMIT
from ..ir.tensor import VECTOR_BYTES, Tensor
from ..program.launch import INTERLEAVED_BYTES, TensorMap

SWIZZLE_BYTES = (32, 64, 128)
"""The widths at which shared memory can be swizzled. A wider tile lies there as panels of one such width."""
SWIZZLE_ROWS = 8
"""The rows after which a swizzle repeats."""
MAX_BOX_REACH = 256
"""TMA's limit on a box along one axis, counted in the tensor and so including the step."""
MAX_BOX_STEP = 8
"""TMA's limit on the distance between the elements that a box picks."""
_MAX_STRIDE_BYTES = 2**40


class Vectors(NamedTuple):
    """How a tensor map holds the axis that becomes a tile's columns."""

    lanes: int
    """0 if that axis is contiguous, or else the lanes of each of its vectors, as in NCHW_VECT_C."""
    units: int
    """If the map is interleaved, how many of its 16-byte units make a vector. Otherwise 0."""


class TmaView(NamedTuple):
    """A tensor as at most five strided axes, outermost first, the last of them contiguous."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lanes: int = 0
    """0 if the columns are the last axis. Otherwise their vectors are the first axis, and the lanes the last."""

    def vectors(self, width: int, step: int) -> Vectors:
        """How to map boxes that have `width` positions, `step` apart, along the innermost position axis.

        TMA takes as long over a vector as over a whole line of memory. An interleaved map moves a row of neighbouring
        vectors line by line.
        """
        size = self.tensor.data_type.size
        units = self.lanes * size // INTERLEAVED_BYTES
        are_neighbours = step == 1 and width > 1 and self.strides[-2] == self.lanes
        is_worth_it = size < 4 and self.lanes * size < SWIZZLE_BYTES[-1]
        fits = width * units <= MAX_BOX_REACH and self.shape[-2] * units < INT32_LIMIT // 2
        return Vectors(self.lanes, units if are_neighbours and is_worth_it and fits else 0)

    def in_pairs(self) -> "TmaView":
        """The view in which two neighbouring vectors count as one, of twice the lanes."""
        *outer, columns, lanes = self.shape
        strides = (*self.strides[:-2], 2 * lanes, 1)
        return TmaView(self.tensor, (*outer, columns // 2, 2 * lanes), strides, 2 * lanes)

    def tensor_map(
        self, box: Sequence[int], rows: int, columns: int, steps: Sequence[int] | None = None, written: bool = False
    ) -> TensorMap:
        """The map for copies of `box` positions, `steps` apart, to or from a tile of `rows` by `columns`."""
        steps = steps or [1] * len(box)
        ones = (1,) * (len(self.shape) - 2)
        if self.lanes:
            moved = (columns // self.lanes, *box, self.lanes)
            picked = (1, *steps, 1)
            block = (columns // self.lanes, *ones[1:], rows, self.lanes)
        else:  # Triton moves a block that is wider than a panel in several copies
            moved = (*box, min(columns, SWIZZLE_BYTES[-1] // self.tensor.data_type.size))
            picked = (*steps, 1)
            block = (*ones, rows, columns)
        interleaved = bool(self.vectors(box[-1], steps[-1]).units)
        return TensorMap(self.tensor, self.shape, self.strides, moved, picked, block, written, interleaved=interleaved)


def tma_view(tensor: Tensor, layout: Layout, written: bool = False) -> TmaView | None:
    """The view of a tensor whose `layout` has up to four position axes and then the columns, if TMA can move it.

    Columns that lie in vectors take two of a map's five axes, and need exactly three position axes.
    """
    size = tensor.data_type.size
    *positions, columns = layout.axes
    if not tensor.is_aligned or size > 4 or any(len(axis) > 1 for axis in positions) or len(columns) > 2:
        return None
    if columns and columns[-1].stride != 1:
        return None
    outer = [axis[0] if axis else (1, VECTOR_BYTES) for axis in positions]
    inner = columns[-1].extent if columns else 1
    has_lanes = len(columns) == 2
    if has_lanes:
        if len(positions) != 3 or inner * size not in SWIZZLE_BYTES:
            return None
        outer = [columns[0], *outer]
    if any(stride == 0 or stride * size % VECTOR_BYTES or stride * size >= _MAX_STRIDE_BYTES for _, stride in outer):
        return None
    if written and inner * size % VECTOR_BYTES:  # a store would run on to the next 16-byte boundary
        return None
    shape, strides = zip(*outer, (inner, 1), strict=True)
    if max(shape) >= INT32_LIMIT:
        return None
    return TmaView(tensor, shape, strides, inner if has_lanes else 0)
