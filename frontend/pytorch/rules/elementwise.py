"""Rules for arithmetic, comparisons, masks and conversions, with torch's promotion of types."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ...symbolic.symbol import Symbol
from ..functions import POINTWISE
from ..values import Rule, Rules, Value, pointwise

aten = torch.ops.aten
_WIDE_INTEGERS = (torch.int32, torch.int64)
_KEEP_INTEGERS = [
    "abs",
    "neg",
    "relu",
    "add",
    "sub",
    "rsub",
    "mul",
    "maximum",
    "minimum",
    "clamp",
    "clamp_min",
    "clamp_max",
]
_MAKE_FLOATS = [
    "cos",
    "erf",
    "exp",
    "expm1",
    "log",
    "reciprocal",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tan",
    "tanh",
    "div",
]


def converted(x: Value, dtype: torch.dtype) -> Value:
    """As torch converts. It truncates and wraps, where tridnn's own conversions round and saturate."""
    own = x.view.dtype
    if own == dtype:
        return x
    if x.narrowest.view.dtype == dtype:
        return x.narrowest
    x = x.rounded()
    if not (dtype.is_floating_point or dtype == torch.bool):
        if own.is_floating_point and dtype in _WIDE_INTEGERS:
            x = pointwise(lambda symbol: symbol.ceil().where(symbol < 0, symbol.floor()), x)
        elif torch.promote_types(own, dtype) != dtype:
            raise NotSupportedError(f"it wraps {own} around into {dtype}")

    def convert(symbol: Symbol) -> Symbol:
        y = symbol.to(dtype)
        if own.is_floating_point and dtype == torch.float32 and own.itemsize < dtype.itemsize:
            x.builder.widened[y.id] = symbol
        return y

    return pointwise(convert, x).typed(dtype)


def _common_type(*operands: Any) -> torch.dtype:
    """The type in which torch brings one or two values and numbers together."""
    examples = [operand.view if isinstance(operand, Value) else operand for operand in operands]
    return torch.result_type(*examples) if len(examples) == 2 else examples[0].dtype


def _in_type(operand: Any, dtype: torch.dtype) -> Any:
    """A value or a number, rounded to a type."""
    if isinstance(operand, Value):
        return converted(operand, dtype).rounded()
    if dtype.is_floating_point:
        return torch.tensor(operand, dtype=torch.float64).to(dtype).item()
    if dtype != torch.bool and not torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max:
        raise NotSupportedError(f"{operand} does not fit {dtype}")
    return int(bool(operand) if dtype == torch.bool else operand)


def _arithmetic(name: str, function: Callable[..., Symbol]) -> Rule:
    def rule(*operands: Any, **options: Any) -> Value:
        integers = [x for x in operands if isinstance(x, Value) and not x.view.dtype.is_floating_point]
        if not integers:
            return pointwise(function, *operands, **options)
        numbers = [x for x in (*operands[1:], *options.values()) if isinstance(x, Value | float)]
        dtype = _common_type(operands[0], *numbers[:1])
        if not dtype.is_floating_point and name in _MAKE_FLOATS:
            dtype = torch.get_default_dtype()
        if not dtype.is_floating_point and (name not in _KEEP_INTEGERS or dtype not in _WIDE_INTEGERS):
            raise NotSupportedError(f"tridnn does not take it in {dtype}")
        if not dtype.is_floating_point and any(isinstance(x, float) for x in numbers):
            raise NotSupportedError("it mixes integers with a real number")

        def ready(x: Any) -> Any:
            is_exact = dtype.is_floating_point and not any(x is integer for integer in integers)
            return x if is_exact or x is None else _in_type(x, dtype)

        return pointwise(function, *map(ready, operands), **options)

    return rule


def _comparison(function: Callable[[Symbol, Any], Symbol]) -> Rule:
    """Both sides are rounded first, since a near miss changes the answer."""

    def rule(x: Value, y: Any) -> Value:
        dtype = _common_type(x, y)
        return pointwise(function, _in_type(x, dtype), _in_type(y, dtype))

    return rule


def _logical(function: Callable[..., Symbol]) -> Rule:
    return lambda *operands: pointwise(function, *(_in_type(x, torch.bool) for x in operands))


def _bitwise(function: Callable[..., Symbol]) -> Rule:
    def rule(*operands: Value) -> Value:
        if _common_type(*operands) != torch.bool:
            raise NotSupportedError("tridnn takes it for torch.bool alone")
        return _logical(function)(*operands)

    return rule


def _where(condition: Value, x: Any, y: Any) -> Value:
    dtype = _common_type(x, y)
    return pointwise(Symbol.where, converted(x, dtype), condition, _in_type(y, dtype)).typed(dtype)


def _masked_fill(x: Value, mask: Value, filler: Any) -> Value:
    return pointwise(lambda x, mask, filler: x.where(~mask, filler), x, mask, _in_type(filler, x.view.dtype))


def _to_copy(x: Value, dtype: torch.dtype | None = None, **placement: object) -> Value:
    """The caller has seen that the device stays the same."""
    return converted(x, dtype or x.view.dtype)


def _stepped(function: Callable[[Symbol], Symbol]) -> Rule:
    """For a function that jumps, and so must see its operand rounded as torch has it."""
    return lambda x: pointwise(function, x.rounded())


def _to_whole(function: Callable[[Symbol], Symbol]) -> Rule:
    """For rounding to a whole number. Integers are kept as they are, since a float would not hold all their digits."""
    return lambda x: _stepped(function)(x) if x.view.dtype.is_floating_point else x


_COMPARISONS = {name: getattr(Symbol, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC: dict[str, Callable[..., Symbol]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": Symbol.ne,
    "not": operator.invert,
}

ELEMENTWISE: Rules = {
    **{op: _arithmetic(op.overloadpacket.__name__, function) for op, function in POINTWISE.items()},
    **{getattr(aten, name).Tensor: _comparison(function) for name, function in _COMPARISONS.items()},
    **{getattr(aten, name).Scalar: _comparison(function) for name, function in _COMPARISONS.items()},
    **{getattr(aten, f"logical_{name}").default: _logical(function) for name, function in _LOGIC.items()},
    **{getattr(aten, f"bitwise_{name}").Tensor: _bitwise(_LOGIC[name]) for name in ("and", "or", "xor")},
    aten.bitwise_not.default: _bitwise(operator.invert),
    aten.floor.default: _to_whole(Symbol.floor),
    aten.ceil.default: _to_whole(Symbol.ceil),
    aten.isnan.default: _stepped(lambda x: x.ne(x)),
    aten.isinf.default: _stepped(lambda x: x.abs().eq(math.inf)),
    aten.where.self: _where,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill.Tensor: _masked_fill,
    aten._to_copy.default: _to_copy,
}
