"""How the Hopper wgrad kernel is set up for one group and one config."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...engine.protocol import Declined
from ...gemm.copies import channels_last
from ...gemm.hopper.constants import PipelineShape, kernel_axis
from ...gemm.hopper.paths import ESTIMATING_IDS
from ...gemm.hopper.tiling import BoxLimits, choose_box, loads_of
from ...gemm.hopper.views import AxisMerge, axis_merges, image_view, is_ready, merged_conv_axes
from ...gemm.problem import ConvAxis, ImplicitGemmProblem
from ...hopper.budgets import MAX_ACCUMULATOR_REGISTERS, MAX_STAGES, MIN_STAGES, RESERVED_SHARED_BYTES
from ...hopper.pieces import exchange_steps
from ...hopper.tma import SWIZZLE_BYTES, TmaView
from ...ir.size import SizeFormula, cdiv, formula_of
from ...ir.tensor import VECTOR_BYTES, Tensor
from ...passes.group import Group
from ...program.device import Device
from ..operations import ConvolutionBackwardFilter

_REARRANGING_BYTES = 32 * 1024  # of shared memory, through which the sums pass to be stored
_NARROWEST_STRIP = 8  # the columns of one piece of wgmma's accumulator
OPERAND_BYTES = 2  # wgmma transposes 16-bit operands, and no others


class Config(NamedTuple):
    """The knobs of `hopper_filter_gradient`. Saved plans hold their names."""

    block_m: int
    """Filters in a tile."""
    block_n: int
    """Channels in a tile."""
    block_pixels: int
    """Pixels in a step."""
    warps: int
    halo: int
    splits: int = 1
    """The shares of the pixels whose partials a second launch adds up (split-K)."""
    parts: int = 1
    """Without splits, the parts of the pixels between which the last wave's tiles may be cut (stream-K)."""
    wide: int = 0
    """Whether boxes have as few images as they can. Otherwise they are an fprop's, as saved plans may need."""


class Constants(NamedTuple):
    """The constexpr `G` of the Hopper wgrad kernel."""

    n: ConvAxis
    d: ConvAxis
    h: ConvAxis
    """With a halo it has one tap, and the pipeline's `column_taps` counts the real ones."""
    w: ConvAxis
    pipeline: PipelineShape
    K: int
    group_filters: int
    group_channels: int
    flips: bool
    block_m: int
    block_n: int
    block_pixels: int
    filter_tiles: int
    """Of all the groups. The last of each may hang over into the next group, whose sums it does not store."""
    channel_tiles: int
    """Of one group."""
    boxes: SizeFormula
    splits: int
    parts: int
    warps: int
    strip: int
    """The channels whose sums are rearranged for their stores at once."""


@dataclass(frozen=True)
class KernelPlan:
    """All that follows from a group, a config and a device."""

    group: Group
    config: Config
    device: Device
    sources: tuple[Tensor, Tensor]
    """x and dy, as the group has them."""
    views: tuple[TmaView, TmaView]
    """Of x and dy in place, or else of their channels-last copies."""
    axes: tuple[ConvAxis, ...]
    """Image, depth, row and column. Their boxes are full, since every row of a stage is summed."""
    constants: Constants

    @property
    def boxes(self) -> int:
        """Of the largest batch."""
        return int(math.prod(axis.tiles for axis in self.axes))

    @property
    def tiles(self) -> int:
        """Of one split."""
        G = self.constants
        return G.filter_tiles * G.channel_tiles * G.d.taps * G.h.taps * G.w.taps

    @property
    def sums(self) -> int:
        """Of one tile."""
        return self.constants.pipeline.column_taps * self.config.block_m * self.config.block_n

    @property
    def exchange_tiles(self) -> float:
        """What being cut adds to a piece, as a share of a tile's time."""
        rows, depth_bytes = self.config.block_m, self.config.block_pixels * OPERAND_BYTES
        return exchange_steps(rows, self.sums // rows, depth_bytes) / self.boxes

    def cut(self, splits: int, parts: int) -> "KernelPlan":
        """The same plan with its sums shared in another way."""
        config = self.config._replace(splits=splits, parts=parts)
        return replace(self, config=config, constants=self.constants._replace(splits=splits, parts=parts))


def plan_kernel(group: Group, config: Config, device: Device, copy_ids: tuple[int, int] = ESTIMATING_IDS) -> KernelPlan:
    """Raises Declined where the group and the config do not fit. `copy_ids` are for any copies of x and dy."""
    problem, conv = ImplicitGemmProblem.of(group), group.anchor_as(ConvolutionBackwardFilter)
    sources = problem.x, group.behind_views(conv.y)
    merge, views = _operand_views(group, problem, sources, copy_ids)
    limits = BoxLimits(config.block_pixels, is_full=True)
    conv_axes = tuple(axis._replace(skips_padding=not config.wide) for axis in merged_conv_axes(problem, merge))
    n, d, h, w = axes = choose_box(conv_axes, limits, bool(config.halo))
    sizes = conv.problem
    for source, side in zip(sources, (sizes.group_channels, sizes.group_filters), strict=True):
        if sizes.groups > 1 and side * OPERAND_BYTES % VECTOR_BYTES:
            raise Declined(f"the groups of {source.name} do not start on {VECTOR_BYTES}-byte boundaries")
    pipeline, strip = _shared_memory_plan(config, axes, device)
    constants = Constants(
        kernel_axis(n),
        d,
        h._replace(taps=h.taps // pipeline.column_taps),
        kernel_axis(w),
        pipeline,
        K=sizes.K,
        group_filters=sizes.group_filters,
        group_channels=sizes.group_channels,
        flips=problem.flips,
        block_m=config.block_m,
        block_n=config.block_n,
        block_pixels=config.block_pixels,
        filter_tiles=sizes.groups * cdiv(sizes.group_filters, config.block_m),
        channel_tiles=cdiv(sizes.group_channels, config.block_n),
        boxes=formula_of(math.prod(axis.tiles for axis in axes)),
        splits=config.splits,
        parts=config.parts,
        warps=config.warps,
        strip=strip,
    )
    return KernelPlan(group, config, device, sources, views, axes, constants)


def _operand_views(
    group: Group, problem: ImplicitGemmProblem, sources: tuple[Tensor, Tensor], copy_ids: tuple[int, int]
) -> tuple[AxisMerge, tuple[TmaView, TmaView]]:
    """The best merge of axes that x and dy allow, and their views under it."""
    merges = axis_merges(problem)

    def view_under(merge: AxisMerge, tensor: Tensor) -> TmaView | None:
        view = image_view(tensor, tensor.layout.merge([*merge, problem.channel_axes]))
        return None if view and view.lanes else view

    def loadable(source: Tensor, copy_id: int) -> Tensor:
        if is_ready(source, group, problem) and view_under(merges[-1], source):
            return source
        return channels_last(source, problem.channel_axes, problem.operand_type, copy_id)

    x, dy = map(loadable, sources, copy_ids)
    for merge in merges:
        x_view, dy_view = view_under(merge, x), view_under(merge, dy)
        if x_view and dy_view:
            return merge, (x_view, dy_view)
    raise Declined("the groups of its operands do not start on 16-byte boundaries")


def _shared_memory_plan(config: Config, axes: tuple[ConvAxis, ...], device: Device) -> tuple[PipelineShape, int]:
    """The deepest pipeline that fits, and the strip. Each stage holds one box of dy and one of x.

    The strip narrows where the fewest stages would otherwise not fit.
    """
    if config.halo and axes[2].stride > 1:
        raise Declined("a halo needs a stride of 1")
    (load,) = loads_of(axes, config.halo)
    if len(load.taps) * config.block_m * config.block_n > MAX_ACCUMULATOR_REGISTERS * 32 * config.warps:
        raise Declined(f"its sums would take more than {MAX_ACCUMULATOR_REGISTERS} registers of each thread")
    if config.halo and config.block_n * OPERAND_BYTES > SWIZZLE_BYTES[-1]:
        raise Declined(f"a halo is at most {SWIZZLE_BYTES[-1] // OPERAND_BYTES} channels wide")
    stage_bytes = (load.pixels * config.block_n + config.block_pixels * config.block_m) * OPERAND_BYTES
    room = device.shared_bytes - RESERVED_SHARED_BYTES
    rearranging = min(_REARRANGING_BYTES, room - MIN_STAGES * stage_bytes)
    columns = min(config.block_n, rearranging // (4 * config.block_m))
    if columns < _NARROWEST_STRIP:
        raise Declined("its tiles leave too little shared memory for the pipeline")
    stages = min(MAX_STAGES, (room - rearranging) // stage_bytes)
    return PipelineShape(stages, stages, load.pixels, (load,), len(load.taps)), 2 ** (columns.bit_length() - 1)
