"""The `hopper_conv` engine: which groups the kernel takes, and which of its configs are worth trying."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ....layouts import DataType
from ...codegen.hooks import INT32_LIMIT
from ...engine.cost import over_bucket
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, Engine
from ...hopper.pieces import MOST_WAVES_TO_CUT
from ...hopper.support import require_hopper
from ...hopper.tma import MAX_BOX_STEP
from ...ir.size import cdiv
from ...passes.group import Group
from ...program.device import Device
from ...program.schedule import CLUSTER_SIZE
from ..problem import ChannelProduct, ImplicitGemmProblem
from . import cost
from .config import KNOBS, PLANE_TILES, TILES, Config, check_registers
from .lowering import lower
from .paths import full_size, has_pixels_adjacent, operand_paths
from .plan import KernelPlan, channels_per_step, check_cluster, check_parts, plan_kernel, trimming_unit

_OPERAND_TYPES = (DataType.HALF, DataType.BFLOAT16, DataType.INT8, DataType.FLOAT)
_KEPT = 14
_MOST_PER_TILE = 3
_MOST_CUTS_KEPT = 4
_PARTS = (2, 3, 4, 6, 8, 12, 16)
_FEWEST_STEPS_TO_CUT = 8
_MOST_VARIED = 32  # plans, for which pieces and clusters are estimated
_CUT_SLACK = 1.08  # times the estimate for whole tiles, within which tuning may try pieces
_CLUSTER_SLACK = 0.99  # the same for clusters, which mostly change nothing
_FULL_WAVE = 0.9  # of the SMs. With fewer at work, clusters lose as often as they gain
_FEWEST_FILTER_TILES_TO_SHARE = 8  # with fewer, sharing w loses a few percent
_LARGEST_LOAD_BOUND_TILE = 128 * 128  # of a product. A larger one waits for its wgmmas


def require_operands(problem: ImplicitGemmProblem, types: tuple[DataType, ...]) -> None:
    """Decline unless the operands have one of these types, and TMA can follow the stride."""
    if problem.operand_type not in types:
        raise Declined(f"it multiplies {', '.join(map(str, types))}, not {problem.operand_type}")
    stride = max(axis.stride * axis.input_dilation for axis in problem.conv_axes)
    if stride > MAX_BOX_STEP:
        raise Declined(f"the stride is {stride}, and TMA steps by at most {MAX_BOX_STEP}")


def _require_shape(group: Group, problem: ImplicitGemmProblem) -> None:
    for axis in problem.conv_axes:
        if axis.input_dilation > 1 and axis.dilation > 1:
            raise Declined("it takes a data gradient with a stride or a dilation along each axis, and not with both")
        if axis.size * axis.input_dilation + abs(axis.padding) + axis.dilation >= INT32_LIMIT:
            raise Declined("it works out a tap's reach in 32 bits")
    for reduction in group.reductions:
        if len({reduction.y.shape[axis] == 1 for axis in problem.pixel_axes if group.domain[axis] > 1}) > 1:
            raise Declined("its tiles mix the batch with the rows, and a reduction tells them apart")


def _configs(group: Group, problem: ImplicitGemmProblem) -> Iterator[Config]:
    """Each tile with each way to load x."""
    tiles, ways = TILES, list[dict[str, int]]([{}])
    with contextlib.suppress(Declined):
        paths = operand_paths(group, problem, TILES[0])
        if paths.x.lanes:
            ways = [{"width": width} for width in (1, 2, 4, 8)] + [{"repack": 1}]
            rows = problem.conv_axes[2].outputs
            if 1 < (height := math.gcd(rows, 16)) < 16:  # boxes are then powers of two, and this one divides the rows
                ways += [way | {"height": height, "halo": 1} for way in ways]
            if problem.conv_axes[-1].stride == 2 and problem.conv_axes[-1].taps > 1:
                ways += [way | {"pairs": 1, "halo": 1} for way in ways if "repack" not in way]
        elif any(has_pixels_adjacent(tensor, problem) for tensor in full_size(group.stored, group)):
            tiles, ways = PLANE_TILES, [{"width": 16}, {"width": 32}]
        elif problem.group_channels <= channels_per_step(problem, TILES[0], paths):
            ways += [{"width": 8, "halo": 1}]  # a pixel is at most a line of memory, so neighbours are worth having
        if paths.computes_x and not paths.x.lanes:
            ways += [way | {"repack": 1} for way in ways]
    tf32 = int(problem.operand_type is DataType.FLOAT)
    for fp8, tile, halo, way in itertools.product(range(1 + problem.has_fp8_operands), tiles, (0, 1), ways):
        yield tile._replace(**{"halo": halo, "tf32": tf32, "fp8": fp8} | way)


def kernel_plans(group: Group, device: Device) -> list[KernelPlan]:
    """One for each distinct kernel that can run the group. Raises Declined if there is none."""
    require_hopper(device)
    problem = ImplicitGemmProblem.of(group)
    require_operands(problem, _OPERAND_TYPES)
    _require_shape(group, problem)
    plans: dict[object, KernelPlan] = {}
    refusals = []
    for config in _configs(group, problem):
        try:
            plan = plan_kernel(group, config, device)
        except Declined as reason:
            refusals.append(str(reason))
            continue
        other_knobs = config._replace(width=0, height=0, repack=plan.paths.copies_x)
        plans.setdefault((other_knobs, plan.tile.axes), plan)  # several widths and heights can give one box
    if not plans:
        raise Declined(refusals[0])
    return [each for plan in plans.values() for each in (plan, *trimmed(plan))]


def trimmed(plan: KernelPlan) -> Iterator[KernelPlan]:
    """The same plan with the smallest tiles that need no further wave, if it can have such."""
    config, columns = plan.config, plan.tile.axes[-1]
    if plan.problem.has_window or not config.transposed or any(axis.box > 1 for axis in plan.tile.axes[:-1]):
        return
    tiles, unit = int(plan.tile.count), trimming_unit(plan.problem)
    waves = cdiv(tiles, plan.programs)
    if waves > MOST_WAVES_TO_CUT and not plan.problem.w_per_image:  # whose every image has a last box to fill
        return
    boxes = waves * plan.programs * int(columns.tiles) // tiles
    pixels = max(cdiv(int(columns.outputs), boxes * unit) * unit, config.block_m // 2 + unit)
    if pixels < config.block_m and 2 * columns.box > config.block_m:
        with contextlib.suppress(Declined):
            yield plan_kernel(plan.group, config._replace(pixels=pixels), plan.device)


def in_pieces(plan: KernelPlan) -> Iterator[KernelPlan]:
    """The same plan with its sums cut in each way that may pay."""
    if plan.tile.steps < _FEWEST_STEPS_TO_CUT or plan.tile.count > MOST_WAVES_TO_CUT * plan.programs:
        return
    for parts in dict.fromkeys(min(parts, plan.tile.channel_steps) for parts in _PARTS):
        cut = replace(plan, config=plan.config._replace(parts=parts))
        with contextlib.suppress(Declined):
            check_parts(cut)
            if cost.is_cut(cut):
                yield cut


def in_clusters(plan: KernelPlan) -> Iterator[KernelPlan]:
    """The same plan with an operand shared between two programs, if its loads may set the pace."""
    config = plan.config
    is_load_bound = not config.pixels and config.block_m * config.block_n <= _LARGEST_LOAD_BOUND_TILE
    if plan.tile.count < _FULL_WAVE * plan.programs:
        return
    if plan.paths.x.lanes and (config.pairs or not config.halo):
        shared = replace(plan, config=config._replace(cluster_n=CLUSTER_SIZE))
    elif is_load_bound and plan.tile.filter_tiles >= _FEWEST_FILTER_TILES_TO_SHARE:
        shared = replace(plan, config=config._replace(cluster_m=CLUSTER_SIZE))
    else:
        return
    with contextlib.suppress(Declined):
        check_cluster(shared)
        yield shared


def _candidate(plan: KernelPlan, microseconds: float) -> Candidate:
    notes = {NumericalNote.TENSOR_CORE}
    if plan.config.fp8:
        notes.add(NumericalNote.REDUCED_PRECISION_REDUCTION)
    prologue = plan.group.prologue_of(plan.problem.x) if plan.paths.copies_x else ()
    only_narrows = all(step.is_copy and step.x.data_type.size > plan.problem.operand_type.size for step in prologue)
    return Candidate(plan.config, microseconds, frozenset(notes), unfused=not only_narrows)


def _varied(ranked: list[Candidate]) -> list[Candidate]:
    """Without the many that differ little from a better one. Few have pieces, so some need no workspace."""
    per_tile, found = collections.Counter[tuple[int, ...]](), list[Candidate]()
    for candidate in ranked:
        config = candidate.config
        tile = (config.block_m, config.block_n, config.consumers, config.pairs, config.pixels, config.cluster_size)
        is_one_cut_too_many = config.parts > 1 and sum(kept.config.parts > 1 for kept in found) >= _MOST_CUTS_KEPT
        if per_tile[tile] < _MOST_PER_TILE and not is_one_cut_too_many:
            per_tile[tile] += 1
            found.append(candidate)
    return found


def _best_of(plans: list[KernelPlan]) -> list[Candidate]:
    """The most promising of these plans, of their best cuts and of their best clusters."""
    estimates = [(plan, cost.microseconds(plan)) for plan in plans]
    for plan, whole in sorted(estimates, key=lambda pair: pair[1][-1])[:_MOST_VARIED]:
        for variants, slack in ((in_pieces(plan), _CUT_SLACK), (in_clusters(plan), _CLUSTER_SLACK)):
            timed = [(variant, cost.microseconds(variant)) for variant in variants]
            timed = [(variant, times) for variant, times in timed if sum(times) < slack * sum(whole)]
            estimates += sorted(timed, key=lambda pair: sum(pair[1]))[:1]
    kept, times = zip(*estimates, strict=True)
    ranked = sorted(map(_candidate, kept, over_bucket(times)), key=lambda candidate: candidate.microseconds)
    return _varied(ranked)[:_KEPT]


def candidates(group: Group, device: Device) -> list[Candidate]:
    by_math = itertools.groupby(kernel_plans(group, device), lambda plan: plan.config.fp8)
    return [candidate for _, plans in by_math for candidate in _best_of(list(plans))]


def check(group: Group, config: Config, device: Device) -> None:
    check_registers(config)
    plan_kernel(group, config, device)


HOPPER_CONV = Engine("hopper_conv", (ChannelProduct,), Config, candidates, lower, KNOBS, check, portable=False)
