"""Reductions and softmax. Reduced axes stay, with extent 1."""

import numbers
from collections.abc import Sequence
from typing import Self

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...ops.reduction.operation import Reduction, ReductionDesc, ReductionMode
from ...ops.reduction.softmax import SoftmaxBackward, SoftmaxDesc, SoftmaxForward
from .core import SymbolCore

Axes = int | Sequence[int] | None
"""The axes to reduce. None means all of them."""


class ReductionMethods(SymbolCore):
    """`Symbol`'s reductions and softmax. Reduced axes stay, with extent 1."""

    def reduce(self, mode: ReductionMode, axes: Axes = None) -> Self:
        """Reduce over `axes`. The result is stored in FLOAT, or in DOUBLE or an integer type where the input is."""
        listed: object = axes
        if axes is None:
            listed = range(len(self.shape))
        elif isinstance(axes, numbers.Number):
            listed = [axes]
        reduced = set(map(self._axis, fields.sequence(listed, "the axes")))
        if fields.instance(mode, ReductionMode, "mode") in (ReductionMode.AVG, ReductionMode.NORM2):
            working = promote(self.tensor.data_type, DataType.FLOAT)
        else:
            working = promote(self.tensor.data_type)
        y = self._result([1 if axis in reduced else extent for axis, extent in enumerate(self.shape)], working)
        self.builder.add_operation(Reduction(ReductionDesc(mode, working), self.tensor, y.tensor))
        return y

    def sum(self, axes: Axes = None) -> Self:
        return self.reduce(ReductionMode.ADD, axes)

    def mean(self, axes: Axes = None) -> Self:
        return self.reduce(ReductionMode.AVG, axes)

    def prod(self, axes: Axes = None) -> Self:
        return self.reduce(ReductionMode.MUL, axes)

    def min(self, axes: Axes = None) -> Self:
        return self.reduce(ReductionMode.MIN, axes)

    def max(self, axes: Axes = None) -> Self:
        return self.reduce(ReductionMode.MAX, axes)

    def abs_max(self, axes: Axes = None) -> Self:
        """The largest magnitude, which cuDNN calls AMAX. torch's `amax` is `max`."""
        return self.reduce(ReductionMode.AMAX, axes)

    def softmax(self, axis: int = -1, *, log: bool = False) -> Self:
        y = self._result()
        self.builder.add_operation(SoftmaxForward(self._softmax(axis, log, y), self.tensor, y.tensor))
        return y

    def log_softmax(self, axis: int = -1) -> Self:
        return self.softmax(axis, log=True)

    def softmax_backward(self, y: Self, axis: int = -1, *, log: bool = False) -> Self:
        """Softmax's gradient dx, with this symbol as dy and `y` as the forward result."""
        dx = self._result()
        y = self._own(y, "y")
        self.builder.add_operation(SoftmaxBackward(self._softmax(axis, log, dx), y.tensor, self.tensor, dx.tensor))
        return dx

    def _softmax(self, axis: int, log: bool, result: Self) -> SoftmaxDesc:
        return SoftmaxDesc(self._axis(axis), fields.instance(log, bool, "log"), result.tensor.data_type)
