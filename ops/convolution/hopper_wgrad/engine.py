"""The `hopper_filter_gradient` engine. Its sum over the pixels is cut, so that every SM gets a share."""

from collections.abc import Iterator

from ....layouts import DataType
from ...codegen.hooks import Arguments
from ...codegen.names import kernel_name
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, Engine
from ...gemm.hopper.engine import require_operands
from ...gemm.hopper.lowering import copy_operands
from ...gemm.hopper.tiling import input_box
from ...gemm.hopper.views import image_map
from ...gemm.problem import ImplicitGemmProblem
from ...hopper.budgets import LAUNCH_REGISTERS, WARPGROUP
from ...hopper.pieces import MOST_WAVES_TO_CUT, exchange_workspace
from ...hopper.support import require_hopper
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Pointer
from ...program.schedule import MOST_CUT_TILES, MOST_PARTS, Schedule
from ..operations import ConvolutionBackwardFilter
from ..split_k import MOST_SPLIT_K_BYTES, check_split_k, filter_epilogue, reduce_split_k, split_bytes
from . import cost
from .plan import Config, KernelPlan, plan_kernel

_KEPT = 10
_WAVES = (1, 2, 3)  # of programs. More than one pay only where whole splits would leave many SMs idle
_LEAST_BOXES = 4  # per split or part
_PARTS = (2, 3, 4, 8, 16)

_TILES = (
    Config(256, 128, block_pixels=64, warps=8, halo=0),
    Config(128, 256, block_pixels=64, warps=8, halo=0),
    Config(128, 128, block_pixels=64, warps=8, halo=0),
    Config(128, 64, block_pixels=64, warps=8, halo=0),
    Config(64, 128, block_pixels=64, warps=4, halo=0),
    Config(64, 64, block_pixels=128, warps=4, halo=0),
    Config(64, 32, block_pixels=128, warps=4, halo=0),
    Config(128, 64, block_pixels=128, warps=8, halo=1),
    Config(64, 64, block_pixels=128, warps=4, halo=1),
    Config(64, 32, block_pixels=128, warps=4, halo=1),
)


def _notes(plan: KernelPlan) -> frozenset[NumericalNote]:
    """A box that hangs over the edge of dy has zeros there, which meet real values of x."""
    if any(axis.outputs % axis.box and axis.outputs * axis.stride - axis.padding < axis.size for axis in plan.axes):
        return frozenset({NumericalNote.TENSOR_CORE, NumericalNote.SPREADS_NAN})
    return frozenset({NumericalNote.TENSOR_CORE})


def _cuts(plan: KernelPlan) -> Iterator[list[KernelPlan]]:
    """The ways to share a plan's sums among the SMs that may pay: those with a second launch, and those without."""
    programs, most = plan.device.multiprocessors, plan.boxes // _LEAST_BOXES
    most_splits = min(most, MOST_SPLIT_K_BYTES // split_bytes(plan.group))
    splits = {min(most_splits, waves * programs // plan.tiles) for waves in _WAVES}
    yield [plan.cut(count, 1) for count in sorted(splits) if count > 1]
    parts = {1}
    if plan.tiles <= MOST_WAVES_TO_CUT * programs:
        parts |= {min(count, most, MOST_PARTS) for count in (programs // plan.tiles, *_PARTS)}
    yield [plan.cut(1, count) for count in sorted(parts) if count > 0]


def kernel_plans(group: Group, device: Device) -> list[KernelPlan]:
    """For each tile, the best plan with a second launch and the best without. Raises Declined if there is none."""
    require_hopper(device)
    require_operands(ImplicitGemmProblem.of(group), (DataType.HALF, DataType.BFLOAT16))
    check_split_k(group, 1)
    found, refusals = [], []
    for tile in _TILES:
        try:
            plan = plan_kernel(group, tile._replace(wide=1), device)
            found += [min(cuts, key=cost.microseconds) for cuts in _cuts(plan) if cuts]
        except Declined as reason:
            refusals.append(str(reason))
    if not found:
        raise Declined(refusals[0])
    return found


def candidates(group: Group, device: Device) -> list[Candidate]:
    found = [
        Candidate(plan.config, cost.microseconds(plan), _notes(plan), any(map(group.prologue_of, plan.sources)))
        for plan in kernel_plans(group, device)
    ]
    return sorted(found, key=lambda candidate: candidate.microseconds)[:_KEPT]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_filter_gradient_kernel  # only a Triton that `candidates` knows is sure to import it

    plan = plan_kernel(group, config, device, (scratch.new_id(), scratch.new_id()))
    copies = copy_operands(group, plan.sources, plan.views, device, scratch)
    args = Arguments()
    if config.splits > 1:
        sums, finish = reduce_split_k(group, config.splits, device, scratch)
        epilogue, partials, finishing = None, [Pointer(sums, written=True)], [finish]
    else:
        epilogue, partials, finishing = filter_epilogue(group, args, device, scratch), [], []
    tiles = plan.tiles * config.splits
    schedule = Schedule((1,), tiles, device.multiprocessors, plan.exchange_tiles, parts=config.parts)
    (x, dy), (load,) = plan.views, plan.constants.pipeline.loads
    box, strides = [axis.box for axis in plan.axes], [axis.stride for axis in plan.axes]
    arguments = (
        args.collected(),
        image_map(x, input_box(plan.axes, load), config.block_pixels, config.block_n, strides),
        image_map(dy, box, config.block_pixels, config.block_m, steps=[1, 1, 1, 1]),
        tuple(partials),
        schedule,
        exchange_workspace(schedule, plan.sums, DataType.FLOAT, scratch),
    )
    main = Launch(
        hopper_filter_gradient_kernel,
        schedule.programs,
        arguments,
        {"G": plan.constants, "EPILOGUE": epilogue, "USE_PDL": device.has_pdl},
        config.warps,
        registers=LAUNCH_REGISTERS[3],
        extra_warps=WARPGROUP,
        name=kernel_name("hopper", group, (config.block_m, config.block_n, config.block_pixels)),
    )
    return [*copies, main, *finishing]


def check(group: Group, config: Config, device: Device) -> None:
    if config.block_m < 16 * config.warps:
        raise Declined(f"{config.warps} warps multiply at least {16 * config.warps} filters")
    check_split_k(group, config.splits)
    plan = plan_kernel(group, config, device)
    if config.splits > plan.boxes:
        raise Declined("it would have more splits than boxes of pixels")
    if config.parts > 1 and (config.splits > 1 or plan.tiles > MOST_CUT_TILES):
        raise Declined(f"it cuts sums into parts only without splits, and among at most {MOST_CUT_TILES} tiles")


_KNOBS = {
    "block_m": (64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_pixels": (64, 128),
    "warps": (4, 8),
    "splits": range(1, 1025),
    "parts": range(1, MOST_PARTS + 1),
    "wide": (0, 1),
}
HOPPER_FILTER_GRADIENT = Engine(
    "hopper_filter_gradient", (ConvolutionBackwardFilter,), Config, candidates, lower, _KNOBS, check, portable=False
)
