"""The data gradient (dgrad) of a convolution, as one dense convolution per stride phase.

Along an axis, the positions of dx that are equal modulo the stride form a phase, and the same taps reach all of them.
A program takes one phase, so it never visits a tap that cannot reach. M counts that phase's pixels, N a group's
channels, and the reduction runs over the phase's taps and the group's filters.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.hooks import Arguments, load_hook
from ...codegen.language import TRITON_TYPES, multiply_add, pdl_wait, size_of
from ...codegen.names import kernel_name
from ...engine.protocol import Candidate, Engine, require_triton
from ...engine.tiles import TILE_KNOBS, Tiles, check_tiles, prologue_bytes, reduction_cycles, tile_candidates
from ...fusion.epilogue import lower_epilogue
from ...fusion.partials import Band
from ...ir.size import cdiv
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Table
from ..descriptor import Window
from ..operations import ConvolutionBackwardData
from ..spaces import filter_space, image_space
from .constants import Constants
from .gather import slowed_by_gathering


class Phase(NamedTuple):
    """The taps that reach one stride phase of an axis.

    Position `phase + stride * j` takes tap `first_tap + i * tap_step` from output `j + shift - i * output_step`.
    """

    first_tap: int
    tap_count: int
    shift: int


class AxisPhases(NamedTuple):
    """The stride phases of one spatial axis of dx."""

    phases: int
    positions: int
    """The positions in the longest phase."""
    tap_step: int
    output_step: int
    table_start: int
    """Where this axis's `Phase` rows begin in the kernel's table."""
    only_phase: Phase | None
    """The phase, if there is just one. The kernel then reads no table."""


def phases(window: Window) -> list[Phase]:
    """The stride phases of an axis, in order. One that no tap reaches has a `tap_count` of 0."""
    found = [Phase(0, 0, 0)] * min(window.stride, window.size)
    for tap in reversed(range(window.taps)):
        shift, phase = divmod(tap * window.dilation - window.pre_padding, window.stride)
        if phase < len(found):
            found[phase] = Phase(tap, found[phase].tap_count + 1, -shift)
    return found


@triton.jit
def read_phase(table: tl.tensor, phase: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The fields of one `Phase` of the axis A."""
    if A.only_phase is None:
        row = table + A.table_start + 3 * phase
        found = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    else:
        found = (
            tl.cast(A.only_phase[0], tl.int32),
            tl.cast(A.only_phase[1], tl.int32),
            tl.cast(A.only_phase[2], tl.int32),
        )
    return found


@triton.jit
def source(position: tl.tensor, i: tl.tensor, phase: tl.tuple, A: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tuple:
    """The i-th tap of a phase, the output that it comes from, and whether that exists."""
    output = position + phase[2] - i * A.output_step
    return phase[0] + i * A.tap_step, output, (output >= 0) & (output < OUTPUTS)


@triton.jit
def dgrad_kernel(
    args: tl.tuple,
    table: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_DY: tl.constexpr,
    LOAD_W: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute one tile of a phase's pixels by channels. D, H and W are the `AxisPhases` of each axis."""
    # Neighbouring programs take the phases of the same pixels, which read the same part of dy.
    tile = tl.program_id(0)
    column_tile = tile % (G.column_tiles * G.groups)
    row_tile = tile // (G.column_tiles * G.groups)
    w_offset = row_tile % W.phases
    h_offset = row_tile // W.phases % H.phases
    d_offset = row_tile // (W.phases * H.phases) % D.phases
    pixel_tile = (row_tile // (W.phases * H.phases * D.phases)).to(tl.int64 if G.wide else tl.int32)
    d_phase = read_phase(table, d_offset, D)
    h_phase = read_phase(table, h_offset, H)
    w_phase = read_phase(table, w_offset, W)

    pixel = (pixel_tile * G.block_m + tl.arange(0, G.block_m))[:, None]
    w = (pixel % W.positions).to(tl.int32)
    h = (pixel // W.positions % H.positions).to(tl.int32)
    d = (pixel // (W.positions * H.positions) % D.positions).to(tl.int32)
    n = pixel // (W.positions * H.positions * D.positions)
    group = column_tile // G.column_tiles
    c = (column_tile % G.column_tiles * G.block_n + tl.arange(0, G.block_n))[None, :]
    n_ok, c_ok = pixel < size_of(G.pixels, args, G.wide), c < G.channels

    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for step in range(d_phase[1] * h_phase[1] * w_phase[1] * G.steps):
        i = tl.cast(step // G.steps, tl.int32)
        t, o, o_ok = source(d, i // (w_phase[1] * h_phase[1]), d_phase, D, G.d.outputs)
        r, p, p_ok = source(h, i // w_phase[1] % h_phase[1], h_phase, H, G.h.outputs)
        s, q, q_ok = source(w, i % w_phase[1], w_phase, W, G.w.outputs)
        tap = (t * G.h.taps + r) * G.w.taps + s
        if G.flips:
            tap = G.taps - 1 - tap
        within_group = step % G.steps * G.block_k + tl.arange(0, G.block_k)
        k, k_ok = group * G.filters + within_group, within_group < G.filters
        gradients = LOAD_DY(args, (n, o, p, q, k[None, :]), (n_ok, o_ok, p_ok, q_ok, k_ok[None, :]))
        weights = LOAD_W(args, (k[:, None], tap, c), (k_ok[:, None], k_ok[:, None], c_ok))
        acc = multiply_add(gradients, weights, acc, G.tf32)

    d, h, w = d * G.d.stride + d_offset, h * G.h.stride + h_offset, w * G.w.stride + w_offset
    masks = (n_ok, d < G.d.size, h < G.h.size, w < G.w.size, c_ok)
    EPILOGUE(args, (acc,), (n, d, h, w, group * G.channels + c), masks, (row_tile, column_tile))


def _axes(conv: ConvolutionBackwardData) -> tuple[list[AxisPhases], Table]:
    """The phases of the depth, height and width, and the table of all their `Phase` rows."""
    axes = []
    table = [0]
    for window in conv.problem.windows_3d:
        found = phases(window)
        common = math.gcd(window.stride, window.dilation)
        axes.append(
            AxisPhases(
                phases=len(found),
                positions=cdiv(window.size, window.stride),
                tap_step=window.stride // common,
                output_step=window.dilation // common,
                table_start=len(table),
                only_phase=found[0] if len(found) == 1 and found[0].tap_count else None,
            )
        )
        table += [value for phase in found for value in phase]
    return axes, Table(tuple(table))


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionBackwardData)
    problem = conv.problem
    axes, _ = _axes(conv)
    phase_count = math.prod(axis.phases for axis in axes)
    pixels = problem.N * math.prod(axis.positions for axis in axes)
    shape = (pixels, problem.group_channels, problem.group_filters)
    taps = cdiv(problem.taps, phase_count)
    batch = problem.groups * phase_count
    loaded = prologue_bytes(group, conv.y), prologue_bytes(group, conv.w)
    found = tile_candidates(
        shape,
        batch,
        conv.operand_type,
        group.traffic,
        device,
        problem.group_filters,
        taps,
        loaded,
        reduction_cycles(group),
    )
    return slowed_by_gathering(found, group, conv.y, problem.group_filters)


def lower(group: Group, config: Tiles, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionBackwardData)
    problem, operands = conv.problem, conv.operand_type
    arguments = Arguments()
    (d, h, w), table = _axes(conv)
    pixels = problem.N * d.positions * h.positions * w.positions
    G = Constants.of(conv, config, pixels, (pixels, problem.group_channels, problem.group_filters))  # for one tap
    row_tiles = cdiv(pixels, config.block_m) * d.phases * h.phases * w.phases
    column_tiles = problem.groups * G.column_tiles
    load_dy = load_hook("load_dy", arguments, image_space(conv.y, problem), conv.y, operands, group.prologue_of(conv.y))
    load_w = load_hook("load_w", arguments, filter_space(problem), conv.w, operands, group.prologue_of(conv.w))
    bands = [Band("ndhw", 0, row_tiles), Band("c", 1, column_tiles)]
    epilogue = lower_epilogue(group, arguments, image_space(conv.x, problem), bands, device, scratch, conv.blend)
    constants = {
        "G": G,
        "D": d,
        "H": h,
        "W": w,
        "ACCUMULATOR": TRITON_TYPES[operands.register_type],
        "LOAD_DY": load_dy,
        "LOAD_W": load_w,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    programs = row_tiles * column_tiles
    name = kernel_name("implicit_gemm", group, G.tile, G.tf32)
    given = (arguments.collected(), table)
    main = Launch(dgrad_kernel, programs, given, constants, config.warps, config.stages, name=name)
    return [main, *epilogue.finishing]


DATA_GRADIENT = Engine("data_gradient", (ConvolutionBackwardData,), Tiles, candidates, lower, TILE_KNOBS, check_tiles)
