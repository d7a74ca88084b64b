"""The part of a `GraphBuilder` that its symbols use."""

import dataclasses
import itertools

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ...ops.ir.graph import Graph
from ...ops.ir.operation import Operation
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor
from ...ops.shape.reshape import Reshape

_FIRST_ID = 1000  # past the characters, so that messages show these ids as numbers


class Recorder:
    """Hands out tensor ids, and records the operations that symbols add."""

    def __init__(self) -> None:
        self._ids = itertools.count(_FIRST_ID)
        self._writers: dict[int, Operation] = {}
        self._lifted: dict[tuple[int, int], dict[int, int]] = {}  # what `unsqueeze` has made: new ids by old ones
        self._names: dict[int, str] = {}
        self._converted: dict[tuple[Tensor, DataType], Tensor] = {}

    def new_id(self) -> int:
        """An id that no other tensor of this builder has."""
        return next(self._ids)

    def add_operation(self, operation: Operation) -> None:
        """Record an operation. `Symbol`'s methods do this. A copy is called what its source is."""
        self._writers.update(dict.fromkeys((tensor.id for tensor in operation.outputs), operation))
        if isinstance(operation, Reshape) or (isinstance(operation, Pointwise) and operation.is_copy):
            if name := self._names.get(operation.x.id, operation.x.label):
                self._names[operation.y.id] = operation.y.label or name

    def recorded(self) -> Graph:
        """All the operations so far, in their order, and unchecked."""
        return Graph(tuple({id(operation): operation for operation in self._writers.values()}.values()))

    def converted(self, tensor: Tensor, data_type: DataType) -> Tensor:
        """`tensor` in another type. All who ask share one copy, so that it is stored once at most."""
        if (tensor, data_type) not in self._converted:
            copy = Tensor.scratch(self.new_id(), tensor.shape, data_type, tensor.layout.order)
            self.add_operation(Pointwise.copy(tensor, copy))
            self._converted[tensor, data_type] = copy
        return self._converted[tensor, data_type]

    def pointwise_since(self, first: Tensor, result: Tensor) -> list[Pointwise]:
        """In order, the pointwise operations that were recorded after `first` was made and that lead to `result`.

        Raises if `first` also reaches it in another way.
        """
        found: dict[int, Pointwise] = {}
        pending: list[tuple[Tensor, Operation | None]] = [(result, None)]  # with what is not pointwise on the way there
        seen: set[tuple[int, bool]] = set()
        while pending:
            tensor, barrier = pending.pop()
            writer = self._writers.get(tensor.id)
            if tensor.id == first.id and barrier:
                raise BadParamError(
                    f"the score function passes the scores through {barrier.tag}, which is not pointwise"
                )
            if tensor.id <= first.id or writer is None or (tensor.id, barrier is None) in seen:
                continue
            seen.add((tensor.id, barrier is None))
            if barrier is None and isinstance(writer, Pointwise) and writer.y.shape == tensor.shape:
                found[tensor.id] = writer
            else:
                barrier = barrier or writer
            pending += [(operand, barrier) for operand in writer.inputs]
        return [found[uid] for uid in sorted(found)]

    def name_tensor(self, uid: int, name: str) -> None:
        """Give a name to every descriptor of an id in the graph that is built."""
        self._names[uid] = name

    def _named(self, tensor: Tensor) -> Tensor:
        name = self._names.get(tensor.id, tensor.label)
        return tensor if name == tensor.label else dataclasses.replace(tensor, label=name)

    def unsqueeze(self, tensor: Tensor, before: int, after: int) -> Tensor:
        """`tensor` with more axes of extent 1. Pointwise results are computed anew at that rank, so they still fuse."""
        if not (before or after):
            return tensor
        lifted = self._lifted.setdefault((before, after), {})
        pending = [tensor]
        writers = {}
        while pending:
            source = pending.pop()
            writer = self._writers.get(source.id)
            is_new = source.id not in lifted and source.id not in writers
            if is_new and isinstance(writer, Pointwise) and source.is_virtual and writer.operands_read:
                writers[source.id] = writer
                pending += writer.inputs

        def lift(source: Tensor) -> Tensor:
            return dataclasses.replace(source.unsqueeze(before, after), id=lifted.get(source.id, source.id))

        for uid in sorted(writers):  # the order in which they were made
            lifted[uid] = self.new_id()
            self.add_operation(writers[uid].with_tensors(lift))
        return lift(tensor)
