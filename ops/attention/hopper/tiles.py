"""What the roles of a Hopper kernel must agree on: the buffers between them, and each tile's place and steps.

A tile has `block_m` of the kernel's own rows, which are queries or keys. It walks the other ones in blocks of
`block_n`, from the last block that it meets to the first.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...hopper.compat import tma_load
from ...hopper.pipeline import (
    Pipeline,
    PipelineState,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
    state_after,
)
from ...hopper.wgmma import as_matrix
from ..scores import Sample, Span, diagonal_shift, load_sample
from .operands import ADDRESS_UNIT, CONSUMER_ROWS, FAR

ROWS = gl.constexpr(CONSUMER_ROWS)
_FAR, _UNIT = gl.constexpr(FAR), gl.constexpr(ADDRESS_UNIT)
FIRST, SECOND, THIRD = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
"""The consumers."""


class Ring(NamedTuple):
    """The stages of one operand, and their barriers."""

    stages: gl.shared_memory_descriptor
    pipeline: Pipeline


class Blocks(NamedTuple):
    """The steps of a tile. One that meets no row takes one step too, in which all are masked."""

    last: gl.tensor
    """The first row of the block of the first step."""
    masked: gl.tensor
    """The first steps, which reach past the band's later edge or the last row. It is at least 1."""
    clear: gl.tensor
    """The steps before the first that reaches past the band's earlier edge. It may be negative."""
    steps: gl.tensor


class Tile(NamedTuple):
    """A program's own rows, and the blocks that they meet."""

    sample: Sample
    head: gl.tensor
    row: gl.tensor
    own: Span
    other: Span
    shift: gl.tensor
    """The other row on the first own row's diagonal."""
    blocks: Blocks


@gluon.jit
def make_ring(source: tma.tensor_descriptor, COUNT: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    stages = gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)
    return Ring(stages, make_pipeline(COUNT, CONSUMERS))


@gluon.jit
def own_state(ring: Ring, position: gl.tensor, CONSUMER: gl.constexpr, G: gl.constexpr) -> PipelineState:
    """Where a consumer's own rows are, for the tile at this position of the queue. Each has one stage or two."""
    CONSUMERS: gl.constexpr = G.block_m // ROWS
    state = state_after(position, ring.stages.shape[0] // CONSUMERS)
    return PipelineState(state.stage * CONSUMERS + CONSUMER, state.phase)


@gluon.jit
def full_stage(ring: Ring, state: PipelineState) -> gl.shared_memory_descriptor:
    """A stage as a matrix, once it is full."""
    consumer_wait(ring.pipeline, state)
    return stage_matrix(ring, state.stage)


@gluon.jit
def stage_matrix(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return as_matrix(ring.stages.index(stage), ring.stages.shape[-2], ring.stages.shape[-1], False)


@gluon.jit
def origin_of(
    tensor_map: tma.tensor_descriptor,
    PLACE: gl.constexpr,
    span: Span,
    head: gl.tensor,
    row: gl.tensor,
    COLUMN: gl.constexpr = 0,
) -> gl.tuple:
    """The coordinates of a block of rows. A map with five axes leaves out those past the length (`operands.py`)."""
    if len(tensor_map.block_type.shape) == 5:
        sample_units, row_units = tensor_map.shape[0] - (_FAR + 1), (tensor_map.strides[3] // _UNIT).to(gl.int32)
        end = span.places[PLACE] * sample_units + (span.first + span.length) * row_units
        origin = [_FAR, end, head, _FAR - span.length + row, COLUMN]
    else:
        origin = [span.sample, head, row, COLUMN]
    return origin


@gluon.jit
def load_stage(
    source: tma.tensor_descriptor,
    PLACE: gl.constexpr,
    span: Span,
    head: gl.tensor,
    row: gl.tensor,
    ring: Ring,
    state: PipelineState,
) -> None:
    producer_acquire(ring.pipeline, state)
    fill_stage(source, PLACE, span, head, row, ring, state)


@gluon.jit
def fill_stage(
    source: tma.tensor_descriptor,
    PLACE: gl.constexpr,
    span: Span,
    head: gl.tensor,
    row: gl.tensor,
    ring: Ring,
    state: PipelineState,
) -> None:
    """Load a block of rows into a stage that has been acquired."""
    full = producer_commit(ring.pipeline, state, source.block_type.nbytes)
    tma_load(source, origin_of(source, PLACE, span, head, row), full, ring.stages.index(state.stage))


@gluon.jit
def tile_of(
    args: gl.tuple,
    number: gl.tensor,
    tiles: gl.tensor,
    HEADS: gl.constexpr,
    KEYS_DOWN: gl.constexpr,
    G: gl.constexpr,
    SAMPLE: gl.constexpr,
) -> Tile:
    """Each of HEADS heads has this many `tiles`. Their rows are queries, or with KEYS_DOWN keys."""
    BEFORE: gl.constexpr = G.right_reach if KEYS_DOWN else G.left_reach
    AFTER: gl.constexpr = G.left_reach if KEYS_DOWN else G.right_reach
    head = number // tiles
    row, sample = (number - head * tiles) * G.block_m, load_sample(args, head // HEADS, SAMPLE)
    if KEYS_DOWN:
        own, other, shift = sample.keys, sample.queries, -diagonal_shift(sample, G)
    else:
        own, other, shift = sample.queries, sample.keys, diagonal_shift(sample, G)

    first, last = row + shift, gl.minimum(row + G.block_m, own.length) - 1 + shift  # the rows on their diagonals
    start, clear_start = gl.to_tensor(0), gl.to_tensor(0)
    clear_end, end = other.length // G.block_n, gl.maximum(other.length - 1, 0) // G.block_n + 1
    if G.has_lengths:
        end = gl.where(row < own.length, end, 1)
    elif G.few_walked is not None:
        end = gl.to_tensor((G.few_walked + G.block_n - 1) // G.block_n)
    if AFTER is not None:
        end = gl.minimum(end, gl.maximum(last + AFTER, 0) // G.block_n + 1)
        clear_end = gl.minimum(clear_end, gl.maximum(first + AFTER + 1, 0) // G.block_n)
    if BEFORE is not None:
        start = gl.minimum(gl.maximum(first - BEFORE, 0) // G.block_n, end - 1)
        clear_start = (gl.maximum(last - BEFORE, 0) + G.block_n - 1) // G.block_n
    masked = gl.to_tensor(1) if AFTER is None else gl.minimum(gl.maximum(end - clear_end, 1), end - start)
    blocks = Blocks((end - 1) * G.block_n, masked, end - clear_start, end - start)
    return Tile(sample, head % HEADS, row, own, other, shift, blocks)
