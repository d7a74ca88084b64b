"""The sizes of a convolution, checked, whichever of its three tensors is the result."""

import math
from dataclasses import dataclass
from functools import cached_property

from ...layouts.errors import BadParamError, NotSupportedError
from ..ir.tensor import Tensor
from ..ir.vector_hints import undivided_hint
from .descriptor import ConvDesc, Window

MAX_PADDED_SIZE = 2**31 - 2**16  # kernels hold a position along one axis in 32 bits, with room for a tile


def check_ranks(desc: ConvDesc, x: Tensor, w: Tensor) -> None:
    """Raise unless x and w have one rank, which suits the descriptor."""
    count, rank = desc.spatial_dim_count, len(x.dim)
    if rank not in ((count + 2, count + 3) if count else (3, 4, 5)):
        expected = f"{count + 2} for {count} spatial axes" if count else "3, 4 or 5"
        raise BadParamError(f"x ({x.name}) has dim {list(x.dim)} of rank {rank}, expected {expected}")
    if len(w.dim) != rank:
        raise BadParamError(
            f"w ({w.name}) has dim {list(w.dim)} of rank {len(w.dim)}, expected {rank} like x ({x.name})"
        )


@dataclass(frozen=True)
class Problem:
    """The sizes of one convolution, checked.

    x is `[N, C, ...]` and w is `[K, C/G, ...]`, or with an explicit group axis `[N, G, C/G, ...]` and
    `[G, K/G, C/G, ...]`.
    """

    desc: ConvDesc
    x: Tensor
    w: Tensor

    def __post_init__(self) -> None:
        check_ranks(self.desc, self.x, self.w)
        self._check_vectors()
        self._check_channels()
        if max(self.K, self.C * self.taps) > MAX_PADDED_SIZE:
            raise NotSupportedError(f"the filters, or the channels times the taps, number more than {MAX_PADDED_SIZE}")
        for axis, window in zip(self.spatial_axes, self.windows, strict=True):
            if window.reach > window.padded_size:
                raise BadParamError(
                    f"on axis {axis} the filter ({self.w.name}) spans {window.reach} ({window.taps} taps at dilation "
                    f"{window.dilation}), expected at most the padded input's {window.padded_size} ({self.x.name} has "
                    f"{window.size}, with padding {window.pre_padding} and {window.post_padding})"
                )
            if max(window.padded_size, window.stride, window.dilation) > MAX_PADDED_SIZE:
                raise NotSupportedError(f"on axis {axis} the padded size, stride or dilation exceeds {MAX_PADDED_SIZE}")

    @property
    def rank(self) -> int:
        return len(self.x.shape)

    @property
    def spatial_axes(self) -> range:
        return range(self.rank - (self.desc.spatial_dim_count or self.rank - 2), self.rank)

    @property
    def channel_axes(self) -> range:
        """The axes of x and y that together count the channels."""
        return range(1, self.spatial_axes.start)

    @property
    def filter_axes(self) -> range:
        """The axes of w that together count the filters. The one after them counts a group's channels."""
        return range(self.spatial_axes.start - 1)

    @property
    def N(self) -> int:
        return self.x.shape[0]

    @property
    def C(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.channel_axes)

    @property
    def K(self) -> int:
        return math.prod(self.w.shape[axis] for axis in self.filter_axes)

    @property
    def group_channels(self) -> int:
        return self.w.shape[self.filter_axes.stop]

    @property
    def groups(self) -> int:
        return self.C // self.group_channels

    @property
    def group_filters(self) -> int:
        return self.K // self.groups

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        first = self.spatial_axes.start
        return self.desc.windows(self.x.shape[first:], self.w.shape[first:])

    @property
    def windows_3d(self) -> tuple[Window, ...]:
        """The windows of the depth, height and width. Kernels see every convolution as three-dimensional."""
        return (Window(),) * (3 - len(self.windows)) + self.windows

    @property
    def axes_3d(self) -> list[list[int]]:
        """The tensor axis behind each of `windows_3d`, where there is one."""
        return [[] for _ in range(3 - len(self.windows))] + [[axis] for axis in self.spatial_axes]

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def pixels(self) -> int:
        """Output positions, over the whole batch."""
        return self.N * math.prod(window.outputs for window in self.windows)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.N, *self.w.shape[: self.filter_axes.stop], *(window.outputs for window in self.windows))

    def filter_count_hint(self, y: Tensor) -> str:
        """Text for an error, if y has one vector of channels per filter, and otherwise "".

        Either K was divided by the lanes or y's channels were not. It names both unless the sizes rule one out.
        """
        w, axis = self.w, self.filter_axes.stop
        lanes = max(y.vector_count, w.vector_count)
        filters = w.dim[axis - 1] * lanes
        if lanes == 1 or len(y.dim) != self.rank or y.shape[axis] != filters:
            return ""
        dim = [*w.dim[: axis - 1], filters, *w.dim[axis:]]
        cure = f"K counts single filters and is not divided by {lanes}, so {filters} filters need set_dim({dim})"
        undivided = undivided_hint(y, w.dim[axis - 1], [self.x, w])
        if undivided:
            return f"{undivided}. Or, if {y.name} is right: {cure} on {w.name}"
        return f". {cure} on {w.name}"

    def _check_vectors(self) -> None:
        for tensor in (self.x, self.w):
            if tensor.vector_count > 1 and tensor.vector_dimension != self.filter_axes.stop:
                raise BadParamError(
                    f"{tensor.name} is vectorised on axis {tensor.vector_dimension}, "
                    f"expected the channels, axis {self.filter_axes.stop}"
                )

    def _check_channels(self) -> None:
        x, w = self.x, self.w
        if len(self.channel_axes) > 1 and (x.shape[1], x.shape[2]) != (w.shape[0], w.shape[2]):
            raise BadParamError(
                f"x ({x.name}) has {x.shape[1]} groups of {x.shape[2]} channels, "
                f"but w ({w.name}) has {w.shape[0]} groups of {w.shape[2]}"
                + undivided_hint(x, w.shape[2])
                + undivided_hint(w, x.shape[2])
            )
        if self.C % self.group_channels:
            raise BadParamError(
                f"x ({x.name}) has {self.C} channels, expected a multiple of the {self.group_channels} of w ({w.name})"
                + undivided_hint(w, self.C)
            )
        if self.K % self.groups:
            raise BadParamError(
                f"x ({x.name}) has {self.C} channels and w ({w.name}) has {self.group_channels}, which makes "
                f"{self.groups} groups, but K = {self.K} filters do not divide into {self.groups} groups"
                + undivided_hint(x, self.group_channels)
            )
