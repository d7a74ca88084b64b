"""DIRECT: multiply and add one tap and one channel at a time, without the tensor cores.

A tile is output pixels by filters, and its filters may belong to many groups. So depthwise and narrowly grouped
convolutions, which would leave a matrix product's tiles nearly empty, fill it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook
from ...codegen.language import TRITON_TYPES, pdl_wait, size_of
from ...codegen.names import kernel_name
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ...engine.protocol import Candidate, Declined, Engine, powers_of_two, require_triton
from ...engine.tiles import reduction_cycles
from ...fusion.epilogue import lower_epilogue
from ...fusion.partials import Band
from ...gemm.problem import ConvAxis
from ...ir.size import SizeFormula, cdiv, formula_of
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch
from ..operations import ConvolutionForward
from ..portable.gather import input_position
from ..spaces import filter_space, image_space


class Config(NamedTuple):
    """The knobs of the direct engine: a tile of pixels by filters, and the warps that share it."""

    block_pixels: int
    block_filters: int
    warps: int


class Constants(NamedTuple):
    """The constexpr `G` of the direct kernel."""

    d: ConvAxis
    h: ConvAxis
    w: ConvAxis
    pixels: SizeFormula
    K: int
    channels: int
    """Input channels per group."""
    filters: int
    """Output channels per group. `K` counts them over all the groups."""
    taps: int
    flips: bool
    block_pixels: int
    block_filters: int
    filter_tiles: int
    unroll: int
    wide: bool


@triton.jit
def direct_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_W: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of pixels by filters, a term at a time."""
    pixel_tile, filter_tile = tl.program_id(0) // G.filter_tiles, tl.program_id(0) % G.filter_tiles
    pixel = (pixel_tile.to(tl.int64 if G.wide else tl.int32) * G.block_pixels + tl.arange(0, G.block_pixels))[:, None]
    k = (filter_tile * G.block_filters + tl.arange(0, G.block_filters))[None, :]
    pixel_ok, k_ok = pixel < size_of(G.pixels, args, G.wide), k < G.K
    if G.filters % G.block_filters == 0:  # the tile lies in one group, so its filters share each input
        first_channel, channel_ok = filter_tile * G.block_filters // G.filters * G.channels, tl.full((), True, tl.int1)
    else:
        first_channel, channel_ok = k // G.filters * G.channels, k_ok
    row = pixel // G.w.outputs
    plane = row // G.h.outputs

    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_pixels, G.block_filters), ACCUMULATOR)
    for term in tl.range(G.taps * G.channels, loop_unroll_factor=G.unroll):
        tap, c = term // G.channels, term % G.channels
        d, d_ok = input_position(plane, tap // (G.w.taps * G.h.taps), G.d)
        h, h_ok = input_position(row, tap // G.w.taps, G.h)
        w, w_ok = input_position(pixel, tap, G.w)
        inputs = LOAD_X(
            args, (plane // G.d.outputs, d, h, w, first_channel + c), (pixel_ok, d_ok, h_ok, w_ok, channel_ok)
        )
        acc += inputs * LOAD_W(args, (k, G.taps - 1 - tap if G.flips else tap, c), (k_ok, k_ok, k_ok))
    EPILOGUE(args, (acc,), (pixel, k), (pixel_ok, k_ok), (pixel_tile, filter_tile))


def check(group: Group, config: Config, device: Device) -> None:
    if config.block_pixels * config.block_filters > 64 * 32 * config.warps:
        raise Declined("each thread would hold more than 64 sums")


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionForward)
    problem, size = conv.problem, conv.x.data_type.size
    adjacent = conv.x.layout.run(problem.channel_axes[-1]) > 1
    widths = [128 // size, 32 // size] if adjacent or problem.groups == 1 else [8, 4]
    is_depthwise = problem.group_channels == problem.group_filters == 1
    found = {}
    for width in (min(width, triton.next_power_of_2(problem.K)) for width in widths):
        for elements in (2048, 4096):
            config = Config(min(elements // width, triton.next_power_of_2(problem.pixels), 1024), width, 4)
            programs = cdiv(problem.pixels, config.block_pixels) * cdiv(problem.K, width)
            # The loads set the pace, unless the filters of a tile share them.
            if problem.group_filters % width == 0 and width >= 16:
                per_cycle = 40
            elif is_depthwise and adjacent:
                per_cycle = 16 if size == 1 else 19
            else:
                per_cycle = 8
            step = max(config.block_pixels * width / per_cycle, 300 / min(8, cdiv(programs, device.multiprocessors)))
            tile = problem.taps * problem.group_channels * step + config.block_pixels * width * reduction_cycles(group)
            cycles = cdiv(programs, device.multiprocessors) * tile
            busy = max(cycles / device.cycles_per_microsecond, memory_microseconds(group.traffic, device))
            found[config] = Candidate(config, LAUNCH_MICROSECONDS + 1.2 * busy)
    return list(found.values())


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionForward)
    problem = conv.problem
    accumulator = conv.operand_type.register_type
    arguments = Arguments()
    d, h, w = (window.forward_axis() for window in problem.windows_3d)
    inner = problem.group_channels if problem.group_channels > 1 else w.taps
    G = Constants(
        d,
        h,
        w,
        pixels=formula_of(problem.pixels),
        K=problem.K,
        channels=problem.group_channels,
        filters=problem.group_filters,
        taps=problem.taps,
        flips=conv.desc.flips,
        block_pixels=config.block_pixels,
        block_filters=config.block_filters,
        filter_tiles=cdiv(problem.K, config.block_filters),
        unroll=inner if inner <= 8 else 4,
        wide=problem.pixels + config.block_pixels >= INT32_LIMIT,
    )
    types = (conv.operand_type, accumulator)
    load_x = load_hook("load_x", arguments, image_space(conv.x, problem), conv.x, types, group.prologue_of(conv.x))
    load_w = load_hook("load_w", arguments, filter_space(problem), conv.w, types, group.prologue_of(conv.w))
    space = Space(group.domain, dict(zip(("pixel", "k"), conv.bands, strict=True)))
    bands = [Band(["pixel"], 0, cdiv(problem.pixels, config.block_pixels)), Band("k", 1, G.filter_tiles)]
    epilogue = lower_epilogue(group, arguments, space, bands, device, scratch, conv.blend)
    constants = {
        "G": G,
        "ACCUMULATOR": TRITON_TYPES[accumulator],
        "LOAD_X": load_x,
        "LOAD_W": load_w,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    programs = bands[0].slots * bands[1].slots
    name = kernel_name("direct", group, (config.block_pixels, config.block_filters))
    main = Launch(direct_kernel, programs, (arguments.collected(),), constants, config.warps, name=name)
    return [main, *epilogue.finishing]


_KNOBS = {"block_pixels": powers_of_two(1, 1024), "block_filters": powers_of_two(1, 128), "warps": (1, 2, 4, 8)}
DIRECT = Engine("direct", (ConvolutionForward,), Config, candidates, lower, _KNOBS, check)
