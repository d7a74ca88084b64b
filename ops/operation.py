"""What every operation has in common."""

import abc
import dataclasses
import enum
from collections.abc import Callable
from typing import ClassVar

import torch

from ..layouts.errors import BadParamError
from .tensor import Tensor

Reader = Callable[[Tensor], torch.Tensor]
"""Gives a tensor's values in its logical shape and declared type."""


class OperationType(enum.Enum):
    CONVOLUTION_FORWARD = enum.auto()
    POINTWISE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A node of a graph, valid from construction. Subclasses hold their tensors in fields named after the ports."""

    type: ClassVar[OperationType]
    output_ports: ClassVar[tuple[str, ...]]
    """The fields that are written. An epilogue continues from the first."""

    @property
    @abc.abstractmethod
    def tag(self) -> str:
        """cuDNN's short name for the operation."""

    @abc.abstractmethod
    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        """The operation's meaning in plain torch: one value per output, which the caller rounds to its type."""

    @property
    def ports(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {port: value for port, value in values.items() if isinstance(value, Tensor)}

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(tensor for port, tensor in self.ports.items() if port not in self.output_ports)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        ports = self.ports
        return tuple(ports[port] for port in self.output_ports if port in ports)

    @property
    def output_tensor(self) -> Tensor:
        return self.outputs[0]

    def describe(self) -> str:
        def names(tensors: tuple[Tensor, ...]) -> str:
            return ", ".join(tensor.name for tensor in tensors)

        return f"{self.tag}({names(self.inputs)}) -> {names(self.outputs)}"

    def __post_init__(self) -> None:
        for tensor in self.outputs:
            if tensor.is_by_value:
                raise self.refuse(f"it writes {tensor.name}, which is by-value and so can only be read")
            if tensor.layout.may_overlap:
                raise self.refuse(
                    f"it writes {tensor.name}, whose stride {list(tensor.stride)} over dim {list(tensor.dim)} "
                    "gives several elements one address; expected each stride to clear the axes inside it"
                )

    def refuse(self, reason: str) -> BadParamError:
        return BadParamError(f"{self.describe()}: {reason}")

    def require_shape(self, port: str, expected: tuple[int, ...]) -> None:
        tensor = self.ports[port]
        if tensor.shape != expected:
            lanes = f" (dim {list(tensor.dim)} times {tensor.vector_count} lanes)" if tensor.vector_count > 1 else ""
            raise self.refuse(f"{port} ({tensor.name}) has dim {list(tensor.shape)}{lanes}, expected {list(expected)}")
