"""Tile sizes of the portable kernels: their ranges, and for matrix products a ranking by a model of their cost."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from ...layouts import DataType
from ..ir.buckets import typical_batches
from ..ir.size import cdiv, estimate_at, largest_batch_of
from ..ir.tensor import Tensor
from ..passes.group import Group
from ..program.device import Device
from .cost import LAUNCH_MICROSECONDS, memory_microseconds, over_bucket
from .notes import NumericalNote
from .protocol import Candidate, Declined, powers_of_two

_SHARE_OF_TENSOR_CORES = 1800 / 2048  # of their peak rate, which these kernels reach on an H100
_CACHE_BYTES_PER_CYCLE = 44  # from L2 into one SM, with gathering loads
_STEP_LATENCY = 250  # cycles, which only other programs on the SM can hide
_REDUCTION_CYCLES, _EXPOSED_LOAD_CYCLES = 0.21, 0.17
_SHAPES = ((128, 128), (256, 64), (128, 64), (64, 128), (64, 64), (128, 32), (64, 32), (32, 32), (64, 16), (16, 16))
_KEPT = 5


class Tiles(NamedTuple):
    """The knobs of a portable GEMM kernel: its tile in elements, its warps, its pipeline stages and TF32."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tf32: int = 0

    def registers(self, operands: DataType) -> int | None:
        """A limit for each thread, where a few more would leave an SM one program, whose loads then hide nothing."""
        sums = self.block_m * self.block_n * operands.register_type.size // (4 * 32 * self.warps)
        return 128 if self.warps == 8 and sums <= 64 and _on_tensor_cores(operands, self.tf32) else None


TILE_KNOBS = {
    "block_m": powers_of_two(16, 256),
    "block_n": powers_of_two(16, 256),
    "block_k": powers_of_two(16, 128),
    "warps": (4, 8),
    "stages": (1, 2, 3, 4, 5),
}


BLOCK_KNOBS = {
    "block_rows": powers_of_two(1, 16384),
    "block_columns": powers_of_two(1, 16384),
    "warps": (1, 2, 4, 8, 16),
}


def check_block(group: Group, config: Any, device: Device) -> None:
    """Decline a config with the fields of BLOCK_KNOBS whose tile is too large for its warps."""
    if config.block_rows * config.block_columns > 64 * 32 * config.warps:
        raise Declined("each thread would hold more than 64 elements")


def check_tiles(group: Group, config: Any, device: Device) -> None:
    """Decline a config with the fields of TILE_KNOBS whose tile is too shallow, or too large for its warps.

    Shared memory is checked once the kernel is compiled.
    """
    assert group.anchor
    operands = group.anchor.operand_type
    if config.block_k * operands.size < 32:
        raise Declined(f"block_k is {config.block_k}, and one instruction consumes {32 // operands.size} of {operands}")
    if config.block_m * config.block_n * operands.register_type.size > 512 * 32 * config.warps:
        raise Declined("its sums would take more than 128 registers of each thread")


def prologue_bytes(group: Group, operand: Tensor) -> int:
    """The bytes loaded for each element of an operand that a prologue computes, or else 0.

    A vector, such as a scale for each channel, adds too little to a tile to count.
    """
    operand = group.behind_views(operand)
    inputs = group.prologue_inputs(operand) if group.prologue_of(operand) else []
    return sum(t.data_type.size for t in inputs if sum(extent > 1 for extent in t.shape) > 1)


def reduction_cycles(group: Group) -> float:
    """The cycles that an epilogue with reductions adds for each element of a tile.

    It takes so many registers that an SM holds one program, whose loads and barriers then overlap nothing.
    """
    if not group.reductions:
        return 0
    loaded = sum(tensor.shape == group.domain for tensor in group.epilogue_inputs)
    return _REDUCTION_CYCLES * len(group.reductions) + _EXPOSED_LOAD_CYCLES * loaded


def tile_candidates(
    shape: tuple[int, int, int],
    batch: int,
    operands: DataType,
    traffic: int,
    device: Device,
    run: int = 0,
    repeats: int = 1,
    loaded: tuple[int, int] = (0, 0),
    reducing: float = 0,
) -> list[Candidate]:
    """The best few tiles for `batch` products of this (M, N, K). FLOAT gets both exact and TF32 ones.

    `run` is a length that block_k should divide if it can. A tile sums over K `repeats` times. `loaded` has the
    `prologue_bytes` of the left operand and of the right one, and `reducing` the group's `reduction_cycles`.
    """
    largest = largest_batch_of(*shape, batch)
    sizes = [[estimate_at(size, each) for size in (*shape, batch, traffic)] for each in typical_batches(largest)]
    found = []
    for tf32 in (0, 1) if operands is DataType.FLOAT else (0,):
        exact_float = operands is DataType.FLOAT and not tf32
        notes = frozenset() if exact_float else frozenset({NumericalNote.TENSOR_CORE})
        options = {_fit(block, shape, operands, tf32, device, run, repeats, loaded) for block in _SHAPES}
        fitting = {tiles for tiles in options if _shared_bytes(tiles, operands, loaded) <= device.shared_bytes}
        if fitting:  # otherwise the compiler decides, since `_shared_bytes` is only an upper bound
            options = fitting
        estimates = [
            [_microseconds(tiles, mnk, n, operands, moved, device, repeats, reducing) for *mnk, n, moved in sizes]
            for tiles in options
        ]
        costs = sorted(zip(over_bucket(estimates), options, strict=True))
        found += [Candidate(tiles, cost, notes) for cost, tiles in costs[:_KEPT]]
    return found


def _on_tensor_cores(operands: DataType, tf32: int) -> bool:
    return bool(tf32) or operands.size < 4


def _fit(
    block: tuple[int, int],
    shape: tuple[int, int, int],
    operands: DataType,
    tf32: int,
    device: Device,
    run: int,
    repeats: int,
    loaded: tuple[int, int],
) -> Tiles:
    """A config from an (M, N) block, cut down to the problem and to the device's shared memory."""

    def clamped(extent: int, most: int) -> int:
        return max(16, min(most, triton.next_power_of_2(extent)))

    M, N, K = shape
    block_m, block_n = clamped(M, block[0]), clamped(N, block[1])
    longest = clamped(K, 128 // operands.size)
    shortest = max(16, 32 // operands.size)  # what one matrix instruction consumes
    block_k = max(shortest, longest if _on_tensor_cores(operands, tf32) else 16)
    if run % block_k and run % (block_k // 2) == 0 and block_k // 2 >= shortest:
        block_k //= 2
    if operands is DataType.DOUBLE:
        block_m, block_n = min(block_m, 64), min(block_n, 64)
    tiles = Tiles(block_m, block_n, block_k, 8 if block_m * block_n >= 128 * 128 else 4, 2, tf32)
    while tiles.block_k > shortest and _shared_bytes(tiles, operands, loaded) > device.shared_bytes:
        tiles = tiles._replace(block_k=tiles.block_k // 2)
    most_stages = min(4, repeats * math.ceil(K / tiles.block_k) + 1)
    while tiles.stages < most_stages:
        deeper = tiles._replace(stages=tiles.stages + 1)
        if _shared_bytes(deeper, operands, loaded) > device.shared_bytes // 2:  # leave room for a second program
            break
        tiles = deeper
    return tiles


def _shared_bytes(tiles: Tiles, operands: DataType, loaded: tuple[int, int]) -> int:
    """The most shared memory that Triton's pipeline takes. Each stage holds all that a step loads."""
    total = 0
    for rows, prologue in zip((tiles.block_m, tiles.block_n), loaded, strict=True):
        per_element = tiles.stages * prologue + operands.size if prologue else tiles.stages * operands.size
        total += rows * tiles.block_k * per_element
    return total


def _microseconds(
    tiles: Tiles,
    shape: Sequence[int],
    batch: int,
    operands: DataType,
    traffic: int,
    device: Device,
    repeats: int,
    reducing: float,
) -> float:
    """The estimated time of a portable GEMM kernel with these tiles."""
    M, N, K = shape
    products_per_cycle = 90.0
    if _on_tensor_cores(operands, tiles.tf32):
        products_per_cycle = _SHARE_OF_TENSOR_CORES * device.tensor_core_rate * 2 / operands.size
    multiplying = tiles.block_m * tiles.block_n * tiles.block_k / products_per_cycle
    loading = (tiles.block_m + tiles.block_n) * tiles.block_k * operands.size / _CACHE_BYTES_PER_CYCLE
    programs = batch * cdiv(M, tiles.block_m) * cdiv(N, tiles.block_n)
    waves = cdiv(programs, device.multiprocessors)
    step = max(multiplying, loading) + min(multiplying, loading) / 4 + _STEP_LATENCY / min(waves, 3)
    tile = repeats * cdiv(K, tiles.block_k) * step + tiles.block_m * tiles.block_n * (1 / 32 + reducing)
    busy = waves * tile / device.cycles_per_microsecond
    moving = memory_microseconds(traffic, device)
    exposed = 0.7 if operands.size == 1 else 0.25  # with bytes, the epilogue has much more work for what it moves
    return LAUNCH_MICROSECONDS + max(busy, moving) + exposed * min(busy, moving)
