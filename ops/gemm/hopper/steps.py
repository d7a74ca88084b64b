"""Where a tile lies and what its steps are, on which all the warps of the Hopper kernel must agree."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...codegen.language import size_of
from ...hopper.stream_k import Piece
from ...hopper.wgmma import indices_along
from .boxes import box_origin, box_pixels


@gluon.jit
def tile_origin(tile: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The first image, depth, row, column and filter of a tile."""
    return box_origin(tile // G.filter_tiles, G) + (tile % G.filter_tiles * G.block_n,)


@gluon.jit
def live_taps(origin: gl.tensor, A: gl.constexpr) -> gl.tuple:
    """The first and the end of the taps, `A.input_dilation` apart, that reach x from a box (see `tiling`)."""
    first = 0
    end = A.taps
    if A.taps * A.input_dilation > 1 and A.skips_padding:
        last = gl.minimum(origin + (A.box - 1) * A.input_dilation, A.outputs - 1)
        first = gl.cdiv(gl.maximum(A.padding - last * A.stride, 0), A.dilation)
        first += (
            A.padding % A.input_dilation + A.input_dilation - (origin + first) % A.input_dilation
        ) % A.input_dilation
        reach = (A.size - 1) * A.input_dilation + 1 + A.padding - origin * A.stride
        end = gl.maximum(gl.minimum(gl.cdiv(gl.maximum(reach, 0), A.dilation), A.taps), first)
    return first, end


@gluon.jit
def tap_count(origin: gl.tensor, A: gl.constexpr) -> gl.tensor:
    first, end = live_taps(origin, A)
    return gl.cdiv(end - first, A.input_dilation)


@gluon.jit
def step_count(origin: gl.tuple, piece: Piece, G: gl.constexpr) -> gl.tensor:
    """The steps of a piece's main loop, each of which takes one stage of w."""
    taps = tap_count(origin[1], G.d) * tap_count(origin[2], G.h) * tap_count(origin[3], G.w)
    return taps * ((piece.end - piece.first) * G.pipeline.column_taps)


@gluon.jit
def tile_coordinates(args: gl.tuple, origin: gl.tuple, G: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The coordinates and masks of a tile's elements, as hooks take them."""
    index = indices_along(1 if G.transposed else 0, G.block_m, LAYOUT)
    n, d, h, w = box_pixels(index, G)
    n, d, h, w = (
        origin[0] + n,
        origin[1] + d * G.d.input_dilation,
        origin[2] + h * G.h.input_dilation,
        origin[3] + w * G.w.input_dilation,
    )
    k = origin[4] + indices_along(0 if G.transposed else 1, G.block_n, LAYOUT)
    n_ok = (n < size_of(G.images, args)) & (index < G.box_pixels)
    return (n, d, h, w, k), (n_ok, d < G.d.outputs, h < G.h.outputs, w < size_of(G.columns, args), k < G.K)
