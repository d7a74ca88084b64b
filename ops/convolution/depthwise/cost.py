"""How long the depthwise kernels take."""

import math
from typing import NamedTuple

from ...engine.cost import longer, memory_microseconds
from ...ir.size import cdiv
from ...passes.group import Group
from ...program.device import Device
from ..operations import ConvolutionBackwardFilter
from ..split_k import split_k_microseconds
from .plan import Config, column_tile_count, constants_of, convolution_of, has_channels_adjacent, register_cap


class Rates(NamedTuple):
    """The cost model's constants, which `python -m benchmarks.rates fit` works out from saved timings."""

    instructions: float = 151
    """Threads' instructions that an SM issues per cycle."""
    per_load: float = 4.83
    """Instructions of a thread for each load or store."""
    per_step: float = 39.7
    """And for any step."""
    widening: float = 2.93
    """Instructions for each element that is loaded."""
    widening_bytes: float = 6
    """The same for 8-bit ones."""
    line_bytes: float = 96
    """Bytes per cycle that an SM loads, if each warp's are adjacent."""
    latency: float = 1080
    """Cycles until a load arrives."""
    first_visit: float = 3.06
    """Cycles to fetch an instruction."""
    start: float = 0.334
    """Steps that a program loses to loading the filter."""
    wgrad_end: float = 0.897
    """Steps that it loses to adding up and storing the filter's gradient."""
    wide_bytes: float = 1.02
    """How much longer 8-bit tiles of over 64 channels take, whose warps share no lines."""
    short_run: float = 3.77
    """Bytes of bandwidth that are lost for each run of adjacent ones."""
    reloading: float = 0.0624
    """The share of memory's time that each further load of an element adds."""
    wgrad_beside: float = 0.0521
    """The share that a wgrad adds for each further column of a thread."""
    last_wave: float = 0.0945
    """The share of a last wave's idle time that memory cannot make up for."""
    finishing: float = 3.04
    """The time of the launch that adds a wgrad's partials, over its common estimate."""
    launch_microseconds: float = 0.113
    overlap: float = 0.152
    """The share of the shorter of computing and moving that the longer does not hide."""


RATES = Rates()


def microseconds(group: Group, config: Config, device: Device) -> float:
    """A warp's load is as slow as the lines of memory that it touches."""
    G, size = constants_of(group, config), convolution_of(group).operand_type.size
    column_tiles = int(column_tile_count(group, G))
    if isinstance(group.anchor, ConvolutionBackwardFilter):
        programs, rows = G.splits * G.channel_tiles, G.h.outputs
        steps = cdiv(column_tiles, G.splits) * (rows + G.depth - 1) + RATES.wgrad_end
        finishing = RATES.finishing * split_k_microseconds(group, G.splits * G.period, device)
    else:
        programs, rows = G.splits * column_tiles * G.channel_tiles, G.block_rows
        steps, finishing = rows + G.depth - 1 + G.ahead + RATES.start, 0.0
    waves = programs / (device.multiprocessors * (2048 // (register_cap(group, config) * config.warps)))
    whole_waves = math.ceil(waves)

    elements, threads = config.block_columns * config.block_channels, 32 * config.warps
    loads = G.phases * len(G.offsets) + G.beside
    run = size * (config.block_channels if has_channels_adjacent(group) else min(config.block_columns, G.w.outputs))
    widening = RATES.widening_bytes if size == 1 else RATES.widening
    instructions = elements * (G.beside * G.h.taps * G.w.taps + loads * widening)
    instructions += threads * (RATES.per_load * loads + RATES.per_step)
    step = max(instructions / RATES.instructions, loads * elements * size / min(run, RATES.line_bytes))
    cycles = steps * longer(step * cdiv(programs, device.multiprocessors), RATES.latency / G.ahead * whole_waves)
    cycles += RATES.first_visit * G.ahead * instructions / threads
    if size == 1 and config.block_channels > 64:
        cycles *= RATES.wide_bytes
    busy = cycles / device.cycles_per_microsecond

    reloads = len(G.offsets) / (G.beside * G.w.stride) * (rows + G.depth - 1) / rows - 1
    idle = whole_waves / max(waves, 1) - 1
    losses = RATES.short_run / max(run, 32) + RATES.reloading * reloads + RATES.last_wave * idle
    losses += RATES.wgrad_beside * (G.beside - 1) if finishing else 0
    moving = memory_microseconds(group.traffic, device) * (1 + losses)
    return RATES.launch_microseconds + finishing + max(busy, moving) + RATES.overlap * min(busy, moving)
