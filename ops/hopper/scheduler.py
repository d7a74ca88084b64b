"""The tile scheduler of a persistent kernel: one program stays on each SM, and works through a list of tiles.

The lists are made on the host, so tiles of unequal cost are shared evenly, and the result repeats its bits.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from ..program.launch import Table


class Schedule(NamedTuple):
    """A row per program: the number of its tiles, those tiles, and at least one zero for a prefetch to read."""

    table: Table
    programs: int
    row_length: int

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Schedule":
        """From each program's tiles."""
        row_length = max(map(len, rows)) + 2
        values = []
        for row in rows:
            values += [len(row), *row] + [0] * (row_length - 1 - len(row))
        return cls(Table(tuple(values)), len(rows), row_length)


def balance(costs: Sequence[float], programs: int, overhead: float = 0) -> list[list[int]]:
    """Each program's tiles: the dearest first, each to the program with the least work so far.

    `overhead` is what starting and finishing any tile adds to its cost.
    """
    rows: list[list[int]] = [[] for _ in range(min(programs, len(costs)))]
    loads = [(0.0, program) for program in range(len(rows))]
    for tile in sorted(range(len(costs)), key=lambda tile: -costs[tile]):
        load, program = loads[0]
        rows[program].append(tile)
        heapq.heapreplace(loads, (load + costs[tile] + overhead, program))
    return rows
