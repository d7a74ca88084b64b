"""The pointwise modes under the names that torch gives them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..layouts.errors import BadParamError
from ..ops.pointwise.descriptor import PointwiseMode as Mode

if TYPE_CHECKING:
    from .symbol import Symbol


class _Operand(Protocol):
    def pointwise(self, mode: Mode, *others: "Symbol | float", **attributes: object) -> "Symbol": ...

    def operand(self, other: "Symbol | float") -> "Symbol": ...


def _unary(mode: Mode) -> Callable[[_Operand], "Symbol"]:
    return lambda self: self.pointwise(mode)


def _binary(mode: Mode) -> Callable[[_Operand, "Symbol | float"], "Symbol"]:
    return lambda self, other: self.pointwise(mode, other)


def _reflected(mode: Mode) -> Callable[[_Operand, float], "Symbol"]:
    return lambda self, other: self.operand(other).pointwise(mode, self)  # type: ignore[arg-type]


class PointwiseMethods(_Operand):
    """`minimum` and `maximum` drop a NaN operand, as cuDNN does. The backward modes go through `pointwise`."""

    add = __add__ = _binary(Mode.ADD)
    sub = __sub__ = _binary(Mode.SUB)
    mul = __mul__ = _binary(Mode.MUL)
    div = __truediv__ = _binary(Mode.DIV)
    fmod = _binary(Mode.MOD)
    pow = __pow__ = _binary(Mode.POW)
    minimum = _binary(Mode.MIN)
    maximum = _binary(Mode.MAX)
    eq = _binary(Mode.CMP_EQ)
    ne = _binary(Mode.CMP_NEQ)
    gt = __gt__ = _binary(Mode.CMP_GT)
    ge = __ge__ = _binary(Mode.CMP_GE)
    lt = __lt__ = _binary(Mode.CMP_LT)
    le = __le__ = _binary(Mode.CMP_LE)
    logical_and = __and__ = _binary(Mode.LOGICAL_AND)
    logical_or = __or__ = _binary(Mode.LOGICAL_OR)
    __radd__ = _reflected(Mode.ADD)
    __rsub__ = _reflected(Mode.SUB)
    __rmul__ = _reflected(Mode.MUL)
    __rtruediv__ = _reflected(Mode.DIV)
    __rpow__ = _reflected(Mode.POW)

    abs = __abs__ = _unary(Mode.ABS)
    neg = __neg__ = _unary(Mode.NEG)
    ceil = _unary(Mode.CEIL)
    floor = _unary(Mode.FLOOR)
    exp = _unary(Mode.EXP)
    log = _unary(Mode.LOG)
    sqrt = _unary(Mode.SQRT)
    rsqrt = _unary(Mode.RSQRT)
    reciprocal = _unary(Mode.RECIPROCAL)
    sin = _unary(Mode.SIN)
    cos = _unary(Mode.COS)
    tan = _unary(Mode.TAN)
    erf = _unary(Mode.ERF)
    logical_not = __invert__ = _unary(Mode.LOGICAL_NOT)
    tanh = _unary(Mode.TANH_FWD)
    sigmoid = _unary(Mode.SIGMOID_FWD)
    relu = _unary(Mode.RELU_FWD)

    def leaky_relu(self, negative_slope: float = 0.01) -> "Symbol":
        return self.pointwise(Mode.RELU_FWD, relu_lower_clip_slope=negative_slope)

    def clamp(self, min: float = -float("inf"), max: float = float("inf")) -> "Symbol":
        return self.pointwise(Mode.RELU_FWD, relu_lower_clip=min, relu_upper_clip=max)

    def elu(self, alpha: float = 1.0) -> "Symbol":
        return self.pointwise(Mode.ELU_FWD, elu_alpha=alpha)

    def gelu(self, approximate: str = "none") -> "Symbol":
        if approximate not in ("none", "tanh"):
            raise BadParamError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
        return self.pointwise(Mode.GELU_FWD if approximate == "none" else Mode.GELU_APPROX_TANH_FWD)

    def softplus(self, beta: float = 1.0) -> "Symbol":
        return self.pointwise(Mode.SOFTPLUS_FWD, softplus_beta=beta)

    def silu(self, beta: float = 1.0) -> "Symbol":
        """x * sigmoid(beta * x), which cuDNN calls swish."""
        return self.pointwise(Mode.SWISH_FWD, swish_beta=beta)

    def where(self, condition: "Symbol", other: "Symbol | float") -> "Symbol":
        """This value where `condition` holds, and `other` elsewhere."""
        return self.pointwise(Mode.BINARY_SELECT, other, condition)

    def index(self, axis: int) -> "Symbol":
        """Each element's coordinate along `axis`."""
        return self.pointwise(Mode.GEN_INDEX, axis=axis)

    def __bool__(self) -> bool:
        raise BadParamError("a symbol has no value until a plan runs; use where() to choose between values")
