"""The route by which each tensor of a group reaches the Hopper kernel, or leaves it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ....layouts import DataType, Layout
from ...device import Device
from ...engine import Declined
from ...group import Group
from ...hooks import Space
from ...tensor import Tensor
from ..correlation import Correlation, Sweep
from ..operands import channels_last
from .maps import PANEL_BYTES, Boxable, boxable

_FETCHED_VALUES = 256  # of per-channel vectors, which wait in registers through the main loop
_MAX_STAGED = 2  # each way; further tensors go through pointers

Folding = Sequence[Sequence[int]]
"""The tensor axes behind each of a box's four."""


class Config(NamedTuple):
    block_m: int
    block_n: int
    consumers: int
    warps: int
    transposed: int = 0
    """Whether the filters are the left operand, which lets a few of them meet many pixels in one instruction."""
    halo: int = 0
    """Whether one load of x serves a column of taps."""
    width: int = 1
    """The fewest columns that a box should have."""
    repack: int = 0
    """Whether x is copied to channels-last even though it could be read in place. The copy runs its prologue."""
    tf32: int = 0


def foldings(sums: Correlation) -> list[Folding]:
    """Best first. Without a window, neighbouring pixels need not be neighbours in the image, so axes can be merged,
    and no box is cut short at the end of a row.
    """
    images, *spatial = sums.axes[:-1]
    merged: list[Folding] = [[[], [], [], sums.pixel_axes], [images, [], [], [a for axes in spatial for a in axes]]]
    return [*merged * all(sweep == Sweep.along(sweep.size) for sweep in sums.sweeps), sums.axes[:-1]]


def folded_sweeps(sums: Correlation, folding: Folding) -> tuple[Sweep, ...]:
    if folding == sums.axes[:-1]:
        return sums.sweeps
    return tuple(map(Sweep.along, Space(sums.x.shape, dict(zip("ndhw", folding, strict=True))).extents))


def is_ready(operand: Tensor, group: Group, sums: Correlation) -> bool:
    """Whether an operand's bytes can go to the tensor cores as they are."""
    return operand.data_type is sums.operand_type and not group.prologue_of(operand)


def has_pixels_adjacent(tensor: Tensor, sums: Correlation) -> bool:
    return tensor.layout.order[-1] in sums.pixel_axes and tensor.vector_count == 1


def _can_share_a_buffer(a: Boxable, b: Boxable) -> bool:
    return (a.tensor.data_type, a.lanes) == (b.tensor.data_type, b.lanes)


@dataclass(frozen=True)
class Routes:
    """For one group and one config. Raises Declined where the two do not fit."""

    group: Group
    config: Config
    device: Device
    scratch_ids: tuple[int, int] = (-(2**60), -(2**60) - 1)

    @cached_property
    def sums(self) -> Correlation:
        return Correlation.of(self.group)

    @cached_property
    def _filter(self) -> tuple[Boxable, bool]:
        sums, (tap, k, c) = self.sums, self.sums.w_axes
        if is_ready(sums.w, self.group, sums):
            if found := boxable(sums.w, sums.w.layout.merge([tap, k, c])):
                return found, False
            if sums.operand_type.size == 2 and (found := boxable(sums.w, sums.w.layout.merge([tap, c, k]))):
                return found, True  # the tensor cores transpose 16-bit operands, and no others
        copy = channels_last(sums.w, c, sums.operand_type, self.scratch_ids[1])
        if found := boxable(copy, copy.layout.merge([tap, k, c])):
            return found, False
        raise Declined(f"{sums.w.name} does not fit a tensor map")

    @property
    def w(self) -> Boxable:
        """The filter as taps x filters x channels, unless `filters_last`: in place, or else a copy."""
        return self._filter[0]

    @property
    def filters_last(self) -> bool:
        return self._filter[1]

    @cached_property
    def _prologue_inputs(self) -> list[Tensor]:
        """What x is computed or widened from."""
        return self.group.prologue_inputs(self.sums.x)

    @property
    def prologue_fetched(self) -> list[Tensor]:
        return [tensor for tensor in self._prologue_inputs if tensor != self.x.tensor and self._is_vector(tensor)][:2]

    def _is_vector(self, tensor: Tensor) -> bool:
        return tensor.data_type.size <= 4 and all(tensor.shape[axis] == 1 for axis in self.sums.pixel_axes)

    @property
    def _prologue_input(self) -> Tensor | None:
        """The one full-size tensor among those, if the kernel can make x of it as it lands."""
        sums, full = self.sums, [tensor for tensor in self._prologue_inputs if tensor.shape == self.sums.x.shape]
        if len(full) != 1 or sums.operand_type is DataType.FLOAT or self.config.consumers * self.config.warps < 8:
            return None
        (source,) = full
        fits = source.data_type.size <= sums.operand_type.size and source.data_type is not DataType.BOOLEAN
        return source if fits else None

    @cached_property
    def folding(self) -> tuple[Folding, Boxable]:
        """The best that x and the outputs allow, and x over it."""
        sums, options = self.sums, foldings(self.sums)

        def over(tensor: Tensor, folding: Folding) -> Boxable | None:
            return self._image(tensor, tensor.layout.merge([*folding, sums.axes[-1]]))

        x = None if self.config.repack else sums.x if is_ready(sums.x, self.group, sums) else self._prologue_input
        if not (x and (found := over(x, options[-1]))) or (found.lanes and not is_ready(sums.x, self.group, sums)):
            x = channels_last(sums.x, sums.axes[-1], sums.operand_type, self.scratch_ids[0])
        wanted = [x, *(t for t in (*self.tile_inputs, *self.tile_outputs) if over(t, options[-1]))]
        for folding in options:
            if all(over(tensor, folding) for tensor in wanted) and (found := over(x, folding)):
                return folding, found
        raise Declined(f"the groups of {sums.x.name} do not start on 16-byte boundaries")

    @property
    def x(self) -> Boxable:
        return self.folding[1]

    @property
    def copies_x(self) -> bool:
        return self.x.tensor.id == self.scratch_ids[0]

    @property
    def x_source(self) -> Tensor:
        """What `x` is a copy of, or else its own tensor."""
        return self.sums.x if self.copies_x else self.x.tensor

    @property
    def computes_x(self) -> bool:
        return not (self.copies_x or is_ready(self.sums.x, self.group, self.sums))

    @cached_property
    def space(self) -> Space:
        return Space(self.group.domain, dict(zip("ndhwk", [*self.folding[0], self.sums.axes[-1]], strict=True)))

    @cached_property
    def epilogue_inputs(self) -> list[Tensor]:
        """What the epilogue loads from memory."""
        outside = {tensor.id for tensor in self.group.inputs if not tensor.is_by_value}
        read = [tensor for operation in self.group.epilogue for tensor in operation.operands_read]
        return list(dict.fromkeys([*filter(None, [self.sums.blend.b]), *(t for t in read if t.id in outside)]))

    @property
    def tile_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.epilogue_inputs if tensor.shape == self.group.domain]

    @property
    def tile_outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.group.stored if tensor.shape == self.group.domain]

    @property
    def unstaged(self) -> int:
        """How many full-size tensors go through pointers."""
        return len(self.tile_inputs) + len(self.tile_outputs) - len(self.given) + len(self.fetched) - len(self.returned)

    @cached_property
    def output_plane(self) -> Tensor | None:
        """It is then the only staged output."""
        planes = (t for t in self.tile_outputs if has_pixels_adjacent(t, self.sums) and t.data_type.size <= 4)
        return next((t for t in planes if self.config.transposed and t.data_type is not DataType.BOOLEAN), None)

    @cached_property
    def input_plane(self) -> Tensor | None:
        """It arrives through the output plane's buffer."""
        staged, result = [operand.tensor for operand in self.inputs], self.output_plane
        planes = (t for t in self.tile_inputs if has_pixels_adjacent(t, self.sums) and t not in staged)
        return next((t for t in planes if result and t.data_type is result.data_type), None)

    @property
    def given(self) -> list[Tensor]:
        """What the kernel hands to the epilogue, after its sums."""
        return [*self.fetched, *(operand.tensor for operand in self.inputs), *filter(None, [self.input_plane])]

    @property
    def returned(self) -> list[Tensor]:
        """What the epilogue hands back to be stored."""
        return [self.output_plane] if self.output_plane else [operand.tensor for operand in self.outputs]

    @cached_property
    def fetched(self) -> list[Tensor]:
        """Inputs that do not vary with the pixel."""
        most = 2 if self.config.transposed else min(2, _FETCHED_VALUES // self.config.block_n)
        return [t for t in self.epilogue_inputs if t.shape != self.group.domain and self._is_vector(t)][:most]

    @cached_property
    def inputs(self) -> list[Boxable]:
        return self._staged(self.tile_inputs, written=False)

    @cached_property
    def outputs(self) -> list[Boxable]:
        return [] if self.output_plane else self._staged(self.tile_outputs, written=True)

    def _image(self, tensor: Tensor, view: Layout, written: bool = False) -> Boxable | None:
        """The map of a vectorised tensor has no depth, so it cannot pad or clip along one."""
        found = boxable(tensor, view, written)
        return None if found and found.lanes and self.sums.sweeps[1] != Sweep() else found

    def _staged(self, tensors: list[Tensor], written: bool) -> list[Boxable]:
        numeric = (t for t in tensors if t.data_type is not DataType.BOOLEAN)
        found = filter(None, (self._image(t, self.space.view(t.layout), written) for t in numeric))
        block_n = self.config.block_n
        fitting = [b for b in found if block_n >= max(b.lanes, PANEL_BYTES[0] // b.tensor.data_type.size)]
        return fitting[:_MAX_STAGED]

    @property
    def recycles(self) -> bool:
        """A lone consumer would have to wait for its last store before it could start on the next tile."""
        has_both = bool(self.inputs and self.outputs)
        return self.config.consumers == 2 and has_both and _can_share_a_buffer(self.inputs[0], self.outputs[0])

    @property
    def takes_turns(self) -> bool:
        return self.config.consumers == 2 and len(self.outputs) == 2 and _can_share_a_buffer(*self.outputs)
