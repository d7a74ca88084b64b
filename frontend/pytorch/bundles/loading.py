"""A model that runs from its bundle."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....layouts.errors import BadParamError
from ...core.handle import Handle
from ...core.shape_cache import ShapeCache, checked_capacity
from ...storage import bundles
from ...storage.container import PathLike
from ..nodes import with_strides
from ..programs import architecture_json
from ..programs.calls import CPU, Call, CallSpec, Spec
from ..programs.copies import PlannedModule
from ..programs.nests import without_types
from ..programs.trace import Ending
from ..programs.values_json import read_nest
from ..weights import Packed, Scope
from .regions import StoredRegion
from .script import Script


class _Variant(NamedTuple):
    """One graph of the model, and the batch sizes that it serves."""

    batches: range
    has_free_batch: bool
    script: Script
    buffers: list[str]
    ending: Ending
    packed: Packed


class _Route(NamedTuple):
    """How calls of one batch size run."""

    variant: _Variant
    scope: Scope
    specs: tuple[Spec, ...]
    """Of the tensors, as the variant was traced with them."""


def load(path: PathLike, device: torch.device | str | None = None, *, max_shapes: int | None = None) -> "LoadedModel":
    """The model that `export` wrote. A bundle holds GPU code, so load only those that you trust.

    The default device is CUDA where there is one. `max_shapes` is the most batch sizes that keep their executors.
    """
    handle, max_shapes = Handle(device), checked_capacity(max_shapes)
    with bundles.naming_errors(path):
        return LoadedModel(bundles.Reader(path, "model", handle.description), handle, max_shapes)


class LoadedModel(PlannedModule):
    """A model from a bundle. It takes and returns what its original does, without gradients. Threads may share it."""

    def __init__(self, reader: bundles.Reader, handle: Handle, max_shapes: int | None) -> None:
        super().__init__()
        self._source = reader, handle, max_shapes
        content, self._device = reader.content, handle.device
        self._binder, example = architecture_json.read_call(content)
        self._orders, on_device, self._has_batch = zip(*content["layouts"], strict=True)
        places = (handle.device if is_there else CPU for is_there in on_device)
        specs = (spec._replace(device=place) for spec, place in zip(example.specs, places, strict=True))
        self._example = example._replace(specs=tuple(specs))
        self._state = {name: reader.tensor(value, handle.device) for name, value in content["buffers"].items()}
        self._variants = [self._read_variant(record, reader, handle) for record in content["variants"]]
        self._routes: ShapeCache[_Route] = ShapeCache("a loaded model", max_shapes)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def batch_sizes(self) -> range:
        """The sizes that it takes."""
        return range(self._variants[0].batches.start, self._variants[-1].batches.stop)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as a decorator, this would make every process import Dynamo
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        call = self._binder.call(args, kwargs)
        route = self._routes.get(call.key, lambda: self._route_for(call.key))
        if not (torch.is_grad_enabled() or torch.is_autocast_enabled(self._device.type)):
            return self._run(route, call)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self._run(route, call)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._source, {"_state": self._state}

    def extra_repr(self) -> str:
        return f"batch_sizes={self.batch_sizes[0]} to {self.batch_sizes[-1]}, device={self._device}"

    def _read_variant(self, record: Any, reader: bundles.Reader, handle: Handle) -> _Variant:
        regions = [StoredRegion(each, reader, handle, record["has_free_batch"]) for each in record["regions"]]
        input_count = 2 + len(self._example.specs) + len(record["buffers"])  # with the scope and the batch size
        script = Script.read(record["script"], input_count, regions, reader, handle.device)
        (low, high), (output_count, result, written) = record["batches"], record["ending"]
        ending = Ending(output_count, read_nest(result), tuple(written))
        return _Variant(range(low, high + 1), record["has_free_batch"], script, record["buffers"], ending, Packed())

    def _route_for(self, key: CallSpec) -> _Route:
        example = self._example
        if without_types(key.arguments) != without_types(example.arguments):
            raise BadParamError(f"the call has {key}, expected arguments like those that were exported: {example}")
        pairs = zip(key.specs, self._has_batch, strict=True)
        batch = next((spec.shape[0] for spec, has_batch in pairs if has_batch and spec.shape), self.batch_sizes[0])
        specs = tuple(
            spec.resized((batch, *spec.shape[1:]) if has_batch else spec.shape, order)
            for spec, order, has_batch in zip(example.specs, self._orders, self._has_batch, strict=True)
        )
        for name, given, wanted in zip(key.names, key.specs, specs, strict=True):
            if given.device != wanted.device:
                raise BadParamError(f"the input {name} is on {given.device}, expected {wanted.device}")
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                raise BadParamError(f"the input {name} is {given}, expected {wanted}")
        for variant in self._variants:
            if batch in variant.batches:
                return _Route(variant, Scope(variant.packed, batch if variant.has_free_batch else None), specs)
        raise BadParamError(
            f"the batch size is {batch}, and the bundle covers {self.batch_sizes[0]} to {self.batch_sizes[-1]}; "
            "split the batch, or export with a wider range"
        )

    def _run(self, route: _Route, call: Call) -> Any:
        variant, state = route.variant, [self._state[name] for name in route.variant.buffers]
        tensors: list[Tensor] = list(map(with_strides, call.tensors, map(operator.attrgetter("stride"), route.specs)))
        outputs = variant.script.run([route.scope, route.scope.batch, *tensors, *state], self._device)
        return variant.ending.finish(outputs, [*call.tensors, *state])

    def _apply(self, fn: Any, recurse: bool = True) -> "LoadedModel":
        """What `to`, `cuda` and `half` call. Nothing of a bundle can change."""
        if (device := fn(torch.empty(0, device=self._device)).device) != self._device:
            raise BadParamError(f"the model was loaded on {self._device}, and cannot move; load it again on {device}")
        return self
