"""Portable forward convolution, for every geometry, layout and type.

Per group it is a matrix product. M counts output pixels over the whole batch, N counts the group's filters, and the
reduction runs over filter taps and, within a tap, the group's channels. The M x reduction operand is never built: each
step gathers its tile from x.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...layouts import DataType
from ..device import Device
from ..engine import Candidate, Engine, require_triton
from ..epilogue import Band, lower_epilogue
from ..group import Group
from ..hooks import INT32_LIMIT, Arguments, Space, load_hook
from ..pointwise.engine import repack
from ..program import Launch
from ..runtime.language import TRITON_TYPES, await_inputs, multiply_add
from ..tensor import Scratch, Tensor, TensorReordering
from ..tiles import Tiles, tile_candidates
from .gather import Axis, filter_space, image_space, input_position
from .operands import channels_last
from .operations import ConvolutionForward

_SCATTERED_COST = 1.35  # of an x whose channels are not adjacent, relative to channels-last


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
    filter_tiles: int
    steps: int
    tf32: bool
    wide: bool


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
def implicit_gemm_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_W: tl.constexpr,
    EPILOGUE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Neighbouring programs share their pixels, so x comes from memory once.
    tile = tl.program_id(0)
    group = tile // G.filter_tiles % G.groups
    pixel_tile = (tile // (G.filter_tiles * G.groups)).to(tl.int64 if G.wide else tl.int32)
    pixel = (pixel_tile * G.block_m + tl.arange(0, G.block_m))[:, None]
    within_group = (tile % G.filter_tiles * G.block_n + tl.arange(0, G.block_n))[None, :]
    k = group * G.filters + within_group
    pixel_ok, k_ok = pixel < G.pixels, within_group < G.filters
    row = pixel // G.w.outputs
    plane = row // G.h.outputs
    n = plane // G.d.outputs

    await_inputs(OVERLAP)
    acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for step in range(G.steps):
        tap, c, exists = reduction_indices(step, G, 0)
        d, d_ok = input_position(plane, tap // (G.w.taps * G.h.taps), G.d)
        h, h_ok = input_position(row, tap // G.w.taps, G.h)
        w, w_ok = input_position(pixel, tap, G.w)
        inputs = LOAD_X(args, (n, d, h, w, group * G.channels + c), (pixel_ok, d_ok, h_ok, w_ok, exists))
        tap, c, exists = reduction_indices(step, G, 1)
        weights = LOAD_W(args, (k, tl.abs(G.taps - 1 - tap) if G.flips else tap, c), (k_ok, exists, exists))
        acc = multiply_add(inputs, weights, acc, G.tf32)
    EPILOGUE(args, (acc,), (pixel, k), (pixel_ok, k_ok), (pixel_tile, tile % (G.filter_tiles * G.groups)))


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionForward)
    problem = conv.problem
    shape = (problem.pixels, problem.group_filters, problem.taps * problem.group_channels)
    found = tile_candidates(shape, problem.groups, conv.operand_type, group.traffic, device, problem.group_channels)
    scattered = conv.x.layout.run(problem.channel_axes[-1]) < problem.group_channels
    return [c._replace(microseconds=c.microseconds * _SCATTERED_COST) for c in found] if scattered else found


def lower(group: Group, config: Tiles, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionForward)
    problem, arguments, operands = conv.problem, Arguments(), conv.operand_type
    w, launches = conv.w, []
    if _worth_repacking(w, conv):
        w = channels_last(conv.w, problem, operands, scratch.new_id())
        launches += repack(conv.w, w, device, scratch, group.prologue_of(conv.w))

    y_space = Space(group.domain, {"pixel": [0, *problem.spatial_axes], "k": problem.channel_axes})
    d_axis, h_axis, w_axis = map(Axis.of, problem.windows_3d)
    geometry = Geometry(
        d_axis,
        h_axis,
        w_axis,
        pixels=problem.pixels,
        groups=problem.groups,
        channels=problem.group_channels,
        filters=problem.group_filters,
        taps=problem.taps,
        flips=conv.desc.flips,
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        filter_tiles=triton.cdiv(problem.group_filters, config.block_n),
        steps=triton.cdiv(problem.taps * problem.group_channels, config.block_k),
        tf32=bool(config.tf32),
        wide=problem.pixels + config.block_m >= INT32_LIMIT,
    )
    pixel_tiles, column_tiles = triton.cdiv(problem.pixels, config.block_m), problem.groups * geometry.filter_tiles
    load_x = load_hook("load_x", arguments, image_space(conv.x, problem), conv.x, operands, group.prologue_of(conv.x))
    load_w = load_hook("load_w", arguments, filter_space(problem), w, operands, group.prologue_of(w))
    bands = [Band(["pixel"], 0, pixel_tiles), Band(["k"], 1, column_tiles)]
    epilogue = lower_epilogue(group, arguments, y_space, bands, device, scratch, conv.blend)
    constants = {
        "G": geometry,
        "ACCUMULATOR": TRITON_TYPES[operands.register_type],
        "LOAD_X": load_x,
        "LOAD_W": load_w,
        "EPILOGUE": epilogue.hook,
        "OVERLAP": device.overlaps_launches,
    }
    programs = pixel_tiles * column_tiles
    main = Launch(implicit_gemm_kernel, programs, (arguments.collected(),), constants, config.warps, config.stages)
    return [*launches, main, *epilogue.finishing]


def _worth_repacking(w: Tensor, conv: ConvolutionForward) -> bool:
    """cuDNN's int8x32 order has runs of four bytes, too short for the asynchronous copies that feed the loop."""
    return w.reorder_type is TensorReordering.INT8x32 and conv.operand_type is DataType.INT8


IMPLICIT_GEMM = Engine("implicit_gemm", (ConvolutionForward,), candidates, lower)
