"""Which layouts the copy engine (TMA) can move in boxes, and the tensor maps that do so."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ....layouts import Layout
from ...hooks import INT32_LIMIT
from ...program import INTERLEAVED_BYTES, TensorMap
from ...tensor import VECTOR_BYTES, Tensor
from .geometry import Vectors
from .schedule import MAX_BOX_REACH

T = TypeVar("T")

PANEL_BYTES = (32, 64, 128)  # the widths that shared memory can be swizzled at


class Boxable(NamedTuple):
    """A tensor as at most five strided axes, the last of them contiguous."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lanes: int = 0
    """0 if the channels are the last axis. Otherwise their vectors are the first axis, and the lanes the last."""

    def vectors(self, width: int, step: int) -> Vectors:
        """For boxes of this many columns, this far apart.

        The copy engine takes as long over a vector as over a whole line of memory. An interleaved map moves a row
        of neighbouring vectors line by line.
        """
        size = self.tensor.data_type.size
        units = self.lanes * size // INTERLEAVED_BYTES
        are_neighbours = step == 1 and width > 1 and self.strides[-2] == self.lanes
        is_worth_it = size < 4 and self.lanes * size < PANEL_BYTES[-1]
        fits = width * units <= MAX_BOX_REACH and self.shape[-2] * units < INT32_LIMIT // 2
        return Vectors(self.lanes, units if are_neighbours and is_worth_it and fits else 0)

    def tensor_map(
        self, box: Sequence[int], rows: int, channels: int, steps: Sequence[int] | None = None, written: bool = False
    ) -> TensorMap:
        """Copies of `box` positions by `channels`, into a buffer of `rows` rows."""
        box, steps = (_in_map_order(values, bool(self.lanes)) for values in (box, steps or [1] * len(box)))
        ones = (1,) * (len(self.shape) - 2)
        if self.lanes:
            moved = (channels // self.lanes, *box, self.lanes)
            picked = (1, *steps, 1)
            block = (channels // self.lanes, *ones[1:], rows, self.lanes)
        else:  # Triton moves a block that is wider than a panel in several copies
            moved = (*box, min(channels, PANEL_BYTES[-1] // self.tensor.data_type.size))
            picked = (*steps, 1)
            block = (*ones, rows, channels)
        found = TensorMap(self.tensor, self.shape, self.strides, moved, picked, block, written)
        return replace(found, interleaved=bool(self.vectors(box[-1], steps[-1]).units))


def _in_map_order(positions: Sequence[T], has_lanes: bool) -> Sequence[T]:
    """An image's rows go outermost, and vectors leave no room for its depth. A filter's axes stay as they are."""
    if len(positions) != 4:
        return positions
    n, d, h, w = positions
    return (h, n, w) if has_lanes else (h, n, d, w)


def boxable(tensor: Tensor, view: Layout, written: bool = False) -> Boxable | None:
    """`view` is the tensor's layout over some position axes, with the channels last."""
    size = tensor.data_type.size
    *positions, channels = view.axes
    if not tensor.is_aligned or size > 4 or any(len(axis) > 1 for axis in positions) or len(channels) > 2:
        return None
    if channels and channels[-1].stride != 1:
        return None
    outer = _in_map_order([axis[0] if axis else (1, VECTOR_BYTES) for axis in positions], len(channels) == 2)
    inner = channels[-1].extent if channels else 1
    if len(channels) == 2:
        if len(positions) != 4 or positions[1] or inner * size not in PANEL_BYTES:
            return None
        outer = [channels[0], *outer]
    if any(stride == 0 or stride * size % VECTOR_BYTES or stride * size >= 2**40 for _, stride in outer):
        return None
    if written and inner * size % VECTOR_BYTES:  # a store would run on to the next 16-byte boundary
        return None
    shape, strides = zip(*outer, (inner, 1), strict=True)
    return Boxable(tensor, shape, strides, inner if len(channels) == 2 else 0) if max(shape) < INT32_LIMIT else None
