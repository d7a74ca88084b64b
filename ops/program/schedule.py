"""The tile scheduler of a persistent kernel: one program stays on each SM, and works through a list of tiles.

The lists are made on the host, so tiles of unequal cost are shared evenly, and the result repeats its bits.
"""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.size import at_most

HEADER_LENGTH = 4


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

    @property
    def programs(self) -> int:
        return at_most(self.repeats * len(self.costs), self.most_programs)

    @property
    def values(self) -> Sequence[int]:
        return _table(self)


@functools.lru_cache(maxsize=64)
def _table(schedule: Schedule) -> Sequence[int]:
    rows = balance(schedule.costs * int(schedule.repeats), schedule.most_programs, schedule.overhead)
    headers: list[int] = []
    lists: list[int] = []
    for row in rows:
        headers += [len(row), row[0], HEADER_LENGTH * len(rows) + len(lists), 0]
        lists += [*row, 0]
    return (*headers, *lists)


def balance(costs: Sequence[float], programs: int, overhead: float = 0) -> Sequence[Sequence[int]]:
    """Each program's tiles: the dearest first, each to the program with the least work so far."""
    programs = min(programs, len(costs))
    if min(costs) == max(costs):
        return [range(program, len(costs), programs) for program in range(programs)]
    rows: list[list[int]] = [[] for _ in range(programs)]
    loads = [(0.0, program) for program in range(programs)]
    for tile in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, program = loads[0]
        rows[program].append(tile)
        heapq.heapreplace(loads, (load + costs[tile] + overhead, program))
    return rows
