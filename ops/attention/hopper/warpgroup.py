"""The steps that the consumers of both passes take on their 64 rows: products, masks and stores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...hopper.compat import thread_barrier, tma_store
from ...hopper.wgmma import as_matrix, indices_along
from ..scores import true
from .tiles import ROWS, Tile, origin_of

_THREAD_BITS = gl.constexpr(0b110)  # four threads share each eight columns of an accumulator


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def own_part(tile: Tile, CONSUMER: gl.constexpr) -> Tile:
    """The tile, from this consumer's first row."""
    return Tile(tile.sample, tile.head, tile.row + CONSUMER * ROWS, tile.own, tile.other, tile.shift, tile.blocks)


@gluon.jit
def start_products(
    own: gl.shared_memory_descriptor, block: gl.shared_memory_descriptor, G: gl.constexpr
) -> gl.base_value:
    """Start to multiply each own row with each row of a block."""
    unused = gl.zeros([ROWS, G.block_n], gl.float32, accumulator_layout(G.block_n))
    return hopper.warpgroup_mma(own, block.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def as_left_operand(weights: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """For a product whose result has this many COLUMNS."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2)
    return gl.convert_layout(weights.to(DTYPE), LAYOUT, assert_trivial=True)


@gluon.jit
def within_band(scores: gl.tensor, tile: Tile, block: gl.tensor, KEYS_DOWN: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """Minus infinity where a query does not see a key.

    The bits of a column's number that depend on the thread move to its bounds. What is left of it is a constant.
    """
    LAYOUT: gl.constexpr = scores.type.layout
    BEFORE: gl.constexpr = G.right_reach if KEYS_DOWN else G.left_reach
    AFTER: gl.constexpr = G.left_reach if KEYS_DOWN else G.right_reach
    numbers = indices_along(1, G.block_n, LAYOUT)
    columns, origin = numbers & ~_THREAD_BITS, block + (numbers & _THREAD_BITS)
    diagonal = tile.row + tile.shift - origin + indices_along(0, ROWS, LAYOUT)
    end = tile.other.length - origin
    if KEYS_DOWN and not G.changes_scores:  # past their length, q and do are zeros, which add nothing
        end = G.block_n
    if AFTER is not None:
        end = gl.minimum(diagonal + AFTER + 1, end)
    visible = columns < end
    if G.few_walked is not None and AFTER is None and not G.has_lengths:  # the compiler then drops these columns
        visible = visible & (block + columns < G.few_walked)
    if BEFORE is not None:
        visible = visible & (columns >= diagonal - BEFORE)
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def staging_buffers(maps: gl.tuple) -> gl.tuple:
    return [gl.allocate_shared_memory(each.dtype, each.block_type.shape, each.layout) for each in maps]


@gluon.jit
def store_staged(
    values: gl.tensor,
    tile: Tile,
    PLACE: gl.constexpr,
    COLUMN: gl.constexpr,
    tensor_map: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    PENDING: gl.constexpr,
) -> None:
    """Store from COLUMN on, by TMA. PENDING later stores have not used this buffer."""
    tma.store_wait(PENDING)
    thread_barrier()
    as_matrix(buffer, ROWS, values.shape[1], False).store(values)
    hopper.fence_async_shared()
    thread_barrier()
    tma_store(tensor_map, origin_of(tensor_map, PLACE, tile.own, tile.head, tile.row, COLUMN), buffer)


@gluon.jit
def store_result(
    args: gl.tuple,
    values: gl.tensor,
    tile: Tile,
    PLACE: gl.constexpr,
    maps: gl.tuple,
    buffers: gl.tuple,
    SIZE: gl.constexpr,
    OTHERS: gl.constexpr,
    G: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """Run the epilogue on a consumer's rows. If there is a map, it returns the result that leaves through that.

    The consumer has this many OTHERS, results that it stages in turn with this one.
    """
    LAYOUT: gl.constexpr = values.type.layout
    span = tile.own
    i, d = tile.row + indices_along(0, ROWS, LAYOUT), indices_along(1, values.shape[1], LAYOUT)
    if G.has_lengths:
        values = gl.where(i < span.length, values, 0.0)
    coords, masks = (span.sample, tile.head, span.first + i, d), (true(), true(), i < span.stored, d < SIZE)
    slots = (span.sample, tile.head, tile.row // ROWS, 0)
    if len(maps) > 0:
        result = gl.broadcast(EPILOGUE(args, (values,), coords, masks, slots)[0], values)[0]
        if buffers[0].shape[-1] == values.shape[1]:
            store_staged(result, tile, PLACE, 0, maps[0], buffers[0], OTHERS)
        else:
            left, right = gl.split(result.reshape([ROWS, 2, buffers[0].shape[-1]]).permute((0, 2, 1)))
            store_staged(left, tile, PLACE, 0, maps[0], buffers[0], 0)
            store_staged(right, tile, PLACE, buffers[0].shape[-1], maps[0], buffers[0], 0)
    else:
        EPILOGUE(args, (values,), coords, masks, slots)
