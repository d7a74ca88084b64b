"""How the Hopper kernel is set up for one group and one config: its box, its steps and its shared memory."""

import math
from functools import cached_property

import triton

from ...engine import Declined
from .geometry import Axis, Load, Ring, Vectors
from .maps import PANEL_BYTES
from .routes import Routes, folded_sweeps
from .schedule import choose_box, loads_in_use, loads_of

RESERVED_BYTES = 1024  # of shared memory, for barriers and the consumers' arguments
MIN_STAGES, MAX_STAGES = 3, 12
_LONG_SUM = 12  # steps, under which a consumer's epilogue ends before the other's begins
_PIECE_BYTES = 8192  # of a stage, which the prologue's 128 threads hold at once


class Arrangement(Routes):
    """Everything else that follows from the two."""

    @property
    def run(self) -> int:
        return math.gcd(self.axes[-1].box, self.axes[-1].outputs, 4) if self.output_plane else 0

    @property
    def shares_buffer(self) -> bool:
        """It makes the consumers' epilogues wait for each other, and pays only where the ring is short of room."""
        if self.config.consumers == 1 or len(self.returned) != 1 or self.recycles or self.input_plane:
            return False
        steps = self.channel_steps * math.prod(axis.taps / axis.spread for axis in self.axes)
        return steps >= _LONG_SUM and (self.computes_x or self.returned[0].data_type.size == 4)

    @property
    def x_vectors(self) -> Vectors:
        return self.x.vectors(self.axes[-1].box, self.axes[-1].stride)

    @property
    def pieces(self) -> tuple[int, ...]:
        if not self.computes_x:
            return ()
        rows = min(self.config.block_m, _PIECE_BYTES // (self.block_c * self.sums.operand_type.size))
        whole, rest = divmod(self.loads[0].pixels, rows)
        return (rows,) * whole + (triton.next_power_of_2(max(rest, 16)),) * bool(rest)

    @cached_property
    def block_c(self) -> int:
        """Channels per step: the widest panel that wastes little. With groups it must not reach into the next one."""
        sums, size = self.sums, self.sums.operand_type.size
        least = max(self.x.lanes, PANEL_BYTES[0] // self.x.tensor.data_type.size)
        widths = [panel // size for panel in PANEL_BYTES if panel // size >= least]
        if sums.groups > 1:
            widths = [width for width in widths if sums.group_channels % width == 0]
            if not widths or sums.group_filters % self.config.block_n:
                raise Declined(
                    f"its tiles do not divide groups of {sums.group_channels} channels and {sums.group_filters} filters"
                )
        step_cost = 16 // size  # as if each step had this many more channels
        return min(widths, key=lambda width: triton.cdiv(sums.group_channels, width) * (width + step_cost))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        # One copy lays a box's vectors one after another, so they line up with the panels only if the box is full.
        config, exact = self.config, any(operand.lanes for operand in (self.x, *self.inputs, *self.outputs))
        if config.halo and self.x.lanes and self.filters_last:
            raise Declined("a halo needs x or the filter to be channels-last")
        sweeps = folded_sweeps(self.sums, self.folding[0])
        return choose_box(sweeps, config.block_m, exact, config.width, bool(config.halo))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """The first is the largest."""
        return loads_of(self.axes, self.config.halo)

    @cached_property
    def ring(self) -> Ring:
        """As deep as fits. A stage of x is loaded with the first step that takes from it, and outlives the last."""
        config, row_bytes = self.config, self.block_c * self.sums.operand_type.size
        staged = [*(operand.tensor for operand in self.inputs), *self.returned[self.recycles : 2 - self.takes_turns]]
        buffers = config.consumers * sum(tensor.data_type.size for tensor in staged)
        buffers -= self.returned[0].data_type.size if self.shares_buffer else 0
        room = self.device.shared_bytes - RESERVED_BYTES - config.block_m * config.block_n * buffers
        if self.group.folds:  # the warps of a consumer exchange their sums, of up to 8 bytes
            room -= config.consumers * 8 * config.warps * max(config.block_n, config.block_m)
        x_rows = max(config.block_m + self.loads[0].shifts[-1], sum(self.pieces))
        x_rows += -x_rows % 16 * self.computes_x  # a narrower input lands halfway, which must be at a whole unit
        panels = self.block_c // self.x.lanes if config.halo and self.x.lanes else 1
        for stages in range(MAX_STAGES, MIN_STAGES - 1, -1):
            x_stages = loads_in_use(self.loads, stages)
            if (x_stages * x_rows + stages * config.block_n) * row_bytes <= room:
                return Ring(stages, x_stages, x_rows, self.loads, sum(len(load.taps) for load in self.loads), panels)
        raise Declined("its tiles leave too little shared memory for the pipeline")

    @property
    def walked_axes(self) -> tuple[Axis, ...]:
        """`axes`, less the taps that the halo serves."""
        n, d, h, w = self.axes
        return n, d, h._replace(taps=1) if self.config.halo else h, w

    @property
    def filter_tiles(self) -> int:
        return triton.cdiv(self.sums.filters, self.config.block_n)

    @property
    def channel_steps(self) -> int:
        return triton.cdiv(self.sums.group_channels, self.block_c)
