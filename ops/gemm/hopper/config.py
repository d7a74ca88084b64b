"""The Hopper engine's knobs, and the combinations of them that are worth an estimate."""

from collections.abc import Sequence
from typing import NamedTuple

from ...engine.protocol import Declined
from ...hopper.budgets import MAX_ACCUMULATOR_REGISTERS
from ...program.schedule import CLUSTER_SIZE, MOST_PARTS


class Config(NamedTuple):
    """The knobs of `hopper_conv`. Saved plans hold their names."""

    block_m: int
    """Pixels in a tile."""
    block_n: int
    """Filters in a tile."""
    consumers: int
    warps: int
    """Per consumer."""
    transposed: int = 0
    """Whether the filters are wgmma's left operand, which lets a few of them meet many pixels in one instruction."""
    halo: int = 0
    """Whether one load of x serves a column of taps."""
    width: int = 1
    """The fewest columns that a box should have."""
    repack: int = 0
    """Whether x is copied to channels-last even though it could be read in place. The copy runs its prologue."""
    tf32: int = 0
    parts: int = 1
    """The parts of the channels between which the last wave's tiles may be cut, for several SMs to share (stream-K)."""
    height: int = 0
    """The most rows that a box may have, or 0 for any number."""
    fp8: int = 0
    """Whether FP8 operands go to the tensor cores as they are, and not widened."""
    pairs: int = 0
    """Whether NCHW_VECT_C under a stride of 2 is loaded in pairs of neighbouring pixels, which serve two taps."""
    pixels: int = 0
    """The pixels of a product's transposed tile, if it is trimmed to fewer than `block_m`. Otherwise 0."""
    cluster_m: int = 1
    """The programs, on neighbouring boxes, that share each load of w by multicast."""
    cluster_n: int = 1
    """The programs, on neighbouring filters, that share each load of x."""

    @property
    def tile_pixels(self) -> int:
        """Those that the wgmmas multiply."""
        return self.pixels or self.block_m

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def row_pixels(self) -> int:
        """Those that lie side by side in a row of a stage of x."""
        return 2 if self.pairs else 1

    @property
    def accumulator_registers(self) -> int:
        """Of each thread of a consumer."""
        return self.block_m * self.block_n // (32 * self.warps)


KNOBS: dict[str, Sequence[int]] = {
    "block_m": (64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "consumers": (1, 2),
    "warps": (4, 8),
    "transposed": (0, 1),
    "halo": (0, 1),
    "width": (1, 2, 4, 8, 16, 32),
    "repack": (0, 1),
    "height": (0, 1, 2, 4, 8, 16),
    "parts": range(1, MOST_PARTS + 1),
    "pairs": (0, 1),
    "pixels": range(0, 256, 8),
    "cluster_m": (1, CLUSTER_SIZE),
    "cluster_n": (1, CLUSTER_SIZE),
}

TILES: tuple[Config, ...] = (
    Config(128, 128, consumers=2, warps=4),
    Config(128, 128, consumers=2, warps=4, transposed=1),
    Config(256, 64, consumers=2, warps=4),
    Config(256, 64, consumers=2, warps=4, transposed=1),
    Config(128, 64, consumers=2, warps=4),
    Config(128, 64, consumers=2, warps=4, transposed=1),
    Config(64, 128, consumers=2, warps=4),
    Config(256, 32, consumers=2, warps=4),
    Config(256, 16, consumers=2, warps=4),
    Config(256, 128, consumers=1, warps=8),
    Config(256, 128, consumers=1, warps=8, transposed=1),
    Config(128, 256, consumers=1, warps=8),
    Config(128, 256, consumers=1, warps=8, transposed=1),
    Config(128, 128, consumers=1, warps=8),
    Config(64, 64, consumers=1, warps=4),
    Config(64, 32, consumers=1, warps=4),
    Config(64, 16, consumers=1, warps=4),
)
PLANE_TILES = (
    Config(128, 128, consumers=1, warps=8, transposed=1),
    *(tile for tile in TILES if tile.transposed or tile.block_m * tile.block_n <= 64 * 64),
)
"""For an output with its pixels adjacent, which only a transposed tile can stage."""


def check_registers(config: Config) -> None:
    """Raise Declined unless the consumers' warps can hold and multiply the tile."""
    if config.consumers * config.warps > 8:
        raise Declined("two consumers have 4 warps each")
    if (config.block_n if config.transposed else config.block_m) < 16 * config.warps:
        raise Declined(f"{config.warps} warps multiply at least {16 * config.warps} rows")
    if config.accumulator_registers > MAX_ACCUMULATOR_REGISTERS:
        raise Declined(f"its sums would take more than {MAX_ACCUMULATOR_REGISTERS} registers of each thread")
