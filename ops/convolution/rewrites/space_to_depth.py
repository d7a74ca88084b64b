"""Space-to-depth: move an image's pixels into its channels, for the first layer of a network.

Each stride x stride patch of the padded image becomes one pixel, and so does each patch of the filter, which leaves a
convolution of stride 1. A row of its taps reads adjacent memory, so a view with overlapping pixels makes them one tap.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...engine.cost import LINE_BYTES
from ...engine.protocol import Declined
from ...gemm.problem import ConvAxis
from ...ir.size import cdiv
from ...ir.tensor import VECTOR_BYTES, Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch
from ...shape.rearrange import Source, fill, rearrange
from ..descriptor import ConvDesc, ConvolutionMode, Window
from ..operations import Convolution, ConvolutionBackwardData, ConvolutionForward
from .rewrite import Rewritten, bare, channels_last_scratch

_MOST_CHANNELS, _MOST_DEPTH = 8, 4096
_COORDINATES: dict[str, Sequence[int]] = {"n": [0], "h": [2], "w": [3], "c": [1]}


class Patches(NamedTuple):
    """How an image or a filter is cut into patches. Along each axis, a patch is an output and its pixels are taps."""

    h: ConvAxis
    w: ConvAxis
    channels: int
    flips: bool = False


@triton.jit
def position(patch: tl.tensor, within: tl.tensor, A: tl.constexpr, FLIPS: tl.constexpr) -> tl.tuple:
    """Where a pixel of a patch lies along one axis of the plain tensor, and whether that exists."""
    at = (patch % A.outputs).to(tl.int32) * A.stride + within % A.stride - A.padding
    return A.size - 1 - at if FLIPS else at, (at >= 0) & (at < A.size)


@triton.jit
def in_the_image(args: tl.tuple, coords: tl.tuple, masks: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Where an element of the space-to-depth tensor lies in the plain one."""
    row, column = coords
    h, h_ok = position(row // P.w.outputs, column // (P.channels * P.w.stride), P.h, P.flips)
    w, w_ok = position(row, column // P.channels, P.w, P.flips)
    c_ok = column < P.h.stride * P.w.stride * P.channels
    return (row // (P.w.outputs * P.h.outputs), h, w, column % P.channels), (masks[0], h_ok, w_ok, c_ok)


@triton.jit
def patch_of(index: tl.tensor, A: tl.constexpr, FLIPS: tl.constexpr) -> tl.tuple:
    """The patch that holds a position along one axis of the plain tensor, and the place within it."""
    at = (index % A.size).to(tl.int32)
    padded = (tl.abs(A.size - 1 - at) if FLIPS else at) + A.padding
    return padded // A.stride, padded % A.stride


@triton.jit
def in_the_patches(args: tl.tuple, coords: tl.tuple, masks: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Where an element of the plain tensor lies in the space-to-depth one."""
    row, column = coords
    h, below = patch_of(row // P.w.size, P.h, P.flips)
    w, beside = patch_of(row, P.w, P.flips)
    c = (below * P.w.stride + beside) * P.channels + column
    return (row // (P.w.size * P.h.size), h, w, c), (masks[0], h < P.h.outputs, w < P.w.outputs, masks[1])


def _filter_axis(window: Window) -> ConvAxis:
    patches = cdiv(window.taps, window.stride)
    return ConvAxis(window.taps, patches, taps=window.stride, stride=window.stride)


def _image_axis(window: Window, filter_axis: ConvAxis) -> ConvAxis:
    patches = window.outputs + filter_axis.outputs - 1
    return ConvAxis(window.size, patches, taps=window.stride, stride=window.stride, padding=window.pre_padding)


def _overlapping(tensor: Tensor, taps: int) -> Tensor:
    """A view of a channels-last tensor in which each pixel also has the channels of the `taps - 1` to its right."""
    count, depth, rows, columns = tensor.dim
    return replace(tensor, dim=(count, depth * taps, rows, columns - taps + 1))


def space_to_depth(group: Group, conv: Convolution, device: Device, scratch: Scratch) -> Rewritten:
    """Rewrite a convolution over few channels as one of stride 1 over many."""
    problem, windows = conv.problem, conv.problem.windows
    if len(windows) != 2 or problem.groups > 1 or problem.C > _MOST_CHANNELS or problem.taps == 1:
        raise Declined(f"it is for 2-D filters with several taps, over at most {_MOST_CHANNELS} channels in one group")
    depth = problem.C * windows[0].stride * windows[1].stride
    if depth > _MOST_DEPTH or any(window.dilation > 1 or window.stride > window.taps for window in windows):
        raise Declined("it takes no dilation, and no stride that is longer than the filter")
    depth += -depth % (VECTOR_BYTES // conv.operand_type.size)
    r, s = map(_filter_axis, windows)
    row_bytes = s.outputs * depth * conv.operand_type.size
    if isinstance(conv, ConvolutionForward) and depth.bit_count() == 1 and row_bytes < LINE_BYTES:
        s = s._replace(outputs=triton.next_power_of_2(s.outputs))  # TMA is slow on rows that end inside its box
    h, w = map(_image_axis, windows, (r, s))

    before: list[Launch] = []
    after: list[Launch] = []

    def deepened(tensor: Tensor, patches: Patches) -> Tensor:
        shape = (tensor.shape[0], depth, patches.h.outputs, patches.w.outputs)
        made = channels_last_scratch(shape, conv, scratch, sums=tensor is conv.output_tensor)
        if tensor is conv.output_tensor:
            source = Source(made, _COORDINATES, in_the_patches, patches)
            after.extend(rearrange(source, group, conv.blend, device, scratch))
        else:
            source = Source(tensor, _COORDINATES, in_the_image, patches, group.prologue_of(tensor))
            before.extend(fill(made, source, device, scratch))
        return made

    x = deepened(conv.x, Patches(h, w, problem.C))
    weights = deepened(conv.w, Patches(r, s, problem.C, conv.desc.flips))
    if not isinstance(conv, ConvolutionBackwardData):  # a dgrad writes x, whose pixels must then not overlap
        x, weights = _overlapping(x, s.outputs), _overlapping(weights, s.outputs)
    desc = ConvDesc(conv.desc.compute_type, ConvolutionMode.CROSS_CORRELATION)
    if after:
        return Rewritten(before, bare(replace(conv, desc=desc, x=x, w=weights, alpha=1.0, beta=0.0), group), after)
    return Rewritten(before, replace(group, anchor=replace(conv, desc=desc, x=x, w=weights), prologue=()))
