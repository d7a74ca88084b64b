"""The filter gradient of a convolution.

Per group it is a matrix product: M counts the group's filters, N its taps and channels, and the reduction runs over all
the pixels of dy. That is a long sum for few tiles, so it is split among programs. A second launch adds the parts in a
fixed order, and runs the epilogue.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.hooks import INT32_LIMIT, Arguments, Space, load_hook
from ...codegen.language import TRITON_TYPES, multiply_add, pdl_wait
from ...engine.protocol import Candidate, Engine, require_triton
from ...engine.tiles import TILE_KNOBS, check_tiles, prologue_bytes, tile_candidates
from ...fusion.epilogue import lower_epilogue
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Pointer
from ..operations import ConvolutionBackwardFilter
from ..spaces import filter_space, image_space
from ..split_k import MOST_SPLIT_K_BYTES, check_split_k, reduce_split_k, split_bytes, split_k_microseconds
from .gather import Axis, input_position, slowed_by_gathering

_LEAST_STEPS = 8  # per part, below which splitting costs more than it gains


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tf32: int
    splits: int


class Geometry(NamedTuple):
    d: Axis
    h: Axis
    w: Axis
    pixels: int
    groups: int
    channels: int
    """Per group, like `filters`."""
    filters: int
    taps: int
    flips: bool
    block_m: int
    block_n: int
    block_k: int
    row_tiles: int
    column_tiles: int
    splits: int
    steps: int
    """Per part."""
    tf32: bool
    wide: bool


@triton.jit
def filter_gradient_kernel(
    args: tl.tuple,
    parts: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_DY: tl.constexpr,
    LOAD_X: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # Neighbouring programs sum over the same pixels, so x and dy come from memory once.
    tile = tl.program_id(0)
    group = tile // (G.column_tiles * G.row_tiles) % G.groups
    split = (tile // (G.column_tiles * G.row_tiles * G.groups)).to(tl.int64 if G.wide else tl.int32)
    within_group = (tile // G.column_tiles % G.row_tiles * G.block_m + tl.arange(0, G.block_m))[:, None]
    term = (tile % G.column_tiles * G.block_n + tl.arange(0, G.block_n))[None, :]
    k, k_ok = group * G.filters + within_group, within_group < G.filters
    tap, c, term_ok = term // G.channels, term % G.channels, term < G.taps * G.channels
    visited = tl.abs(G.taps - 1 - tap) if G.flips else tap

    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for step in range(G.steps):
        pixels = (split * G.steps + step) * G.block_k + tl.arange(0, G.block_k)
        gradients = LOAD_DY(args, (pixels[None, :], k), (pixels[None, :] < G.pixels, k_ok))
        pixel = pixels[:, None]
        row = pixel // G.w.outputs
        plane = row // G.h.outputs
        d, d_ok = input_position(plane, visited // (G.w.taps * G.h.taps), G.d)
        h, h_ok = input_position(row, visited // G.w.taps, G.h)
        w, w_ok = input_position(pixel, visited, G.w)
        masks = (pixel < G.pixels, d_ok, h_ok, w_ok, term_ok)
        inputs = LOAD_X(args, (plane // G.d.outputs, d, h, w, group * G.channels + c), masks)
        acc = multiply_add(gradients, inputs, acc, G.tf32)
    if G.splits == 1:
        EPILOGUE(args, (acc,), (k, tap, c), (k_ok, term_ok, term_ok), ())
    else:
        tl.store(parts[0] + (split * G.groups * G.filters + k) * (G.taps * G.channels) + term, acc, mask=k_ok & term_ok)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionBackwardFilter)
    problem, operands = conv.problem, conv.operand_type
    rows, columns = problem.group_filters, problem.taps * problem.group_channels
    large_tiles = problem.groups * triton.cdiv(rows, 128) * triton.cdiv(columns, 128)
    most = max(1, min(1024, problem.pixels // (64 * _LEAST_STEPS), MOST_SPLIT_K_BYTES // split_bytes(group)))
    loaded = prologue_bytes(group, conv.y), prologue_bytes(group, conv.x)
    found = []
    for splits in {min(most, max(1, waves * device.multiprocessors // large_tiles)) for waves in (1, 2)}:
        shape = (rows, columns, triton.cdiv(problem.pixels, splits))
        extra = split_k_microseconds(group, splits, device) if splits > 1 else 0
        for tiles in tile_candidates(shape, problem.groups * splits, operands, group.traffic, device, loaded=loaded):
            found.append(Candidate(Config._make([*tiles.config, splits]), tiles.microseconds + extra, tiles.notes))
    return slowed_by_gathering(found, group, conv.x, problem.group_channels)


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionBackwardFilter)
    problem, operands, arguments = conv.problem, conv.operand_type, Arguments()
    d, h, w = map(Axis.of, problem.windows_3d)
    steps = triton.cdiv(problem.pixels, config.splits * config.block_k)
    geometry = Geometry(
        d,
        h,
        w,
        pixels=problem.pixels,
        groups=problem.groups,
        channels=problem.group_channels,
        filters=problem.group_filters,
        taps=problem.taps,
        flips=conv.desc.flips,
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        row_tiles=triton.cdiv(problem.group_filters, config.block_m),
        column_tiles=triton.cdiv(problem.taps * problem.group_channels, config.block_n),
        splits=config.splits,
        steps=steps,
        tf32=bool(config.tf32),
        wide=steps * config.splits * config.block_k >= INT32_LIMIT,
    )
    dy_space = Space(conv.y.shape, {"pixel": [0, *problem.spatial_axes], "k": problem.channel_axes})
    load_dy = load_hook("load_dy", arguments, dy_space, conv.y, operands, group.prologue_of(conv.y))
    load_x = load_hook("load_x", arguments, image_space(conv.x, problem), conv.x, operands, group.prologue_of(conv.x))
    epilogue, parts, after = None, [], []
    if config.splits == 1:
        epilogue = lower_epilogue(group, arguments, filter_space(problem), (), device, scratch, conv.blend).hook
    else:
        written, finish = reduce_split_k(group, config.splits, device, scratch)
        parts, after = [Pointer(written, written=True)], [finish]
    constants = {
        "G": geometry,
        "ACCUMULATOR": TRITON_TYPES[operands.register_type],
        "LOAD_DY": load_dy,
        "LOAD_X": load_x,
        "EPILOGUE": epilogue,
        "USE_PDL": device.has_pdl,
    }
    programs = config.splits * problem.groups * geometry.row_tiles * geometry.column_tiles
    given = (arguments.collected(), tuple(parts))
    return [Launch(filter_gradient_kernel, programs, given, constants, config.warps, config.stages), *after]


def check(group: Group, config: Config, device: Device) -> None:
    check_tiles(group, config, device)
    if config.splits > 1:
        check_split_k(group, config.splits)


_KNOBS = {**TILE_KNOBS, "splits": range(1, 1025)}
FILTER_GRADIENT = Engine("filter_gradient", (ConvolutionBackwardFilter,), candidates, lower, _KNOBS, check)
