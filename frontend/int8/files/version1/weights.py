"""Check a version 1 file's tensors, and take them out of their padding and of cuDNN's order."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..... import layouts
from .....layouts.errors import BadParamError
from .layers import Layer, Weights, folded_scales, stored
from .network import Operation

_MULTIPLES = {"x32": 32, "nhwc": 16}  # that channels are padded to
_LANES = 32


def unpacked(
    layers: Sequence[Layer], outputs: Sequence[int], packed: Mapping[str, Tensor], layout: str
) -> list[Operation]:
    """A module for each layer. The file holds `number.role` for each weight, and the layers' scales as `steps`."""
    unread = dict(packed)
    scales = _taken(unread, "steps", [len(layers)], torch.float64).tolist()
    in_int8 = stored(layers)
    for number, (layer, scale) in enumerate(zip(layers, scales, strict=True)):
        if not (0 < scale < math.inf if number in in_int8 else scale == 0):
            raise BadParamError(f"its step for {layer.operator} is {scale}, which does not fit that layer")

    widths = [layer.channels + -layer.channels % _MULTIPLES[layout] for layer in layers]
    if all(layer.options.get("groups") == 1 for layer in layers if 0 in layer.sources):
        widths[0] = layers[0].channels  # an input that only dense convolutions read
    operations = []
    for number, (layer, folded) in enumerate(zip(layers, folded_scales(layers, outputs, scales), strict=True)):
        roles = [f"operand{index}" for index, argument in enumerate(layer.arguments) if isinstance(argument, Weights)]
        is_convolution = layer.operator == "convolution"
        weights = {}
        for role in ("scale", "bias") if is_convolution else roles:
            vector = _taken(unread, f"{number}.{role}", [widths[number]], torch.float32)
            is_reordered = role == "bias" and layout == "x32"
            weights[role] = (layouts.unreorder_bias_int8x32(vector) if is_reordered else vector)[: layer.channels]
        if is_convolution:
            padded = widths[number], widths[layer.sources[0]]
            weights["filter"] = _filter(unread, f"{number}.filter", layer, *padded, layout)
        operations.append(Operation(layer, weights, scales[number], folded))
    if unread:
        raise BadParamError(f"its tensor {min(unread)[:40]!r} is {_described(unread[min(unread)])}, expected absent")
    return operations


def _filter(unread: dict[str, Tensor], name: str, layer: Layer, filters: int, channels: int, layout: str) -> Tensor:
    """A grouped filter is stored dense, unless the padded `filters` and `channels` make whole groups."""
    (K, C, *window), groups = layer.arguments[1].shape, layer.options["groups"]
    has_whole_groups = groups > 1 and channels % C == 0 and channels // C * (K // groups) == filters
    width = C if has_whole_groups else channels
    if layout == "x32" and width % _LANES == 0:
        w = _taken(unread, name, [filters, width // _LANES, *window, _LANES], torch.int8)
        w = layouts.from_vect_c(layouts.unreorder_filter_int8x32(w))
    else:
        w = _taken(unread, name, [filters, *window, width], torch.int8).movedim(-1, 1)
    if has_whole_groups:
        return w[:K]
    return torch.cat([part.narrow(1, group * C, C) for group, part in enumerate(w[:K].chunk(groups))])


def _taken(unread: dict[str, Tensor], name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    tensor = unread.pop(name, None)
    if tensor is None or (tensor.dtype, list(tensor.shape)) != (dtype, shape):
        raise BadParamError(f"its tensor {name!r} is {_described(tensor)}, expected {dtype} of shape {shape}")
    return tensor


def _described(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} of shape {list(tensor.shape)}"
