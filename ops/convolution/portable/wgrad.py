"""The filter gradient (wgrad) of a convolution.

Per group it is a matrix product: M counts the group's filters, N its taps and channels, and the reduction runs over all
the pixels of dy. That is a long sum for few tiles, so it is split among programs (split-K). A second launch adds the
partials in a fixed order, and runs the epilogue.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.hooks import Arguments, Space, load_hook
from ...codegen.language import TRITON_TYPES, multiply_add, pdl_wait, size_of
from ...codegen.names import kernel_name
from ...engine.cost import LINE_BYTES
from ...engine.protocol import Candidate, Engine, require_triton
from ...engine.tiles import TILE_KNOBS, check_tiles, prologue_bytes, tile_candidates
from ...fusion.epilogue import lower_epilogue
from ...ir.size import cdiv
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Pointer
from ..operations import ConvolutionBackwardFilter
from ..spaces import filter_space, image_space
from ..split_k import MOST_SPLIT_K_BYTES, check_split_k, reduce_split_k, split_bytes, split_k_microseconds
from .constants import Constants
from .gather import input_position, slowed_by_gathering

_LEAST_STEPS = 8  # per split, below which splitting costs more than it gains
_NARROW_GROUP_COST = 1.5  # where a group's loads use only part of each line of memory


class Config(NamedTuple):
    """The knobs of the portable wgrad engine: those of `Tiles`, and the split-K factor."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tf32: int
    splits: int


@triton.jit
def wgrad_kernel(
    args: tl.tuple,
    partials: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_DY: tl.constexpr,
    LOAD_X: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sum one tile of dw over one split's pixels. With several splits it stores a partial, and runs no epilogue."""
    # Neighbouring programs sum over the same pixels, so x and dy come from memory once.
    tile = tl.program_id(0)
    ROW_TILES: tl.constexpr = (G.filters + G.block_m - 1) // G.block_m
    group = tile // (G.column_tiles * ROW_TILES) % G.groups
    split = (tile // (G.column_tiles * ROW_TILES * G.groups)).to(tl.int64 if G.wide else tl.int32)
    within_group = (tile // G.column_tiles % ROW_TILES * G.block_m + tl.arange(0, G.block_m))[:, None]
    term = (tile % G.column_tiles * G.block_n + tl.arange(0, G.block_n))[None, :]
    k, k_ok = group * G.filters + within_group, within_group < G.filters
    tap, c, term_ok = term // G.channels, term % G.channels, term < G.taps * G.channels
    visited = tl.abs(G.taps - 1 - tap) if G.flips else tap
    pixel_count = size_of(G.pixels, args, G.wide)
    steps = tl.cdiv(pixel_count, G.splits * G.block_k)

    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for step in range(steps):
        pixels = (split * steps + step) * G.block_k + tl.arange(0, G.block_k)
        gradients = LOAD_DY(args, (pixels[None, :], k), (pixels[None, :] < pixel_count, k_ok))
        pixel = pixels[:, None]
        row = pixel // G.w.outputs
        plane = row // G.h.outputs
        d, d_ok = input_position(plane, visited // (G.w.taps * G.h.taps), G.d)
        h, h_ok = input_position(row, visited // G.w.taps, G.h)
        w, w_ok = input_position(pixel, visited, G.w)
        masks = (pixel < pixel_count, d_ok, h_ok, w_ok, term_ok)
        inputs = LOAD_X(args, (plane // G.d.outputs, d, h, w, group * G.channels + c), masks)
        acc = multiply_add(gradients, inputs, acc, G.tf32)
    if G.splits == 1:
        EPILOGUE(args, (acc,), (k, tap, c), (k_ok, term_ok, term_ok), ())
    else:
        tl.store(
            partials[0] + (split * G.groups * G.filters + k) * (G.taps * G.channels) + term, acc, mask=k_ok & term_ok
        )


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionBackwardFilter)
    problem, operands = conv.problem, conv.operand_type
    rows, columns = problem.group_filters, problem.taps * problem.group_channels
    large_tiles = problem.groups * cdiv(rows, 128) * cdiv(columns, 128)
    most = max(1, min(1024, int(problem.pixels) // (64 * _LEAST_STEPS), MOST_SPLIT_K_BYTES // split_bytes(group)))
    loaded = prologue_bytes(group, conv.y), prologue_bytes(group, conv.x)
    is_narrow = problem.groups > 1 and problem.group_channels * operands.size < LINE_BYTES
    found = []
    for splits in {min(most, max(1, waves * device.multiprocessors // large_tiles)) for waves in (1, 2)}:
        shape = (rows, columns, cdiv(problem.pixels, splits))
        extra = split_k_microseconds(group, splits, device) if splits > 1 else 0
        for tiles in tile_candidates(shape, problem.groups * splits, operands, group.traffic, device, loaded=loaded):
            microseconds = tiles.microseconds * (_NARROW_GROUP_COST if is_narrow else 1) + extra
            found.append(Candidate(Config._make([*tiles.config, splits]), microseconds, tiles.notes))
    return slowed_by_gathering(found, group, conv.x, problem.group_channels)


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionBackwardFilter)
    problem, operands = conv.problem, conv.operand_type
    arguments = Arguments()
    shape = (problem.group_filters, problem.taps * problem.group_channels, problem.pixels)
    G = Constants.of(conv, config, problem.pixels, shape, config.splits)
    dy_space = Space(conv.y.shape, {"pixel": [0, *problem.spatial_axes], "k": problem.channel_axes})
    load_dy = load_hook("load_dy", arguments, dy_space, conv.y, operands, group.prologue_of(conv.y))
    load_x = load_hook("load_x", arguments, image_space(conv.x, problem), conv.x, operands, group.prologue_of(conv.x))
    epilogue = None
    partials, after = [], []
    if config.splits == 1:
        epilogue = lower_epilogue(group, arguments, filter_space(problem), (), device, scratch, conv.blend).hook
    else:
        written, finish = reduce_split_k(group, config.splits, device, scratch)
        partials.append(Pointer(written, written=True))
        after.append(finish)
    constants = {
        "G": G,
        "ACCUMULATOR": TRITON_TYPES[operands.register_type],
        "LOAD_DY": load_dy,
        "LOAD_X": load_x,
        "EPILOGUE": epilogue,
        "USE_PDL": device.has_pdl,
    }
    programs = config.splits * problem.groups * cdiv(problem.group_filters, config.block_m) * G.column_tiles
    given = (arguments.collected(), tuple(partials))
    name = kernel_name("implicit_gemm", group, G.tile, G.tf32)
    return [Launch(wgrad_kernel, programs, given, constants, config.warps, config.stages, name=name), *after]


def check(group: Group, config: Config, device: Device) -> None:
    check_tiles(group, config, device)
    if config.splits > 1:
        check_split_k(group, config.splits)


_KNOBS = {**TILE_KNOBS, "splits": range(1, 1025)}
FILTER_GRADIENT = Engine("filter_gradient", (ConvolutionBackwardFilter,), Config, candidates, lower, _KNOBS, check)
