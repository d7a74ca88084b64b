"""A model's `forward` as plain data: a list of calls of torch's operators, which no Python class stands behind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .nests import Nest

OWN_DEVICE = torch.device("meta")
"""Stands in a program for the device that the model runs on."""


@dataclass(frozen=True)
class Ref:
    """An earlier value, by its number. A program's inputs come first, and then each step's result."""

    index: int


@dataclass(frozen=True)
class Step:
    """One call of an ATen operator, or of a function on sizes."""

    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    layer: str = ""
    """The path of the module whose code made the call."""
    autocast: torch.dtype | None = None
    """The type of the `torch.autocast` block that the model has around it."""

    def arguments(self, values: Sequence[Any] | Mapping[int, Any], device: torch.device | None = None) -> Any:
        """Its positional and keyword arguments, given the earlier values and the model's device."""

        def resolved(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return values[argument.index]
            return device if isinstance(argument, torch.device) and argument == OWN_DEVICE else argument

        return map_aggregate((self.args, dict(self.kwargs)), resolved)


@dataclass(frozen=True)
class Conditions:
    """What a program assumes of a call. The inputs of its steps are the sizes of all the call's tensors, in a row."""

    steps: tuple[Step, ...]
    required: tuple[Ref, ...]

    def hold_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        values: list[Any] = [size for shape in shapes for size in shape]
        try:
            for step in self.steps:
                values.append(step.operator(*step.arguments(values)[0]))
        except (ArithmeticError, TypeError, ValueError):
            return False
        return all(values[ref.index] for ref in self.required)


@dataclass(frozen=True)
class Constant:
    """A tensor that `forward` reads, and that is neither a parameter nor a buffer."""

    value: Tensor
    device: torch.device


@dataclass(frozen=True)
class Program:
    """A model's `forward`. Its inputs are the call's tensors, then the weights, and then the constants."""

    weights: tuple[str, ...]
    """The names of the parameters and buffers that it reads."""
    constants: tuple[Constant, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Ref | int | float, ...]
    result: Nest
    """How `forward` nests the outputs."""
    conditions: Conditions

    @property
    def reads_memory(self) -> bool:
        """Whether its results depend on its inputs' strides."""
        return any(str(step.operator).startswith("aten.as_strided") for step in self.steps)
