"""Reductions and the pointwise work between them in one launch: softmax, the norms, and whatever is spelled like them.

The kept axes are the rows and the reduced axes the columns. A program owns some rows, and passes over their columns
once per phase: the reductions of one phase may use the results of earlier ones. A last pass stores the outputs. If the
columns fit one tile, the compiler merges the passes, and each element is loaded once.
"""

import math
import types
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import INT32_LIMIT, Arguments, HookWriter, Space, Value, tuple_code, type_code
from ..codegen.language import pdl_wait
from ..codegen.reduce_functions import combine, reduce_along
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Candidate, Declined, Engine, require_triton
from ..engine.tiles import BLOCK_KNOBS, check_block
from ..ir.operation import fits
from ..ir.pointwise import Pointwise
from ..ir.reduce import Reduce
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group, sources
from ..program.device import Device
from ..program.launch import Hook, Launch

_LARGEST_TILE = 16384  # values of 4 bytes, which 16 warps hold in registers
_LOOPING_TILE = 4096
_FEW_RESULTS = 1024
_PASS_MICROSECONDS = 0.4  # the latency of one tile's loads


class Config(NamedTuple):
    block_rows: int
    block_columns: int
    warps: int


class Geometry(NamedTuple):
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    chunks: int
    stored_chunks: int
    """1 if no output varies along the columns."""
    kinds: tuple[tuple[int, ...], ...]
    """Of each phase's reductions."""
    wide: bool


@triton.jit
def chunk_of(row: tl.tensor, chunk: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The coordinates and masks of a tile."""
    column = (tl.cast(chunk, row.dtype) * G.block_columns + tl.arange(0, G.block_columns))[None, :]
    return (row, column), (row < G.rows, column < G.columns)


@triton.jit
def combine_each(totals: tl.tuple, terms: tl.tuple, KINDS: tl.constexpr) -> tl.tuple:
    combined = (combine(totals[0], terms[0], KINDS[0]),)
    for i in tl.static_range(1, len(terms)):
        combined += (combine(totals[i], terms[i], KINDS[i]),)  # type: ignore[assignment]
    return combined


@triton.jit
def run_phase(
    args: tl.tuple, known: tl.tuple, row: tl.tensor, PHASE: tl.constexpr, G: tl.constexpr, TERMS: tl.constexpr
) -> tl.tuple:
    """`known`, and after it the totals of this phase's reductions."""
    coords, masks = chunk_of(row, 0, G)
    totals = TERMS(args, known, coords, masks, PHASE)
    if G.chunks > 1:
        for chunk in range(1, G.chunks):
            coords, masks = chunk_of(row, chunk, G)
            totals = combine_each(totals, TERMS(args, known, coords, masks, PHASE), G.kinds[PHASE])
    for i in tl.static_range(len(totals)):
        known += (reduce_along(totals[i], 1, G.kinds[PHASE][i])[:, None],)
    return known


@triton.jit
def rows_kernel(
    args: tl.tuple, G: tl.constexpr, TERMS: tl.constexpr, RESULTS: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    tile = tl.program_id(0).to(tl.int64 if G.wide else tl.int32)
    row = (tile * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    pdl_wait(USE_PDL)
    known = run_phase(args, (), row, 0, G, TERMS)
    for phase in tl.static_range(1, len(G.kinds)):
        known = run_phase(args, known, row, phase, G, TERMS)
    for chunk in range(G.stored_chunks):
        coords, masks = chunk_of(row, chunk, G)
        RESULTS(args, known, coords, masks)


def phases_of(group: Group) -> list[list[Reduce]]:
    """The reductions, each in the earliest phase at which its terms can be computed."""
    ready: dict[int, int] = {}
    phases: list[list[Reduce]] = []
    for operation in group.epilogue:
        phase = max(ready.get(tensor.id, 0) for tensor in operation.inputs)
        ready[operation.y.id] = phase + isinstance(operation, Reduce)
        if isinstance(operation, Reduce):
            phases += [[] for _ in range(phase + 1 - len(phases))]
            phases[phase].append(operation)
    return phases


def space_of(group: Group) -> Space:
    if not group.reductions:
        raise Declined("the group has no reductions")
    kept, order = group.reductions[0].y.shape, group.full_layouts[0].order
    return Space(group.domain, {"row": [a for a in order if kept[a] > 1], "column": [a for a in order if kept[a] == 1]})


def rows_are_adjacent(group: Group) -> bool:
    """Whether memory runs across the rows, as it does over the channels of a channels-last batch norm."""
    return group.reductions[0].y.shape[group.full_layouts[0].order[-1]] > 1


def terms_of(writer: HookWriter, reduction: Reduce) -> Value:
    return writer.masked(writer.convert(writer.value(reduction.x), reduction.working_type), reduction.identity)


def partials_of(reduction: Reduce, space: Space, slots: int, scratch: Scratch) -> tuple[Tensor, int]:
    """Room for partial results: y's shape, with the slots along one of the reduced axes. And their stride.

    Where there are few results, each has its slots adjacent, so that it can have a program to itself.
    """
    shape = list(reduction.y.shape)
    along = next(axis for axis, extent in enumerate(shape) if extent < space.shape[axis])
    others = [axis for axis in reduction.y.layout.order if axis != along]
    are_few = math.prod(shape) <= min(slots, _FEW_RESULTS)
    shape[along] = slots
    partials = scratch.tensor(shape, reduction.working_type, [*others, along] if are_few else [along, *others])
    return partials, partials.stride[along]


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    rows, columns = space_of(group).extents
    phases, most_rows = phases_of(group), triton.next_power_of_2(rows)
    live = max(sum(reduction.working_type.size // 4 for reduction in phase) for phase in phases)
    line_bytes = (32, 128) if rows_are_adjacent(group) else (0,)
    found = {}
    for least_rows in (min(most_rows, max(1, line // group.narrowest_element)) for line in line_bytes):
        whole = triton.next_power_of_2(columns)
        room = (
            _LARGEST_TILE if least_rows * whole * live <= _LARGEST_TILE else _LOOPING_TILE
        ) // triton.next_power_of_2(min(live, 4))
        block_columns = max(1, min(whole, room // least_rows))
        block_rows = max(
            least_rows, min(1024 // block_columns, triton.next_power_of_2(rows // device.multiprocessors or 1))
        )
        config = Config(block_rows, block_columns, min(16, max(4, block_rows * block_columns // 512)))
        programs, chunks = triton.cdiv(rows, block_rows), triton.cdiv(columns, block_columns)
        passes = len(phases) + (_stored_chunks(group, 2) > 1) if chunks > 1 else 1
        moving = memory_microseconds(group.traffic * (1 + passes) // 2, device) * max(
            1, device.multiprocessors / programs / 2
        )
        waiting = passes * chunks * _PASS_MICROSECONDS * math.ceil(programs / (4 * device.multiprocessors))
        found[config] = Candidate(config, LAUNCH_MICROSECONDS + max(moving, waiting))
    return sorted(found.values(), key=lambda candidate: candidate.microseconds)


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    space, arguments, phases = space_of(group), Arguments(), phases_of(group)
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
    results = computing(group.stored)
    for tensor in group.stored:
        results.store(tensor)

    rows, columns = space.extents
    chunks = triton.cdiv(columns, config.block_columns)
    kinds = tuple(tuple(int(reduction.kind) for reduction in phase) for phase in phases)
    wide = max(rows + config.block_rows, columns + config.block_columns) >= INT32_LIMIT
    constants = {
        "G": Geometry(
            rows, columns, config.block_rows, config.block_columns, chunks, _stored_chunks(group, chunks), kinds, wide
        ),
        "TERMS": Hook("terms", "args, known, coords, masks, PHASE: tl.constexpr", (*branches, "return terms")),
        "RESULTS": results.finish("results", "args, known, coords, masks"),
        "USE_PDL": device.has_pdl,
    }
    return [
        Launch(rows_kernel, triton.cdiv(rows, config.block_rows), (arguments.collected(),), constants, config.warps)
    ]


def finish(operations: Sequence[Pointwise | Reduce], device: Device, scratch: Scratch) -> list[Launch]:
    """Combine partial results, and store what each of the reductions gives."""
    reductions = [operation for operation in operations if isinstance(operation, Reduce)]
    group = Group(None, tuple(operations), tuple(reduction.y for reduction in reductions), reductions[0].x.shape)
    return lower(group, candidates(group, device)[0].config, device, scratch)


def _stored_chunks(group: Group, chunks: int) -> int:
    kept = group.reductions[0].y.shape
    return 1 if all(fits(tensor.shape, kept) for tensor in group.stored) else chunks


def _complete(writer: HookWriter, reduction: Reduce, total: str) -> None:
    if reduction.divisor != 1:
        total = f"divide({total}, constant({float(reduction.divisor)}, {type_code(reduction.working_type)}))"
    value = writer.assign(f"square_root({total})" if reduction.root else total, reduction.working_type)
    writer.define(reduction.y, writer.convert(value, reduction.y.data_type))


ROWS = Engine("rows", (types.NoneType,), candidates, lower, BLOCK_KNOBS, check_block)
