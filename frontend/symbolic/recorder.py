"""The part of a `GraphBuilder` that its symbols use."""

import dataclasses
import itertools
from typing import Any

from ...ops.ir.operation import Operation
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor

_FIRST_ID = 1000  # past the characters, so that messages show these ids as numbers


class Recorder:
    """Hands out tensor ids, and records the operations that symbols add."""

    def __init__(self) -> None:
        self._ids = itertools.count(_FIRST_ID)
        self._writers: dict[int, Operation] = {}
        self._lifted: dict[tuple[int, int], dict[int, int]] = {}  # what `unsqueeze` has made: new ids by old ones

    def new_id(self) -> int:
        """An id that no other tensor of this builder has."""
        return next(self._ids)

    def add_operation(self, operation: Operation) -> None:
        """Record an operation. `Symbol`'s methods do this."""
        self._writers.update(dict.fromkeys((tensor.id for tensor in operation.outputs), operation))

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
            writer = writers[uid]
            ports: dict[str, Any] = {port: lift(operand) for port, operand in writer.ports.items()}
            self.add_operation(dataclasses.replace(writer, **ports))
        return lift(tensor)
