"""The containers around a model's inputs and results, apart from the tensors in them."""

import dataclasses
import enum
import functools
import numbers
from collections import defaultdict, namedtuple
from collections.abc import Hashable, Iterator, Mapping
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch

from ....layouts.errors import NotSupportedError

_VARYING = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
IMMUTABLE = (NoneType, EllipsisType, numbers.Number, str, enum.Enum, torch.dtype, torch.device)


class Slot(NamedTuple):
    """The place of a tensor, or of a number that follows from tensors."""


class Fixed(NamedTuple):
    """An immutable value. Its type tells 1 from 1.0 and True."""

    kind: type
    value: Hashable


class Container(NamedTuple):
    """A tuple, list, mapping or dataclass."""

    kind: Any
    keys: tuple[Any, ...] | None
    """The keys or field names, or None if the items have only positions."""
    items: tuple["Nest", ...]


Nest = Slot | Fixed | Container


def flatten(value: Any, name: str, leaves: list[tuple[str, Any]]) -> Nest:
    """A value's nest. What fills its slots is added to `leaves`, under names such as `inputs[0]`."""
    if isinstance(value, _VARYING):
        leaves.append((name, value))
        return Slot()
    if isinstance(value, IMMUTABLE):
        return Fixed(type(value), value)
    if isinstance(value, Mapping):
        items = tuple(flatten(item, f"{name}[{key!r}]", leaves) for key, item in value.items())
        return Container(dict if isinstance(value, defaultdict) else type(value), tuple(value), items)
    if keys := _field_names(value):
        items = tuple(flatten(getattr(value, key), f"{name}.{key}", leaves) for key in keys)
        return Container(type(value), keys, items)
    if isinstance(value, tuple | list):
        items = tuple(flatten(item, f"{name}[{index}]", leaves) for index, item in enumerate(value))
        return Container(type(value), None, items)
    raise NotSupportedError(
        f"{name} is a {type(value).__name__}, expected a tensor, a number, a string or None, "
        "or a tuple, list, dict or dataclass of them"
    )


def filled(nest: Nest, leaves: Iterator[Any]) -> Any:
    """The value that has this nest, with these leaves in its slots."""
    if isinstance(nest, Slot):
        return next(leaves)
    if isinstance(nest, Fixed):
        return nest.value
    kind, items = nest.kind, [filled(item, leaves) for item in nest.items]
    if nest.keys is None or issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(items)
    entries = dict(zip(nest.keys, items, strict=True))
    if issubclass(kind, Mapping):
        return nest.kind(**entries) if dataclasses.is_dataclass(kind) else kind(entries)
    record = object.__new__(kind)  # a dataclass, whose `__post_init__` has already had its say
    for key, item in entries.items():
        object.__setattr__(record, key, item)
    return record


def without_types(nest: Nest) -> Nest:
    """With containers told apart only by their keys, which is all that a file keeps of a class."""
    return Container(None, nest.keys, tuple(map(without_types, nest.items))) if isinstance(nest, Container) else nest


@functools.lru_cache(256)
def record_type(names: tuple[str, ...]) -> type:
    """A named tuple with these fields. One that is no plain identifier is named by its position, such as `_1`."""
    return namedtuple("Record", names, rename=True)


def _field_names(value: Any) -> tuple[str, ...]:
    """Of a dataclass, a named tuple or one of `torch.return_types`. Other values have none."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return tuple(field.name for field in dataclasses.fields(value))
    return getattr(value, "__match_args__", ()) if isinstance(value, tuple) else ()
