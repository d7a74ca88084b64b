"""The protocol that every engine follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...layouts import DataType
from ..ir.operation import Operation
from ..ir.tensor import Scratch
from ..passes.group import Group
from ..program.device import Backend, Device
from ..program.program import Step
from .notes import NumericalNote


class Declined(Exception):
    """An engine does not serve a group. The message says why."""


class Candidate(NamedTuple):
    """A config that an engine offers for a group, with its estimated time and its numerical notes."""

    config: Any
    microseconds: float
    """An estimate, good for ranking."""
    notes: frozenset[NumericalNote] = frozenset()
    unfused: bool = False
    """Whether it runs the group's prologue as a launch of its own."""


@dataclass(frozen=True)
class Engine:
    """One method of running fusion groups: the functions that offer configs, check them and lower them to steps."""

    name: str
    anchors: tuple[type[Operation] | type[None], ...] = field(compare=False)
    """The kinds of anchor that it is asked about. NoneType stands for a group without one."""
    config: Any = field(compare=False, repr=False)
    """The type of its configs, a named tuple of integers."""
    candidates: Callable[[Group, Device], Sequence[Candidate]] = field(compare=False, repr=False)
    """The configs worth trying. Raises Declined if there are none."""
    lower: Callable[[Group, Any, Device, Scratch], Sequence[Step]] = field(compare=False, repr=False)
    """The steps that run a group with one config. Temporaries come from the `Scratch`."""
    knobs: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False, repr=False)
    """The values that a config's fields may be given. Any other field keeps to the values that candidates have."""
    check: Callable[[Group, Any, Device], None] | None = field(default=None, compare=False, repr=False)
    """Raises Declined for a config whose knobs are each in range, but do not work together."""
    portable: bool = True
    """Whether it runs on every device that Triton does."""


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    """The powers of two from `least` to `most`, both included."""
    return tuple(2**power for power in range(least.bit_length() - 1, most.bit_length()))


def require_triton(group: Group, device: Device) -> None:
    """Decline unless Triton can run this group's types here."""
    if device.backend is Backend.EVALUATOR:
        raise Declined("Triton kernels need a CUDA device, or TRITON_INTERPRET=1")
    if device.backend is Backend.CUDA and device.capability < 89:
        for tensor in (tensor for operation in group.operations for tensor in operation.ports.values()):
            if tensor.data_type is DataType.FP8_E4M3:
                raise Declined(f"{tensor.name} is FP8_E4M3, which needs compute capability 8.9 or later")
