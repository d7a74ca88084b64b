"""Which ids may share memory.

Inputs may overlap freely. An output may take an input's place only if the graph orders every read of that input before
the write, and the plan keeps that order: either in an earlier launch, or element by element within one.
"""

import functools
from collections.abc import Sequence

from ...layouts.errors import BadParamError
from ...ops.attention.operations import SpelledOutAttention
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import Tensor
from ...ops.ir.view import Concat
from ...ops.passes.group import Group
from .engine_config import EngineConfig

_FEW_OUTPUTS = 3


class AliasRules:
    """Decides which of a plan's tensors may overlap in memory."""

    def __init__(self, config: EngineConfig, tensors: Sequence[Tensor], reads_come_first: bool = False) -> None:
        """With `reads_come_first`, every operation sees an input's old values, from a copy where it must."""
        self._reads_come_first = reads_come_first
        self._graph, self._groups, self._tensors = config.graph, config.groups, tensors
        self._is_written = [tensor.id in self._graph.writers for tensor in tensors]
        self._sizes = [tensor.nbytes for tensor in tensors]
        self._outputs = [(index, tensors[index].nbytes) for index, is_it in enumerate(self._is_written) if is_it]
        fused = (group for group in self._groups if isinstance(group.anchor, SpelledOutAttention))
        self._read_late = {tensor.id for group in fused for tensor in group.inputs} - self._graph.writers.keys()
        """The inputs that the graph's own operations would have read in an earlier launch."""
        self._hazard = functools.lru_cache(maxsize=256 + 2 * len(tensors))(self._find_hazard)

    def check(self, addresses: Sequence[int]) -> list[int]:
        """Raise if an output overlaps another tensor unsafely. `addresses` follow the order of the tensors.

        Gives the inputs that are overlapped and must be read from a copy.
        """
        copied: list[int] = []
        if len(self._outputs) <= _FEW_OUTPUTS and self._outputs_are_apart(addresses):
            return copied
        sizes = self._sizes
        reach = 0  # the furthest end of any tensor so far
        earlier: list[int] = []
        for index in sorted(range(len(sizes)), key=addresses.__getitem__):
            start = addresses[index]
            if start >= reach:
                reach = start + sizes[index]
                earlier = [index]
                continue
            earlier = [other for other in earlier if start < addresses[other] + sizes[other]]
            for other in earlier:
                written, read = (index, other) if self._is_written[index] else (other, index)
                if self._is_written[written] and self._needs_copy(written, read, addresses):
                    copied.append(read)
            reach = max(reach, start + sizes[index])
            earlier.append(index)
        return copied

    def _outputs_are_apart(self, addresses: Sequence[int]) -> bool:
        """Whether each overlaps only itself. For a few, this is faster than sorting."""
        overlaps = 0
        for index, size in self._outputs:
            start = addresses[index]
            end = start + size
            for position, other_size in enumerate(self._sizes):
                if start - other_size < addresses[position] < end:
                    overlaps += 1
        return overlaps == len(self._outputs)

    def _needs_copy(self, written: int, other: int, addresses: Sequence[int]) -> bool:
        """Whether a tensor that an output overlaps must be read from a copy. Raises if that is no remedy."""
        reason = self._hazard(written, other, addresses[other] - addresses[written])
        if reason and (self._is_written[other] or not self._reads_come_first):
            names = self._tensors[written].name, self._tensors[other].name
            raise BadParamError(f"output {names[0]} shares memory with {names[1]}, {reason}")
        return bool(reason) or self._tensors[other].id in self._read_late

    def _find_hazard(self, written: int, read: int, distance: int) -> str | None:
        """Why an output may not overlap a tensor that starts `distance` bytes after it, or None if it may."""
        output, other = self._tensors[written], self._tensors[read]
        if _interleaved(output, other, distance):
            return None
        if other.id in self._graph.writers:
            is_part = self._lies_in_its_place(output, other, distance) or self._lies_in_its_place(
                other, output, -distance
            )
            return (
                None if is_part and self._reads_come_first else "which is written too; give each output its own buffer"
            )
        if self._lies_in_its_place(output, other, distance):
            return None
        before = set(map(id, self._graph.needed_for([output.id])))
        readers = [op for op in self._graph.operations if any(tensor.id == other.id for tensor in op.inputs)]
        unordered = [operation for operation in readers if id(operation) not in before]
        if unordered and not (self._reads_come_first and len(unordered) < len(readers)):
            return (
                f"and nothing in the graph says whether {unordered[0].describe()} reads it before or after the write; "
                f"to read the new values, use the id of {output.name}"
            )
        if not self._groups:
            return "and the plan is from a bundle of another release, whose order of reads and writes is not known"
        if other.id in self._read_late:
            return None
        home = next(index for index, group in enumerate(self._groups) if _stores(group, output))
        for index, group in enumerate(self._groups[home:], start=home):
            reads = any(tensor.id == other.id for tensor in group.inputs)
            if reads and not (index == home and distance == 0 and _replaces_in_place(group, output.id, other.id)):
                return (
                    f"which {group.describe()} would read while it is being overwritten; only a pointwise operand "
                    "with the output's shape, strides, element size and address can be replaced in place"
                )
        return None

    def _lies_in_its_place(self, output: Tensor, part: Tensor, distance: int) -> bool:
        """Whether an input is bound to the very place that it has in a concatenation, which then leaves it as it is."""
        concat = self._graph.writers[output.id]
        if isinstance(concat, Pointwise) and concat.keeps_bits:  # as `Symbol.output` records it
            joined, output = concat.x, concat.y
            concat = self._graph.writers.get(joined.id, concat)
            if concat.output_tensor.view_key != joined.view_key or joined.shape != output.shape:
                return False
        else:
            output = concat.output_tensor
        if not isinstance(concat, Concat) or part.data_type is not output.data_type:
            return False
        for given, picked in zip(concat.parts, concat.ranges, strict=True):
            place = output.sliced(concat.axis, picked)
            if given.id == part.id and place and place.layout == given.layout:
                if place.offset * place.data_type.size == distance:
                    return True
        return False


def _stores(group: Group, output: Tensor) -> bool:
    """Whether a group writes an output, or a part of it."""
    return any(tensor.storage.id == output.id for tensor in group.stored)


def _replaces_in_place(group: Group, written: int, read: int) -> bool:
    """Whether each element of an input is needed only by the thread that then writes that element of the output."""
    output = next((tensor for tensor in group.stored if tensor.id == written), None)
    if output is None:  # it is a concatenation
        return False
    head = group.operations[: len(group.operations) - len(group.epilogue)]
    if any(tensor.id == read for operation in head for tensor in operation.inputs):
        return False
    views = [tensor for operation in group.epilogue for tensor in operation.inputs if tensor.id == read]
    if any((v.layout, v.offset, v.data_type.size) != (output.layout, 0, output.data_type.size) for v in views):
        return False
    # Every tile loads a broadcast input, and one stores it. The others must have no use for what they loaded.
    derived = {read}
    for operation in group.epilogue:
        if any(tensor.id in derived for tensor in operation.inputs):
            derived.add(operation.y.id)
    return output.shape == group.domain or derived.intersection(tensor.id for tensor in group.stored) == {written}


def _interleaved(a: Tensor, b: Tensor, distance: int) -> bool:
    """Whether two tensors take turns in memory without touching, like two channel slices of one buffer.

    They do if, for some period, each keeps to its own stretch of every period. b starts `distance` bytes after a.
    """

    def stretch(tensor: Tensor, period: int) -> int:
        size = tensor.data_type.size
        inner = (factor for factor in tensor.layout.factors if factor.stride * size % period)
        return size * (1 + sum((extent - 1) * stride for extent, stride in inner))

    periods = {factor.stride * t.data_type.size for t in (a, b) for factor in t.layout.factors if factor.stride}
    return any(stretch(a, period) <= distance % period <= period - stretch(b, period) for period in periods)
