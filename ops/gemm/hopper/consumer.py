"""The Hopper kernel's consumers, which multiply from the pipeline and then run the epilogue."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...hopper.compat import fence_untracked, thread_barrier
from ...hopper.pipeline import make_barriers, pass_turn, wait_turn
from ...hopper.stream_k import Exchange, add_pieces, piece_of, send_piece
from ...hopper.tile_queue import TileQueue, tile_at
from ...hopper.wgmma import as_matrix
from .main_loop import BUFFER_TURN, PIPELINE_TURN, multiply
from .operands import Operands
from .staging import buffer_for, load_plane, output_buffers_for, request_inputs, send_outputs, store_plane
from .steps import step_count, tile_coordinates, tile_origin


class EpilogueTensors(NamedTuple):
    """What the consumers' epilogues reach."""

    args: gl.tuple
    """The hooks' pointers and scalars."""
    inputs: gl.tuple
    """The tensor maps of the staged inputs."""
    outputs: gl.tuple
    common_buffers: gl.tuple
    """The output buffer that both consumers use, if they use one."""
    exchange: Exchange
    """Empty unless sums are cut into pieces."""


class Staging(NamedTuple):
    """The shared memory through which one consumer's staged tensors pass."""

    inputs: gl.tuple
    barriers: gl.tuple
    """Each completes when its input has arrived."""
    outputs: gl.tuple


class Tile(NamedTuple):
    """Where a tile lies."""

    number: gl.tensor
    origin: gl.tuple
    coords: gl.tuple
    masks: gl.tuple
    phase: gl.tensor
    """Of its consumer's barriers."""


@gluon.jit
def finish_tile(
    tensors: EpilogueTensors,
    staging: Staging,
    order_barriers: gl.shared_memory_descriptor,
    tile: Tile,
    given: gl.tuple,
    G: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOAD_PLANE: gl.constexpr,
    STORE_PLANE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """Run the epilogue, and start its results' stores. `given` has the tile's sums and its fetched inputs."""
    acc = given[0]
    slots = (tile.number // G.filter_tiles, tile.number % G.filter_tiles)
    for i in gl.static_range(len(staging.inputs)):
        mbarrier.wait(staging.barriers[i], tile.phase)
        given += (as_matrix(staging.inputs[i], G.block_m, G.block_n, G.transposed).load(acc.type.layout),)
    if LOAD_PLANE is not None:
        given += (staging.outputs[0].load(acc.type.layout),)
    if len(staging.outputs) > 0:
        # The wait comes before the arithmetic, so that results can leave the registers as they are made.
        if G.buffers.one_for_both_consumers and not G.buffers.reuses_input:
            wait_turn(order_barriers, BUFFER_TURN, CONSUMER, tile.phase)
        tma.store_wait(0)
        thread_barrier()
        results = EPILOGUE(tensors.args, given, tile.coords, tile.masks, slots)
        if G.plane_vector:
            plane = gl.broadcast(results[0], acc)[0]
            store_plane(tensors.args, staging.outputs[0], plane, tile.origin, G, STORE_PLANE)
        else:
            send_outputs(tensors.outputs, staging.outputs, results, acc, tile.origin, G)
        if G.buffers.one_for_both_consumers:
            tma.store_wait(0)
            thread_barrier()
            pass_turn(order_barriers, BUFFER_TURN, CONSUMER)
    else:
        EPILOGUE(tensors.args, given, tile.coords, tile.masks, slots)


@gluon.jit
def consumer(
    tensors: EpilogueTensors,
    queue: TileQueue,
    operands: Operands,
    order_barriers: gl.shared_memory_descriptor,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOAD_PLANE: gl.constexpr,
    STORE_PLANE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """The role of one consumer. Of two, each takes every other tile, and skips the steps of the rest."""
    args, inputs, outputs = tensors.args, tensors.inputs, tensors.outputs
    BITS: gl.constexpr = operands.x_stages.dtype.primitive_bitwidth
    COLUMNS: gl.constexpr = G.block_m if G.transposed else G.block_n
    # Triton cannot issue wider 8-bit wgmmas, nor ptxas any wider ones with the registers that a prologue leaves.
    WIDTH: gl.constexpr = min(COLUMNS, 128 if BITS == 8 or len(G.prologue_chunks) > 0 else 256)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    input_barriers = [make_barriers(1).index(0) for _ in inputs]
    SHARES_INPUT: gl.constexpr = G.buffers.reuses_input and G.buffers.one_for_both_consumers
    input_buffers = tensors.common_buffers if SHARES_INPUT else [buffer_for(tensor_map) for tensor_map in inputs]
    staging = Staging(
        input_buffers, input_barriers, output_buffers_for(outputs, tensors.common_buffers, input_buffers, G)
    )

    fence_untracked()
    number = queue.first
    first = 0
    for position in range(queue.length):
        piece = piece_of(number, G.channel_steps, G.parts)
        number = tile_at(queue, position + 1)
        origin = tile_origin(piece.tile, G)
        end = first + step_count(origin, piece, G)
        if position % G.consumers == CONSUMER:
            phase = position // G.consumers & 1
            if len(inputs) > 0 and not SHARES_INPUT:
                request_inputs(inputs, input_buffers, input_barriers, origin, piece.finishes, G)
            if LOAD_PLANE is not None:
                load_plane(args, staging.outputs[0], origin, G, LOAD_PLANE)
            coords, masks = tile_coordinates(args, origin, G, LAYOUT)
            fetched = FETCH(args, coords, masks)
            if G.consumers == 2:  # a barrier holds one phase bit, so neither may run a whole ring ahead of the other
                wait_turn(order_barriers, PIPELINE_TURN, CONSUMER, phase)
            acc = multiply(operands, order_barriers, first, end, G, LAYOUT, CONSUMER)
            if G.parts == 1 or piece.finishes:
                if SHARES_INPUT:  # the other's main loop hides this load
                    wait_turn(order_barriers, BUFFER_TURN, CONSUMER, phase)
                    request_inputs(inputs, input_buffers, input_barriers, origin, True, G)
                if G.parts > 1 and not piece.starts:
                    acc = add_pieces(tensors.exchange, (acc,), G.parts)[0]
                tile, given = Tile(piece.tile, origin, coords, masks, phase), (acc,) + fetched
                finish_tile(
                    tensors, staging, order_barriers, tile, given, G, EPILOGUE, LOAD_PLANE, STORE_PLANE, CONSUMER
                )
            else:  # the program's first piece, so it has the buffer's first turn
                send_piece(tensors.exchange, (acc,))
                if SHARES_INPUT:
                    request_inputs(inputs, input_buffers, input_barriers, origin, False, G)
                if G.buffers.one_for_both_consumers:
                    pass_turn(order_barriers, BUFFER_TURN, CONSUMER)
        first = end
    tma.store_wait(0)
