"""What every operation has in common."""

import abc
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import torch

from ...layouts.errors import BadParamError, NotSupportedError
from .tensor import Tensor
from .vector_hints import shape_hint

Reader = Callable[[Tensor], torch.Tensor]
"""Gives a tensor's values in its logical shape and declared type."""


class OperationType(enum.Enum):
    """The kinds of operation that cuDNN's graphs have, and from SLICE to GATHER, tridnn's additions."""

    CONVOLUTION_FORWARD = enum.auto()
    POINTWISE = enum.auto()
    CONVOLUTION_BACKWARD_DATA = enum.auto()
    CONVOLUTION_BACKWARD_FILTER = enum.auto()
    MATMUL = enum.auto()
    REDUCTION = enum.auto()
    SOFTMAX_FORWARD = enum.auto()
    SOFTMAX_BACKWARD = enum.auto()
    RESAMPLE_FWD = enum.auto()
    RESAMPLE_BWD = enum.auto()
    NORM_FORWARD = enum.auto()
    NORM_BACKWARD = enum.auto()
    GEN_STATS = enum.auto()
    BN_FINALIZE_STATISTICS = enum.auto()
    BN_BWD_WEIGHTS = enum.auto()
    RNG = enum.auto()
    RESHAPE = enum.auto()
    PAGED_CACHE_LOAD = enum.auto()
    CONCAT = enum.auto()
    SLICE = enum.auto()
    PAD = enum.auto()
    EXPAND = enum.auto()
    PIXEL_SHUFFLE = enum.auto()
    GATHER = enum.auto()
    SDPA_FORWARD = enum.auto()
    SDPA_BACKWARD = enum.auto()


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A node of a graph, valid from construction. Subclasses hold their tensors in fields named after the ports.

    The two primitives, `Pointwise` and `Reduce`, and every `Anchor` define `evaluate`. A `Composite` expands to them.
    """

    type: ClassVar[OperationType]
    written: ClassVar[tuple[str, ...]]
    """The ports that are outputs. An epilogue continues from the first."""

    @property
    @abc.abstractmethod
    def tag(self) -> str:
        """cuDNN's short name for the operation."""

    def evaluate(self, read: Reader) -> tuple[torch.Tensor, ...]:
        """The operation's meaning in plain torch: one value per output, which the caller rounds to its type."""
        raise NotImplementedError(f"{self.tag} must be expanded first")

    @property
    def output_ports(self) -> tuple[str, ...]:
        """The names of the outputs: `written`, unless they depend on the operation's mode."""
        return self.written

    @cached_property
    def ports(self) -> dict[str, Tensor]:
        """The tensors that are set, by the name of their field. Those in a list have their position after it."""
        ports = {}
        for name, value in self._tensor_fields().items():
            if isinstance(value, Tensor):
                ports[name] = value
            else:
                ports |= {f"{name}[{position}]": tensor for position, tensor in enumerate(value)}
        return ports

    def _tensor_fields(self) -> dict[str, Tensor | tuple[Tensor, ...]]:
        found = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value[0] if isinstance(value, tuple) and value else value, Tensor):
                found[field.name] = value
        return found

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The operation on the descriptors that `change` gives for its own."""
        if all(change(tensor) is tensor for tensor in self.ports.values()):
            return self
        changed: dict[str, Any] = {}
        for name, value in self._tensor_fields().items():
            changed[name] = change(value) if isinstance(value, Tensor) else tuple(map(change, value))
        return dataclasses.replace(self, **changed)

    def resized(self, change: Callable[[int], int]) -> Self:
        """The operation with each size changed: those of its tensors, and its own whole numbers, such as a divisor."""

        def resized(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.resized(change)
            if type(value) is tuple:
                return tuple(map(resized, value))
            return change(value) if isinstance(value, int) and not isinstance(value, bool | enum.Enum) else value

        before = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        after = {name: resized(value) for name, value in before.items()}
        return self if after == before else dataclasses.replace(self, **after)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(tensor for port, tensor in self.ports.items() if port not in self.output_ports)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        ports = self.ports
        return tuple(ports[port] for port in self.output_ports if port in ports)

    @property
    def output_tensor(self) -> Tensor:
        """The first output, from which an epilogue continues."""
        return self.outputs[0]

    def describe(self) -> str:
        def names(tensors: tuple[Tensor, ...]) -> str:
            return ", ".join(tensor.name for tensor in tensors)

        return f"{self.tag}({names(self.inputs)}) -> {names(self.outputs)}"

    def __post_init__(self) -> None:
        if not self.outputs:
            raise self.refuse(f"it has no output, expected at least one of {', '.join(self.output_ports)}")
        for tensor in self.outputs:
            if tensor.is_by_value:
                raise self.refuse(f"it writes {tensor.name}, which is by-value and so can only be read")
            if tensor.is_weight:
                raise self.refuse(f"it writes {tensor.name}, which is a weight and so can only be read")
            if tensor.layout.may_overlap and not tensor.is_ragged:
                raise self.refuse(
                    f"it writes {tensor.name}, whose stride {list(tensor.stride)} over dim {list(tensor.dim)} "
                    "gives several elements one address; expected each stride to clear the axes inside it"
                )

    def refuse(self, reason: str) -> BadParamError:
        """The error to raise for an invalid operation, with its name before the reason."""
        return BadParamError(f"{self.describe()}: {reason}")

    def require_shape(self, port: str, expected: tuple[int, ...], hint: str = "") -> None:
        """Raise unless the port is unset or has this shape. `hint` ends the message, in the place of a general one."""
        tensor = self.ports.get(port)
        if tensor and tensor.shape != expected:
            lanes = f" (dim {list(tensor.dim)} times {tensor.vector_count} lanes)" if tensor.vector_count > 1 else ""
            hint = hint or shape_hint(tensor, expected, self.ports.values())
            raise self.refuse(
                f"{port} ({tensor.name}) has dim {list(tensor.shape)}{lanes}, expected {list(expected)}{hint}"
            )

    def require_broadcast(self, port: str, shape: tuple[int, ...]) -> None:
        """Raise unless the port is unset or broadcasts to `shape`."""
        tensor = self.ports.get(port)
        if tensor and not fits(tensor.shape, shape):
            raise self.refuse(
                f"{port} ({tensor.name}) has dim {list(tensor.shape)}, expected each axis as in {list(shape)} or 1"
                + shape_hint(tensor, shape, self.ports.values())
            )

    def require_ports(self, purpose: str, *ports: str) -> None:
        """Raise unless all these ports are set. `purpose` names what needs them."""
        missing = [port for port in ports if port not in self.ports]
        if missing:
            raise self.refuse(f"{purpose} needs {' and '.join(missing)} to be set")

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Put this operation's name before the errors of checks that know only its tensors."""
        try:
            yield
        except (BadParamError, NotSupportedError) as error:
            raise type(error)(f"{self.describe()}: {error}") from None


def fits(shape: Sequence[int], within: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `within`."""
    return len(shape) == len(within) and all(own in (1, extent) for own, extent in zip(shape, within, strict=True))
