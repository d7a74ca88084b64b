"""What the Hopper kernel is told at compile time."""

from typing import NamedTuple

import triton.language as tl

from ...hopper.tma import Vectors
from ...ir.size import Size, SizeFormula
from ..problem import ConvAxis


def kernel_axis(axis: ConvAxis) -> ConvAxis:
    """An axis as a kernel's constant. One that follows the batch has a single tap, and loses all its extents."""
    if isinstance(axis.outputs, Size):
        return axis._replace(size=0, outputs=0, tiles=0)
    return axis


class Load(NamedTuple):
    """One TMA load of a box of x, and the taps of a column that it serves. Each of those is a step of the main loop."""

    start: int
    """Its first row in the image, counted from that of the column's first load."""
    rows: int
    pixels: int
    taps: tuple[int, ...]
    shifts: tuple[int, ...]
    """For each of its taps, the pixels of the box that come before that tap's first."""
    column: int = 0
    """If it moves pairs of pixels, its first pair in the image, counted from that of the first load."""
    sides: tuple[int, ...] = ()
    """And for each of its taps, which of a pair's two pixels that tap reads."""


class PipelineShape(NamedTuple):
    """The rings of stages in shared memory. Each step takes a stage of w, and with a halo several share one of x."""

    stages: int
    x_stages: int
    x_rows: int
    """The pixels in a stage of x, with its halo. Those of a trimmed tile are fewer than `block_m`."""
    loads: tuple[Load, ...]
    """Those of one column of taps. Without a halo, each tap is a column."""
    column_taps: int
    panels: int = 1
    """The vectors of NCHW_VECT_C in a stage with a halo. Each is multiplied by itself, since they lie too far apart."""
    resident_steps: int = 0
    """If w stays in shared memory, the steps of a tile, each with a place of its own. x's ring is then the only one."""
    row_pixels: int = 1
    """The pixels that lie side by side in a row of a stage of x: 1, or 2 if they are loaded in pairs."""


class OutputBuffers(NamedTuple):
    """Which of the epilogue's staging buffers share their shared memory."""

    reuses_input: bool
    """The first staged output leaves through the first staged input's buffer."""
    one_for_both_outputs: bool
    """Both staged outputs leave through one buffer, one after the other."""
    one_for_both_consumers: bool
    """Both consumers use the same buffer, in turns."""
    in_halves: bool = False
    """The one output's buffer holds half its filters, and is used twice."""


class Constants(NamedTuple):
    """The constexpr `G` of the Hopper kernel."""

    images: SizeFormula
    columns: SizeFormula
    """Of the result. If these or the images follow the batch, their axis has 0 for its size, outputs and tiles."""
    n: ConvAxis
    d: ConvAxis
    h: ConvAxis
    """With a halo it has one tap, and the pipeline's `column_taps` counts the real ones."""
    w: ConvAxis
    pipeline: PipelineShape
    C: int
    K: int
    group_filters: int
    group_channels: int
    flips: bool
    backward: bool
    w_per_image: bool
    box_pixels: int
    """At most block_m. The rows past it are computed from leftovers, and never stored."""
    block_m: int
    block_n: int
    block_c: int
    filter_tiles: int
    channel_steps: int
    parts: int
    promotion_steps: int
    """The steps after which the FP8 instructions' sums are added to float32 ones, or 0 if there is no need."""
    promotes_in_strips: bool
    consumers: int
    """1, or 2 that take tiles in turn, so that one's epilogue runs under the other's wgmmas."""
    warps: int
    """Per consumer."""
    consumer_registers: int
    prologue_warps: int
    transposed: bool
    """Whether a tile is filters x pixels."""
    filters_last: bool
    """Whether w has its filters adjacent, and not its channels."""
    x_vectors: Vectors
    input_vectors: tuple[Vectors, ...]
    output_vectors: tuple[Vectors, ...]
    buffers: OutputBuffers
    prologue_chunks: tuple[int, ...]
    """The rows of each chunk of a stage of x that the prologue holds in registers at once. Empty without a prologue."""
    plane_vector: int
    """The adjacent pixels of a plane that a thread moves at once, or 0 if no plane is staged."""
    plane_type: tl.dtype | None
    cluster_size: int
    """The programs that share the loads of one operand, or 1."""
    multicasts_x: bool
    multicasts_w: bool
