"""Turn concatenations and views into ways of addressing memory.

The parts of a concatenation move into its buffer, so that their producers write there and their other readers read
there. A view becomes a copy from a second descriptor of its source, which fuses into each reader like any pointwise
operation. The copies that remain are those that the layouts force.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...layouts import Layout
from ...layouts.views import translated
from ..ir.anchor import Anchor
from ..ir.formula import Formula
from ..ir.graph import Graph
from ..ir.operation import Operation
from ..ir.pointwise import Pointwise
from ..ir.tensor import VECTOR_BYTES, Scratch, Tensor
from ..ir.view import Concat, Join, Padding, View


def join_zero_padding(graph: Graph) -> Graph:
    """The graph with each anchor that can supply its own zeros reading the unpadded tensor."""
    operations = []
    for operation in graph.operations:
        for tensor in operation.inputs:
            pad = graph.writers.get(tensor.id)
            if isinstance(operation, Anchor) and isinstance(pad, Padding) and pad.zeros:
                operation = operation.with_zeros_around(pad.output_tensor, pad.x, *pad.zeros)
        operations.append(operation)
    return Graph(tuple(operations))


def place_concatenations(graph: Graph, scratch: Scratch) -> Graph:
    """The graph with a `Join` for each `Concat`."""
    if not any(isinstance(operation, Concat) for operation in graph.operations):
        return graph
    return _Placer(graph, scratch).placed()


def lower_views(graph: Graph, scratch: Scratch) -> Graph:
    """The graph with a copy for each `View`. A view of a view reads the first one's source."""
    formula = Formula(scratch)
    renamings: dict[int, Pointwise] = {}  # the copies that change nothing but addresses, by the id of their result
    views: dict[int, Pointwise] = {}  # those among them that lead back to a `View`

    def add(operation: Operation, is_view: bool) -> None:
        formula.add(operation)
        if isinstance(operation, Pointwise) and _only_renames(operation) and operation.y.is_virtual:
            renamings[operation.y.id] = operation
            if is_view or operation.x.id in views:
                views[operation.y.id] = operation

    def in_place(tensor: Tensor) -> Tensor:
        """Another arrangement of a view's result would send that to memory. This reads the view's source for it."""
        if tensor.id not in views or tensor.view_key == views[tensor.id].y.view_key:
            return tensor
        *_, source = _sources(tensor, views)
        if source is tensor:
            return tensor
        add(Pointwise.copy(source, renamed := scratch.like(tensor)), is_view=True)
        return renamed

    for operation in graph.operations:
        if isinstance(operation, View):
            x = formula.in_memory(operation.x)
            found = (operation.of(source) for source in reversed(list(_sources(x, renamings))))
            if view := next(filter(None, found), None):
                add(Pointwise.copy(view, operation.y), is_view=True)
            else:
                operation.copy_from(x, formula)
        elif isinstance(operation, Anchor | Join):
            formula.add(operation)
        else:
            add(operation.with_tensors(functools.cache(in_place)) if views else operation, is_view=False)
    return Graph(tuple(formula.operations))


def _only_renames(operation: Pointwise) -> bool:
    return operation.keeps_bits and not operation.x.is_by_value


def _sources(tensor: Tensor, renamings: Mapping[int, Pointwise]) -> Iterator[Tensor]:
    """The tensor, and then the same elements in the memory of each thing that it was copied from."""
    yield tensor
    while (copy := renamings.get(tensor.id)) and tensor.offset == copy.y.offset:
        if (layout := translated(tensor.layout, copy.y.layout, copy.x.layout)) is None:
            return
        tensor = copy.x.rearranged(layout)
        yield tensor


class _Slot(NamedTuple):
    """Where a tensor lies in a concatenation."""

    whole: Tensor
    axis: int
    start: int


class _Placer:
    """It goes from the last concatenation to the first, so that an inner one or a prefix finds the outer one placed."""

    def __init__(self, graph: Graph, scratch: Scratch) -> None:
        self.graph, self.scratch = graph, scratch
        self.uses: dict[int, list[tuple[Operation, Tensor]]] = defaultdict(list)
        for operation in graph.operations:
            for tensor in operation.ports.values():
                self.uses[tensor.id].append((operation, tensor))
        copies = (op for op in graph.operations if isinstance(op, Pointwise) and _only_renames(op))
        self.renamings = {copy.y.id: copy for copy in copies if copy.y.is_virtual}
        self.moved: dict[Tensor, Tensor] = {}  # each descriptor of the tensors that have been given a place
        self.slots: dict[int, _Slot] = {}
        self.replaced: dict[int, list[Operation]] = {}  # by the id of the result

    def placed(self) -> Graph:
        for operation in reversed(self.graph.operations):
            if isinstance(operation, Concat):
                self.replaced[operation.y.id] = self.place(self.rejoined(operation))
        operations = []
        for operation in self.graph.operations:
            for member in self.replaced.get(operation.output_tensor.id, [operation]):
                operations.append(member.with_tensors(self.current))
        return Graph(tuple(operations))

    def current(self, tensor: Tensor) -> Tensor:
        return self.moved.get(tensor, tensor)

    def rejoined(self, concat: Concat) -> Concat:
        """The concatenation with a tensor in the place of its chunks, where it takes them all in their order."""
        parts: list[Tensor] = []
        source, covered, first = None, 0, 0
        for part in concat.parts:
            parts.append(part)
            view = self.graph.writers.get(part.id)
            is_view = isinstance(view, View) and view.y.view_key == part.view_key
            stretch = view.stretch_along(concat.axis) if isinstance(view, View) and is_view else None
            if not isinstance(view, View) or stretch is None:
                source = None
                continue
            if stretch.start == 0:
                source, covered, first = view.x, 0, len(parts) - 1
            if view.x != source or stretch.start != covered:
                source = None
                continue
            covered = stretch.stop
            if covered == view.x.shape[concat.axis]:
                parts[first:] = [view.x]
        return replace(concat, parts=tuple(parts), in_place_index=None)

    def place(self, concat: Concat) -> list[Operation]:
        """The operations that take a concatenation's place."""
        if pieces := self.move_onto_parts(concat):
            return [Join(tuple(pieces), concat.y)]
        self.move_into_output(concat)
        formula, whole = Formula(self.scratch), self.current(concat.y)
        if not all(whole.sliced(concat.axis, picked) for picked in concat.ranges):  # a part ends inside a vector
            whole = self.scratch.like(whole)
        for part, picked in zip(concat.parts, concat.ranges, strict=True):
            source, place = self.as_computed(part, whole.sliced(concat.axis, picked))
            if self.move(source, place):
                self.slots[source.id] = _Slot(whole, concat.axis, picked.start)
                pieces.append(source)
            else:
                piece = _temporary_in(place, place.layout, self.scratch.new_id(), f"the copy of {part.name}")
                pieces.append(formula.copy(source, piece))
        formula.add(Join(tuple(pieces), whole))
        if whole.id != concat.y.id:
            formula.copy(whole, concat.y)
        return formula.operations

    def as_computed(self, part: Tensor, place: Tensor | None) -> tuple[Tensor, Tensor]:
        """A part and its place, both in the shape that it had before any reshaping, so that its producer can fuse."""
        assert place is not None
        found = part, place
        for origin in _sources(part, self.renamings):
            written = self.graph.tensors[origin.id] if origin.is_virtual else origin
            if not origin.layout.may_overlap and (layout := translated(written.layout, origin.layout, place.layout)):
                found = written, place.rearranged(layout)
        return found

    def move_onto_parts(self, concat: Concat) -> list[Tensor]:
        """If the parts already lie side by side in a later concatenation, make y that stretch of it and return them."""
        slots = (self.slots.get(origin.id) for origin in _sources(concat.parts[0], self.renamings))
        first = next(filter(None, slots), None)
        if first is None or first.axis != concat.axis:
            return []
        positions = range(first.start, first.start + concat.y.shape[concat.axis])
        is_inside = positions.stop <= first.whole.shape[concat.axis]
        stretch = first.whole.sliced(concat.axis, positions) if is_inside else None
        if stretch is None or stretch.shape != concat.y.shape:
            return []
        pieces = []
        for part, picked in zip(concat.parts, concat.ranges, strict=True):
            if (place := stretch.sliced(concat.axis, picked)) is None:
                return []
            source, place = self.as_computed(part, place)
            if _address(self.current(source)) != _address(place):
                return []
            pieces.append(source)
        return pieces if self.move(concat.y, stretch) else []

    def move_into_output(self, concat: Concat) -> None:
        """If y is copied to an output, build it there."""
        for copy, y in self.uses[concat.y.id]:
            if isinstance(copy, Pointwise) and _only_renames(copy) and not copy.y.is_virtual:
                layout = translated(concat.y.layout, y.layout, copy.y.layout)
                place = layout and copy.y.rearranged(layout)
                if place and all(place.sliced(concat.axis, picked) for picked in concat.ranges):
                    if self.move(concat.y, place, ignored=[copy]):
                        self.replaced[copy.y.id] = [Join((concat.y,), copy.y)]
                        return

    def move(self, tensor: Tensor, place: Tensor, ignored: Container[Operation] = ()) -> bool:
        """Give a temporary the memory that `place` describes, unless one of its users would suffer."""
        is_free = tensor.is_virtual and tensor not in self.moved and tensor.id not in self.renamings
        if not is_free or tensor.data_type is not place.data_type:
            return False
        moved = {}
        for operation, view in self.uses[tensor.id]:
            layout = translated(view.layout, tensor.layout, place.layout)
            if layout is None:
                return False
            moved[view] = _temporary_in(place, layout, view.id, view.label)
            is_reader = view in operation.inputs and not isinstance(operation, Concat) and operation not in ignored
            if is_reader and not _reads_as_well(moved[view], view):
                return False
            if isinstance(operation, Anchor) and not _suits_an_anchor(moved[view], view):
                return False
        self.moved |= moved
        return True


def _address(tensor: Tensor) -> tuple[int, int, Layout]:
    return tensor.storage.id, tensor.offset, tensor.layout


def _temporary_in(place: Tensor, layout: Layout, uid: int, label: str | None) -> Tensor:
    return replace(place.rearranged(layout), id=uid, label=label, is_virtual=True)


def _reads_as_well(moved: Tensor, before: Tensor) -> bool:
    """Whether a tensor keeps the direction and the alignment of its lines of memory."""
    return moved.layout.order[-1] == before.layout.order[-1] and _has_aligned_lines(moved) >= _has_aligned_lines(before)


def _has_aligned_lines(tensor: Tensor) -> bool:
    strides = (factor.stride * tensor.data_type.size for factor in tensor.layout.factors if factor.stride > 1)
    return tensor.is_aligned and not any(stride % VECTOR_BYTES for stride in strides)


def _suits_an_anchor(moved: Tensor, before: Tensor) -> bool:
    """Anchors check their tensors' dims and vectors, and so take only what a caller could have described."""
    lanes_are_channels = moved.vector_dimension == 1 and len(moved.shape) == 4
    keeps_vectors = moved.vector_dimension in (-1, before.vector_dimension) or lanes_are_channels
    return moved.arrangement is None and keeps_vectors
