"""The depthwise engine, for fprop, dgrad and wgrad."""

import itertools

import triton

from ....layouts import DataType
from ...codegen.hooks import INT32_LIMIT, Arguments, fetch_hook, load_hook
from ...codegen.language import TRITON_TYPES
from ...codegen.names import kernel_name
from ...engine.protocol import Candidate, Declined, Engine, powers_of_two, require_triton
from ...fusion.epilogue import lower_epilogue
from ...fusion.partials import Band
from ...fusion.pointwise import repack
from ...gemm.copies import channels_last
from ...gemm.problem import ImplicitGemmProblem
from ...ir.size import cdiv
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Hook, Launch, Pointer
from ..operations import Convolution, ConvolutionBackwardFilter
from ..spaces import filter_space
from ..split_k import check_split_k, reduce_split_k
from . import cost
from .kernels import depthwise_kernel, depthwise_wgrad_kernel
from .plan import (
    Config,
    column_tile_count,
    constants_of,
    convolution_of,
    epilogue_images,
    fetched_registers,
    has_channels_adjacent,
    register_cap,
    resident_programs,
    thread_registers,
    widest_vector,
)

_MOST_TAPS = 81
_MOST_REGISTERS = 220
_UNROLLINGS = ((1, 1), (2, 1), (4, 1), (2, 2), (2, 4))  # rows ahead, and columns beside
_KEPT = 12


def check(group: Group, config: Config, device: Device) -> None:
    if thread_registers(group, config) - fetched_registers(group, config) > _MOST_REGISTERS:
        raise Declined("its taps would not fit in a thread's registers")
    if isinstance(group.anchor, ConvolutionBackwardFilter):
        check_split_k(group, config.splits * constants_of(group, config).period)


def _filling(group: Group, config: Config, device: Device) -> Config:
    """The config with as many splits as fill the device."""
    G = constants_of(group, config)
    column_tiles, resident = int(column_tile_count(group, G)), resident_programs(group, config, device)
    if isinstance(group.anchor, ConvolutionBackwardFilter):
        check_split_k(group, G.period)
        turns = cdiv(column_tiles, max(1, resident // G.channel_tiles))
        return config._replace(splits=cdiv(column_tiles, turns))
    strips = min(cdiv(2 * resident, column_tiles * G.channel_tiles), cdiv(G.h.outputs, G.depth + 1))
    return config._replace(splits=cdiv(G.h.outputs, cdiv(G.h.outputs, strips)))


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = convolution_of(group)
    problem = conv.problem
    depth, rows, columns = problem.windows_3d
    if problem.group_channels > 1 or problem.group_filters > 1:
        raise Declined("it is for groups of one channel and one filter")
    if depth.padded_size > 1 or problem.taps > _MOST_TAPS or (rows.dilation > 1 and rows.taps > 1):
        raise Declined(f"it takes up to {_MOST_TAPS} taps over one or two axes, with no dilation between their rows")
    if problem.N * columns.padded_size * rows.padded_size + 2**16 >= INT32_LIMIT:
        raise Declined("it numbers the pixels in 32 bits")
    adjacent = has_channels_adjacent(group)
    found = {}
    widths = [16, 64, 256]
    if isinstance(conv, ConvolutionBackwardFilter):  # wider means more partials
        widths = [16, 32, 64]
    elif group.reductions:  # the tiles do not run on, so one of them should divide the channels
        widths = [16, 32, 64, 256]
    widths[0] = max(widths[0], widest_vector(group))  # half a vector is half a sector of memory
    for elements in powers_of_two(1, 16 // conv.operand_type.size if adjacent else 2):
        for width, (ahead, beside) in itertools.product(widths if adjacent else (1, 4), _UNROLLINGS):
            channels = min(width, 128 * elements, triton.next_power_of_2(problem.C))
            config = Config(128 * elements // channels, channels, 4, ahead, 1, min(beside, columns.outputs))
            fetched = fetched_registers(group, config) if ahead * beside == 1 else 0  # the least is always offered
            if thread_registers(group, config) - fetched <= _MOST_REGISTERS:
                config = _filling(group, config, device)
                found[config] = Candidate(config, cost.microseconds(group, config, device))
    if not found:
        raise Declined("its taps would not fit in a thread's registers")
    return sorted(found.values(), key=lambda candidate: candidate.microseconds)[:_KEPT]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    conv = convolution_of(group)
    operands = conv.operand_type
    problem = ImplicitGemmProblem.of(group)
    G = constants_of(group, config)
    cap = register_cap(group, config)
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
    strips = cdiv(G.h.outputs, G.block_rows) * column_tile_count(group, G)
    bands = [Band("ndhw", 0, strips), Band("k", 1, G.channel_tiles)]
    space = problem.space(group.domain).tiled_along("k", config.block_channels, config.warps)
    images = epilogue_images(group)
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
