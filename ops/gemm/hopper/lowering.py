"""Put the Hopper kernel's launch together: its tensor maps, hooks, constants and schedule."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.hooks import Arguments, fetch_hook, load_hook, operand_hook, store_hook
from ...codegen.language import TRITON_TYPES
from ...codegen.names import kernel_name
from ...fusion.epilogue import lower_epilogue
from ...fusion.partials import Band
from ...fusion.pointwise import repack
from ...hopper.budgets import CONSUMER_REGISTERS, LAUNCH_REGISTERS, WARPGROUP
from ...hopper.pieces import exchange_workspace
from ...hopper.tma import TmaView
from ...ir.size import formula_of
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Argument, Hook, Launch
from ...program.schedule import Schedule
from .config import Config
from .constants import Constants, kernel_axis
from .plan import KernelPlan, plan_kernel
from .tiling import input_box, schedule_of
from .views import image_map


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_conv_kernel  # only a Triton that `candidates` knows is sure to import it

    plan = plan_kernel(group, config, device, (scratch.new_id(), scratch.new_id()))
    paths, tile = plan.paths, plan.tile
    copies = copy_operands(group, (plan.problem.w, plan.x_source), (paths.w, paths.x), device, scratch)
    schedule = _schedule(plan)
    sums = plan.problem.operand_type.register_type
    workspace = exchange_workspace(schedule, config.block_m * config.block_n, sums, scratch)

    args = Arguments()
    fetch = fetch_hook(args, paths.space, paths.epilogue.fetched)
    boxes = math.prod(axis.tiles for axis in tile.axes)
    bands = [Band("ndhw", config.transposed, boxes), Band("k", 1 - config.transposed, tile.filter_tiles)]
    given, returned = paths.epilogue.given, paths.epilogue.returned
    epilogue = lower_epilogue(group, args, paths.space, bands, device, scratch, plan.problem.blend, given, returned)
    constants = {
        "G": _constants(plan),
        **_prologue_hooks(plan, args),
        "FETCH": fetch,
        "EPILOGUE": epilogue.hook,
        **_plane_hooks(plan, args),
        "USE_PDL": device.has_pdl,
    }
    x, w, inputs, outputs = _tensor_maps(plan)
    main = Launch(
        hopper_conv_kernel,
        schedule.programs,
        (x, w, args.collected(), inputs, outputs, schedule, workspace),
        constants,
        config.warps,
        registers=LAUNCH_REGISTERS[plan.warpgroups],
        extra_warps=WARPGROUP * config.consumers + plan.prologue_warps,
        name=kernel_name(
            "hopper",
            group,
            (config.tile_pixels, config.block_n, tile.block_c),
            bool(config.tf32),
            plan.problem.operand_type,
        ),
    )
    return [*copies, main, *epilogue.finishing]


def copy_operands(
    group: Group, sources: Sequence[Tensor], views: Sequence[TmaView], device: Device, scratch: Scratch
) -> list[Launch]:
    """The launches that fill each view's tensor from its source, unless it is that source, read in place."""
    launches = []
    for source, view in zip(sources, views, strict=True):
        if view.tensor is not source:
            launches += repack(source, view.tensor, device, scratch, group.prologue_of(source))
    return launches


def _schedule(plan: KernelPlan) -> Schedule:
    config = plan.config
    schedule = replace(schedule_of(*plan.by_clusters(plan.tile.walked_axes)), band=plan.band // config.cluster_m)
    if config.parts > 1:
        return replace(schedule, parts=config.parts, overhead=plan.exchange_taps)
    if config.cluster_size > 1:
        return replace(schedule, partner=plan.tile.filter_tiles if config.cluster_m > 1 else 1)
    return schedule


def _constants(plan: KernelPlan) -> Constants:
    config, problem, tile, epilogue = plan.config, plan.problem, plan.tile, plan.paths.epilogue
    n, d, h, w = map(kernel_axis, tile.walked_axes)
    return Constants(
        formula_of(tile.axes[0].outputs),
        formula_of(tile.axes[-1].outputs),
        n,
        d,
        h,
        w,
        plan.shared.pipeline,
        C=problem.groups * problem.group_channels,
        K=problem.filters,
        group_filters=problem.group_filters,
        group_channels=problem.group_channels,
        flips=problem.flips,
        backward=problem.backward,
        w_per_image=problem.w_per_image,
        box_pixels=math.prod(axis.box for axis in tile.axes),
        block_m=config.block_m,
        block_n=config.block_n,
        block_c=tile.block_c,
        filter_tiles=tile.filter_tiles,
        channel_steps=tile.channel_steps,
        parts=config.parts,
        promotion_steps=plan.promotion_steps,
        promotes_in_strips=plan.promotes_in_strips,
        consumers=config.consumers,
        warps=config.warps,
        consumer_registers=CONSUMER_REGISTERS[plan.warpgroups],
        prologue_warps=plan.prologue_warps,
        transposed=bool(config.transposed),
        filters_last=plan.paths.filters_last,
        x_vectors=plan.x_vectors,
        input_vectors=tuple(view.vectors(w.box, w.input_dilation) for view in epilogue.staged_inputs),
        output_vectors=tuple(view.vectors(w.box, w.input_dilation) for view in epilogue.staged_outputs),
        buffers=plan.shared.buffers,
        prologue_chunks=plan.shared.prologue_chunks,
        plane_vector=plan.plane_vector,
        plane_type=TRITON_TYPES[epilogue.output_plane.data_type] if epilogue.output_plane else None,
        cluster_size=config.cluster_size,
        multicasts_x=config.cluster_n > 1,
        multicasts_w=config.cluster_m > 1,
    )


def _tensor_maps(plan: KernelPlan) -> tuple[Argument, ...]:
    """The maps of x (one for each of its loads), of w, of the staged inputs and of the staged outputs."""
    paths, tile, block_m, block_n = plan.paths, plan.tile, plan.config.block_m, plan.config.block_n
    rounds = bool(plan.config.tf32)
    strides, x_columns = [axis.stride for axis in tile.walked_axes], tile.block_c * plan.config.row_pixels
    x = [image_map(plan.x_view, input_box(tile.axes, load), block_m, x_columns, strides) for load in tile.loads]
    rows, columns = (tile.block_c, block_n) if paths.filters_last else (block_n, tile.block_c)
    w = paths.w.tensor_map([1, rows], rows, columns)
    box, steps = [axis.box for axis in tile.axes], [axis.input_dilation for axis in tile.axes]
    stored = block_n // 2 if plan.shared.buffers.in_halves else block_n
    return (
        tuple(replace(each, rounds_to_tf32=rounds) for each in x),
        replace(w, rounds_to_tf32=rounds),
        tuple(image_map(view, box, block_m, block_n, steps) for view in paths.epilogue.staged_inputs),
        tuple(image_map(view, box, block_m, stored, steps, written=True) for view in paths.epilogue.staged_outputs),
    )


def _prologue_hooks(plan: KernelPlan, args: Arguments) -> dict[str, Hook | None]:
    paths, problem = plan.paths, plan.problem
    if not paths.computes_x:
        return {"PROLOGUE_FETCH": None, "PROLOGUE": None}
    space, given = replace(paths.space, shape=problem.x.shape), [paths.x.tensor, *paths.prologue_fetched]
    prologue = plan.group.prologue_of(problem.x)
    return {
        "PROLOGUE_FETCH": fetch_hook(args, space, paths.prologue_fetched),
        "PROLOGUE": operand_hook(args, space, given, problem.x, problem.operand_type, prologue),
    }


def _plane_hooks(plan: KernelPlan, args: Arguments) -> dict[str, Hook | None]:
    space, source, result = plan.paths.space, plan.paths.epilogue.input_plane, plan.paths.epilogue.output_plane
    return {
        "LOAD_PLANE": load_hook("load_plane", args, space, source, source.data_type) if source else None,
        "STORE_PLANE": store_hook(args, space, result, result.data_type) if result else None,
    }
