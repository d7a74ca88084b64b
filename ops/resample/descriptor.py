"""The resample descriptor."""

import enum
import math
from dataclasses import dataclass
from fractions import Fraction

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ..ir.pointwise_descriptor import NanPropagation

_ADDITIONS = ("dilation", "adaptive", "align_corners", "source_steps")


class ResampleMode(enum.Enum):
    """cuDNN's kinds of pooling and interpolation, with its numbers."""

    NEAREST = 0
    BILINEAR = 1
    AVGPOOL_INCLUDE_PADDING = 2
    MAXPOOL = 3
    AVGPOOL_EXCLUDE_PADDING = 4
    AVGPOOL = 2
    NEAREST_EXACT = 5
    """An addition, as in torch: it rounds the pixel's centre, where NEAREST rounds its corner."""
    BICUBIC = 6
    """An addition: torch's cubic convolution, with A = -0.75."""

    @property
    def is_pooling(self) -> bool:
        return "POOL" in self.name

    @property
    def is_nearest(self) -> bool:
        return "NEAREST" in self.name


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
    dilation: tuple[int, ...] = ()
    """For MAXPOOL, the distance between a window's taps. Empty for 1."""
    adaptive: bool = False
    """For a pooling with no window. Each output then takes the inputs that it overlaps, and y's dim decides."""
    align_corners: bool = False
    """For BILINEAR and BICUBIC: whether the first and last outputs sit on the first and last inputs."""
    source_steps: tuple[float, ...] = ()
    """For interpolation, the inputs per output, which is torch's 1 / scale_factor. Empty for the ratio of the sizes.

    The nearest modes then find their input in float32, as torch does, and not exactly.
    """

    def __post_init__(self) -> None:
        name, count = self.mode.name, self.spatial_dim_count
        if count > 3 or (self.has_window and not count):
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
        self._check_additions()
        if self.mode.is_pooling:
            self._check_pooling()

    @property
    def has_window(self) -> bool:
        return self.mode.is_pooling and not self.adaptive

    @property
    def reaches(self) -> tuple[int | Fraction, ...]:
        """The inputs from each window's first tap to its last."""
        if not self.dilation:
            return self.window_dim
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.window_dim, self.dilation, strict=True))

    @property
    def spatial_dim_count(self) -> int:
        return len(self.window_dim)

    def output_sizes(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """The spatial extents of y, given those of x."""
        axes = zip(sizes, self.reaches, self.spatial_stride, self.pre_padding, self.post_padding, strict=True)
        return tuple(
            1 + math.floor(Fraction(size + pre + post - window) / stride) for size, window, stride, pre, post in axes
        )

    def describe(self) -> str:
        return (
            f"{self.mode.name} with {self.padding_mode.name}, window {_shown(self.window_dim)}, "
            f"stride {_shown(self.spatial_stride)}, "
            f"padding {_shown(self.pre_padding)} before and {_shown(self.post_padding)} after"
        ) + "".join(f", {name} {getattr(self, name)}" for name in _ADDITIONS if getattr(self, name))

    def _check_additions(self) -> None:
        name, mode = self.mode.name, self.mode
        applies = {
            "dilation": mode is ResampleMode.MAXPOOL and not self.adaptive,
            "adaptive": mode.is_pooling,
            "align_corners": not (mode.is_pooling or mode.is_nearest),
            "source_steps": not (mode.is_pooling or self.align_corners),
        }
        for field in _ADDITIONS:
            if getattr(self, field) and not applies[field]:
                raise BadParamError(f"{name}: {field} is {getattr(self, field)}, but does not apply to this resampling")
        if self.adaptive and self.window_dim:
            raise BadParamError(f"{name}: the window is {_shown(self.window_dim)}, expected none for adaptive pooling")
        if self.dilation and len(self.dilation) != self.spatial_dim_count:
            raise BadParamError(
                f"{name}: dilation has {len(self.dilation)} values, expected {self.spatial_dim_count} like the window"
            )
        if self.dilation and self.padding_mode is PaddingMode.EDGE_VAL_PAD:
            raise BadParamError(f"{name}: the padding mode is EDGE_VAL_PAD, expected another with a dilation")
        if not all(2**-20 <= step <= 2**20 for step in self.source_steps):
            raise BadParamError(f"{name}: source_steps is {list(self.source_steps)}, expected 2**-20 to 2**20")

    def _check_pooling(self) -> None:
        name = self.mode.name
        if self.padding_mode is PaddingMode.NEG_INF_PAD and self.mode is ResampleMode.AVGPOOL_INCLUDE_PADDING:
            raise BadParamError(f"{name}: the padding mode is NEG_INF_PAD, expected ZERO_PAD or EDGE_VAL_PAD")
        for axis, (window, *sides) in enumerate(zip(self.reaches, self.pre_padding, self.post_padding, strict=True)):
            if max(sides) >= window:
                raise BadParamError(
                    f"{name}: the padding on spatial axis {axis} is {max(sides)}, expected less than the window's "
                    f"{window}, so that no window holds only padding"
                )


def _shown(values: tuple[int | Fraction, ...]) -> str:
    return f"[{', '.join(map(str, values))}]"
