"""Check an argument against its annotation, as cuDNN's bindings do."""

import collections.abc
import numbers
import operator
import types
import typing
from typing import Any

import numpy as np
import torch

from .datatypes import _torch_to_cudnn_data_type
from .enums import data_type


def checked(value: Any, annotation: Any, what: str) -> Any:
    """The value as a plain one of that type, with a sequence as a tuple. Raises TypeError if it is not one."""
    if annotation is Any:
        return value
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    if type(value) in kinds:
        return value
    for kind in kinds:
        try:
            return _converted(value, kind)
        except TypeError:
            continue
    shown = f"a {type(value).__module__}.{type(value).__name__}" if hasattr(value, "__dlpack__") else f"{value!r:.80}"
    raise TypeError(f"{what} is {shown}, expected {' or '.join(map(_name_of, kinds))}")


def _converted(value: Any, kind: Any) -> Any:
    if type(value) is kind:
        return value
    if kind is int:
        return operator.index(value)
    if kind is float and isinstance(value, numbers.Real):
        return float(value)
    if kind is bool and isinstance(value, int | np.bool_ | None):
        return bool(value)
    if kind is data_type and isinstance(value, torch.dtype):
        value = _torch_to_cudnn_data_type(value)
    origin, items = typing.get_origin(kind), typing.get_args(kind)
    if origin is collections.abc.Sequence and not isinstance(value, str | dict | set):
        return tuple(_converted(item, items[0]) for item in value)
    if origin is tuple and isinstance(value, tuple | list) and len(value) == len(items):
        return tuple(map(_converted, value, items))
    if origin in (None, collections.abc.Callable) and isinstance(value, origin or kind):
        return value
    raise TypeError


def _name_of(kind: Any) -> str:
    origin, items = typing.get_origin(kind), typing.get_args(kind)
    if origin is collections.abc.Sequence:
        return f"a list of {_name_of(items[0])}"
    if origin is tuple:
        return f"({', '.join(map(_name_of, items))})"
    return "None" if kind is types.NoneType else (origin or kind).__name__
