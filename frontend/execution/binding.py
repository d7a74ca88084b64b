"""Check the data of an execution against the graph's descriptors, before anything is launched."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...layouts.dtypes import scalar
from ...layouts.errors import BadParamError
from ...ops.ir.tensor import VECTOR_BYTES, Tensor, tensor_name
from ...ops.ir.vector_hints import divided_dim, undivided_hint
from ...ops.runtime.executor import Executor
from ..core.arrays import as_tensor
from .aliasing import AliasRules
from .engine_config import EngineConfig
from .guard_cache import GuardCache, picker
from .variant_pack import Data

_HIGH_ADDRESS = 2**40  # past any storage offset, and below most memory, which spares most calls a question to torch
_MOST_REMEMBERED = 64
_WORKSPACE_FORM = f"the workspace must be contiguous, and start on a multiple of {VECTOR_BYTES} bytes"


def check_data(tensor: Tensor, data: torch.Tensor, device: torch.device) -> None:
    """Raise unless `data` holds `tensor`.

    Axes of extent 1 are ignored, and a contiguous 1-D tensor serves as a raw buffer.
    """
    if data.device != device:
        raise BadParamError(f"{tensor.name} is on device {data.device}, expected the handle's {device}")
    if data.dtype != tensor.data_type.dtype:
        raise BadParamError(f"{tensor.name} has dtype {data.dtype}, expected {tensor.data_type.dtype}")
    if data.layout != torch.strided or data.is_nested or data.is_neg():
        raise BadParamError(
            f"{tensor.name} is a sparse, nested or lazily negated tensor, expected plain strided memory"
        )
    address_of(data, tensor.name)
    span = tensor.layout.span
    has_gaps = span > tensor.packed_element_count
    if data.ndim == 1 and data.is_contiguous() and (data.numel() >= span if has_gaps else data.numel() == span):
        return
    given = [axis for axis in zip(data.shape, data.stride(), strict=True) if axis[0] != 1]
    expected = [axis for axis in zip(tensor.torch_shape, tensor.torch_stride, strict=True) if axis[0] != 1]
    if [extent for extent, _ in given] != [extent for extent, _ in expected]:
        hint = size_hint(tensor, data)
        raise BadParamError(f"{tensor.name} has shape {list(data.shape)}, expected {list(tensor.torch_shape)}{hint}")
    if given != expected:
        raise BadParamError(
            f"{tensor.name} has strides {list(data.stride())}, expected {list(tensor.torch_stride)}"
            + _strides_hint(tensor, data)
        )


def size_hint(tensor: Tensor, data: torch.Tensor) -> str:
    """Text for an error, if a mistake about vectors explains why `data` lacks a descriptor's shape, and else ""."""
    lanes, count = tensor.vector_count, tensor.packed_element_count
    if lanes == 1:
        return ""
    is_divided = data.ndim == 1 or data.shape == (*divided_dim(tensor), lanes)
    if is_divided and data.numel() * lanes == count:
        return undivided_hint(tensor, tensor.dim[tensor.vector_dimension])
    if data.shape == (tensor.dim[0] * lanes, *tensor.torch_shape[1:]):
        return f". Axis 0, a filter's K, is not divided by {lanes}: this data needs set_dim({list(data.shape[:-1])})"
    if data.numel() == count and data.ndim == 1:  # a flat buffer of this size is refused only for the strides' gaps
        return f". The descriptor's strides leave gaps, since they count vectors of {lanes}, not elements"
    if data.shape == tensor.shape and tensor.vector_dimension == 1:
        return f". Pack the channels into vectors with tridnn.layouts.to_vect_c(data, {lanes})"
    return ""


def _strides_hint(tensor: Tensor, data: torch.Tensor) -> str:
    """Text for an error, with the strides that would describe `data`, if it is made of whole vectors, and else ""."""
    lanes = tensor.vector_count
    if lanes == 1 or data.shape != tensor.torch_shape:
        return ""
    *outer, lane_stride = data.stride()
    if lane_stride != 1 or any(stride % lanes for stride in outer):
        return ""
    return (
        f". A vectorised descriptor's strides count vectors of {lanes}, not elements: "
        f"this data needs set_stride({[stride // lanes for stride in outer]}), not {list(tensor.stride)}"
    )


def address_of(data: torch.Tensor, name: str) -> int:
    """The address of a tensor's first element. Raises if it has no memory, on which a kernel would fault."""
    try:
        address = data.data_ptr()
    except RuntimeError:
        address = 0
    if address < _HIGH_ADDRESS and address <= data.storage_offset() * data.itemsize:
        raise BadParamError(
            f"{name} has no memory of its own: its storage was freed, or it is a stand-in such as a fake tensor or "
            "one inside a torch.func transform"
        )
    return address


def allocate(tensor: Tensor, device: torch.device) -> torch.Tensor:
    """An uninitialised torch tensor with a descriptor's shape, strides and type."""
    return torch.empty_strided(tensor.torch_shape, tensor.torch_stride, dtype=tensor.data_type.dtype, device=device)


def snapshot(tensor: Tensor, data: torch.Tensor) -> torch.Tensor:
    """A fresh, aligned copy of the memory that a tensor spans."""
    return data.detach().as_strided((tensor.layout.span,), (1,)).clone()


@dataclass(slots=True)
class Checked:
    """A call that has passed its checks, in the order of a `Binder`'s tensors."""

    buffers: tuple[torch.Tensor, ...]
    addresses: tuple[int, ...]
    scalars: Sequence[float]
    copied: Sequence[int] = ()
    """The positions of the buffers that promised no alignment and have none, or that are overwritten too early."""


def run_through_copies(
    executor: Executor,
    tensors: Sequence[Tensor],
    written: Container[int],
    call: Checked,
    workspace: torch.Tensor | None,
) -> None:
    """Run a call whose `copied` buffers the kernels cannot use where they lie. `tensors` describe the buffers."""
    buffers = list(call.buffers)
    for position in call.copied:
        buffers[position] = snapshot(tensors[position], buffers[position])
    executor.launch(buffers, tuple(map(torch.Tensor.data_ptr, buffers)), call.scalars, workspace)
    for position in call.copied:
        if (tensor := tensors[position]).id in written:
            with torch.inference_mode():
                tensor.layout.write(call.buffers[position].detach(), tensor.layout.read(buffers[position]))


class Binder:
    """The checks of one plan. Those of specs are skipped for a call like the last, and of addresses for known ones."""

    def __init__(self, config: EngineConfig, prepared: Collection[int], workspace_size: int) -> None:
        self._graph, self._device = config.graph, config.handle.device
        self._prepared, self._workspace_size = prepared, workspace_size
        self.tensors = {t.id: t for t in (*config.graph.inputs, *config.graph.outputs) if t.id not in prepared}
        self.buffers = [tensor for tensor in self.tensors.values() if not tensor.is_by_value]
        """The tensors in memory. The outputs come last."""
        self.first_output = len(self.buffers) - len(config.graph.outputs)
        self._scalars = [(t.id, t.data_type, f"by-value {t.name}") for t in self.tensors.values() if t.is_by_value]
        self._alignments = [tensor.alignment or VECTOR_BYTES for tensor in self.buffers]
        self._strictest = max(self._alignments)
        self._aliases = AliasRules(config, self.buffers)
        self._guards: GuardCache[bool] = GuardCache()
        self._pickers: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._seen: set[tuple[int, ...]] = set()

    def check(self, uids: tuple[int, ...], data: Sequence[Data], workspace: torch.Tensor | None) -> Checked:
        """Raise unless the data, which follows `uids`, and the workspace are fit for the plan."""
        pick_buffers, pick_scalars = self._pickers.get(uids) or self._new_pickers(uids, data)
        buffers = pick_buffers(data)
        has_workspace = workspace is not None and self._workspace_size > 0
        tensors: tuple[Any, ...] = (*buffers, workspace) if has_workspace else buffers
        if not self._guards.get(tensors):
            buffers = tuple(map(self._checked_buffer, self.buffers, buffers))
            if workspace is not None and has_workspace:
                self._check_workspace(workspace)
            self._guards.put(tensors, True)
            tensors = (*buffers, workspace) if has_workspace else buffers
        scalars = []
        if self._scalars:
            given = zip(pick_scalars(data), self._scalars, strict=True)
            scalars = [scalar(value, data_type, name) for value, (_, data_type, name) in given]
        addresses = tuple(map(torch.Tensor.data_ptr, tensors))
        copied = () if addresses in self._seen else self._check_addresses(tensors, addresses)
        return Checked(buffers, addresses[:-1] if has_workspace else addresses, scalars, copied)

    def _new_pickers(self, uids: tuple[int, ...], data: Sequence[Data]) -> tuple[Any, Any]:
        """The functions that take the buffers, and the numbers, from data in this order."""
        positions = {uid: position for position, (uid, _) in enumerate(zip(uids, data, strict=True))}
        if positions.keys() != self.tensors.keys():
            self._refuse_ids(positions)
        if len(self._pickers) == _MOST_REMEMBERED:
            self._pickers.clear()
        buffers, scalars = [positions[t.id] for t in self.buffers], [positions[uid] for uid, *_ in self._scalars]
        pickers = self._pickers[uids] = picker(buffers), picker(scalars)
        return pickers

    def _checked_buffer(self, tensor: Tensor, given: Data) -> torch.Tensor:
        data = as_tensor(given, tensor.name, written=tensor.id in self._graph.writers)
        check_data(tensor, data, self._device)
        return data

    def _check_addresses(self, tensors: Sequence[torch.Tensor], addresses: tuple[int, ...]) -> Sequence[int]:
        """Gives `Checked.copied`. Any workspace comes after the buffers."""
        bits, has_low_address = 0, False
        for address in addresses:
            bits |= address
            if address < _HIGH_ADDRESS:
                has_low_address = True
        if has_low_address:
            for data, tensor in zip(tensors, self.buffers, strict=False):
                address_of(data, tensor.name)
        copied = self._unaligned(addresses) if bits % self._strictest else []
        copied += self._aliases.check(addresses)
        if len(addresses) > len(self.buffers):
            self._check_workspace_address(tensors[-1], addresses)
        if not copied:
            if len(self._seen) == _MOST_REMEMBERED:
                self._seen.clear()
            self._seen.add(addresses)
        return copied

    def _unaligned(self, addresses: Sequence[int]) -> list[int]:
        found = [position for position, alignment in enumerate(self._alignments) if addresses[position] % alignment]
        for position in found:
            tensor, address = self.buffers[position], addresses[position]
            if tensor.alignment:
                raise BadParamError(
                    f"{tensor.name} has an address aligned to {address & -address} bytes, "
                    f"expected its declared alignment of {tensor.alignment}"
                )
        return found

    def _check_workspace(self, workspace: torch.Tensor) -> None:
        if workspace.device != self._device:
            raise BadParamError(f"the workspace is on device {workspace.device}, expected the handle's {self._device}")
        if workspace.layout is not torch.strided or workspace.is_nested:
            raise BadParamError("the workspace is a sparse or nested tensor, expected plain contiguous memory")
        if workspace.nbytes < self._workspace_size:
            raise BadParamError(f"the workspace has {workspace.nbytes} bytes, expected {self._workspace_size} or more")
        address_of(workspace, "the workspace")
        if not workspace.is_contiguous():
            raise BadParamError(_WORKSPACE_FORM)

    def _check_workspace_address(self, workspace: torch.Tensor, addresses: Sequence[int]) -> None:
        start = address_of(workspace, "the workspace")
        if start % VECTOR_BYTES:
            raise BadParamError(_WORKSPACE_FORM)
        for tensor, address in zip(self.buffers, addresses, strict=False):
            if address < start + self._workspace_size and start < address + tensor.nbytes:
                raise BadParamError(f"the workspace overlaps {tensor.name}, expected memory of its own")

    def _refuse_ids(self, given: Mapping[int, object]) -> None:
        """Raise an error that names each id that is missing, and each that should not be bound."""
        faults = [f"{tensor.name} is not bound" for uid, tensor in self.tensors.items() if uid not in given]
        for uid in sorted(given.keys() - self.tensors.keys()):
            if uid in self._prepared:
                reason = "the plan was prepared with it"
            elif uid in self._graph.tensors:
                reason = "it is virtual" if self._graph.tensors[uid].is_virtual else "it is a constant"
            else:
                reason = "the graph has no such id"
            known = self._graph.tensors.get(uid)
            faults.append(f"{known.name if known else tensor_name(uid)} is bound, but {reason}")
        expected = ", ".join(tensor.name for tensor in self.tensors.values())
        raise BadParamError(f"{'; '.join(faults)}. Expected exactly {expected}{self._virtual_hint(given)}")

    def _virtual_hint(self, given: Mapping[int, object]) -> str:
        """Text for an error, on the unbound tensors that one operation writes and another reads, or "" if none."""
        read = {tensor.id for operation in self._graph.operations for tensor in operation.inputs}
        names = [tensor.name for tensor in self._graph.outputs if tensor.id in read and tensor.id not in given]
        if not names:
            return ""
        return (
            f". The graph both writes and reads {', '.join(names)}; "
            "an intermediate result needs set_virtual() on its descriptor, and is then not bound"
        )
