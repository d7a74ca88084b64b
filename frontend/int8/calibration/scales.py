"""Give each channel of each int8 activation its scale.

A dense layer sums over channels, so its filter takes their scales in. Tight scales then round the activations well and
the weights badly, and the choice is a balance. Among choices that are nearly as good, the fastest is taken.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..passes.editing import Editor, example
from ..passes.placement import Activation
from ..passes.products import PRODUCTS, Product
from ..passes.recipe import HIGHEST, LOWEST, Quantizer

aten = torch.ops.aten
_SLACK = 0.25  # at 0 each channel fills its range, and at 1 the next filters' weights are alike in size
_SMALLEST_SHARE = 1 / 8  # a channel that was all but silent in calibration may not stay so
_FEWEST_PIXELS = 100  # smaller images show too little of each channel's range
_MOST_LOSS = 1.5  # the growth in rounding noise that a faster choice may cost
_HOMOGENEOUS = (aten.relu.default, aten.leaky_relu.default, aten.add.Tensor, aten.sub.Tensor)


class _Need(NamedTuple):
    """What the samples say of one activation, for each of its channels."""

    below: Tensor
    above: Tensor
    """The magnitudes that must fit, on each side of zero."""
    weights: Tensor
    """How much an error in it counts."""
    ranges: Tensor
    """The widths that suit it best."""


def quantizers(editor: Editor, limits: Mapping[Activation, Tensor]) -> list[Quantizer]:
    """A grid for each activation, from its `Histogram.limits`."""
    needs = {activation: _need(editor, activation, own) for activation, own in limits.items()}
    finest = {activation: _grid(activation, need, need.ranges) for activation, need in needs.items()}
    stored = {activation.node: activation for activation in needs}
    ties, found = _ties(editor, stored), []
    for activation, need in needs.items():
        partners = ties.get(activation, {activation})
        tied = torch.stack([needs[other].ranges / needs[other].ranges.max() for other in partners]).amax(0)
        # Scales that no epilogue can fold cost it one more load, and a residual's cost another unless they are tied.
        are_free = all(_folds(editor, other.node, stored) for other in partners)
        choices = [tied, need.ranges] if are_free else [torch.ones_like(tied), tied, need.ranges]
        grids = [_grid(activation, need, factors) for factors in choices]
        noises = [float((grid.scale * need.weights).norm()) for grid in grids]
        # Along a residual path the errors add up, so there is no use in being finer than the coarsest.
        least = max(float((finest[other].scale * need.weights).norm()) for other in partners)
        best = next(grid for grid, noise in zip(grids, noises, strict=True) if noise <= _MOST_LOSS * least)
        found.append(Quantizer(*(activation.shaped(values.float()) for values in best)))
    return found


def _pixels(activation: Activation) -> int:
    """The values of one channel in one sample."""
    shape = example(activation.node).shape
    return math.prod(shape[1:]) // activation.channels if len(shape) > 1 else 1


def _need(editor: Editor, activation: Activation, limits: Tensor) -> _Need:
    below, above = limits
    widths = torch.maximum(below, above)
    if not widths.any():
        return _Need(below, above + 1, torch.ones_like(widths), torch.ones_like(widths))
    dense = [(p, seen) for p, seen in activation.readers.items() if p.channels > p.groups]
    weights = sum((_weights(editor, *reader, widths) ** 2 for reader in dense), torch.zeros_like(widths)).sqrt()
    if not (weights * widths).any():  # each channel is used by itself
        weights = 1 / widths.clamp(min=widths[widths > 0].median())
    largest = (weights * widths).max()
    shares = (weights * widths / largest).clamp(min=_SMALLEST_SHARE)
    slack = _SLACK if _pixels(activation) >= _FEWEST_PIXELS else 1
    ranges = (shares ** (1 - slack) * largest / weights).clamp(max=widths.max())
    return _Need(below, above, weights, ranges)


def _weights(editor: Editor, product: Product, seen: Tensor, widths: Tensor) -> Tensor:
    """How much a unit of each channel moves a product's results, each of which counts relative to its own size."""
    is_own = seen >= 0
    squares = product.grouped(editor.value(product.w)).double().square().sum(3, keepdim=True).cpu()
    sizes = (squares * product.per_weight(widths[seen] * is_own) ** 2).sum(2, keepdim=True)
    per_channel = torch.where(sizes > 0, squares / sizes, 0).mean(1).flatten()
    return torch.zeros_like(widths).index_add_(0, seen[is_own], per_channel[is_own]).sqrt()


def _grid(activation: Activation, need: _Need, factors: Tensor) -> Quantizer:
    """The finest grid that holds every channel, with scales in proportion to `factors`, and one zero point."""
    # The fewer pixels a sample has, the less of the tail was seen. An input image's own range is bounded.
    pixels = _pixels(activation)
    headroom = 1 if activation.node.op == "placeholder" and pixels > 1 else 1 + pixels**-0.25
    below, above = (float((limit / factors).max()) * headroom for limit in (need.below, need.above))
    if activation.is_symmetric:
        step, zero_point = max(below, above) / HIGHEST, 0
    else:
        step = (below + above) / (HIGHEST - LOWEST)
        zero_point = LOWEST + round(below / step)
    return Quantizer((step * factors).clamp(min=torch.finfo(torch.float32).tiny), torch.full_like(factors, zero_point))


def _folds(editor: Editor, node: Node, stored: Mapping[Node, object]) -> bool:
    """Whether a factor for each of a result's channels can join one that is applied anyway."""
    if node.target in (*PRODUCTS, aten.batch_norm.default):
        return True
    operands = editor.varying(node)
    return node.target in _HOMOGENEOUS and all(x in stored or _folds(editor, x, stored) for x in operands)


def _ties(editor: Editor, stored: Mapping[Node, Activation]) -> dict[Activation, frozenset[Activation]]:
    """For each activation, those that are added to it or it to them, as along a residual path."""
    ties = {activation: frozenset([activation]) for activation in stored.values()}
    for node, activation in stored.items():
        pending = [node]
        while pending:
            step = pending.pop()
            if step is not node and (other := stored.get(step)):
                if (other.axis, example(step).shape) == (activation.axis, example(node).shape):
                    joined = ties[activation] | ties[other]
                    ties |= dict.fromkeys(joined, joined)
            elif step.target in _HOMOGENEOUS:
                pending += editor.varying(step)
    return ties
