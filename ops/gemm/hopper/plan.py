"""How the Hopper kernel is set up for one group and one config: its paths, its tile and its shared memory."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton

from ...engine.protocol import Declined
from ...hopper.budgets import MAX_ACCUMULATOR_REGISTERS, MAX_STAGES, MIN_STAGES, RESERVED_SHARED_BYTES, WARPGROUP
from ...hopper.pieces import exchange_steps
from ...hopper.tma import SWIZZLE_BYTES, TmaView, Vectors
from ...ir.size import cdiv, known_divisor
from ...ir.tensor import Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.schedule import CLUSTER_SIZE, MOST_CUT_TILES
from ..problem import ConvAxis, ImplicitGemmProblem
from .config import Config
from .constants import Load, OutputBuffers, PipelineShape
from .paths import ESTIMATING_IDS, MOST_STAGED, OperandPaths, operand_paths
from .tiling import (
    MOST_HALO_TAPS,
    BoxLimits,
    axis_of_pairs,
    boxed_axis,
    choose_box,
    in_pairs,
    loads_in_use,
    loads_of,
    mean_taps,
)
from .views import merged_conv_axes

_LONG_SUM = 12  # steps, under which a consumer's epilogue ends before the other's begins
_DEEP_PIPELINE = 6  # stages, past which another is not worth a wait in the epilogue
_FEWEST_STEPS_FOR_HALVES = 8
_FEWEST_REUSES = 2  # tiles of a program, for its filters to stay in shared memory
_MOST_IDLE = 0.05  # the share of the SMs, or of the wgmmas, that may go to waste for that
_FEWEST_BYTES_AHEAD = 64 * 1024  # in x's ring, to hide the latency of memory
_CACHED_W_BYTES = 12 << 20  # which the cache keeps while x and the results pass through it
_CROWDING_BYTES = 64 * 1024  # of a staging buffer, two of which leave a pipeline of three stages
PROMOTION_INTERVAL = 384
"""The most products that the FP8 instructions add up in their own precision: a halo's three taps of 128 channels."""
_PROLOGUE_CHUNK_BYTES = 2048  # of a stage, which each of the prologue's warps holds at once
_CROWDED_CHUNK_BYTES = 512  # the same for a crowded prologue, which would spill with more


@dataclass(frozen=True)
class TileShape:
    """The box of pixels that a tile covers, and the steps of its sum."""

    axes: tuple[ConvAxis, ...]
    """Image, depth, row and column, each with its box."""
    walked_axes: tuple[ConvAxis, ...]
    """The same, less the taps that a halo serves. With pairs, the columns count those."""
    loads: tuple[Load, ...]
    """Of one column of taps, or with pairs of them all. The first is the largest."""
    block_c: int
    """The channels of one step."""
    channel_steps: int
    filter_tiles: int

    @property
    def count(self) -> int:
        return self.filter_tiles * math.prod(axis.tiles for axis in self.axes)

    @property
    def is_product(self) -> bool:
        """Whether the pixels are one long row, all of whose boxes take the same steps."""
        *outer, columns = self.axes
        return all(axis == ConvAxis() for axis in outer) and columns.taps == columns.input_dilation == 1

    @property
    def steps(self) -> int:
        """Of a tile that skips no taps."""
        return self.channel_steps * math.prod(axis.taps for axis in self.axes)

    @property
    def live_steps(self) -> float:
        """Of those, the ones that meet x in a strided dgrad's average tile."""
        return self.steps / math.prod(axis.input_dilation for axis in self.axes)


@dataclass(frozen=True)
class SharedMemoryPlan:
    """The shared-memory plan of one config: its pipeline's depth and its staging buffers."""

    pipeline: PipelineShape
    buffers: OutputBuffers
    prologue_chunks: tuple[int, ...]


@dataclass(frozen=True)
class KernelPlan:
    """All that follows from a group, a config and a device."""

    group: Group
    problem: ImplicitGemmProblem
    config: Config
    device: Device
    paths: OperandPaths
    tile: TileShape
    shared: SharedMemoryPlan

    @property
    def x_source(self) -> Tensor:
        """What the kernel's x is a copy of, or else that x itself."""
        return self.problem.x if self.paths.copies_x else self.paths.x.tensor

    @property
    def prologue_warps(self) -> int:
        return prologue_warps(self.config) if self.paths.computes_x else 0

    @property
    def warpgroups(self) -> int:
        """The most that the kernel has, by which its registers are budgeted."""
        return 3 + self.prologue_warps // WARPGROUP

    @property
    def programs(self) -> int:
        """The most that run. Taking every such tile in turn, each must keep to the filters that it has resident."""
        spare = self.device.multiprocessors % self.tile.filter_tiles if self.shared.pipeline.resident_steps else 0
        return self.device.multiprocessors - spare

    @property
    def band(self) -> int:
        """The schedule's, for a product whose w is too large to stay in the cache from wave to wave. Otherwise 0."""
        boxes = math.isqrt(self.programs * self.config.block_n // self.config.tile_pixels)  # of a square wave
        is_wide = self.tile.filter_tiles * boxes > self.programs and self.paths.w.tensor.nbytes > _CACHED_W_BYTES
        return boxes if self.tile.is_product and is_wide and not self.shared.pipeline.resident_steps else 0

    def by_clusters(self, axes: Sequence[ConvAxis]) -> tuple[tuple[ConvAxis, ...], int, int]:
        """These axes, the tiles of filters and the programs, where a cluster counts as one program with one tile."""
        config, (*outer, columns) = self.config, axes
        joined = (*outer, boxed_axis(columns, columns.box * config.cluster_m))
        return joined, self.tile.filter_tiles // config.cluster_n, self.programs // config.cluster_size

    @property
    def exchange_taps(self) -> float:
        """What being cut adds to a piece, in the unit of the schedule's costs."""
        config, tile = self.config, self.tile
        steps = exchange_steps(config.block_m, config.block_n, tile.block_c * self.problem.operand_type.size)
        return steps / (tile.channel_steps * self.shared.pipeline.column_taps)

    @property
    def promotes(self) -> bool:
        """Whether the FP8 instructions' sums must be added to float32 ones on the way."""
        return bool(self.config.fp8) and self.tile.steps * self.tile.block_c > PROMOTION_INTERVAL

    @property
    def promotes_in_strips(self) -> bool:
        """Whether it promotes half of its filters at a time, since a whole second set of sums would not fit."""
        return self.promotes and 2 * self.config.accumulator_registers > MAX_ACCUMULATOR_REGISTERS

    @property
    def promotion_steps(self) -> int:
        """The steps between two promotions, or 0 if there are none."""
        if not self.promotes:
            return 0
        if self.promotes_in_strips:  # a stage is held until both strips have read it
            return 1
        column_taps = self.shared.pipeline.column_taps
        return PROMOTION_INTERVAL // (self.tile.block_c * column_taps) * column_taps

    @property
    def x_view(self) -> TmaView:
        """As it is loaded."""
        return self.paths.x.in_pairs() if self.config.pairs else self.paths.x

    @property
    def x_vectors(self) -> Vectors:
        columns = self.tile.walked_axes[-1]
        return self.x_view.vectors(columns.box, columns.stride)

    @property
    def plane_vector(self) -> int:
        """The adjacent pixels of a plane that a thread moves at once, or 0 if no plane is staged."""
        columns = self.tile.axes[-1]
        return math.gcd(columns.box, known_divisor(columns.outputs), 4) if self.paths.epilogue.output_plane else 0


def plan_kernel(group: Group, config: Config, device: Device, copy_ids: tuple[int, int] = ESTIMATING_IDS) -> KernelPlan:
    """Raises Declined where the group and the config do not fit."""
    problem = ImplicitGemmProblem.of(group).in_fp8() if config.fp8 else ImplicitGemmProblem.of(group)

    def planned(paths: OperandPaths, is_resident: bool) -> KernelPlan:
        tile = tile_shape(problem, config, paths, skips_padding=not is_resident)
        buffers = _output_buffers(config, paths, tile)
        sized = functools.partial(shared_memory_plan, group, problem, config, paths, tile, device, is_resident)
        shared = sized(buffers)
        if shared.pipeline.stages < _DEEP_PIPELINE and _can_store_in_halves(config, paths, tile, buffers):
            shared = max(shared, sized(buffers._replace(in_halves=True)), key=lambda plan: plan.pipeline.stages)
        return KernelPlan(group, problem, config, device, paths, tile, shared)

    paths = operand_paths(group, problem, config, copy_ids)
    try:
        streamed = planned(paths, is_resident=False)
    except Declined:
        if max(len(paths.epilogue.staged_inputs), len(paths.epilogue.staged_outputs)) <= MOST_STAGED[1]:
            raise
        streamed = planned(operand_paths(group, problem, config, copy_ids, MOST_STAGED[1]), is_resident=False)
    if config.fp8:
        _check_promotion(streamed)
    if config.cluster_size > 1:
        check_cluster(streamed)
    elif config.parts > 1:
        check_parts(streamed)
    elif _gains_by_resident_filter(streamed):
        with contextlib.suppress(Declined):
            return planned(streamed.paths, is_resident=True)
    return streamed


def _check_promotion(plan: KernelPlan) -> None:
    if plan.shared.pipeline.column_taps * plan.tile.block_c > PROMOTION_INTERVAL:
        raise Declined(f"a halo's column of taps has more than the {PROMOTION_INTERVAL} products that FP8 may add up")
    config = plan.config
    if plan.promotes_in_strips and (config.block_n < 256 or config.consumers > 1 or config.transposed or config.halo):
        raise Declined(
            "so large a tile is promoted in strips, which need 256 filters, one consumer, no transposing and no halo"
        )


def check_parts(plan: KernelPlan) -> None:
    """Raise Declined unless the plan's sums can be cut into its config's parts."""
    if plan.paths.computes_x or plan.shared.pipeline.resident_steps:
        raise Declined("it cuts no sum beside a prologue or a resident filter")
    if plan.config.parts > plan.tile.channel_steps:
        raise Declined(f"its channels take {plan.tile.channel_steps} step(s), which are fewer than its parts")
    if plan.tile.count > MOST_CUT_TILES:
        raise Declined(f"it cuts sums among at most {MOST_CUT_TILES} tiles")


def check_cluster(plan: KernelPlan) -> None:
    """Raise Declined unless the programs of a cluster take the same steps, with one operand in common."""
    config, problem = plan.config, plan.problem
    if config.cluster_size > CLUSTER_SIZE:
        raise Declined("a cluster shares x or w, and not both")
    if plan.paths.computes_x or plan.shared.pipeline.resident_steps or config.parts > 1:
        raise Declined("it makes no clusters beside a prologue, a resident filter or a sum that is cut")
    if config.cluster_n > 1 and (plan.tile.filter_tiles % config.cluster_n or problem.groups > 1):
        raise Declined("a cluster that shares x needs an even number of tiles of filters, and a single group")
    if config.cluster_m > 1 and (not plan.tile.is_product or plan.group.reductions):  # a spare box has no partial sums
        raise Declined("a cluster that shares w needs a plain product, without reductions")


def _gains_by_resident_filter(streamed: KernelPlan) -> bool:
    """Whether each program would load the same filters several times, and skips few of their taps."""
    tile, programs = streamed.tile, streamed.device.multiprocessors
    if streamed.paths.computes_x:  # the prologue sets the pace
        return False
    if streamed.problem.w_per_image or streamed.promotes_in_strips:
        return False
    if any(axis.input_dilation > 1 for axis in tile.axes) or programs % tile.filter_tiles > _MOST_IDLE * programs:
        return False
    visited = math.prod(mean_taps(axis) / axis.taps for axis in tile.walked_axes)
    return tile.count >= _FEWEST_REUSES * programs and visited > 1 - _MOST_IDLE


def prologue_warps(config: Config) -> int:
    """Two warpgroups hide each other's waits, where a tile is tall enough and the consumers leave the registers."""
    has_room = config.accumulator_registers <= MAX_ACCUMULATOR_REGISTERS // 2
    return 2 * WARPGROUP if has_room and config.block_m > 64 else WARPGROUP


def channels_per_step(problem: ImplicitGemmProblem, config: Config, paths: OperandPaths) -> int:
    """The widest panel that wastes little. With groups it must not reach into the next one."""
    x, size, channels = paths.x, problem.operand_type.size, problem.group_channels
    least = max(x.lanes, SWIZZLE_BYTES[0] // x.tensor.data_type.size)
    widest = SWIZZLE_BYTES[-1] // size // config.row_pixels
    widths = [panel // size for panel in SWIZZLE_BYTES if least <= panel // size <= widest]
    if problem.groups > 1:
        widths = [width for width in widths if channels % width == 0]
        if not widths or problem.group_filters % config.block_n:
            raise Declined(f"its tiles do not divide groups of {channels} channels and {problem.group_filters} filters")
    step_cost = (48 if paths.computes_x else 16) // size  # as if each step had this many more channels
    return min(widths, key=lambda width: cdiv(channels, width) * (width + step_cost))


def _check_pairs(config: Config, paths: OperandPaths, rows: ConvAxis, columns: ConvAxis) -> None:
    x = paths.x
    if not config.halo or x.lanes * x.tensor.data_type.size != SWIZZLE_BYTES[0] or x.strides[-2] != x.lanes:
        raise Declined(f"pairs need a halo, and an x with adjacent vectors of {SWIZZLE_BYTES[0]} bytes")
    if (columns.stride, columns.dilation, columns.input_dilation) != (2, 1, 1) or columns.size % 2:
        raise Declined("pairs need rows of even length, with a stride of 2 and no dilation along them")
    if columns.taps == 1 or rows.taps * columns.taps > MOST_HALO_TAPS:
        raise Declined(f"pairs need two columns of taps or more, and at most {MOST_HALO_TAPS} taps in all")


def trimming_unit(problem: ImplicitGemmProblem) -> int:
    """The pixels of which a trimmed tile has a multiple, as wgmma's columns must."""
    return 16 if problem.operand_type.size == 1 else 8


def _check_trimming(problem: ImplicitGemmProblem, config: Config, paths: OperandPaths, must_be_full: bool) -> None:
    if not config.transposed or config.halo or problem.has_window or paths.computes_x or must_be_full:
        raise Declined("it trims only the transposed tiles of a product, without a prologue or vectorised tensors")
    if config.block_m > 128 * problem.operand_type.size:
        raise Declined("it trims no 8-bit tile of over 128 pixels, which takes two wgmmas")
    if config.pixels % trimming_unit(problem) or not config.block_m // 2 < config.pixels < config.block_m:
        raise Declined(f"a trimmed tile keeps over half of its pixels, in multiples of {trimming_unit(problem)}")


def tile_shape(problem: ImplicitGemmProblem, config: Config, paths: OperandPaths, skips_padding: bool) -> TileShape:
    if config.halo and paths.x.lanes and paths.filters_last:
        raise Declined("a halo needs x or the filter to be channels-last")
    # One copy lays a box's vectors one after another, so they line up with the panels only if the box is full.
    views = (paths.x, *paths.epilogue.staged_inputs, *paths.epilogue.staged_outputs)
    must_be_full = any(view.lanes for view in views)
    if must_be_full and problem.w_per_image:
        raise Declined("it takes no vectorised tensors beside a b for each a")
    conv_axes = tuple(axis._replace(skips_padding=skips_padding) for axis in merged_conv_axes(problem, paths.merge))
    if config.pixels:
        _check_trimming(problem, config, paths, must_be_full)
        axes = tuple(map(boxed_axis, conv_axes, (1, 1, 1, config.pixels)))
    else:
        limits = BoxLimits(config.block_m, must_be_full, config.width, config.height, one_image=problem.w_per_image)
        axes = choose_box(conv_axes, limits, bool(config.halo))
    n, d, h, w = axes
    loads = loads_of(axes, config.halo)
    if config.pairs:
        _check_pairs(config, paths, h, w)
        loads, w = in_pairs(loads, w), axis_of_pairs(w)
    block_c = channels_per_step(problem, config, paths)
    return TileShape(
        axes=axes,
        walked_axes=(n, d, h._replace(taps=1) if config.halo else h, w),
        loads=loads,
        block_c=block_c,
        channel_steps=cdiv(problem.group_channels, block_c),
        filter_tiles=cdiv(problem.filters, config.block_n),
    )


def shared_memory_plan(
    group: Group,
    problem: ImplicitGemmProblem,
    config: Config,
    paths: OperandPaths,
    tile: TileShape,
    device: Device,
    is_resident: bool,
    buffers: OutputBuffers,
) -> SharedMemoryPlan:
    """The deepest pipeline that fits. A stage of x is loaded with the first step that reads it."""
    room = device.shared_bytes - RESERVED_SHARED_BYTES - _staging_bytes(config, paths, buffers)
    if group.reductions:  # the warps of a consumer exchange their sums, of up to 8 bytes
        room -= config.consumers * 8 * config.warps * max(config.block_n, config.block_m)

    row_bytes = tile.block_c * problem.operand_type.size
    x_rows = config.tile_pixels + tile.loads[0].shifts[-1]
    room -= (config.block_m - config.tile_pixels) * row_bytes  # by which the last view of a trimmed tile hangs over
    chunks: tuple[int, ...] = ()
    if paths.computes_x:
        chunk_bytes = _CROWDED_CHUNK_BYTES if paths.prologue_is_crowded else _PROLOGUE_CHUNK_BYTES
        chunk_rows = min(config.block_m, chunk_bytes * prologue_warps(config) // row_bytes)
        chunks = _prologue_chunks(tile.loads[0].pixels, chunk_rows)
        x_rows = 16 * cdiv(max(x_rows, sum(chunks)), 16)  # a narrower input lands halfway, at a whole swizzle
    panels = tile.block_c // paths.x.lanes if config.halo and paths.x.lanes else 1
    column_taps = sum(len(load.taps) for load in tile.loads)
    x_bytes, w_bytes = x_rows * config.row_pixels * row_bytes, config.block_n * row_bytes
    if is_resident:
        stages = min(MAX_STAGES, (room - tile.steps * w_bytes) // x_bytes)
        if stages < MIN_STAGES or (stages < MAX_STAGES and stages * x_bytes < _FEWEST_BYTES_AHEAD):
            raise Declined("the filter leaves too little shared memory for x")
        pipeline = PipelineShape(stages, stages, x_rows, tile.loads, column_taps, panels, tile.steps, config.row_pixels)
        return SharedMemoryPlan(pipeline, buffers, chunks)
    for stages in range(MAX_STAGES, MIN_STAGES - 1, -1):
        x_stages = loads_in_use(tile.loads, stages)
        if x_stages * x_bytes + stages * w_bytes <= room:
            pipeline = PipelineShape(
                stages, x_stages, x_rows, tile.loads, column_taps, panels, row_pixels=config.row_pixels
            )
            return SharedMemoryPlan(pipeline, buffers, chunks)
    raise Declined("its tiles leave too little shared memory for the pipeline")


def _prologue_chunks(pixels: int, rows: int) -> tuple[int, ...]:
    """Chunks of this many rows that cover the pixels. A shorter last one is still a power of two."""
    whole, rest = divmod(pixels, rows)
    last = [triton.next_power_of_2(max(rest, 16))] if rest else []
    return (*[rows] * whole, *last)


def _output_buffers(config: Config, paths: OperandPaths, tile: TileShape) -> OutputBuffers:
    """A lone consumer shares nothing, or it would have to wait for its last store before it started the next tile."""
    if config.consumers == 1:
        return OutputBuffers(False, False, False)

    def are_alike(a: TmaView, b: TmaView) -> bool:
        return (a.tensor.data_type, a.lanes) == (b.tensor.data_type, b.lanes)

    epilogue = paths.epilogue
    inputs, outputs = epilogue.staged_inputs, epilogue.staged_outputs
    reuses_input = bool(inputs and outputs) and are_alike(inputs[0], outputs[0])
    one_for_both_outputs = len(outputs) == 2 and are_alike(*outputs)
    if len(epilogue.returned) != 1 or (reuses_input and len(inputs) > 1) or epilogue.input_plane:
        return OutputBuffers(reuses_input, one_for_both_outputs, False)
    # One buffer makes the consumers' epilogues wait for each other, and pays only where the pipeline is short of room.
    size = epilogue.returned[0].data_type.size
    if reuses_input:
        is_short_of_room = config.block_m * config.block_n * size >= _CROWDING_BYTES
    else:
        is_short_of_room = paths.computes_x or size == 4
    return OutputBuffers(reuses_input, False, tile.live_steps >= _LONG_SUM and is_short_of_room)


def _can_store_in_halves(config: Config, paths: OperandPaths, tile: TileShape, buffers: OutputBuffers) -> bool:
    """Whether a lone output may use its own buffer twice, with half of its filters still making whole lines."""
    outputs = paths.epilogue.staged_outputs
    if len(outputs) != 1 or config.transposed or any(buffers) or tile.live_steps < _FEWEST_STEPS_FOR_HALVES:
        return False
    return config.block_n // 2 * outputs[0].tensor.data_type.size >= SWIZZLE_BYTES[-1]


def _staging_bytes(config: Config, paths: OperandPaths, buffers: OutputBuffers) -> int:
    """What `staging.py` allocates, for all the consumers."""
    output_sizes = [tensor.data_type.size for tensor in paths.epilogue.returned]
    if buffers.one_for_both_outputs:
        del output_sizes[1]
    if buffers.reuses_input:
        del output_sizes[0]
    input_sizes = [view.tensor.data_type.size for view in paths.epilogue.staged_inputs]
    output_copies = 1 if buffers.one_for_both_consumers else config.consumers
    input_copies = output_copies if buffers.reuses_input else config.consumers
    per_element: float = input_copies * sum(input_sizes) + output_copies * sum(output_sizes)
    if buffers.in_halves:
        per_element -= output_copies * output_sizes[0] / 2
    return int(config.block_m * config.block_n * per_element)
