"""One kernel launch: its arguments, its constants and its generated hooks."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...layouts.errors import NotSupportedError
from ..ir.tensor import Tensor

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
    """An int32 that differs between launches of one compiled kernel."""

    value: int


Leaf = Pointer | Scalar | TensorMap | Table | Immediate
Argument = Leaf | tuple[Leaf, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch. `arguments` are the kernel's leading parameters and `constants` its constexprs."""

    kernel: Any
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

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(
            leaf.tensor for leaf in self.leaves if not isinstance(leaf, Table | Immediate) and not leaf.written
        )

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(leaf.tensor for leaf in self.leaves if not isinstance(leaf, Table | Immediate) and leaf.written)

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(dict.fromkeys(_hooks_in(tuple(self.constants.values()))))

    def describe(self) -> str:
        return f"{self.name or self.kernel.__name__}, grid {self.programs}, block {self.block[0]}"


def _hooks_in(constant: object) -> Iterator[Hook]:
    if isinstance(constant, Hook):
        yield constant
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _hooks_in(item)
