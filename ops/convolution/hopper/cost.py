"""How long the Hopper kernel takes. The constants were fitted to measurements on an H100."""

import math

import triton

from ...engine import LAUNCH_MICROSECONDS, memory_microseconds
from ...tiles import CYCLES_PER_MICROSECOND
from ..operands import repack_microseconds
from ..operations import ConvolutionForward
from .arrangement import Arrangement
from .geometry import Axis
from .schedule import live_taps


def instruction_cycles(rows: int, columns: int, depth_bytes: int, size: int, written: float) -> float:
    """For a product from shared memory, while the copy engine writes this many bytes to it.

    Each instruction reads 64 rows and all its columns, so narrow ones are bound by shared memory.
    """
    width = min(columns, 128 * size)
    volume = rows * columns * depth_bytes
    return max(volume / 3700, (volume * (1 / 64 + 1 / width) + written) / 128)


def microseconds(plan: Arrangement) -> float:
    config, device, size = plan.config, plan.device, plan.sums.operand_type.size
    tiles = plan.filter_tiles * math.prod(axis.tiles for axis in plan.axes)
    steps = math.prod(map(_mean_taps, plan.walked_axes)) * plan.ring.reuse * plan.channel_steps
    step_bytes = plan.block_c * size
    x_bytes = plan.ring.x_bytes / plan.ring.reuse
    shape = (config.block_n, config.block_m) if config.transposed else (config.block_m, config.block_n)
    multiplying = instruction_cycles(*shape, step_bytes, size, x_bytes + config.block_n * step_bytes)
    # The copy engine spends two cycles or more on a row, however short, so NCHW_VECT_C's 32-byte rows are dear.
    row_bytes = plan.x.lanes * size or step_bytes
    loading = x_bytes / row_bytes * (1.6 + row_bytes / 80) + config.block_n * 2
    main = steps * (max(multiplying, loading) + (plan.ring.stages < 4) * 50)
    work = 1 + 4 * plan.unstaged + 3 * (config.transposed and size == 1)
    ending = 400 + config.block_m * config.block_n * work / (4 * config.warps)
    waves = triton.cdiv(tiles, device.multiprocessors)
    cycles = waves * max(main, (main + ending) / 2) + ending if config.consumers == 2 else waves * (main + ending)
    busy, moving = cycles / CYCLES_PER_MICROSECOND, memory_microseconds(plan.group.traffic, device)
    copies = repack_microseconds(plan.sums.x, plan.x.tensor, device)
    if plan.w.tensor is not plan.sums.w and not isinstance(plan.group.anchor, ConvolutionForward):
        copies += repack_microseconds(plan.sums.w, plan.w.tensor, device)  # a forward filter can be prepared
    return LAUNCH_MICROSECONDS + copies + max(busy, moving) + min(busy, moving) / 8


def _mean_taps(axis: Axis) -> float:
    return sum(map(len, live_taps(axis))) / axis.tiles if axis.tiles <= 64 else axis.taps / axis.spread
