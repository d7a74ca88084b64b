"""How the Hopper kernel is set up for one group and one config: its operands, its box and its shared memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton

from ....layouts import DataType
from ...device import Device
from ...engine import Declined
from ...group import Group
from ...hooks import Space
from ...tensor import Tensor
from ..descriptor import Window
from ..operands import channels_last
from ..operations import ConvolutionForward
from .geometry import Axis
from .maps import PANEL_BYTES, Boxable, boxable
from .schedule import choose_box

_RESERVED_BYTES = 1024  # of shared memory, for barriers and the consumers' arguments
_MIN_STAGES, _MAX_STAGES = 3, 12
_FETCHED_VALUES = 256  # of per-channel vectors, which wait in registers through the main loop
_MAX_STAGED = 2  # each way; further tensors go through pointers


class Config(NamedTuple):
    block_m: int
    block_n: int
    consumers: int
    warps: int
    width: int = 1
    """The fewest columns that a box should have."""
    repack: int = 0
    """Whether x is copied to channels-last even though it could be read in place."""


@dataclass(frozen=True)
class Arrangement:
    """Everything that follows from a group and a config. Raises Declined where the two do not fit."""

    group: Group
    config: Config
    device: Device
    scratch_ids: tuple[int, int] = (-1, -2)

    @property
    def conv(self) -> ConvolutionForward:
        return self.group.anchor_as(ConvolutionForward)

    @cached_property
    def w(self) -> Boxable:
        """The filter as taps x filters x channels: in place, or else its channels-last copy."""
        conv, problem = self.conv, self.conv.problem
        axes = [problem.spatial_axes, problem.filter_axes, [problem.filter_axes.stop]]
        for tensor in (conv.w, channels_last(conv.w, problem, conv.operand_type, self.scratch_ids[1])):
            if self._is_ready(tensor) and (found := boxable(tensor, tensor.layout.merge(axes))):
                return found
        raise Declined(f"{conv.w.name} is too large for a tensor map")

    @cached_property
    def folding(self) -> tuple[list[list[int]], Boxable]:
        """The tensor axes behind each of the box's four, and x over them.

        Without a window, neighbouring pixels need not be neighbours in the image, so axes are merged as far as x and
        the outputs allow, and no box is cut short at the end of a row.
        """
        conv, problem = self.conv, self.conv.problem
        spatial = list(problem.spatial_axes)
        foldings = [[[0], *problem.axes_3d]]
        if all(window == Window(window.size) for window in problem.windows):
            foldings[:0] = [[[], [], [], [0, *spatial]], [[0], [], [], spatial]]

        def over(tensor: Tensor, folding: list[list[int]]) -> Boxable | None:
            return boxable(tensor, tensor.layout.merge([*folding, problem.channel_axes]))

        readable = self._is_ready(conv.x) and not self.config.repack and over(conv.x, foldings[-1])
        x = conv.x if readable else channels_last(conv.x, problem, conv.operand_type, self.scratch_ids[0])
        wanted = [x, *(t for t in (*self.tile_inputs, *self.tile_outputs) if over(t, foldings[-1]))]
        for folding in foldings:
            if all(over(tensor, folding) for tensor in wanted) and (found := over(x, folding)):
                return folding, found
        raise Declined(f"the groups of {conv.x.name} do not start on 16-byte boundaries")

    @property
    def x(self) -> Boxable:
        return self.folding[1]

    @cached_property
    def space(self) -> Space:
        axes = [*self.folding[0], list(self.conv.problem.channel_axes)]
        return Space(self.group.domain, dict(zip("ndhwk", axes, strict=True)))

    @cached_property
    def epilogue_inputs(self) -> list[Tensor]:
        """What the epilogue loads from memory."""
        outside = {tensor.id for tensor in self.group.inputs if not tensor.is_by_value}
        read = [tensor for operation in self.group.epilogue for tensor in operation.operands_read]
        return list(dict.fromkeys([self.conv.y] * bool(self.conv.beta) + [t for t in read if t.id in outside]))

    @property
    def tile_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.epilogue_inputs if tensor.shape == self.group.domain]

    @property
    def tile_outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.group.stored if tensor.shape == self.group.domain]

    @cached_property
    def fetched(self) -> list[Tensor]:
        """Inputs that do not vary with the pixel."""
        pixel_axes = [0, *self.conv.problem.spatial_axes]
        small = [t for t in self.epilogue_inputs if t.shape != self.group.domain and t.data_type.size <= 4]
        return [t for t in small if all(t.shape[axis] == 1 for axis in pixel_axes)][
            : min(2, _FETCHED_VALUES // self.config.block_n)
        ]

    @cached_property
    def inputs(self) -> list[Boxable]:
        return self._staged(self.tile_inputs, written=False)

    @cached_property
    def outputs(self) -> list[Boxable]:
        return self._staged(self.tile_outputs, written=True)

    def _is_ready(self, operand: Tensor) -> bool:
        """Whether an operand's bytes can go to the tensor cores as they are."""
        return operand.data_type is self.conv.operand_type and not self.group.prologue_of(operand)

    def _staged(self, tensors: list[Tensor], written: bool) -> list[Boxable]:
        numeric = (t for t in tensors if t.data_type is not DataType.BOOLEAN)
        found = filter(None, (boxable(t, self.space.view(t.layout), written) for t in numeric))
        block_n = self.config.block_n
        fitting = [b for b in found if block_n >= max(b.lanes, PANEL_BYTES[0] // b.tensor.data_type.size)]
        return fitting[:_MAX_STAGED]

    @property
    def recycles(self) -> bool:
        """A lone consumer would have to wait for its last store before it could start on the next tile."""
        if not (self.inputs and self.outputs and self.config.consumers == 2):
            return False
        first_in, first_out = self.inputs[0], self.outputs[0]
        return (first_in.tensor.data_type, first_in.lanes) == (first_out.tensor.data_type, first_out.lanes)

    @cached_property
    def block_c(self) -> int:
        """Channels per step: the widest panel that wastes little. With groups it must not reach into the next one."""
        problem, size = self.conv.problem, self.conv.operand_type.size
        widths = [panel // size for panel in PANEL_BYTES if panel // size >= self.x.lanes]
        if problem.groups > 1:
            widths = [width for width in widths if problem.group_channels % width == 0]
            if not widths or problem.group_filters % self.config.block_n:
                raise Declined(
                    f"its tiles do not divide groups of {problem.group_channels} channels and "
                    f"{problem.group_filters} filters"
                )
        step_cost = 16 // size  # as if each step had this many more channels
        return min(widths, key=lambda width: triton.cdiv(problem.group_channels, width) * (width + step_cost))

    @cached_property
    def stages(self) -> int:
        config = self.config
        buffers = sum(b.tensor.data_type.size for b in (*self.inputs, *self.outputs[self.recycles :]))
        room = self.device.shared_bytes - _RESERVED_BYTES - config.consumers * config.block_m * config.block_n * buffers
        if self.group.folds:  # the warps of a consumer exchange their sums, of up to 8 bytes
            room -= config.consumers * 8 * max(config.warps * config.block_n, config.block_m)
        stages = room // ((config.block_m + config.block_n) * self.block_c * self.conv.operand_type.size)
        if stages < _MIN_STAGES:
            raise Declined("its tiles leave too little shared memory for the pipeline")
        return min(stages, _MAX_STAGES)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        problem = self.conv.problem
        windows = (Window(problem.N), *problem.windows_3d)
        if self.folding[0] != [[0], *problem.axes_3d]:
            windows = tuple(Window(extent) for extent in self.space.extents[:4])
        # One copy lays a box's vectors one after another, so they line up with the panels only if the box is full.
        exact = any(operand.lanes for operand in (self.x, *self.inputs, *self.outputs))
        return choose_box(windows, self.config.block_m, exact, self.config.width)

    @property
    def filter_tiles(self) -> int:
        return triton.cdiv(self.conv.problem.K, self.config.block_n)

    @property
    def channel_steps(self) -> int:
        return triton.cdiv(self.conv.problem.group_channels, self.block_c)
