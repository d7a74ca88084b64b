"""One row per pointwise mode: its arity, its type rule, its device expression and its meaning in torch.

Device expressions are templates over the operands {x}, {b} and {t} and the descriptor's attributes. They can call
`tl`, `libdevice` and everything in `codegen.pointwise_functions`. In a backward mode, b is dy.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

Attributes = Any
"""A `PointwiseDesc`, whose module is built on this one."""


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


class Kind(enum.Enum):
    """A pointwise mode's type rule."""

    REAL = enum.auto()
    """Defined on real numbers, so an integer compute type works in DOUBLE and rounds."""
    EXACT = enum.auto()
    """Takes integers to integers."""
    PREDICATE = enum.auto()
    """Gives truth values."""


class Rule(NamedTuple):
    """The definition of one pointwise mode, for kernels and for the evaluator."""

    arity: int
    kind: Kind
    device: str
    """The template of its Triton expression."""
    host: Callable[..., torch.Tensor]
    """Its meaning in torch, which takes the descriptor and then the operands."""


def _plain(arity: int, kind: Kind, device: str, host: Callable[..., torch.Tensor]) -> Rule:
    """The rule of a mode without attributes."""
    return Rule(arity, kind, device, lambda _, *operands: host(*operands))


def _divide(x: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point():
        return x / b
    traps = (b == 0) | (b == -1)  # -1 traps on the least integer. For both, the product is the answer
    return torch.where(traps, x * b, x.div(b.masked_fill(traps, 1), rounding_mode="trunc"))


def _remainder(x: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.fmod(x, b) if x.is_floating_point() else x - _divide(x, b) * b


def _relu(desc: Attributes, x: torch.Tensor) -> torch.Tensor:
    low, slope = desc.relu_lower_clip, desc.relu_lower_clip_slope
    if not desc.propagates_nan:
        x = torch.where(x.isnan(), low, x)
    below = low + slope * (x - low) if slope else low
    return torch.where(x < low, below, torch.where(x > desc.relu_upper_clip, desc.relu_upper_clip, x))


def _relu_backward(desc: Attributes, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    below = desc.relu_lower_clip_slope * dy if desc.relu_lower_clip_slope else 0.0
    at_or_below = x <= desc.relu_lower_clip if desc.propagates_nan else ~(x > desc.relu_lower_clip)
    clipped = (x >= desc.relu_upper_clip) & (desc.relu_upper_clip < math.inf)
    return torch.where(at_or_below, below, torch.where(clipped, 0.0, dy))


def _softplus(desc: Attributes, x: torch.Tensor) -> torch.Tensor:
    return -F.logsigmoid(-desc.softplus_beta * x) / desc.softplus_beta


def _swish_backward(desc: Attributes, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    gate = torch.sigmoid(desc.swish_beta * x)
    return dy * gate * (1 + desc.swish_beta * x * (1 - gate))


def _gelu_backward(approximate: str) -> Callable[..., torch.Tensor]:
    def backward(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        wide = x.double()  # torch's float32 slope loses digits where it crosses zero
        return dy * torch.ops.aten.gelu_backward(torch.ones_like(wide), wide, approximate=approximate).to(x.dtype)

    return backward


def _coordinates(desc: Attributes, x: torch.Tensor) -> torch.Tensor:
    """Each element's index along the descriptor's axis."""
    along = torch.arange(x.shape[desc.axis], device=x.device)
    return along.view([-1 if axis == desc.axis else 1 for axis in range(x.ndim)]).expand(x.shape)


_RELU = "{relu_lower_clip}, {relu_upper_clip}, {relu_lower_clip_slope}, {propagates_nan}"
M, REAL, EXACT, PREDICATE = PointwiseMode, Kind.REAL, Kind.EXACT, Kind.PREDICATE

RULES: dict[PointwiseMode, Rule] = {
    M.ADD: _plain(2, EXACT, "{x} + {b}", torch.add),
    M.SUB: _plain(2, EXACT, "{x} - {b}", torch.sub),
    M.MUL: _plain(2, EXACT, "{x} * {b}", torch.mul),
    M.DIV: _plain(2, EXACT, "divide({x}, {b})", _divide),
    M.MOD: _plain(2, EXACT, "remainder({x}, {b})", _remainder),
    M.MIN: _plain(2, EXACT, "smaller({x}, {b})", torch.fmin),
    M.MAX: _plain(2, EXACT, "larger({x}, {b})", torch.fmax),
    M.ADD_SQUARE: _plain(2, EXACT, "{x} + {b} * {b}", lambda x, b: x + b * b),
    M.POW: _plain(2, REAL, "power({x}, {b})", torch.pow),
    M.IDENTITY: _plain(1, EXACT, "{x}", lambda x: x),
    M.ABS: _plain(1, EXACT, "tl.abs({x})", torch.abs),
    M.NEG: _plain(1, EXACT, "{x} * -1", torch.neg),
    M.CEIL: _plain(1, REAL, "tl.ceil({x})", torch.ceil),
    M.FLOOR: _plain(1, REAL, "tl.floor({x})", torch.floor),
    M.EXP: _plain(1, REAL, "tl.exp({x})", torch.exp),
    M.LOG: _plain(1, REAL, "tl.log({x})", torch.log),
    M.SQRT: _plain(1, REAL, "square_root({x})", torch.sqrt),
    M.RSQRT: _plain(1, REAL, "1 / square_root({x})", torch.rsqrt),
    M.RECIPROCAL: _plain(1, REAL, "1 / {x}", torch.reciprocal),
    M.SIN: _plain(1, REAL, "tl.sin({x})", torch.sin),
    M.COS: _plain(1, REAL, "tl.cos({x})", torch.cos),
    M.TAN: _plain(1, REAL, "libdevice.tan({x})", torch.tan),
    M.ERF: _plain(1, REAL, "tl.erf({x})", torch.erf),
    M.CMP_EQ: _plain(2, PREDICATE, "{x} == {b}", torch.eq),
    M.CMP_NEQ: _plain(2, PREDICATE, "~({x} == {b})", torch.ne),  # Triton's != is false for NaN
    M.CMP_GT: _plain(2, PREDICATE, "{x} > {b}", torch.gt),
    M.CMP_GE: _plain(2, PREDICATE, "{x} >= {b}", torch.ge),
    M.CMP_LT: _plain(2, PREDICATE, "{x} < {b}", torch.lt),
    M.CMP_LE: _plain(2, PREDICATE, "{x} <= {b}", torch.le),
    M.LOGICAL_AND: _plain(2, PREDICATE, "both({x}, {b})", torch.logical_and),
    M.LOGICAL_OR: _plain(2, PREDICATE, "either({x}, {b})", torch.logical_or),
    M.LOGICAL_NOT: _plain(1, PREDICATE, "{x} == 0", torch.logical_not),
    M.BINARY_SELECT: _plain(3, EXACT, "tl.where({t}, {x}, {b})", lambda x, b, t: torch.where(t, x, b)),
    M.GEN_INDEX: Rule(1, EXACT, "{x}", _coordinates),  # a hook puts the coordinate in the place of x
    M.RELU_FWD: Rule(1, REAL, f"relu({{x}}, {_RELU})", _relu),
    M.RELU_BWD: Rule(2, REAL, f"relu_backward({{x}}, {{b}}, {_RELU})", _relu_backward),
    M.TANH_FWD: _plain(1, REAL, "libdevice.tanh({x})", torch.tanh),
    M.TANH_BWD: _plain(2, REAL, "{b} * 4 * sigmoid_slope(2 * {x})", lambda x, dy: dy / torch.cosh(x) ** 2),
    M.SIGMOID_FWD: _plain(1, REAL, "sigmoid({x})", torch.sigmoid),
    M.SIGMOID_BWD: _plain(2, REAL, "{b} * sigmoid_slope({x})", lambda x, dy: dy * x.sigmoid() * (-x).sigmoid()),
    M.ELU_FWD: Rule(1, REAL, "elu({x}, {elu_alpha})", lambda d, x: F.elu(x, d.elu_alpha)),
    M.ELU_BWD: Rule(
        2, REAL, "{b} * elu_slope({x}, {elu_alpha})", lambda d, x, dy: dy * torch.where(x > 0, 1, d.elu_alpha * x.exp())
    ),
    M.GELU_FWD: _plain(1, REAL, "{x} * normal_cdf({x})", lambda x: x * torch.special.ndtr(x)),
    M.GELU_BWD: _plain(2, REAL, "{b} * gelu_slope({x})", _gelu_backward("none")),
    M.GELU_APPROX_TANH_FWD: _plain(1, REAL, "{x} * gelu_tanh_gate({x})", lambda x: F.gelu(x, approximate="tanh")),
    M.GELU_APPROX_TANH_BWD: _plain(2, REAL, "{b} * gelu_tanh_slope({x})", _gelu_backward("tanh")),
    M.SOFTPLUS_FWD: Rule(1, REAL, "softplus({x}, {softplus_beta})", _softplus),
    M.SOFTPLUS_BWD: Rule(
        2, REAL, "{b} * sigmoid({x} * {softplus_beta})", lambda d, x, dy: dy * torch.sigmoid(d.softplus_beta * x)
    ),
    M.SWISH_FWD: Rule(1, REAL, "{x} * sigmoid({x} * {swish_beta})", lambda d, x: x * torch.sigmoid(d.swish_beta * x)),
    M.SWISH_BWD: Rule(2, REAL, "{b} * swish_slope({x} * {swish_beta})", _swish_backward),
}
