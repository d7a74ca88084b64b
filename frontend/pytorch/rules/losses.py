"""Rules for the negative log-likelihood, which cross-entropy ends with. The other losses are traced as arithmetic."""

import torch

from ...symbolic.symbol import Symbol
from ..values import Rules, Value, exact

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # torch's reductions


class _Targets:
    """The class of each position, in a shape that broadcasts to x, whose classes lie along `axis`."""

    def __init__(self, x: Value, targets: Value, weights: Value | None, ignored: int) -> None:
        self.axis = min(1, len(x.shape) - 1)
        self.classes = self.with_class_axis(targets)
        self.count = self.classes.ne(ignored)
        self.weights = self.count * 1.0
        if weights is not None:
            taken = weights.symbol.take(self.classes.where(self.count, 0), 0)
            self.weights = taken.where(self.count, 0)

    def with_class_axis(self, value: Value) -> Symbol:
        return value.through(lambda view: view.unsqueeze(self.axis)).symbol

    def only_at_targets(self, values: Symbol, x: Symbol) -> Symbol:
        return values.where(x.index(self.axis).eq(self.classes) & self.count, 0)


def _loss(x: Value, given: Value, weights: Value | None, reduction: int, ignored: int) -> tuple[Value, Value]:
    """The loss and the total of the weights. As in torch, a class that x does not have is an error."""
    targets, scores = _Targets(x, given, weights, ignored), x.symbol
    count = scores.shape[targets.axis]
    exists = (targets.classes >= 0) & (targets.classes < count)
    x.builder.require(exists | ~targets.count, f"a target is out of range for {count} classes")
    losses = -targets.only_at_targets(scores, scores).sum(targets.axis) * targets.weights
    total = targets.weights.sum()
    if reduction == _NONE:
        loss = exact(losses).through(lambda view: view.squeeze(targets.axis))
    else:
        loss = exact(losses.sum() / total if reduction == _MEAN else losses.sum()).through(torch.squeeze)
    return loss, exact(total).through(torch.squeeze)


def _gradient(
    dy: Value, x: Value, given: Value, weights: Value | None, reduction: int, ignored: int, total: Value
) -> Value:
    targets = _Targets(x, given, weights, ignored)
    factors = targets.with_class_axis(dy) if reduction == _NONE else dy.symbol
    if reduction == _MEAN:
        factors = factors / total.symbol
    return exact(targets.only_at_targets(-factors * targets.weights, x.symbol))


LOSSES: Rules = {
    **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _loss),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _gradient),
}
