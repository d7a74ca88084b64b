"""A fusion group without its ids, names and float constants, which is what its estimates depend on."""

import dataclasses
import enum
import math
from collections.abc import Hashable

from ..ir.size import Size
from ..ir.tensor import Tensor
from .group import Group


def canonical_form(group: Group) -> Hashable:
    """A key that is equal for the repeated layers of a network, and for all the batch sizes of a bucket.

    It is made of tuples, strings and numbers, so its `repr` is the same in every process.
    """
    numbers: dict[Hashable, int] = {}

    def number(name: Hashable) -> int:
        return numbers.setdefault(name, len(numbers))

    def form(value: object) -> Hashable:
        match value:
            case Tensor():
                return (number(value.id), number((value.id, value.offset)), *map(form, _traits(value)))
            case Size():
                return "size", int(value), tuple(value.formula or ())
            case tuple():
                return tuple(map(form, value))
            case enum.Enum():
                return value.name
            case float():  # the others are run-time arguments
                return repr(value) if value in (0, 1) or not math.isfinite(value) else "float"
            case int() | None:
                return value
        if dataclasses.is_dataclass(value):
            compared = (field.name for field in dataclasses.fields(value) if field.compare)
            return (type(value).__name__, *(form(getattr(value, name)) for name in compared))
        return repr(value)

    return form(group.for_bucket)


def _traits(tensor: Tensor) -> tuple[object, ...]:
    vectors = tensor.vector_count, tensor.vector_dimension, tensor.reorder_type
    roles = tensor.is_virtual, tensor.is_by_value, tensor.const_value is None, tensor.is_weight, tensor.is_ragged
    return tensor.layout.axes, tensor.data_type, tensor.is_aligned, *vectors, *roles
