"""IMPLICIT_PRECOMP_GEMM: a first launch writes offset tables to the workspace, and the main loop only adds them up.

An element of x lies at its pixel's offset plus its term's. Each table also holds the position along depth, height and
width, from which the loop tells what is padding.
"""

import math

import triton
import triton.language as tl

from ....layouts import DataType, Layout
from ...codegen.hooks import INT32_LIMIT, Arguments, HookWriter
from ...codegen.language import pdl_wait, size_of
from ...codegen.names import kernel_name
from ...engine.cost import LAUNCH_MICROSECONDS
from ...engine.protocol import Candidate, Declined, Engine
from ...engine.tiles import TILE_KNOBS, Tiles, check_tiles
from ...ir.size import cdiv, known_divisor
from ...ir.tensor import VECTOR_BYTES, Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Pointer
from ..operations import ConvolutionForward
from ..portable import fprop
from ..portable.gather import input_position, inside_input
from ..spaces import image_space

_TABLE_BLOCK = 512


@triton.jit
def store_entry(table: tl.tensor, index: tl.tensor, count: tl.tensor, offset: tl.tensor, position: tl.tuple) -> None:
    """Store entries of a `[4, count]` table: the offset, and the position along depth, height and width."""
    tl.store(table + index, offset, mask=index < count)
    for axis in tl.static_range(3):
        tl.store(table + (axis + 1) * count + index, position[axis], mask=index < count)


@triton.jit
def offset_tables_kernel(
    args: tl.tuple,
    pixel_table: tl.tensor,
    term_table: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
    OFFSET: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Fill one block of the pixels' table, and one of the terms' table."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    zero = index * 0
    pdl_wait(USE_PDL)
    row = index // G.w.outputs
    plane = row // G.h.outputs
    corner = input_position(plane, 0, G.d)[0], input_position(row, 0, G.h)[0], input_position(index, 0, G.w)[0]
    origin = OFFSET(args, (plane // G.d.outputs, corner[0], corner[1], corner[2], zero))
    store_entry(pixel_table, index, size_of(G.pixels, args), origin, corner)

    group, term = index // (G.steps * G.block_k), index % (G.steps * G.block_k)
    tap = term // G.channels
    d = tap // (G.w.taps * G.h.taps) * G.d.dilation
    h = tap // G.w.taps % G.h.taps * G.h.dilation
    w = tap % G.w.taps * G.w.dilation
    offset = OFFSET(args, (zero, d, h, w, group * G.channels + term % G.channels))
    store_entry(term_table, index, G.groups * G.steps * G.block_k, offset, (d, h, w))


@triton.jit
def inside(entries: tl.tuple, pixels: tl.tensor, AXIS: tl.constexpr, A: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Whether each pixel's terms lie inside x along one axis. Where no tap overhangs, the compiler drops the loads."""
    shift = tl.load(entries[1] + (AXIS + 1) * G.groups * G.steps * G.block_k)
    position = tl.load(entries[0] + (AXIS + 1) * pixels) + tl.max_constancy(shift, [1, G.run])
    return inside_input(position, A)


@triton.jit
def gather_by_tables(
    args: tl.tuple,
    extra: tl.tuple,
    pixel: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    G: tl.constexpr,
    LOAD_X: tl.constexpr,
) -> tl.tensor:
    """One step's tile of x, at the sums of its pixels' and terms' offsets. `extra` holds x and the two tables."""
    x, pixel_table, term_table = extra
    term = (step * G.block_k + tl.arange(0, G.block_k))[None, :]
    pixels = size_of(G.pixels, args)
    entries = pixel_table + tl.minimum(pixel, pixels - 1), term_table + group * G.steps * G.block_k + term
    mask = (
        (term < G.taps * G.channels)
        & inside(entries, pixels, 0, G.d, G)
        & inside(entries, pixels, 1, G.h, G)
        & inside(entries, pixels, 2, G.w, G)
    )
    offsets = tl.load(entries[0]) + tl.load(entries[1])
    offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, G.run]), [1, G.run])  # the compiler cannot see these runs
    return tl.load(x + offsets, mask=mask, other=0)


def candidates(group: Group, device: Device) -> list[Candidate]:
    found = fprop.candidates(group, device)
    conv = group.anchor_as(ConvolutionForward)
    if group.prologue_of(conv.x) or conv.x.data_type is not conv.operand_type:
        raise Declined(f"its tables address x as it lies in memory, and {conv.x.name} has to be computed or converted")
    if 4 * max(conv.problem.pixels, conv.problem.C * conv.problem.taps * 128) >= INT32_LIMIT:
        raise Declined("its tables would have more than 2^31 entries")
    best = fprop.best_per_precision(found)
    return [c._replace(microseconds=c.microseconds * 1.1 + LAUNCH_MICROSECONDS) for c in best]


def lower(group: Group, config: Tiles, device: Device, scratch: Scratch) -> list[Launch]:
    conv = group.anchor_as(ConvolutionForward)
    loop = fprop.MainLoop("precomputed_gemm", group, config, device, scratch)
    x, problem = conv.x, conv.problem
    space = image_space(x, problem)
    view = space.view(x.layout)
    # A position in the padding has an offset too, which a term's may bring back inside.
    reach = sum(
        w.padded_size * axis[0].stride for w, axis in zip(problem.windows_3d, view.axes[1:4], strict=True) if axis
    )
    index_type = DataType.INT64 if x.layout.span + reach >= INT32_LIMIT else DataType.INT32
    loop.G = loop.G._replace(run=_run(view, conv, config.block_k))

    writer = HookWriter(Arguments(), space)
    del writer.lines[1:]  # this hook takes no masks
    if index_type is DataType.INT64:
        for name in space.coordinates:
            writer.emit(f"{name} = tl.cast({name}, tl.int64)")
    offset = writer.finish("offset", "args, coords", " + ".join(writer.offsets(x.layout, whole_tile=True).values()))
    terms = problem.groups * loop.G.steps * config.block_k
    tables = [scratch.tensor([4, count], index_type) for count in (problem.pixels, terms)]
    fill = Launch(
        offset_tables_kernel,
        cdiv(max(int(problem.pixels), terms), _TABLE_BLOCK),
        (writer.arguments.collected(), *(Pointer(table, written=True) for table in tables)),
        {"G": loop.G, "BLOCK": _TABLE_BLOCK, "OFFSET": offset, "USE_PDL": device.has_pdl},
        name=kernel_name("offset_tables", group, [_TABLE_BLOCK]),
    )
    return [*loop.before, fill, loop.launch(gather_by_tables, None, tuple(map(Pointer, (x, *tables)))), *loop.after]


def _run(view: Layout, conv: ConvolutionForward, block_k: int) -> int:
    """The elements in the longest vector that stays within one tap, and starts on a multiple of its length."""
    outer = view.factors[:-1] if view.run(4) > 1 else view.factors
    others = [known_divisor(factor.stride) for factor in outer]
    widest = VECTOR_BYTES // conv.x.data_type.size if conv.x.is_aligned else 1
    return math.gcd(widest, view.run(4), conv.problem.group_channels, block_k, *others)


PRECOMPUTED_GEMM = Engine("precomputed_gemm", (ConvolutionForward,), Tiles, candidates, lower, TILE_KNOBS, check_tiles)
