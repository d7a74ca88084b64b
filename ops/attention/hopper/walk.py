"""The work of a Hopper kernel: each tile of its own rows walks the blocks of the other operand that it meets."""

import functools
from typing import NamedTuple

from ...ir.size import cdiv
from ...program.device import Device
from ...program.schedule import Schedule
from ..constants import Constants
from ..problem import Attention
from .operands import OPERAND_BYTES

_CACHED_BYTES = 16 << 20  # of the walked operands, which stay in L2 while their heads' tiles run


class Walk(NamedTuple):
    """A launch's tiles and their steps, if all the samples have their full lengths."""

    steps: tuple[int, ...]
    """For each tile of one head."""
    heads: int
    """Of all the samples."""
    heads_in_cache: int

    @classmethod
    def of_queries(cls, attention: Attention, G: Constants) -> "Walk":
        shift = (attention.keys - attention.queries) * G.bottom_right
        steps = _steps(attention.queries, attention.keys, shift, G.left_reach, G.right_reach, G.block_m, G.block_n)
        return cls(steps, attention.batch * G.heads, _heads_in_cache(attention.keys, G) * G.k_group)

    @classmethod
    def of_keys(cls, attention: Attention, G: Constants, group: int) -> "Walk":
        """Each tile walks the queries of a `group` of heads."""
        shift = (attention.queries - attention.keys) * G.bottom_right
        steps = _steps(attention.keys, attention.queries, shift, G.right_reach, G.left_reach, G.block_m, G.block_n)
        heads = attention.batch * (G.heads // group)
        return cls(tuple(count * group for count in steps), heads, _heads_in_cache(attention.queries * group, G))

    def microseconds(self, tile_cycles: float, step_cycles: float, device: Device) -> float:
        costs = [tile_cycles + steps * step_cycles for steps in self.steps]
        tiles = int(self.heads) * len(costs)
        turns = cdiv(tiles, device.multiprocessors) if min(costs) == max(costs) else tiles / device.multiprocessors
        return max(turns * sum(costs) / len(costs), *costs) / device.cycles_per_microsecond

    def schedule(self, tile_cycles: float, step_cycles: float, device: Device) -> Schedule:
        return Schedule(self.steps, self.heads, device.multiprocessors, tile_cycles / step_cycles, self.heads_in_cache)


def _heads_in_cache(rows: int, G: Constants) -> int:
    return max(1, _CACHED_BYTES // (rows * (G.k_size + G.v_size) * OPERAND_BYTES))


@functools.lru_cache(maxsize=64)
def _steps(
    own: int, others: int, shift: int, before: int | None, after: int | None, block_m: int, block_n: int
) -> tuple[int, ...]:
    found = []
    for row in range(0, own, block_m):
        start = 0 if before is None else max(row + shift - before, 0)
        end = others if after is None else min(min(row + block_m, own) + shift + after, others)
        found.append(max(cdiv(end, block_n) - start // block_n, 1))
    return tuple(found)
