"""The launch that ends a split-K wgrad: it adds the partials in a fixed order, and runs the epilogue."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.hooks import INT32_LIMIT, Arguments
from ..codegen.language import pdl_wait
from ..codegen.names import kernel_name
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..engine.protocol import Declined
from ..fusion.epilogue import lower_epilogue
from ..ir.size import cdiv
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook, Launch, Pointer
from .operations import ConvolutionBackwardFilter
from .spaces import filter_space

MOST_SPLIT_K_BYTES = 32 << 20
_TILE, _MOST_AT_ONCE = 2048, 256


class Constants(NamedTuple):
    """The constexpr `G` of the split-K reduction kernel."""

    size: int
    """The elements of dw, and so of each partial."""
    taps: int
    channels: int
    splits: int
    block_splits: int
    block_size: int


@triton.jit
def reduce_split_k_kernel(
    args: tl.tuple, partials: tl.tensor, G: tl.constexpr, EPILOGUE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Add up one block of dw's elements over all the splits, and run the epilogue on it."""
    element = tl.program_id(0) * G.block_size + tl.arange(0, G.block_size)
    exists = element < G.size
    pdl_wait(USE_PDL)
    acc = tl.zeros((G.block_splits, G.block_size), partials.dtype.element_ty)
    for first in tl.range(0, G.splits, G.block_splits, loop_unroll_factor=2):
        split = first + tl.arange(0, G.block_splits)[:, None]
        acc += tl.load(partials + split * G.size + element[None, :], mask=exists[None, :] & (split < G.splits), other=0)
    coords = (element // (G.taps * G.channels), element // G.channels % G.taps, element % G.channels)
    EPILOGUE(args, (tl.sum(acc, 0),), coords, (exists, exists, exists), ())


def split_bytes(group: Group) -> int:
    """The bytes of one split's partial of dw."""
    conv = group.anchor_as(ConvolutionBackwardFilter)
    return math.prod(conv.w.shape) * conv.operand_type.register_type.size


def check_split_k(group: Group, splits: int) -> None:
    """Decline a split-K factor whose partials have too many elements for 32-bit offsets."""
    if (splits + _MOST_AT_ONCE) * math.prod(group.domain) >= INT32_LIMIT:
        raise Declined("it numbers the elements of its partials in 32 bits")


def split_k_microseconds(group: Group, splits: int, device: Device) -> float:
    """The time to write the partials and add them up. They stay in L2, which is twice as fast as memory."""
    return LAUNCH_MICROSECONDS + memory_microseconds(splits * split_bytes(group), device)


def filter_epilogue(group: Group, arguments: Arguments, device: Device, scratch: Scratch) -> Hook:
    """The hook that finishes dw's sums, whose coordinates are the filter, the tap and the channel."""
    conv = group.anchor_as(ConvolutionBackwardFilter)
    return lower_epilogue(group, arguments, filter_space(conv.problem), (), device, scratch, conv.blend).hook


def reduce_split_k(group: Group, splits: int, device: Device, scratch: Scratch) -> tuple[Tensor, Launch]:
    """A temporary for the partials, as splits x filters x taps x channels, and the launch that reduces it."""
    conv = group.anchor_as(ConvolutionBackwardFilter)
    problem = conv.problem
    size = math.prod(conv.w.shape)
    arguments = Arguments()
    filling = triton.next_power_of_2(cdiv(_TILE * device.multiprocessors, size))  # a program for each SM
    at_once = min(_MOST_AT_ONCE, max(32, filling), 2 ** (splits.bit_length() - 1))
    partials = scratch.tensor([splits, size], conv.operand_type.register_type)
    constants = {
        "G": Constants(size, problem.taps, problem.group_channels, splits, at_once, _TILE // at_once),
        "EPILOGUE": filter_epilogue(group, arguments, device, scratch),
        "USE_PDL": device.has_pdl,
    }
    programs = cdiv(size, _TILE // at_once)
    name = kernel_name("split_k", group, (at_once, _TILE // at_once))
    return partials, Launch(
        reduce_split_k_kernel, programs, (arguments.collected(), Pointer(partials)), constants, name=name
    )
