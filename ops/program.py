"""A program is plain data: the steps of a plan and the workspace that they share. Making one needs no GPU."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..layouts.errors import NotSupportedError
from .operation import Operation
from .tensor import Tensor

WORKSPACE_ALIGNMENT = 256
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
    tensor: Tensor
    written: bool = False


@dataclass(frozen=True)
class Scalar:
    """A by-value tensor, passed in its register type."""

    tensor: Tensor
    written = False


@dataclass(frozen=True)
class TensorMap:
    """A tensor as the copy engine (TMA) sees it. Axes run from outermost to innermost, and count elements."""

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
    """The tensor cores would otherwise truncate."""
    interleaved: bool = False
    """Whether the last two of its five axes are one, counted in INTERLEAVED_BYTES. The second coordinate is then 0."""

    @property
    def swizzle_bytes(self) -> int:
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
    extra_warps: int = 0
    """Those that a warp-specialised kernel adds to `warps`."""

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
        return tuple(value for value in self.constants.values() if isinstance(value, Hook))

    def describe(self) -> str:
        return f"{self.kernel.__name__}, grid {self.programs}, block {self.block[0]}"


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Operations that the torch evaluator runs in the place of a launch."""

    operations: tuple[Operation, ...]
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]

    def describe(self) -> str:
        return f"torch, {len(self.operations)} operation(s)"


@dataclass(frozen=True, eq=False)
class Transform:
    """`torch.fft` between real blocks `[count, channels, ...]` and their spectra, whose last axis has two parts."""

    source: Tensor
    destination: Tensor

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (self.destination,)

    @property
    def is_inverse(self) -> bool:
        return len(self.source.shape) > len(self.destination.shape)

    @property
    def allocated_bytes(self) -> int:
        """An allowance for what torch takes from its allocator meanwhile: a result, an input copy and a work area."""
        return 3 * max(self.source.nbytes, self.destination.nbytes) + 3 * 512

    def run(self, source: torch.Tensor, destination: torch.Tensor) -> None:
        source, destination = source.view(self.source.shape), destination.view(self.destination.shape)
        if self.is_inverse:
            torch.fft.irfftn(torch.view_as_complex(source), destination.shape[2:], out=destination)
        else:
            torch.fft.rfftn(source, source.shape[2:], out=torch.view_as_complex(destination))

    def describe(self) -> str:
        return f"torch.fft.{'irfftn' if self.is_inverse else 'rfftn'}, allocating up to {self.allocated_bytes} bytes"


Step = Launch | Evaluation | Transform


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    held: frozenset[int] = frozenset()
    """Virtual tensors that have storage of their own, outside the workspace."""

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        """The widest view of each."""
        used = (tensor for step in self.steps for tensor in (*step.reads, *step.writes))
        return {tensor.id: tensor for tensor in sorted(used, key=lambda tensor: tensor.nbytes)}

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))

    @cached_property
    def offsets(self) -> dict[int, int]:
        """Where each temporary lies in the workspace. Those that are never alive together share room."""
        last_use = {t.id: index for index, step in enumerate(self.steps) for t in (*step.reads, *step.writes)}
        offsets: dict[int, int] = {}
        alive: list[Tensor] = []
        for index, step in enumerate(self.steps):
            alive = [tensor for tensor in alive if last_use[tensor.id] >= index]
            for tensor in step.writes:
                if tensor.is_virtual and tensor.id not in offsets and tensor.id not in self.held:
                    offsets[tensor.id] = _first_gap(sorted((offsets[t.id], t.nbytes) for t in alive), tensor.nbytes)
                    alive.append(tensor)
        return offsets

    @cached_property
    def workspace_size(self) -> int:
        return max((offset + self.tensors[uid].nbytes for uid, offset in self.offsets.items()), default=0)

    @property
    def transform_memory(self) -> int:
        return max((step.allocated_bytes for step in self.steps if isinstance(step, Transform)), default=0)

    def hoist(self, constants: Collection[int]) -> tuple["Program", "Program"]:
        """Split into the steps that depend on these tensors alone, to run once, and the rest."""
        known, once, rest = set(constants), [], []
        writers = Counter(tensor.id for step in self.steps for tensor in step.writes)  # several, for a buffer of chunks
        for step in self.steps:
            is_settled = all(tensor.id in known for tensor in step.reads) and (step.reads or constants)
            if is_settled and all(tensor.is_virtual and writers[tensor.id] == 1 for tensor in step.writes):
                known.update(tensor.id for tensor in step.writes)
                once.append(step)
            else:
                rest.append(step)
        held = frozenset(t.id for step in rest for t in step.reads if t.is_virtual and t.id in known)
        return Program(tuple(once), held | self.held), Program(tuple(rest), held)


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    """The lowest aligned offset at which `size` bytes fit among sorted (offset, size) pairs."""
    offset = 0
    for start, length in taken:
        if offset + size <= start:
            break
        offset = -(-(start + length) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return offset
