"""Which axes a norm takes its statistics over."""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...layouts.errors import BadParamError
from ..ir.formula import Formula
from ..ir.tensor import MAX_RANK, Tensor, TensorReordering


class NormMode(enum.Enum):
    """cuDNN's kinds of normalisation, with its numbers."""

    LAYER_NORM = 0
    INSTANCE_NORM = 1
    BATCH_NORM = 2
    GROUP_NORM = 3
    RMS_NORM = 4
    ADA_LAYER_NORM = 5


def per_channel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one value per channel: 1 on every axis but axis 1."""
    return tuple(extent if axis == 1 else 1 for axis, extent in enumerate(shape))


def statistics_shape(
    mode: NormMode, x: Tensor, statistic: Tensor | None, parameter: Tensor | None, groups: int | None
) -> tuple[int, ...]:
    """The mean's shape. What the mode leaves open, a saved `statistic` settles, or else a scale or bias."""
    shape, rank = x.shape, len(x.shape)
    if mode in (NormMode.LAYER_NORM, NormMode.RMS_NORM, NormMode.ADA_LAYER_NORM):
        if statistic is not None:
            return statistic.shape
        extents = parameter.shape if parameter else ()
        varying = [axis for axis, extent in enumerate(extents) if axis > 0 and extent > 1]
        first = min(varying, default=min(1, rank - 1))
        return shape[:first] + (1,) * (rank - first)
    if rank < 2:
        raise BadParamError(f"x ({x.name}) has dim {list(shape)}, expected [N, C, ...] for {mode.name}")
    if mode is NormMode.BATCH_NORM:
        return per_channel(shape)
    if mode is NormMode.INSTANCE_NORM:
        return shape[:2] + (1,) * (rank - 2)
    if groups is None and (statistic is None or len(statistic.shape) < 2):
        raise BadParamError("GROUP_NORM needs set_group_count, or saved statistics of dim [N, G, 1, ...]")
    if groups is None and statistic:
        groups = statistic.shape[1]
    if groups is None or groups < 1 or shape[1] % groups or rank == MAX_RANK:
        raise BadParamError(
            f"x ({x.name}) has dim {list(shape)}, expected channels that divide into {groups} groups, "
            f"and fewer than {MAX_RANK} axes"
        )
    return (shape[0], groups) + (1,) * (rank - 2)


def statistics_for_scale(mode: NormMode, x: Tensor, scale: Tensor | None) -> tuple[int, ...]:
    """The mean's shape as cuDNN's Python interface infers it. A layer norm covers just the axes that its scale does."""
    if scale is None or len(scale.shape) != len(x.shape) or mode in (NormMode.BATCH_NORM, NormMode.INSTANCE_NORM):
        return statistics_shape(mode, x, None, None, None)
    first = 1 if mode is NormMode.ADA_LAYER_NORM else 0  # its scale varies by sample
    return tuple(1 if axis >= first and scale.shape[axis] > 1 else extent for axis, extent in enumerate(x.shape))


@dataclass(frozen=True)
class Grouping:
    """Views of a norm's tensors with axis 1 cut into `groups`, so that a group norm reduces over whole axes.

    With `groups` of None, each view is the tensor itself.
    """

    formula: Formula
    groups: int | None

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A shape with axis 1 cut into the groups and the channels of each."""
        if self.groups is None:
            return shape
        outer = min(self.groups, shape[1])
        return (shape[0], outer, shape[1] // outer, *shape[2:])

    def input(self, tensor: Tensor) -> Tensor:
        """The view of a tensor to read. A vectorised or reordered one is first copied to a plain layout."""
        if self._needs_copy(tensor):
            tensor = self.formula.copy(tensor, self.formula.scratch.tensor(tensor.shape, tensor.data_type))
        return self._view(tensor)

    @contextlib.contextmanager
    def output(self, tensor: Tensor) -> Iterator[Tensor]:
        """The view of a tensor to write inside the block. A vectorised or reordered one is copied from it after."""
        plain = self.formula.scratch.tensor(tensor.shape, tensor.data_type) if self._needs_copy(tensor) else tensor
        yield self._view(plain)
        if plain is not tensor:
            self.formula.copy(plain, tensor)

    def _needs_copy(self, tensor: Tensor) -> bool:
        return self.groups is not None and (tensor.vector_count > 1 or tensor.reorder_type is not TensorReordering.NONE)

    def _view(self, tensor: Tensor) -> Tensor:
        if self.groups is None:
            return tensor
        dim = self.shape(tensor.shape)
        batch, channel, *rest = tensor.stride
        return replace(tensor, dim=dim, stride=(batch, channel * dim[2], channel, *rest))
