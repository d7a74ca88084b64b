"""WINOGRAD: F(2x2, 3x3) in one kernel, with only the transformed filter in the workspace.

M counts tiles of 2x2 outputs and N a group's filters. For each of the 16 positions in turn, a program sums over the
channels, and adds the result to its four outputs with their signs. At this size, a transformed input is a signed sum
of just four elements of x, so it is formed as they are loaded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....codegen.hooks import Arguments, load_hook
from ....codegen.language import TRITON_TYPES, cast, multiply_add, pdl_wait, size_of
from ....codegen.names import kernel_name
from ....engine.cost import LAUNCH_MICROSECONDS
from ....engine.notes import NumericalNote
from ....engine.protocol import Candidate, Declined, Engine, powers_of_two, require_triton
from ....engine.tiles import check_tiles, tile_candidates
from ....fusion.epilogue import lower_epilogue
from ....fusion.partials import Band
from ....ir.size import SizeFormula, cdiv, formula_of
from ....ir.tensor import Scratch
from ....passes.group import Group
from ....program.device import Device
from ....program.launch import Launch, Table
from ...operations import ConvolutionForward
from ...spaces import image_space
from .matrices import require_dense_floats, transforms
from .transform import Domain, Tiling, filters_space, in_image


class Config(NamedTuple):
    """The knobs of the fused Winograd engine: its GEMM tile, its warps and its pipeline stages."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


class Image(NamedTuple):
    """x or y, in the form that `in_image` takes."""

    tiling: Tiling


class Constants(NamedTuple):
    """The constexpr `G` of the fused Winograd kernel."""

    x: Image
    y: Image
    tiles: SizeFormula
    groups: int
    channels: int
    """Input channels per group."""
    filters: int
    """Output channels per group."""
    block_m: int
    block_n: int
    block_k: int
    filter_tiles: int
    steps: int


def _signs() -> Table:
    """A row for each position along an axis: its two inputs, their signs, and its sign in each of the two outputs."""
    matrices = transforms(2, 3)
    values = []
    for row, outputs in zip(matrices.inputs, zip(*matrices.outputs, strict=True), strict=True):
        used = [index for index, weight in enumerate(row) if weight]
        values += [*used, *(int(row[index]) for index in used), *map(int, outputs)]
    return Table(tuple(values))


@triton.jit
def read_signs(table: tl.tensor, position: tl.tensor, ACCUMULATOR: tl.constexpr) -> tl.tuple:
    """One row of the table of signs, as three pairs."""
    row = table + 6 * position
    inputs = tl.load(row), tl.load(row + 1)
    return (
        inputs,
        (tl.load(row + 2).to(ACCUMULATOR), tl.load(row + 3).to(ACCUMULATOR)),
        (tl.load(row + 4).to(ACCUMULATOR), tl.load(row + 5).to(ACCUMULATOR)),
    )


@triton.jit
def winograd_kernel(
    args: tl.tuple,
    table: tl.tensor,
    G: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_W: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute a block of 2x2 output tiles by filters, from x and the transformed filter."""
    row_tile = tl.program_id(0) // (G.filter_tiles * G.groups)
    column_tile = tl.program_id(0) % (G.filter_tiles * G.groups)
    tile = (row_tile * G.block_m + tl.arange(0, G.block_m))[:, None]
    group = column_tile // G.filter_tiles
    within_group = (column_tile % G.filter_tiles * G.block_n + tl.arange(0, G.block_n))[None, :]
    k, tile_ok, k_ok = group * G.filters + within_group, tile < size_of(G.tiles, args), within_group < G.filters

    pdl_wait(USE_PDL)
    top_left = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    top_right = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    bottom_left = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    bottom_right = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
    for position in range(16):
        rows, row_signs, down = read_signs(table, position // 4, ACCUMULATOR)
        columns, column_signs, across = read_signs(table, position % 4, ACCUMULATOR)
        acc = tl.zeros((G.block_m, G.block_n), ACCUMULATOR)
        for step in range(G.steps):
            c = step * G.block_k + tl.arange(0, G.block_k)
            c_ok = c < G.channels
            mixed = tl.zeros((G.block_m, G.block_k), ACCUMULATOR)
            for i in tl.static_range(4):
                channel, ok = group * G.channels + c[None, :], (tile_ok, c_ok[None, :])
                coords, masks = in_image(tile, channel, ok, rows[i // 2], columns[i % 2], G.x, 0)
                mixed += LOAD_X(args, coords, masks) * (row_signs[i // 2] * column_signs[i % 2])
            weights = LOAD_W(args, (position, k, c[:, None]), (k_ok, k_ok, c_ok[:, None]))
            acc = multiply_add(cast(mixed, weights.dtype), weights, acc, False)
        top_left += acc * (down[0] * across[0])
        top_right += acc * (down[0] * across[1])
        bottom_left += acc * (down[1] * across[0])
        bottom_right += acc * (down[1] * across[1])
    outputs = (top_left, top_right, bottom_left, bottom_right)
    for i in tl.static_range(4):
        coords, masks = in_image(tile, k, (tile_ok, k_ok), i // 2, i % 2, G.y, 0)
        EPILOGUE(args, (outputs[i],), coords, masks, (4 * row_tile + i, column_tile))


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionForward)
    require_dense_floats(conv)
    problem, operands = conv.problem, conv.operand_type
    taps = [window.taps for window in problem.windows]
    if taps != [3, 3]:
        raise Declined(f"it takes 3x3 filters, not {'x'.join(map(str, taps))}")
    shape = (Domain(group, (2, 2), device, Scratch()).tiles, problem.group_filters, problem.group_channels)
    found: dict[Config, Candidate] = {}
    for tiling in tile_candidates(shape, problem.groups, operands, group.traffic, device, repeats=16):
        if not tiling.config.tf32:  # five accumulators share the registers
            block_m = min(tiling.config.block_m, 256 // operands.register_type.size)
            block_n = min(tiling.config.block_n, 64)
            config = Config(block_m, block_n, min(tiling.config.block_k, 32), 8 if block_m * block_n > 1024 else 4, 2)
            notes = tiling.notes | {NumericalNote.WINOGRAD, NumericalNote.WINOGRAD_TILE_4x4}
            slowdown = 2 if operands.size > 2 else 6  # it loads each input four times
            found.setdefault(config, Candidate(config, LAUNCH_MICROSECONDS + slowdown * tiling.microseconds, notes))
    return list(found.values())


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    domain = Domain(group, (2, 2), device, scratch)
    arguments = Arguments()
    conv, problem = domain.conv, domain.problem
    filters, transform_w = domain.filters()
    G = Constants(
        Image(domain.x_tiling),
        Image(domain.y_tiling),
        tiles=formula_of(domain.tiles),
        groups=problem.groups,
        channels=problem.group_channels,
        filters=problem.group_filters,
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        filter_tiles=cdiv(problem.group_filters, config.block_n),
        steps=cdiv(problem.group_channels, config.block_k),
    )
    row_tiles, column_tiles = cdiv(domain.tiles, config.block_m), problem.groups * G.filter_tiles
    load_x = domain.load("load_x", arguments, image_space(conv.x, problem), conv.x)
    load_w = load_hook("load_w", arguments, filters_space(filters), filters, filters.data_type)
    bands = [Band("ndhw", 0, 4 * row_tiles), Band("c", 1, column_tiles)]
    epilogue = lower_epilogue(group, arguments, image_space(conv.y, problem), bands, device, scratch, conv.blend)
    constants = {
        "G": G,
        "ACCUMULATOR": TRITON_TYPES[conv.operand_type.register_type],
        "LOAD_X": load_x,
        "LOAD_W": load_w,
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    given = (arguments.collected(), _signs())
    name = kernel_name("winograd", group, (config.block_m, config.block_n, config.block_k))
    main = Launch(winograd_kernel, row_tiles * column_tiles, given, constants, config.warps, config.stages, name=name)
    return [transform_w, main, *epilogue.finishing]


_KNOBS = {
    "block_m": powers_of_two(16, 64),
    "block_n": powers_of_two(16, 64),
    "block_k": powers_of_two(16, 64),
    "warps": (4, 8),
    "stages": (1, 2, 3),
}
WINOGRAD = Engine("winograd", (ConvolutionForward,), Config, candidates, lower, _KNOBS, check_tiles)
