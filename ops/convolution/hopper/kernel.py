"""The Hopper convolution kernel.

As a matrix product, M is a box of output pixels (images x depth x rows x columns), N is filters, and the reduction runs
over filter taps and input channels. TMA reads zeros outside a tensor, so shifting the box by a tap supplies the
padding, and taps that lie wholly in the padding are skipped.

One program stays on each multiprocessor and works through its row of a schedule. In it, one warp keeps a ring of
shared-memory stages filled, and one or two consumers multiply from the ring and run the epilogue. The epilogue's
full-size tensors are staged: they too travel by TMA, through a buffer per consumer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...runtime.language import await_inputs


@gluon.jit
def tile_origin(tile: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The first image, depth, row, column and filter of a tile."""
    box = tile // G.filter_tiles
    row = box // G.w.tiles
    plane = row // G.h.tiles
    return (
        plane // G.d.tiles * G.n.box,
        plane % G.d.tiles * G.d.box,
        row % G.h.tiles * G.h.box,
        box % G.w.tiles * G.w.box,
        tile % G.filter_tiles * G.block_n,
    )


@gluon.jit
def live_taps(origin: gl.tensor, A: gl.constexpr) -> gl.tuple:
    """The range of taps that reach the input from a box. It is never empty. `schedule.live_taps` counts the same."""
    first = 0
    end = 1
    if A.taps > 1:
        last = gl.minimum(origin + A.box, A.outputs) - 1
        first = gl.minimum(gl.cdiv(gl.maximum(A.padding - last * A.stride, 0), A.dilation), A.taps - 1)
        end = gl.cdiv(gl.maximum(A.size + A.padding - origin * A.stride, 0), A.dilation)
        end = gl.maximum(gl.minimum(end, A.taps), first + 1)
    return first, end


@gluon.jit
def step_count(origin: gl.tuple, G: gl.constexpr) -> gl.tensor:
    d_first, d_end = live_taps(origin[1], G.d)
    h_first, h_end = live_taps(origin[2], G.h)
    w_first, w_end = live_taps(origin[3], G.w)
    return (d_end - d_first) * (h_end - h_first) * (w_end - w_first) * G.channel_steps


@gluon.jit
def map_coordinates(at: gl.tuple, LANES: gl.constexpr) -> gl.tuple:
    """(n, d, h, w, c) in the order of a tensor map. NCHW_VECT_C has no depth, and its vectors come first."""
    return (at[4] // LANES, at[0], at[2], at[3], gl.to_tensor(0)) if LANES else at


@gluon.jit
def as_matrix(
    buffer: gl.shared_memory_descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A box as the pixels x channels matrix that it already is: panels as wide as the swizzle, one after another."""
    layout: gl.constexpr = gl.NVMMASharedLayout(buffer.layout.swizzle_byte_width, buffer.layout.element_bitwidth)
    return buffer._reinterpret(buffer.dtype, [ROWS, COLUMNS], layout)


@gluon.jit
def buffer_for(tensor_map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tensor_map.dtype, tensor_map.block_type.shape, tensor_map.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=1)
    return made


@gluon.jit
def load_tiles(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, work: gl.tuple, ring: gl.tuple, G: gl.constexpr
) -> None:
    x_stages, w_stages, filled, drained = ring
    tiles, count, tile = work
    STAGE_BYTES: gl.constexpr = (G.box_pixels + G.block_n) * G.block_c * x.dtype.primitive_bitwidth // 8
    stage = 0
    phase = 1  # the ring starts drained
    for turn in range(count):
        n, o, p, q, k = tile_origin(tile, G)
        tile = gl.load(tiles + turn + 1)
        first_channel = k // G.group_filters * G.group_channels
        d_first, d_end = live_taps(o, G.d)
        h_first, h_end = live_taps(p, G.h)
        w_first, w_end = live_taps(q, G.w)
        for t in range(d_first, d_end):
            for r in range(h_first, h_end):
                for s in range(w_first, w_end):
                    depth = o * G.d.stride - G.d.padding + t * G.d.dilation
                    row = p * G.h.stride - G.h.padding + r * G.h.dilation
                    column = q * G.w.stride - G.w.padding + s * G.w.dilation
                    tap = (t * G.h.taps + r) * G.w.taps + s
                    if G.flips:
                        tap = G.d.taps * G.h.taps * G.w.taps - 1 - tap
                    for c in range(0, G.group_channels, G.block_c):
                        at = map_coordinates((n, depth, row, column, first_channel + c), G.x_lanes)
                        arrived = filled.index(stage)
                        mbarrier.wait(drained.index(stage), phase)
                        mbarrier.expect(arrived, STAGE_BYTES)
                        tma.async_copy_global_to_shared(x, at, arrived, x_stages.index(stage))
                        tma.async_copy_global_to_shared(w, [tap, k, c], arrived, w_stages.index(stage))
                        phase ^= (stage == G.stages - 1).to(gl.int32)
                        stage = gl.where(stage == G.stages - 1, 0, stage + 1)


@gluon.jit
def multiply(ring: gl.tuple, first: gl.tensor, end: gl.tensor, acc: gl.tensor, G: gl.constexpr) -> gl.base_value:
    """Start the products of these steps. The last is left running, and its stage is not yet handed back."""
    x_stages, w_stages, filled, drained = ring
    running = hopper.warpgroup_mma_init(acc)
    stage = first % G.stages
    phase = first // G.stages & 1
    previous = 0  # not `stage`: Triton would see the same value assigned in the loop, and never carry it
    for step in range(first, end):
        mbarrier.wait(filled.index(stage), phase)
        pixels = as_matrix(x_stages.index(stage), G.block_m, G.block_c)
        filters = as_matrix(w_stages.index(stage), G.block_n, G.block_c)
        running = hopper.warpgroup_mma(pixels, filters.permute((1, 0)), running, is_async=True)
        running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(running,)))
        mbarrier.arrive(drained.index(previous), pred=step > first)
        previous = stage
        phase ^= (stage == G.stages - 1).to(gl.int32)
        stage = gl.where(stage == G.stages - 1, 0, stage + 1)
    return running


@gluon.jit
def tile_coordinates(origin: gl.tuple, G: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The coordinates and masks that hooks take."""
    index = gl.arange(0, G.block_m, gl.SliceLayout(1, LAYOUT))[:, None]
    n = origin[0] + index // (G.w.box * G.h.box * G.d.box)
    d = origin[1] + index // (G.w.box * G.h.box) % G.d.box
    h = origin[2] + index // G.w.box % G.h.box
    w = origin[3] + index % G.w.box
    k = origin[4] + gl.arange(0, G.block_n, gl.SliceLayout(0, LAYOUT))[None, :]
    n_ok = (n < G.n.outputs) & (index < G.box_pixels)
    return (n, d, h, w, k), (n_ok, d < G.d.outputs, h < G.h.outputs, w < G.w.outputs, k < G.K)


@gluon.jit
def request_inputs(inputs: gl.tuple, buffers: gl.tuple, arrived: gl.tuple, origin: gl.tuple, G: gl.constexpr) -> None:
    if G.recycles:
        tma.store_wait(0)
    gl.thread_barrier()
    for i in gl.static_range(len(inputs)):
        mbarrier.expect(arrived[i], G.box_pixels * G.block_n * inputs[i].dtype.primitive_bitwidth // 8)
        tma.async_copy_global_to_shared(inputs[i], map_coordinates(origin, G.input_lanes[i]), arrived[i], buffers[i])


@gluon.jit
def send_outputs(
    outputs: gl.tuple, buffers: gl.tuple, results: gl.tuple, like: gl.tensor, origin: gl.tuple, G: gl.constexpr
) -> None:
    tma.store_wait(0)
    gl.thread_barrier()
    for i in gl.static_range(len(outputs)):
        as_matrix(buffers[i], G.block_m, G.block_n).store(gl.broadcast(results[i], like)[0])
    hopper.fence_async_shared()
    gl.thread_barrier()
    for i in gl.static_range(len(outputs)):
        tma.async_copy_shared_to_global(outputs[i], map_coordinates(origin, G.output_lanes[i]), buffers[i])


@gluon.jit
def consume_tiles(
    tensors: gl.tuple,
    work: gl.tuple,
    ring: gl.tuple,
    turns: gl.shared_memory_descriptor,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    ME: gl.constexpr,
) -> None:
    args, inputs, outputs = tensors
    tiles, count, tile = work
    BITS: gl.constexpr = ring[0].dtype.primitive_bitwidth
    ACCUMULATOR: gl.constexpr = gl.int32 if ring[0].dtype.is_int() else gl.float32
    WIDTH: gl.constexpr = min(G.block_n, 16 * BITS)  # Triton cannot issue 8-bit instructions wider than 128
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [G.warps, 1], [16, WIDTH, 256 // BITS])
    arrived = [barriers(1).index(0) for _ in inputs]
    input_buffers = [buffer_for(tensor_map) for tensor_map in inputs]
    output_buffers: gl.tuple = ()
    for i in gl.static_range(len(outputs)):
        output_buffers += (input_buffers[0] if G.recycles and i == 0 else buffer_for(outputs[i]),)

    first = 0
    for turn in range(count):
        origin = tile_origin(tile, G)
        slots = (tile // G.filter_tiles, tile % G.filter_tiles)
        tile = gl.load(tiles + turn + 1)
        end = first + step_count(origin, G)
        if turn % G.consumers == ME:
            lap = turn // G.consumers & 1
            if len(inputs) > 0:
                request_inputs(inputs, input_buffers, arrived, origin, G)
            coords, masks = tile_coordinates(origin, G, LAYOUT)
            fetched = FETCH(args, coords, masks)
            if G.consumers == 2:  # a barrier holds one phase bit, so neither may run laps ahead of the ring
                mbarrier.wait(turns.index(ME), lap ^ (1 - ME))
            running = multiply(ring, first, end, gl.zeros([G.block_m, G.block_n], ACCUMULATOR, LAYOUT), G)
            if G.consumers == 2:
                mbarrier.arrive(turns.index(1 - ME))
            acc = hopper.warpgroup_mma_wait(0, deps=(running,))
            mbarrier.arrive(ring[3].index((end - 1) % G.stages))

            given = (acc,) + fetched
            for i in gl.static_range(len(inputs)):
                mbarrier.wait(arrived[i], lap)
                given += (as_matrix(input_buffers[i], G.block_m, G.block_n).load(LAYOUT),)
            if len(outputs) > 0:
                send_outputs(outputs, output_buffers, EPILOGUE(args, given, coords, masks, slots), acc, origin, G)
            else:
                EPILOGUE(args, given, coords, masks, slots)
        first = end
    tma.store_wait(0)


@gluon.jit
def hopper_conv_kernel(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    args: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: gl.tensor,
    G: gl.constexpr,
    FETCH: gl.constexpr,
    EPILOGUE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    row = schedule + gl.program_id(0) * G.row_length
    work = (row + 1, gl.load(row), gl.load(row + 1))
    ring = (
        gl.allocate_shared_memory(x.dtype, [G.stages] + x.block_type.shape, x.layout),
        gl.allocate_shared_memory(w.dtype, [G.stages] + w.block_type.shape, w.layout),
        barriers(G.stages),
        barriers(G.stages),
    )
    turns = barriers(2)
    tensors = (args, inputs, outputs)
    await_inputs(OVERLAP)
    if G.consumers == 2:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(1))),
                (load_tiles, (x, w, work, ring, G)),
            ],
            [G.warps, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume_tiles, (tensors, work, ring, turns, G, FETCH, EPILOGUE, gl.constexpr(0))),
                (load_tiles, (x, w, work, ring, G)),
            ],
            [1],
            [40],
        )
