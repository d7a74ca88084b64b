"""A mean, and the sum of the squared distances from it, in one pass over a tensor that is too long to keep on the chip.

Each program takes a share of the columns, and measures them from a pivot, the mean of its first tile. That is near
enough to their own mean for little to cancel. A second launch moves the shares' squares to the common mean.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import INT32_LIMIT, Arguments, HookWriter, Space, load_hook
from ..codegen.language import pdl_wait, size_of
from ..codegen.names import kernel_name
from ..codegen.pointwise_functions import INFINITY, divide
from ..ir.formula import Formula
from ..ir.pointwise import Pointwise
from ..ir.pointwise_modes import PointwiseMode
from ..ir.reduce import Reduce, ReduceKind
from ..ir.size import SizeFormula, cdiv, formula_of
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group, sources
from ..program.device import Device
from ..program.launch import Launch
from . import rows
from .partials import partials_of

_TILE, _WARPS = 2048, 4
_RESIDENT = 4  # programs per SM


class Moments(NamedTuple):
    """The two reductions that share a pass: a mean, and the sum of the squared distances from it."""

    mean: Reduce
    squares: Reduce


class Constants(NamedTuple):
    """The constexpr `G` of the moments kernel."""

    rows: SizeFormula
    columns: SizeFormula
    block_rows: int
    block_columns: int
    shares: int
    """The programs among which one row's chunks are dealt. At a small batch, some get none."""
    wide: bool
    """Whether coordinates need 64 bits."""
    term_scale: float
    """The mean's `Reduce.term_scale`."""


@triton.jit
def moments_kernel(
    args: tl.tuple, G: tl.constexpr, LOAD: tl.constexpr, STORE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Store four partials per row and share: the count, the sum, the mean and the squared distances from it."""
    program = tl.program_id(0).to(tl.int64 if G.wide else tl.int32)
    row_tiles = tl.cdiv(size_of(G.rows, args, G.wide), G.block_rows)
    share = program // row_tiles
    row = (program % row_tiles * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    pdl_wait(USE_PDL)
    coords, masks = rows.chunk_of(args, row, share, G)
    first = LOAD(args, coords, masks)
    pivot = divide(tl.sum(first * G.term_scale, 1), tl.sum(masks[1].to(first.dtype), 1) * G.term_scale)[:, None]
    pivot = tl.where(tl.abs(pivot) < INFINITY, pivot, 0)
    total, distances, squares = tl.zeros_like(first), tl.zeros_like(first), tl.zeros_like(first)
    count = program * 0
    for chunk in tl.range(share, rows.chunk_count(args, G), G.shares, num_stages=4):
        coords, masks = rows.chunk_of(args, row, chunk, G)
        x = LOAD(args, coords, masks)
        distance = tl.where(masks[1], x - pivot, 0)
        total += x * G.term_scale
        distances += distance
        squares += distance * distance
        count += tl.minimum(size_of(G.columns, args, G.wide) - chunk * G.block_columns, G.block_columns).to(count.dtype)
    terms = count.to(first.dtype)
    off = tl.sum(distances, 1)[:, None]
    spread = tl.sum(squares, 1)[:, None]
    mean_off = divide(off, tl.maximum(terms, 1))
    spread = tl.where(spread < INFINITY, tl.maximum(spread - off * mean_off, 0), spread)
    results = (terms, tl.sum(total, 1)[:, None], pivot + mean_off, spread)
    STORE(args, results, (row, share), (masks[0], share < G.shares))


def moments_in(group: Group) -> Moments | None:
    """The group's mean of some x, with its sum of (x - mean) * (x - mean), if the mean needs no other reduction."""
    made = {operation.y.view_key: operation for operation in group.epilogue}

    def operands(result: Tensor, mode: PointwiseMode, reduction: Reduce) -> list[Tensor]:
        """The inputs of the operation that makes `result`, if it has this mode and rounds as the reduction does."""
        op = made.get(result.view_key)
        if not isinstance(op, Pointwise) or op.desc.mode is not mode or (op.alpha, op.alpha2) != (1, 1):
            return []
        return list(op.inputs) if op.compute_type is op.y.data_type is reduction.working_type else []

    for mean in rows.phases_of(group)[0]:
        if not _is_mean(mean, group.domain):
            continue
        for reduction in group.reductions:
            factors = operands(reduction.x, PointwiseMode.MUL, mean)
            is_square = reduction.kind is ReduceKind.SUM and len({factor.view_key for factor in factors}) == 1
            is_alike = is_square and reduction.working_type is mean.working_type
            if is_alike and operands(factors[0], PointwiseMode.SUB, mean) == [mean.x, mean.y]:
                return Moments(mean, reduction)
    return None


def _is_mean(reduction: Reduce, domain: tuple[int, ...]) -> bool:
    """Whether a reduction averages floats that span the domain, and keeps the result unrounded."""
    count = reduction.x.packed_element_count // reduction.y.packed_element_count
    averages = reduction.kind is ReduceKind.SUM and reduction.divisor == count and not reduction.root
    is_unrounded = reduction.working_type.is_float and reduction.y.data_type is reduction.working_type
    return averages and is_unrounded and reduction.x.shape == domain


def lower(group: Group, moments: Moments, block_rows: int, device: Device, scratch: Scratch) -> list[Launch]:
    """The launches that compute and store the results of both reductions."""
    mean, squares = moments
    space = rows.space_of(group)
    arguments = Arguments()
    count, columns = space.extents
    block_rows = min(block_rows, _TILE)
    block_columns = _TILE // block_rows
    row_tiles, chunks = cdiv(count, block_rows), cdiv(columns, block_columns)
    shares = int(min(chunks, max(2, _RESIDENT * device.multiprocessors // row_tiles)))
    wide = max(count + block_rows, columns + (4 * shares + 1) * block_columns) >= INT32_LIMIT
    before = [op for op in sources(group.epilogue, [mean.x]) if isinstance(op, Pointwise)]
    load = load_hook("load", arguments, space, mean.x, mean.working_type, before)

    partials = [partials_of(mean, space, shares, scratch)[0] for _ in range(4)]
    writer = HookWriter(arguments, Space(partials[0].shape, space.coordinates))
    writer.take(partials)
    for partial in partials:
        writer.store(partial)
    constants = {
        "G": Constants(
            formula_of(count), formula_of(columns), block_rows, block_columns, shares, wide, mean.term_scale
        ),
        "LOAD": load,
        "STORE": writer.finish("store", "args, given, coords, masks"),
        "USE_PDL": device.has_pdl,
    }
    name = kernel_name("moments", group, (block_rows, block_columns))
    main = Launch(moments_kernel, row_tiles * shares, (arguments.collected(),), constants, _WARPS, name=name)

    formula = Formula(scratch)
    terms, total, centre, spread = (formula.term(partial, partial.data_type) for partial in partials)
    formula.add(replace(mean, x=total.tensor, is_partial=True))
    off = centre - mean.y
    formula.add(replace(squares, x=(spread + terms * off * off).tensor))
    return [main, *rows.finish(formula.operations, device, scratch)]  # type: ignore[arg-type]
