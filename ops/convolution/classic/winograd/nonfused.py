"""WINOGRAD_NONFUSED: transform x and w into the workspace, multiply them as a batch of matrices, and transform back."""

from dataclasses import replace
from typing import NamedTuple

from ....engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ....engine.notes import NumericalNote
from ....engine.protocol import Candidate, Declined, Engine, require_triton
from ....engine.tiles import TILE_KNOBS, Tiles, check_tiles, tile_candidates
from ....ir.tensor import Scratch, Tensor
from ....matmul import engine as matmul
from ....matmul.operation import MatMul, MatMulDesc
from ....passes.group import Group
from ....program.device import Device
from ....program.launch import Launch
from ...operations import ConvolutionForward
from .matrices import LARGEST_TILE, require_dense_floats
from .transform import Domain

_TILE_NOTES = {4: NumericalNote.WINOGRAD_TILE_4x4, 6: NumericalNote.WINOGRAD_TILE_6x6}


class Config(NamedTuple):
    """The knobs of the non-fused Winograd engine: those of its matmul, and the size of Winograd's tile."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tile: int
    """The most inputs along one axis of a tile."""


def _domain(group: Group, tile: int, device: Device, scratch: Scratch) -> Domain:
    """The Winograd domain for tiles of at most `tile` inputs a side. It is planar if x is stored by planes."""
    conv = group.anchor_as(ConvolutionForward)
    outputs = [1 if window.taps == 1 else tile + 1 - window.taps for window in conv.problem.windows_3d[1:]]
    planar = conv.x.layout.run(len(conv.x.shape) - 1) > 1 and conv.x.layout.run(conv.problem.channel_axes[-1]) == 1
    return Domain(group, outputs, device, scratch, planar)


def _transposed(tensor: Tensor) -> Tensor:
    dim, stride = ((*axes[:2], axes[3], axes[2]) for axes in (tensor.dim, tensor.stride))
    return replace(tensor, dim=dim, stride=stride)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    conv = group.anchor_as(ConvolutionForward)
    require_dense_floats(conv)
    problem, operands = conv.problem, conv.operand_type
    # The larger tile's transforms multiply rounding errors some twentyfold, which 16 bits cannot afford.
    largest = LARGEST_TILE if operands.size > 2 else 4
    longest = max(window.taps for window in problem.windows)
    if not 1 < longest < largest:
        raise Declined(f"it takes filters of 2 to {largest - 1} taps along an axis for {operands}, not {longest}")
    found = []
    for tile in (size for size in _TILE_NOTES if longest < size <= largest):
        domain = _domain(group, tile, device, Scratch())
        traffic = (
            domain.positions * domain.tiles * (problem.C * operands.size + problem.K * operands.register_type.size)
        )
        shape = (domain.tiles, problem.group_filters, problem.group_channels)
        shape = (shape[1], shape[0], shape[2]) if domain.planar else shape
        tilings = tile_candidates(shape, domain.positions * problem.groups, operands, traffic, device)
        for tiling in [c for c in tilings if not c.config.tf32][:2]:
            cost = tiling.microseconds + 3 * LAUNCH_MICROSECONDS + memory_microseconds(group.traffic + traffic, device)
            notes = tiling.notes | {NumericalNote.WINOGRAD, _TILE_NOTES[tile]}
            found.append(Candidate(Config._make([*tiling.config[:5], tile]), cost, notes))
    return found


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    domain = _domain(group, config.tile, device, scratch)
    operands = domain.conv.operand_type
    # Without the tensor cores, the right operand needs its columns adjacent, or shared memory's banks conflict.
    filters, transform_w = domain.filters(last=operands.size > 2)
    inputs, transform_x = domain.inputs()
    products = domain.by_tile(filters.shape[3], operands.register_type)
    a, b, c = map(_transposed, (filters, inputs, products)) if domain.planar else (inputs, filters, products)
    multiplying = Group(MatMul(MatMulDesc(operands.register_type), a, b, c), (), (c,), c.shape)
    return [
        transform_w,
        transform_x,
        *matmul.lower(multiplying, Tiles(*config[:5]), device, scratch, method="winograd"),
        *domain.outputs(products),
    ]


WINOGRAD_NONFUSED = Engine(
    "winograd_nonfused", (ConvolutionForward,), Config, candidates, lower, TILE_KNOBS, check_tiles
)
