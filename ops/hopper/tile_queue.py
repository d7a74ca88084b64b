"""The device's side of the tile scheduler."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..program.schedule import HEADER_LENGTH

_HEADER_LENGTH = gl.constexpr(HEADER_LENGTH)


class TileQueue(NamedTuple):
    """One program's part of a `Schedule`."""

    tiles: gl.tensor
    """A pointer to their numbers."""
    length: gl.tensor
    first: gl.tensor


@gluon.jit
def read_queue(schedule: gl.tensor) -> TileQueue:
    """This program's queue. The schedule is the plan's own, so it can be read before `pdl_wait`."""
    header = schedule + gl.program_id(0) * _HEADER_LENGTH
    return TileQueue(schedule + gl.load(header + 2), gl.load(header), gl.load(header + 1))


@gluon.jit
def tile_at(queue: TileQueue, position: gl.tensor) -> gl.tensor:
    """The number of a tile. A position just past the end gives 0."""
    return gl.load(queue.tiles + position)
