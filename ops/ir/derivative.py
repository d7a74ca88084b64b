"""The derivative of a chain of pointwise operations with respect to one tensor, as more pointwise operations."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...layouts import DataType
from ...layouts.errors import NotSupportedError
from .formula import Formula, Operand, Term
from .pointwise import Pointwise
from .pointwise_modes import PointwiseMode as M
from .tensor import Tensor

_Partial = Callable[..., Operand]

_PARTIALS: dict[M, tuple[_Partial, ...]] = {
    M.ADD: (lambda y, x, b: 1, lambda y, x, b: 1),
    M.SUB: (lambda y, x, b: 1, lambda y, x, b: -1),
    M.MUL: (lambda y, x, b: b, lambda y, x, b: x),
    M.DIV: (lambda y, x, b: b.apply(M.RECIPROCAL), lambda y, x, b: y / b * -1),
    M.MOD: (lambda y, x, b: 1, lambda y, x, b: (y - x) / b),
    M.MIN: (lambda y, x, b: y.apply(M.CMP_EQ, x), lambda y, x, b: y.apply(M.CMP_NEQ, x)),
    M.MAX: (lambda y, x, b: y.apply(M.CMP_EQ, x), lambda y, x, b: y.apply(M.CMP_NEQ, x)),
    M.ADD_SQUARE: (lambda y, x, b: 1, lambda y, x, b: b * 2),
    M.POW: (lambda y, x, b: _product(b, x.apply(M.POW, b - 1), True), lambda y, x, b: y * x.apply(M.LOG)),
    M.IDENTITY: (lambda y, x: 1,),
    M.ABS: (lambda y, x: x.apply(M.CMP_GT, 0) - x.apply(M.CMP_LT, 0),),
    M.NEG: (lambda y, x: -1,),
    M.EXP: (lambda y, x: y,),
    M.LOG: (lambda y, x: x.apply(M.RECIPROCAL),),
    M.SQRT: (lambda y, x: y.like(0.5) / y,),
    M.RSQRT: (lambda y, x: y / x * -0.5,),
    M.RECIPROCAL: (lambda y, x: y * y * -1,),
    M.SIN: (lambda y, x: x.apply(M.COS),),
    M.COS: (lambda y, x: x.apply(M.SIN) * -1,),
    M.TAN: (lambda y, x: y * y + 1,),
    M.ERF: (lambda y, x: (x * x * -1).apply(M.EXP) * (2 / math.sqrt(math.pi)),),
    M.TANH_FWD: (lambda y, x: y.like(1) - y * y,),
}
"""For each operand of a mode, the partial derivative in terms of the result and the operands."""
_STEPS = (M.CEIL, M.FLOOR, M.GEN_INDEX)
_UNBOUNDED = (M.DIV, M.POW, M.LOG, M.SQRT, M.RSQRT, M.RECIPROCAL)  # whose partial derivatives can be infinite


def derivative(
    operations: Iterable[Pointwise], result: Tensor, variable: Tensor, formula: Formula, working_type: DataType
) -> Tensor:
    """Add what computes the derivative of a result of these operations, and return it. Rounding counts as exact."""
    one = formula.term(variable, working_type).like(1)
    known = {variable.id: one}
    for operation in operations:
        tangents = [known.get(tensor.id) for tensor, _ in operation.scaled_operands.values()]
        is_smooth = (
            operation.result_type.is_float and operation.y.data_type.is_float and operation.desc.mode not in _STEPS
        )
        if is_smooth and any(tangents):
            known[operation.y.id] = _chain_rule(operation, tangents, one)
    return known.get(result.id, one.like(0)).tensor


def _product(tangent: Term, partial: Operand, is_unbounded: bool) -> Term:
    """Where the tangent is 0, as below a ReLU's clip, nothing changes however steep the function is."""
    product = tangent * partial
    return product.apply(M.BINARY_SELECT, 0, tangent) if is_unbounded else product


def _chain_rule(operation: Pointwise, tangents: list[Term | None], one: Term) -> Term:
    """The derivative of an operation's result from those of its operands. None stands for a constant's."""
    mode, operands, scaled = operation.desc.mode, [], []
    for (tensor, factor), tangent in zip(operation.scaled_operands.values(), tangents, strict=True):
        operand = replace(one, tensor=tensor)
        operands.append(operand if factor == 1 else operand * factor)
        scaled.append(tangent * factor if tangent and factor != 1 else tangent)

    if operation.t:  # the branch that is not taken may have a derivative of NaN
        x, b = (tangent or one.like(0) for tangent in scaled)
        return x.apply(M.BINARY_SELECT, b, operation.t)
    if mode in _PARTIALS:
        y, pairs = replace(one, tensor=operation.y), zip(scaled, _PARTIALS[mode], strict=True)
        terms = [_product(tangent, partial(y, *operands), mode in _UNBOUNDED) for tangent, partial in pairs if tangent]
        return functools.reduce(operator.add, terms)
    if mode.is_backward and scaled[0]:
        raise NotSupportedError(f"{mode.name} is a derivative already, and has none with respect to its x")
    backward = replace(operation.desc, mode=M[mode.name.replace("_FWD", "_BWD")], compute_type=one.working_type)
    assert scaled[-1]
    return operands[0].apply(backward, scaled[-1])
