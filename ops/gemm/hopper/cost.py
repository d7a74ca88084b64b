"""How long the Hopper kernel takes."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...engine.cost import LINE_BYTES, longer, memory_microseconds
from ...hopper.budgets import CONSUMER_REGISTERS, MIN_STAGES
from ...hopper.pieces import Share, busiest_share
from ...ir.buckets import typical_batches
from ...ir.operation import Operation
from ...ir.pointwise import Pointwise
from ...ir.pointwise_modes import Kind, PointwiseMode
from ...ir.size import cdiv, estimate_at, largest_batch_of
from ...program.device import Device
from ...program.schedule import balance
from ..copies import repack_microseconds
from ..problem import ConvAxis
from .paths import full_size, has_pixels_adjacent
from .plan import KernelPlan
from .tiling import axis_at, mean_taps, schedule_of

_OTHER_REGISTERS = 36  # of a consumer, beside its sums and vectors
_LONE_VECTOR = 1.15
_SECTOR_PIXELS = 16  # of a 16-bit plane
CACHED_BYTES = 24 << 20
"""The traffic up to which programs may read an operand at different times, and still find it in the cache."""
_DRIFTING_BYTES = 250 << 20  # beyond which too few layers are timed to say that drift still grows
_FEW_WAVES = 6  # up to which the schedule is worked out, since its unevenness then counts


class Rates(NamedTuple):
    """The cost model's constants, which `python -m benchmarks.rates fit` works out from saved timings."""

    product_bytes: float = 4920
    """Rows x columns x bytes of depth that wgmma multiplies per cycle."""
    shared_bytes: float = 361
    """Bytes per cycle that shared memory moves."""
    box_bytes: float = 6820
    """Bytes per cycle that TMA loads."""
    box_row: float = 1.22
    """Cycles per row of a box of x."""
    interleaved_line: float = 2.08
    """Cycles per line of memory in an interleaved box."""
    vector_row: float = 1.78
    """Cycles per vector of NCHW_VECT_C, where they are not interleaved."""
    filter_row: float = 0.652
    """Cycles per row of a box of w."""
    missing_row: float = 3.54
    """Further cycles for one that lies past the last filter."""
    ragged_row: float = 4.1
    """Further cycles for a row that the tensor ends in the middle of."""
    step: float = 10.8
    """Cycles that any step of the main loop takes."""
    pairs_step: float = 40.6
    """Further cycles for a step that reads one side of pairs of pixels."""
    thin_step: float = 2.87
    """Further cycles for a step of a single wgmma per 32 bytes of depth, which hides less of that."""
    dependent: float = 22.3
    """The fewest cycles of a wgmma that needs the sums of the one just before it."""
    per_instruction: float = 5.02
    """Further cycles for each wgmma, which narrow ones have more of."""
    lone_warpgroup: float = 0.888
    """The time of wgmmas where four warps issue them, over that where eight do."""
    shallow: float = 1.05
    """How much longer a step takes where a prologue has too few stages of x."""
    latency: float = 1470
    """Cycles from a stage's release until it is full again. The other stages' steps hide them."""
    cache_bytes: float = 35.3
    """Bytes per cycle and SM that the cache delivers, where all the SMs load at once."""
    shared_load: float = 0.593
    """What is left of that cost for a load which many SMs make at once."""
    multicast_x: float = 0.783
    """What is left of that again for x, where a cluster shares it."""
    multicast_w: float = 0.553
    """And for w."""
    multicast_rows: float = 0.625
    """What is left of TMA's cycles for a box, where the programs of a cluster take turns at it."""
    cluster_step: float = 7.95
    """Further cycles for a step, which waits for the slower program of its cluster."""
    cluster_microseconds: float = 0.589
    """Further time for a launch in clusters."""
    trimmed_step: float = 3.59
    """Further cycles for a step of a trimmed tile."""
    trimmed_microseconds: float = 0.0341
    """Further time for a launch of trimmed tiles."""
    trimmed_sums: float = 0.149
    """The share of their time in the epilogue that the sums which are trimmed away still take."""
    epilogue: float = 358
    """Cycles that any tile's epilogue takes."""
    input_latency: float = 864
    """Further cycles where the consumers share a buffer, for its input to arrive and its output to leave."""
    per_sum: float = 4.01
    """Cycles for each accumulator element that a thread holds."""
    per_operation: float = 0.552
    """Cycles per accumulator element, for each operation of the epilogue."""
    eight_warps: float = 1.07
    """How much longer each element takes where two warps of a consumer share a scheduler."""
    per_exchanged_column: float = 8.16
    """Cycles for each filter of a tile and each reduction, where the pixels lie across the threads."""
    per_unstaged_tensor: float = 48.9
    """Cycles per accumulator element, for each full-size tensor that goes through pointers."""
    per_unstaged_plane: float = 16.3
    """The same where the results have their pixels adjacent, as a warp's threads do."""
    per_scattered_byte: float = 2.46
    """Cycles per accumulator element, for each 8-bit tensor that a transposed tile stages."""
    per_stored_line: float = 0.0903
    """Cycles for each line of memory that a staged tensor of NCHW_VECT_C touches."""
    per_spilled_register: float = 0.0837
    """Cycles per accumulator element, for each register that the sums and the per-channel vectors need and lack."""
    per_plane_vector: float = 32.4
    """Cycles for each vector of a plane that a thread moves."""
    per_plane_run: float = 189
    """Cycles for each run of adjacent pixels in a plane's box, shared among those pixels."""
    per_cut_plane: float = 8.92
    """Further cycles per accumulator element, where boxes end in the middle of a plane's sectors of memory."""
    exchange: float = 2290
    """Cycles until a piece's sums have reached the program that finishes its tile."""
    per_exchanged: float = 22.6
    """Cycles for every 256 sums of a piece that a program sends or adds."""
    promotion: float = 228
    """Cycles for which the tensor cores stand still when FP8's sums are promoted."""
    per_promoted: float = 5.97
    """Further cycles for every 256 sums."""
    strip_promotion: float = 227
    """The same for a step that is promoted in strips, where one warpgroup's wgmmas hide most of the other's wait."""
    prologue_step: float = 261
    """Cycles for the prologue's barriers and fence. They are hidden where one load of x serves several steps."""
    per_element: float = 6.87
    """Cycles for each element that one prologue thread computes."""
    per_prologue_operation: float = 4.85
    """Further cycles per such element, for each operation of the prologue."""
    byte_share: float = 0.532
    """Of that time, what an int8 element takes."""
    crowded: float = 1.48
    """How much longer it takes in a crowded prologue, which waits for its loads."""
    second_warpgroup: float = 0.843
    """The prologue's time with two warpgroups, over that with one. Shared memory's bandwidth sets its pace."""
    second_crowded_warpgroup: float = 0.757
    """The same in a crowded prologue, where each warpgroup hides the other's waits for its loads."""
    with_parts: float = 1.02
    """How much longer a kernel takes for being able to cut its sums."""
    rereading: float = 0.283
    """The share of their loads that come from memory, where large operands are read by pieces that are out of step."""
    split_line: float = 0.127
    """The share of a result's bytes that move again, where two tiles of filters meet within a line of memory."""
    staged_input: float = 0.0779
    """The share by which a staged input's bytes count more, since only one tile of it is on its way at a time."""
    drift: float = 0.375
    """The further share in a launch so long that its programs drift apart, and scatter memory's reads and writes."""
    traffic_share: float = 0.844
    """Of the bytes that move, those that the cache does not spare memory."""
    exposed_loop: float = 0.318
    """The share of one tile's main loop during which memory is idle, as the kernel starts and ends."""
    exposed_epilogue: float = 0.081
    """And that of its epilogue."""
    sharpness: float = 4.69
    """The power with which `longer` combines what a step does at once."""
    launch_microseconds: float = 2.16
    overlap: float = 0.395
    """The share of the shorter of computing and moving that the longer does not hide."""


RATES = Rates()


def _longer(a: float, b: float) -> float:
    return longer(a, b, RATES.sharpness)


def instruction_cycles(rows: int, columns: int, depth_bytes: int, size: int, written: float) -> float:
    """The cycles of a wgmma of this shape from shared memory, while TMA writes this many bytes to it.

    Each instruction reads 64 rows and all its columns, so narrow ones are bound by shared memory.
    """
    volume, width = rows * columns * depth_bytes, min(columns, 128 * size)
    return _longer(volume / RATES.product_bytes, (volume * (1 / 64 + 1 / width) + written) / RATES.shared_bytes)


def with_memory(cycles: float, traffic: float, device: Device) -> float:
    """Microseconds for a launch that computes for this many cycles, and moves this many bytes."""
    busy, moving = cycles / device.cycles_per_microsecond, RATES.traffic_share * memory_microseconds(traffic, device)
    return RATES.launch_microseconds + max(busy, moving) + RATES.overlap * min(busy, moving)


class _Busiest(NamedTuple):
    """The work of the program that ends last."""

    tiles: int
    """Those whose epilogues it runs."""
    taps: float
    """Of all its tiles and pieces."""
    exchange_cycles: float = 0
    stray_taps: float = 0
    """Those of its pieces that no neighbour loads at the same time."""


def microseconds(plan: KernelPlan) -> list[float]:
    """The estimates for the kernel and the copies before it, at each typical batch of the bucket up to its largest.

    Of two consumers, one's epilogue hides under the other.
    """
    device, problem, tile = plan.device, plan.problem, plan.tile
    largest = largest_batch_of(*(axis.outputs for axis in tile.axes))
    steps, epilogue = plan.shared.pipeline.column_taps * tile.channel_steps, _epilogue_cycles(plan)
    per_tap, bytes_per_tap = steps * _step_cycles(plan), steps * sum(_step_bytes(plan))
    cached_per_tap = steps * _cached_step_bytes(plan)
    copying_x = repack_microseconds(plan.x_source, plan.paths.x.tensor, device)
    copying_w = 0 if problem.w_is_weights else repack_microseconds(problem.w, plan.paths.w.tensor, device)
    found = []
    for batch in typical_batches(largest):
        axes = tuple(axis_at(axis, batch) for axis in tile.walked_axes)
        busiest = _in_pieces(plan, axes) if plan.config.parts > 1 else _whole(*plan.by_clusters(axes))
        looping = busiest.taps * per_tap
        cycles = looping + busiest.tiles * epilogue
        if plan.config.consumers == 2:
            in_turns = (busiest.tiles - 1) * epilogue if plan.shared.buffers.one_for_both_consumers else 0
            cycles = max(looping, (cycles - epilogue) / 2, in_turns) + epilogue
        loaded = tile.filter_tiles * math.prod(axis.tiles * mean_taps(axis) for axis in axes) * cached_per_tap
        cycles = _longer(cycles, loaded / (RATES.cache_bytes * device.multiprocessors))
        traffic = _traffic(plan, batch)
        if traffic > CACHED_BYTES:
            traffic += RATES.rereading * busiest.stray_taps * bytes_per_tap * plan.programs
        exposed = RATES.exposed_loop * looping / busiest.tiles + RATES.exposed_epilogue * epilogue
        running = with_memory(max(0, cycles - exposed), traffic, device)
        running += (exposed + busiest.exchange_cycles) / device.cycles_per_microsecond
        running *= RATES.with_parts if plan.config.parts > 1 else 1
        running += RATES.cluster_microseconds if plan.config.cluster_size > 1 else 0
        running += RATES.trimmed_microseconds if plan.config.pixels else 0
        found.append(copying_x * batch / largest + copying_w + running)
    return found


def _cached_step_bytes(plan: KernelPlan) -> float:
    """What one step's loads cost the cache, which gives the same lines to several SMs more cheaply."""
    x_bytes, w_bytes = _step_bytes(plan)
    x = x_bytes * (RATES.shared_load + (1 - RATES.shared_load) / plan.tile.filter_tiles)
    w = w_bytes * (RATES.shared_load + (1 - RATES.shared_load) / _sharers_of_w(plan))
    x *= RATES.multicast_x if plan.config.cluster_n > 1 else 1
    w *= RATES.multicast_w if plan.config.cluster_m > 1 else 1
    return x + w


def _sharers_of_w(plan: KernelPlan) -> float:
    """The programs that load the same tile of w at once."""
    side_by_side = max(1, plan.programs / plan.tile.filter_tiles)
    return min(side_by_side, int(plan.tile.axes[-1].tiles)) if plan.problem.w_per_image else side_by_side


def _traffic(plan: KernelPlan, batch: int) -> float:
    """The group's bytes, less those of x that a stride steps over. Memory moves NCHW_VECT_C's vectors in pairs."""
    *outer, columns = plan.tile.axes
    read = math.prod(min(1, axis.taps / axis.stride) for axis in (outer if plan.paths.x.lanes else (*outer, columns)))
    x, traffic = plan.paths.x.tensor, float(estimate_at(plan.group.traffic, batch))
    for view in plan.paths.epilogue.staged_outputs:
        pixel_bytes = plan.problem.filters * view.tensor.data_type.size
        if plan.tile.filter_tiles > 1 and pixel_bytes % LINE_BYTES and not view.lanes:
            split_lines = (plan.tile.filter_tiles - 1) * LINE_BYTES / pixel_bytes
            traffic += RATES.split_line * split_lines * estimate_at(view.tensor.nbytes, batch)
    staged = sum(estimate_at(view.tensor.nbytes, batch) for view in plan.paths.epilogue.staged_inputs)
    traffic += staged * (RATES.staged_input + RATES.drift * min(1, traffic / _DRIFTING_BYTES) ** 2)
    if plan.paths.copies_x:
        return traffic
    if x.vector_count > 1 and columns.box * plan.config.row_pixels == 1:
        read *= _LONE_VECTOR  # a box of one column uses half of each pair
    return traffic - int((1 - read) * estimate_at(x.packed_element_count, batch) * x.data_type.size)


def _step_pixels(plan: KernelPlan) -> float:
    """Those of x that the average step loads."""
    return sum(load.pixels for load in plan.tile.loads) * plan.config.row_pixels / plan.shared.pipeline.column_taps


def _step_bytes(plan: KernelPlan) -> tuple[float, int]:
    """What one step of the main loop loads of x, and of w."""
    filters = 0 if plan.shared.pipeline.resident_steps else plan.config.block_n
    block_c, x_size = plan.tile.block_c, plan.paths.x.tensor.data_type.size
    return _step_pixels(plan) * block_c * x_size, filters * block_c * plan.problem.operand_type.size


def _loading_cycles(plan: KernelPlan) -> float:
    """For TMA to move one step's boxes."""
    config, lanes, x_bytes = plan.config, plan.x_vectors.lanes, _step_bytes(plan)[0]
    filters = 0 if plan.shared.pipeline.resident_steps else config.block_n
    rows = _step_pixels(plan) * plan.tile.block_c / (lanes or plan.tile.block_c)
    per_row = RATES.vector_row if lanes else RATES.box_row
    if plan.x_vectors.units:
        rows = _lines(plan) * x_bytes / plan.tile.axes[-1].box / (lanes * plan.problem.operand_type.size)
        per_row = RATES.interleaved_line
    missing = 1 - plan.problem.filters / (plan.tile.filter_tiles * config.block_n)
    x, w = rows * per_row + x_bytes / RATES.box_bytes, filters * (RATES.filter_row + missing * RATES.missing_row)
    x *= RATES.multicast_rows if config.cluster_n > 1 else 1
    w *= RATES.multicast_rows if config.cluster_m > 1 else 1
    if plan.problem.group_channels % plan.tile.block_c:
        return x + w + (rows * (not lanes) + filters) * RATES.ragged_row / plan.tile.channel_steps
    return x + w


def _step_cycles(plan: KernelPlan) -> float:
    """For one step of the main loop, which takes as long as its wgmmas or its loads."""
    config, size = plan.config, plan.problem.operand_type.size
    step_bytes = plan.tile.block_c * size
    shape = (config.block_n, config.tile_pixels) if config.transposed else (config.block_m, config.block_n)
    multiplying = instruction_cycles(*shape, step_bytes, size, sum(_step_bytes(plan)))
    multiplying *= RATES.lone_warpgroup if config.warps == 4 else 1
    multiplying += RATES.per_instruction * (shape[0] // 64) * cdiv(shape[1], 128 * size) * (step_bytes // 32)
    is_thin = shape[0] == 16 * config.warps  # a warpgroup has a single wgmma per 32 bytes of depth
    if is_thin:
        multiplying = _longer(multiplying, RATES.dependent * (step_bytes // 32))
    loading = _loading_cycles(plan)
    if plan.paths.computes_x:
        prologue = plan.group.prologue_of(plan.problem.x)  # whose ReLU is folded into its last rounding
        operations = _operations(op for op in prologue if op.desc.mode is not PointwiseMode.RELU_FWD)
        second = RATES.second_crowded_warpgroup if plan.paths.prologue_is_crowded else RATES.second_warpgroup
        elements = _step_pixels(plan) * plan.tile.block_c / 128 * (second if plan.warpgroups == 5 else 1)
        computing = elements * (RATES.per_element + operations * RATES.per_prologue_operation)
        computing *= RATES.crowded if plan.paths.prologue_is_crowded else 1
        waiting = RATES.prologue_step if plan.shared.pipeline.column_taps == 1 else 0
        loading = max(loading, waiting + computing * (RATES.byte_share if size == 1 else 1))
    cycles = RATES.step + _longer(multiplying, loading) + config.pairs * RATES.pairs_step
    cycles += RATES.trimmed_step if config.pixels else 0
    cycles += RATES.cluster_step if config.cluster_size > 1 else 0
    if plan.shared.pipeline.resident_steps and is_thin:
        cycles += RATES.thin_step
    if plan.promotes_in_strips:
        cycles += RATES.strip_promotion
    elif plan.promotes:
        cycles += (RATES.promotion + config.block_m * config.block_n / 256 * RATES.per_promoted) / plan.promotion_steps
    pipeline = plan.shared.pipeline
    if plan.paths.computes_x and pipeline.x_stages < MIN_STAGES:  # three roles each want a stage of x
        cycles *= RATES.shallow
    steps_per_stage = pipeline.column_taps / len(pipeline.loads) if pipeline.resident_steps else 1
    return _longer(cycles, RATES.latency / ((pipeline.stages - 1) * steps_per_stage))


def _lines(plan: KernelPlan) -> float:
    """The lines of memory in a row of an interleaved box. The row is seldom aligned where there are several taps."""
    columns = plan.tile.axes[-1]
    return columns.box * plan.x_vectors.units / 8 + (0.5 if columns.taps > 1 or columns.size % 4 else 0)


def _operations(operations: Iterable[Operation]) -> int:
    """A count in which a function of real numbers weighs as much as eight plain operations."""
    return sum(8 if isinstance(op, Pointwise) and op.rule.kind is Kind.REAL else 1 for op in operations)


def _epilogue_cycles(plan: KernelPlan) -> float:
    """For one consumer to finish one tile."""
    config, paths = plan.config, plan.paths.epilogue
    operations = _operations(plan.group.epilogue) + len(plan.group.reductions)
    scattered = config.transposed * sum(
        staged.tensor.data_type.size == 1 for staged in (*paths.staged_inputs, *paths.staged_outputs)
    )
    per_sum = RATES.per_sum + operations * RATES.per_operation
    has_planes = any(has_pixels_adjacent(tensor, plan.problem) for tensor in full_size(plan.group.stored, plan.group))
    per_unstaged = RATES.per_unstaged_plane if has_planes else RATES.per_unstaged_tensor
    per_sum += paths.through_pointers * per_unstaged + scattered * RATES.per_scattered_byte
    per_sum += _spilled_registers(plan) * RATES.per_spilled_register
    if plan.plane_vector:
        per_plane = RATES.per_plane_vector / plan.plane_vector + RATES.per_plane_run / _plane_run(plan)
        columns = plan.tile.axes[-1]
        if columns.tiles > 1 and int(columns.outputs) % _SECTOR_PIXELS:
            per_plane += RATES.per_cut_plane
        per_sum += (1 + bool(paths.input_plane)) * per_plane
    per_sum *= RATES.eight_warps if config.warps == 8 else 1
    per_sum *= 1 - (1 - RATES.trimmed_sums) * (1 - config.tile_pixels / config.block_m)
    exchanged = 0 if config.transposed else len(plan.group.reductions) * config.block_n
    buffers = plan.shared.buffers
    waiting = RATES.input_latency if buffers.reuses_input and buffers.one_for_both_consumers else 0
    width = plan.tile.axes[-1].box
    vectors = sum(config.block_n / view.lanes for view in (*paths.staged_inputs, *paths.staged_outputs) if view.lanes)
    waiting += vectors * config.block_m / min(width, 4) * RATES.per_stored_line
    return RATES.epilogue + waiting + config.accumulator_registers * per_sum + exchanged * RATES.per_exchanged_column


def _plane_run(plan: KernelPlan) -> int:
    """The pixels of a box that are adjacent in a plane. A short run uses little of each line that it touches."""
    *_, rows, columns = plan.tile.axes
    return columns.box * (rows.box if columns.tiles == 1 else 1)


def _spilled_registers(plan: KernelPlan) -> int:
    """A thread holds a quarter of each per-channel vector, or in a transposed tile only a few of its values."""
    config = plan.config
    if config.transposed:
        return 0
    vectors = plan.paths.epilogue.vector_bytes * config.block_n // 16
    return max(0, config.accumulator_registers + vectors + _OTHER_REGISTERS - CONSUMER_REGISTERS[plan.warpgroups])


def is_cut(plan: KernelPlan) -> bool:
    """Whether the schedule makes use of the plan's parts, at any typical batch."""
    batches = typical_batches(largest_batch_of(*(axis.outputs for axis in plan.tile.axes)))
    return any(_share(plan, [axis_at(axis, batch) for axis in plan.tile.walked_axes]).helpers for batch in batches)


def _share(plan: KernelPlan, axes: Sequence[ConvAxis]) -> Share:
    tiles, taps = plan.tile.filter_tiles * math.prod(axis.tiles for axis in axes), math.prod(map(mean_taps, axes))
    return busiest_share(tiles, plan.programs, plan.config.parts, plan.exchange_taps / max(taps, 1))


def _in_pieces(plan: KernelPlan, axes: tuple[ConvAxis, ...]) -> _Busiest:
    config, steps = plan.config, plan.tile.channel_steps
    share, tile_taps = _share(plan, axes), math.prod(map(mean_taps, axes))
    if not share.helpers:
        return _whole(axes, plan.tile.filter_tiles, plan.programs)
    cut_taps = tile_taps * cdiv(share.parts * steps, config.parts) / steps
    dearest_part = math.prod(cdiv(axis.taps, axis.input_dilation) for axis in axes) / config.parts
    moved = share.helpers + (not share.whole)  # after a whole wave, the pieces have long been sent
    exchanging = RATES.exchange + moved * config.block_m * config.block_n / 256 * RATES.per_exchanged
    taps = max(share.whole * tile_taps + cut_taps, dearest_part)
    return _Busiest(share.whole + 1, taps, exchanging, cut_taps if share.pieces > 1 else 0)


@functools.lru_cache(maxsize=1024)
def _whole(axes: tuple[ConvAxis, ...], filter_tiles: int, programs: int) -> _Busiest:
    waves = cdiv(filter_tiles * math.prod(axis.tiles for axis in axes), programs)
    if waves > _FEW_WAVES:
        return _Busiest(waves, waves * math.prod(map(mean_taps, axes)))
    schedule = schedule_of(axes, filter_tiles, programs)
    taps = schedule.costs * schedule.repeats
    return _Busiest(waves, max(sum(map(taps.__getitem__, row)) for row in balance(taps, programs, schedule.overhead)))
