"""What the Hopper kernel's roles must agree on: the buffers between them, and each tile's place and steps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...hopper.pipeline import Pipeline, make_pipeline
from .plan import CONSUMER_ROWS, KEY_STAGES, KeyBlocks

ROWS, STAGES = gl.constexpr(CONSUMER_ROWS), gl.constexpr(KEY_STAGES)


class Ring(NamedTuple):
    """The stages of one operand, and their barriers."""

    stages: gl.shared_memory_descriptor
    pipeline: Pipeline


class Operands(NamedTuple):
    q: Ring
    """It has one stage for each consumer, which is filled once for each tile."""
    k: Ring
    v: Ring


class Tile(NamedTuple):
    """A program's queries, by their sample, head and first row, and the blocks of keys that they see."""

    sample: gl.tensor
    head: gl.tensor
    row: gl.tensor
    blocks: KeyBlocks


@gluon.jit
def make_ring(source: tma.tensor_descriptor, COUNT: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    stages = gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)
    return Ring(stages, make_pipeline(COUNT, CONSUMERS))


@gluon.jit
def tile_of(number: gl.tensor, table: gl.tensor, G: gl.constexpr, P: gl.constexpr) -> Tile:
    TILES: gl.constexpr = (G.queries + G.block_m - 1) // G.block_m
    if P.blocks is None:
        entry = table + number % TILES * 4
        blocks = KeyBlocks(gl.load(entry), gl.load(entry + 1), gl.load(entry + 2), gl.load(entry + 3))
    else:
        B: gl.constexpr = P.blocks
        blocks = KeyBlocks(gl.to_tensor(B.last), gl.to_tensor(B.masked), gl.to_tensor(B.clear), gl.to_tensor(B.steps))
    return Tile(number // TILES // G.heads, number // TILES % G.heads, number % TILES * G.block_m, blocks)
