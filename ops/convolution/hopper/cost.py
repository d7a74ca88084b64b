"""How long the Hopper kernel takes."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import triton

from ...device import Device
from ...engine import memory_microseconds
from ...operation import Operation
from ...pointwise.descriptor import PointwiseMode
from ...pointwise.modes import Kind
from ...pointwise.operation import Pointwise
from ..operands import repack_microseconds
from ..operations import ConvolutionForward
from .arrangement import Arrangement
from .geometry import Axis
from .schedule import balance, live_taps, tile_taps

_FEW_WAVES = 6  # up to which the schedule is worked out, since its unevenness then counts


class Rates(NamedTuple):
    """Fitted to measurements on an H100. They are in cycles unless they say otherwise."""

    product_bytes: float = 4700
    """Rows x columns x bytes of depth, per cycle."""
    shared_bytes: float = 310
    """Per cycle, like `box_bytes`."""
    box_bytes: float = 200
    box_row: float = 1.7
    """However short it is, so NCHW_VECT_C's vectors are dear unless they are interleaved."""
    filter_row: float = 1.6
    ragged_row: float = 4.1
    """One that the tensor ends in the middle of."""
    step: float = 18
    ending: float = 1000
    per_sum: float = 3.2
    """For each sum that a thread holds, like the next three."""
    per_operation: float = 0.83
    per_unstaged_tensor: float = 88
    per_scattered_byte: float = 3.4
    per_run: float = 30
    """For each of a plane's runs that a thread moves. The next is shared among the pixels of a box's row."""
    per_plane_row: float = 500
    per_element: float = 10
    """That a thread of the prologue computes, like the next."""
    per_prologue_operation: float = 3.5
    launch_microseconds: float = 0.9
    overlap: float = 0.38
    """The share of the shorter of computing and moving that the longer does not hide."""


RATES = Rates()


def instruction_cycles(rows: int, columns: int, depth_bytes: int, size: int, written: float) -> float:
    """For a product from shared memory, while the copy engine writes this many bytes to it.

    Each instruction reads 64 rows and all its columns, so narrow ones are bound by shared memory.
    """
    volume, width = rows * columns * depth_bytes, min(columns, 128 * size)
    return _longer(volume / RATES.product_bytes, (volume * (1 / 64 + 1 / width) + written) / RATES.shared_bytes)


def with_memory(cycles: float, traffic: int, device: Device) -> float:
    """Microseconds for a launch that computes for this many cycles, and moves this many bytes."""
    busy, moving = cycles / device.cycles_per_microsecond, memory_microseconds(traffic, device)
    return RATES.launch_microseconds + max(busy, moving) + RATES.overlap * min(busy, moving)


def microseconds(plan: Arrangement) -> float:
    device, sums = plan.device, plan.sums
    waves, taps = _busiest_program(plan.walked_axes, plan.filter_tiles, device.multiprocessors)
    main, ending = taps * plan.ring.column * plan.channel_steps * _step_cycles(plan), _ending_cycles(plan)
    cycles = main + waves * ending
    if plan.config.consumers == 2:
        cycles = max(main, (cycles - ending) / 2) + ending
    copies = repack_microseconds(plan.x_source, plan.x.tensor, device)
    if not isinstance(plan.group.anchor, ConvolutionForward):  # whose filter is often prepared
        copies += repack_microseconds(sums.w, plan.w.tensor, device)
    return copies + with_memory(cycles, plan.group.traffic, device)


def _longer(a: float, b: float) -> float:
    """Two things at once take a little more than the longer of them."""
    return (a**4 + b**4) ** 0.25


def _step_cycles(plan: Arrangement) -> float:
    config, size = plan.config, plan.sums.operand_type.size
    pixels = sum(load.pixels for load in plan.loads) / plan.ring.column
    step_bytes, x_bytes = plan.block_c * size, pixels * plan.block_c * plan.x.tensor.data_type.size
    shape = (config.block_n, config.block_m) if config.transposed else (config.block_m, config.block_n)
    multiplying = instruction_cycles(*shape, step_bytes, size, x_bytes + config.block_n * step_bytes)
    rows = pixels * plan.block_c / (plan.x.lanes or plan.block_c)
    if plan.x_vectors.units:
        rows = _lines(plan) * x_bytes / plan.axes[-1].box / (plan.x.lanes * size)
    loading = rows * RATES.box_row + x_bytes / RATES.box_bytes + config.block_n * RATES.filter_row
    if plan.sums.group_channels % plan.block_c:
        loading += (rows * (not plan.x.lanes) + config.block_n) * RATES.ragged_row / plan.channel_steps
    if plan.computes_x:
        prologue = plan.group.prologue_of(plan.sums.x)  # whose ReLU is folded into its last rounding
        operations = _operations(op for op in prologue if op.desc.mode is not PointwiseMode.RELU_FWD)
        loading = max(
            loading, rows * plan.block_c / 128 * (RATES.per_element + operations * RATES.per_prologue_operation)
        )
    return RATES.step + _longer(multiplying, loading)


def _lines(plan: Arrangement) -> float:
    """Of memory, in a row of an interleaved box. It is seldom aligned where there are several taps."""
    columns = plan.axes[-1]
    return columns.box * plan.x_vectors.units / 8 + (0.5 if columns.taps > 1 or columns.size % 4 else 0)


def _operations(operations: Iterable[Operation]) -> int:
    return sum(8 if isinstance(op, Pointwise) and op.rule.kind is Kind.REAL else 1 for op in operations)


def _ending_cycles(plan: Arrangement) -> float:
    config = plan.config
    operations = _operations(plan.group.epilogue) + len(plan.group.folds) * (1 if config.transposed else 4)
    scattered = config.transposed * sum(staged.tensor.data_type.size == 1 for staged in (*plan.inputs, *plan.outputs))
    per_sum = RATES.per_sum + operations * RATES.per_operation
    per_sum += plan.unstaged * RATES.per_unstaged_tensor + scattered * RATES.per_scattered_byte
    if plan.run:  # a short row of a box uses little of each line of memory that it touches
        per_sum += (1 + bool(plan.input_plane)) * (RATES.per_run / plan.run + RATES.per_plane_row / plan.axes[-1].box)
    return RATES.ending + config.block_m * config.block_n / (32 * config.warps) * per_sum


@functools.lru_cache(maxsize=256)
def _busiest_program(axes: tuple[Axis, ...], filter_tiles: int, programs: int) -> tuple[int, float]:
    """Its tiles and their taps."""
    waves = triton.cdiv(filter_tiles * math.prod(axis.tiles for axis in axes), programs)
    if waves > _FEW_WAVES:
        return waves, waves * math.prod(map(_mean_taps, axes))
    taps = tile_taps(axes, filter_tiles)
    return waves, max(sum(taps[tile] for tile in row) for row in balance(taps, programs))


def _mean_taps(axis: Axis) -> float:
    return sum(map(len, live_taps(axis))) / axis.tiles if axis.tiles <= 64 else axis.taps / axis.spread
