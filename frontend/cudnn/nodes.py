"""What a graph records: the calls of its operations, with their arguments and their outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .tensors import tensor


@dataclass(eq=False)
class Node:
    """One call of an operation."""

    method: str
    name: str
    lower: Callable[..., None]
    """It takes a `Lowering` and the arguments, infers the outputs, and adds tridnn's operations."""
    arguments: dict[str, Any]
    """Those that were given, by keyword."""
    outputs: dict[str, tensor]
    """By port."""


@dataclass(eq=False)
class ScoreMod:
    """A callback of attention. It is called once, and the nodes that it adds are kept here."""

    callback: Callable[[Any, tensor], tensor] | None
    argument: tensor
    nodes: list[Node] | None = None
    result: tensor | None = None
