"""One spatial axis of a pooling or an interpolation: which inputs each output takes, and with what weights."""

import math
from fractions import Fraction
from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.pointwise_functions import divide
from ..ir.size import cdiv
from .descriptor import PaddingMode, ResampleMode
from .operations import Resample, ResampleBackward

NEAREST = tl.constexpr(ResampleMode.NEAREST.value)
BILINEAR = tl.constexpr(ResampleMode.BILINEAR.value)
BICUBIC = tl.constexpr(ResampleMode.BICUBIC.value)
MAXPOOL = tl.constexpr(ResampleMode.MAXPOOL.value)
EXCLUDING = tl.constexpr(ResampleMode.AVGPOOL_EXCLUDE_PADDING.value)

_FINEST_STEP = 2**30  # the largest denominator of a step that was given as a float


class ResampleAxis(NamedTuple):
    """An axis as the kernel sees it. Interpolation samples output o at the input position (o * step + start) / unit."""

    mode: int
    """NEAREST stands for both nearest modes, which differ in `start`."""
    backward: bool
    averages: bool
    inputs: int = 1
    outputs: int = 1
    visits: int = 1
    """The most sources that one destination takes."""
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    repeats_edges: bool = False
    adaptive: bool = False
    step: int = 1
    start: int = 0
    unit: int = 1
    float_step: float = 0.0
    """If it is not 0, a nearest mode multiplies by it in float32, and can then be one input off."""
    destinations: int = 1
    """The extent that is written: `inputs` if backward, else `outputs`."""
    sources: int = 1
    """The extent that is read: `outputs` if backward, else `inputs`."""

    @property
    def largest_product(self) -> int:
        """A bound on the numbers that the kernel meets as it multiplies positions."""
        if self.adaptive:
            return (self.inputs + self.visits) * (self.outputs + self.visits)
        return 2 * max((self.outputs + self.visits) * self.step, (self.inputs + self.visits + 2) * self.unit)


def axes_of(op: Resample) -> list[ResampleAxis]:
    """The depth, height and width axes. Those that the tensors lack have extent 1."""
    mode, backward = op.desc.mode, isinstance(op, ResampleBackward)
    number = ResampleMode.NEAREST.value if mode.is_nearest else mode.value
    missing = ResampleAxis(number, backward, averages=mode.is_pooling and mode is not ResampleMode.MAXPOOL)
    axes = [missing] * (3 - len(op.sizes))
    for index, (inputs, outputs) in enumerate(op.sizes):
        destinations, sources = (inputs, outputs) if backward else (outputs, inputs)
        axis = missing._replace(inputs=inputs, outputs=outputs, destinations=destinations, sources=sources)
        axis = _pooling(op, index, axis) if mode.is_pooling else _interpolation(op, index, axis)
        if backward or not mode.is_pooling:
            axis = axis._replace(visits=min(axis.visits, sources))
        axes.append(axis)
    return axes


def _pooling(op: Resample, index: int, axis: ResampleAxis) -> ResampleAxis:
    desc, window = op.desc, op.window[index]
    if desc.adaptive:
        visits = cdiv(axis.outputs, axis.inputs) + 1 if axis.backward else window
        return axis._replace(adaptive=True, window=window, visits=visits)
    stride, reach = int(desc.spatial_stride[index]), int(desc.reaches[index])
    repeats = desc.mode is ResampleMode.AVGPOOL_INCLUDE_PADDING and desc.padding_mode is PaddingMode.EDGE_VAL_PAD
    return axis._replace(
        window=window,
        stride=stride,
        padding=int(desc.pre_padding[index]),
        dilation=desc.dilation[index] if desc.dilation else 1,
        repeats_edges=repeats,
        visits=cdiv(2 * reach if repeats else reach, stride) if axis.backward else window,
    )


def _interpolation(op: Resample, index: int, axis: ResampleAxis) -> ResampleAxis:
    desc, mode = op.desc, op.desc.mode
    if desc.align_corners:
        step, start = Fraction(axis.inputs - 1, max(1, axis.outputs - 1)), Fraction(0)
    else:
        step = Fraction(axis.inputs, axis.outputs)
        if desc.source_steps:
            step = Fraction(desc.source_steps[index]).limit_denominator(_FINEST_STEP)
        starts = {ResampleMode.NEAREST: Fraction(0), ResampleMode.NEAREST_EXACT: step / 2}
        start = starts.get(mode, (step - 1) / 2)
    unit = math.lcm(step.denominator, start.denominator)
    is_exact = not desc.source_steps or (unit.bit_count() == 1 and axis.outputs * step * unit < 2**23)
    float_step = desc.source_steps[index] if mode.is_nearest and not is_exact else 0.0

    taps = 1 if mode.is_nearest else 2 if mode is ResampleMode.BILINEAR else 4
    if not axis.backward:
        visits = taps
    elif not step:
        visits = axis.outputs
    elif mode.is_nearest and not desc.source_steps:
        visits = math.ceil(1 / step)
    elif mode is ResampleMode.BILINEAR and start >= -1 and start + (axis.outputs - 1) * step < axis.inputs:
        visits = math.ceil(2 / step)  # the outputs from one input before to one after, which take in the clamped ones
    else:
        visits = math.ceil((3 if mode.is_nearest else taps) / step) + 2
    return axis._replace(
        step=int(step * unit), start=int(start * unit), unit=unit, float_step=float_step, visits=visits
    )


@triton.jit
def centre(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Where an interpolation samples output o, in units of 1 / A.unit. It is above -A.unit."""
    position = o * A.step + A.start
    if A.mode == BILINEAR:
        position = tl.minimum(tl.maximum(position, 0), A.unit * (A.inputs - 1))
    return position


@triton.jit
def input_below(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The last input that is not past an interpolated output's centre. It can be -1 for BICUBIC."""
    if A.float_step != 0:
        below = ((o.to(tl.float32) + (0.5 if A.start else 0.0)) * A.float_step).to(o.dtype)
    else:
        below = (centre(o, A) + A.unit) // A.unit - 1
    return tl.minimum(below, A.inputs - 1) if A.mode == NEAREST else below


@triton.jit
def window_of(o: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The first input of a pooled output's window, and the one after its last."""
    if A.adaptive:
        start = o * A.inputs // A.outputs
        end = ((o + 1) * A.inputs + A.outputs - 1) // A.outputs
    else:
        start = o * A.stride - A.padding
        end = start + ((A.window - 1) * A.dilation + 1)
    return start, end


@triton.jit
def tap_of(o: tl.tensor, i: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The position of input i in the window of output o."""
    return (i - window_of(o, A)[0]) // A.dilation


@triton.jit
def first_input(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The lowest input that output o may take."""
    if A.mode == NEAREST or A.mode == BILINEAR:
        first = input_below(o, A)
    elif A.mode == BICUBIC:
        first = tl.minimum(tl.maximum(input_below(o, A) - 1, 0), A.inputs - 1)
    else:
        first = window_of(o, A)[0]
    return first


@triton.jit
def first_output(i: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The lowest output that may take input i."""
    if A.mode == NEAREST or A.mode == BILINEAR or A.mode == BICUBIC:
        REACH: tl.constexpr = 2 if A.mode == BICUBIC else 0 if A.mode == NEAREST and A.float_step == 0 else 1
        lowest = tl.maximum((i - REACH) * A.unit - A.start, 0)
        first = (lowest + A.step - 1) // A.step if A.step > 0 else i * 0
    elif A.adaptive:
        first = i * A.outputs // A.inputs
    else:
        first = (tl.maximum(i + A.padding - (A.window - 1) * A.dilation, 0) + A.stride - 1) // A.stride
        if A.repeats_edges:
            first = tl.where(i == 0, 0, first)
    return first


@triton.jit
def cubic_weight(o: tl.tensor, i: tl.tensor, A: tl.constexpr, WORKING: tl.constexpr) -> tl.tensor:
    """The sum of the weights of those of output o's four taps that land on input i. The edges repeat."""
    below = input_below(o, A)
    fraction = divide((centre(o, A) - below * A.unit).to(WORKING), tl.full(o.shape, A.unit, WORKING))
    total = tl.zeros_like(fraction)
    for tap in tl.static_range(-1, 3):
        d = tl.abs(fraction - tap)
        share = (1.25 * d - 2.25) * d * d + 1 if tap == 0 or tap == 1 else -0.75 * (d - 1) * (d - 2) * (d - 2)
        total += tl.where(tl.minimum(tl.maximum(below + tap, 0), A.inputs - 1) == i, share, 0)
    return total


@triton.jit
def weight(o: tl.tensor, i: tl.tensor, A: tl.constexpr, WORKING: tl.constexpr) -> tl.tensor:
    """The weight of input i in output o, before an average's divisor. It is 0 if o does not cover i."""
    if A.mode == NEAREST:
        result = (input_below(o, A) == i).to(WORKING)
    elif A.mode == BILINEAR:
        nearness = tl.maximum(A.unit - tl.abs(centre(o, A) - A.unit * i), 0)
        result = divide(nearness.to(WORKING), tl.full(o.shape, A.unit, WORKING))
    elif A.mode == BICUBIC:
        result = cubic_weight(o, i, A, WORKING)
    else:  # the taps of the window that land on i
        start, end = window_of(o, A)
        low = tl.where(i == 0, start, i) if A.repeats_edges else i
        high = tl.where(i == A.inputs - 1, end, i + 1) if A.repeats_edges else i + 1
        taps = tl.maximum(tl.minimum(high, end) - tl.maximum(low, start), 0)
        if A.dilation > 1:
            taps = tl.where((i - start) % A.dilation == 0, taps, 0)
        result = taps.to(WORKING)
    return result


@triton.jit
def divisor(o: tl.tensor, A: tl.constexpr, WORKING: tl.constexpr) -> tl.tensor:
    """What output o's weighted sum is divided by, for one axis."""
    if A.averages and (A.mode == EXCLUDING or A.adaptive):
        start, end = window_of(o, A)
        result = tl.maximum(tl.minimum(end, A.inputs) - tl.maximum(start, 0), 1)
    else:
        result = tl.full(o.shape, A.window if A.averages else 1, o.dtype)
    return result.to(WORKING)


@triton.jit
def visit(destination: tl.tensor, number: tl.tensor, A: tl.constexpr, WORKING: tl.constexpr) -> tl.tuple:
    """One source of a destination: where it is, whether it counts, and its weight."""
    if A.backward:
        source = first_output(destination, A) + number % A.visits
        share = weight(source, destination, A, WORKING)
    else:
        source = first_input(destination, A) + number % A.visits * A.dilation
        share = weight(destination, source, A, WORKING)
    return source, (source >= 0) & (source < A.sources) & (share != 0), share
