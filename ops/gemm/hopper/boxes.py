"""Where a box of pixels lies in its image, and the stages of shared memory that boxes of x are loaded to."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...hopper.compat import allocate_overlapping, overlapping_view, reinterpret, swizzled, untracked


@gluon.jit
def axis_origin(tile: gl.tensor, A: gl.constexpr) -> gl.tensor:
    """The first output of a box along one axis."""
    return tile // A.input_dilation * (A.input_dilation * A.box) + tile % A.input_dilation


@gluon.jit
def box_origin(box: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The first image, depth, row and column of the box with this number.

    The axis that follows the batch is the outermost in that numbering.
    """
    if G.w.tiles == 0:
        OTHERS: gl.constexpr = G.n.tiles * G.d.tiles * G.h.tiles
        row, column = box % OTHERS, box // OTHERS
    else:
        row, column = box // G.w.tiles, box % G.w.tiles
    plane = row // G.h.tiles
    return (
        axis_origin(plane // G.d.tiles, G.n),
        axis_origin(plane % G.d.tiles, G.d),
        axis_origin(row % G.h.tiles, G.h),
        axis_origin(column, G.w),
    )


@gluon.jit
def input_origin(origin: gl.tensor, tap: gl.tensor, A: gl.constexpr) -> gl.tensor:
    """The position in x that a tap of an output reads, along one axis."""
    return (origin * A.stride - A.padding + tap * A.dilation) // A.input_dilation


@gluon.jit
def map_coordinates(at: gl.tuple, VECTORS: gl.constexpr = None) -> gl.tuple:
    """(n, d, h, w, c) in the order of a tensor map. NCHW_VECT_C has no depth, and its vectors come first."""
    n, d, h, w, c = at
    if VECTORS is None or VECTORS.lanes == 0:
        ordered = (h, n, d, w, c)
    elif VECTORS.units == 0:
        ordered = (c // VECTORS.lanes, h, n, w, gl.to_tensor(0))
    else:
        ordered = (c // VECTORS.lanes, gl.to_tensor(0), h, n, w * VECTORS.units)
    return ordered


@gluon.jit
def box_pixels(index: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The image, depth, row and column, within a box, of the pixels at these rows of a tile."""
    n = index // (G.w.box * G.d.box) % G.n.box
    return n, index // G.w.box % G.d.box, index // (G.w.box * G.d.box * G.n.box), index % G.w.box


@gluon.jit
def allocate_x_stages(
    DTYPE: gl.constexpr, P: gl.constexpr, COLUMNS: gl.constexpr, PANEL_COLUMNS: gl.constexpr, OVERHANG: gl.constexpr = 0
) -> gl.base_value:
    """Shared memory for the stages of x of the `PipelineShape` P. A trimmed tile's views hang over by some rows."""
    if P.column_taps > 1 or OVERHANG:
        stages = allocate_overlapping(DTYPE, P.x_stages * P.panels * P.x_rows + OVERHANG, COLUMNS)
    else:
        stages = gl.allocate_shared_memory(DTYPE, [P.x_stages, P.x_rows, COLUMNS], swizzled(DTYPE, PANEL_COLUMNS))
    return untracked(stages)


@gluon.jit
def stage_rows(
    stages: gl.shared_memory_descriptor, stage: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr, P: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A whole stage of x or, with a halo, these rows of it. Those of a trimmed tile run on into the next stage."""
    if P.column_taps > 1 or P.x_rows < ROWS:
        rows = overlapping_view(stages, stage, P.panels * P.x_rows, FIRST, ROWS)
    else:
        rows = stages.index(stage)
    return rows


@gluon.jit
def typed_stage_rows(
    stages: gl.shared_memory_descriptor,
    stage: gl.tensor,
    FIRST: gl.constexpr,
    ROWS: gl.constexpr,
    DTYPE: gl.constexpr,
    G: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Some rows of a stage of x, in any type. The stage holds more rows of a narrower type than of its own."""
    P: gl.constexpr = G.pipeline
    GROWTH: gl.constexpr = stages.dtype.primitive_bitwidth // DTYPE.primitive_bitwidth
    COLUMNS: gl.constexpr = stages.shape[2]
    start = stage_rows(stages, stage, FIRST // GROWTH, ROWS // GROWTH, P)
    if G.x_vectors.lanes:
        whole = reinterpret(start, DTYPE, start.shape, start.layout)
        rows = whole.slice(FIRST, ROWS) if P.x_rows > ROWS else whole
    elif P.column_taps > 1:
        rows = reinterpret(start, DTYPE, [ROWS, COLUMNS], swizzled(DTYPE, COLUMNS))
    else:
        chunks = reinterpret(start, DTYPE, [GROWTH * P.x_rows // ROWS, ROWS, COLUMNS], swizzled(DTYPE, COLUMNS))
        rows = chunks.index(FIRST // ROWS)
    return rows
