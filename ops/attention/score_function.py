"""The score function: a pointwise subgraph that attention applies to each scaled product.

An attention operation holds it as steps without ids or shapes, beside a list of the tensors that they read. So passes
that resize or move those tensors need not look inside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...layouts import DataType
from ...layouts.errors import BadParamError, NotSupportedError
from ..ir.derivative import derivative
from ..ir.formula import Formula
from ..ir.pointwise import Pointwise, broadcast_shape
from ..ir.pointwise_descriptor import PointwiseDesc
from ..ir.tensor import Scratch, Tensor

MOST_STEPS = 128
_FIRST_ID = -(2**61)  # its values live in registers, so the same ids serve every function


@dataclass(frozen=True)
class Step:
    """One pointwise operation of a score function."""

    desc: PointwiseDesc
    operands: tuple[int, ...]
    """x, b and t by number. The scores are 0. Any gradient of theirs is next, then the inputs, then steps' results."""
    data_type: DataType
    alpha: float = 1.0
    alpha2: float = 1.0


def steps_of(
    scores: Tensor, operations: Sequence[Pointwise], gradient: Tensor | None = None
) -> tuple[tuple[Step, ...], tuple[Tensor, ...]]:
    """The steps and the inputs of the function that these operations compute from `scores` and any `gradient`."""
    arguments = [scores, gradient] if gradient else [scores]
    known = {tensor.id for tensor in (*arguments, *(operation.y for operation in operations))}
    read = (tensor for operation in operations for tensor in operation.inputs)
    inputs = tuple(dict.fromkeys(tensor for tensor in read if tensor.id not in known))
    numbers = {tensor.view_key: number for number, tensor in enumerate((*arguments, *inputs))}
    steps: list[Step] = []
    for operation in operations:
        for tensor in operation.inputs:
            if tensor.view_key not in numbers:
                raise operation.refuse(
                    f"a score function reads {tensor.name} before it is made, or with another dim or stride"
                )
        if not operation.y.is_virtual:
            raise operation.refuse(f"a score function stores nothing, expected {operation.y.name} to be virtual")
        operands = tuple(numbers[tensor.view_key] for tensor in operation.inputs)
        numbers[operation.y.view_key] = len(arguments) + len(inputs) + len(steps)
        steps.append(Step(operation.desc, operands, operation.y.data_type, operation.alpha, operation.alpha2))
    return tuple(steps), inputs


class ScoreFunction:
    """Steps as operations, for scores of one shape and type. Without any, the result is the scores."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Tensor],
        shape: tuple[int, ...],
        working_type: DataType,
        takes_gradient: bool = False,
    ) -> None:
        if len(steps) > MOST_STEPS:
            raise NotSupportedError(f"the score function has {len(steps)} operations, and the limit is {MOST_STEPS}")
        scratch = Scratch(_FIRST_ID)
        self.scores = self.result = scratch.tensor(shape, working_type)
        self.arguments = [self.scores, scratch.like(self.scores)] if takes_gradient else [self.scores]
        self.operations: list[Pointwise] = []
        values = [*self.arguments, *inputs]
        for position, step in enumerate(steps):
            if not 1 <= len(step.operands) <= 3 or not all(0 <= number < len(values) for number in step.operands):
                raise BadParamError(
                    f"step {position} of the score function reads the values {list(step.operands)}, "
                    f"expected one to three of 0 to {len(values) - 1}"
                )
            operands = dict(zip("xbt", (values[number] for number in step.operands), strict=False))
            own_shape = broadcast_shape([operand.shape for operand in operands.values()]) or shape
            self.result = scratch.tensor(own_shape, step.data_type)
            self.operations.append(
                Pointwise(step.desc, y=self.result, alpha=step.alpha, alpha2=step.alpha2, **operands)
            )
            values.append(self.result)

    def with_slope(self) -> tuple[list[Pointwise], Tensor]:
        """The operations, followed by those that compute the result's derivative, and that derivative."""
        formula = Formula(Scratch(_FIRST_ID - 1 - len(self.operations)))
        slope = derivative(self.operations, self.result, self.scores, formula, self.scores.data_type)
        added = [operation for operation in formula.operations if isinstance(operation, Pointwise)]
        return self.operations + added, slope
