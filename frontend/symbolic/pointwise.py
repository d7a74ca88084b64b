"""Pointwise methods, under the names that torch gives them."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.ir.pointwise import Pointwise, broadcast_shape
from ...ops.ir.pointwise_modes import RULES, Kind, PointwiseMode
from ...ops.ir.tensor import Tensor
from ..builders.descriptors import pointwise_desc
from .core import Style, SymbolCore

S = TypeVar("S", bound="PointwiseMethods")
_WHOLE = (PointwiseMode.CEIL, PointwiseMode.FLOOR, PointwiseMode.POW)  # as in torch, they keep integers integers


def _unary(mode: PointwiseMode) -> Callable[[S], S]:
    return lambda self: self.pointwise(mode)


def _binary(mode: PointwiseMode) -> Callable[[S, S | float], S]:
    return lambda self, other: self.pointwise(mode, other)


def _reflected(mode: PointwiseMode) -> Callable[[S, float], S]:
    """The method for a binary mode with a number on the left, as in `2 - x`."""
    return lambda self, other: self.operand(other).pointwise(mode, self)


class PointwiseMethods(SymbolCore):
    """`Symbol`'s pointwise operations.

    `minimum` and `maximum` drop a NaN operand, as cuDNN does. Backward modes but ReLU's go through `pointwise`.
    """

    def pointwise(self, mode: PointwiseMode, *others: Self | float, **attributes: object) -> Self:
        """Any mode, with `PointwiseDesc`'s attributes by name. Operands broadcast as in torch.

        There is one addition: a 1-D operand as long as a convolution result's channels has one value per channel.
        """
        rule = RULES[fields.instance(mode, PointwiseMode, "mode")]
        if len(others) != rule.arity - 1:
            raise BadParamError(f"{mode.name} takes {rule.arity - 1} more operand(s), and was given {len(others)}")
        operands = [self, *(self.operand(other) for other in others)]
        tensors = _at_one_rank(operands)
        shape = broadcast_shape([tensor.shape for tensor in tensors])
        if shape is None:
            raise BadParamError(
                f"{mode.name}: shapes {' and '.join(str(list(o.shape)) for o in operands)} do not broadcast"
            )

        compute_type = promote(*(tensor.data_type for tensor in tensors[:2]))
        if not compute_type.is_float and (rule.kind is Kind.REAL or mode is PointwiseMode.DIV) and mode not in _WHOLE:
            compute_type = DataType.FLOAT
        desc = pointwise_desc(mode, **({"compute_type": compute_type} | attributes))
        result_type = DataType.BOOLEAN if rule.kind is Kind.PREDICATE else desc.compute_type
        if mode is PointwiseMode.GEN_INDEX:
            result_type = DataType.INT32 if max(shape) <= 2**31 else DataType.INT64

        # The result is laid out like its first full-size operand, with a convolution's result taking precedence.
        full = sorted((o for o in operands if o.shape == shape), key=lambda o: not o.style.has_channels)
        style = full[0].style if full else Style(result_type, tuple(range(len(shape))))
        y = self._virtual(shape, result_type, full[0].tensor.layout.order if full else None)
        b = tensors[1] if rule.arity > 1 else None
        t = tensors[2] if rule.arity > 2 else None
        self.builder.add_operation(Pointwise(desc, tensors[0], y, b, t))
        return type(self)(self.builder, y, style._replace(data_type=_stored_type(operands[:2], result_type)))

    add = __add__ = _binary(PointwiseMode.ADD)
    sub = __sub__ = _binary(PointwiseMode.SUB)
    mul = __mul__ = _binary(PointwiseMode.MUL)
    div = __truediv__ = _binary(PointwiseMode.DIV)
    fmod = _binary(PointwiseMode.MOD)
    pow = __pow__ = _binary(PointwiseMode.POW)
    minimum = _binary(PointwiseMode.MIN)
    maximum = _binary(PointwiseMode.MAX)
    eq = _binary(PointwiseMode.CMP_EQ)
    ne = _binary(PointwiseMode.CMP_NEQ)
    gt = __gt__ = _binary(PointwiseMode.CMP_GT)
    ge = __ge__ = _binary(PointwiseMode.CMP_GE)
    lt = __lt__ = _binary(PointwiseMode.CMP_LT)
    le = __le__ = _binary(PointwiseMode.CMP_LE)
    logical_and = __and__ = _binary(PointwiseMode.LOGICAL_AND)
    logical_or = __or__ = _binary(PointwiseMode.LOGICAL_OR)
    __radd__ = _reflected(PointwiseMode.ADD)
    __rsub__ = _reflected(PointwiseMode.SUB)
    __rmul__ = _reflected(PointwiseMode.MUL)
    __rtruediv__ = _reflected(PointwiseMode.DIV)
    __rpow__ = _reflected(PointwiseMode.POW)

    abs = __abs__ = _unary(PointwiseMode.ABS)
    neg = __neg__ = _unary(PointwiseMode.NEG)
    ceil = _unary(PointwiseMode.CEIL)
    floor = _unary(PointwiseMode.FLOOR)
    exp = _unary(PointwiseMode.EXP)
    log = _unary(PointwiseMode.LOG)
    sqrt = _unary(PointwiseMode.SQRT)
    rsqrt = _unary(PointwiseMode.RSQRT)
    reciprocal = _unary(PointwiseMode.RECIPROCAL)
    sin = _unary(PointwiseMode.SIN)
    cos = _unary(PointwiseMode.COS)
    tan = _unary(PointwiseMode.TAN)
    erf = _unary(PointwiseMode.ERF)
    logical_not = __invert__ = _unary(PointwiseMode.LOGICAL_NOT)
    tanh = _unary(PointwiseMode.TANH_FWD)
    sigmoid = _unary(PointwiseMode.SIGMOID_FWD)

    def relu(self) -> Self:
        return self.clamp(0)

    def relu_backward(self, dy: Self) -> Self:
        """dy where this value is positive, and 0 elsewhere."""
        return self.pointwise(PointwiseMode.RELU_BWD, dy)

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        return self.pointwise(PointwiseMode.RELU_FWD, relu_lower_clip_slope=negative_slope)

    def clamp(self, min: float | None = -math.inf, max: float | None = math.inf) -> Self:
        """This value limited to [min, max]. Integers stay integers between integer bounds."""
        low = -math.inf if min is None else min
        high = math.inf if max is None else max
        are_whole = (isinstance(low, numbers.Integral) or low == -math.inf) and (
            isinstance(high, numbers.Integral) or high == math.inf
        )
        if self.tensor.data_type.is_float or not are_whole or low > high:
            return self.pointwise(PointwiseMode.RELU_FWD, relu_lower_clip=low, relu_upper_clip=high)
        raised = self if low == -math.inf else self.maximum(low)
        return raised if high == math.inf else raised.minimum(high)

    def elu(self, alpha: float = 1.0) -> Self:
        return self.pointwise(PointwiseMode.ELU_FWD, elu_alpha=alpha)

    def gelu(self, approximate: str = "none") -> Self:
        if approximate not in ("none", "tanh"):
            raise BadParamError(f"approximate is {approximate!r}, expected 'none' or 'tanh'")
        return self.pointwise(PointwiseMode.GELU_FWD if approximate == "none" else PointwiseMode.GELU_APPROX_TANH_FWD)

    def softplus(self, beta: float = 1.0) -> Self:
        return self.pointwise(PointwiseMode.SOFTPLUS_FWD, softplus_beta=beta)

    def silu(self, beta: float = 1.0) -> Self:
        """x * sigmoid(beta * x), which cuDNN calls swish."""
        return self.pointwise(PointwiseMode.SWISH_FWD, swish_beta=beta)

    def where(self, condition: Self, other: Self | float) -> Self:
        """This value where `condition` holds, and `other` elsewhere."""
        return self.pointwise(PointwiseMode.BINARY_SELECT, other, condition)

    def index(self, axis: int) -> Self:
        """Each element's coordinate along `axis`."""
        return self.pointwise(PointwiseMode.GEN_INDEX, axis=self._axis(axis))


def _at_one_rank(operands: Sequence[SymbolCore]) -> list[Tensor]:
    """The operands' descriptors, each given axes of extent 1 up to the highest rank among them."""
    widest = max(operands, key=lambda operand: (len(operand.shape), operand.style.has_channels))
    rank = len(widest.shape)
    tensors = []
    for operand in operands:
        per_channel = widest.style.has_channels and operand.shape == widest.shape[1:2]
        after = rank - 2 if per_channel else 0
        tensors.append(operand.builder.unsqueeze(operand.tensor, rank - len(operand.shape) - after, after))
    return tensors


def _stored_type(operands: Sequence[SymbolCore], result_type: DataType) -> DataType:
    """The type that a result is stored in. As in torch, floats promote each other, and scalars do not widen them."""
    floats = {o.style.data_type for o in operands if o.style.data_type.is_float and not o.tensor.is_by_value}
    return floats.pop() if len(floats) == 1 and result_type.is_float else result_type
