"""Run a program on tensors that have been checked already."""

import array
import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...layouts import DataType
from ...layouts.dtypes import convert
from ..codegen.language import interpreted_value
from ..ir.tensor import VECTOR_BYTES, Tensor
from ..program.device import INTERPRETING, Backend, Device, describe_device
from ..program.launch import Argument, Immediate, Launch, Leaf, Pointer, Scalar, Table, TensorMap
from ..program.program import Program, Transform
from ..program.schedule import Schedule
from . import compiler, driver
from .evaluator import evaluate, memory_of
from .replay import FEWEST_LAUNCHES, Replays
from .torch_private import current_raw_stream

Bindings = Mapping[int, Any]
"""Per tensor id: a torch tensor that starts at the first element, or the number for a by-value tensor."""

_INTERPRETER_LOCK = threading.Lock()  # the interpreter patches Triton for the whole process


def executor_for(
    program: Program, device: torch.device, held: Bindings | None = None, given: Sequence[Tensor] | None = None
) -> "Executor":
    """The executor that suits a device. `held` binds tensors once and for all, and `given` is as in `Executor`."""
    kind = CudaExecutor if describe_device(device).backend is Backend.CUDA else HostExecutor
    return kind(program, device, held or {}, given)


def torch_stream(stream: int, device: torch.device) -> torch.cuda.Stream:
    """A raw stream as torch knows it."""
    if stream == current_raw_stream(device.index):
        return torch.cuda.current_stream(device)
    return torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)


class Executor:
    """A program that is ready to run on one device, with the tensors that it holds."""

    def __init__(
        self, program: Program, device: torch.device, held: Bindings, given: Sequence[Tensor] | None = None
    ) -> None:
        """`given` sets the order in which `launch` takes the caller's tensors, and may have some that no step uses."""
        self.program, self.device, self.held = program, device, held
        if given is None:
            given = [t for uid, t in program.tensors.items() if uid not in program.offsets and uid not in held]
        self.buffer_ids = [tensor.id for tensor in given if not tensor.is_by_value]
        self.scalar_ids = [tensor.id for tensor in given if tensor.is_by_value]

    def run(self, bindings: Bindings, workspace: torch.Tensor | None = None) -> None:
        """Run the program's steps. Without a workspace, one is taken from torch's allocator."""
        buffers = [bindings[uid] for uid in self.buffer_ids]
        scalars = [bindings[uid] for uid in self.scalar_ids]
        self.launch(buffers, tuple(map(torch.Tensor.data_ptr, buffers)), scalars, workspace)

    def launch(
        self,
        buffers: Sequence[torch.Tensor],
        addresses: tuple[int, ...],
        scalars: Sequence[float] = (),
        workspace: torch.Tensor | None = None,
    ) -> None:
        """`run`, for a caller that has its tensors in order, and has read their addresses already."""
        raise NotImplementedError

    def bound(
        self, buffers: Sequence[torch.Tensor], scalars: Sequence[float], workspace: torch.Tensor | None
    ) -> Callable[[], None]:
        """A function that runs the program on these tensors, at the least cost to the host."""
        return functools.partial(self.launch, buffers, tuple(map(torch.Tensor.data_ptr, buffers)), scalars, workspace)

    def new_workspace(self) -> torch.Tensor | None:
        size = self.program.workspace_size
        return torch.empty(size, dtype=torch.uint8, device=self.device) if size else None

    def _bindings(self, buffers: Sequence[torch.Tensor], scalars: Sequence[float]) -> Bindings:
        return dict(zip((*self.buffer_ids, *self.scalar_ids), (*buffers, *scalars), strict=True))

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

    def __init__(
        self, program: Program, device: torch.device, held: Bindings, given: Sequence[Tensor] | None = None
    ) -> None:
        super().__init__(program, device, held, given)
        self._binaries = compiler.compile_launches(program.launches, describe_device(device))
        self._tables, memory = _tables_on(program, device)
        self._owned = [*memory, *(value for value in held.values() if isinstance(value, torch.Tensor))]
        self._context = driver.context(device.index)
        self._index, self._workspace_size = device.index, program.workspace_size
        self._has_transforms = len(program.launches) < len(program.steps)
        self._streams_seen: set[int] = set()
        self._lay_out_parameters()

    def _lay_out_parameters(self) -> None:
        """Make all that calls change. A call's addresses are the caller's buffers', and then the workspace's."""
        program, held = self.program, self.held
        self._parameters = parameters = driver.Parameters(len(self.buffer_ids) + 1)
        places = {uid: (number, 0) for number, uid in enumerate(self.buffer_ids)}
        places |= {uid: (len(self.buffer_ids), offset) for uid, offset in program.offsets.items()}
        self._fixed = fixed = driver.Parameters(1)  # held tensors lie at their addresses' distance from 0

        def parameter(leaf: Leaf) -> Any:
            match leaf:
                case Table() | Schedule():
                    return driver.immediate(self._tables[leaf])
                case Immediate(value, data_type):
                    return driver.immediate(value, data_type)
                case Scalar(tensor) if tensor.id in held:
                    return driver.immediate(held[tensor.id], tensor.data_type.register_type)
                case Scalar(tensor):
                    return parameters.scalar(self.scalar_ids.index(tensor.id), tensor.data_type.register_type)
            uid = leaf.tensor.storage.id
            owner, (number, start) = (parameters, places[uid]) if uid in places else (fixed, (0, held[uid].data_ptr()))
            place = number, start + leaf.tensor.offset * leaf.tensor.data_type.size
            return owner.pointer(place, leaf if isinstance(leaf, TensorMap) else None)

        kernels = {
            launch: driver.BoundKernel(launch, binary, self._context.load(binary), parameter)
            for launch, binary in zip(program.launches, self._binaries, strict=True)
        }
        with self._context:
            fixed.set_addresses((0,))
        self._steps: list[Any] = [kernels[step] if isinstance(step, Launch) else step for step in program.steps]
        self._replays = Replays() if len(kernels) >= FEWEST_LAUNCHES and not self._has_transforms else None
        self._has_context, self._lock = self._context.test(), threading.Lock()

    def launch(
        self,
        buffers: Sequence[torch.Tensor],
        addresses: tuple[int, ...],
        scalars: Sequence[float] = (),
        workspace: torch.Tensor | None = None,
    ) -> None:
        if self._workspace_size:
            workspace = self.new_workspace() if workspace is None else workspace
            addresses += (workspace.data_ptr(),)  # type: ignore[union-attr]
        self.launch_at(addresses, scalars, current_raw_stream(self._index), buffers, workspace)

    @property
    def takes_addresses(self) -> bool:
        """Whether `launch_at` needs no torch tensors. FFT's steps do."""
        return not self._has_transforms

    def launch_at(
        self,
        addresses: tuple[int, ...],
        scalars: Sequence[float],
        stream: int,
        buffers: Sequence[torch.Tensor] = (),
        workspace: torch.Tensor | None = None,
    ) -> None:
        """`launch` on a raw stream. The addresses end with the workspace's, if the program has one."""
        if stream not in self._streams_seen:
            self._streams_seen.add(stream)
            for tensor in self._owned:  # or torch could reuse them, once the plan is dropped, under a running kernel
                tensor.record_stream(torch_stream(stream, self.device))
        with self._lock:
            if self._has_context():
                self._queue(buffers, addresses, scalars, workspace, stream)
            else:
                with self._context:
                    self._queue(buffers, addresses, scalars, workspace, stream)

    def bound(
        self, buffers: Sequence[torch.Tensor], scalars: Sequence[float], workspace: torch.Tensor | None
    ) -> Callable[[], None]:
        twin = copy.copy(self)  # with parameters of its own, which then never change
        twin._lay_out_parameters()
        return Executor.bound(twin, buffers, scalars, workspace)

    def _queue(
        self,
        buffers: Sequence[torch.Tensor],
        addresses: tuple[int, ...],
        scalars: Sequence[float],
        workspace: torch.Tensor | None,
        stream: int,
    ) -> None:
        """Replay the steps, or else run them one by one."""
        if self._replays is not None:
            key = addresses, repr(scalars) if scalars else ""  # the text tells -0.0 from 0.0
            if self._replays.replay(key, stream):
                return
        self._parameters.set_addresses(addresses)
        if scalars:
            self._parameters.set_scalars(scalars)
        for step in self._steps:
            if self._has_transforms and isinstance(step, Transform):
                self._transform(step, self._bindings(buffers, scalars), workspace)
            else:
                step.launch(stream)
        if self._replays is not None:
            self._replays.note(key, stream, self._launch_again)

    def _launch_again(self, stream: int) -> None:
        for kernel in self._steps:
            kernel.launch(stream)


class HostExecutor(Executor):
    """The executor that runs evaluations in torch, and launches in Triton's interpreter."""

    def launch(
        self,
        buffers: Sequence[torch.Tensor],
        addresses: tuple[int, ...],
        scalars: Sequence[float] = (),
        workspace: torch.Tensor | None = None,
    ) -> None:
        bindings, workspace = self._bindings(buffers, scalars), self.new_workspace() if workspace is None else workspace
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
                    return _interpreted_number(values[tensor.id], tensor.data_type.register_type)
                case Immediate(value, data_type):
                    return _interpreted_number(value, data_type)
                case Table():
                    return torch.tensor(argument.values, dtype=torch.int32, device=self.device)
            assert isinstance(argument, tuple), "only compiled kernels take tensor maps"
            return tuple(map(bind, argument))

        constants = {name: compiler.constexpr(value) for name, value in launch.constants.items()}
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):
            launch.kernel[(launch.programs,)](*map(bind, launch.arguments), **constants)


def _interpreted_number(value: float, data_type: DataType) -> Any:
    exact = torch.float64 if data_type.is_float else torch.int64
    return interpreted_value(convert(torch.tensor(value, dtype=exact), data_type))


def _tables_on(program: Program, device: torch.device) -> tuple[dict[Table | Schedule, int], list[torch.Tensor]]:
    """The address of each of a program's tables, and the memory that they lie in, which is filled by one copy."""
    leaves = (leaf for launch in program.launches for leaf in launch.leaves)
    starts: dict[Table | Schedule, int] = {}
    values = array.array("i")
    for table in dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Table | Schedule)):
        starts[table] = len(values) * values.itemsize
        values.extend(table.values)
        values.extend([0] * (-len(values) % (VECTOR_BYTES // values.itemsize)))
    if not starts:
        return {}, []
    memory = torch.frombuffer(values, dtype=torch.int32).to(device, copy=True)
    return {table: memory.data_ptr() + start for table, start in starts.items()}, [memory]
