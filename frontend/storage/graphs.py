"""A graph as JSON: a list of tensors, and a list of operations that refer to them by position.

Keys are the descriptors' fields, and a field at its default is left out.
"""

import dataclasses
import enum
import functools
import itertools
import math
import typing
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError
from ...ops.attention.score_function import Step
from ...ops.ir.graph import Graph, check_size
from ...ops.ir.operation import Operation, OperationType
from ...ops.ir.pointwise_descriptor import PointwiseDesc
from ...ops.ir.tensor import Tensor
from ..builders import descriptors
from ..builders.operation import operation_class
from ..builders.tensor import TensorBuilder
from . import document

_MOST_PORTS = 32
_BUILDER_NAMES = {  # where a builder's field is not named like the descriptor's
    "Tensor": {"is_virtual": "virtual", "is_by_value": "by_value", "is_weight": "weight", "label": "name"},
    "ResampleDesc": {"mode": "resample_mode"},
    "RngDesc": {"distribution": "rng_distribution"},
}
_INFERRED = ("stride", "padding_mode")  # always written, but their builders have defaults


def encode_graph(graph: Graph, renumber: bool = False) -> dict[str, list[Any]]:
    """A graph's tensors and operations as JSON values.

    With `renumber`, ids count up in order of appearance and names are left out, so that neither tells graphs apart.
    """
    positions: dict[Tensor, int] = defaultdict(itertools.count().__next__)
    operations = [{"type": operation.type.name, **_encode(operation, positions)} for operation in graph.operations]
    tensors = [_encode(tensor, {}) for tensor in positions]
    if renumber:
        numbers: dict[int, int] = defaultdict(itertools.count().__next__)
        for tensor in tensors:
            tensor["id"] = numbers[tensor["id"]]
            tensor.pop("label", None)
    return {"tensors": tensors, "operations": operations}


def decode_graph(content: Mapping[str, Any]) -> Graph:
    """The graph of a document's "tensors" and "operations", checked as the builders check one."""
    listed = document.array(content["operations"], "operations")
    check_size(len(listed))
    entries = document.array(content["tensors"], "tensors")
    lists = (entry.get(port) for entry in listed if isinstance(entry, dict) for port in ("parts", "score_inputs"))
    if len(entries) > _MOST_PORTS * max(1, len(listed)) + sum(len(parts) for parts in lists if isinstance(parts, list)):
        raise BadParamError(f"it lists {len(entries)} tensors, more than its {len(listed)} operation(s) can use")
    tensors = [_built(Tensor, entry, f"tensors[{index}]") for index, entry in enumerate(entries)]
    return Graph.of([_operation(entry, tensors, f"operations[{index}]") for index, entry in enumerate(listed)])


def _encode(record: Any, positions: Mapping[Tensor, int]) -> dict[str, Any]:
    """A dataclass's fields as JSON values, less those at their defaults. A tensor becomes its position."""

    def plain(value: object) -> object:
        match value:
            case Tensor():
                return positions[value]
            case enum.Enum():
                return value.name
            case Fraction():
                return [value.numerator, value.denominator]
            case tuple():
                return list(map(plain, value))
            case float() if not math.isfinite(value):
                return repr(value)
        return _encode(value, positions) if dataclasses.is_dataclass(value) else value

    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: plain(value) for field, value in values if repr(value) != repr(field.default)}


@functools.cache
def _field_types(kind: type) -> dict[str, tuple[Any, ...]]:
    """For each field of a dataclass, the members of its union type, or else its one type."""
    hints = typing.get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind) if field.name not in getattr(kind, "PLACEMENT", ())]
    return {name: typing.get_args(hints[name]) or (hints[name],) for name in names}


def _decoded_fields(kind: type, entry: object, what: str, also: Sequence[str] = ()) -> dict[str, Any]:
    """A dataclass's fields from a JSON object, with names turned into enum members and numbers."""
    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    required = [name for name in required if name not in _INFERRED]
    given = document.record(entry, what, required, [*_field_types(kind), *also])
    values = {}
    for name, types in _field_types(kind).items():
        if name in given:
            value = values[name] = given[name]
            if isinstance(types[0], enum.EnumType):
                values[name] = _member(types[0], value, f"{what}: {name}")
            elif float in types and value in ("inf", "-inf", "nan"):
                values[name] = float(value)
    return values


def _member(kind: Any, name: object, what: str) -> Any:
    """The member of the enum `kind` that has this name."""
    if isinstance(name, str) and name in kind.__members__:
        return kind[name]
    return fields.instance(name, kind, what)


def _built(kind: type, entry: object, what: str) -> Any:
    """A descriptor of class `kind` from a JSON object, made by its builder."""
    builder = TensorBuilder() if kind is Tensor else getattr(descriptors, f"{kind.__name__}Builder")()
    renamed = _BUILDER_NAMES.get(kind.__name__, {})
    values = {renamed.get(name, name): value for name, value in _decoded_fields(kind, entry, what).items()}
    try:
        return builder._set(**values).build()
    except Error as error:
        raise type(error)(f"{what}: {error}") from None


def _tensor_at(position: object, tensors: Sequence[Tensor], what: str) -> Tensor:
    return tensors[fields.integer(position, f"{what}, a position in tensors,", 0, len(tensors) - 1)]


def _step(entry: object, what: str) -> Step:
    """One step of attention's score function."""
    values = _decoded_fields(Step, entry, what)
    factors = {name: fields.real(values[name], f"{what}: {name}") for name in ("alpha", "alpha2") if name in values}
    desc = _built(PointwiseDesc, values["desc"], f"{what}: desc")
    return Step(desc, fields.integers(values["operands"], f"{what}: operands"), values["data_type"], **factors)


def _operation(entry: object, tensors: Sequence[Tensor], what: str) -> Operation:
    """An operation from a JSON object whose ports are positions in `tensors`."""
    if not isinstance(entry, dict) or "type" not in entry:
        raise BadParamError(f"{what} is not a JSON object with the key 'type'")
    kind = operation_class(_member(OperationType, entry["type"], f"{what}: type"))
    values = _decoded_fields(kind, entry, what, also=["type"])
    for name, value in values.items():
        expected, *more = _field_types(kind)[name]
        where = f"{what}: {name}"
        if expected is Tensor and more == [...]:
            values[name] = tuple(_tensor_at(position, tensors, where) for position in document.array(value, where))
        elif expected is Step:
            values[name] = tuple(_step(step, f"{where}[{n}]") for n, step in enumerate(document.array(value, where)))
        elif more == [...]:
            values[name] = fields.integers(value, where)
        elif expected is Tensor:
            values[name] = _tensor_at(value, tensors, where)
        elif dataclasses.is_dataclass(expected):
            values[name] = _built(expected, value, where)  # type: ignore[arg-type]
        elif expected is float:
            values[name] = fields.real(value, where)
        elif expected is int:
            values[name] = fields.integer(value, where, least=1 if name == "group_count" else -(2**63))
    try:
        return kind(**values)
    except (BadParamError, NotSupportedError) as error:
        raise type(error)(f"{what}: {error}") from None
