"""A set of operations checked to be a well-formed graph."""

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...layouts.errors import BadParamError, NotSupportedError
from .operation import Operation
from .tensor import Tensor

MAX_OPERATIONS = 20_000


@dataclass(frozen=True)
class Graph:
    """Operations in an order that computes each tensor before it is read. Ids make the edges."""

    operations: tuple[Operation, ...]

    @classmethod
    def of(cls, operations: Sequence[Operation], may_leave_unread: bool = False) -> "Graph":
        """Check and sort operations given in any order. A virtual result that none reads is a mistake by default."""
        if not operations:
            raise BadParamError("the graph has no operations, expected at least one")
        check_size(len(operations))
        _check_descriptors(operations)
        writers = _writers(operations)
        _check_virtual_tensors(operations, writers, may_leave_unread)
        return cls(tuple(_sorted(operations, writers)))

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        """One descriptor per id: its writer's, or else its first reader's."""
        found: dict[int, Tensor] = {}
        for operation in self.operations:
            for tensor in (*operation.inputs, *operation.outputs):
                found.setdefault(tensor.id, tensor)
        return found

    @cached_property
    def writers(self) -> dict[int, Operation]:
        """The operation that writes each tensor, by id."""
        return {tensor.id: operation for operation in self.operations for tensor in operation.outputs}

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that the caller supplies."""
        return tuple(t for t in self.tensors.values() if t.id not in self.writers and t.const_value is None)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        """The tensors that the caller receives."""
        return tuple(t for t in self.tensors.values() if t.id in self.writers and not t.is_virtual)

    def pruned(self, outputs: Iterable[Tensor]) -> "Graph":
        """The graph without the operations that none of these tensors depends on."""
        return Graph(self.needed_for(tensor.id for tensor in outputs))

    @property
    def tag(self) -> str:
        return "".join(f"{operation.tag}_" for operation in self.operations)

    def needed_for(self, ids: Iterable[int]) -> tuple[Operation, ...]:
        """The operations that these tensors depend on, their writers included."""
        wanted = set(ids)
        needed = []
        for operation in reversed(self.operations):
            if any(tensor.id in wanted for tensor in operation.outputs):
                wanted.update(tensor.id for tensor in operation.inputs)
                needed.append(operation)
        return tuple(reversed(needed))


def check_size(operations: int) -> None:
    if operations > MAX_OPERATIONS:
        raise NotSupportedError(f"the graph has {operations} operations, and the limit is {MAX_OPERATIONS}")


def _same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two descriptors of one id agree. They may differ in the number and strides of size-1 axes."""

    def essence(t: Tensor) -> tuple[object, ...]:
        moving = tuple(axis for axis in t.layout.axes if axis)
        alignment = None if t.is_virtual else t.alignment
        return moving, t.data_type, t.is_virtual, t.is_by_value, t.is_weight, repr(t.const_value), alignment

    return essence(a) == essence(b) and (a.shape == b.shape or len(a.shape) != len(b.shape))


def _check_descriptors(operations: Sequence[Operation]) -> None:
    first: dict[int, tuple[Tensor, Operation]] = {}
    for operation in operations:
        for tensor in operation.ports.values():
            seen, user = first.setdefault(tensor.id, (tensor, operation))
            if seen is not tensor and not _same_tensor(seen, tensor):
                raise operation.refuse(
                    f"one id has two descriptors. Here it is ({tensor.describe()}), "
                    f"but {user.tag} has ({seen.describe()})"
                )


def _writers(operations: Sequence[Operation]) -> dict[int, int]:
    """The index of the operation that writes each tensor, by id. Raises if a tensor has two writers."""
    writers: dict[int, int] = {}
    for index, operation in enumerate(operations):
        for tensor in operation.outputs:
            if tensor.id in writers:
                other = operations[writers[tensor.id]]
                raise operation.refuse(f"{tensor.name} has two writers; the other is {other.describe()}")
            writers[tensor.id] = index
    return writers


def _check_virtual_tensors(operations: Sequence[Operation], writers: dict[int, int], may_leave_unread: bool) -> None:
    read = {tensor.id for operation in operations for tensor in operation.inputs}
    for operation in operations:
        for tensor in operation.inputs:
            if tensor.is_virtual and tensor.id not in writers:
                raise operation.refuse(f"it reads virtual {tensor.name}, which no operation writes")
        for tensor in operation.outputs:
            if tensor.is_virtual and tensor.id not in read and not may_leave_unread:
                raise operation.refuse(f"it writes virtual {tensor.name}, which no operation reads")


def _sorted(operations: Sequence[Operation], writers: dict[int, int]) -> list[Operation]:
    """The operations by depth, and otherwise as given, so that sorting again changes nothing."""
    depths: dict[int, int] = {}
    sources = {
        index: [writers[tensor.id] for tensor in operation.inputs if tensor.id in writers]
        for index, operation in enumerate(operations)
    }
    try:
        for index in graphlib.TopologicalSorter(sources).static_order():
            depths[index] = 1 + max((depths[source] for source in sources[index]), default=0)
    except graphlib.CycleError as error:
        cycle = "; ".join(operations[index].describe() for index in error.args[1][1:])
        raise BadParamError(
            f"the graph has a cycle: {cycle}. To work in place, give the output its own id and bind both to one buffer"
        ) from None
    return [operations[index] for index in sorted(sources, key=depths.__getitem__)]
