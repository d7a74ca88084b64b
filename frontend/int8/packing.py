"""Quantise a network's weights, pad their channels, and put them in the order that its layout wants.

A convolution's sums are multiplied by one scale per filter. It holds the input's step, the filter's own, and as far as
the layers in between allow, the division by the step of the next int8 result, which then costs nothing.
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
from .calibration import LARGEST
from .network import Kind, Layer, Network

aten = torch.ops.aten
_HOMOGENEOUS = (aten.relu.default, aten.leaky_relu.default, aten.add.Tensor, aten.sub.Tensor)


class Packing(enum.Enum):
    """How int8 activations lie in memory."""

    X32 = "x32"
    NHWC = "nhwc"

    @classmethod
    def named(cls, name: object) -> "Packing":
        if name not in (names := [packing.value for packing in cls]):
            raise BadParamError(f"the layout is {name!r}, expected {' or '.join(map(repr, names))}")
        return cls(name)

    @property
    def lanes(self) -> int:
        return 32 if self is Packing.X32 else 1

    @property
    def multiple(self) -> int:
        """Of the channel counts."""
        return 32 if self is Packing.X32 else 16


@dataclass(frozen=True)
class Scheme:
    """What the packed weights and the graph that reads them must agree on."""

    network: Network
    packing: Packing
    steps: Mapping[Layer, float]

    def channels(self, layer: Layer) -> int:
        """With the padding. An input that only dense convolutions read, such as a photograph, is spared it."""
        if layer.kind is Kind.INPUT and not self._pads_input:
            return layer.shape[0]
        return layer.shape[0] + -layer.shape[0] % self.packing.multiple

    def lanes(self, channels: int) -> int:
        return 1 if channels % self.packing.lanes else self.packing.lanes

    @cached_property
    def gains(self) -> dict[Layer, float]:
        """The factor by which each layer computes its result too large, so that an int8 one needs only rounding."""
        returned = {layer for layer, _ in self.network.outputs}
        gains = {layer: 1 / step for layer, step in self.steps.items() if layer not in returned}
        for layer in reversed(self.network.layers):
            gains.setdefault(layer, 1.0)
            if self.passes_gain(layer):
                gains |= {x: gains[layer] for x in layer.sources if x not in self.steps and x not in returned}
        return gains

    @staticmethod
    def passes_gain(layer: Layer) -> bool:
        """Whether scaling all of its operands scales its result."""
        is_sum = layer.operator in (aten.add.Tensor, aten.sub.Tensor)
        return layer.operator in _HOMOGENEOUS and len(layer.sources) == 1 + is_sum

    @cached_property
    def _pads_input(self) -> bool:
        readers = (layer for layer in self.network.layers if self.network.layers[0] in layer.sources)
        return any(layer.geometry is None or layer.geometry.groups > 1 for layer in readers)


def pack(scheme: Scheme, means: Mapping[Layer, Tensor]) -> dict[str, Tensor]:
    """The weights, by the layer's number and their role in it. `means` has each input's mean per channel."""
    packed: dict[str, Tensor] = {}
    for number, layer in enumerate(scheme.network.layers):
        if layer.kind is Kind.CONVOLUTION:
            weights = _convolution(scheme, layer, means[layer.sources[0]])
        else:
            vectors = ((index, v) for index, v in enumerate(layer.arguments) if isinstance(v, Tensor))
            weights = {f"operand{index}": _padded(v, 0, scheme.channels(layer)) for index, v in vectors}
        packed |= {f"{number}.{role}": tensor.contiguous() for role, tensor in weights.items()}
    return packed


def _convolution(scheme: Scheme, layer: Layer, mean: Tensor) -> dict[str, Tensor]:
    x, w, bias = layer.arguments
    if not (w.is_meta or (w.isfinite().all() and bias.isfinite().all())):
        raise BadParamError(f"the weights of {layer.name} hold NaN or infinity, expected finite values")
    filter_steps = w.flatten(1).abs().amax(1).clamp(min=torch.finfo(w.dtype).tiny * LARGEST) / LARGEST
    units, groups = w / filter_steps.view(-1, *[1] * (w.ndim - 1)), x.shape[0] // w.shape[1]
    # The inputs' mean is far from zero after a ReLU, so the weights' rounding errors shift each filter's result.
    errors = (units.round() - units).flatten(2).sum(2).unflatten(0, (groups, -1))
    bias = bias - filter_steps * (errors * mean.to(w.device).view(groups, 1, -1)).sum(2).flatten()
    filters, gain = scheme.channels(layer), scheme.gains[layer]
    w = _padded_filter(units.round().to(torch.int8), groups, scheme.channels(x), filters)
    scale, bias = (_padded(vector, 0, filters) for vector in (filter_steps * (scheme.steps[x] * gain), bias * gain))
    if scheme.lanes(w.shape[1]) > 1:
        w = layouts.reorder_filter_int8x32(layouts.to_vect_c(w, scheme.packing.lanes))
    else:
        w = w.movedim(1, -1)
    if scheme.packing is Packing.X32:
        bias = layouts.reorder_bias_int8x32(bias)
    return {"filter": w, "scale": scale, "bias": bias}


def _padded_filter(w: Tensor, groups: int, channels: int, filters: int) -> Tensor:
    """Groups are padded with more groups. Where the paddings do not make whole ones, the filter becomes dense."""
    group_filters, group_channels = len(w) // groups, w.shape[1]
    if groups > 1 and channels % group_channels == 0 and channels // group_channels * group_filters == filters:
        return _padded(w, 0, filters)
    parts = w.split(group_filters)
    dense = [_padded(part, 1, channels, before=index * group_channels) for index, part in enumerate(parts)]
    return _padded(torch.cat(dense), 0, filters)


def _padded(tensor: Tensor, axis: int, size: int, before: int = 0) -> Tensor:
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [before, size - tensor.shape[axis] - before])
