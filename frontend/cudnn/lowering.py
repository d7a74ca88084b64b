"""From a graph's nodes to tridnn's operations, with cuDNN's rules for what a program has left unset."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ...layouts import DataType, Layout, fields
from ...layouts.algebra import packed_strides
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.ir.graph import Graph
from ...ops.ir.tensor import VECTOR_BYTES, Tensor, TensorReordering
from ..symbolic.recorder import Recorder
from . import bit_masks
from .enums import data_type, tensor_reordering
from .nodes import Node, ScoreMod
from .tensors import Attributes, tensor

Strides = Callable[[Sequence[int]], Sequence[int]]
"""A rule that gives a tensor's strides from its dim."""


def row_major(dim: Sequence[int]) -> Sequence[int]:
    return packed_strides(dim)


def channels_last(dim: Sequence[int]) -> Sequence[int]:
    return packed_strides(dim, (0, *range(2, len(dim)), 1)[: len(dim)])


def ordered_like(stride: Sequence[int]) -> Strides:
    """Packed, in the order of these strides. Of two equal ones the earlier is faster. Further axes are slowest."""
    fastest_first = sorted(range(len(stride)), key=stride.__getitem__)
    return lambda dim: packed_strides(dim, [*fastest_first, *range(len(stride), len(dim))][: len(dim)][::-1])


class Types(NamedTuple):
    """A graph's types for the tensors and operations that have none of their own."""

    io: data_type
    intermediate: data_type
    compute: data_type


class Lowering(Recorder):
    """One pass over a graph's nodes. It changes none of their tensors."""

    def __init__(
        self,
        types: Types,
        given: Mapping[tensor, Attributes] | None = None,
        packed: Collection[tensor] = (),
        trace: Callable[[ScoreMod], None] | None = None,
    ) -> None:
        """`given` takes the place of the tensors' own attributes. The `packed` masks are bound as bits."""
        super().__init__()
        self.types, self._packed, self._trace = types, packed, trace
        self.given = dict(given or {})
        self.inferred: dict[tensor, Attributes] = {}
        """In the order in which the nodes use the tensors."""
        self.bound: dict[tensor, Tensor] = {}
        """The descriptor that each real tensor's buffer is bound to."""
        self.inferable: set[tensor] = set()
        """The virtual tensors whose dims would have been the same if the program had not set them."""
        self.is_complete = True
        """Whether every callback has been traced."""
        self._described: dict[tensor, Tensor] = {}
        self._untyped: list[str] = []
        self._written_masks: list[tensor] = []

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.node = node
            try:
                node.lower(self, **node.arguments)
            except (BadParamError, NotSupportedError, ValueError) as error:
                raise type(error)(f"{node.method} {node.name!r}: {error}") from None

    def graph(self) -> Graph:
        """The operations that the outputs depend on."""
        if self._untyped:
            raise ValueError(f"{self._untyped[0]} has no data type, and the graph has no io_data_type")
        while self._written_masks:
            mask = self._written_masks.pop()
            bit_masks.pack(self, self._described[mask], self.bound[mask])
        recorded = self.recorded()
        if not recorded.outputs:
            raise ValueError("the graph has no output; call set_output(True) on each result that it should store")
        return Graph.of(recorded.pruned(recorded.outputs).operations, may_leave_unread=True)

    def chosen_compute_type(self, own: data_type) -> data_type:
        """An operation's own, or else the graph's."""
        return self.types.compute if own is data_type.NOT_SET else own

    def compute_type(self, own: data_type) -> DataType:
        """An operation's. Without one of its own or of the graph's, it is FLOAT."""
        chosen = self.chosen_compute_type(own)
        if chosen is data_type.NOT_SET:
            return DataType.FLOAT
        return DataType.for_compute(_own_type(chosen, "the compute type"), "the compute type")

    def read(self, operand: tensor, rank: int | None = None, may_be_ragged: bool = False) -> Tensor:
        """An operand's descriptor. With a `rank`, a scalar takes that rank, and any other gets leading axes."""
        if operand not in self._described:
            attributes = self._given(operand)
            if attributes.is_virtual and not attributes.is_pass_by_value:
                raise ValueError(f"it reads the virtual {self._label(operand)}, which no earlier operation writes")
            ones = (1,) * (rank or 1)
            if attributes.constant is not None:
                attributes = attributes._replace(dim=ones, stride=ones)
            self._describe(operand, attributes, ones if attributes.is_pass_by_value else (), row_major, False)
        found = self._described[operand]
        if found.is_ragged and not may_be_ragged:
            raise NotSupportedError(f"{found.name} is ragged, and only attention takes ragged tensors")
        if rank is None or rank == len(found.dim):
            return found
        if found.packed_element_count == 1 and not found.is_virtual:
            return dataclasses.replace(found, dim=(1,) * rank, stride=(1,) * rank)
        return self.unsqueeze(found, max(0, rank - len(found.dim)), 0)

    def optional(self, operand: tensor | None, rank: int | None = None) -> Tensor | None:
        return None if operand is None else self.read(operand, rank)

    def write(
        self,
        result: tensor | str,
        shape: Sequence[int],
        strides: Strides | None,
        may_be_ragged: bool = False,
        last_resort: data_type = data_type.NOT_SET,
    ) -> Tensor:
        """A result's descriptor, from the tensor or its port. An empty shape or no rule leaves that to the program.

        `last_resort` is its type if neither it nor the graph has one.
        """
        result = self.node.outputs[result] if isinstance(result, str) else result
        if result in self._described:
            raise BadParamError(f"it writes {self._label(result)}, which an earlier operation has used")
        found = self._describe(result, self._given(result), shape, strides, True, last_resort)
        if found.is_ragged and not may_be_ragged:
            raise NotSupportedError(f"{found.name} is ragged, and only attention gives ragged tensors")
        return found

    def write_if_present(self, port: str, shape: Sequence[int], strides: Strides) -> Tensor | None:
        return self.write(port, shape, strides) if port in self.node.outputs else None

    def traced(self, mod: ScoreMod, argument: Tensor) -> Tensor | None:
        """Lower a callback's nodes on this descriptor, and give their result. None if it is too early to call it."""
        self._described[mod.argument] = argument
        known = self._given(mod.argument)._replace(dim=argument.dim, stride=argument.stride)
        self.inferred[mod.argument] = known._replace(data_type=data_type[argument.data_type.name])
        if mod.nodes is None and self._trace:
            mod.argument.current = self.inferred[mod.argument]
            self._trace(mod)
        if mod.nodes is None or mod.result is None:
            self.is_complete = False
            return None
        outer = self.node
        self.run(mod.nodes)
        self.node = outer
        return self.read(mod.result, len(argument.dim))

    def attributes(self, operand: tensor) -> Attributes:
        """A tensor's, as far as they are known by now."""
        return self.inferred.get(operand) or self._given(operand)

    def _given(self, operand: tensor) -> Attributes:
        return self.given.setdefault(operand, operand.given)

    def _label(self, operand: tensor) -> str:
        """What messages call a tensor: its name, or else its place in the node at hand."""
        name = self._given(operand).name
        keyword = next((keyword for keyword, value in self.node.arguments.items() if value is operand), "operand")
        return f"tensor {name or f'{self.node.name}::{keyword}'!r}"

    def _describe(
        self,
        operand: tensor,
        given: Attributes,
        shape: Sequence[int],
        strides: Strides | None,
        is_written: bool,
        last_resort: data_type = data_type.NOT_SET,
    ) -> Tensor:
        """Fill in what is not set, and make the descriptor."""
        label, dim = self._label(operand), given.dim
        if given.is_virtual and strides and dim and dim == tuple(shape):
            self.inferable.add(operand)
        if not dim:
            dim = tuple(n // given.vector_count if a == given.vector_dimension else n for a, n in enumerate(shape))
        stride = given.stride or (tuple(strides(dim)) if strides else ())
        if not dim or not stride:
            raise ValueError(f"the {'stride' if dim else 'dim'} of {label} cannot be inferred; it must be set")
        if len(stride) != len(dim):
            raise ValueError(f"{label} has dim {list(dim)} and stride {list(stride)}, expected as many of each")
        if given.is_virtual and given.is_pass_by_value:
            raise ValueError(f"{label} is both virtual and pass-by-value, expected at most one")
        kind = given.data_type
        if kind is data_type.NOT_SET:
            kind = self.types.intermediate if given.is_virtual else self.types.io
        if kind is data_type.NOT_SET:
            kind = last_resort
        if kind is data_type.NOT_SET and not given.is_virtual:
            self._untyped.append(label)
        inferred = self.inferred[operand] = given._replace(dim=dim, stride=stride, data_type=kind)
        found = _descriptor(self.new_id(), inferred, label, is_written)
        if not found.is_virtual and found.const_value is None:
            self.bound[operand] = found
        if operand in self._packed:
            found, self.bound[operand] = bit_masks.descriptors(self, found)
            if is_written:
                self._written_masks.append(operand)
            else:
                bit_masks.unpack(self, self.bound[operand], found)
        self._described[operand] = found
        return found


def _own_type(kind: data_type, what: str) -> DataType:
    if kind.name not in DataType.__members__:
        raise NotSupportedError(f"{what} is {kind.name}; tridnn has no arithmetic for block scales or 4-bit types")
    return DataType[kind.name]


def _descriptor(uid: int, given: Attributes, label: str, is_written: bool) -> Tensor:
    """A tensor's descriptor, from attributes that are complete. Without a type it is FLOAT."""
    kind = DataType.FLOAT if given.data_type is data_type.NOT_SET else _own_type(given.data_type, label)
    dim = fields.integers(given.dim, f"{label}: dim", least=1)
    stride = fields.integers(given.stride, f"{label}: stride", least=0)
    more: dict[str, Any] = {}
    if max(given.vector_count, kind.lanes) > 1:
        axis = given.vector_dimension if given.vector_count > 1 else 1
        more |= {"vector_count": max(given.vector_count, kind.lanes), "vector_dimension": axis}
    if given.reordering_type is tensor_reordering.INT8x32:
        more["reorder_type"] = TensorReordering.INT8x32
    elif given.reordering_type is not tensor_reordering.NONE and not given.is_virtual:
        raise NotSupportedError(f"{label} is reordered as {given.reordering_type.name}; tridnn knows only INT8x32")
    if given.ragged_offset is not None:
        if given.is_virtual:
            raise NotSupportedError(f"{label} is both ragged and virtual; a ragged tensor needs a buffer")
        sample = Layout.strided(dim[1:], stride[1:]).span
        stride, more["is_ragged"] = (sample + -sample % VECTOR_BYTES, *stride[1:]), True
    elif given.is_virtual and Layout.strided(dim, stride).may_overlap:  # it has the strides of a broadcast input
        stride = packed_strides(dim, Layout.strided(dim, stride).order)
    if given.is_pass_by_value and max(dim) == 1 and not is_written:  # a CPU array may be an example of any tensor
        more |= {"is_by_value": True, "const_value": given.constant}
    if given.alignment < VECTOR_BYTES:
        more["alignment"] = fields.integer(given.alignment, f"{label}: alignment", least=1)
    lane_type = DataType.of(kind.lane_type, f"{label}: the data type")
    return Tensor(uid, dim, stride, lane_type, is_virtual=given.is_virtual, label=label, **more)
