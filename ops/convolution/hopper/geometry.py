"""What the Hopper kernels are told at compile time."""

from typing import NamedTuple

import triton.language as tl


class Axis(NamedTuple):
    """A `Sweep`, with its outputs cut into boxes. A box holds outputs that are `spread` apart, and so share taps."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int
    spread: int
    box: int
    tiles: int


class Load(NamedTuple):
    """A box of x, and the taps of a column that it serves. Each of those is a step."""

    start: int
    """Its first row in the image, from where that of the column's first box is."""
    rows: int
    pixels: int
    taps: tuple[int, ...]
    shifts: tuple[int, ...]
    """The pixels that each of them passes over."""


class Ring(NamedTuple):
    """The stages of shared memory that the loading warp fills."""

    stages: int
    x_stages: int
    x_rows: int
    """Per stage of x, with its halo."""
    loads: tuple[Load, ...]
    """Those of a column of taps. Without a halo, each tap is a column."""
    column: int
    """Its taps."""
    panels: int = 1
    """The vectors of NCHW_VECT_C in a stage with a halo. Each is multiplied by itself, since they lie too far apart."""


class Vectors(NamedTuple):
    """How a tensor map holds its channels."""

    lanes: int
    """0 for channels-last, else those of NCHW_VECT_C."""
    units: int
    """If the map is interleaved, how many of its units make a pixel."""


class Geometry(NamedTuple):
    n: Axis
    d: Axis
    h: Axis
    """With a halo it has one tap, and the ring's `column` counts the real ones."""
    w: Axis
    ring: Ring
    C: int
    K: int
    group_filters: int
    group_channels: int
    flips: bool
    backward: bool
    box_pixels: int
    """At most block_m. The rows past it are computed from leftovers, and never stored."""
    block_m: int
    block_n: int
    block_c: int
    filter_tiles: int
    channel_steps: int
    consumers: int
    """1, or 2 that take tiles in turn, so that one's epilogue runs under the other's products."""
    warps: int
    """Per consumer."""
    transposed: bool
    """Whether a tile is filters x pixels."""
    filters_last: bool
    """Whether w has its filters adjacent, and not its channels."""
    row_length: int
    """Of the schedule: a program's tile count, its tiles, and one spare for the prefetch."""
    x_vectors: Vectors
    input_vectors: tuple[Vectors, ...]
    output_vectors: tuple[Vectors, ...]
    recycles: bool
    """Whether the first staged output leaves through the first staged input's buffer."""
    takes_turns: bool
    """Whether the staged outputs leave through one buffer, one after the other."""
    shares_buffer: bool
    """Whether both consumers use the same one."""
    pieces: tuple[int, ...]
    """The rows of a stage of x that the prologue works on at a time. There are none without one."""
    run: int
    """The adjacent pixels of a plane that a thread moves at once, or 0 if there is no plane."""
    plane_type: tl.dtype | None


class GradientGeometry(NamedTuple):
    """Of the filter gradient. Fields that `Geometry` has too mean the same."""

    n: Axis
    d: Axis
    h: Axis
    w: Axis
    ring: Ring
    K: int
    group_filters: int
    group_channels: int
    flips: bool
    block_m: int
    """Filters."""
    block_n: int
    """Channels."""
    block_pixels: int
    filter_tiles: int
    channel_tiles: int
    boxes: int
    splits: int
    warps: int
