"""What a file of version 2 says of a model: all that is needed to run it, without its class."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ....layouts import fields
from ....layouts.errors import BadParamError
from ...pytorch.nodes import with_strides
from ...pytorch.programs import architecture_json
from ...pytorch.programs.architecture import Architecture
from ...pytorch.programs.calls import Spec
from ...pytorch.programs.values_json import read_specs, written_spec
from ...storage import document
from ...storage.container import Format
from ..passes.lowering import check_layout
from ..passes.recipe import Recipe
from ..report import Report

_KEYS = ("layout", "architecture", "dropped", "sources", "recipe", "constants", "report")

FORMAT = Format(
    "tridnn.int8", 2, "it is no packed model; for float weights, load them into the model and call quantize"
)


class Contents(NamedTuple):
    """The parts of an int8 model."""

    architecture: Architecture
    tensors: Mapping[str, Tensor]
    """The parameters and buffers, less the float filters that the recipe replaces."""
    recipe: Recipe
    layout: str
    report: Report | None


def written(contents: Contents) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The model's JSON value, and all its tensors."""
    architecture, constants = architecture_json.written(contents.architecture)
    recipe = contents.recipe
    model = {
        "layout": contents.layout,
        "architecture": architecture,
        "dropped": [name for name in contents.architecture.specs if name not in contents.tensors],
        "sources": dict(recipe.sources),
        "recipe": _written_specs(recipe.tensors),
        "constants": _written_specs(constants),
        "report": None if contents.report is None else contents.report.to_json(),
    }
    return model, {**contents.tensors, **recipe.tensors, **constants}


def read(model: object, stored: Mapping[str, Tensor]) -> Contents:
    """On the CPU."""
    record = document.record(model, "its model", _KEYS)
    constants = _tensors(stored, read_specs(record["constants"], "its constants"))
    architecture = architecture_json.read(record["architecture"], constants)
    dropped = document.array(record["dropped"], "its dropped weights")
    tensors = _tensors(stored, {name: spec for name, spec in architecture.specs.items() if name not in dropped})
    sources = fields.instance(record["sources"], dict, "its layers' sources")
    sources = {name: fields.instance(source, str, "a layer's source") for name, source in sources.items()}
    recipe = Recipe(sources, _tensors(stored, read_specs(record["recipe"], "its recipe")))
    if unknown := stored.keys() - {*constants, *tensors, *recipe.tensors}:
        raise BadParamError(f"its tensor {min(unknown)[:80]!r} is {Spec.of(stored[min(unknown)])}, expected absent")
    _check_scales(recipe)
    report = None if record["report"] is None else Report.from_json(record["report"])
    return Contents(architecture, tensors, recipe, check_layout(record["layout"]), report)


def _written_specs(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: written_spec(Spec.of(tensor).resized(tensor.shape)) for name, tensor in tensors.items()}


def _tensors(stored: Mapping[str, Tensor], specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """These of a file's tensors, with the strides that they had in the model."""
    for name, spec in specs.items():
        found = str(Spec.of(stored[name])) if name in stored else "absent"
        if found != str(spec):
            raise BadParamError(f"its tensor {name[:80]!r} is {found}, expected {spec}")
    return {name: with_strides(stored[name], spec.stride) for name, spec in specs.items()}


def _check_scales(recipe: Recipe) -> None:
    """An activation is divided by the scale that goes with a zero point."""
    for name, values in recipe.tensors.items():
        is_divisor = name.endswith("scale") and f"{name.removesuffix('scale')}zero_point" in recipe.tensors
        if is_divisor and not (values.isfinite() & (values != 0)).all():
            raise BadParamError(f"its tensor {name[:80]!r} holds a scale that is zero or not finite")
