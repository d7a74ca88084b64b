"""Reduce an image's pixels into its channels, for the first layer of a network.

Each stride x stride patch of the padded image becomes one pixel, and so does each patch of the filter, which leaves a
convolution of stride 1. A row of its taps reads adjacent memory, so a view with overlapping pixels makes them one tap.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...engine.protocol import Declined
from ...ir.tensor import VECTOR_BYTES, Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch
from ..descriptor import ConvDesc, ConvolutionMode
from ..operations import Convolution, ConvolutionBackwardData
from .rearrange import Source, fill, rearrange
from .rewrite import Rewritten, bare, channels_last_scratch

_MOST_CHANNELS, _MOST_DEPTH = 8, 256
_COORDINATES: dict[str, Sequence[int]] = {"n": [0], "h": [2], "w": [3], "c": [1]}


class Side(NamedTuple):
    size: int
    patches: int
    stride: int
    padding: int = 0
    flips: bool = False


class Patches(NamedTuple):
    h: Side
    w: Side
    channels: int


@triton.jit
def position(patch: tl.tensor, within: tl.tensor, S: tl.constexpr) -> tl.tuple:
    at = (patch % S.patches).to(tl.int32) * S.stride + within % S.stride - S.padding
    return S.size - 1 - at if S.flips else at, (at >= 0) & (at < S.size)


@triton.jit
def in_the_image(row: tl.tensor, column: tl.tensor, masks: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Where an element of the folded tensor lies in the plain one."""
    h, h_ok = position(row // P.w.patches, column // (P.channels * P.w.stride), P.h)
    w, w_ok = position(row, column // P.channels, P.w)
    c_ok = column < P.h.stride * P.w.stride * P.channels
    return (row // (P.w.patches * P.h.patches), h, w, column % P.channels), (masks[0], h_ok, w_ok, c_ok)


@triton.jit
def patch_of(index: tl.tensor, S: tl.constexpr) -> tl.tuple:
    at = (index % S.size).to(tl.int32)
    padded = (tl.abs(S.size - 1 - at) if S.flips else at) + S.padding
    return padded // S.stride, padded % S.stride


@triton.jit
def in_the_patches(row: tl.tensor, column: tl.tensor, masks: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """And the other way round."""
    h, below = patch_of(row // P.w.size, P.h)
    w, beside = patch_of(row, P.w)
    c = (below * P.w.stride + beside) * P.channels + column
    return (row // (P.w.size * P.h.size), h, w, c), (masks[0], h < P.h.patches, w < P.w.patches, masks[1])


def _overlapping(folded: Tensor, taps: int) -> Tensor:
    """Each pixel with the channels of those to its right."""
    count, depth, rows, columns = folded.dim
    return replace(folded, dim=(count, depth * taps, rows, columns - taps + 1))


def space_to_depth(group: Group, conv: Convolution, device: Device, scratch: Scratch) -> Rewritten:
    problem, windows = conv.problem, conv.problem.windows
    if len(windows) != 2 or problem.groups > 1 or problem.C > _MOST_CHANNELS or problem.taps == 1:
        raise Declined(f"it is for 2-D filters with several taps, over at most {_MOST_CHANNELS} channels in one group")
    depth = problem.C * windows[0].stride * windows[1].stride
    if depth > _MOST_DEPTH or any(window.dilation > 1 or window.stride > window.taps for window in windows):
        raise Declined("it takes no dilation, and no stride that is longer than the filter")
    depth += -depth % (VECTOR_BYTES // conv.operand_type.size)
    r, s = (Side(w.taps, triton.cdiv(w.taps, w.stride), w.stride, flips=conv.desc.flips) for w in windows)
    h, w = (Side(w.size, w.outputs + triton.cdiv(w.taps, w.stride) - 1, w.stride, w.pre_padding) for w in windows)

    before: list[Launch] = []
    after: list[Launch] = []

    def folded(tensor: Tensor, patches: Patches) -> Tensor:
        shape = (tensor.shape[0], depth, patches.h.patches, patches.w.patches)
        made = channels_last_scratch(shape, conv, scratch, sums=tensor is conv.output_tensor)
        if tensor is conv.output_tensor:
            source = Source(made, _COORDINATES, in_the_patches, patches)
            after.extend(rearrange(source, group, conv.blend, device, scratch))
        else:
            source = Source(tensor, _COORDINATES, in_the_image, patches, group.prologue_of(tensor))
            before.extend(fill(made, source, device, scratch))
        return made

    x, weights = folded(conv.x, Patches(h, w, problem.C)), folded(conv.w, Patches(r, s, problem.C))
    if not isinstance(conv, ConvolutionBackwardData):  # whose x is written
        x, weights = _overlapping(x, s.patches), _overlapping(weights, s.patches)
    desc = ConvDesc(conv.desc.compute_type, ConvolutionMode.CROSS_CORRELATION)
    if after:
        return Rewritten(before, bare(replace(conv, desc=desc, x=x, w=weights, alpha=1.0, beta=0.0), group), after)
    return Rewritten(before, replace(group, anchor=replace(conv, desc=desc, x=x, w=weights), prologue=()))
