"""The JSON form of a program. Reading it runs nothing, and finds operators only through `storable`."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ....layouts import fields
from ....layouts.errors import BadParamError, NotSupportedError
from ....ops.runtime.torch_private import argument_names
from ...storage import document
from . import storable
from .calls import CallSpec
from .program import Conditions, Constant, Program, Ref, Step
from .values_json import read_nest, read_value, slot_count, written_nest, written_value

_KEYS = ("weights", "constants", "steps", "outputs", "result", "conditions", "required")


Operators = Mapping[str, Callable[..., Any]]
"""What one file's steps may call beside those of `storable`, by name."""
_NO_MORE: Operators = {}


def obstacles(steps: Iterable[Step], own: Operators = _NO_MORE) -> Iterable[str]:
    """Each operator and argument that a file cannot hold, in words."""
    for step in steps:
        place = f" in {step.layer or 'its own code'}"
        if _name_of(step.operator, own) is None:
            yield f"the operator {step.operator}{place}"
        try:
            written_value([step.args, *step.kwargs.values()])
        except NotSupportedError as error:
            yield f"{error}{place}"


def written(program: Program, constants: dict[str, Tensor]) -> dict[str, Any]:
    """The program's constants are added to `constants`, unless they are there already."""
    return {
        "weights": list(program.weights),
        "constants": [[_name_in(constants, c.value), written_value(c.device)] for c in program.constants],
        "steps": list(map(written_step, program.steps)),
        "outputs": list(map(written_value, program.outputs)),
        "result": written_nest(program.result),
        "conditions": list(map(written_step, program.conditions.steps)),
        "required": [ref.index for ref in program.conditions.required],
    }


def read(value: object, example: CallSpec, weight_names: Container[str], constants: Mapping[str, Tensor]) -> Program:
    record = document.record(value, "a program", _KEYS)
    lists = {key: document.array(record[key], f"a program's {key}") for key in _KEYS if key != "result"}
    weights = tuple(fields.instance(name, str, "a weight") for name in lists["weights"])
    if unknown := [name for name in weights if name not in weight_names]:
        raise BadParamError(f"a program reads {unknown[0][:80]!r}, which is not among the weights")
    found = tuple(_read_constant(item, constants) for item in lists["constants"])
    input_count = len(example.specs) + len(weights) + len(found)
    steps = read_steps(lists["steps"], input_count)
    outputs, result = tuple(read_value(lists["outputs"], input_count + len(steps))), read_nest(record["result"])
    if len(outputs) != slot_count(result) or not all(isinstance(y, Ref | int | float) for y in outputs):
        raise BadParamError("a program's outputs do not fit the structure of its result")
    conditions = _read_conditions(lists["conditions"], lists["required"], sum(len(s.shape) for s in example.specs))
    return Program(weights, found, steps, outputs, result, conditions)


def _name_in(constants: dict[str, Tensor], value: Tensor) -> str:
    for name, other in constants.items():
        if other.dtype == value.dtype and torch.equal(other, value):
            return name
    constants[name := f"#{len(constants)}"] = value
    return name


def _read_constant(value: object, constants: Mapping[str, Tensor]) -> Constant:
    match value:
        case [str(name), device] if name in constants and isinstance(read_value(device), torch.device):
            return Constant(constants[name], read_value(device))
    raise BadParamError(f"a program reads the unknown constant {str(value)[:60]}")


def _name_of(operator: Callable[..., Any], own: Operators) -> str | None:
    return next((name for name, known in own.items() if known is operator), None) or storable.name_of(operator)


def written_step(step: Step, own: Operators = _NO_MORE) -> dict[str, Any]:
    optional = {
        "kwargs": {key: written_value(value) for key, value in step.kwargs.items()},
        "layer": step.layer,
        "autocast": written_value(step.autocast),
    }
    call = {"operator": _name_of(step.operator, own), "args": written_value(list(step.args))}
    return call | {key: value for key, value in optional.items() if value}


def read_steps(values: Sequence[object], input_count: int, own: Operators = _NO_MORE) -> tuple[Step, ...]:
    return tuple(_read_step(value, known, own) for known, value in enumerate(values, input_count))


def _read_step(value: object, known: int, own: Operators) -> Step:
    record = document.record(value, "a step", ("operator", "args"), ("kwargs", "layer", "autocast"))
    name = fields.text(record["operator"], "an operator's name")
    if (operator := own.get(name) or storable.named(name)) is None:
        hint = "; import torchvision first" if name.startswith("torchvision.") else ""
        raise NotSupportedError(f"it calls {name[:80]!r}, which is no operator that a file may use here{hint}")
    args = tuple(read_value(document.array(record["args"], f"the arguments of {name}"), known))
    kwargs = fields.instance(record.get("kwargs", {}), dict, f"the keywords of {name}")
    if name not in own:
        document.record(kwargs, f"a call of {name}", (), argument_names(operator))
    layer, autocast = fields.instance(record.get("layer", ""), str, "a layer"), read_value(record.get("autocast"))
    if autocast is not None:
        fields.instance(autocast, torch.dtype, "an autocast type")
    return Step(operator, args, {key: read_value(item, known) for key, item in kwargs.items()}, layer, autocast)


def _read_conditions(values: Sequence[object], required: Sequence[object], size_count: int) -> Conditions:
    steps = read_steps(values, size_count)
    for step in steps:
        takes_numbers = all(isinstance(argument, Ref | int | float) for argument in step.args)
        if step.operator not in storable.ARITHMETIC.values() or not takes_numbers:
            raise BadParamError("a program's conditions hold more than arithmetic on sizes")
    indices = fields.integers(required, "a program's required conditions", least=0, most=size_count + len(steps) - 1)
    return Conditions(steps, tuple(map(Ref, indices)))
