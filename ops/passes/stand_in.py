"""One graph for every batch size.

It is built for a batch of `STAND_IN`, a prime that no other size is a multiple of. So each extent and stride that
the prime divides follows the batch, and its value for another batch is known.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

from ...layouts.algebra import Factor
from ..ir.anchor import Anchor
from ..ir.buckets import bucket_of
from ..ir.graph import Graph
from ..ir.operation import Operation
from ..ir.reduce import Reduce, ReduceKind
from ..ir.size import Size, SizeFormula
from ..ir.tensor import Tensor
from .group import Batched, Group

STAND_IN = 8623
"""It is near no round number. Bundles hold sizes that are multiples of it, so it must stay."""


def follows_batch(size: object) -> bool:
    return type(size) is int and size != 0 and size % STAND_IN == 0


def for_batch(size: int, batch: int) -> int:
    """What a size of the stand-in's graph is for this batch."""
    return size // STAND_IN * batch if follows_batch(size) else size


def graph_for_batch(graph: Graph, batch: int) -> Graph:
    """Raises if a number that was worked out from the stand-in's sizes does not fit this batch's."""
    return Graph(tuple(operation.resized(lambda size: for_batch(size, batch)) for operation in graph.operations))


def group_for_batch(group: Group, batch: int) -> Group:
    """A group of the stand-in's graph for a batch of 2 or more. Its kernels take the size of that same batch."""
    concrete = _resized(group, batch)
    if not any(_batch_axes(tensor) for operation in group.operations for tensor in operation.ports.values()):
        return concrete
    return replace(concrete, batched=Batched(_resized(group, Size.of(SizeFormula(1), bucket_of(batch)[-1])), batch))


def _resized(group: Group, batch: int) -> Group:
    def changed(tensor: Tensor) -> Tensor:
        resized = tensor.resized(lambda size: for_batch(size, batch))
        if not tensor.offset:
            return resized
        fixed = _fixed_offset(tensor)
        return replace(resized, offset=for_batch(tensor.offset - fixed, batch) + fixed)

    domain = tuple(for_batch(extent, batch) for extent in group.domain)
    return group.changed(lambda operation: operation.with_tensors(changed), changed, domain)


def _batch_factor(buffer: Tensor) -> Factor | None:
    return next((factor for factor in buffer.layout.factors if follows_batch(factor.extent)), None)


def _fixed_offset(tensor: Tensor) -> int:
    """The part of a view's offset that does not pass over whole batches."""
    factor = _batch_factor(tensor.storage)
    return tensor.offset % (STAND_IN * factor.stride) if factor and factor.stride else tensor.offset


def obstacles(groups: Sequence[Group]) -> Iterator[str]:
    """The results, by name, of the stand-in's operations that cannot serve other batch sizes."""
    for group in groups:
        for operation in filterfalse(_serves_any_batch, group.operations):
            yield operation.output_tensor.label or group.stored[-1].name


def _serves_any_batch(operation: Operation) -> bool:
    """A sum over the samples does not, since it may come with constants that were worked out from their number."""
    tensors = operation.ports.values()
    if not all(map(_is_regular, tensors)):
        return False
    if isinstance(operation, Reduce) and operation.kind in (ReduceKind.MINIMUM, ReduceKind.MAXIMUM):
        return True
    if any(map(_batch_axes, tensors)) and not all(map(_batch_axes, operation.outputs)):
        return False
    if isinstance(operation, Anchor):
        return all({*_batch_axes(tensor)} <= {*operation.free_axes(port)} for port, tensor in operation.ports.items())
    return True


def _batch_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, extent in enumerate(tensor.shape) if follows_batch(extent)]


def _is_regular(tensor: Tensor) -> bool:
    """Whether it has each sample once, or repeats one value for all, and starts within a first sample."""
    axes, factor = _batch_axes(tensor), _batch_factor(tensor.storage)
    if len(axes) > 1 or any(follows_batch(tensor.shape[axis] // STAND_IN) for axis in axes):
        return False
    if factor is None:
        own = _batch_factor(tensor)
        return own is None or own.stride == 0
    return bool(axes) and (factor.stride == 0 or _fixed_offset(tensor) < factor.extent // STAND_IN * factor.stride)
