"""The depthwise engine, for fprop, dgrad and wgrad."""

import functools
import itertools
import math
from typing import NamedTuple

import triton

from ....layouts import DataType
from ...codegen.hooks import INT32_LIMIT, Arguments, fetch_hook, load_hook
from ...codegen.language import TRITON_TYPES
from ...codegen.names import kernel_name
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ...engine.protocol import Candidate, Declined, Engine, powers_of_two, require_triton
from ...fusion.epilogue import lower_epilogue
from ...fusion.partials import Band
from ...fusion.pointwise import repack
from ...gemm.copies import channels_last
from ...gemm.problem import ImplicitGemmProblem
from ...ir.size import cdiv, formula_of
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Hook, Launch, Pointer
from ..operations import Convolution, ConvolutionBackwardFilter
from ..spaces import filter_space
from ..split_k import MOST_SPLIT_K_BYTES, check_split_k, reduce_split_k, split_bytes, split_k_microseconds
from .kernels import Constants, depthwise_kernel, depthwise_wgrad_kernel

_MOST_TAPS = 81
_MOST_REGISTERS = 220
_MOST_ALIVE = 8  # of an epilogue's values
_LATENCY = 1300  # cycles
_FIRST_VISIT = 6  # cycles to fetch an instruction
_UNROLLINGS = ((1, 1), (2, 1), (4, 1), (2, 2), (2, 4))  # rows ahead, and columns beside
_WIDE_BYTES = 1.15
_KEPT = 12


class Config(NamedTuple):
    """The knobs of the depthwise engine. The kernels' `Constants` say what each one counts."""

    block_columns: int
    block_channels: int
    warps: int
    ahead: int
    splits: int
    beside: int = 1


def _conv(group: Group) -> Convolution:
    return group.anchor_as(Convolution)  # type: ignore[type-abstract]


def _has_channels_adjacent(group: Group) -> bool:
    conv = _conv(group)
    return conv.x.layout.run(conv.problem.channel_axes[-1]) > 1


def _runs_on(group: Group) -> bool:
    """Whether a tile that does not divide the channels may go on into the next columns.

    A reduction's tile must hold each channel once. In NCHW_VECT_C, Triton would no longer see that lanes are adjacent.
    """
    return _has_channels_adjacent(group) and not group.reductions and _lanes(group) == 1


def _epilogue_images(group: Group) -> list[Tensor]:
    """The full-size tensors that an fprop's or a dgrad's epilogue loads."""
    is_wgrad = isinstance(group.anchor, ConvolutionBackwardFilter)
    return [] if is_wgrad else [tensor for tensor in group.epilogue_inputs if tensor.shape == group.domain]


def _lanes(group: Group) -> int:
    return max(tensor.vector_count for tensor in (*group.inputs, *group.stored) if not tensor.is_weight)


@functools.lru_cache(maxsize=16)
def _constants(group: Group, config: Config) -> Constants:
    problem = ImplicitGemmProblem.of(group)
    channels = _conv(group).problem.C
    images, _, h, w = problem.conv_axes
    reads = [[b * w.stride + s * w.dilation for s in range(w.taps)] for b in range(config.beside)]
    offsets = sorted(set(itertools.chain(*reads)))
    runs = cdiv(w.outputs, config.beside)
    period = config.block_channels // math.gcd(config.block_channels, channels) if _runs_on(group) else 1
    if isinstance(group.anchor, ConvolutionBackwardFilter) and period * split_bytes(group) > MOST_SPLIT_K_BYTES:
        period = 1  # each column of a period has a partial of its own
    return Constants(
        h,
        w,
        beside=config.beside,
        offsets=tuple(offsets),
        picks=tuple(tuple(map(offsets.index, row)) for row in reads),
        runs=runs,
        columns=formula_of(images.outputs * runs),
        period=period,
        channels=channels,
        flips=problem.flips,
        phases=min(h.stride, h.taps),
        depth=cdiv(h.taps, h.stride),
        block_columns=config.block_columns,
        block_channels=config.block_channels,
        channel_tiles=cdiv(channels * period, config.block_channels),
        splits=config.splits,
        block_rows=cdiv(h.outputs, config.splits),
        ahead=config.ahead,
    )


def _column_tiles(group: Group, G: Constants) -> int:
    return cdiv(_conv(group).problem.N * G.runs, G.block_columns * G.period)


def _registers(group: Group, config: Config) -> int:
    """An estimate of the registers that one thread needs."""
    G = _constants(group, config)
    operands = _conv(group).operand_type
    elements = cdiv(config.block_columns * config.block_channels, 32 * config.warps)
    held = G.h.taps * G.w.taps + G.beside * (G.depth + 1) + 2 + min(len(group.epilogue), _MOST_ALIVE)
    coming = G.ahead * (G.phases * len(G.offsets) + G.beside) * cdiv(elements * operands.size, 4)
    return 24 + elements * held * operands.register_type.size // 4 + coming + _fetched_registers(group, config)


def _fetched_registers(group: Group, config: Config) -> int:
    """Of those, the ones for the epilogue's images that are on their way."""
    elements = cdiv(config.block_columns * config.block_channels, 32 * config.warps)
    return config.ahead * config.beside * sum(cdiv(elements * x.data_type.size, 4) for x in _epilogue_images(group))


def _register_cap(group: Group, config: Config) -> int:
    """The limit to set on a thread's registers.

    Left alone, the compiler takes a few more, and an SM then holds one program fewer.
    """
    return next((cap for cap in (96, 128, 168) if _registers(group, config) <= cap), 255)


def check(group: Group, config: Config, device: Device) -> None:
    if _registers(group, config) - _fetched_registers(group, config) > _MOST_REGISTERS:
        raise Declined("its taps would not fit in a thread's registers")
    if isinstance(group.anchor, ConvolutionBackwardFilter):
        check_split_k(group, config.splits * _constants(group, config).period)


def _candidate(group: Group, config: Config, device: Device, adjacent: bool) -> Candidate:
    """A config with as many splits as fill the device, and its estimated time.

    A warp's load is as slow as the lines of memory that it touches.
    """
    G = _constants(group, config)
    size, column_tiles = _conv(group).operand_type.size, int(_column_tiles(group, G))
    resident = device.multiprocessors * min(16, 2048 // (_registers(group, config) * config.warps))
    if isinstance(group.anchor, ConvolutionBackwardFilter):
        check_split_k(group, G.period)
        turns = cdiv(column_tiles, max(1, resident // G.channel_tiles))
        splits = cdiv(column_tiles, turns)
        programs = splits * G.channel_tiles
        steps = turns * (G.h.outputs + G.depth - 1) + 8
        extra = split_k_microseconds(group, splits * G.period, device)
    else:
        tiles = column_tiles * G.channel_tiles
        rows = cdiv(G.h.outputs, min(cdiv(2 * resident, tiles), cdiv(G.h.outputs, G.depth + 1)))
        splits = cdiv(G.h.outputs, rows)
        programs = splits * tiles
        steps = rows + G.depth + G.ahead
        extra = 0.0
    elements = config.block_columns * config.block_channels
    loads = G.phases * len(G.offsets) + G.beside
    run = size * (config.block_channels if adjacent else min(config.block_columns, G.w.outputs))
    widening = 3 if size == 1 else 1  # instructions for each element that is loaded
    instructions = elements * (G.beside * G.h.taps * G.w.taps + loads * widening) + 32 * config.warps * (6 * loads + 10)
    step = max(instructions / 110, loads * elements * size / min(run, 96))
    cycles = steps * max(step * cdiv(programs, device.multiprocessors), _LATENCY / G.ahead * cdiv(programs, resident))
    cycles += _FIRST_VISIT * G.ahead * instructions / (32 * config.warps)
    if size == 1 and config.block_channels > 64:  # its warps then lie across the channels, and share no lines
        cycles *= _WIDE_BYTES
    busy = cycles / device.cycles_per_microsecond
    moving = memory_microseconds(group.traffic, device) * (1 + 4 / max(run, 32))
    microseconds = LAUNCH_MICROSECONDS + extra + max(busy, moving) + min(busy, moving) / 4
    return Candidate(config._replace(splits=splits), microseconds)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = _conv(group)
    problem = conv.problem
    depth, rows, columns = problem.windows_3d
    if problem.group_channels > 1 or problem.group_filters > 1:
        raise Declined("it is for groups of one channel and one filter")
    if depth.padded_size > 1 or problem.taps > _MOST_TAPS or (rows.dilation > 1 and rows.taps > 1):
        raise Declined(f"it takes up to {_MOST_TAPS} taps over one or two axes, with no dilation between their rows")
    if problem.N * columns.padded_size * rows.padded_size + 2**16 >= INT32_LIMIT:
        raise Declined("it numbers the pixels in 32 bits")
    adjacent = _has_channels_adjacent(group)
    found = {}
    widths = [16, 64, 256]
    if isinstance(conv, ConvolutionBackwardFilter):  # wider means more partials
        widths = [16, 32, 64]
    elif group.reductions:  # the tiles do not run on, so one of them should divide the channels
        widths = [16, 32, 64, 256]
    widths[0] = max(widths[0], _lanes(group))  # half a vector is half a sector of memory
    for elements in powers_of_two(1, 16 // conv.operand_type.size if adjacent else 2):
        for width, (ahead, beside) in itertools.product(widths if adjacent else (1, 4), _UNROLLINGS):
            channels = min(width, 128 * elements, triton.next_power_of_2(problem.C))
            config = Config(128 * elements // channels, channels, 4, ahead, 1, min(beside, columns.outputs))
            fetched = _fetched_registers(group, config) if ahead * beside == 1 else 0  # the least is always offered
            if _registers(group, config) - fetched <= _MOST_REGISTERS:
                found[config] = _candidate(group, config, device, adjacent)
    if not found:
        raise Declined("its taps would not fit in a thread's registers")
    return sorted(found.values(), key=lambda candidate: candidate.microseconds)[:_KEPT]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    conv = _conv(group)
    operands = conv.operand_type
    problem = ImplicitGemmProblem.of(group)
    G = _constants(group, config)
    cap = _register_cap(group, config)
    name = kernel_name("depthwise", group, (config.block_columns, config.block_channels))
    arguments = Arguments()

    def load_image(role: str, image: Tensor) -> Hook:
        return load_hook(role, arguments, problem.space(image.shape), image, operands, group.prologue_of(image))

    constants = {"G": G, "LOAD_X": load_image("load_x", problem.x), "USE_PDL": device.has_pdl}
    if isinstance(conv, ConvolutionBackwardFilter):
        constants["LOAD_DY"] = load_image("load_dy", conv.y)
        partials, finish = reduce_split_k(group, config.splits * G.period, device, scratch)
        given = (arguments.collected(), Pointer(partials, written=True))
        programs = config.splits * G.channel_tiles
        main = Launch(depthwise_wgrad_kernel, programs, given, constants, config.warps, registers=cap, name=name)
        return [main, finish]

    weights = channels_last(problem.w, conv.problem.filter_axes, operands, scratch.new_id())
    before = repack(problem.w, weights, device, scratch, group.prologue_of(problem.w))
    strips = cdiv(G.h.outputs, G.block_rows) * _column_tiles(group, G)
    bands = [Band("ndhw", 0, strips), Band("k", 1, G.channel_tiles)]
    space = problem.space(group.domain).tiled_along("k", config.block_channels, config.warps)
    images = _epilogue_images(group)
    fetch = fetch_hook(arguments, space, images)
    epilogue = lower_epilogue(group, arguments, space, bands, device, scratch, conv.blend, images, walked=bands[0])
    # float32 multiplies twice as fast as int32, and holds any sum of this few int8 products exactly.
    accumulator = DataType.FLOAT if operands is DataType.INT8 else operands.register_type
    constants |= {
        "ACCUMULATOR": TRITON_TYPES[accumulator],
        "LOAD_W": load_hook("load_w", arguments, filter_space(conv.problem), weights, (operands, accumulator)),
        "FETCH": fetch,
        **epilogue.walking_hooks,
    }
    programs = strips * G.channel_tiles
    main = Launch(
        depthwise_kernel, programs, (arguments.collected(),), constants, config.warps, registers=cap, name=name
    )
    return [*before, main, *epilogue.finishing]


_KNOBS = {
    "block_columns": powers_of_two(1, 1024),
    "block_channels": powers_of_two(1, 256),
    "warps": (1, 2, 4, 8),
    "ahead": range(1, 9),
    "beside": range(1, 9),
    "splits": range(1, 4097),
}
DEPTHWISE = Engine("depthwise", (Convolution,), Config, candidates, lower, _KNOBS, check)
