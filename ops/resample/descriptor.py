"""The resample descriptor."""

import enum
import math
from dataclasses import dataclass
from fractions import Fraction

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ..ir.pointwise_descriptor import NanPropagation


class ResampleMode(enum.Enum):
    """cuDNN's kinds of pooling and interpolation, with its numbers."""

    NEAREST = 0
    BILINEAR = 1
    AVGPOOL_INCLUDE_PADDING = 2
    MAXPOOL = 3
    AVGPOOL_EXCLUDE_PADDING = 4
    AVGPOOL = 2

    @property
    def is_pooling(self) -> bool:
        return "POOL" in self.name


class PaddingMode(enum.Enum):
    """What a pooling window sees outside the image."""

    ZERO_PAD = 0
    NEG_INF_PAD = 1
    EDGE_VAL_PAD = 2


@dataclass(frozen=True)
class ResampleDesc:
    """A pooling or an interpolation, and its window.

    The arrays hold one value per spatial axis. Interpolation may leave them all empty, and let y's dim decide.
    """

    mode: ResampleMode
    padding_mode: PaddingMode
    compute_type: DataType = DataType.FLOAT
    nan_propagation: NanPropagation = NanPropagation.PROPAGATE_NAN
    window_dim: tuple[int | Fraction, ...] = ()
    spatial_stride: tuple[int | Fraction, ...] = ()
    pre_padding: tuple[int | Fraction, ...] = ()
    post_padding: tuple[int | Fraction, ...] = ()

    def __post_init__(self) -> None:
        name, count = self.mode.name, self.spatial_dim_count
        if count > 3 or (self.mode.is_pooling and not count):
            raise BadParamError(f"{name}: the window has {count} axes, expected set_spatial_dim with 1, 2 or 3")
        for field, default in (("window_dim", 1), ("spatial_stride", 1), ("pre_padding", 0), ("post_padding", 0)):
            values = getattr(self, field) or (default,) * count
            object.__setattr__(self, field, values)
            if len(values) != count:
                raise BadParamError(f"{name}: {field} has {len(values)} values, expected {count} like the window")
            if any(value < 0 or (default and not value) for value in values):
                raise BadParamError(
                    f"{name}: {field} is {_shown(values)}, expected {'more than' if default else 'at least'} 0"
                )
            if self.mode.is_pooling and any(isinstance(value, Fraction) for value in values):
                raise BadParamError(f"{name}: {field} is {_shown(values)}, expected whole numbers for pooling")
        if self.mode.is_pooling:
            self._check_pooling()

    @property
    def spatial_dim_count(self) -> int:
        return len(self.window_dim)

    def output_sizes(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """The spatial extents of y, given those of x."""
        axes = zip(sizes, self.window_dim, self.spatial_stride, self.pre_padding, self.post_padding, strict=True)
        return tuple(
            1 + math.floor(Fraction(size + pre + post - window) / stride) for size, window, stride, pre, post in axes
        )

    def describe(self) -> str:
        return (
            f"{self.mode.name} with {self.padding_mode.name}, window {_shown(self.window_dim)}, "
            f"stride {_shown(self.spatial_stride)}, "
            f"padding {_shown(self.pre_padding)} before and {_shown(self.post_padding)} after"
        )

    def _check_pooling(self) -> None:
        name = self.mode.name
        if self.padding_mode is PaddingMode.NEG_INF_PAD and self.mode is ResampleMode.AVGPOOL_INCLUDE_PADDING:
            raise BadParamError(f"{name}: the padding mode is NEG_INF_PAD, expected ZERO_PAD or EDGE_VAL_PAD")
        for axis, (window, *sides) in enumerate(zip(self.window_dim, self.pre_padding, self.post_padding, strict=True)):
            if max(sides) >= window:
                raise BadParamError(
                    f"{name}: the padding on spatial axis {axis} is {max(sides)}, expected less than the window's "
                    f"{window}, so that no window holds only padding"
                )


def _shown(values: tuple[int | Fraction, ...]) -> str:
    return f"[{', '.join(map(str, values))}]"
