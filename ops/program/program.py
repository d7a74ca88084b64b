"""A program is plain data: the steps of a plan and the workspace that they share. Making one needs no GPU."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..ir.operation import Operation
from ..ir.size import Size, size_at
from ..ir.tensor import Tensor
from .launch import Launch

WORKSPACE_ALIGNMENT = 256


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


def steps_at(steps: Sequence[Step], batch: int) -> tuple[Step, ...]:
    """The steps of a bucket, for one of its batch sizes. They then hold no Size."""

    resized: dict[int, Tensor] = {}  # by identity, since equal descriptors may have different names

    def tensor_at(tensor: Tensor) -> Tensor:
        if id(tensor) not in resized:
            resized[id(tensor)] = tensor.resized(lambda size: size_at(size, batch))
        return resized[id(tensor)]

    found: list[Step] = []
    for step in steps:
        if isinstance(step, Transform):
            found.append(Transform(tensor_at(step.source), tensor_at(step.destination)))
        elif isinstance(step, Evaluation):
            reads, writes = tuple(map(tensor_at, step.reads)), tuple(map(tensor_at, step.writes))
            operations = tuple(operation.resized(lambda size: size_at(size, batch)) for operation in step.operations)
            found.append(Evaluation(operations, reads, writes))
        elif size_at(step.programs, batch) > 0:
            found.append(step.at(batch, tensor_at))
    return tuple(found)


@dataclass(frozen=True, eq=False)
class Program:
    """The steps of a plan, in the order in which they run."""

    steps: tuple[Step, ...]
    held: frozenset[int] = frozenset()
    """Virtual tensors that have storage of their own, outside the workspace."""

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        """The widest descriptor of each buffer that the steps use, by id."""
        used = (buffer for step in self.steps for buffer in _buffers(*step.reads, *step.writes))
        return {buffer.id: buffer for buffer in sorted(used, key=lambda buffer: buffer.nbytes)}

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))

    @cached_property
    def offsets(self) -> dict[int, int]:
        """Each temporary's byte offset in the workspace, by id. Those that are never alive together share room."""
        last_use = {t.id: index for index, step in enumerate(self.steps) for t in _buffers(*step.reads, *step.writes)}
        offsets: dict[int, int] = {}
        alive: list[Tensor] = []
        for index, step in enumerate(self.steps):
            alive = [tensor for tensor in alive if last_use[tensor.id] >= index]
            for tensor in _buffers(*step.writes):
                if tensor.is_virtual and tensor.id not in offsets and tensor.id not in self.held:
                    offsets[tensor.id] = _first_gap(sorted((offsets[t.id], t.nbytes) for t in alive), tensor.nbytes)
                    alive.append(tensor)
        return offsets

    @cached_property
    def workspace_size(self) -> int:
        return max((offset + self.tensors[uid].nbytes for uid, offset in self.offsets.items()), default=0)

    @property
    def transform_memory(self) -> int:
        """The most bytes that any FFT step takes from torch's allocator, outside the workspace."""
        return max((step.allocated_bytes for step in self.steps if isinstance(step, Transform)), default=0)

    def at(self, batch: int) -> "Program":
        """The program of a bucket, for one of its batch sizes."""
        return Program(steps_at(self.steps, batch), self.held)

    def hoist(self, constants: Collection[int]) -> tuple["Program", "Program"]:
        """Split into the steps that depend on these tensors alone, and not on the batch size, and the rest."""
        known = set(constants)
        once, rest = [], []
        # A concatenation has several writers, and so has a buffer that is filled in chunks.
        writers = Counter(buffer.id for step in self.steps for buffer in _buffers(*step.writes))
        for step in self.steps:
            reads, writes = _buffers(*step.reads), _buffers(*step.writes)
            is_settled = all(buffer.id in known for buffer in reads) and (reads or constants)
            is_own = all(buffer.is_virtual and writers[buffer.id] == 1 for buffer in writes)
            if is_settled and is_own and not any(isinstance(buffer.nbytes, Size) for buffer in writes):
                known.update(buffer.id for buffer in writes)
                once.append(step)
            else:
                rest.append(step)
        held = frozenset(t.id for step in rest for t in _buffers(*step.reads) if t.is_virtual and t.id in known)
        return Program(tuple(once), held | self.held), Program(tuple(rest), held)


def _buffers(*tensors: Tensor) -> list[Tensor]:
    return [tensor.storage for tensor in tensors]


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    """The lowest aligned offset at which `size` bytes fit among sorted (offset, size) pairs."""
    offset = 0
    for start, length in taken:
        if offset + size <= start:
            break
        offset = -(-(start + length) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return offset
