"""IMPLICIT_GEMM in exact FLOAT, from a copy of w that has its filters adjacent.

Without the tensor cores, neighbouring threads take neighbouring filters from shared memory. In w's own order those
would all lie in one bank.
"""

from ....layouts import DataType
from ...engine.protocol import Candidate, Declined, Engine
from ...engine.tiles import TILE_KNOBS, Tiles, check_tiles
from ...gemm.copies import channels_last, repack_microseconds
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch
from ..operations import ConvolutionForward
from . import fprop, implicit_gemm

_SHARE_OF_THE_TIME = 0.6  # of the same kernel's on w in its own order
_FEWEST_FILTERS = 16


def _filters_last(conv: ConvolutionForward, uid: int) -> Tensor:
    return channels_last(conv.w, conv.problem.filter_axes, conv.operand_type, uid)


def candidates(group: Group, device: Device) -> list[Candidate]:
    conv = group.anchor_as(ConvolutionForward)
    if conv.operand_type is not DataType.FLOAT or conv.problem.group_filters < _FEWEST_FILTERS:
        raise Declined(f"it is for FLOAT, with at least {_FEWEST_FILTERS} filters in a group")
    copying = repack_microseconds(conv.w, _filters_last(conv, -1), device)
    exact = (c for c in fprop.candidates(group, device) if not c.config.tf32)
    return [c._replace(microseconds=copying + _SHARE_OF_THE_TIME * c.microseconds) for c in exact]


def lower(group: Group, config: Tiles, device: Device, scratch: Scratch) -> list[Launch]:
    weights = _filters_last(group.anchor_as(ConvolutionForward), scratch.new_id())
    return implicit_gemm.launches_of(fprop.MainLoop("exact_gemm", group, config, device, scratch, weights), group)


EXACT_GEMM = Engine("exact_gemm", (ConvolutionForward,), Tiles, candidates, lower, TILE_KNOBS, check_tiles)
