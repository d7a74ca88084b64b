"""The launch that ends a split filter gradient: it adds the parts in a fixed order, and runs the epilogue."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import INT32_LIMIT, Arguments
from ..codegen.language import pdl_wait
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Declined
from ..fusion.epilogue import lower_epilogue
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Launch, Pointer
from .operations import ConvolutionBackwardFilter
from .spaces import filter_space

MOST_SPLIT_K_BYTES = 32 << 20
_TILE, _MOST_AT_ONCE = 2048, 256


class Geometry(NamedTuple):
    size: int
    taps: int
    channels: int
    splits: int
    block_splits: int
    block_size: int


@triton.jit
def reduce_split_k_kernel(
    args: tl.tuple, parts: tl.tensor, G: tl.constexpr, EPILOGUE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    element = tl.program_id(0) * G.block_size + tl.arange(0, G.block_size)
    exists = element < G.size
    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_splits, G.block_size), parts.dtype.element_ty)
    for first in tl.range(0, G.splits, G.block_splits, loop_unroll_factor=2):
        split = first + tl.arange(0, G.block_splits)[:, None]
        acc += tl.load(parts + split * G.size + element[None, :], mask=exists[None, :] & (split < G.splits), other=0)
    coords = (element // (G.taps * G.channels), element // G.channels % G.taps, element % G.channels)
    EPILOGUE(args, (tl.sum(acc, 0),), coords, (exists, exists, exists), ())


def split_bytes(group: Group) -> int:
    conv = group.anchor_as(ConvolutionBackwardFilter)
    return math.prod(conv.w.shape) * conv.operand_type.register_type.size


def check_split_k(group: Group, splits: int) -> None:
    if (splits + _MOST_AT_ONCE) * math.prod(group.domain) >= INT32_LIMIT:
        raise Declined("it numbers the elements of its parts in 32 bits")


def split_k_microseconds(group: Group, splits: int, device: Device) -> float:
    """To write them and to add them up. They stay in the cache, which is twice as fast as memory."""
    return LAUNCH_MICROSECONDS + memory_microseconds(splits * split_bytes(group), device)


def reduce_split_k(group: Group, splits: int, device: Device, scratch: Scratch) -> tuple[Tensor, Launch]:
    """The parts, as splits x filters x taps x channels, and the launch."""
    conv, arguments = group.anchor_as(ConvolutionBackwardFilter), Arguments()
    problem, size = conv.problem, math.prod(conv.w.shape)
    filling = triton.next_power_of_2(triton.cdiv(_TILE * device.multiprocessors, size))  # with that many programs
    at_once = min(_MOST_AT_ONCE, max(32, filling), 2 ** (splits.bit_length() - 1))
    parts = scratch.tensor([splits, size], conv.operand_type.register_type)
    constants = {
        "G": Geometry(size, problem.taps, problem.group_channels, splits, at_once, _TILE // at_once),
        "EPILOGUE": lower_epilogue(group, arguments, filter_space(problem), (), device, scratch, conv.blend).hook,
        "USE_PDL": device.has_pdl,
    }
    programs = triton.cdiv(size, _TILE // at_once)
    return parts, Launch(reduce_split_k_kernel, programs, (arguments.collected(), Pointer(parts)), constants)
