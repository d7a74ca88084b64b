"""The Hopper engine: which groups the kernel takes, with what tiles, and how its launch is put together."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import triton

from ....layouts import DataType
from ... import tritons
from ...device import Backend, Device
from ...engine import Candidate, Declined, Engine, NumericalNote
from ...epilogue import Band, lower_epilogue
from ...group import Group
from ...hooks import INT32_LIMIT, Arguments, fetch_hook, load_hook, operand_hook, store_hook
from ...matmul.operation import MatMul
from ...pointwise.engine import repack
from ...program import Argument, Hook, Launch, Table
from ...runtime.language import TRITON_TYPES
from ...tensor import Scratch, Tensor
from ..correlation import Correlation
from ..operations import ConvolutionBackwardData, ConvolutionForward
from . import cost
from .arrangement import Arrangement
from .geometry import Geometry
from .maps import Boxable
from .routes import Config, has_pixels_adjacent
from .schedule import balance, input_box, tile_taps

_OPERAND_TYPES = (DataType.HALF, DataType.BFLOAT16, DataType.INT8, DataType.FLOAT)
_MAX_STRIDE = 8  # TMA's limit on the step between the elements of a box
_KEPT = 14

# Pixels, filters, consumers, warps per consumer, and whether it is transposed. No thread holds more than 128 sums.
_SHAPES = (
    (128, 128, 2, 4, 0),
    (128, 128, 2, 4, 1),
    (256, 64, 2, 4, 0),
    (256, 64, 2, 4, 1),
    (128, 64, 2, 4, 0),
    (128, 64, 2, 4, 1),
    (64, 128, 2, 4, 0),
    (256, 32, 2, 4, 0),
    (256, 16, 2, 4, 0),
    (256, 128, 1, 8, 0),
    (256, 128, 1, 8, 1),
    (128, 256, 1, 8, 0),
    (128, 256, 1, 8, 1),
    (128, 128, 1, 8, 0),
    (64, 64, 1, 4, 0),
    (64, 32, 1, 4, 0),
    (64, 16, 1, 4, 0),
)


def require_hopper(device: Device) -> None:
    if device.backend is not Backend.CUDA:
        raise Declined("Gluon kernels run only compiled, on a CUDA device")
    if device.capability != 90:
        raise Declined(f"it needs compute capability 9.0, and {device.name} has {device.capability / 10}")
    if not tritons.installed():
        raise Declined(f"it is written for Triton {', '.join(tritons.KNOWN)}, and not for {triton.__version__}")


def require_operands(sums: Correlation, types: tuple[DataType, ...]) -> None:
    if sums.operand_type not in types:
        raise Declined(f"it multiplies {', '.join(map(str, types))}, not {sums.operand_type}")
    if (stride := max(sweep.stride * sweep.spread for sweep in sums.sweeps)) > _MAX_STRIDE:
        raise Declined(f"the stride is {stride}, and the copy engine steps by at most {_MAX_STRIDE}")


def _require_shape(group: Group, sums: Correlation) -> None:
    if any(sweep.spread > 1 and sweep.dilation > 1 for sweep in sums.sweeps):
        raise Declined("it takes a data gradient with a stride or a dilation along each axis, and not with both")
    if any(s.size * s.spread + abs(s.padding) + s.dilation >= INT32_LIMIT for s in sums.sweeps):
        raise Declined("it works out a tap's reach in 32 bits")
    for fold in group.folds:
        if len({fold.y.shape[axis] == 1 for axis in sums.pixel_axes if group.domain[axis] > 1}) > 1:
            raise Declined("its tiles mix the batch with the rows, and a reduction tells them apart")


def _configs(group: Group, device: Device, tf32: bool) -> Iterator[Config]:
    shapes, variants = list(_SHAPES), [(0, 1, 0), (1, 1, 0)]
    with contextlib.suppress(Declined):
        plain = Arrangement(group, Config(*_SHAPES[0]), device)
        if plain.x.lanes:
            variants = [(halo, *rest) for halo in (0, 1) for rest in ((1, 0), (4, 0), (8, 0), (1, 1))]
        elif any(has_pixels_adjacent(tensor, plain.sums) for tensor in plain.tile_outputs):
            variants = [(halo, width, 0) for halo in (0, 1) for width in (16, 32)]
            shapes = [(128, 128, 1, 8, 1), *(s for s in _SHAPES if s[4] or s[0] * s[1] <= 64 * 64)]
        elif plain.channel_steps == 1:  # a pixel is one line of memory or less, so neighbours are worth having
            variants += [(1, 8, 0)]
        if plain.computes_x:
            variants += [(halo, width, 1) for halo, width, _ in variants]
    return (Config(*shape, *variant, int(tf32)) for shape in shapes for variant in variants)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_hopper(device)
    sums = Correlation.of(group)
    require_operands(sums, _OPERAND_TYPES)
    _require_shape(group, sums)
    found: dict[object, Candidate] = {}
    refusals, notes = [], frozenset({NumericalNote.TENSOR_CORE})
    for config in _configs(group, device, sums.operand_type is DataType.FLOAT):
        try:
            plan = Arrangement(group, config, device)
            unfused = plan.copies_x and bool(group.prologue_of(sums.x))
            candidate = Candidate(config, cost.microseconds(plan), notes, unfused)
            found.setdefault((config._replace(width=0, repack=plan.copies_x), plan.axes), candidate)
        except Declined as reason:
            refusals.append(str(reason))
    if not found:
        raise Declined(refusals[0])
    return sorted(found.values(), key=lambda candidate: candidate.microseconds)[:_KEPT]


def _geometry(plan: Arrangement, row_length: int) -> Geometry:
    config, sums, (n, d, h, w) = plan.config, plan.sums, plan.walked_axes
    return Geometry(
        n,
        d,
        h,
        w,
        plan.ring,
        C=sums.groups * sums.group_channels,
        K=sums.filters,
        group_filters=sums.group_filters,
        group_channels=sums.group_channels,
        flips=sums.flips,
        backward=sums.backward,
        box_pixels=math.prod(axis.box for axis in plan.axes),
        block_m=config.block_m,
        block_n=config.block_n,
        block_c=plan.block_c,
        filter_tiles=plan.filter_tiles,
        channel_steps=plan.channel_steps,
        consumers=config.consumers,
        warps=config.warps,
        transposed=bool(config.transposed),
        filters_last=plan.filters_last,
        row_length=row_length,
        x_vectors=plan.x_vectors,
        input_vectors=tuple(operand.vectors(w.box, w.spread) for operand in plan.inputs),
        output_vectors=tuple(operand.vectors(w.box, w.spread) for operand in plan.outputs),
        recycles=plan.recycles,
        takes_turns=plan.takes_turns,
        shares_buffer=plan.shares_buffer,
        pieces=plan.pieces,
        run=plan.run,
        plane_type=TRITON_TYPES[plan.output_plane.data_type] if plan.output_plane else None,
    )


def _tensor_maps(plan: Arrangement) -> tuple[Argument, ...]:
    """Of each load of x, w, the staged inputs and the staged outputs."""
    config, box, spreads = plan.config, [axis.box for axis in plan.axes], [axis.spread for axis in plan.axes]
    rows, columns = (plan.block_c, config.block_n) if plan.filters_last else (config.block_n, plan.block_c)
    strides, rounds = [axis.stride for axis in plan.axes], bool(config.tf32)
    x = (plan.x.tensor_map(input_box(plan.axes, load), config.block_m, plan.block_c, strides) for load in plan.loads)
    return (
        tuple(replace(each, rounds_to_tf32=rounds) for each in x),
        replace(plan.w.tensor_map([1, rows], rows, columns), rounds_to_tf32=rounds),
        tuple(staged.tensor_map(box, config.block_m, config.block_n, spreads) for staged in plan.inputs),
        tuple(staged.tensor_map(box, config.block_m, config.block_n, spreads, written=True) for staged in plan.outputs),
    )


def _prologue_hooks(plan: Arrangement, args: Arguments) -> dict[str, Hook | None]:
    if not plan.computes_x:
        return {"PROLOGUE_FETCH": None, "PROLOGUE": None}
    sums, space = plan.sums, replace(plan.space, shape=plan.sums.x.shape)
    given, prologue = [plan.x.tensor, *plan.prologue_fetched], plan.group.prologue_of(sums.x)
    return {
        "PROLOGUE_FETCH": fetch_hook(args, space, plan.prologue_fetched),
        "PROLOGUE": operand_hook(args, space, given, sums.x, sums.operand_type, prologue),
    }


def _plane_hooks(plan: Arrangement, args: Arguments) -> dict[str, Hook | None]:
    source, result = plan.input_plane, plan.output_plane
    return {
        "LOAD_PLANE": load_hook("load_plane", args, plan.space, source, source.data_type) if source else None,
        "STORE_PLANE": store_hook(args, plan.space, result, result.data_type) if result else None,
    }


def copy_operands(
    group: Group, sources: Sequence[Tensor], operands: Sequence[Boxable], device: Device, scratch: Scratch
) -> list[Launch]:
    """The launches that fill those operands which are not their sources, read in place."""
    launches = []
    for source, operand in zip(sources, operands, strict=True):
        if operand.tensor is not source:
            launches += repack(source, operand.tensor, device, scratch, group.prologue_of(source))
    return launches


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_conv_kernel  # only a Triton that `candidates` knows is sure to import it

    plan = Arrangement(group, config, device, (scratch.new_id(), scratch.new_id()))
    launches = copy_operands(group, (plan.sums.w, plan.x_source), (plan.w, plan.x), device, scratch)

    rows = balance(tile_taps(plan.walked_axes, plan.filter_tiles), device.multiprocessors)
    row_length = max(map(len, rows)) + 2
    schedule = Table(tuple(value for row in rows for value in (len(row), *row, *[0] * (row_length - 1 - len(row)))))
    args = Arguments()
    fetch = fetch_hook(args, plan.space, plan.fetched)
    boxes = math.prod(axis.tiles for axis in plan.axes)
    bands = [Band("ndhw", config.transposed, boxes), Band("k", 1 - config.transposed, plan.filter_tiles)]
    epilogue = lower_epilogue(
        group, args, plan.space, bands, device, scratch, plan.sums.blend, plan.given, plan.returned
    )
    constants = {
        "G": _geometry(plan, row_length),
        **_prologue_hooks(plan, args),
        "FETCH": fetch,
        "EPILOGUE": epilogue.hook,
        **_plane_hooks(plan, args),
        "OVERLAP": device.overlaps_launches,
    }
    x, w, inputs, outputs = _tensor_maps(plan)
    arguments = (x, w, args.collected(), inputs, outputs, schedule)
    extra_warps = 4 * (config.consumers + plan.computes_x)
    registers = 128 if plan.computes_x else 168  # the most that four warpgroups, or three, can start with
    main = Launch(hopper_conv_kernel, len(rows), arguments, constants, config.warps, 1, registers, extra_warps)
    return [*launches, main, *epilogue.finishing]


def check(group: Group, config: Config, device: Device) -> None:
    if config.consumers * config.warps > 8:
        raise Declined("two consumers have 4 warps each")
    if (config.block_n if config.transposed else config.block_m) < 16 * config.warps:
        raise Declined(f"{config.warps} warps multiply at least {16 * config.warps} rows")
    if config.block_m * config.block_n > 128 * 32 * config.warps:
        raise Declined("its sums would take more than 128 registers of each thread")
    cost.microseconds(Arrangement(group, config, device))


_KNOBS = {
    "block_m": (64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "consumers": (1, 2),
    "warps": (4, 8),
    "transposed": (0, 1),
    "halo": (0, 1),
    "width": (1, 2, 4, 8, 16, 32),
    "repack": (0, 1),
}
_ANCHORS = (ConvolutionForward, ConvolutionBackwardData, MatMul)
HOPPER_CONV = Engine("hopper_conv", _ANCHORS, candidates, lower, _KNOBS, check, portable=False)
