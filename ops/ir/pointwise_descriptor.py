"""The pointwise descriptor."""

import enum
import math
from dataclasses import dataclass

from ...layouts import DataType
from ...layouts.errors import BadParamError
from .pointwise_modes import RULES, PointwiseMode


class NanPropagation(enum.Enum):
    """cuDNN's choice of whether a NaN passes through a ReLU or a max pooling."""

    NOT_PROPAGATE_NAN = 0
    PROPAGATE_NAN = 1


@dataclass(frozen=True)
class PointwiseDesc:
    """A mode and its attributes. A mode ignores the attributes of other modes."""

    mode: PointwiseMode
    compute_type: DataType = DataType.FLOAT
    nan_propagation: NanPropagation = NanPropagation.PROPAGATE_NAN
    relu_lower_clip: float = 0.0
    relu_upper_clip: float = math.inf
    relu_lower_clip_slope: float = 0.0
    elu_alpha: float = 1.0
    softplus_beta: float = 1.0
    swish_beta: float = 1.0
    axis: int = -1

    def __post_init__(self) -> None:
        name = self.mode.name
        if name.startswith("RELU") and not self.relu_lower_clip <= self.relu_upper_clip:
            raise BadParamError(
                f"{name}: the lower clip is {self.relu_lower_clip}, "
                f"expected at most the upper clip {self.relu_upper_clip}"
            )
        if name.startswith("SOFTPLUS") and self.softplus_beta == 0:
            raise BadParamError(f"{name}: softplus_beta is 0, expected a number that can be divided by")
        if self.mode is PointwiseMode.GEN_INDEX and self.axis < 0:
            raise BadParamError(f"{name}: axis is {self.axis}, expected set_axis with the axis to count along")

    @property
    def propagates_nan(self) -> bool:
        return self.nan_propagation is NanPropagation.PROPAGATE_NAN

    @property
    def pointwise_mode(self) -> PointwiseMode:
        return self.mode

    @property
    def port_count(self) -> int:
        """The number of the mode's inputs, plus one for the output."""
        return RULES[self.mode].arity + 1

    def describe(self) -> str:
        plain = PointwiseDesc(PointwiseMode.IDENTITY)
        changed = {key: value for key, value in vars(self).items() if value != getattr(plain, key)}
        attributes = "".join(f", {key} {changed[key]}" for key in changed if key not in ("mode", "compute_type"))
        return f"pointwise {self.mode.name} in {self.compute_type}{attributes}"
