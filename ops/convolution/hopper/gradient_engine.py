"""The Hopper engine for the filter gradient. Each multiprocessor gets a part of its sum over the pixels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton

from ....layouts import DataType
from ...device import Device
from ...engine import Candidate, Declined, Engine, NumericalNote
from ...group import Group
from ...program import Launch, Pointer
from ...tensor import Scratch, Tensor
from ..correlation import Correlation, Sweep
from ..operands import channels_last, repack_microseconds
from ..operations import ConvolutionBackwardFilter
from ..parts import MOST_PARTS_BYTES, add_parts, check_parts, part_bytes, parts_microseconds
from .arrangement import MAX_STAGES, MIN_STAGES, RESERVED_BYTES
from .cost import instruction_cycles, with_memory
from .engine import copy_operands, require_hopper, require_operands
from .geometry import Axis, GradientGeometry, Ring
from .maps import PANEL_BYTES, Boxable, boxable
from .routes import Folding, folded_sweeps, foldings, is_ready
from .schedule import choose_box, input_box, loads_of

_SIZE = 2  # the tensor cores transpose 16-bit operands, and no others
_KEPT = 6

# Filters, channels, pixels per step, warps and halo.
_SHAPES = (
    (256, 128, 64, 8, 0),
    (128, 256, 64, 8, 0),
    (128, 128, 64, 8, 0),
    (128, 64, 64, 8, 0),
    (64, 128, 64, 4, 0),
    (64, 64, 128, 4, 0),
    (64, 32, 128, 4, 0),
    (128, 64, 128, 8, 1),
    (64, 64, 128, 4, 1),
    (64, 32, 128, 4, 1),
)


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_pixels: int
    warps: int
    halo: int
    splits: int = 1


@dataclass(frozen=True)
class Arrangement:
    """Everything that follows from a group and a config. Raises Declined where the two do not fit."""

    group: Group
    config: Config
    device: Device
    scratch_ids: tuple[int, int] = (-1, -2)

    @cached_property
    def sums(self) -> Correlation:
        return Correlation.of(self.group)

    @property
    def conv(self) -> ConvolutionBackwardFilter:
        return self.group.anchor_as(ConvolutionBackwardFilter)

    @property
    def sources(self) -> tuple[Tensor, Tensor]:
        return self.sums.x, self.group.behind_views(self.conv.y)

    @cached_property
    def operands(self) -> tuple[tuple[Sweep, ...], list[Boxable]]:
        """The best folding's sweeps, and x and dy over it: in place, or else their channels-last copies."""
        sums, options = self.sums, foldings(self.sums)

        def over(tensor: Tensor, folding: Folding) -> Boxable | None:
            found = boxable(tensor, tensor.layout.merge([*folding, sums.axes[-1]]))
            return None if found and found.lanes else found

        tensors = [
            source
            if is_ready(source, self.group, sums) and over(source, options[-1])
            else channels_last(source, sums.axes[-1], sums.operand_type, uid)
            for source, uid in zip(self.sources, self.scratch_ids, strict=True)
        ]
        for folding in options:
            if len(found := list(filter(None, (over(tensor, folding) for tensor in tensors)))) == 2:
                return folded_sweeps(sums, folding), found
        raise Declined("the groups of its operands do not start on 16-byte boundaries")

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The boxes are full, since every row of a stage is summed."""
        return choose_box(self.operands[0], self.config.block_pixels, True, 1, bool(self.config.halo))

    @cached_property
    def geometry(self) -> GradientGeometry:
        config, problem, (n, d, h, w) = self.config, self.conv.problem, self.axes
        if problem.groups > 1 and problem.group_filters % config.block_m:
            raise Declined(f"its tiles do not divide groups of {problem.group_filters} filters")
        if problem.groups > 1 and problem.group_channels * _SIZE % 16:
            raise Declined(f"the groups of {self.sums.x.name} do not start on 16-byte boundaries")
        if config.halo and h.stride > 1:
            raise Declined("a halo needs a stride of 1")
        (load,) = loads_of(self.axes, config.halo)
        reuse = len(load.taps)
        if reuse * config.block_m * config.block_n > 128 * 32 * config.warps:
            raise Declined("its sums would take more than 128 registers of each thread")
        if config.halo and config.block_n * _SIZE > PANEL_BYTES[-1]:
            raise Declined(f"a halo is at most {PANEL_BYTES[-1] // _SIZE} channels wide")
        x_bytes, dy_bytes = load.pixels * config.block_n * _SIZE, config.block_pixels * config.block_m * _SIZE
        stages = min(MAX_STAGES, (self.device.shared_bytes - RESERVED_BYTES) // (x_bytes + dy_bytes))
        if stages < MIN_STAGES:
            raise Declined("its tiles leave too little shared memory for the pipeline")
        return GradientGeometry(
            n,
            d,
            h._replace(taps=h.taps // reuse),
            w,
            Ring(stages, stages, load.pixels, (load,), reuse),
            K=problem.K,
            group_filters=problem.group_filters,
            group_channels=problem.group_channels,
            flips=self.sums.flips,
            block_m=config.block_m,
            block_n=config.block_n,
            block_pixels=config.block_pixels,
            filter_tiles=triton.cdiv(problem.K, config.block_m),
            channel_tiles=triton.cdiv(problem.group_channels, config.block_n),
            boxes=math.prod(axis.tiles for axis in self.axes),
            splits=config.splits,
            warps=config.warps,
        )

    @property
    def tiles(self) -> int:
        G = self.geometry
        return G.filter_tiles * G.channel_tiles * G.d.taps * G.h.taps * G.w.taps

    @property
    def notes(self) -> frozenset[NumericalNote]:
        """A box that hangs over the edge of dy has zeros there, which meet real values of x."""
        overhangs = any(a.outputs % a.box and a.outputs * a.stride - a.padding < a.size for a in self.axes)
        return frozenset({NumericalNote.TENSOR_CORE, *[NumericalNote.SPREADS_NAN] * overhangs})

    @property
    def microseconds(self) -> float:
        G, device = self.geometry, self.device
        loaded = (G.ring.x_rows * G.block_n + G.block_pixels * G.block_m) * _SIZE
        product = instruction_cycles(G.block_m, G.block_n, G.block_pixels * _SIZE, _SIZE, loaded / G.ring.column)
        part = triton.cdiv(G.boxes, G.splits) * max(G.ring.column * product, loaded / 48) + 3000
        cycles = triton.cdiv(self.tiles * G.splits, device.multiprocessors) * part
        pairs = zip(self.sources, self.operands[1], strict=True)
        others = sum(repack_microseconds(source, operand.tensor, device) for source, operand in pairs)
        others += parts_microseconds(self.group, G.splits, device)
        return others + with_memory(cycles, self.group.traffic, device)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_hopper(device)
    require_operands(Correlation.of(group), (DataType.HALF, DataType.BFLOAT16))
    check_parts(group, 1)
    found, refusals = [], []
    for shape in _SHAPES:
        try:
            whole = Arrangement(group, Config(*shape), device)
            most = min(whole.geometry.boxes // 4, MOST_PARTS_BYTES // part_bytes(group))
            splits = max(1, min(most, device.multiprocessors // whole.tiles))
            plan = Arrangement(group, Config(*shape, splits), device)
            unfused = any(map(group.prologue_of, plan.sources))
            found.append(Candidate(plan.config, plan.microseconds, plan.notes, unfused))
        except Declined as reason:
            refusals.append(str(reason))
    if not found:
        raise Declined(refusals[0])
    return sorted(found, key=lambda candidate: candidate.microseconds)[:_KEPT]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .gradient_kernel import hopper_filter_gradient_kernel  # as in the forward engine

    plan = Arrangement(group, config, device, (scratch.new_id(), scratch.new_id()))
    x, dy = plan.operands[1]
    launches = copy_operands(group, plan.sources, (x, dy), device, scratch)
    parts, finish = add_parts(group, config.splits, device, scratch)
    box, strides = [axis.box for axis in plan.axes], [axis.stride for axis in plan.axes]
    arguments = (
        x.tensor_map(input_box(plan.axes, *plan.geometry.ring.loads), config.block_pixels, config.block_n, strides),
        dy.tensor_map(box, config.block_pixels, config.block_m),
        Pointer(parts, written=True),
    )
    constants = {"G": plan.geometry, "OVERLAP": device.overlaps_launches}
    programs = plan.tiles * config.splits
    main = Launch(hopper_filter_gradient_kernel, programs, arguments, constants, config.warps, 1, 168, extra_warps=4)
    return [*launches, main, finish]


def check(group: Group, config: Config, device: Device) -> None:
    if config.block_m < 16 * config.warps:
        raise Declined(f"{config.warps} warps multiply at least {16 * config.warps} filters")
    check_parts(group, config.splits)
    if config.splits > Arrangement(group, config, device).geometry.boxes:
        raise Declined("it would have more parts than boxes of pixels")


_KNOBS = {
    "block_m": (64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_pixels": (64, 128),
    "warps": (4, 8),
    "splits": range(1, 1025),
}
HOPPER_FILTER_GRADIENT = Engine(
    "hopper_filter_gradient", (ConvolutionBackwardFilter,), candidates, lower, _KNOBS, check, portable=False
)
