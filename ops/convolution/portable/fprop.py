"""The portable main loop of forward convolution (fprop).

M counts output pixels over the whole batch, N counts a group's filters, and the reduction runs over filter taps and,
within a tap, the group's channels. A gather supplies each step's tile of the M x reduction operand.
"""

from typing import Any

import triton
import triton.language as tl

from ....layouts import DataType
from ...codegen.hooks import Arguments, Space, load_hook
from ...codegen.language import TRITON_TYPES, multiply_add, pdl_wait, size_of
from ...codegen.names import kernel_name
from ...engine.protocol import Candidate, require_triton
from ...engine.tiles import Tiles, prologue_bytes, reduction_cycles, tile_candidates
from ...fusion.epilogue import lower_epilogue
from ...fusion.partials import Band
from ...fusion.pointwise import repack
from ...gemm.copies import channels_last
from ...ir.size import at_most, cdiv
from ...ir.tensor import Scratch, Tensor, TensorReordering
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Hook, Immediate, Launch, Leaf
from ..operations import ConvolutionForward
from ..problem import Problem
from ..spaces import filter_space
from .constants import Constants
from .gather import slowed_by_gathering


@triton.jit
def tile_pixels(tile: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The pixel numbers of one tile along M, as a column."""
    return (tile.to(tl.int64 if G.wide else tl.int32) * G.block_m + tl.arange(0, G.block_m))[:, None]


@triton.jit
def reduction_indices(step: tl.tensor, G: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """The tap and channel of each term of a step, along the other axis than AXIS, and which terms exist."""
    lane = tl.expand_dims(tl.arange(0, G.block_k), AXIS)
    if G.channels % G.block_k == 0:  # a step stays within one tap, whose arithmetic is then scalar
        tap = tl.cast(step // (G.channels // G.block_k), tl.int32)
        channel = step % (G.channels // G.block_k) * G.block_k + lane
        exists = lane < G.block_k
    else:
        term = step * G.block_k + lane
        tap = term // G.channels
        channel = term % G.channels
        exists = term < G.taps * G.channels
    return tap, channel, exists


@triton.jit
def fprop_kernel(
    args: tl.tuple,
    extra: tl.tuple,
    first_tile: tl.tensor,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    GATHER: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_W: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of pixels by filters. GATHER gives each step's tile of x, and is passed `extra`."""
    # Neighbouring programs share their pixels, so x comes from memory once.
    column_tile = tl.program_id(0) % (G.column_tiles * G.groups)
    pixel_tile = first_tile + tl.program_id(0) // (G.column_tiles * G.groups)
    pixel = tile_pixels(pixel_tile, G)
    group = column_tile // G.column_tiles
    within_group = (column_tile % G.column_tiles * G.block_n + tl.arange(0, G.block_n))[None, :]
    k, k_ok = group * G.filters + within_group, within_group < G.filters

    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for step in range(G.steps):
        inputs = GATHER(args, extra, pixel, group, step, G, LOAD_X)
        tap, c, exists = reduction_indices(step, G, 1)
        weights = LOAD_W(args, (k, tl.abs(G.taps - 1 - tap) if G.flips else tap, c), (k_ok, exists, exists))
        acc = multiply_add(inputs, weights, acc, G.tf32)
    EPILOGUE(args, (acc,), (pixel, k), (pixel < size_of(G.pixels, args, G.wide), k_ok), (pixel_tile, column_tile))


def _gemm_shape(problem: Problem) -> tuple[int, int, int]:
    return problem.pixels, problem.group_filters, problem.taps * problem.group_channels


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionForward)
    problem = conv.problem
    shape = _gemm_shape(problem)
    loaded = prologue_bytes(group, conv.x), prologue_bytes(group, conv.w)
    found = tile_candidates(
        shape,
        problem.groups,
        conv.operand_type,
        group.traffic,
        device,
        problem.group_channels,
        loaded=loaded,
        reducing=reduction_cycles(group),
    )
    return slowed_by_gathering(found, group, conv.x, problem.group_channels)


def best_per_precision(found: list[Candidate]) -> list[Candidate]:
    """The first of these candidates with TF32, if there is one, and the first without."""
    return list({candidate.config.tf32: candidate for candidate in reversed(found)}.values())


class MainLoop:
    """The lowering of an fprop, apart from its gather: the hooks, and the launches `before` and `after` the kernel.

    `method` is the engine's word in the kernel's name. The kernel reads w from `copy`, if that is given.
    """

    def __init__(
        self, method: str, group: Group, tiles: Tiles, device: Device, scratch: Scratch, copy: Tensor | None = None
    ) -> None:
        conv = group.anchor_as(ConvolutionForward)
        problem, operands = conv.problem, conv.operand_type
        self.tiles = tiles
        self._registers = None if group.prologue or group.reductions else tiles.registers(operands)
        self.arguments = Arguments()
        self.G = Constants.of(conv, tiles, problem.pixels, _gemm_shape(problem))
        self.pixel_tiles = cdiv(problem.pixels, tiles.block_m)
        self.column_tiles = problem.groups * self.G.column_tiles
        self._name = kernel_name(method, group, self.G.tile, self.G.tf32)

        # cuDNN's int8x32 order has runs of four bytes, too short for the asynchronous copies that feed the loop.
        if conv.w.reorder_type is TensorReordering.INT8x32 and operands is DataType.INT8:
            copy = channels_last(conv.w, [problem.filter_axes.stop], operands, scratch.new_id())
        weights = copy or conv.w
        self.before = repack(conv.w, copy, device, scratch, group.prologue_of(conv.w)) if copy else []
        load_w = load_hook(
            "load_w", self.arguments, filter_space(problem), weights, operands, group.prologue_of(weights)
        )
        space = Space(group.domain, dict(zip(("pixel", "k"), conv.bands, strict=True)))
        bands = [Band(["pixel"], 0, self.pixel_tiles), Band("k", 1, self.column_tiles)]
        epilogue = lower_epilogue(group, self.arguments, space, bands, device, scratch, conv.blend)
        self.after = epilogue.finishing
        self._constants = {
            "ACCUMULATOR": TRITON_TYPES[operands.register_type],
            "LOAD_W": load_w,
            "EPILOGUE": epilogue.hook,
            "USE_PDL": device.has_pdl,
        }

    def programs(self, per_tile: int, chunk: range | None = None) -> int:
        """The programs for the pixel tiles of a chunk, or else for all. A small batch may leave a chunk none."""
        if chunk is None:
            return self.pixel_tiles * per_tile
        return at_most((self.pixel_tiles - chunk.start) * per_tile, len(chunk) * per_tile)

    def launch(
        self, gather: Any, load_x: Hook | None, extra: tuple[Leaf, ...] = (), chunk: range | None = None
    ) -> Launch:
        """The kernel's launch with this gather, over a chunk of the pixel tiles or else all of them."""
        arguments = (self.arguments.collected(), extra, Immediate(chunk.start if chunk else 0))
        constants = {"G": self.G, "GATHER": gather, "LOAD_X": load_x, **self._constants}
        programs = self.programs(self.column_tiles, chunk)
        warps, stages = self.tiles.warps, self.tiles.stages
        return Launch(fprop_kernel, programs, arguments, constants, warps, stages, self._registers, name=self._name)
