"""Find the batch in fusion groups, so that their kernels can take its size at run time.

A graph does not say which axis is the batch. A group's is its first axis with more than one position, if the anchor
leaves that free and it is the outermost in memory. Any such reading is right for the graph in hand; a good one makes
graphs that differ only in their batch size lower to the same kernels.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...layouts import Layout
from ...layouts.errors import Error
from ..ir.buckets import bucket_of
from ..ir.operation import Operation
from ..ir.reduce import Reduce
from ..ir.size import Size, SizeFormula
from ..ir.tensor import Tensor, TensorReordering
from .group import Batched, Group, sources

_LARGEST_SPAN = 2**30  # elements. A larger tensor is near limits that the rest of its bucket might pass


def with_batches(groups: Sequence[Group], reach: int = 0) -> list[Group]:
    """The groups, each with its `batched` form if it has one. They share the first anchor's batch size if they can.

    A bucket that ends below `reach` is widened to it, or as far as the group's tensors can grow.
    """
    leading = [_leading_axis(group) for group in groups]
    anchored = [found for group, found in zip(groups, leading, strict=True) if group.anchor]
    axis, common = next(iter(anchored or leading), (0, 1))
    if common == 1 or (axis > 0 and not anchored):  # a single sample, whose next axis is no batch
        return list(groups)
    return [
        replace(group, batched=_batched(group, axis, extent, extent if extent % common else common, reach))
        for group, (axis, extent) in zip(groups, leading, strict=True)
    ]


def _leading_axis(group: Group) -> tuple[int, int]:
    """The axis that may hold the batch, and its extent, which is 1 if there is none."""
    shape, free = group.domain, range(len(group.domain))
    if group.anchor:
        ports = [*group.anchor.output_ports[:1], *group.anchor.ports]
        port = next((port for port in ports if group.anchor.free_axes(port)), ports[0])
        shape, free = group.anchor.ports[port].shape, group.anchor.free_axes(port)  # type: ignore[assignment]
    axis = next((axis for axis, extent in enumerate(shape) if extent > 1), 0)
    return (axis, shape[axis]) if axis in free else (0, 1)


def _batched(group: Group, axis: int, extent: int, batch: int, reach: int) -> Batched | None:
    """The group with a Size along one axis, where it has `extent // batch` positions for each sample."""
    if batch == 1:
        return None
    varies: dict[Tensor, bool] = {}
    for tensor, is_free in _roles(group, axis):
        has_batch = is_free and tensor.shape[axis] == extent
        if varies.setdefault(tensor, has_batch) != has_batch:
            return None
        if has_batch and not _can_grow(tensor, axis, batch):
            return None
    spans = (max(t.layout.span, t.packed_element_count) for t, has_batch in varies.items() if has_batch)
    most = (_LARGEST_SPAN - 1) // max(1, max(spans, default=1) // batch)
    largest = bucket_of(batch)[-1]
    if largest > most:
        return None
    largest = max(largest, reach if reach <= most else 2 ** (most.bit_length() - 1))

    def sized(count: int) -> int:
        return Size.of(SizeFormula(count // batch), largest)

    grown = {tensor: _grown(tensor, axis, sized) for tensor, has_batch in varies.items() if has_batch}

    def changed(operation: Operation) -> Operation:
        sums_batch = isinstance(operation, Reduce) and operation.x in grown and operation.y not in grown
        if isinstance(operation, Reduce) and sums_batch and operation.divisor % batch == 0:
            operation = replace(operation, divisor=sized(operation.divisor))
        return operation.with_tensors(lambda tensor: grown.get(tensor, tensor))

    domain = list(group.domain)
    if not group.anchor or group.anchor.output_tensor in grown:
        domain[axis] = sized(extent)
    try:
        return Batched(group.changed(changed, lambda tensor: grown.get(tensor, tensor), tuple(domain)), batch)
    except Error:  # an operand had the batch's extent by chance
        return None


def _roles(group: Group, axis: int) -> Iterator[tuple[Tensor, bool]]:
    """Each use of a tensor in a group, and whether its extent along the axis follows the batch there."""
    epilogue_is_free = True
    if anchor := group.anchor:
        epilogue_is_free = axis in anchor.free_axes(anchor.output_ports[0])
        for port, operand in anchor.ports.items():
            is_free = axis in anchor.free_axes(port)
            yield operand, is_free
            for operation in sources(group.prologue, [operand]):
                yield from ((tensor, is_free) for tensor in operation.ports.values())
    yield from ((tensor, epilogue_is_free) for operation in group.epilogue for tensor in operation.ports.values())


def _can_grow(tensor: Tensor, axis: int, batch: int) -> bool:
    """Whether a tensor can have more samples with the strides that it has."""
    (extent, stride), *inner = tensor.layout.axes[axis]
    if extent % batch or tensor.dim[axis] % batch or tensor.reorder_type is not TensorReordering.NONE:
        return False
    others = [factors for other, factors in enumerate(tensor.layout.axes) if other != axis]
    return stride == 0 or stride >= Layout.of(inner, *others).span


def _grown(tensor: Tensor, axis: int, sized: Callable[[int], int]) -> Tensor:
    dim = (*tensor.dim[:axis], sized(tensor.dim[axis]), *tensor.dim[axis + 1 :])
    if tensor.arrangement is None:
        return replace(tensor, dim=dim)
    axes = [list(factors) for factors in tensor.arrangement.axes]
    axes[axis][0] = axes[axis][0]._replace(extent=sized(axes[axis][0].extent))
    return replace(tensor, dim=dim, arrangement=Layout.of(*axes))
