"""Quantise a network's weights, pad their channels, and put them in the order that its layout wants.

A convolution's sums are multiplied by one number per filter. It holds the input's scale, the filter's, and as far as
the layers in between allow, the division by the scale of the next int8 result, which then costs nothing.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import layouts
from ...layouts.errors import BadParamError
from .calibration import LARGEST, Calibration
from .network import Kind, Layer, Network


class Packing(enum.Enum):
    """How int8 activations lie in memory."""

    X32 = "x32"
    NHWC = "nhwc"

    @classmethod
    def named(cls, name: object) -> "Packing":
        names = [packing.value for packing in cls]
        if name not in names:
            raise BadParamError(f"the layout is {name!r}, expected {' or '.join(map(repr, names))}")
        return cls(name)

    @property
    def lanes(self) -> int:
        return 32 if self is Packing.X32 else 1

    @property
    def multiple(self) -> int:
        """The number that channel counts are padded to a multiple of."""
        return 32 if self is Packing.X32 else 16


@dataclass(frozen=True)
class Scheme:
    """What the packed weights and the graph that reads them must agree on."""

    network: Network
    packing: Packing
    scales: Mapping[Layer, float]

    def channels(self, layer: Layer) -> int:
        """A layer's channels with their padding. An input that only dense convolutions read is not padded."""
        if layer.kind is Kind.INPUT and not self._pads_input:
            return layer.shape[0]
        return layer.shape[0] + -layer.shape[0] % self.packing.multiple

    def lanes(self, channels: int) -> int:
        """The lanes per vector of a tensor with this many channels: 1 unless they fill whole vectors."""
        return 1 if channels % self.packing.lanes else self.packing.lanes

    @cached_property
    def folded_scales(self) -> dict[Layer, float]:
        """The factor by which each layer computes its result too large, so that an int8 one needs only rounding."""
        returned = {layer for layer, _ in self.network.outputs}
        folded_scales = {layer: 1 / scale for layer, scale in self.scales.items() if layer not in returned}
        for layer in reversed(self.network.layers):
            folded_scales.setdefault(layer, 1.0)
            if layer.is_homogeneous:
                for source in layer.sources:
                    if source not in self.scales and source not in returned:
                        folded_scales[source] = folded_scales[layer]
        return folded_scales

    @cached_property
    def _pads_input(self) -> bool:
        readers = (layer for layer in self.network.layers if self.network.layers[0] in layer.sources)
        return any(layer.geometry is None or layer.geometry.groups > 1 for layer in readers)


def pack(scheme: Scheme, calibration: Calibration) -> dict[str, Tensor]:
    """The weights, by the layer's number and their role in it."""
    packed: dict[str, Tensor] = {}
    for number, layer in enumerate(scheme.network.layers):
        if layer.kind is Kind.CONVOLUTION:
            weights = _convolution(scheme, layer, calibration)
        else:
            vectors = ((index, v) for index, v in enumerate(layer.arguments) if isinstance(v, Tensor))
            weights = {f"operand{index}": _padded(v, 0, scheme.channels(layer)) for index, v in vectors}
        packed |= {f"{number}.{role}": tensor.contiguous() for role, tensor in weights.items()}
    return packed


def _convolution(scheme: Scheme, layer: Layer, calibration: Calibration) -> dict[str, Tensor]:
    """A convolution's packed int8 filter, and its float scale and bias per filter."""
    x, w, bias = layer.arguments
    if not (w.is_meta or (w.isfinite().all() and bias.isfinite().all())):
        raise BadParamError(f"the weights of {layer.name} hold NaN or infinity, expected finite values")
    groups = x.shape[0] // w.shape[1]
    factors = calibration.factors[layer].to(w.device)

    def per_weight(vector: Tensor) -> Tensor:
        """From a value per channel of x, one for each filter's own channels."""
        return vector.to(w.device).view(groups, -1).repeat_interleave(len(w) // groups, 0)[..., None]

    taps = w.flatten(2) * per_weight(calibration.factors[x]) / factors[:, None, None]
    filter_scales = taps.abs().amax((1, 2)).clamp(min=torch.finfo(w.dtype).tiny * LARGEST) / LARGEST
    exact = taps / filter_scales[:, None, None]
    units = _rounded(exact)
    # The inputs' mean is far from zero after a ReLU, so the weights' rounding errors shift each filter's result.
    bias = bias / factors - filter_scales * ((units - exact) * per_weight(calibration.means[x])).sum((1, 2))
    filters = scheme.channels(layer)
    folded_scale = scheme.folded_scales[layer]
    w = _padded_filter(units.to(torch.int8).reshape(w.shape), groups, scheme.channels(x), filters)
    scale = _padded(filter_scales * (scheme.scales[x] * folded_scale), 0, filters)
    bias = _padded(bias * folded_scale, 0, filters)
    if scheme.lanes(w.shape[1]) > 1:
        w = layouts.reorder_filter_int8x32(layouts.to_vect_c(w, scheme.packing.lanes))
    else:
        w = w.movedim(1, -1)
    if scheme.packing is Packing.X32:
        bias = layouts.reorder_bias_int8x32(bias)
    return {"filter": w, "scale": scale, "bias": bias}


def _rounded(taps: Tensor) -> Tensor:
    """Weights rounded so that each window's errors nearly cancel, since neighbouring pixels are alike.

    The taps that are nearest to a tie go the other way, until the sum along the last axis is within a half.
    """
    errors = taps.round() - taps
    excess = errors.sum(-1, keepdim=True).round()
    ranks = (errors * excess.sign()).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    return (taps.round() - excess.sign() * (ranks < excess.abs())).clamp(-LARGEST, LARGEST)


def _padded_filter(w: Tensor, groups: int, channels: int, filters: int) -> Tensor:
    """A filter padded with whole groups of zeros, or made dense where the paddings do not make whole ones."""
    group_filters, group_channels = len(w) // groups, w.shape[1]
    if groups > 1 and channels % group_channels == 0 and channels // group_channels * group_filters == filters:
        return _padded(w, 0, filters)
    parts = w.split(group_filters)
    dense = [_padded(part, 1, channels, before=index * group_channels) for index, part in enumerate(parts)]
    return _padded(torch.cat(dense), 0, filters)


def _padded(tensor: Tensor, axis: int, size: int, before: int = 0) -> Tensor:
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [before, size - tensor.shape[axis] - before])
