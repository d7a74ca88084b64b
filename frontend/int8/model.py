"""The int8 model, which stands in for the float one."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ..core.shape_cache import checked_capacity
from ..execution.plan import ExecutionPlan
from ..pytorch import reports
from ..pytorch.bundles.exporting import Exportable, Source
from ..pytorch.importer import Policy
from ..pytorch.programs import architecture_json
from ..pytorch.programs.architecture import Architecture
from ..pytorch.programs.calls import CPU, Call
from ..pytorch.programs.copies import PlannedModule
from ..pytorch.weights import is_capturing
from ..storage import container
from .files import version2
from .passes.lowering import check_layout, int8_policy
from .passes.recipe import Recipe
from .report import Report, describe
from .runners import Empty, Planned, Runners


class _WithOriginalSignature:
    """A method for which `inspect.signature` gives that of the float model's `forward`, as some libraries ask."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, model: "Int8Model | None", owner: object = None) -> Callable[..., Any]:
        if model is None:
            return self._method
        bound: Any = functools.partial(self._method, model)
        bound.__signature__ = model._architecture.binder.signature
        return bound


class Int8Model(PlannedModule, Exportable):
    """A quantised model. It takes and returns what its original does, and is planned as input shapes come."""

    def __init__(
        self,
        architecture: Architecture,
        tensors: Mapping[str, Tensor],
        recipe: Recipe,
        layout: str,
        tune: bool,
        report: Report | None,
    ) -> None:
        super().__init__()
        self._architecture, self._report = architecture, report
        self._layout, self._tune = check_layout(layout), fields.instance(tune, bool, "tune")
        self._tensors, self._recipe = dict(tensors), recipe
        self._device = _device_of(self._all_tensors(), architecture.example.device if architecture.example else CPU)
        self._captured: dict[int, Planned | Empty] = {}  # a CUDA graph goes on reading their memory
        self._max_shapes: int | None = None
        self._drop_plans()
        self.eval()

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def max_shapes(self) -> int | None:
        """The most input shapes that keep their plans. None stands for the default."""
        return self._max_shapes

    @max_shapes.setter
    def max_shapes(self, count: int | None) -> None:
        self._max_shapes = checked_capacity(count)
        self._drop_plans()

    @_WithOriginalSignature
    @torch.compiler.disable
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._architecture.call(args, kwargs)
        found, device_type = self._runner_for(call), self._device.type
        if is_capturing(self._device):
            self._captured[id(found)] = found
        if not (torch.is_grad_enabled() or torch.is_autocast_enabled(device_type)):
            return found(call, self._tensors)
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            return found(call, self._tensors)

    def plans(self, /, *args: Any, **kwargs: Any) -> list[ExecutionPlan]:
        """The plans that serve a call like this one, in the order in which they run. torch runs what lies between."""
        call = self._architecture.call(args, kwargs)
        found = self._runner_for(call)
        if isinstance(found, Empty):
            return []
        with torch.autocast(self._device.type, enabled=False):
            return reports.observed(found.imported, found.trace.inputs(call, self._tensors), found.batch).plans

    def plan(self, example: Any = ..., *args: Any, **kwargs: Any) -> ExecutionPlan:
        """The one plan that serves a call like this one, for its `explain()`."""
        plans = self.plans(*args, **kwargs) if example is ... else self.plans(example, *args, **kwargs)
        if len(plans) != 1:
            raise NotSupportedError(f"this call runs as {len(plans)} plans, not as one; plans(...) lists them")
        return plans[0]

    def report(self) -> Report:
        """Each layer's type, the reason if it is float, and its error. It prints as a table."""
        if self._report is None:
            call = self._architecture.known_example().on(self._device).stand_in()
            trace = self._architecture.traced(call, self._tensors)
            self._report = describe(trace, trace.inputs(call, self._tensors), self._recipe)
        return self._report

    def save(self, path: container.PathLike, *, overwrite: bool = False) -> None:
        """Write the model as safetensors, for `int8.load`. The file holds its operators, and no code."""
        container.check_target(path, overwrite)
        contents = version2.Contents(self._architecture, self._tensors, self._recipe, self._layout, self.report())
        version2.FORMAT.write(path, *version2.written(contents))

    def export_source(self) -> Source:
        """What `pytorch.export` makes a bundle of."""
        return Source(self._architecture, self._tensors, self._policy(), self._device)

    def extra_repr(self) -> str:
        return f"int8_layers={len(self._recipe.sources)}, layout={self._layout!r}, device={self._device}"

    def _runner_for(self, call: Call) -> Planned | Empty:
        if call.key.device != self._device:
            raise BadParamError(f"the input is on {call.key.device}, expected {self._device}, where the model is")
        if self._architecture.example is None and call.key.batch_size != 0:
            self._adopt_example(call)
        return self._runners(call.key)

    def _adopt_example(self, call: Call) -> None:
        """Take a converted model's first call as its example, if the model can serve it."""
        architecture = self._architecture.calibrated_on(call)
        runners = self._new_runners(architecture)
        runners(call.key)
        self._runners, self._architecture = runners, architecture

    def _drop_plans(self) -> None:
        self._runners = self._new_runners(self._architecture)

    def _new_runners(self, architecture: Architecture) -> Runners:
        return Runners(architecture, self._tensors, self._policy())

    def _policy(self) -> Policy:
        return replace(int8_policy(self._recipe, self._layout, self._tune), max_shapes=self._max_shapes)

    def _all_tensors(self) -> dict[str, Tensor]:
        return {**self._tensors, **self._recipe.tensors}

    def _replace_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: tensors[name] for name in self._tensors}
        self._recipe = replace(self._recipe, tensors={name: tensors[name] for name in self._recipe.tensors})
        self._drop_plans()

    def _apply(self, fn: Any, recurse: bool = True) -> "Int8Model":
        """What `to`, `cuda` and `half` call. The tensors follow to another device, and keep their types."""
        device = fn(torch.empty(0, device=self._device)).device
        if device != self._device:
            self._device = device
            with torch.inference_mode(False):
                self._replace_tensors({name: tensor.to(device) for name, tensor in self._all_tensors().items()})
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._all_tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        tensors = self._all_tensors()
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        missing_keys += [prefix + name for name in tensors if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in tensors]
        for name in filter(given.__contains__, tensors):
            if not isinstance(given[name], Tensor) or given[name].shape != tensors[name].shape:
                found = getattr(given[name], "shape", type(given[name]).__name__)
                error_msgs.append(f"size mismatch for {prefix}{name}: it is {found}, expected {tensors[name].shape}.")
                continue
            with torch.inference_mode(False):
                value = torch.empty_like(tensors[name]).copy_(given[name].detach())
            if not value.is_meta and not torch.equal(value, tensors[name]):
                self._report = None  # its errors were measured with other weights
            tensors[name] = value
        self._replace_tensors(tensors)

    def _state(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_runners"} | {"_captured": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Model":
        memo[id(self)] = other = object.__new__(type(self))
        vars(other).update(copy.deepcopy(self._state(), memo))
        other._drop_plans()
        return other

    def __getstate__(self) -> dict[str, Any]:
        """With programs in place of the float model, which may not be fit for pickling."""
        return self._state() | {"_architecture": architecture_json.written(self._architecture)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_architecture": architecture_json.read(*state["_architecture"])})
        self._device = _device_of(self._all_tensors(), CPU)
        self._drop_plans()


def _device_of(tensors: Mapping[str, Tensor], default: torch.device) -> torch.device:
    return next((tensor.device for tensor in tensors.values()), default)
