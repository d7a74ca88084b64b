"""The convolution descriptor, and the geometry of one spatial axis."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ..gemm.problem import ConvAxis


class ConvolutionMode(enum.Enum):
    """Whether the filter is flipped, as in mathematics, or not, as in neural networks."""

    CONVOLUTION = 0
    """Flips the filter along every spatial axis."""
    CROSS_CORRELATION = 1


class Window(NamedTuple):
    """One spatial axis of a convolution, as its descriptor gives it.

    Along one axis, tap r of output o reads input `o * stride - pre_padding + r * dilation`.
    """

    size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pre_padding: int = 0
    post_padding: int = 0

    @property
    def reach(self) -> int:
        """The input positions from the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.pre_padding + self.size + self.post_padding

    @property
    def outputs(self) -> int:
        return (self.padded_size - self.reach) // self.stride + 1

    def forward_axis(self) -> ConvAxis:
        """The axis as an fprop or a wgrad kernel sees it."""
        return ConvAxis(self.size, self.outputs, self.taps, self.stride, self.dilation, self.pre_padding)

    def backward_axis(self) -> ConvAxis:
        """The axis as a dgrad kernel sees it, with dy as its input."""
        padding = self.reach - 1 - self.pre_padding
        return ConvAxis(self.outputs, self.size, self.taps, 1, self.dilation, padding, input_dilation=self.stride)


@dataclass(frozen=True)
class ConvDesc:
    """A convolution's compute type, mode, strides, dilations and padding.

    Each array holds one value per spatial axis, or is empty for its default: stride and dilation 1, no padding.

    With a `spatial_dim_count` of None, the tensors' rank decides.
    """

    compute_type: DataType = DataType.FLOAT
    math_mode: ConvolutionMode = ConvolutionMode.CONVOLUTION
    spatial_dim_count: int | None = None
    spatial_stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    pre_padding: tuple[int, ...] = ()
    post_padding: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        defaults = {"spatial_stride": 1, "dilation": 1, "pre_padding": 0, "post_padding": 0}
        lengths = [len(getattr(self, name)) for name in defaults if getattr(self, name)]
        if not self.spatial_dim_count and not lengths:
            return
        count = self.spatial_dim_count or lengths[0]
        if count > 3:
            raise BadParamError(f"the convolution has {count} spatial axes, expected 1, 2 or 3")
        object.__setattr__(self, "spatial_dim_count", count)
        for name, default in defaults.items():
            values = getattr(self, name) or (default,) * count
            if len(values) != count:
                raise BadParamError(
                    f"the convolution's {name} is {list(values)}, expected {count} values, one per spatial axis"
                )
            object.__setattr__(self, name, values)

    @property
    def padding(self) -> tuple[int, ...]:
        return self.pre_padding

    @property
    def flips(self) -> bool:
        return self.math_mode is ConvolutionMode.CONVOLUTION

    def windows(self, sizes: tuple[int, ...], taps: tuple[int, ...]) -> tuple[Window, ...]:
        """The `Window` of each spatial axis, for an input and a filter of these spatial extents."""
        steps = (self.spatial_stride, self.dilation, self.pre_padding, self.post_padding)
        return tuple(Window(*axis) for axis in zip(sizes, taps, *filter(None, steps), strict=True))

    def describe(self) -> str:
        return (
            f"{self.math_mode.name} in {self.compute_type}, stride {list(self.spatial_stride) or 1}, "
            f"dilation {list(self.dilation) or 1}, "
            f"padding {list(self.pre_padding) or 0} before and {list(self.post_padding) or 0} after"
        )
