"""Cut a graph into fusion groups.

An anchor is a primitive with a kernel of its own, such as a convolution. Its group also holds the operations that run
on its result while that is still in registers (the epilogue) and those that compute its operands as they are loaded
(the prologue). A group without an anchor holds pointwise operations, and reductions that keep the same axes.
If those make short rows, it can also reduce their columns.

Pointwise work that follows no anchor or reduction floats: it is computed inside each group that needs it, and gets a
group of its own only if it must be in memory.

Work on weights alone comes first, in groups of its own. A concatenation is only a `Join`: no group runs it, but its
parts must all be stored before its result is read.

Groups run in the order in which they were opened. An operation joins the latest group that it depends on, so no group
can ever wait for a later one.

Groups and floating work are both cut off at a fixed size. That keeps each kernel's source and parameters within what
compiles quickly, and the total work linear in the graph's size.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ...layouts import DataType
from ..ir.anchor import Anchor
from ..ir.graph import Graph
from ..ir.operation import Operation, fits
from ..ir.pointwise import Pointwise
from ..ir.pointwise_modes import PointwiseMode
from ..ir.reduce import Reduce
from ..ir.tensor import Tensor
from ..ir.view import Join
from .batching import with_batches
from .expand import primitives
from .group import Group

Member = TypeVar("Member", bound=Operation)

_LONGEST_PROLOGUE = 8  # operations; they are repeated for every tile and tap that reads the operand
_LONGEST_REPEAT = 16  # floating operations; the results of more are kept for later groups that need them
FULL_GROUP = 128  # operations, after which a group takes no more and floating work goes to memory
_AFFINE = (PointwiseMode.IDENTITY, PointwiseMode.MUL, PointwiseMode.ADD)
_LONG_COLUMN = 1024  # terms of a sum over the pixels, which then takes a launch apart from what uses it
_SHORT_ROW = 4096  # elements, for each of which a program can keep running totals
_LOOK_BACK = 4  # groups, in the search for one that can take more work


def partition(graph: Graph, as_in_first_release: bool = False) -> tuple[Group, ...]:
    """The fusion groups of a graph, in the order in which they run. Plans that tridnn 0.1.0 saved name its groups."""
    return _Partitioner(primitives(graph), as_in_first_release).groups()


@dataclass
class _Draft:
    """A fusion group that can still take operations."""

    anchor: Anchor | None
    domain: tuple[int, ...]
    kept: tuple[int, ...] | None = None
    """The shape of its reductions' results, if it has reductions and no anchor."""
    prologue: dict[int, Pointwise] = field(default_factory=dict)
    epilogue: dict[int, Pointwise | Reduce] = field(default_factory=dict)
    """The operations by the id of their result, as in `prologue`."""

    @property
    def has_room(self) -> bool:
        return len(self.epilogue) < FULL_GROUP and not (self.anchor and self.anchor.output_tensor.is_ragged)


class _Partitioner:
    """The state of one pass over a graph's primitives, which places each in a group.

    A tensor's stage is 2g while it is in the registers of group g, and 2g + 1 if g must finish first.
    """

    def __init__(self, graph: Graph, as_in_first_release: bool) -> None:
        self.graph, self.as_in_first_release = graph, as_in_first_release
        self.drafts: list[_Draft] = []
        self.home: dict[int, int] = {}  # the group that stores a tensor, if it is stored
        self.stage: dict[int, int] = {}
        self.floating: dict[int, Pointwise] = {}
        self.depends_on: dict[int, set[int]] = {}  # for a floating tensor, at least the floating work behind it
        self.widest_use = _widest_uses(graph)
        self.read_by_pointwise_alone = _read_by_pointwise_alone(graph)
        self.centres = _centres(graph)
        self.statistics: set[int] = set()  # the long sums that are broadcast back, and the work on them
        self.closed = 0  # the number of groups that take no more work

    def groups(self) -> tuple[Group, ...]:
        on_weights, rest = _split_by_weights(self.graph)
        for operation in on_weights:
            self.place(operation)
        self.close_groups(rest)
        for operation in rest:
            self.place(operation)
        for tensor in reversed(self.graph.outputs):
            self.materialize(tensor)
        return self.finish()

    def place(self, operation: Operation) -> None:
        if isinstance(operation, Pointwise):
            self.place_pointwise(operation)
        elif isinstance(operation, Reduce):
            self.place_reduction(operation)
        elif isinstance(operation, Join):
            self.place_join(operation)
        else:
            assert isinstance(operation, Anchor)
            self.place_anchor(operation)

    def close_groups(self, later: Iterable[Operation]) -> None:
        """Store what the `later` operations need of the work so far, and let none of them join it."""
        for operation in later:
            for tensor in operation.inputs:
                while tensor.id in self.floating and self.floating[tensor.id].keeps_bits:  # a view is read in place
                    tensor = self.floating[tensor.id].x
                # Only work that shares results shares a group, so that each program of a batch has little to do.
                shared = self.floating_sources([tensor], -1, {})
                related = max((self.home[uid] for uid in shared if uid in self.home), default=None)
                self.materialize(tensor, among=[] if related is None else [related])
        self.closed = len(self.drafts)
        self.stage = {uid: stage | 1 for uid, stage in self.stage.items()}

    def place_join(self, join: Join) -> None:
        for part in join.parts:
            self.materialize(part)
        self.home[join.y.id] = max(self.home[part.id] for part in join.parts)
        self.stage[join.y.id] = 2 * self.home[join.y.id] + 1

    def place_anchor(self, anchor: Anchor) -> None:
        """Open a group for an anchor. Each of its operands gets a prologue, or goes to memory."""
        draft = _Draft(anchor, anchor.output_tensor.shape)
        for port, tensor in anchor.ports.items():
            if port not in anchor.output_ports:
                prologue = self.prologue_for(tensor)
                reads_view = bool(anchor.prologue_ports) and _is_view(prologue)
                if prologue and (port in anchor.prologue_ports or reads_view):
                    draft.prologue |= prologue
                else:
                    self.materialize(tensor)
        self.drafts.append(draft)
        for position, tensor in enumerate(anchor.outputs):
            self.home[tensor.id] = len(self.drafts) - 1
            self.stage[tensor.id] = 2 * self.home[tensor.id]
            if position > 0:  # only the first output reaches the epilogue in registers
                self.stage[tensor.id] += 1

    def prologue_for(self, tensor: Tensor) -> dict[int, Pointwise]:
        """The operations that compute an operand, if they are few and none has to store its result."""
        found = {} if self.is_another_view(tensor) else self.floating_sources([tensor], len(self.drafts), {})
        read = {x.id: x for operation in found.values() for x in operation.inputs if x.id not in found}
        if self.statistics & read.keys() and sum(x.shape == tensor.shape for x in read.values()) > 1:
            return {}  # a norm's gradient, whose two tensors both of a convolution's gradients would load
        worthwhile = len(found) <= _LONGEST_PROLOGUE and all(operation.y.is_virtual for operation in found.values())
        return found if worthwhile else {}

    def place_pointwise(self, operation: Pointwise) -> None:
        """Add an operation to the group that has its latest operand in registers, or else let it float.

        Work on a norm's statistics gets a small group. Floating, it would be repeated for every pixel.
        """
        stage = max(map(self.stage_of, operation.inputs))
        if any(tensor.id in self.statistics and tensor.shape == operation.y.shape for tensor in operation.inputs):
            self.join(operation, self.group_for(operation.y.shape, stage))
            self.statistics.add(operation.y.id)
            return
        dequantizes = stage % 2 == 0 and self.dequantizes(operation)
        if stage % 2 == 0 and not dequantizes:
            draft = self.drafts[stage // 2]
            if draft.has_room and fits(operation.y.shape, draft.domain):
                self.join(operation, stage // 2)
                return
        self.floating[operation.y.id] = operation
        self.stage[operation.y.id] = stage if dequantizes else stage | 1
        behind = (self.depends_on.get(tensor.id, ()) for tensor in operation.inputs if tensor.id not in self.home)
        self.depends_on[operation.y.id] = {operation.y.id}.union(*behind)
        if len(self.depends_on[operation.y.id]) >= FULL_GROUP:
            self.materialize(operation.y)

    def dequantizes(self, operation: Pointwise) -> bool:
        """Whether it only scales or shifts an int8 result for other pointwise work.

        That floats, so that a later group loads the bytes. In the producer's group it would be stored in float32.
        """
        x, y = operation.x, operation.y
        if y.id in self.read_by_pointwise_alone and x.shape == y.shape and y.data_type.is_float:
            if operation.desc.mode in _AFFINE and all(self.stage_of(t) < 0 for t in operation.inputs[1:]):
                return x.data_type is DataType.INT8 or (x.id in self.floating and x.id not in self.home)
        return False

    def place_reduction(self, reduction: Reduce) -> None:
        """Add a reduction to the epilogue of its operand's anchor, or else to a group without one."""
        stage = self.stage_of(reduction.x)
        if stage % 2 == 0 and self.epilogue_takes(self.drafts[stage // 2], reduction):
            self.join(reduction, stage // 2)
            self.stage[reduction.y.id] = stage + 1
        elif (index := self.group_across(reduction, stage)) is not None:
            self.join(reduction, index)
            self.stage[reduction.y.id] = 2 * index + 1
        else:
            index = self.group_for(reduction.x.shape, stage, reduction.y.shape)
            self.drafts[index].kept = reduction.y.shape
            self.join(reduction, index)
            if stage >= 2 * index or not self.is_long_sum(reduction, reduction.x.layout.order[-1:]):
                return
        if self.is_broadcast_back(reduction):
            self.statistics.add(reduction.y.id)
            self.stage[reduction.y.id] |= 1

    def group_across(self, reduction: Reduce, stage: int) -> int | None:
        """A recent group that reduces short rows, if this is a long reduction of the same tensor's columns."""
        domain, order = reduction.x.shape, reduction.x.layout.order
        columns = reduction.y.packed_element_count
        if not (self.is_long_sum(reduction, order[-1:]) and 1 < columns <= _SHORT_ROW):
            return None
        rows = tuple(extent if kept == 1 else 1 for extent, kept in zip(domain, reduction.y.shape, strict=True))
        for index in reversed(range(self.closed, len(self.drafts))[-_LOOK_BACK:]):
            draft = self.drafts[index]
            if (draft.domain, draft.kept) == (domain, rows) and draft.has_room and stage <= 2 * index:
                return index
        return None

    def epilogue_takes(self, draft: _Draft, reduction: Reduce) -> bool:
        """Whether an anchor's epilogue can take a reduction, and should.

        A result that is broadcast back over its source, as in a softmax, does better in one kernel with that work.
        That does not hold for long sums over the pixels, as a batch norm's, unless they start a variance.
        """
        if not (draft.anchor and draft.anchor.bands and draft.domain == reduction.x.shape and draft.has_room):
            return False
        for band in draft.anchor.bands:
            is_reduced = [reduction.y.shape[axis] == 1 for axis in band if draft.domain[axis] > 1]
            if any(is_reduced) and not all(is_reduced):
                return False
        return self.is_long_sum(reduction, draft.anchor.bands[-1]) or not self.is_broadcast_back(reduction)

    def is_long_sum(self, reduction: Reduce, channel_axes: Sequence[int]) -> bool:
        """Whether it keeps the channels and has many terms for each, and starts no variance."""
        keeps_channels = any(reduction.y.shape[axis] > 1 for axis in channel_axes)
        is_long = math.prod(reduction.x.shape) >= _LONG_COLUMN * reduction.y.packed_element_count
        return keeps_channels and is_long and reduction.y.id not in self.centres and not self.as_in_first_release

    def is_broadcast_back(self, reduction: Reduce) -> bool:
        return self.widest_use.get(reduction.y.id, 0) >= math.prod(reduction.x.shape)

    def is_another_view(self, tensor: Tensor) -> bool:
        """Whether a result is read in another arrangement than it was written, which takes a trip through memory."""
        return tensor.id in self.stage and tensor.view_key != self.graph.tensors[tensor.id].view_key

    def stage_of(self, tensor: Tensor) -> int:
        """The stage of a tensor as it is read, or -1 for an input. Another view of a result sends it to memory."""
        if self.is_another_view(tensor):
            self.materialize(tensor)
            return 2 * self.home[tensor.id] + 1
        return self.stage.get(tensor.id, -1)

    def materialize(self, tensor: Tensor, among: Sequence[int] | None = None) -> None:
        """See that some group stores a floating tensor. `among` is as in `group_for`."""
        if tensor.id in self.floating and tensor.id not in self.home:
            operation = self.floating[tensor.id]
            self.join(operation, self.group_for(operation.y.shape, self.stage[tensor.id], among=among))

    def group_for(
        self,
        domain: tuple[int, ...],
        stage: int,
        kept: tuple[int, ...] | None = None,
        among: Sequence[int] | None = None,
    ) -> int:
        """A group that runs over `domain` and is late enough, or else a new one. `kept` is a reduction's shape.

        The groups that it looks `among` are by default the recent ones.
        """
        for index in reversed(range(self.closed, len(self.drafts))[-_LOOK_BACK:] if among is None else among):
            draft = self.drafts[index]
            takes_reductions = draft.anchor is None and draft.kept in (None, kept)
            if draft.domain == domain and draft.has_room and stage <= 2 * index and (kept is None or takes_reductions):
                return index
        self.drafts.append(_Draft(None, domain))
        return len(self.drafts) - 1

    def join(self, operation: Pointwise | Reduce, index: int) -> None:
        """Add an operation to a group, with the floating ones that it needs."""
        epilogue = self.drafts[index].epilogue
        pulled = self.floating_sources(operation.inputs, index, epilogue)
        epilogue.update({**pulled, operation.y.id: operation})
        self.home[operation.y.id] = index
        self.stage[operation.y.id] = 2 * index
        for member in pulled.values():
            if not member.y.is_virtual or len(pulled) > _LONGEST_REPEAT:
                self.home.setdefault(member.y.id, index)

    def floating_sources(self, tensors: Iterable[Tensor], index: int, present: Container[int]) -> dict[int, Pointwise]:
        """The floating operations that group `index` must run to have these tensors, beyond those `present`."""
        found: dict[int, Pointwise] = {}
        pending = list(tensors)
        while pending:
            uid = pending.pop().id
            in_memory = self.home.get(uid, index) < index
            if uid in self.floating and not (in_memory or uid in found or uid in present):
                found[uid] = self.floating[uid]
                pending += found[uid].inputs
        return found

    def finish(self) -> tuple[Group, ...]:
        """Turn the drafts into groups, settle what each stores, and drop those that store nothing."""
        position = {uid: index for index, uid in enumerate(self.graph.writers)}

        def in_order(members: Mapping[int, Member]) -> tuple[Member, ...]:
            return tuple(members[uid] for uid in sorted(members, key=position.__getitem__))

        groups = [Group(d.anchor, in_order(d.epilogue), (), d.domain, in_order(d.prologue)) for d in self.drafts]
        shared = {tensor.id for group in groups for tensor in group.inputs}
        shared |= {part.id for join in self.graph.operations if isinstance(join, Join) for part in join.parts}

        def stored(index: int) -> tuple[Tensor, ...]:
            made = (tensor for operation in groups[index].operations for tensor in operation.outputs)
            wanted = (t for t in made if self.home.get(t.id) == index and (t.id in shared or not t.is_virtual))
            return tuple(dict.fromkeys(wanted))

        complete = [replace(group, stored=stored(index)) for index, group in enumerate(groups)]
        on_weights = [group for group in complete[: self.closed] if group.stored]
        return (*on_weights, *with_batches([group for group in complete[self.closed :] if group.stored]))


def _split_by_weights(graph: Graph) -> tuple[list[Operation], list[Operation]]:
    """The operations that depend on weights and on no other input, and the rest."""
    fixed = {tensor.id for tensor in graph.inputs if tensor.is_weight}
    on_weights, rest = [], []
    for operation in graph.operations:
        variables = [tensor.id for tensor in operation.inputs if tensor.const_value is None]
        if variables and fixed.issuperset(variables) and all(tensor.is_virtual for tensor in operation.outputs):
            fixed.update(tensor.id for tensor in operation.outputs)
            on_weights.append(operation)
        else:
            rest.append(operation)
    return on_weights, rest


def _is_view(prologue: Mapping[int, Pointwise]) -> bool:
    """Whether a prologue only copies, and keeps the type."""
    return all(operation.is_copy and operation.x.data_type is operation.y.data_type for operation in prologue.values())


def _widest_uses(graph: Graph) -> dict[int, int]:
    """For each tensor, the most elements of any result that pointwise operations make from it."""
    widest: dict[int, int] = {}
    for operation in reversed(graph.operations):
        if isinstance(operation, Pointwise):
            size = max(operation.y.packed_element_count, widest.get(operation.y.id, 0))
            for tensor in operation.inputs:
                widest[tensor.id] = max(size, widest.get(tensor.id, 0))
    return widest


def _centres(graph: Graph) -> set[int]:
    """The ids of the reductions' results that are subtracted from their own terms."""
    found = set()
    for operation in graph.operations:
        if isinstance(operation, Pointwise) and operation.desc.mode is PointwiseMode.SUB and operation.b:
            centre = graph.writers.get(operation.b.id)
            if isinstance(centre, Reduce) and centre.x.id == operation.x.id:
                found.add(centre.y.id)
    return found


def _read_by_pointwise_alone(graph: Graph) -> set[int]:
    """The ids of the virtual tensors that only pointwise operations read, and in the arrangement that was written."""
    found = {uid for uid, tensor in graph.tensors.items() if tensor.is_virtual}
    for operation in graph.operations:
        for tensor in operation.inputs:
            if not isinstance(operation, Pointwise) or tensor.view_key != graph.tensors[tensor.id].view_key:
                found.discard(tensor.id)
    return found
