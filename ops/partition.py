"""Cut a graph into fusion groups.

A group is an anchor, which is any operation that is not pointwise, with the pointwise operations that run on its
result while that is still in registers. Pointwise work that follows no anchor floats: it is computed inside each group
that needs it, and gets a group of its own only if it must be in memory.

Groups run in the order in which they were opened. An operation joins the latest group that it depends on, so no group
can ever wait for a later one.
"""

from dataclasses import dataclass, field
from functools import cached_property

from .graph import Graph
from .operation import Operation
from .pointwise.operation import Pointwise
from .tensor import Tensor


@dataclass(frozen=True)
class Group:
    """Operations that one engine runs together."""

    anchor: Operation | None
    epilogue: tuple[Pointwise, ...]
    stored: tuple[Tensor, ...]
    """The results that go to memory: outputs of the graph, and what other groups read."""
    domain: tuple[int, ...]
    """The shape that the epilogue runs over. All its tensors broadcast to this."""

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (self.anchor, *self.epilogue) if self.anchor else self.epilogue

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """What the group takes from outside."""
        made = {tensor.id for operation in self.operations for tensor in operation.outputs}
        read = {t.id: t for operation in self.operations for t in operation.inputs if t.const_value is None}
        return tuple(tensor for uid, tensor in read.items() if uid not in made)

    @property
    def traffic(self) -> int:
        """Bytes moved, if each tensor is read or written once."""
        return sum(min(t.nbytes, t.packed_element_count * t.data_type.size) for t in (*self.inputs, *self.stored))

    def describe(self) -> str:
        return " + ".join(operation.tag for operation in self.operations)


def partition(graph: Graph) -> tuple[Group, ...]:
    return _Partitioner(graph).groups()


@dataclass
class _Draft:
    anchor: Operation | None
    domain: tuple[int, ...]
    epilogue: dict[int, Pointwise] = field(default_factory=dict)
    """By the id of the result."""


class _Partitioner:
    """A tensor's stage is 2g while it is in the registers of group g, and 2g + 1 if g must finish first."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.drafts: list[_Draft] = []
        self.home: dict[int, int] = {}  # the group that stores a tensor, if it is stored
        self.stage: dict[int, int] = {}
        self.floating: dict[int, Pointwise] = {}

    def groups(self) -> tuple[Group, ...]:
        for operation in self.graph.operations:
            if isinstance(operation, Pointwise):
                self.place_pointwise(operation)
            else:
                self.place_anchor(operation)
        for tensor in reversed(self.graph.outputs):
            self.materialize(tensor)
        return self.finish()

    def place_anchor(self, anchor: Operation) -> None:
        for tensor in anchor.inputs:
            self.materialize(tensor)
        index = len(self.drafts)
        self.drafts.append(_Draft(anchor, anchor.output_tensor.shape))
        for position, tensor in enumerate(anchor.outputs):
            self.home[tensor.id] = index
            self.stage[tensor.id] = 2 * index + (position > 0)

    def place_pointwise(self, operation: Pointwise) -> None:
        stage = max(self.stage_for(tensor, operation) for tensor in operation.inputs)
        if stage % 2:
            self.floating[operation.y.id] = operation
            self.stage[operation.y.id] = stage
        else:
            self.join(operation, stage // 2)

    def stage_for(self, tensor: Tensor, reader: Pointwise) -> int:
        if tensor.id not in self.stage:
            return -1
        if tensor.shape != self.graph.tensors[tensor.id].shape:  # read at another rank, so through memory
            self.materialize(tensor)
            return 2 * self.home[tensor.id] + 1
        return self.stage[tensor.id] | (tensor.shape != reader.y.shape)

    def materialize(self, tensor: Tensor) -> None:
        """See that some group stores a floating tensor."""
        if tensor.id in self.floating and tensor.id not in self.home:
            operation = self.floating[tensor.id]
            last = len(self.drafts) - 1
            if last < 0 or self.drafts[last].domain != operation.y.shape or self.stage[tensor.id] > 2 * last:
                self.drafts.append(_Draft(None, operation.y.shape))
            self.join(operation, len(self.drafts) - 1)

    def join(self, operation: Pointwise, index: int) -> None:
        """Add an operation to a group, with the floating ones that it needs."""
        epilogue = self.drafts[index].epilogue
        self.home[operation.y.id] = index
        self.stage[operation.y.id] = 2 * index
        pending = [operation]
        while pending:
            member = pending.pop()
            epilogue[member.y.id] = member
            if not member.y.is_virtual:
                self.home.setdefault(member.y.id, index)
            for tensor in member.inputs:
                in_memory = self.home.get(tensor.id, index) < index
                if tensor.id in self.floating and tensor.id not in epilogue and not in_memory:
                    pending.append(self.floating[tensor.id])

    def finish(self) -> tuple[Group, ...]:
        position = {uid: index for index, uid in enumerate(self.graph.writers)}
        bare = [
            Group(
                d.anchor, tuple(d.epilogue[uid] for uid in sorted(d.epilogue, key=position.__getitem__)), (), d.domain
            )
            for d in self.drafts
        ]
        shared = {tensor.id for group in bare for tensor in group.inputs}

        def stored(index: int) -> tuple[Tensor, ...]:
            made = (tensor for operation in bare[index].operations for tensor in operation.outputs)
            return tuple(t for t in made if self.home.get(t.id) == index and (t.id in shared or not t.is_virtual))

        return tuple(Group(g.anchor, g.epilogue, stored(index), g.domain) for index, g in enumerate(bare))
