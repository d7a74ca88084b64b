"""Reductions and the pointwise work between them in one launch: softmax, the norms, and whatever is spelled like them.

The kept axes are the rows and the reduced axes the columns. A program owns some rows, and passes over their columns
once per phase: the reductions of one phase may use the results of earlier ones. A last pass stores the outputs. If the
columns fit one tile, the compiler merges the passes, and each element is loaded once.

Such short rows can also be reduced the other way in the same launch, as the gradients of a layer norm's gain and bias
are. Each program then visits many tiles, and keeps running totals of the columns.
"""

import math
import types
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import (
    INT32_LIMIT,
    Arguments,
    HookWriter,
    Space,
    size_code,
    tuple_code,
    type_code,
)
from ..codegen.language import pdl_wait, size_of
from ..codegen.names import kernel_name
from ..codegen.reduce_functions import combine, reduce_along
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Declined, Engine, require_triton
from ..engine.tiles import BLOCK_KNOBS, check_block
from ..ir.operation import fits
from ..ir.pointwise import Pointwise
from ..ir.reduce import Reduce
from ..ir.size import SizeFormula, cdiv, formula_of
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group, sources
from ..program.device import Device
from ..program.launch import Hook, Launch
from .partials import Band, added_to_totals, running_totals, terms_of

_LARGEST_TILE = 16384  # values of 4 bytes, which 16 warps hold in registers
_LOOPING_TILE = 4096
_PIPELINED_BYTES = 16384  # of one tile's loads
_WARP_ROWS = 256
_RESIDENT_WARPS = 16  # of an SM, where programs visit many tiles
_PASS_MICROSECONDS = 0.4  # the latency of one tile's loads
_STORING_MICROSECONDS = 1.5  # more for a tile of adjacent rows in the last pass, which does not load ahead


class Config(NamedTuple):
    """The knobs of the rows engine: a tile in elements, and the warps that share it."""

    block_rows: int
    block_columns: int
    warps: int


class Constants(NamedTuple):
    """The constexpr `G` of the rows kernel."""

    rows: SizeFormula
    columns: SizeFormula
    block_rows: int
    block_columns: int
    has_chunks: bool
    """Whether it may take several tiles to cover the columns."""
    stores_chunks: bool
    """Whether the last pass visits each of those, since an output varies along the columns."""
    kinds: tuple[tuple[int, ...], ...]
    """The `ReduceKind` of each reduction, by phase."""
    wide: bool
    """Whether coordinates need 64 bits."""
    stages: int
    """The depth of the pipeline that loads a row's chunks, or a share's tiles."""
    shares: int
    """The programs among which the tiles are dealt, or 0 if each tile has its own."""


@triton.jit
def chunk_of(args: tl.tuple, row: tl.tensor, chunk: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The coordinates and masks of the tile at these rows and this chunk of the columns."""
    column = (tl.cast(chunk, row.dtype) * G.block_columns + tl.arange(0, G.block_columns))[None, :]
    return (row, column), (row < size_of(G.rows, args, G.wide), column < size_of(G.columns, args, G.wide))


@triton.jit
def chunk_count(args: tl.tuple, G: tl.constexpr) -> tl.tensor:
    """The tiles that cover the columns."""
    return tl.cdiv(size_of(G.columns, args, G.wide), G.block_columns)


@triton.jit
def combine_each(totals: tl.tuple, terms: tl.tuple, KINDS: tl.constexpr) -> tl.tuple:
    """Each of a phase's running totals, combined with its next terms."""
    combined = (combine(totals[0], terms[0], KINDS[0]),)
    for i in tl.static_range(1, len(terms)):
        combined += (combine(totals[i], terms[i], KINDS[i]),)  # type: ignore[assignment]
    return combined


@triton.jit
def run_phase(
    args: tl.tuple, known: tl.tuple, row: tl.tensor, PHASE: tl.constexpr, G: tl.constexpr, TERMS: tl.constexpr
) -> tl.tuple:
    """Pass over the columns once, and return `known` with the totals of this phase's reductions appended."""
    coords, masks = chunk_of(args, row, 0, G)
    totals = TERMS(args, known, coords, masks, PHASE)
    if G.has_chunks:
        for chunk in tl.range(1, chunk_count(args, G), num_stages=G.stages):
            coords, masks = chunk_of(args, row, chunk, G)
            totals = combine_each(totals, TERMS(args, known, coords, masks, PHASE), G.kinds[PHASE])
    for i in tl.static_range(len(totals)):
        known += (reduce_along(totals[i], 1, G.kinds[PHASE][i])[:, None],)
    return known


@triton.jit
def run_tile(
    args: tl.tuple, tile: tl.tensor, totals: tl.tuple, G: tl.constexpr, TERMS: tl.constexpr, RESULTS: tl.constexpr
) -> tl.tuple:
    """Reduce one tile of rows phase by phase, and then store the outputs and add to the columns' totals."""
    row = (tl.cast(tile, tl.int64 if G.wide else tl.int32) * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    known = run_phase(args, (), row, 0, G, TERMS)
    for phase in tl.static_range(1, len(G.kinds)):
        known = run_phase(args, known, row, phase, G, TERMS)
    for chunk in range(chunk_count(args, G) if G.stores_chunks else 1):
        coords, masks = chunk_of(args, row, chunk, G)
        totals = RESULTS(args, known, coords, masks, totals)
    return totals


@triton.jit
def rows_kernel(
    args: tl.tuple,
    G: tl.constexpr,
    TERMS: tl.constexpr,
    START: tl.constexpr,
    RESULTS: tl.constexpr,
    END: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Run one tile of rows, or one share of the tiles."""
    program = tl.program_id(0).to(tl.int64 if G.wide else tl.int32)
    totals = START((G.block_rows, G.block_columns))
    pdl_wait(USE_PDL)
    if G.shares:
        tiles = tl.cdiv(size_of(G.rows, args, G.wide), G.block_rows)
        for tile in tl.range(program, tiles, G.shares, num_stages=G.stages):
            totals = run_tile(args, tile, totals, G, TERMS, RESULTS)
        coords, masks = chunk_of(args, tl.zeros((G.block_rows, 1), program.dtype), 0, G)
        END(args, totals, coords, masks, (program, 0))
    else:
        run_tile(args, program, totals, G, TERMS, RESULTS)


def column_reductions(group: Group) -> list[Reduce]:
    """Those that keep the axes that the group's first one reduces. Nothing in the group reads their results."""
    return [reduction for reduction in group.reductions if reduction.y.shape != group.reductions[0].y.shape]


def phases_of(group: Group) -> list[list[Reduce]]:
    """The reductions of the rows, each in the earliest phase at which its terms can be computed."""
    ready: dict[int, int] = {}
    phases: list[list[Reduce]] = []
    for operation in (operation for operation in group.epilogue if operation not in column_reductions(group)):
        phase = max(ready.get(tensor.id, 0) for tensor in operation.inputs)
        if isinstance(operation, Reduce):
            while len(phases) <= phase:
                phases.append([])
            phases[phase].append(operation)
            ready[operation.y.id] = phase + 1
        else:
            ready[operation.y.id] = phase
    return phases


def space_of(group: Group) -> Space:
    """The group's kept axes as "row" and its reduced axes as "column". Declines a group without reductions."""
    if not group.reductions:
        raise Declined("the group has no reductions")
    kept = group.reductions[0].y.shape
    order = group.full_layouts[0].order
    return Space(group.domain, {"row": [a for a in order if kept[a] > 1], "column": [a for a in order if kept[a] == 1]})


def rows_are_adjacent(group: Group) -> bool:
    """Whether memory runs across the rows, as it does over the channels of a channels-last batch norm."""
    return group.reductions[0].y.shape[group.full_layouts[0].order[-1]] > 1


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    rows, columns = space_of(group).extents
    phases = phases_of(group)
    live = max(sum(reduction.working_type.size // 4 for reduction in phase) for phase in phases)
    found = {}
    if column_reductions(group):
        config = _fit(rows, columns, 1, 1, device)
        return [Candidate(config, 2 * LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device))]
    for line_bytes in (32, 128) if rows_are_adjacent(group) else (0,):
        least_rows = min(triton.next_power_of_2(rows), max(1, line_bytes // group.narrowest_element))
        config = _fit(rows, columns, least_rows, live, device)
        found[config] = Candidate(config, _microseconds(group, config, len(phases), device))
    if _suits_single_warps(group, len(phases)):
        config = Config(_WARP_ROWS, 4 if columns <= 64 else 8, warps=1)
        found = {config: Candidate(config, LAUNCH_MICROSECONDS + memory_microseconds(group.traffic, device))} | found
    return sorted(found.values(), key=lambda candidate: candidate.microseconds)


def check(group: Group, config: Config, device: Device) -> None:
    check_block(group, config, device)
    if column_reductions(group) and config.block_columns < space_of(group).extents[1]:
        raise Declined("it reduces the columns too, so a tile must hold whole rows")


def _suits_single_warps(group: Group, phases: int) -> bool:
    """Whether there are many short rows side by side, as in pooling a small image. Each thread then sums its own."""
    rows, columns = space_of(group).extents
    is_one_pass = phases == 1 and len(group.reductions) == 1 and not _stores_along_columns(group)
    return is_one_pass and rows_are_adjacent(group) and columns <= _WARP_ROWS and rows >= 64 * _WARP_ROWS


def _fit(rows: int, columns: int, least_rows: int, live: int, device: Device) -> Config:
    """A tile that holds whole rows if they fit the registers, where each element takes `live` of them."""
    whole = triton.next_power_of_2(columns)
    room = _LARGEST_TILE if least_rows * whole * live <= _LARGEST_TILE else _LOOPING_TILE
    room //= triton.next_power_of_2(min(live, 4))
    block_columns = max(1, min(whole, room // least_rows))
    rows_per_sm = triton.next_power_of_2(max(1, rows // device.multiprocessors))
    block_rows = max(least_rows, min(1024 // block_columns, rows_per_sm))
    # Where rows are adjacent, a column's sum crosses warps, and for a row that fits the tile that is most of the work.
    per_warp = 1024 if least_rows > 1 and block_columns == whole else 512
    return Config(block_rows, block_columns, min(16, max(4, block_rows * block_columns // per_warp)))


def _stages(group: Group, config: Config) -> int:
    """A tile of adjacent rows has few columns, so a long loop of them waits for memory unless it loads ahead.

    So does a loop over tiles.
    """
    element_bytes = sum(tensor.data_type.size for tensor in group.inputs if tensor.shape == group.domain)
    fits = config.block_rows * config.block_columns * element_bytes <= _PIPELINED_BYTES
    return 3 if fits and (rows_are_adjacent(group) or column_reductions(group)) else 1


def _microseconds(group: Group, config: Config, phases: int, device: Device) -> float:
    rows, columns = space_of(group).extents
    programs, chunks = cdiv(rows, config.block_rows), cdiv(columns, config.block_columns)
    if chunks == 1:
        passes = 1
    elif _stores_along_columns(group):
        passes = phases + 1
    else:
        passes = phases
    idling = max(1, device.multiprocessors / programs / 2)  # half the SMs are enough to saturate memory
    moving = memory_microseconds(group.traffic * (1 + passes) // 2, device) * idling
    latency = passes * _PASS_MICROSECONDS
    if passes > phases and rows_are_adjacent(group):
        latency += _STORING_MICROSECONDS
    waiting = chunks * latency * math.ceil(programs / (4 * device.multiprocessors))
    return LAUNCH_MICROSECONDS + max(moving, waiting)


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    space = space_of(group)
    if config.block_rows > 1 and not rows_are_adjacent(group):
        space = space.tiled_along("column", config.block_columns, config.warps)
    arguments = Arguments()
    phases = phases_of(group)
    reductions = [reduction for phase in phases for reduction in phase]

    def computing(tensors: Sequence[Tensor]) -> HookWriter:
        writer = HookWriter(arguments, space)
        for operation in sources(group.epilogue, tensors):
            if isinstance(operation, Reduce):
                _complete(writer, operation, f"known[{reductions.index(operation)}]")
            else:
                writer.apply(operation)
        return writer

    branches = []
    for number, phase in enumerate(phases):
        writer = computing([reduction.x for reduction in phase])
        writer.emit(f"terms = {tuple_code([terms_of(writer, reduction).code for reduction in phase])}")
        branches += [f"if PHASE == {number}:", *(f"    {line}" for line in writer.lines)]

    rows, columns = space.extents
    has_chunks = columns > config.block_columns
    stores_chunks = has_chunks and _stores_along_columns(group)
    across = [reduction for reduction in column_reductions(group) if reduction.y in group.stored]
    outputs = [tensor for tensor in group.stored if all(tensor != reduction.y for reduction in across)]
    results = computing([*outputs, *(reduction.x for reduction in across)])
    added = added_to_totals(results, across)
    for tensor in outputs:
        is_one_per_row = tensor.shape == reductions[0].y.shape and rows > 1
        results.store(tensor, whole_tile=stores_chunks or not is_one_per_row)

    tiles = cdiv(rows, config.block_rows)
    shares = int(min(tiles, _RESIDENT_WARPS // config.warps * device.multiprocessors)) if across else 0
    totals = running_totals(across, arguments, space, [Band(["row"], 0, shares), Band(["column"], 1, 1)], scratch)
    kinds = tuple(tuple(int(reduction.kind) for reduction in phase) for phase in phases)
    wide = max(rows + (4 * shares + 1) * config.block_rows, columns + config.block_columns) >= INT32_LIMIT
    tile, stages = (config.block_rows, config.block_columns), _stages(group, config)
    G = Constants(formula_of(rows), formula_of(columns), *tile, has_chunks, stores_chunks, kinds, wide, stages, shares)
    constants = {
        "G": G,
        "TERMS": Hook("terms", "args, known, coords, masks, PHASE: tl.constexpr", (*branches, "return terms")),
        "START": totals.start,
        "RESULTS": results.finish("results", "args, known, coords, masks, totals", added),
        "END": totals.end,
        "USE_PDL": device.has_pdl,
    }
    name = kernel_name("rows", group, tile)
    main = Launch(rows_kernel, shares or tiles, (arguments.collected(),), constants, config.warps, name=name)
    return [main, *finish_each(totals.unfinished, device, scratch)]


def finish(operations: Sequence[Pointwise | Reduce], device: Device, scratch: Scratch) -> list[Launch]:
    """The launch that combines partials, and stores the result of each reduction among these operations.

    With dependent launch, its programs crowd onto the first SMs that fall idle. With more warps each, fewer fit there.
    """
    reductions = [operation for operation in operations if isinstance(operation, Reduce)]
    group = Group(None, tuple(operations), tuple(reduction.y for reduction in reductions), reductions[0].x.shape)
    config = candidates(group, device)[0].config
    if cdiv(space_of(group).extents[0], config.block_rows) <= 4 * device.multiprocessors:
        config = config._replace(warps=max(config.warps, min(16, config.block_rows * config.block_columns // 128)))
    return lower(group, config, device, scratch)


def finish_each(unfinished: Sequence[Reduce], device: Device, scratch: Scratch) -> list[Launch]:
    """The launches that combine these reductions' partials. Those with results of one shape share a launch."""
    alike: dict[tuple[int, ...], list[Reduce]] = {}
    for reduction in unfinished:
        alike.setdefault(reduction.y.shape, []).append(reduction)
    return [launch for reductions in alike.values() for launch in finish(reductions, device, scratch)]


def _stores_along_columns(group: Group) -> bool:
    kept = group.reductions[0].y.shape
    return not all(fits(tensor.shape, kept) for tensor in group.stored)


def _complete(writer: HookWriter, reduction: Reduce, total: str) -> None:
    """Define a reduction's result from its total: divided, rooted and rounded as it asks."""
    if reduction.divisor != 1:
        divisor = f"tl.cast({size_code(reduction.divisor)}, {type_code(reduction.working_type)})"
        if reduction.term_scale != 1:
            divisor += f" * {reduction.term_scale}"
        total = f"divide({total}, {divisor})"
    value = writer.assign(f"square_root({total})" if reduction.root else total, reduction.working_type)
    writer.define(reduction.y, writer.convert(value, reduction.y.data_type))


ROWS = Engine("rows", (types.NoneType,), Config, candidates, lower, BLOCK_KNOBS, check)
