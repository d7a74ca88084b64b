"""How the full-size tensors of the Hopper kernel's epilogue pass through shared memory.

Those with their channels adjacent travel by TMA. A plane, which has its pixels adjacent, seldom has the alignment for
that. A consumer's own threads move it, arranged along the pixels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...hopper.compat import store_row_major, swizzled, thread_barrier, tma_load, tma_store
from ...hopper.wgmma import as_matrix, strips
from .boxes import map_coordinates
from .steps import tile_coordinates


@gluon.jit
def buffer_for(tensor_map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tensor_map.dtype, tensor_map.block_type.shape, tensor_map.layout)


@gluon.jit
def first_output_buffer(outputs: gl.tuple, G: gl.constexpr) -> gl.shared_memory_descriptor:
    if G.plane_vector:
        buffer = gl.allocate_shared_memory(G.plane_type, [G.block_n, G.block_m], swizzled(G.plane_type, G.block_m))
    else:
        buffer = buffer_for(outputs[0])
    return buffer


@gluon.jit
def output_buffers_for(outputs: gl.tuple, common: gl.tuple, input_buffers: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """One consumer's buffer for each staged output. `common` holds the one that both use, if there is one."""
    buffers = common
    if G.buffers.reuses_input:
        buffers = (input_buffers[0],)
    elif not G.buffers.one_for_both_consumers and (G.plane_vector > 0 or len(outputs) > 0):
        buffers = (first_output_buffer(outputs, G),)
    for i in gl.static_range(1, len(outputs)):
        buffers += (buffers[0] if G.buffers.one_for_both_outputs else buffer_for(outputs[i]),)
    return buffers


@gluon.jit
def request_inputs(
    inputs: gl.tuple, buffers: gl.tuple, barriers: gl.tuple, origin: gl.tuple, are_needed: gl.tensor, G: gl.constexpr
) -> None:
    """Start the TMA loads of a tile's staged inputs, once their buffers are free.

    If they are not needed their barriers complete at once, so that the phases still follow the tiles.
    """
    if G.buffers.reuses_input:
        tma.store_wait(0)
    thread_barrier()
    for i in gl.static_range(len(inputs)):
        if G.parts == 1 or are_needed:
            mbarrier.expect(barriers[i], G.box_pixels * G.block_n * inputs[i].dtype.primitive_bitwidth // 8)
            tma_load(inputs[i], map_coordinates(origin, G.input_vectors[i]), barriers[i], buffers[i])
        else:
            mbarrier.arrive(barriers[i])


@gluon.jit
def send_tile(
    output: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    tile: gl.tensor,
    origin: gl.tuple,
    VECTORS: gl.constexpr,
    G: gl.constexpr,
) -> None:
    if G.transposed:
        as_matrix(buffer, G.block_m, tile.shape[0], True).store(tile)
    else:
        store_row_major(as_matrix(buffer, G.block_m, tile.shape[1], False), tile)
    hopper.fence_async_shared()
    thread_barrier()
    tma_store(output, map_coordinates(origin, VECTORS), buffer)


@gluon.jit
def send_outputs(
    outputs: gl.tuple, buffers: gl.tuple, results: gl.tuple, like: gl.tensor, origin: gl.tuple, G: gl.constexpr
) -> None:
    """Write the results to their buffers, and start their TMA stores. `like` has a whole tile's shape."""
    for i in gl.static_range(len(outputs)):
        if G.buffers.one_for_both_outputs and i > 0:
            tma.store_wait(0)
            thread_barrier()
        tile = gl.broadcast(results[i], like)[0]
        if G.buffers.in_halves:
            HALF: gl.constexpr = G.block_n // 2
            left, right = strips(tile, HALF)
            send_tile(outputs[i], buffers[i], left, origin, G.output_vectors[i], G)
            tma.store_wait(0)
            thread_barrier()
            n, d, h, w, k = origin
            send_tile(outputs[i], buffers[i], right, (n, d, h, w, k + HALF), G.output_vectors[i], G)
        else:
            send_tile(outputs[i], buffers[i], tile, origin, G.output_vectors[i], G)


@gluon.constexpr_function
def along_the_pixels(vector: int, pixels: int, warps: int) -> gl.BlockedLayout:
    """The layout of a filters x pixels tile in which a warp's threads hold adjacent vectors of pixels."""
    across = min(32, pixels // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def load_plane(
    args: gl.tuple, buffer: gl.shared_memory_descriptor, origin: gl.tuple, G: gl.constexpr, LOAD: gl.constexpr
) -> None:
    """Load a tile of an input plane into a buffer."""
    plane = LOAD(args, *tile_coordinates(args, origin, G, along_the_pixels(G.plane_vector, G.block_m, G.warps)))
    thread_barrier()
    buffer.store(plane)
    thread_barrier()


@gluon.jit
def store_plane(
    args: gl.tuple,
    buffer: gl.shared_memory_descriptor,
    result: gl.tensor,
    origin: gl.tuple,
    G: gl.constexpr,
    STORE: gl.constexpr,
) -> None:
    """Store a tile of the output plane, by way of a buffer that rearranges it along the pixels."""
    LAYOUT: gl.constexpr = along_the_pixels(G.plane_vector, G.block_m, G.warps)
    buffer.store(result)
    thread_barrier()
    coords, masks = tile_coordinates(args, origin, G, LAYOUT)
    STORE(args, (buffer.load(LAYOUT),), coords, masks, ())
