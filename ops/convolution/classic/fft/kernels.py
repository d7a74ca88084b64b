"""The three kernels around the transforms.

The padded input is cut into blocks that overlap by the filter's reach. A block's circular correlation with the filter
is right at its first `step` positions, which are the ones kept.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....codegen.language import pdl_wait, size_of
from ....ir.size import SizeFormula


class BlockAxis(NamedTuple):
    """How one spatial axis of a tensor is cut into the blocks that are transformed."""

    length: int
    """The positions in one block."""
    blocks: int
    step: int
    """The distance between the starts of two blocks."""
    size: int
    """The extent of the tensor that is spread or collected."""
    padding: int = 0
    spacing: int = 1
    """The distance in a block between that tensor's elements: the filter's dilation, or the output's stride."""
    flips: bool = False


class CopyConstants(NamedTuple):
    """The constexpr `G` of the spread and collect kernels, whose tiles are positions (rows) by channels."""

    d: BlockAxis
    h: BlockAxis
    w: BlockAxis
    rows: SizeFormula
    channels: int
    block_rows: int
    block_channels: int
    channel_tiles: int


class ProductConstants(NamedTuple):
    """The constexpr `G` of the spectral product kernel."""

    blocks: SizeFormula
    groups: int
    channels: int
    """Input channels per group."""
    filters: int
    """Output channels per group."""
    frequencies: int
    block_blocks: int
    block_filters: int
    block_frequencies: int


@triton.jit
def tile_of(G: tl.constexpr) -> tl.tuple:
    """The rows, channels and slots of this program's tile."""
    slots = tl.program_id(0) // G.channel_tiles, tl.program_id(0) % G.channel_tiles
    row = (slots[0] * G.block_rows + tl.arange(0, G.block_rows))[:, None]
    return row, (slots[1] * G.block_channels + tl.arange(0, G.block_channels))[None, :], slots


@triton.jit
def source_of(block: tl.tensor, position: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The index in x or w of a position in a block, along one axis, and whether it has an element there."""
    place = block % A.blocks * A.step + position % A.length - A.padding
    index = tl.maximum(place, 0) // A.spacing
    exists = (index * A.spacing == place) & (index < A.size)
    return tl.abs(A.size - 1 - index) if A.flips else index, exists


@triton.jit
def spread_kernel(
    args: tl.tuple, G: tl.constexpr, LOAD: tl.constexpr, STORE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Copy x or w into blocks, with zeros wherever it has no element."""
    row, c, slots = tile_of(G)
    block = row // (G.w.length * G.h.length * G.d.length)
    w, w_ok = source_of(block, row, G.w)
    h, h_ok = source_of(block // G.w.blocks, row // G.w.length, G.h)
    d, d_ok = source_of(block // (G.w.blocks * G.h.blocks), row // (G.w.length * G.h.length), G.d)
    n = block // (G.w.blocks * G.h.blocks * G.d.blocks)
    row_ok, c_ok = row < size_of(G.rows, args), c < G.channels
    pdl_wait(USE_PDL)
    STORE(args, (LOAD(args, (n, d, h, w, c), (row_ok, d_ok, h_ok, w_ok, c_ok)),), (row, c), (row_ok, c_ok), slots)


@triton.jit
def load_complex(
    spectra: tl.tensor, index: tl.tensor, frequency: tl.tensor, mask: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """The real and imaginary parts of some spectra at some frequencies."""
    real = spectra + 2 * (index.to(tl.int64) * G.frequencies + frequency)
    return tl.load(real, mask=mask, other=0.0), tl.load(real + 1, mask=mask, other=0.0)


@triton.jit
def spectral_product_kernel(
    args: tl.tuple, x: tl.tensor, w: tl.tensor, y: tl.tensor, G: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """y[block, k] is the sum over c of x[block, c] * conj(w[k, c]), at each frequency."""
    FILTER_TILES: tl.constexpr = (G.filters + G.block_filters - 1) // G.block_filters
    blocks = size_of(G.blocks, args)
    block_tiles = tl.cdiv(blocks, G.block_blocks)
    tile = tl.program_id(0)
    within_group = (tile % FILTER_TILES * G.block_filters + tl.arange(0, G.block_filters))[None, :, None]
    block = (tile // FILTER_TILES % block_tiles * G.block_blocks + tl.arange(0, G.block_blocks))[:, None, None]
    group = tile // (FILTER_TILES * block_tiles) % G.groups
    first = tile // (FILTER_TILES * block_tiles * G.groups) * G.block_frequencies
    frequency = (first + tl.arange(0, G.block_frequencies))[None, None, :]
    k = group * G.filters + within_group
    x_ok = (block < blocks) & (frequency < G.frequencies)
    w_ok = (within_group < G.filters) & (frequency < G.frequencies)

    pdl_wait(USE_PDL)
    real = tl.zeros((G.block_blocks, G.block_filters, G.block_frequencies), y.dtype.element_ty)
    imaginary = tl.zeros((G.block_blocks, G.block_filters, G.block_frequencies), y.dtype.element_ty)
    for c in range(G.channels):
        x_real, x_imaginary = load_complex(x, (block * G.groups + group) * G.channels + c, frequency, x_ok, G)
        w_real, w_imaginary = load_complex(w, k * G.channels + c, frequency, w_ok, G)
        real = real + x_real * w_real + x_imaginary * w_imaginary
        imaginary = imaginary + x_imaginary * w_real - x_real * w_imaginary
    place = y + 2 * ((block * G.groups * G.filters + k).to(tl.int64) * G.frequencies + frequency)
    tl.store(place, real, mask=x_ok & w_ok)
    tl.store(place + 1, imaginary, mask=x_ok & w_ok)


@triton.jit
def place_of(pixel: tl.tensor, block: tl.tensor, position: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """Append one axis to a block's number, and to a position within it."""
    place = pixel % A.size * A.spacing
    return block * A.blocks + place // A.step, position * A.length + place % A.step


@triton.jit
def collect_kernel(
    args: tl.tuple, G: tl.constexpr, LOAD: tl.constexpr, STORE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Gather y from the blocks, and run the epilogue on it."""
    pixel, k, slots = tile_of(G)
    plane = pixel // (G.w.size * G.h.size)
    block, position = place_of(plane, plane // G.d.size, 0, G.d)
    block, position = place_of(pixel // G.w.size, block, position, G.h)
    block, position = place_of(pixel, block, position, G.w)
    masks = pixel < size_of(G.rows, args), k < G.channels
    pdl_wait(USE_PDL)
    values = LOAD(args, (block * (G.d.length * G.h.length * G.w.length) + position, k), masks)
    STORE(args, (values,), (pixel, k), masks, slots)
