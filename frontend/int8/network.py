"""A model as a list of layers over images, and which of their results are kept in int8."""

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..pytorch.functions import MAX_POOLS
from ..pytorch.fusion import Geometry

aten = torch.ops.aten
_HOMOGENEOUS = {aten.relu.default: 1, aten.leaky_relu.default: 1, aten.add.Tensor: 2, aten.sub.Tensor: 2}


class Kind(enum.Enum):
    """The kinds of layer that have an int8 implementation."""

    INPUT = enum.auto()
    CONVOLUTION = enum.auto()
    """A convolution, or a linear layer as a convolution whose filter covers the whole image."""
    POINTWISE = enum.auto()
    WINDOWED = enum.auto()
    SOFTMAX = enum.auto()


@dataclass(eq=False)
class Layer:
    """One operation of a traced model, and the shape of its result for one sample."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    """Channels and spatial sizes. A vector of features is an image of one pixel."""
    operator: Any = None
    arguments: tuple[Any, ...] = ()
    """The operator's arguments, with layers and per-channel weights for tensors. A convolution has x, w, bias."""
    options: Mapping[str, Any] = field(default_factory=dict)
    geometry: Geometry | None = None

    @property
    def sources(self) -> list["Layer"]:
        return [argument for argument in self.arguments if isinstance(argument, Layer)]

    @property
    def is_homogeneous(self) -> bool:
        """Whether it is pointwise, and a positive factor on all its operands comes out as the same on its result."""
        return _HOMOGENEOUS.get(self.operator) == len(self.sources)

    @property
    def keeps_scale(self) -> bool:
        """Whether its results are among its inputs, and so need no rounding of their own."""
        return self.operator in MAX_POOLS


@dataclass(frozen=True)
class Network:
    """A traced model: its layers, and which of them it returns."""

    layers: tuple[Layer, ...]
    """The layers, each after its sources. The input comes first."""
    outputs: tuple[tuple[Layer, tuple[int, ...]], ...]
    """The returned layers, with each one's shape as the model returns it, less the batch."""

    @cached_property
    def stored(self) -> frozenset[Layer]:
        """The results that pass between kernels, in int8. All others stay in the registers of one, in float32."""
        readers = Counter(source for layer in self.layers for source in set(layer.sources))
        found = {layer for layer, count in readers.items() if count > 1}
        depths: dict[Layer, int] = {}  # the most kernels on any path from the input
        for layer in self.layers:
            sources = sorted(dict.fromkeys(layer.sources), key=depths.__getitem__)
            depths[layer] = max(map(depths.__getitem__, sources), default=0)
            if layer.kind is not Kind.POINTWISE:
                depths[layer] += 1
            # A pointwise layer or a softmax joins the kernel of its deepest source.
            found.update(sources[:-1] if layer.kind in (Kind.POINTWISE, Kind.SOFTMAX) else sources)
        return frozenset({self.layers[0], *found})

    def describe(self) -> list[str]:
        """A line per layer, which says all but its name, its weights' values and the image's size."""
        numbers = {layer: number for number, layer in enumerate(self.layers)}

        def shown(argument: object) -> str:
            if isinstance(argument, Layer):
                return f"#{numbers[argument]}"
            return f"weights{list(argument.shape)}" if isinstance(argument, torch.Tensor) else repr(argument)

        def line(layer: Layer) -> str:
            options = layer.geometry._asdict() if layer.geometry else layer.options
            given = [*map(shown, layer.arguments), *(f"{name}={shown(value)}" for name, value in options.items())]
            operator = layer.operator.overloadpacket.__name__ if layer.operator else layer.kind.name.lower()
            return f"{operator}({', '.join(given)}) with {layer.shape[0]} channels"

        return [*map(line, self.layers), f"output({', '.join(shown(layer) for layer, _ in self.outputs)})"]
