"""The JSON forms of operators' arguments, of tensors' specs and of nests."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from ....layouts import fields
from ....layouts.errors import BadParamError, NotSupportedError
from ...storage import document
from .calls import CPU, Spec
from .nests import Container, Fixed, Nest, Slot, record_type
from .program import OWN_DEVICE, Ref

_TORCH_KINDS = (torch.dtype, torch.layout, torch.memory_format)
_NAMED: dict[str, Any] = {
    **{str(value): value for value in vars(torch).values() if type(value) in _TORCH_KINDS},
    **{"own device": OWN_DEVICE, "cpu": CPU, "...": ...},
    **{name: float(name) for name in ("inf", "-inf", "nan")},
}
_NAMES = {value: name for name, value in _NAMED.items()}
_SEQUENCES = {"list": list, "tuple": tuple}


def written_value(value: Any) -> Any:
    """What JSON lacks is an object with one key."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"named": str(float(value))}
    if value is None or type(value) in (bool, int, str) or isinstance(value, float):
        return value
    if isinstance(value, Ref):
        return {"ref": value.index}
    if isinstance(value, complex):
        return {"complex": written_value([value.real, value.imag])}
    if isinstance(value, list):
        return list(map(written_value, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(written_value, value))}
    if (value is ... or isinstance(value, (*_TORCH_KINDS, torch.device))) and value in _NAMES:
        return {"named": _NAMES[value]}
    raise NotSupportedError(f"the value {value!r}")


def read_value(value: Any, known: int = 0) -> Any:
    """`known` is how many earlier values it may refer to."""
    match value:
        case list():
            return [read_value(item, known) for item in value]
        case {"ref": index}:
            return Ref(fields.integer(index, "a reference to an earlier value", least=0, most=known - 1))
        case {"tuple": list(items)}:
            return tuple(read_value(items, known))
        case {"complex": [real, imaginary]} if all(isinstance(x, float) for x in read_value([real, imaginary])):
            return complex(*read_value([real, imaginary]))
        case {"named": str(name)} if name in _NAMED:
            return _NAMED[name]
        case dict():
            raise BadParamError(f"it holds the unknown value {str(value)[:60]}")
    return value


def written_spec(spec: Spec) -> dict[str, Any]:
    return {"dtype": str(spec.dtype), "shape": list(spec.shape), "stride": list(spec.stride)}


def read_spec(value: object, what: str) -> Spec:
    """Of a dense tensor on the CPU."""
    record = document.record(value, what, ("dtype", "shape", "stride"))
    shape, stride = (fields.integers(record[key], f"the {key} of {what}", least=0) for key in ("shape", "stride"))
    if not isinstance(dtype := _NAMED.get(str(record["dtype"])), torch.dtype):
        raise BadParamError(f"{what} has the type {str(record['dtype'])[:40]!r}, expected one of torch's")
    if len(shape) != len(stride) or not _is_dense(shape, stride):
        raise BadParamError(f"{what} has the strides {list(stride)}, which do not fit its shape {list(shape)}")
    return Spec(shape, stride, dtype, CPU)


def read_specs(value: object, what: str) -> dict[str, Spec]:
    return {name: read_spec(spec, repr(name[:80])) for name, spec in fields.instance(value, dict, what).items()}


def _is_dense(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    expected = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step != expected:
            return 0 in shape
        expected *= size
    return expected < 2**60


def written_nest(nest: Nest) -> Any:
    if isinstance(nest, Slot):
        return "slot"
    if isinstance(nest, Fixed):
        return {"value": written_value(nest.value)}
    items = list(map(written_nest, nest.items))
    if nest.keys is None:
        return {"kind": "list" if issubclass(nest.kind, list) else "tuple", "items": items}
    keys = list(map(written_value, nest.keys))
    if issubclass(nest.kind, Mapping) and not dataclasses.is_dataclass(nest.kind):
        return {"kind": "dict", "keys": keys, "items": items}
    return {"kind": "record", "keys": keys, "items": items}


def read_nest(value: Any) -> Nest:
    """A dataclass or a named tuple comes back as a named tuple with the same fields."""
    match value:
        case "slot":
            return Slot()
        case {"value": fixed}:
            return Fixed(type(found := _hashable(fixed)), found)
        case {"kind": "list" | "tuple" as kind, "items": list(items)}:
            return Container(_SEQUENCES[kind], None, tuple(map(read_nest, items)))
        case {"kind": "dict" | "record" as kind, "keys": list(keys), "items": list(items)} if len(keys) == len(items):
            names = tuple(map(_hashable, keys))
            return Container(dict if kind == "dict" else record_type(names), names, tuple(map(read_nest, items)))
    raise BadParamError(f"it holds the unknown structure {str(value)[:60]}")


def slot_count(nest: Nest) -> int:
    return sum(map(slot_count, nest.items)) if isinstance(nest, Container) else int(isinstance(nest, Slot))


def _hashable(value: object) -> Any:
    found = read_value(value)
    try:
        hash(found)
    except TypeError:
        raise BadParamError(f"it holds {str(value)[:60]} where it needs a plain value") from None
    return found
