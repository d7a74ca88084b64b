"""The Hopper kernel for fprop, dgrad and matmul.

M is a box of output pixels (rows x images x depth x columns), N is filters, and the sum runs over filter taps and input
channels. TMA reads zeros outside a tensor, so shifting the box by a tap supplies the padding, and taps that lie wholly
in the padding are skipped.

The kernel is persistent and warp-specialised. One producer warp keeps a pipeline of shared-memory stages full, and one
or two warpgroups run the prologue, if any (`producers.py`). One or two consumers issue the wgmmas (`main_loop.py`) and
run the epilogue (`consumer.py`), whose full-size tensors pass through shared memory (`staging.py`).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...codegen.language import pdl_wait
from ...hopper.amended_instructions import start_cluster
from ...hopper.budgets import PROLOGUE_PRODUCER_REGISTERS, TMA_PRODUCER_REGISTERS
from ...hopper.pipeline import make_order_barriers
from ...hopper.stream_k import read_exchange
from ...hopper.tile_queue import read_queue
from .consumer import EpilogueTensors, consumer
from .main_loop import TURNS
from .operands import allocate_operands
from .producers import prologue_producer, tma_producer
from .staging import first_output_buffer

FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def hopper_conv_kernel(
    x: gl.tuple,
    w: tma.tensor_descriptor,
    args: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: gl.tensor,
    workspace: gl.tuple,
    G: gl.constexpr,
    PROLOGUE_FETCH: gl.constexpr,
    PROLOGUE: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOAD_PLANE: gl.constexpr,
    STORE_PLANE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    queue = read_queue(schedule)
    operands = allocate_operands(x, w, G)
    order = make_order_barriers(TURNS)
    common_buffers = (first_output_buffer(outputs, G),) if G.buffers.one_for_both_consumers else ()
    tensors = EpilogueTensors(args, inputs, outputs, common_buffers, read_exchange(schedule, workspace))
    if G.cluster_size > 1:
        start_cluster()
    pdl_wait(USE_PDL)
    # Each role but the first is given its warps and registers. No variable can hold the roles' constexprs.
    if G.consumers == 2 and PROLOGUE is not None:
        gl.warp_specialize(
            [
                (consumer, (tensors, queue, operands, order, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, FIRST)),
                (consumer, (tensors, queue, operands, order, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, SECOND)),
                (prologue_producer, ((x[0], args), queue, operands, G, PROLOGUE_FETCH, PROLOGUE)),
                (tma_producer, ((x, w), queue, operands, G)),
            ],
            [G.warps, G.prologue_warps, 1],
            [G.consumer_registers, PROLOGUE_PRODUCER_REGISTERS, TMA_PRODUCER_REGISTERS],
        )
    elif G.consumers == 2:
        gl.warp_specialize(
            [
                (consumer, (tensors, queue, operands, order, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, FIRST)),
                (consumer, (tensors, queue, operands, order, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, SECOND)),
                (tma_producer, ((x, w), queue, operands, G)),
            ],
            [G.warps, 1],
            [G.consumer_registers, TMA_PRODUCER_REGISTERS],
        )
    elif PROLOGUE is not None:
        gl.warp_specialize(
            [
                (consumer, (tensors, queue, operands, order, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, FIRST)),
                (prologue_producer, ((x[0], args), queue, operands, G, PROLOGUE_FETCH, PROLOGUE)),
                (tma_producer, ((x, w), queue, operands, G)),
            ],
            [G.prologue_warps, 1],
            [PROLOGUE_PRODUCER_REGISTERS, TMA_PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (tensors, queue, operands, order, G, FETCH, EPILOGUE, LOAD_PLANE, STORE_PLANE, FIRST)),
                (tma_producer, ((x, w), queue, operands, G)),
            ],
            [1],
            [TMA_PRODUCER_REGISTERS],
        )
