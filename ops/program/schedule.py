"""The tile scheduler of a persistent kernel: one program stays on each SM, and works through a list of tiles.

The lists are made on the host, so tiles of unequal cost are shared evenly, and the result repeats its bits. The tiles
that do not fill a last wave may be cut into pieces, which all the programs share (stream-K).
"""

import collections
import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.size import at_most

HEADER_LENGTH = 4
MOST_PARTS = 64
"""Of a tile's sum."""
MOST_CUT_TILES = 2**31 // MOST_PARTS**2
"""Of a schedule with parts, whose pieces are numbered in 32 bits."""
CLUSTER_SIZE = 2
"""Programs. Larger clusters would leave some of the SMs idle."""
_PARTS_OF_A_COST = 256
_BISECTIONS = 10
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Schedule:
    """The tiles of a launch, which its kernel takes as a table of int32. Bundles hold kernels that read this layout.

    The table starts with a header for each program: the number of its tiles, the first of them, where its list starts,
    and how many others help it to finish a tile. The lists follow, each ended by a zero for a prefetch to read. With
    `parts`, they hold each `Piece`'s number.
    """

    costs: tuple[int, ...] = field(repr=False)
    """Of the first tiles. The rest repeat them."""
    repeats: int
    most_programs: int
    overhead: float
    """What starting and finishing any tile adds to its cost. With `parts`, what being cut adds to a piece's."""
    run: int = 0
    """The repeats whose tiles start before any of the next ones, so that their data stays in the cache. 0 is all."""
    band: int = 0
    """The repeats that take each of their tiles side by side, so that a wave is a block and not a few long rows."""
    parts: int = 1
    """The equal parts of a tile's sum, between which it may be cut."""
    partner: int = 0
    """If programs run in clusters, how far apart the numbers of their tiles are. The other fields then count a cluster
    as one program, and its tiles as one."""

    @property
    def programs(self) -> int:
        size = CLUSTER_SIZE if self.partner else 1
        return at_most(self.repeats * len(self.costs) * self.parts * size, self.most_programs * size)

    @property
    def values(self) -> Sequence[int]:
        return _table(self)


class Piece(NamedTuple):
    """A tile, and the range of its sum's parts that one program computes."""

    tile: int
    first: int
    end: int

    def number(self, parts: int) -> int:
        return (self.tile * parts + self.first) * parts + self.end - 1


@functools.lru_cache(maxsize=64)
def _table(schedule: Schedule) -> Sequence[int]:
    width, parts = len(schedule.costs), schedule.parts
    costs, window = schedule.costs * int(schedule.repeats), schedule.run * width
    if parts == 1:
        rows = balance(costs, schedule.most_programs, schedule.overhead, window)
        helpers = [0] * len(rows)
    else:
        pieces = in_pieces(costs, int(schedule.programs), parts, schedule.overhead)
        shares = collections.Counter(piece.tile for row in pieces for piece in row)
        helpers = [shares[row[-1].tile] - 1 if row and row[-1].end == parts else 0 for row in pieces]
        rows = [[piece.number(parts) for piece in row] for row in pieces]
    if schedule.band:  # its tiles cost the same
        order = sorted(range(len(costs)), key=lambda tile: (tile // width // schedule.band, tile % width))
        rows = [[order[number // parts**2] * parts**2 + number % parts**2 for number in row] for row in rows]
    if apart := schedule.partner:
        firsts = [[number // apart * apart * CLUSTER_SIZE + number % apart for number in row] for row in rows]
        rows = [[first + rank * apart for first in row] for row in firsts for rank in range(CLUSTER_SIZE)]
        helpers = [0] * len(rows)
    headers: list[int] = []
    lists: list[int] = []
    for row, helping in zip(rows, helpers, strict=True):
        headers += [len(row), row[0] if row else 0, HEADER_LENGTH * len(rows) + len(lists), helping]
        lists += [*row, 0]
    return (*headers, *lists)


def in_pieces(costs: Sequence[float], programs: int, parts: int, overhead: float) -> list[list[Piece]]:
    """Each program's pieces. The dearest tiles make whole waves, and the rest fill the programs to one level.

    A tile's pieces go to neighbouring programs, in order. A piece that another program finishes comes first in its
    list, and one that finishes the work of others last. Neighbouring whole tiles share operands, so they go to programs
    that reach them at the same time.
    """
    dearest_first = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    in_waves = len(costs) - len(costs) % programs
    whole, cut = dearest_first[:in_waves], dearest_first[in_waves:]

    def load(row: Sequence[int]) -> float:
        return sum(costs[tile] for tile in row)

    places = balance([costs[tile] for tile in whole], programs) if whole else [()] * programs
    rows = sorted(([whole[place] for place in row] for row in places), key=load)
    loads, left = list(map(load, rows)), {tile: max(costs[tile], 1) for tile in cut}
    low, high = 0.0, max(loads) + max(left.values(), default=0) + _ROUNDING
    poured = _poured(left, loads, high, parts, overhead)
    for _ in range(_BISECTIONS):
        level = (low + high) / 2
        if lower := _poured(left, loads, level, parts, overhead):
            high, poured = level, lower
        else:
            low = level

    def turn(piece: Piece) -> int:
        if piece.end < parts:
            return 0
        return 2 if piece.first else 1

    delays = [sum(piece.end - piece.first for piece in pieces if piece.end < parts) for pieces in poured]
    in_step = sorted(range(programs), key=lambda program: (loads[program], delays[program]))
    for program, row in zip(in_step, rows, strict=True):
        poured[program][:0] = [Piece(tile, 0, parts) for tile in row]
    return [sorted(pieces, key=turn) for pieces in poured]


def _poured(
    costs: dict[int, float], loads: Sequence[float], level: float, parts: int, overhead: float
) -> list[list[Piece]]:
    """These tiles, cut to fill each program in turn from its load up to a level. Empty if they do not fit."""
    waiting, first = collections.deque(costs), 0
    rows = []
    for load in loads:
        row, room = [], level - load
        while waiting:
            if first == 0 and costs[waiting[0]] <= room:
                room -= costs[waiting[0]]
                row.append(Piece(waiting.popleft(), 0, parts))
                continue
            part = costs[waiting[0]] / parts
            end = min(parts, first + int((room - overhead) / part))
            if end <= first:
                break
            row.append(Piece(waiting[0], first, end))
            room -= overhead + (end - first) * part
            first = end % parts
            if end < parts:
                break
            waiting.popleft()
        rows.append(row)
    return [] if waiting else rows


def balance(costs: Sequence[float], programs: int, overhead: float = 0, window: int = 0) -> Sequence[Sequence[int]]:
    """Each program's tiles: the dearest first, each to the program with the least work so far.

    With a `window`, tiles are ordered only within runs of that many. The runs are counted from the end, so that the
    last has enough cheap tiles to even the programs out.
    """
    programs = min(programs, len(costs))
    if min(costs) == max(costs):
        return [range(program, len(costs), programs) for program in range(programs)]
    rows: list[list[int]] = [[] for _ in range(programs)]
    loads = list(range(programs))  # each is a program's work times `programs`, plus its number, for a fast heap
    weights = {cost: round((cost + overhead) * _PARTS_OF_A_COST) * programs for cost in set(costs)}
    window = window or len(costs)
    for end in reversed(range(len(costs), 0, -window)):
        for tile in sorted(range(max(0, end - window), end), key=costs.__getitem__, reverse=True):
            least = loads[0]
            rows[least % programs].append(tile)
            heapq.heapreplace(loads, least + weights[costs[tile]])
    return rows
