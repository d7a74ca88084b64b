"""GEMM: write the pixels x terms matrix to the workspace (im2col), and multiply it. Chunks of pixels bound its size.

Without a window or padding, x is that matrix already.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.hooks import Arguments, Space, load_hook, store_hook
from ...codegen.language import pdl_wait, size_of
from ...codegen.names import kernel_name
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ...engine.protocol import Candidate, Declined, Engine
from ...engine.tiles import TILE_KNOBS, Tiles, check_tiles
from ...ir.size import cdiv
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Immediate, Launch
from ..operations import ConvolutionForward
from ..portable import fprop
from ..portable.fprop import tile_pixels
from ..portable.implicit_gemm import gather_by_arithmetic, image_hook

_CHUNK_KIB = tuple(2**power for power in range(4, 23))
_OFFERED_KIB = (2**18, 2**15, 2**12, 2**9, 2**6)
_MOST_CHUNKS = 2048


class Config(NamedTuple):
    """The knobs of the explicit GEMM engine: those of `Tiles`, and the size of a chunk."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tf32: int
    chunk_kib: int
    """The most that the matrix may take of the workspace."""


@triton.jit
def step_terms(step: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The terms of one step, as a row, and which of them exist."""
    term = (step * G.block_k + tl.arange(0, G.block_k))[None, :]
    return term, term < G.taps * G.channels


@triton.jit
def im2col_kernel(
    args: tl.tuple,
    first_tile: tl.tensor,
    G: tl.constexpr,
    LOAD_X: tl.constexpr,
    STORE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Gather one tile of pixels by terms from x, and store it in the chunk's matrix."""
    step = tl.program_id(0) % G.steps
    group = tl.program_id(0) // G.steps % G.groups
    tile = tl.program_id(0) // (G.steps * G.groups)
    pixel = tile_pixels(first_tile + tile, G)
    pdl_wait(USE_PDL)
    values = gather_by_arithmetic(args, (), pixel, group, step, G, LOAD_X)
    term, exists = step_terms(step, G)
    STORE(
        args,
        (values,),
        (tile_pixels(tile, G), group * G.taps * G.channels + term),
        (pixel < size_of(G.pixels, args, G.wide), exists),
        (),
    )


@triton.jit
def gather_from_matrix(
    args: tl.tuple,
    extra: tl.tuple,
    pixel: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    G: tl.constexpr,
    LOAD_X: tl.constexpr,
) -> tl.tensor:
    """One step's tile of the im2col matrix. `extra` holds the chunk's first tile, if the matrix is in chunks."""
    term, exists = step_terms(step, G)
    row = pixel - extra[0].to(pixel.dtype) * G.block_m if len(extra) > 0 else pixel
    return LOAD_X(args, (row, group * G.taps * G.channels + term), (pixel < size_of(G.pixels, args, G.wide), exists))


def _x_as_matrix(group: Group) -> Tensor | None:
    """The view of x at the output's pixels, if the filter has one tap and there is no padding."""
    conv = group.anchor_as(ConvolutionForward)
    x, windows, first = conv.x, conv.problem.windows, conv.problem.spatial_axes.start
    if any(window.taps > 1 or window.pre_padding or window.post_padding for window in windows):
        return None
    if all(window.stride == 1 for window in windows):
        return x
    if group.prologue_of(x) or x.reorder_type.value:
        return None
    steps = tuple(stride * window.stride for stride, window in zip(x.stride[first:], windows, strict=True))
    return replace(x, dim=x.dim[:first] + tuple(window.outputs for window in windows), stride=x.stride[:first] + steps)


def _chunk_tiles(group: Group, config: Config) -> int:
    """The pixel tiles in one chunk of the matrix."""
    conv = group.anchor_as(ConvolutionForward)
    problem = conv.problem
    tile_bytes = config.block_m * problem.taps * problem.C * conv.operand_type.size
    return min(1024 * config.chunk_kib // tile_bytes, int(cdiv(problem.pixels, config.block_m)))


def check(group: Group, config: Config, device: Device) -> None:
    check_tiles(group, config, device)
    if _x_as_matrix(group) is None:
        pixels = _chunk_tiles(group, config) * config.block_m
        if pixels * _MOST_CHUNKS < group.anchor_as(ConvolutionForward).problem.pixels:
            raise Declined(f"chunks of {config.chunk_kib} KiB hold {pixels} pixels, which is too few")


def candidates(group: Group, device: Device) -> list[Candidate]:
    conv = group.anchor_as(ConvolutionForward)
    best = fprop.best_per_precision(fprop.candidates(group, device))
    if _x_as_matrix(group):
        return [Candidate(Config._make([*c.config, _CHUNK_KIB[0]]), c.microseconds * 1.01, c.notes) for c in best]
    problem = conv.problem
    found = {}
    moving = memory_microseconds(2 * problem.pixels * problem.taps * problem.C * conv.operand_type.size, device)
    for tiling in best:
        for kib in _OFFERED_KIB:
            config = Config._make([*tiling.config, kib])
            tiles = _chunk_tiles(group, config)
            if not tiles:
                continue
            chunks = cdiv(problem.pixels, tiles * config.block_m)
            if chunks <= _MOST_CHUNKS:
                idle = max(1, min(chunks, device.multiprocessors / tiles))
                cost = tiling.microseconds * idle + moving + (2 * chunks - 1) * LAUNCH_MICROSECONDS
                found[config.tf32, tiles] = Candidate(config, cost, tiling.notes, unfused=bool(group.prologue))
    if not found:
        raise Declined(f"its matrix does not fit {_MOST_CHUNKS} chunks of {_OFFERED_KIB[0]} KiB")
    return list(found.values())


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionForward)
    loop = fprop.MainLoop("explicit_gemm", group, Tiles(*config[:6]), device, scratch)
    problem, operands = conv.problem, conv.operand_type
    if view := _x_as_matrix(group):
        space = Space(view.shape, dict(zip(("row", "term"), conv.bands, strict=True)))
        load = load_hook("load_x", loop.arguments, space, view, operands, group.prologue_of(view))
        return [*loop.before, loop.launch(gather_from_matrix, load), *loop.after]

    chunk_tiles = _chunk_tiles(group, config)
    rows = chunk_tiles * config.block_m
    matrix = scratch.tensor([problem.pixels if problem.pixels <= rows else rows, problem.C * problem.taps], operands)
    space = Space(matrix.shape, {"row": [0], "term": [1]})
    arguments = Arguments()
    constants = {
        "G": loop.G,
        "LOAD_X": image_hook(group, arguments),
        "STORE": store_hook(arguments, space, matrix, operands),
        "USE_PDL": device.has_pdl,
    }
    load = load_hook("load_matrix", loop.arguments, space, matrix, operands)
    name = kernel_name("im2col", group, (config.block_m, config.block_k))
    launches = list(loop.before)
    for first in range(0, loop.pixel_tiles, chunk_tiles):
        chunk = range(first, first + chunk_tiles)
        programs = loop.programs(problem.groups * loop.G.steps, chunk)
        launches.append(
            Launch(
                im2col_kernel, programs, (arguments.collected(), Immediate(first)), constants, config.warps, name=name
            )
        )
        launches.append(loop.launch(gather_from_matrix, load, (Immediate(first),), chunk))
    return [*launches, *loop.after]


EXPLICIT_GEMM = Engine(
    "explicit_gemm", (ConvolutionForward,), Config, candidates, lower, TILE_KNOBS | {"chunk_kib": _CHUNK_KIB}, check
)
