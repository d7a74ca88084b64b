"""The JSON form of an architecture: its signature, its example, its weights' specs and its programs."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ....layouts.errors import BadParamError, NotSupportedError
from ...storage import document
from . import program_json
from .architecture import Architecture
from .calls import Binder, CallSpec
from .nests import Container
from .values_json import read_nest, read_specs, read_value, slot_count, written_nest, written_spec, written_value

_KINDS = {
    name: getattr(inspect.Parameter, name)
    for name in ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD")
}


def written(architecture: Architecture) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its JSON value, and the constants that its programs read, by name."""
    example, programs = architecture.known_example(), architecture.programs
    example = example.with_batch_size(example.batch_size or 1)
    constants: dict[str, Tensor] = {}
    try:
        if obstacles := list(
            dict.fromkeys(text for program in programs for text in program_json.obstacles(program.steps))
        ):
            raise NotSupportedError(", ".join(obstacles))
        value = {
            **written_call(architecture.binder, example),
            "weights": {name: written_spec(spec) for name, spec in architecture.specs.items()},
            "programs": [program_json.written(program, constants) for program in programs],
        }
    except NotSupportedError as error:
        raise NotSupportedError(f"a file cannot hold {error}; the model's state_dict can still be saved") from None
    return value, constants


def written_call(binder: Binder, example: CallSpec) -> dict[str, Any]:
    """The signature of a model's `forward`, and a call of it."""
    return {
        "signature": list(map(_written_parameter, binder.signature.parameters.values())),
        "arguments": written_nest(example.arguments),
        "inputs": dict(zip(example.names, map(written_spec, example.specs), strict=True)),
    }


def read_call(record: Mapping[str, Any]) -> tuple[Binder, CallSpec]:
    """The call's tensors are on the CPU."""
    signature = _read_signature(record["signature"])
    arguments, inputs = read_nest(record["arguments"]), read_specs(record["inputs"], "its inputs")
    if not isinstance(arguments, Container) or not set(arguments.keys or [None]) <= signature.parameters.keys():
        raise BadParamError("its example's arguments do not fit its signature")
    if not inputs or slot_count(arguments) != len(inputs):
        raise BadParamError("its example's arguments do not fit its inputs")
    return Binder(signature), CallSpec(arguments, tuple(inputs), tuple(inputs.values()))


def read(value: object, constants: Mapping[str, Tensor]) -> Architecture:
    record = document.record(value, "its architecture", ("signature", "arguments", "inputs", "weights", "programs"))
    binder, example = read_call(record)
    specs = read_specs(record["weights"], "its weights")
    if not (programs := document.array(record["programs"], "its programs")):
        raise BadParamError("it holds no program")
    stored = tuple(program_json.read(program, example, specs, constants) for program in programs)
    return Architecture(binder, specs, example=example, stored=stored)


def _written_parameter(parameter: inspect.Parameter) -> dict[str, Any]:
    """A default that JSON cannot hold is written as `...`. The programs have its effect all the same."""
    record = {"name": parameter.name, "kind": parameter.kind.name}
    if parameter.default is parameter.empty:
        return record
    try:
        return record | {"default": written_value(parameter.default)}
    except NotSupportedError:
        return record | {"default": written_value(...)}


def _read_signature(value: object) -> inspect.Signature:
    parameters = document.array(value, "its signature")
    records = [document.record(parameter, "a parameter", ("name", "kind"), ["default"]) for parameter in parameters]
    try:
        return inspect.Signature(list(map(_read_parameter, records)))
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise BadParamError(f"its signature is not one that Python allows: {str(error)[:80]}") from None


def _read_parameter(record: Mapping[str, Any]) -> inspect.Parameter:
    default = read_value(record["default"]) if "default" in record else inspect.Parameter.empty
    return inspect.Parameter(record["name"], _KINDS[record["kind"]], default=default)
