"""The host's side of stream-K: the workspace through which pieces pass, and the work that cutting leaves a program."""

from typing import NamedTuple

from ...layouts import DataType
from ..ir.size import cdiv
from ..ir.tensor import Scratch
from ..program.launch import Pointer
from ..program.schedule import Schedule

MOST_WAVES_TO_CUT = 5
"""Of tiles. After more, the last wave is too small a share of the time."""

# The schedule follows from these, and so do a saved plan's bits. They are not among the rates that are fitted.
_EXCHANGE_CYCLES = 3000
_SUMS_PER_CYCLE = 12
_PRODUCT_BYTES_PER_CYCLE = 4096
_CYCLES_PER_ROW = 2


def exchange_steps(rows: int, columns: int, depth_bytes: int) -> float:
    """What being cut adds to a piece of a tile, in steps that are this many bytes deep."""
    step = max(rows * columns / _PRODUCT_BYTES_PER_CYCLE, (rows + columns) * _CYCLES_PER_ROW / 128) * depth_bytes
    return (_EXCHANGE_CYCLES + rows * columns / _SUMS_PER_CYCLE) / step


class Share(NamedTuple):
    """The work of the busiest program, where all tiles cost the same."""

    whole: int
    """Tiles."""
    parts: int
    """Those that it has of the tiles past the whole waves."""
    pieces: int
    """In which those parts come."""
    helpers: int
    """The other programs that have a piece of its tile."""


def busiest_share(tiles: int, programs: int, parts: int, overhead: float) -> Share:
    """What `in_pieces` comes to, without working it out. `overhead` is that of a piece, in tiles."""
    whole, cut = divmod(tiles, programs)
    if not cut:
        return Share(whole, 0, 0, 0)
    aligned, poured = cdiv(parts, programs // cut), cdiv(cut * parts, programs)
    shares = (
        Share(whole + 1, 0, 0, 0),
        Share(whole, aligned, 1, cdiv(parts, aligned) - 1),
        Share(whole, poured, 2, cdiv(parts - 1, poured)),
    )
    return min(shares, key=lambda share: share.whole + share.parts / parts + share.pieces * overhead)


def exchange_workspace(schedule: Schedule, elements: int, sums: DataType, scratch: Scratch) -> tuple[Pointer, ...]:
    """A slot of this many sums for each program, and the flags. Nothing if the schedule cuts no sum."""
    if schedule.parts == 1:
        return ()
    programs = int(schedule.programs)
    slots, flags = scratch.tensor([programs, elements], sums), scratch.tensor([programs], DataType.INT64)
    return Pointer(slots, written=True), Pointer(flags, written=True)
