"""The `hopper_conv` engine: which groups the kernel takes, and which of its configs are worth trying."""

import contextlib
from collections.abc import Iterator

from ....layouts import DataType
from ...codegen.hooks import INT32_LIMIT
from ...engine.cost import over_bucket
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, Engine
from ...hopper.support import require_hopper
from ...hopper.tma import MAX_BOX_STEP
from ...passes.group import Group
from ...program.device import Device
from ..problem import ChannelProduct, ImplicitGemmProblem
from . import cost
from .config import KNOBS, PLANE_TILES, TILES, Config, check_registers
from .lowering import lower
from .paths import full_size, has_pixels_adjacent, operand_paths
from .plan import KernelPlan, channels_per_step, plan_kernel

_OPERAND_TYPES = (DataType.HALF, DataType.BFLOAT16, DataType.INT8, DataType.FLOAT)
_KEPT = 14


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
    """Each tile with each variant, which is a halo, a width and whether to repack."""
    tiles, variants = TILES, [(0, 1, 0), (1, 1, 0)]
    with contextlib.suppress(Declined):
        paths = operand_paths(group, problem, TILES[0])
        if paths.x.lanes:
            variants = [(halo, *rest) for halo in (0, 1) for rest in ((1, 0), (2, 0), (4, 0), (8, 0), (1, 1))]
        elif any(has_pixels_adjacent(tensor, problem) for tensor in full_size(group.stored, group)):
            tiles, variants = PLANE_TILES, [(halo, width, 0) for halo in (0, 1) for width in (16, 32)]
        elif problem.group_channels <= channels_per_step(problem, TILES[0], paths):
            variants += [(1, 8, 0)]  # a pixel is one line of memory or less, so neighbours are worth having
        if paths.computes_x and not paths.x.lanes:
            variants += [(halo, width, 1) for halo, width, _ in variants]
    tf32 = int(problem.operand_type is DataType.FLOAT)
    for tile in tiles:
        for halo, width, repack in variants:
            yield tile._replace(halo=halo, width=width, repack=repack, tf32=tf32)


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
        kernel = config._replace(width=0, repack=plan.paths.copies_x), plan.tile.axes  # several knobs can give one
        plans.setdefault(kernel, plan)
    if not plans:
        raise Declined(refusals[0])
    return list(plans.values())


def candidates(group: Group, device: Device) -> list[Candidate]:
    plans = kernel_plans(group, device)
    notes, has_prologue = frozenset({NumericalNote.TENSOR_CORE}), bool(group.prologue_of(plans[0].problem.x))
    times = over_bucket(list(map(cost.microseconds, plans)))
    found = [
        Candidate(plan.config, microseconds, notes, unfused=plan.paths.copies_x and has_prologue)
        for plan, microseconds in zip(plans, times, strict=True)
    ]
    return sorted(found, key=lambda candidate: candidate.microseconds)[:_KEPT]


def check(group: Group, config: Config, device: Device) -> None:
    check_registers(config)
    plan_kernel(group, config, device)


HOPPER_CONV = Engine("hopper_conv", (ChannelProduct,), Config, candidates, lower, KNOBS, check, portable=False)
