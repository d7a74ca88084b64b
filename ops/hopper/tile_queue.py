"""The device's side of the tile scheduler."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class TileQueue(NamedTuple):
    """One program's row of a `Schedule`."""

    tiles: gl.tensor
    """A pointer to their numbers."""
    length: gl.tensor
    first: gl.tensor


@gluon.jit
def read_queue(schedule: gl.tensor, ROW_LENGTH: gl.constexpr) -> TileQueue:
    """This program's queue. The schedule is the plan's own, so it can be read before `pdl_wait`."""
    row = schedule + gl.program_id(0) * ROW_LENGTH
    return TileQueue(row + 1, gl.load(row), gl.load(row + 1))


@gluon.jit
def tile_at(queue: TileQueue, position: gl.tensor) -> gl.tensor:
    """The number of a tile. A position just past the end gives 0."""
    return gl.load(queue.tiles + position)
