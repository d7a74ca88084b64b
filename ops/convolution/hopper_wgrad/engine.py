"""The `hopper_filter_gradient` engine. Its sum over the pixels is split (split-K) so that every SM gets a share."""

from ....layouts import DataType
from ...codegen.hooks import Arguments
from ...codegen.names import kernel_name
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, Engine
from ...gemm.copies import repack_microseconds
from ...gemm.hopper.cost import instruction_cycles, with_memory
from ...gemm.hopper.engine import require_operands
from ...gemm.hopper.lowering import copy_operands
from ...gemm.hopper.tiling import input_box
from ...gemm.hopper.views import image_map
from ...gemm.problem import ImplicitGemmProblem
from ...hopper.budgets import LAUNCH_REGISTERS, WARPGROUP
from ...hopper.support import require_hopper
from ...ir.size import cdiv
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Pointer
from ..operations import ConvolutionBackwardFilter
from ..split_k import MOST_SPLIT_K_BYTES, check_split_k, reduce_split_k, split_bytes, split_k_microseconds
from .plan import OPERAND_BYTES, Config, KernelPlan, plan_kernel

_KEPT = 6
_WAVES = (1, 2, 3)  # of programs. More than one pay only where whole splits would leave many SMs idle
_LEAST_BOXES = 4  # per split
_LOADED_BYTES_PER_CYCLE = 48  # from L2 into one SM
_PROGRAM_CYCLES = 3000  # to start a program and to store its sums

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


def _microseconds(group: Group, plan: KernelPlan, device: Device) -> float:
    G, taps = plan.constants, plan.constants.pipeline.column_taps
    loaded = (G.pipeline.x_rows * G.block_n + G.block_pixels * G.block_m) * OPERAND_BYTES
    wgmma = instruction_cycles(G.block_m, G.block_n, G.block_pixels * OPERAND_BYTES, OPERAND_BYTES, loaded / taps)
    program = cdiv(plan.boxes, G.splits) * max(taps * wgmma, loaded / _LOADED_BYTES_PER_CYCLE) + _PROGRAM_CYCLES
    cycles = cdiv(plan.tiles * G.splits, device.multiprocessors) * program
    pairs = zip(plan.sources, plan.views, strict=True)
    copies = sum(repack_microseconds(source, view.tensor, device) for source, view in pairs)
    return copies + split_k_microseconds(group, G.splits, device) + with_memory(cycles, group.traffic, device)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_hopper(device)
    require_operands(ImplicitGemmProblem.of(group), (DataType.HALF, DataType.BFLOAT16))
    check_split_k(group, 1)
    found, refusals = [], []
    for tile in _TILES:
        try:
            unsplit = plan_kernel(group, tile, device)
        except Declined as reason:
            refusals.append(str(reason))
            continue
        most = min(unsplit.boxes // _LEAST_BOXES, MOST_SPLIT_K_BYTES // split_bytes(group))
        unfused, timed = any(map(group.prologue_of, unsplit.sources)), []
        for splits in {max(1, min(most, waves * device.multiprocessors // unsplit.tiles)) for waves in _WAVES}:
            plan = plan_kernel(group, config := tile._replace(splits=splits), device)
            timed.append(Candidate(config, _microseconds(group, plan, device), _notes(plan), unfused))
        found.append(min(timed, key=lambda candidate: candidate.microseconds))
    if not found:
        raise Declined(refusals[0])
    return sorted(found, key=lambda candidate: candidate.microseconds)[:_KEPT]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_filter_gradient_kernel  # only a Triton that `candidates` knows is sure to import it

    plan = plan_kernel(group, config, device, (scratch.new_id(), scratch.new_id()))
    copies = copy_operands(group, plan.sources, plan.views, device, scratch)
    partials, finish = reduce_split_k(group, config.splits, device, scratch)
    (x, dy), (load,) = plan.views, plan.constants.pipeline.loads
    box, strides = [axis.box for axis in plan.axes], [axis.stride for axis in plan.axes]
    arguments = (
        Arguments().collected(),
        image_map(x, input_box(plan.axes, load), config.block_pixels, config.block_n, strides),
        image_map(dy, box, config.block_pixels, config.block_m, steps=[1, 1, 1, 1]),
        Pointer(partials, written=True),
    )
    main = Launch(
        hopper_filter_gradient_kernel,
        plan.tiles * config.splits,
        arguments,
        {"G": plan.constants, "USE_PDL": device.has_pdl},
        config.warps,
        registers=LAUNCH_REGISTERS[3],
        extra_warps=WARPGROUP,
        name=kernel_name("hopper", group, (config.block_m, config.block_n, config.block_pixels)),
    )
    return [*copies, main, finish]


def check(group: Group, config: Config, device: Device) -> None:
    if config.block_m < 16 * config.warps:
        raise Declined(f"{config.warps} warps multiply at least {16 * config.warps} filters")
    check_split_k(group, config.splits)
    if config.splits > plan_kernel(group, config, device).boxes:
        raise Declined("it would have more splits than boxes of pixels")


_KNOBS = {
    "block_m": (64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_pixels": (64, 128),
    "warps": (4, 8),
    "splits": range(1, 1025),
}
HOPPER_FILTER_GRADIENT = Engine(
    "hopper_filter_gradient", (ConvolutionBackwardFilter,), Config, candidates, lower, _KNOBS, check, portable=False
)
