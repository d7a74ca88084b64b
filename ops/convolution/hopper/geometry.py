"""What the Hopper kernel is told at compile time."""

from typing import NamedTuple


class Axis(NamedTuple):
    """One of the four axes of a box of output pixels. The batch is an axis with a single tap."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int
    box: int
    tiles: int


class Geometry(NamedTuple):
    n: Axis
    d: Axis
    h: Axis
    w: Axis
    K: int
    group_filters: int
    group_channels: int
    flips: bool
    box_pixels: int
    """At most block_m. The rows past it are computed from leftovers, and never stored."""
    block_m: int
    block_n: int
    block_c: int
    filter_tiles: int
    channel_steps: int
    stages: int
    consumers: int
    """1, or 2 that take tiles in turn, so that one's epilogue runs under the other's products."""
    warps: int
    """Per consumer."""
    row_length: int
    """Of the schedule: a program's tile count, its tiles, and one spare for the prefetch."""
    x_lanes: int
    """0 for channels-last, else the lanes of NCHW_VECT_C. The two tuples say the same of the staged tensors."""
    input_lanes: tuple[int, ...]
    output_lanes: tuple[int, ...]
    recycles: bool
    """Whether the first staged output leaves through the first staged input's buffer."""
