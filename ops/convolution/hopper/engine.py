"""The Hopper engine: which groups the kernel takes, with what tiles, and how its launch is put together."""

import contextlib
import math

import triton

from ....layouts import DataType
from ...device import Backend, Device
from ...engine import LAUNCH_MICROSECONDS, Candidate, Declined, Engine, NumericalNote, memory_microseconds
from ...epilogue import Band, lower_epilogue
from ...group import Group
from ...hooks import Arguments, fetch_hook
from ...pointwise.engine import repack
from ...program import Launch, Table
from ...runtime.compiler import TRITON_VERSION
from ...tensor import Scratch
from ...tiles import CYCLES_PER_MICROSECOND
from ..operands import repack_microseconds
from ..operations import ConvolutionForward
from .arrangement import Arrangement, Config
from .geometry import Geometry
from .schedule import balance, live_taps, tile_taps

KNOWN_TRITON = (3, 6)  # Gluon is experimental, and its names move between releases
_OPERAND_TYPES = (DataType.HALF, DataType.BFLOAT16, DataType.INT8)
_MAX_STRIDE = 8  # TMA's limit on the step between the elements of a box
_KEPT = 8

# Pixels, filters, consumers and warps per consumer. No consumer's thread holds more than 128 sums.
_SHAPES = (
    (128, 128, 2, 4),
    (256, 64, 2, 4),
    (128, 64, 2, 4),
    (64, 128, 2, 4),
    (256, 32, 2, 4),
    (256, 128, 1, 8),
    (128, 256, 1, 8),
    (128, 128, 1, 8),
    (64, 64, 1, 4),
    (64, 32, 1, 4),
    (64, 16, 1, 4),
)


def estimate(plan: Arrangement) -> float:
    """Microseconds. The constants were fitted to ResNet-like layers on an H100."""
    config, device, size = plan.config, plan.device, plan.conv.operand_type.size
    tiles = plan.filter_tiles * math.prod(axis.tiles for axis in plan.axes)
    taps = math.prod(sum(live_taps(axis)) / axis.tiles if axis.taps > 1 else 1 for axis in plan.axes)
    step_bytes = plan.block_c * size
    multiplying = config.block_m * config.block_n * step_bytes / (2900 if size == 1 and config.block_n > 128 else 3600)
    # The copy engine spends two cycles or more on a row, however short, so NCHW_VECT_C's 32-byte rows are dear.
    row_bytes = plan.x.lanes * size or step_bytes
    loading = config.block_m * step_bytes / row_bytes * (1.6 + row_bytes / 80) + config.block_n * 2
    main = taps * plan.channel_steps * (max(multiplying, loading) + (plan.stages < 4) * 50)
    unstaged = len(plan.tile_inputs) + len(plan.tile_outputs) - len(plan.inputs) - len(plan.outputs)
    ending = 400 + config.block_m * config.block_n * (1 + 4 * unstaged) / (4 * config.warps)
    waves = triton.cdiv(tiles, device.multiprocessors)
    cycles = waves * max(main, (main + ending) / 2) + ending if config.consumers == 2 else waves * (main + ending)
    busy, moving = cycles / CYCLES_PER_MICROSECOND, memory_microseconds(plan.group.traffic, device)
    copies = repack_microseconds(plan.conv.x, plan.x.tensor, device)
    return LAUNCH_MICROSECONDS + copies + max(busy, moving) + min(busy, moving) / 8


def require_hopper(device: Device) -> None:
    if device.backend is not Backend.CUDA:
        raise Declined("Gluon kernels run only compiled, on a CUDA device")
    if device.capability != 90:
        raise Declined(f"it needs compute capability 9.0, and {device.name} has {device.capability / 10}")
    if TRITON_VERSION != KNOWN_TRITON:
        raise Declined(f"it is written for Triton {'.'.join(map(str, KNOWN_TRITON))}, not {triton.__version__}")


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_hopper(device)
    conv = group.anchor_as(ConvolutionForward)
    if conv.operand_type not in _OPERAND_TYPES:
        raise Declined(f"it multiplies {', '.join(map(str, _OPERAND_TYPES))}, not {conv.operand_type}")
    if (stride := max(window.stride for window in conv.problem.windows)) > _MAX_STRIDE:
        raise Declined(f"the stride is {stride}, and the copy engine steps by at most {_MAX_STRIDE}")

    variants = [(1, 0)]
    with contextlib.suppress(Declined):
        if Arrangement(group, Config(*_SHAPES[0]), device).x.lanes:
            variants = [(4, 0), (1, 1)]
    found, refusal = [], None
    for config in (Config(*shape, *variant) for shape in _SHAPES for variant in variants):
        try:
            cost = estimate(Arrangement(group, config, device))
            found.append(Candidate(config, cost, frozenset({NumericalNote.TENSOR_CORE}), bool(group.prologue)))
        except Declined as reason:
            refusal = reason
    if not found:
        raise Declined(str(refusal))
    return sorted(found, key=lambda candidate: candidate.microseconds)[:_KEPT]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_conv_kernel  # only a Triton that `candidates` knows is sure to import it

    plan = Arrangement(group, config, device, (scratch.new_id(), scratch.new_id()))
    conv, problem = plan.conv, plan.conv.problem
    launches = []
    for source, operand in ((conv.w, plan.w), (conv.x, plan.x)):
        if operand.tensor is not source:
            launches += repack(source, operand.tensor, device, scratch, group.prologue_of(source))

    rows = balance(tile_taps(plan.axes, plan.filter_tiles), device.multiprocessors)
    row_length = max(map(len, rows)) + 2
    schedule = Table(tuple(value for row in rows for value in (len(row), *row, *[0] * (row_length - 1 - len(row)))))
    box = [axis.box for axis in plan.axes]
    n, d, h, w = plan.axes
    geometry = Geometry(
        n,
        d,
        h,
        w,
        K=problem.K,
        group_filters=problem.group_filters,
        group_channels=problem.group_channels,
        flips=conv.desc.flips,
        box_pixels=math.prod(box),
        block_m=config.block_m,
        block_n=config.block_n,
        block_c=plan.block_c,
        filter_tiles=plan.filter_tiles,
        channel_steps=plan.channel_steps,
        stages=plan.stages,
        consumers=config.consumers,
        warps=config.warps,
        row_length=row_length,
        x_lanes=plan.x.lanes,
        input_lanes=tuple(operand.lanes for operand in plan.inputs),
        output_lanes=tuple(operand.lanes for operand in plan.outputs),
        recycles=plan.recycles,
    )
    args = Arguments()
    fetch = fetch_hook(args, plan.space, plan.fetched)
    given = [*plan.fetched, *(operand.tensor for operand in plan.inputs)]
    returned = [operand.tensor for operand in plan.outputs]
    bands = [Band("ndhw", 0, math.prod(axis.tiles for axis in plan.axes)), Band("k", 1, plan.filter_tiles)]
    epilogue = lower_epilogue(group, args, plan.space, bands, device, scratch, conv.blend, given, returned)
    constants = {"G": geometry, "FETCH": fetch, "EPILOGUE": epilogue.hook, "OVERLAP": device.overlaps_launches}
    arguments = (
        plan.x.tensor_map(box, config.block_m, plan.block_c, [axis.stride for axis in plan.axes]),
        plan.w.tensor_map([1, config.block_n], config.block_n, plan.block_c),
        args.collected(),
        tuple(operand.tensor_map(box, config.block_m, config.block_n) for operand in plan.inputs),
        tuple(operand.tensor_map(box, config.block_m, config.block_n, written=True) for operand in plan.outputs),
        schedule,
    )
    # Three warpgroups start with 168 registers a thread, and the loader's then gives most of its own away.
    main = Launch(
        hopper_conv_kernel,
        len(rows),
        arguments,
        constants,
        config.warps,
        registers=168,
        extra_warps=4 * config.consumers,
    )
    return [*launches, main, *epilogue.finishing]


def check(group: Group, config: Config, device: Device) -> None:
    if config.consumers * config.warps > 8:
        raise Declined("two consumers have 4 warps each")
    if config.block_m < 16 * config.warps:
        raise Declined(f"{config.warps} warps multiply at least {16 * config.warps} pixels")
    if config.block_m * config.block_n > 128 * 32 * config.warps:
        raise Declined("its sums would take more than 128 registers of each thread")
    estimate(Arrangement(group, config, device))


_KNOBS = {
    "block_m": (64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "consumers": (1, 2),
    "warps": (4, 8),
    "width": (1, 2, 4, 8, 16),
    "repack": (0, 1),
}
HOPPER_CONV = Engine("hopper_conv", (ConvolutionForward,), candidates, lower, _KNOBS, check, portable=False)
