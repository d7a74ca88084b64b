"""`quantize`: from a float model and samples to a packed model that knows its own error."""

import bisect
import difflib
import fnmatch
import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...layouts import fields
from ...layouts.errors import BadParamError
from ..pytorch.importer import simplified
from ..pytorch.nodes import ancestors, layer_name
from .calibration.errors import Errors
from .calibration.feeding import Feeder
from .calibration.watching import Calibration, FloatGraph, Observer
from .model import Int8Model
from .passes import recipe as recipes
from .passes.editing import Editor
from .passes.lowering import check_layout
from .passes.products import origin, refusal, weight_names
from .passes.recipe import Recipe
from .report import Report, describe

_WARNING_ERROR = 0.2
_LAYERS_NAMED = 3


def quantize(
    model: torch.nn.Module,
    batches: Iterable[Any] | Tensor,
    *,
    layout: str = "x32",
    observer: Callable[[], Observer] | None = None,
    tune: bool = False,
    keep_float: Iterable[str] | str = (),
    max_error: float | None = None,
) -> Int8Model:
    """Calibrate a float model on sample batches, and pack it. The model is read in eval mode, and is left as it is.

    `layout` is "x32" for NCHW_VECT_C, or "nhwc". `observer` makes one of torch's observers for each activation, to
    choose its scale. `keep_float` has the names of layers to leave alone, or shell patterns. With `max_error`, the
    worst layers stay in float too, until the relative error on the samples is below it.
    """
    check_layout(layout)
    fields.instance(tune, bool, "tune")
    patterns = _checked_options(observer, keep_float, max_error)
    with torch.inference_mode(False), torch.no_grad(), Feeder(model, batches) as feeder:
        graph, inputs = feeder.first
        reasons = _float_layers(graph, patterns)
        calibration = Calibration(graph, [name for name in graph.products if name not in reasons], observer)
        for what, batch in feeder:
            calibration.add(*batch, what)
        layers, quantizers = calibration.decide()

        def recipe_for(names: Collection[str]) -> Recipe:
            sources = {name: origin(graph.products[name].w, graph.editor) for name in layers if name in names}
            return Recipe.of(sources, {name: layers[name] for name in sources}, quantizers).to(feeder.device)

        errors = Errors(feeder.kept, layers)
        worst_first = sorted(layers, key=lambda name: -errors.of_layers.get(name, 0))
        error_without = functools.cache(lambda count: errors.of_model(recipe_for(worst_first[count:])))
        count = 0
        if max_error is not None and error_without(0) >= max_error:
            count = bisect.bisect(range(len(layers)), False, lo=1, key=lambda count: error_without(count) < max_error)
            reasons |= dict.fromkeys(worst_first[:count], "max_error keeps it so")
        recipe = recipe_for(worst_first[count:])
        report = Report(describe(graph.trace, inputs, recipe, reasons, errors.of_layers).layers, error_without(count))
        tensors = _still_needed(feeder.tensors, graph, inputs, recipe)
    if max_error is None:
        _warn_if_poor(report, is_chosen=bool(patterns))
    return Int8Model(feeder.architecture, tensors, recipe, layout, tune, report)


def _checked_options(observer: object, keep_float: Iterable[str] | str, max_error: object) -> list[str]:
    """The patterns of `keep_float`, after checking all three."""
    is_instance = hasattr(observer, "calculate_qparams") and not isinstance(observer, type)
    if observer is not None and (is_instance or not callable(observer)):
        raise BadParamError(
            f"the observer is a {type(observer).__name__} instance, expected a function that makes one for each "
            "activation, such as functools.partial(HistogramObserver, dtype=torch.qint8, qscheme=...)"
        )
    if max_error is not None and not fields.real(max_error, "max_error") > 0:
        raise BadParamError(f"max_error is {max_error}, expected a positive relative error such as 0.05")
    if not isinstance(keep_float, Iterable) or isinstance(keep_float, torch.nn.Module):
        raise BadParamError(f"keep_float is a {type(keep_float).__name__}, expected layer names or patterns")
    patterns = [keep_float] if isinstance(keep_float, str) else keep_float
    return [fields.instance(pattern, str, "a name in keep_float") for pattern in patterns]


def _float_layers(graph: FloatGraph, patterns: Sequence[str]) -> dict[str, str]:
    """The products that are not to be calibrated, with the reasons."""
    known = {*graph.products, *map(layer_name, graph.editor.graph.nodes)}
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in known):
            hint = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(pattern, known, n=1))
            raise BadParamError(f"keep_float has {pattern!r}, which matches none of the model's layers{hint}")
    reasons = {}
    for name, product in graph.products.items():
        if any(_matches(name, pattern) for pattern in patterns):
            reasons[name] = "keep_float names it"
        elif reason := refusal(product, graph.editor):
            reasons[name] = reason
        elif not graph.editor.value(product.w).isfinite().all():
            raise BadParamError(f"the weights of {name} hold NaN or infinity, expected finite values")
    return reasons


def _matches(name: str, pattern: str) -> bool:
    """Whether a pattern names a layer, every call of it, or a module around it."""
    paths = [name, *itertools.accumulate(name.partition("#")[0].split("."), "{}.{}".format)]
    return any(path == pattern or fnmatch.fnmatchcase(path, pattern) for path in paths)


def _still_needed(
    tensors: Mapping[str, Tensor], graph: FloatGraph, inputs: Sequence[Tensor], recipe: Recipe
) -> dict[str, Tensor]:
    """The model's tensors, less the float filters that only int8 layers used."""
    replaced = {name for layer in recipe.sources for name in weight_names(graph.products[layer].w)}
    editor = Editor(simplified(graph.trace.module, inputs), graph.trace.module)
    recipes.apply(recipe, editor)
    for node in ancestors([editor.graph.output_node()], lambda node: True):
        replaced.discard(node.meta.get("name", ""))
    return {name: tensor for name, tensor in tensors.items() if name not in replaced}


def _warn_if_poor(report: Report, is_chosen: bool) -> None:
    """`is_chosen` says that the caller has asked for float layers."""
    measured = [layer for layer in report if layer.type == "int8" and layer.error is not None]
    if not (measured or is_chosen):
        warnings.warn("none of the model's layers can be in int8; its report() says why", stacklevel=3)
    elif report.error and report.error > _WARNING_ERROR:
        worst = sorted(measured, key=lambda layer: -(layer.error or 0))[:_LAYERS_NAMED]
        warnings.warn(
            f"the int8 model's relative error on the calibration samples is {report.error:.0%}. The worst layers are "
            f"{', '.join(f'{layer.name} ({layer.error:.1%})' for layer in worst)}. Look for outliers among the "
            "samples, or leave layers in float with keep_float or max_error; report() lists them all",
            stacklevel=3,
        )
