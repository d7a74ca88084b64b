"""Parse a version 1 file's lines, such as `add(#3, weights[8]) with 8 channels`, and find its int8 results."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .....layouts.errors import BadParamError
from ....pytorch.functions import POINTWISE, WINDOWED

OPERATORS = {operator.overloadpacket.__name__: operator.overloadpacket for operator in (*POINTWISE, *WINDOWED)}
"""By name, the layers that are ATen operators. The others are `input`, `convolution` and `softmax`."""


class Source(NamedTuple):
    """An argument that is an earlier layer's result."""

    number: int


class Weights(NamedTuple):
    """An argument that is among the file's tensors. Its shape leaves out their padding."""

    shape: tuple[int, ...]


class Layer(NamedTuple):
    """One operation on images. A vector is an image of one pixel, and a linear layer a convolution that covers it."""

    operator: str
    arguments: list[Any]
    options: dict[str, Any]
    channels: int

    @property
    def sources(self) -> list[int]:
        return [argument.number for argument in self.arguments if isinstance(argument, Source)]


def parsed(lines: Sequence[Any]) -> tuple[list[Layer], list[int]]:
    """The layers, with the input first, and the numbers of those that are returned."""
    layers: list[Layer] = []
    for number, line in enumerate(lines):
        try:
            layers.append(_layer(line, layers))
        except (SyntaxError, ValueError, TypeError, RecursionError):
            raise BadParamError(f"its layer {number} is {str(line)[:200]!r}, which describes no layer") from None
    if not layers or layers[-1].operator != "output":
        raise BadParamError("its layers do not end with the output")
    return layers[:-1], layers[-1].sources


def _layer(line: str, earlier: Sequence[Layer]) -> Layer:
    text, _, channels = re.sub(r"#(\d+)", r"source[\1]", line).removesuffix(" channels").partition(" with ")
    match ast.parse(re.sub(r"\binf\b", "1e999", text), mode="eval").body:
        case ast.Call(ast.Name(operator), arguments, keywords):
            options = {str(keyword.arg): _argument(keyword.value) for keyword in keywords}
            layer = Layer(operator, list(map(_argument, arguments)), options, int(channels or 0))
            if _follows(layer, earlier):
                return layer
    raise ValueError(line)


def _argument(node: ast.expr) -> Any:
    match node:
        case ast.Subscript(ast.Name("source"), ast.Constant(int(number))):
            return Source(number)
        case ast.Subscript(ast.Name("weights"), extents):
            shape = ast.literal_eval(extents)
            return Weights(shape if isinstance(shape, tuple) else (shape,))
    return ast.literal_eval(node)


def _follows(layer: Layer, earlier: Sequence[Layer]) -> bool:
    """Whether it is a known operation that can come after these layers."""
    if not (earlier and layer.sources) or max(layer.sources) >= len(earlier):
        return layer.operator == "input" and not (earlier or layer.arguments)
    match layer:
        case Layer("convolution", [Source(x), Weights([filters, channels, _, *_]), Weights()], {"groups": int(groups)}):
            return filters == layer.channels and channels * groups == earlier[x].channels > 0 and not filters % groups
    return layer.operator in (*OPERATORS, "softmax", "output")


def stored(layers: Sequence[Layer]) -> set[int]:
    """The results that are rounded to int8. A pointwise layer or a softmax reads its deepest source unrounded."""
    readers = Counter(source for layer in layers for source in set(layer.sources))
    found = {0, *(source for source, count in readers.items() if count > 1)}
    depths: list[int] = []
    for layer in layers:
        sources = sorted(dict.fromkeys(layer.sources), key=depths.__getitem__)
        reads_int8 = layer.operator == "convolution" or "pool" in layer.operator
        depths.append((depths[sources[-1]] if sources else 0) + (reads_int8 or layer.operator == "softmax"))
        found.update(sources if reads_int8 else sources[:-1])
    return found


def folded_scales(layers: Sequence[Layer], outputs: Sequence[int], scales: Sequence[float]) -> list[float]:
    """The factor by which each layer's weights make its result too large, so that an int8 one needs only rounding."""
    folded = [1 / scale if scale and number not in outputs else 1.0 for number, scale in enumerate(scales)]
    for number, layer in reversed(list(enumerate(layers))):
        if (layer.operator, len(layer.sources)) in (("relu", 1), ("leaky_relu", 1), ("add", 2), ("sub", 2)):
            for source in layer.sources:
                if not scales[source] and source not in outputs:
                    folded[source] = folded[number]
    return folded
