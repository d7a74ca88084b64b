"""Merge small groups into wide ones, whose filters are block-diagonal."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...engine.protocol import Declined
from ...ir.size import cdiv
from ...ir.tensor import VECTOR_BYTES, Scratch
from ...passes.group import Group
from ...program.device import Device
from ...shape.rearrange import Source, fill, rearrange
from ..hopper_wgrad.plan import OPERAND_BYTES
from ..operations import Convolution, ConvolutionBackwardFilter
from ..spaces import filter_space
from .rewrite import Rewritten, bare, channels_last_scratch

_WIDTHS = (64, 32, 16)  # of a tile's side, best first
_WIDEST = 192
_ALIGNMENT = VECTOR_BYTES // OPERAND_BYTES  # channels, at which TMA can start a box


class Blocks(NamedTuple):
    """The blocks on the diagonal of a merged filter, each of which is one small group's."""

    taps: int
    channels: int
    """Input channels per small group."""
    filters: int
    """Output channels per small group."""
    merged: int
    """Small groups per wide group."""


@triton.jit
def off_the_diagonal(args: tl.tuple, coords: tl.tuple, masks: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """Where an element of the wide filter lies in the narrow one."""
    row, column = coords
    k = row // B.taps
    on_diagonal = column // B.channels == k // B.filters % B.merged
    return (k, row % B.taps, column % B.channels), (masks[0], masks[1], on_diagonal)


@triton.jit
def on_the_diagonal(args: tl.tuple, coords: tl.tuple, masks: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """Where an element of the narrow filter lies in the wide one."""
    row, column = coords
    k = row // B.taps
    return (k, row % B.taps, k // B.filters % B.merged * B.channels + column), (masks[0], masks[0], masks[1])


def _filling_tiles(counts: Sequence[int], sides: Sequence[int], groups: int) -> int:
    """The fewest groups that together fill the widest tile, or else all of them if they are few enough."""
    for width, count in itertools.product(_WIDTHS, counts):
        if all(count * side % width == 0 for side in sides):
            return count
    return groups if groups in counts else 1


def _with_fewest_tiles(counts: Sequence[int], sides: Sequence[int], groups: int) -> int:
    """For a wgrad, whose tiles may hang over the end of a group."""

    def is_aligned(count: int) -> bool:
        return count == groups or all(count * side % _ALIGNMENT == 0 for side in sides)

    def tiles(count: int) -> int:
        return groups // count * math.prod(cdiv(count * side, _WIDTHS[0]) for side in sides)

    return min(filter(is_aligned, counts[1:]), key=tiles, default=1)


def _groups_to_merge(conv: Convolution) -> int:
    groups, sides = conv.problem.groups, (conv.problem.group_channels, conv.problem.group_filters)
    if groups == 1 or min(sides) == 1 or not any(side % _WIDTHS[0] for side in sides):
        raise Declined("it is for groups that are small, and not depthwise")
    counts = [count for count in range(1, _WIDEST // max(sides) + 1) if groups % count == 0]
    choose = _with_fewest_tiles if isinstance(conv, ConvolutionBackwardFilter) else _filling_tiles
    chosen = choose(counts, sides, groups)
    if chosen == 1:
        raise Declined(f"no number of its groups of {sides[0]} channels and {sides[1]} filters fills a tile better")
    return chosen


def merge_groups(group: Group, conv: Convolution, device: Device, scratch: Scratch) -> Rewritten:
    """Rewrite a convolution with small groups as one with fewer and wider groups."""
    problem = conv.problem
    blocks = Blocks(problem.taps, problem.group_channels, problem.group_filters, _groups_to_merge(conv))
    shape = (problem.K, blocks.merged * blocks.channels, *conv.w.shape[2:])
    coordinates = filter_space(problem).coordinates
    if isinstance(conv, ConvolutionBackwardFilter):
        wide = channels_last_scratch(shape, conv, scratch, sums=True)
        after = rearrange(Source(wide, coordinates, on_the_diagonal, blocks), group, conv.blend, device, scratch)
        return Rewritten((), bare(replace(conv, w=wide, alpha=1.0, beta=0.0), group), after)
    wide = channels_last_scratch(shape, conv, scratch)
    source = Source(conv.w, coordinates, off_the_diagonal, blocks, group.prologue_of(conv.w))
    return Rewritten(fill(wide, source, device, scratch), replace(group, anchor=replace(conv, w=wide)))
