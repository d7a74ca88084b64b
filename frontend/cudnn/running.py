"""Run a plan with cuDNN's loose binding, in which only a buffer's address counts."""

import contextlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...layouts.dtypes import convert
from ...layouts.errors import ExecutionError, NotSupportedError
from ...ops.ir.tensor import VECTOR_BYTES, Tensor
from ...ops.runtime.executor import CudaExecutor, torch_stream
from ...ops.runtime.torch_private import current_raw_stream
from ..execution.aliasing import AliasRules
from ..execution.binding import Checked, run_through_copies
from ..execution.guard_cache import GuardCache, picker
from ..execution.plan import ExecutionPlan
from .buffers import array_of, memory_at, number_reader, reach_of, room_of
from .errors import as_cudnn_errors
from .handles import state_of

_MOST_REMEMBERED = 256
_UNKNOWN_BYTES = 2**40  # stands for the size of a ragged tensor at a raw address
_data_ptr = torch.Tensor.data_ptr


class Runner:
    """One plan, and what earlier calls have shown: the order of their keys, their arrays and their addresses."""

    def __init__(self, plan: ExecutionPlan, uids: Mapping[int, int], uid_of: Callable[[Any], int | None]) -> None:
        """`uids` has the uid for each descriptor's id, and `uid_of` gives it for a key of the caller's."""
        self.plan, self._uid_of, self._device = plan, uid_of, plan.handle.device
        graph, executor = plan.engine_config.graph, plan.executor
        self._buffers = [graph.tensors[uid] for uid in executor.buffer_ids if uid in graph.tensors]
        self._scalars = [graph.tensors[uid] for uid in executor.scalar_ids if uid in graph.tensors]
        self._uids, self._written = uids, graph.writers.keys()
        self._workspace_size = plan.workspace_size
        self._on_device = len(self._buffers) + bool(self._workspace_size)
        """A call's values are the buffers, any workspace, and then the scalars. This counts the first two."""
        self._readers = list(enumerate((number_reader(t.data_type) for t in self._scalars), self._on_device))
        self._sized = [position for position, tensor in enumerate(self._buffers) if not tensor.is_ragged]
        self._aliases = AliasRules(plan.engine_config, [self._buffers[n] for n in self._sized], reads_come_first=True)
        self._launch_at = (
            executor.launch_at if isinstance(executor, CudaExecutor) and executor.takes_addresses else None
        )
        self._index = self._device.index if self._device.type == "cuda" else None
        self._pickers: dict[tuple[Any, ...], Callable[[Sequence[Any]], tuple[Any, ...]]] = {}
        self._guards: GuardCache[bool] = GuardCache()
        self._raw: set[tuple[int, ...]] = set()
        """The values of calls that gave nothing but addresses."""
        self._direct: set[tuple[int, ...]] = set()
        """The addresses that the kernels are known to take as they are."""

    def run(self, data: Mapping[Any, Any], workspace: Any, handle: int | None) -> None:
        """Queue the work on the handle's stream, or else on torch's current one. Every check comes first."""
        if handle is None:
            stream = 0 if self._index is None else current_raw_stream(self._index)
        else:
            state = state_of(handle)
            if state.device != self._device:
                raise RuntimeError(f"the handle is for {state.device}, expected the graph's {self._device}")
            stream = state.stream
        if workspace is None and self._workspace_size:
            with self._on(stream):
                workspace = self.plan.executor.new_workspace()
        pick = self._pickers.get(tuple(data)) or self._new_picker(tuple(data))
        values = pick((*data.values(), workspace))
        if type(values[0]) is int and values in self._raw:
            addresses = values
        elif self._guards.get(values):
            addresses = tuple(map(_data_ptr, values))
        else:
            values = self._checked(values)
            addresses = tuple([value if type(value) is int else _data_ptr(value) for value in values])
        scalars = []
        for position, read in self._readers:  # a comprehension would cost each call a function's frame
            scalars.append(read(addresses[position]))
        addresses = addresses[: self._on_device]
        if self._launch_at and addresses in self._direct:
            try:
                return self._launch_at(addresses, scalars, stream)
            except ExecutionError:
                with as_cudnn_errors():
                    raise
        with as_cudnn_errors():
            return self._run_anew(values, addresses, scalars, stream)

    def _new_picker(self, keys: tuple[Any, ...]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """The function that takes a call's values from those of these keys, which the workspace follows."""
        with as_cudnn_errors():
            self.plan.handle.require_device("executing a graph")
        positions = {self._uid_of(key): position for position, key in enumerate(keys)}

        def position_of(tensor: Tensor) -> int:
            if self._uids[tensor.id] not in positions:
                raise ValueError(f"{tensor.name}, whose uid is {self._uids[tensor.id]}, is not in the variant pack")
            return positions[self._uids[tensor.id]]

        workspace = [len(keys)] if self._workspace_size else []
        if len(self._pickers) == _MOST_REMEMBERED:
            self._pickers.clear()
        pick = picker([*map(position_of, self._buffers), *workspace, *map(position_of, self._scalars)])
        return self._pickers.setdefault(keys, pick)

    def _checked(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Each value as an address or a torch tensor. An array must be on the right device, and large enough."""
        if all(type(value) is int and value for value in values):
            _remember(self._raw, tuple(values))
            return tuple(values)
        found, may_be_remembered = [], True
        workspace = [None] if self._workspace_size else []
        for tensor, value in zip((*self._buffers, *workspace, *self._scalars), values, strict=True):
            name = tensor.name if tensor else "the workspace"
            needed = self._workspace_size if tensor is None else 0 if tensor.is_ragged else tensor.nbytes
            checked = self._checked_value(tensor, value, name)
            if isinstance(checked, torch.Tensor) and reach_of(checked) < needed:
                may_be_remembered = False  # its shape does not show that it is large enough
                if room_of(checked) < needed:
                    raise ValueError(f"the buffer of {name} has {room_of(checked)} bytes, expected {needed} or more")
            if not (checked if isinstance(checked, int) else checked.data_ptr()):
                raise ValueError(f"the buffer of {name} has no memory: its address is 0")
            may_be_remembered &= checked is value
            found.append(checked)
        if may_be_remembered:
            self._guards.put(values, True)
        return tuple(found)

    def _checked_value(self, tensor: Tensor | None, value: Any, name: str) -> int | torch.Tensor:
        if isinstance(value, numbers.Integral):
            return int(value)
        if tensor and tensor.is_by_value and isinstance(value, numbers.Real):
            return convert(torch.tensor(float(value), dtype=torch.float64), tensor.data_type)
        array = array_of(value, f"the buffer of {name}", written=tensor is None or tensor.id in self._written)
        if tensor and tensor.is_by_value:
            return array.cpu()
        if array.device != self._device and not (array.is_cpu and array.is_pinned()):
            raise ValueError(f"the buffer of {name} is on {array.device}, expected the graph's {self._device}")
        return array

    def _run_anew(
        self, values: Sequence[Any], addresses: tuple[int, ...], scalars: Sequence[float], stream: int
    ) -> None:
        """For addresses that are new, or that the kernels cannot use as they are."""
        copied = {self._sized[n] for n in self._aliases.check([addresses[n] for n in self._sized])}
        for position, tensor in enumerate(self._buffers):
            if addresses[position] % (tensor.alignment or VECTOR_BYTES):
                if tensor.is_ragged:
                    raise NotSupportedError(f"{tensor.name} is ragged, and its address is not aligned as it declares")
                copied.add(position)
        is_workspace_aligned = not (self._workspace_size and addresses[-1] % VECTOR_BYTES)
        if self._launch_at and not copied and is_workspace_aligned:
            _remember(self._direct, addresses)
            return self._launch_at(addresses, scalars, stream)
        buffers = tuple(map(self._memory_of, self._buffers, values, addresses))
        workspace = None
        if self._workspace_size and is_workspace_aligned:
            workspace = memory_at(addresses[-1], self._workspace_size, torch.uint8, self._device)
        call = Checked(buffers, addresses, scalars, sorted(copied))
        with self._on(stream):
            return run_through_copies(self.plan.executor, self._buffers, self._written, call, workspace)

    def _memory_of(self, tensor: Tensor, value: int | torch.Tensor, address: int) -> torch.Tensor:
        nbytes = tensor.nbytes
        if tensor.is_ragged:
            nbytes = _UNKNOWN_BYTES if isinstance(value, int) else room_of(value)
        return memory_at(address, nbytes, tensor.data_type.dtype, self._device)

    def _on(self, stream: int) -> contextlib.AbstractContextManager[object]:
        """Makes a raw stream torch's current one."""
        if self._index is None or stream == current_raw_stream(self._index):
            return contextlib.nullcontext()
        return torch.cuda.stream(torch_stream(stream, self._device))


def _remember(known: set[tuple[int, ...]], addresses: tuple[int, ...]) -> None:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known.add(addresses)
