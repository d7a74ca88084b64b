"""A fusion group: the operations that one engine runs together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ...layouts import Layout
from ...layouts.algebra import packed_strides
from ..ir.anchor import Anchor
from ..ir.operation import Operation
from ..ir.pointwise import Pointwise
from ..ir.reduce import Reduce
from ..ir.tensor import Tensor

Member = TypeVar("Member", bound=Operation)


class Batched(NamedTuple):
    """A group with Sizes where its extents follow the batch, and the batch size that makes it the group in hand."""

    group: "Group"
    batch: int


@dataclass(frozen=True)
class Group:
    """The operations that one engine runs together: at most one anchor, with its prologue and epilogue.

    Without an anchor, all the operations are in the epilogue.
    """

    anchor: Anchor | None
    epilogue: tuple[Pointwise | Reduce, ...]
    stored: tuple[Tensor, ...]
    """The results that go to memory: outputs of the graph, and what other groups read."""
    domain: tuple[int, ...]
    """The shape that the epilogue runs over. All its tensors broadcast to this."""
    prologue: tuple[Pointwise, ...] = ()
    """The operations that compute the anchor's operands as they are loaded."""
    batched: Batched | None = field(default=None, compare=False, repr=False)
    """It has one if its kernels take the batch size at run time."""

    @property
    def for_bucket(self) -> "Group":
        """The group that engines are given, which stands for all the batch sizes of its bucket."""
        return self.batched.group if self.batched else self

    def changed(
        self, operation: Callable[[Any], Any], tensor: Callable[[Tensor], Tensor], domain: tuple[int, ...]
    ) -> "Group":
        """The group over another domain, with what these functions make of its operations and its stored tensors."""
        epilogue, prologue = tuple(map(operation, self.epilogue)), tuple(map(operation, self.prologue))
        return Group(
            self.anchor and operation(self.anchor), epilogue, tuple(map(tensor, self.stored)), domain, prologue
        )

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (*self.prologue, self.anchor, *self.epilogue) if self.anchor else self.epilogue

    @property
    def reductions(self) -> list[Reduce]:
        return [operation for operation in self.epilogue if isinstance(operation, Reduce)]

    def anchor_as(self, kind: type[Member]) -> Member:
        """The anchor, which the caller knows to be of this class."""
        assert isinstance(self.anchor, kind)
        return self.anchor

    def prologue_of(self, operand: Tensor) -> list[Pointwise]:
        """The operations of the prologue that compute one operand, in order."""
        return sources(self.prologue, [operand])

    def prologue_inputs(self, operand: Tensor) -> list[Tensor]:
        """The tensors in memory that an operand is computed from. Without a prologue, that is the operand."""
        prologue = self.prologue_of(operand)
        made = {operation.y.view_key for operation in prologue}
        read = [operand]
        if prologue:
            read = [tensor for operation in prologue for tensor in operation.operands_read]
        return [tensor for tensor in dict.fromkeys(read) if tensor.view_key not in made and not tensor.is_by_value]

    def behind_views(self, operand: Tensor) -> Tensor:
        """The tensor in memory behind an operand whose prologue only views it, or else the operand."""
        copies = self.prologue_of(operand)
        is_view = all(copy.keeps_bits for copy in copies)
        return copies[0].x if copies and is_view and not copies[0].x.is_by_value else operand

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that the group takes from outside."""
        found: dict[tuple[int, int], Tensor] = {}

        def collect(operations: Sequence[Operation], earlier: Sequence[Operation]) -> None:
            made = {tensor.view_key for operation in (*earlier, *operations) for tensor in operation.outputs}
            for operation in operations:
                for tensor in operation.inputs:
                    if tensor.view_key not in made and tensor.const_value is None:
                        found[tensor.id, tensor.offset] = tensor

        if self.anchor:
            collect([*self.prologue, self.anchor], [])
        # The prologue's results never reach the epilogue, which computes or loads whatever it shares with them.
        collect(self.epilogue, [self.anchor] if self.anchor else [])
        return tuple(found.values())

    @property
    def epilogue_inputs(self) -> list[Tensor]:
        """The tensors that the epilogue loads from memory."""
        outside = {tensor.id for tensor in self.inputs if not tensor.is_by_value}
        return list(dict.fromkeys(t for op in self.epilogue for t in op.operands_read if t.id in outside))

    @cached_property
    def traffic(self) -> int:
        """Bytes moved, if each tensor is read or written once."""
        return sum(min(t.nbytes, t.packed_element_count * t.data_type.size) for t in (*self.inputs, *self.stored))

    @property
    def full_layouts(self) -> list[Layout]:
        """The layouts of the tensors in memory that span the whole domain, outputs first. Never empty."""
        layouts = [tensor.layout for tensor in (*self.stored, *self.inputs) if tensor.shape == self.domain]
        return layouts or [Layout.strided(self.domain, packed_strides(self.domain))]

    @property
    def narrowest_element(self) -> int:
        """The fewest bytes per element among the tensors in memory."""
        return min(tensor.data_type.size for tensor in (*self.inputs, *self.stored) if not tensor.is_by_value)

    def describe(self) -> str:
        return " + ".join(operation.tag for operation in self.operations)


def sources(operations: Sequence[Member], wanted: Iterable[Tensor]) -> list[Member]:
    """The operations, in order, that compute these tensors. The search includes a reduction, and stops there."""
    views = {tensor.view_key for tensor in wanted}
    found = []
    for operation in reversed(operations):
        if operation.output_tensor.view_key in views:
            found.append(operation)
            if not isinstance(operation, Reduce):
                views.update(tensor.view_key for tensor in operation.inputs)
    return found[::-1]
