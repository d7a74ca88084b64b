"""The tile scheduler of a persistent kernel: one program stays on each SM, and works through a list of tiles.

The lists are made on the host, so tiles of unequal cost are shared evenly, and the result repeats its bits.
"""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.size import at_most

HEADER_LENGTH = 4
_PARTS_OF_A_COST = 256


@dataclass(frozen=True)
class Schedule:
    """The tiles of a launch, which its kernel takes as a table of int32. Bundles hold kernels that read this layout.

    The table starts with a header for each program: the number of its tiles, the first of them, where its list starts,
    and a zero. The lists follow, each ended by a zero for a prefetch to read.
    """

    costs: tuple[int, ...] = field(repr=False)
    """Of the first tiles. The rest repeat them."""
    repeats: int
    most_programs: int
    overhead: float
    """What starting and finishing any tile adds to its cost."""
    run: int = 0
    """The repeats whose tiles start before any of the next ones, so that their data stays in the cache. 0 is all."""
    band: int = 0
    """The repeats that take each of their tiles side by side, so that a wave is a block and not a few long rows."""

    @property
    def programs(self) -> int:
        return at_most(self.repeats * len(self.costs), self.most_programs)

    @property
    def values(self) -> Sequence[int]:
        return _table(self)


@functools.lru_cache(maxsize=64)
def _table(schedule: Schedule) -> Sequence[int]:
    width = len(schedule.costs)
    costs, window = schedule.costs * int(schedule.repeats), schedule.run * width
    rows = balance(costs, schedule.most_programs, schedule.overhead, window)
    if schedule.band:  # its tiles cost the same
        order = sorted(range(len(costs)), key=lambda tile: (tile // width // schedule.band, tile % width))
        rows = [[order[place] for place in row] for row in rows]
    headers: list[int] = []
    lists: list[int] = []
    for row in rows:
        headers += [len(row), row[0], HEADER_LENGTH * len(rows) + len(lists), 0]
        lists += [*row, 0]
    return (*headers, *lists)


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
