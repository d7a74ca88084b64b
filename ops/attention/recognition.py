"""Find attention that is spelled as a matmul, pointwise work, a softmax and a matmul, and make it one operation.

The pointwise work becomes the score function, with every rounding that it declares. So nothing changes but that a
weight is rounded to v's type before the division by its row's total, and not after it.
"""

import contextlib
import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, replace

from ...layouts import DataType, Layout
from ...layouts.errors import Error, NotSupportedError
from ..ir.formula import Formula
from ..ir.graph import Graph
from ..ir.operation import Operation, OperationType
from ..ir.pointwise import Pointwise, broadcast_shape
from ..ir.pointwise_modes import PointwiseMode
from ..ir.tensor import Scratch, Tensor
from ..ir.view import View
from ..matmul.operation import MatMul
from ..passes.stand_in import follows_batch
from ..reduction.softmax import SoftmaxForward
from ..shape.reshape import Reshape, ReshapeMode
from ..shape.views import Expand
from .operations import SpelledOutAttention
from .score_function import steps_of

_LARGEST_HEAD = 512  # beyond it, the kernels make the scores again for so many parts of v that storing them is better
_MOST_SCORE_BYTES = 32


def recognize_attention(graph: Graph) -> Graph:
    """The same graph, if it has no such attention."""
    softmaxes = [operation for operation in graph.operations if isinstance(operation, SoftmaxForward)]
    if not softmaxes:
        return graph
    finder, replaced = _Finder(graph), dict[int, list[Operation]]()
    for softmax in softmaxes:
        if (pattern := finder.around(softmax)) and pattern.first.c.id not in replaced:
            with contextlib.suppress(Error):  # types, sizes or layouts that attention does not take
                replaced[pattern.second.c.id] = _Fusion(pattern, finder.scratch).operations()
    if not replaced:
        return graph
    operations = (new for old in graph.operations for new in replaced.get(old.output_tensor.id, [old]))
    return Graph(tuple(operations)).pruned(graph.outputs)


@dataclass(frozen=True)
class _Pattern:
    """The operations of one attention. Nothing else reads what passes among them."""

    first: MatMul
    changes: list[Operation]
    """From the first product to the softmax, in order."""
    softmax: SoftmaxForward
    second: MatMul


class _Finder:
    """Looks for the pattern around each softmax of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.scratch = graph, Scratch(min(0, *graph.tensors) - 1)
        self.positions = {uid: position for position, uid in enumerate(graph.writers)}
        self.readers: dict[int, list[Operation]] = defaultdict(list)
        for operation in graph.operations:
            for tensor in operation.inputs:
                self.readers[tensor.id].append(operation)

    def around(self, softmax: SoftmaxForward) -> _Pattern | None:
        shape = softmax.x.shape
        if softmax.desc.log or len(shape) < 2 or softmax.desc.axis % len(shape) != len(shape) - 1:
            return None
        if any(map(follows_batch, shape[-2:])):  # attention takes the batch size at run time only along its first axis
            return None
        second, members = self._product_after(softmax), self._private_work_before(softmax)
        first = next((operation for operation in members if isinstance(operation, MatMul)), None)
        if first is None or second is None or max(first.a.shape[-1], second.b.shape[-1]) > _LARGEST_HEAD:
            return None
        if softmax.desc.compute_type.size > second.operand_type.register_type.size:
            return None
        return _Pattern(first, [operation for operation in members if operation is not first], softmax, second)

    def _product_after(self, softmax: SoftmaxForward) -> MatMul | None:
        """The matmul that is the weights' only use, if they reach it with no rounding but to its operands' type."""
        weights, types = softmax.y, set[DataType]()
        while weights.is_virtual and len(self.readers[weights.id]) == 1:
            (reader,) = self.readers[weights.id]
            types.add(weights.data_type)
            if not (_are_alike(reader.inputs[0], softmax.x) and reader.inputs[0].id == weights.id):
                return None
            if isinstance(reader, MatMul):
                operands, keeps_batch = reader.operand_type, reader.c.shape[:-2] == reader.a.shape[:-2]
                rounds_once = all(own is operands or (own.is_float and own.size > operands.size) for own in types)
                return reader if keeps_batch and rounds_once else None
            if isinstance(reader, Pointwise) and reader.is_copy:
                types.add(reader.compute_type)
            elif not _regroups(reader):
                return None
            weights = reader.output_tensor
        return None

    def _private_work_before(self, softmax: SoftmaxForward) -> list[Operation]:
        """In order, what serves this softmax alone and can run on a tile of its scores. At most one is a matmul."""
        found: list[Operation] = [softmax]
        pending, seen = [(-self.positions.get(softmax.x.id, 0), softmax.x.id)], set[int]()
        while pending:
            _, uid = heapq.heappop(pending)  # the latest first, so that all its readers have been judged
            writer, readers = self.graph.writers.get(uid), self.readers[uid]
            if uid in seen or writer is None or not all(any(x is member for member in found) for x in readers):
                continue
            seen.add(uid)
            views = [
                tensor for operation in (writer, *readers) for tensor in operation.ports.values() if tensor.id == uid
            ]
            if not all(view.is_virtual and _are_alike(view, softmax.x) for view in views):
                continue
            if isinstance(writer, MatMul):
                if not any(isinstance(member, MatMul) for member in found):
                    found.append(writer)
            elif _regroups(writer) or (isinstance(writer, Pointwise) and _counts_no_batch(writer)):
                found.append(writer)
                for tensor in writer.inputs:
                    heapq.heappush(pending, (-self.positions.get(tensor.id, 0), tensor.id))
        return found[:0:-1]


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether they are as many matrices of the same size."""
    return a.shape[-2:] == b.shape[-2:] and a.packed_element_count == b.packed_element_count


def _counts_no_batch(operation: Pointwise) -> bool:
    return operation.desc.mode is not PointwiseMode.GEN_INDEX or operation.desc.axis >= len(operation.y.shape) - 2


def _regroups(operation: Operation) -> bool:
    """Whether it keeps each matrix and their order, and changes at most the axes that count them."""
    if not isinstance(operation, Reshape | Expand) or not _are_alike(operation.x, operation.y):
        return False
    x, y = (tensor.layout.merge([range(len(tensor.shape))]) for tensor in (operation.x, operation.y))
    return isinstance(operation, Expand) or operation.reshape_mode is ReshapeMode.LOGICAL or x == y


@dataclass(frozen=True)
class _Matrices(View):
    """y holds the matrices of x, or their transposes, broadcast to the axes `batch` and then counted by y's own."""

    type = OperationType.RESHAPE

    batch: tuple[int, ...]
    transposed: bool = False

    @property
    def tag(self) -> str:
        return "Reshape"

    def of(self, x: Tensor) -> Tensor | None:
        rank = len(self.batch)
        matrix = [[rank + 1], [rank]] if self.transposed else [[rank], [rank + 1]]
        layout = x.layout.broadcast_to((*self.batch, *x.shape[-2:])).merge([range(rank), *matrix])
        try:
            for axis, extent in enumerate(self.y.shape[:-2]):
                layout = layout.split(axis, extent)
        except NotSupportedError:
            return None
        *counting, _spent, rows, columns = layout.axes  # each split has left a rest, and the last has one position
        return x.rearranged(Layout.of(*counting, rows, columns))


class _Fusion:
    """Restates one pattern with four axes, as attention takes it."""

    def __init__(self, pattern: _Pattern, scratch: Scratch) -> None:
        self.pattern, self.formula = pattern, Formula(scratch)
        *batch, queries, keys = pattern.softmax.x.shape
        self.heads = (math.prod(batch[:-1]), batch[-1]) if len(batch) > 1 else (math.prod(batch), 1)
        self.scores = scratch.tensor((*self.heads, queries, keys), pattern.first.operand_type.register_type)

    def operations(self) -> list[Operation]:
        first, second = self.pattern.first, self.pattern.second
        q = self._regrouped(first.a, first.c.shape[:-2], self.heads)
        k = self._regrouped(first.b, first.c.shape[:-2], self.heads, transposed=True)
        v = self._regrouped(second.b, second.c.shape[:-2], self.heads)
        scale, scores, changes = _without_scale(self.scores, self._changes(), self.formula.scratch)
        steps, inputs = steps_of(scores, changes)
        if sum(tensor.data_type.size for tensor in inputs if not tensor.is_by_value) > _MOST_SCORE_BYTES:
            raise NotSupportedError("the score function reads too much for a kernel to stage")
        o = second.c
        if o.shape[:-2] != self.heads:
            o = self.formula.scratch.tensor((*self.heads, *o.shape[-2:]), o.data_type)
        attention = SpelledOutAttention(q=q, k=k, v=v, scale=scale, score_function=steps, score_inputs=inputs, o=o)
        if not attention.operand_type is first.operand_type is second.operand_type:
            raise NotSupportedError("the products take their operands in other types than attention would")
        self.formula.add(attention)
        if o is not second.c:
            self.formula.add(_Matrices(o, second.c, self.heads))
        return self.formula.operations

    def _changes(self) -> list[Pointwise]:
        """What takes the products to the softmax's operand."""
        scratch, product = self.formula.scratch, self.pattern.first.c
        changes = [Pointwise.copy(self.scores, scratch.tensor(self.scores.shape, product.data_type))]
        known = {product.id: changes[0].y}
        for operation in self.pattern.changes:
            y = operation.output_tensor
            within = y.shape if isinstance(operation, Pointwise) else operation.inputs[0].shape
            operands = [known.get(x.id) or self._operand(x, within) for x in operation.inputs]
            result = scratch.tensor(broadcast_shape([x.shape for x in operands]) or (), y.data_type)
            if isinstance(operation, Pointwise):
                desc = operation.desc
                if desc.mode is PointwiseMode.GEN_INDEX:
                    desc = replace(desc, axis=desc.axis + 4 - len(y.shape))
                x, b, t = (*operands, None, None)[:3]
                assert x
                changes.append(replace(operation, desc=desc, x=x, b=b, t=t, y=result))
            else:
                changes.append(Pointwise.copy(operands[0], result))
            known[y.id] = result
        return changes

    def _operand(self, x: Tensor, within: tuple[int, ...]) -> Tensor:
        """A tensor that broadcasts to `within`, as one that broadcasts to the scores."""
        if within[:-2] == self.heads:
            return x
        if x.is_by_value:
            return replace(x, dim=(1, 1, 1, 1), stride=(1, 1, 1, 1))
        if math.prod(x.shape[:-2]) == 1:
            return self._regrouped(x, x.shape[:-2], (1, 1))
        return self._regrouped(x, within[:-2], self.heads)

    def _regrouped(self, x: Tensor, batch: tuple[int, ...], heads: tuple[int, int], transposed: bool = False) -> Tensor:
        rows, columns = x.shape[-2:]
        is_grouped = batch == heads and x.shape[0] == heads[0]  # attention shares a single head by itself
        if is_grouped and not transposed:
            return x
        shape = (*(x.shape[:2] if is_grouped else heads), *((columns, rows) if transposed else (rows, columns)))
        view = _Matrices(
            x, self.formula.scratch.tensor(shape, x.data_type), shape[:2] if is_grouped else batch, transposed
        )
        if view.of(self.formula.scratch.like(x)) is None:
            raise NotSupportedError(f"no view of {x.name} has the heads of the scores")
        self.formula.add(view)
        return view.y


def _without_scale(
    scores: Tensor, changes: list[Pointwise], scratch: Scratch
) -> tuple[Tensor | None, Tensor, list[Pointwise]]:
    """A scale, the scaled scores and the changes that are left. Kernels are faster where none is."""
    scale = None
    while changes:
        step, *later = changes
        is_exact = step.compute_type is step.y.data_type is scores.data_type and step.alpha == step.alpha2 == 1
        others = [tensor for tensor in step.inputs if tensor != scores]
        is_only_use = scores in step.inputs and not any(scores in operation.inputs for operation in later)
        if not (is_exact and is_only_use):
            break
        if not step.is_copy:
            factor = _factor(step, others[0], scratch) if len(others) == 1 else None
            if scale or not factor:
                break
            scale = factor
        scores, changes = step.y, later
    return scale, scores, changes


def _factor(step: Pointwise, operand: Tensor, scratch: Scratch) -> Tensor | None:
    """The one number that a step multiplies by, if that is what it does with this operand."""
    if operand.packed_element_count > 1 or not operand.data_type.is_float:
        return None
    if step.desc.mode is PointwiseMode.MUL:
        return operand
    if (
        step.desc.mode is PointwiseMode.DIV
        and operand is step.b
        and operand.const_value
        and operand.data_type.size >= 4
    ):
        return replace(operand, id=scratch.new_id(), const_value=1 / operand.const_value)
    return None
