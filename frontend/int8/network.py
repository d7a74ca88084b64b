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
    INPUT = enum.auto()
    CONVOLUTION = enum.auto()
    """A linear layer is one too, whose filter covers the whole image."""
    POINTWISE = enum.auto()
    WINDOWED = enum.auto()
    SOFTMAX = enum.auto()


@dataclass(eq=False)
class Layer:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    """Channels and spatial sizes. A vector of features is an image of one pixel."""
    operator: Any = None
    arguments: tuple[Any, ...] = ()
    """The operator's own, with layers and per-channel weights for tensors. A convolution has x, w and the bias."""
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
    def keeps_step(self) -> bool:
        """Whether its results are among its inputs, and so need no rounding of their own."""
        return self.operator in MAX_POOLS


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]
    """The input comes first."""
    outputs: tuple[tuple[Layer, tuple[int, ...]], ...]
    """With each one's shape as the model returns it, less the batch."""

    @cached_property
    def stored(self) -> frozenset[Layer]:
        """The results that pass between kernels, in int8. All others stay in the registers of one, in float32."""
        readers = Counter(source for layer in self.layers for source in set(layer.sources))
        found, depths = {layer for layer, count in readers.items() if count > 1}, dict[Layer, int]()
        for layer in self.layers:
            sources = sorted(dict.fromkeys(layer.sources), key=depths.__getitem__)
            depths[layer] = max(map(depths.__getitem__, sources), default=0) + (layer.kind is not Kind.POINTWISE)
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
