"""The pointwise descriptor."""

import enum
import math
from dataclasses import dataclass

from ...layouts import DataType
from ...layouts.errors import BadParamError


class NanPropagation(enum.Enum):
    NOT_PROPAGATE_NAN = 0
    PROPAGATE_NAN = 1


class PointwiseMode(enum.Enum):
    """cuDNN's pointwise modes, with its numbers."""

    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    SQRT = 4
    ADD_SQUARE = 5
    DIV = 6
    MOD = 7
    POW = 8
    SUB = 9
    ABS = 10
    CEIL = 11
    COS = 12
    EXP = 13
    FLOOR = 14
    LOG = 15
    NEG = 16
    RSQRT = 17
    SIN = 18
    TAN = 19
    ERF = 20
    IDENTITY = 21
    RECIPROCAL = 22
    RELU_FWD = 100
    TANH_FWD = 101
    SIGMOID_FWD = 102
    ELU_FWD = 103
    GELU_FWD = 104
    SOFTPLUS_FWD = 105
    SWISH_FWD = 106
    GELU_APPROX_TANH_FWD = 107
    RELU_BWD = 200
    TANH_BWD = 201
    SIGMOID_BWD = 202
    ELU_BWD = 203
    GELU_BWD = 204
    SOFTPLUS_BWD = 205
    SWISH_BWD = 206
    GELU_APPROX_TANH_BWD = 207
    CMP_EQ = 300
    CMP_NEQ = 301
    CMP_GT = 302
    CMP_GE = 303
    CMP_LT = 304
    CMP_LE = 305
    LOGICAL_AND = 400
    LOGICAL_OR = 401
    LOGICAL_NOT = 402
    GEN_INDEX = 501
    BINARY_SELECT = 601

    @property
    def is_backward(self) -> bool:
        return self.name.endswith("_BWD")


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
        """Inputs, plus one for the output."""
        from .modes import RULES  # the table is built from this module's enum

        return RULES[self.mode].arity + 1

    def describe(self) -> str:
        plain = PointwiseDesc(PointwiseMode.IDENTITY)
        changed = {key: value for key, value in vars(self).items() if value != getattr(plain, key)}
        attributes = "".join(f", {key} {changed[key]}" for key in changed if key not in ("mode", "compute_type"))
        return f"pointwise {self.mode.name} in {self.compute_type}{attributes}"
