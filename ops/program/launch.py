"""One kernel launch: its arguments, its constants and its generated hooks."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...layouts import DataType
from ...layouts.errors import NotSupportedError
from ..ir.size import size_at
from ..ir.tensor import Tensor
from .schedule import Schedule

MAX_PROGRAMS = 2**31 - 1
INTERLEAVED_BYTES = 16


@dataclass(frozen=True)
class Hook:
    """A generated straight-line device function."""

    role: str
    parameters: str
    lines: tuple[str, ...]

    @cached_property
    def name(self) -> str:
        # Triton tells some functions apart by name alone, so the name carries the text.
        return f"{self.role}_{hashlib.sha256(repr((self.parameters, self.lines)).encode()).hexdigest()[:12]}"

    @property
    def source(self) -> str:
        return f"def {self.name}({self.parameters}):\n" + "".join(f"    {line}\n" for line in self.lines)


@dataclass(frozen=True)
class Pointer:
    """A tensor in memory, passed as the address of its first element."""

    tensor: Tensor
    written: bool = False


@dataclass(frozen=True)
class Scalar:
    """A by-value tensor, passed in its register type."""

    tensor: Tensor
    written = False


@dataclass(frozen=True)
class TensorMap:
    """A tensor as TMA sees it. Axes run from outermost to innermost, and count elements."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    """How many elements one copy moves along each axis."""
    steps: tuple[int, ...]
    """The distance between the elements that a copy picks."""
    block: tuple[int, ...]
    """The shape that the kernel declares. It is made of powers of two, and the box may leave its last rows unused."""
    written: bool = False
    rounds_to_tf32: bool = False
    """Whether TMA rounds float32 to TF32 as it copies. The tensor cores would otherwise truncate."""
    interleaved: bool = False
    """Whether the last two of its five axes are one, counted in INTERLEAVED_BYTES. The second coordinate is then 0."""

    @property
    def swizzle_bytes(self) -> int:
        """The width of the swizzle in shared memory, which is that of one row of the box."""
        return self.box[-1] * self.tensor.data_type.size


@dataclass(frozen=True)
class Table:
    """int32 values that the plan keeps on the device."""

    values: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class Immediate:
    """A number that differs between launches of one compiled kernel."""

    value: float
    data_type: DataType = DataType.INT32
    """A register type."""


@dataclass(frozen=True)
class BatchSize(Immediate):
    """The batch size, from which a kernel works out its Sizes."""

    value: int = 1


Access = Pointer | Scalar | TensorMap
Leaf = Access | Table | Schedule | Immediate
Argument = Leaf | tuple[Leaf, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch. `arguments` are the kernel's leading parameters and `constants` its constexprs.

    As an engine gives it, its grid and its arguments may have Sizes. Its constants never do.
    """

    kernel: Any
    """A jit function or, in a plan that was loaded from a bundle, its binary."""
    programs: int
    arguments: tuple[Argument, ...]
    constants: Mapping[str, object]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    """The most registers that a thread may use, if there is a limit."""
    extra_warps: int = 0
    """The warps that a warp-specialised kernel adds to `warps`."""
    name: str = ""
    """The kernel's name in a profile, from `kernel_name`. The default is that of its function."""

    def __post_init__(self) -> None:
        if self.programs > MAX_PROGRAMS:
            raise NotSupportedError(f"{self.describe()} is past the limit of {MAX_PROGRAMS} programs in one launch")

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.programs, 1, 1

    @property
    def block(self) -> tuple[int, int, int]:
        return 32 * (self.warps + self.extra_warps), 1, 1

    @property
    def leaves(self) -> Iterator[Leaf]:
        """The arguments, with their tuples flattened."""
        return itertools.chain.from_iterable(a if isinstance(a, tuple) else (a,) for a in self.arguments)

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(leaf.tensor for leaf in self.leaves if isinstance(leaf, Access) and not leaf.written)

    @cached_property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(leaf.tensor for leaf in self.leaves if isinstance(leaf, Access) and leaf.written)

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(dict.fromkeys(_hooks_in(tuple(self.constants.values()))))

    def at(self, batch: int, tensor_at: Callable[[Tensor], Tensor]) -> "Launch":
        """The launch for one batch size of its bucket. `tensor_at` gives a descriptor for that size."""

        def argument_at(argument: Any) -> Any:
            match argument:
                case tuple():
                    return tuple(map(argument_at, argument))
                case BatchSize():
                    return BatchSize(batch)
                case Schedule():
                    return replace(argument, repeats=size_at(argument.repeats, batch))
                case Pointer(tensor, written) if tensor_at(tensor) is not tensor:
                    return Pointer(tensor_at(tensor), written)
                case TensorMap(tensor, shape, strides):
                    shape, strides = (tuple(size_at(size, batch) for size in sizes) for sizes in (shape, strides))
                    return replace(argument, tensor=tensor_at(tensor), shape=shape, strides=strides)
            return argument

        return replace(self, programs=size_at(self.programs, batch), arguments=argument_at(self.arguments))

    def describe(self) -> str:
        return f"{self.name or self.kernel.__name__}, grid {self.programs}, block {self.block[0]}"


def _hooks_in(constant: object) -> Iterator[Hook]:
    if isinstance(constant, Hook):
        yield constant
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _hooks_in(item)
