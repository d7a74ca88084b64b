"""Run a program on tensors that have been checked already."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...layouts.dtypes import convert
from ..codegen.language import interpreted_value
from ..program.device import INTERPRETING, Backend, Device, describe_device
from ..program.launch import Argument, Immediate, Launch, Pointer, Scalar, Table
from ..program.program import Program, Transform
from . import compiler, driver
from .evaluator import evaluate, memory_of
from .replay import FEWEST_LAUNCHES, Replays
from .torch_private import current_raw_stream

Bindings = Mapping[int, Any]
"""Per tensor id: a torch tensor that starts at the first element, or the number for a by-value tensor."""

_INTERPRETER_LOCK = threading.Lock()  # the interpreter patches Triton for the whole process


def executor_for(program: Program, device: torch.device, held: Bindings | None = None) -> "Executor":
    """The executor that suits a device. `held` binds tensors once and for all."""
    kind = CudaExecutor if describe_device(device).backend is Backend.CUDA else HostExecutor
    return kind(program, device, held or {})


class Executor:
    """A program that is ready to run on one device, with the tensors that it holds."""

    def __init__(self, program: Program, device: torch.device, held: Bindings) -> None:
        self.program, self.device, self.held = program, device, held

    def run(self, bindings: Bindings, workspace: torch.Tensor | None = None) -> None:
        """Run the program's steps. Without a workspace, one is taken from torch's allocator."""
        if workspace is None and self.program.workspace_size:
            workspace = torch.empty(self.program.workspace_size, dtype=torch.uint8, device=self.device)
        self._run(bindings, workspace)

    def _run(self, bindings: Bindings, workspace: torch.Tensor | None) -> None:
        raise NotImplementedError

    def _storage(self, uid: int, bindings: Bindings, workspace: torch.Tensor | None) -> Any:
        """What a tensor id is bound to: a piece of the workspace, a held tensor or the caller's."""
        if uid not in self.program.offsets:
            return self.held[uid] if uid in self.held else bindings[uid]
        assert workspace is not None
        tensor, offset = self.program.tensors[uid], self.program.offsets[uid]
        return (
            workspace.detach().flatten().view(torch.uint8)[offset : offset + tensor.nbytes].view(tensor.data_type.dtype)
        )

    def _transform(self, step: Transform, bindings: Bindings, workspace: torch.Tensor | None) -> None:
        with torch.inference_mode():
            step.run(*(self._storage(tensor.id, bindings, workspace) for tensor in (step.source, step.destination)))


class CompileOnlyExecutor(Executor):
    """The executor for a GPU that is only described. It shows that the kernels compile and fit, and cannot run."""

    def __init__(self, program: Program, description: Device) -> None:
        super().__init__(program, torch.device("meta"), {})
        if not INTERPRETING:  # the interpreter's kernels cannot be compiled
            compiler.compile_launches(program.launches, description)


class CudaExecutor(Executor):
    """The executor for a GPU, which compiles and loads its kernels when it is made.

    Running binds addresses and launches on torch's current stream, or replays the launches of an earlier call.
    """

    def __init__(self, program: Program, device: torch.device, held: Bindings) -> None:
        super().__init__(program, device, held)
        binaries = compiler.compile_launches(program.launches, describe_device(device))
        leaves = (leaf for launch in program.launches for leaf in launch.leaves)
        tables = {leaf: _table_on(leaf, device) for leaf in leaves if isinstance(leaf, Table)}
        addresses = {table: tensor.data_ptr() for table, tensor in tables.items()}
        self._context = driver.context(device.index)
        kernels = {
            launch: driver.BoundKernel(launch, binary, self._context.load(binary), addresses)
            for launch, binary in zip(program.launches, binaries, strict=True)
        }
        self._steps: list[Any] = [kernels[step] if isinstance(step, Launch) else step for step in program.steps]
        self._owned = [*tables.values(), *(value for value in held.values() if isinstance(value, torch.Tensor))]
        self._held_values = _addresses(held)
        self._scalars = [uid for uid, tensor in program.tensors.items() if tensor.is_by_value]
        self._users: dict[int, list[driver.BoundKernel]] = {uid: [] for uid in program.tensors}
        for launch, kernel in kernels.items():
            for tensor in (*launch.reads, *launch.writes):
                self._users[tensor.storage.id].append(kernel)
        self._bound: dict[int, Any] = {}  # the values that the kernels' parameters hold
        can_replay = len(kernels) == len(program.steps) >= FEWEST_LAUNCHES and not self._scalars
        self._given = [uid for uid in program.tensors if uid not in program.offsets and uid not in held]
        self._replays = Replays() if can_replay else None
        self._index = device.index
        self._streams_seen: set[int] = set()
        self._lock = threading.Lock()

    def _run(self, bindings: Bindings, workspace: torch.Tensor | None) -> None:
        stream = current_raw_stream(self._index)
        if stream not in self._streams_seen:
            self._streams_seen.add(stream)
            for tensor in self._owned:  # or torch could reuse them, once the plan is dropped, under a running kernel
                tensor.record_stream(torch.cuda.current_stream(self.device))
        base = 0 if workspace is None else workspace.data_ptr()
        with self._lock, self._context:
            if self._replays is None:
                self._launch(bindings, workspace, base, stream)
                return
            addresses = base, *map(torch.Tensor.data_ptr, map(bindings.__getitem__, self._given))
            if not self._replays.replay(addresses, stream):
                self._launch(bindings, workspace, base, stream)
                self._replays.note(addresses, stream, functools.partial(self._launch, bindings, workspace, base))

    def _launch(self, bindings: Bindings, workspace: torch.Tensor | None, base: int, stream: int) -> None:
        """Run the steps one by one. `base` is the workspace's address."""
        values = _addresses(bindings)
        values.update(self._held_values)
        for uid, offset in self.program.offsets.items():
            values[uid] = base + offset
        self._bind(values)
        for step in self._steps:
            if isinstance(step, Transform):
                self._transform(step, bindings, workspace)
            else:
                step.launch(stream)

    def _bind(self, values: dict[int, Any]) -> None:
        """Update the parameters of the kernels whose tensors have moved. Scalars always count, since -0.0 == 0.0."""
        before, self._bound = self._bound, {}  # a failure leaves nothing to rely on
        if values != before or self._scalars:
            changed = [uid for uid, value in values.items() if before.get(uid) != value] + self._scalars
            for kernel in {kernel for uid in changed for kernel in self._users.get(uid, ())}:
                kernel.bind(values)
        self._bound = values


class HostExecutor(Executor):
    """The executor that runs evaluations in torch, and launches in Triton's interpreter."""

    def _run(self, bindings: Bindings, workspace: torch.Tensor | None) -> None:
        with torch.inference_mode():
            values = {uid: self._storage(uid, bindings, workspace) for uid in self.program.tensors}
            for step in self.program.steps:
                if isinstance(step, Launch):
                    self._interpret(step, values)
                elif isinstance(step, Transform):
                    self._transform(step, bindings, workspace)
                else:
                    evaluate(step.operations, step.writes, values, self.device)

    def _interpret(self, launch: Launch, values: Bindings) -> None:
        def bind(argument: Argument) -> Any:
            match argument:
                case Pointer(tensor):
                    return memory_of(tensor, values)
                case Scalar(tensor):
                    exact = torch.float64 if tensor.data_type.is_float else torch.int64
                    number = torch.tensor(values[tensor.id], dtype=exact)
                    return interpreted_value(convert(number, tensor.data_type.register_type))
                case Immediate(value):
                    return value
                case Table():
                    return _table_on(argument, self.device)
            assert isinstance(argument, tuple), "only compiled kernels take tensor maps"
            return tuple(map(bind, argument))

        constants = {name: compiler.constexpr(value) for name, value in launch.constants.items()}
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):
            launch.kernel[(launch.programs,)](*map(bind, launch.arguments), **constants)


def _addresses(bindings: Bindings) -> dict[int, Any]:
    return {uid: value if type(value) in (int, float) else value.data_ptr() for uid, value in bindings.items()}


def _table_on(table: Table, device: torch.device) -> torch.Tensor:
    return torch.tensor(table.values, dtype=torch.int32, device=device)
