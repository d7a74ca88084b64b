"""Give an activation's channels similar ranges, so that one scale suits them all. This costs nothing at run time.

ReLU, sums and pooling commute with a positive factor per channel. So the convolutions that lead into a run of such
layers can divide each filter by a factor, if those that follow it multiply that channel by the same.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .network import Kind, Layer, Network

_STRENGTH = 0.75  # at 1 the ranges become equal, and the next filters' weights as unequal as the ranges were
_SMALLEST_SHARE = 1 / 8  # a channel that was all but silent in calibration may not stay so
_FEWEST_PIXELS = 100  # smaller images show too little of each channel's range


def channel_factors(network: Network, peaks: Mapping[Layer, Tensor]) -> dict[Layer, Tensor]:
    """What to divide each layer's channels by. `peaks` has their largest magnitudes, for the stored layers."""
    factors = {layer: torch.ones(layer.shape[0]) for layer in network.layers}
    for run in _runs(network):
        measured = [layer for layer in run if layer in peaks and peaks[layer].any()]
        if measured and all(math.prod(layer.shape[1:]) >= _FEWEST_PIXELS for layer in measured):
            shares = torch.stack([peaks[layer] / peaks[layer].max() for layer in measured]).amax(0)
            factors |= dict.fromkeys(run, shares.clamp(min=_SMALLEST_SHARE) ** _STRENGTH)
    return factors


def _runs(network: Network) -> set[frozenset[Layer]]:
    """The sets of layers that must share their factors, where only convolutions lead in and out."""
    runs = {layer: frozenset([layer]) for layer in network.layers}
    fixed = {network.layers[0], *(layer for layer, _ in network.outputs)}
    for layer in network.layers:
        if layer.is_homogeneous or layer.kind is Kind.WINDOWED:
            joined = runs[layer].union(*(runs[source] for source in layer.sources))
            runs |= dict.fromkeys(joined, joined)
        elif layer.kind is not Kind.CONVOLUTION:
            fixed |= {layer, *layer.sources}
    return {run for run in runs.values() if fixed.isdisjoint(run)}
