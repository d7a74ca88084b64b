"""Turn what torch assumed of symbolic sizes into a program's conditions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ....ops.runtime.torch_private import size_assumptions
from .program import Conditions, Ref, Step

_UNARY: dict[str, Callable[..., Any]] = {
    "Not": operator.not_,
    "Abs": operator.abs,
    "Identity": operator.pos,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    **dict.fromkeys(("FloorToInt", "floor"), math.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), math.ceil),
}
_CHAINED: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), math.pow),
}
"""Each by the name of its class in sympy or torch."""


class SymbolicSizes:
    """The sizes of a call's tensors as `forward` receives them, before tracing has learnt anything about them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._sizes: list[Any] = [size for tensor in tensors for size in tensor.shape]
        self._symbols = [size if isinstance(size, int) else size.node.expr for size in self._sizes]
        self._steps: list[Step] = []
        self._known: dict[Any, Ref] = {}

    def conditions(self) -> Conditions:
        """All that tracing has assumed of them since."""
        required = []
        for index, symbol in enumerate(self._symbols):
            if isinstance(symbol, int) or symbol in self._known:
                required.append(self._step(operator.eq, Ref(index), self._value(symbol)))
            else:
                self._known[symbol] = Ref(index)
        if symbolic := [size for size in self._sizes if not isinstance(size, int)]:
            required += map(self._value, size_assumptions(symbolic[0]))
        return Conditions(tuple(self._steps), tuple(dict.fromkeys(required)))

    def _value(self, expression: Any) -> Any:
        """A number, or a reference to the step that computes a sympy expression."""
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if expression.is_Float:
            return float(expression)
        if expression not in self._known:
            self._known[expression] = self._computed(expression)
        return self._known[expression]

    def _computed(self, expression: Any) -> Ref:
        name, operands = type(expression).__name__, [self._value(operand) for operand in expression.args]
        if expression.is_Rational:
            return self._step(operator.truediv, expression.p, expression.q)
        if name in _UNARY:
            return self._step(_UNARY[name], *operands)
        if name in _CHAINED:
            return functools.reduce(functools.partial(self._step, _CHAINED[name]), operands)
        raise NotSupportedError(f"the model's sizes are bound by {expression}, which a program cannot check")

    def _step(self, function: Callable[..., Any], *operands: Any) -> Ref:
        self._steps.append(Step(function, operands))
        return Ref(len(self._sizes) + len(self._steps) - 1)
