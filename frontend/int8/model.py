"""The int8 model, and the two ways to get one."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError
from ..classic.call import TensorSpec
from ..core.handle import Handle
from ..execution.plan import ExecutionPlan
from ..pytorch.weights import refuse_to_plan_in_capture
from . import file
from .calibration import Calibration, Observer, calibrate, samples
from .network import Network
from .packing import Packing, Scheme, pack
from .planning import NetworkPlan
from .tracing import Trace, TracingError, in_eval_mode, placement

_SCALES_NAME = "steps"  # the tensor of activation scales, as saved files name it


def quantize(
    model: torch.nn.Module,
    batches: Iterable[Any] | Tensor,
    *,
    layout: str = "x32",
    observer: Callable[[], Observer] | None = None,
    tune: bool = False,
) -> "Int8Model":
    """Calibrate a float model on sample batches, and pack it. The model is read in eval mode, and is left as it is.

    `layout` is "x32" for NCHW_VECT_C with cuDNN's reordered filters and biases, or "nhwc". `observer` makes one of
    torch's observers for each activation, to choose its scale.
    """
    packing = Packing.named(layout)
    model = in_eval_mode(model)
    if placement(model)["device"].type == "meta":
        raise BadParamError("the model is on the meta device, expected weights with values")
    checked = samples(batches)
    shape = checked[0].shape[1:]
    trace = Trace(model, shape)
    with torch.autocast(placement(model)["device"].type, enabled=False):
        calibration = calibrate(trace, checked, observer)
        weights = pack(Scheme(trace.network, packing, calibration.scales), calibration)
    scales = [calibration.scales.get(layer, 0.0) for layer in trace.network.layers]  # 0 for those that stay in float32
    return Int8Model(_Architecture(model, shape, trace), packing, scales, weights, tune).to(placement(model)["device"])


def load(
    path: file.PathLike, model: torch.nn.Module, *, device: torch.device | str | None = None, tune: bool = False
) -> "Int8Model":
    """The model that `Int8Model.save` wrote. `model` gives the architecture, and its weights are not read.

    The default device is the model's, or for one on the meta device, CUDA where there is one.
    """
    model = in_eval_mode(model)
    own_device = placement(model)["device"]
    device = Handle(device or (None if own_device.type == "meta" else own_device)).device
    try:
        contents = file.read(path)
        packing = Packing.named(contents.layout)
        weights = dict(contents.tensors)
        architecture = _Architecture(model, contents.shape)
        try:
            network = architecture.view(contents.shape).network
            difference = _difference(contents.layers, network)
        except TracingError as error:
            difference = f"this one cannot take its samples of shape {list(contents.shape)} ({error})"
        if difference:
            raise BadParamError(f"it was packed from another model: {difference}")
        _check_tensors(weights, network, packing)
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    scales = weights.pop(_SCALES_NAME).tolist()
    return Int8Model(architecture, packing, scales, weights, tune).to(device)


class _View(NamedTuple):
    """A model's network for one input shape, and the structure of what it returns."""

    network: Network
    returned: Any
    """How the model nests its outputs."""


class _Architecture:
    """A model without its weights. Its layers are traced again for each image size, and must come out the same."""

    def __init__(self, model: torch.nn.Module, shape: Sequence[int], trace: Trace | None = None) -> None:
        self.shape = tuple(shape)
        self._model = in_eval_mode(model, lambda tensor: tensor.detach().to("meta"))
        self._views: dict[tuple[int, ...], _View] = {}
        if trace:
            for layer in trace.network.layers:
                layer.arguments = tuple(a.to("meta") if isinstance(a, Tensor) else a for a in layer.arguments)
            self._views[self.shape] = _View(trace.network, trace.program.call_spec.out_spec)

    def view(self, shape: Sequence[int]) -> _View:
        """The network for samples of this shape, traced when it is first asked for."""
        shape = tuple(shape)
        if shape not in self._views:
            trace = Trace(self._model, shape)
            difference = None if shape == self.shape else _difference(self.layers, trace.network)
            if difference:
                raise NotSupportedError(
                    f"the model was packed for samples of shape {list(self.shape)}, and for {list(shape)} its layers "
                    f"differ: {difference}"
                )
            self._views[shape] = _View(trace.network, trace.program.call_spec.out_spec)
        return self._views[shape]

    @property
    def layers(self) -> list[str]:
        return self.view(self.shape).network.describe()


class Int8Model(torch.nn.Module):
    """A quantised model. It takes and returns floats like its original, and runs as one plan per input shape."""

    def __init__(
        self,
        architecture: _Architecture,
        packing: Packing,
        scales: Sequence[float],
        weights: Mapping[str, Tensor],
        tune: bool,
    ) -> None:
        super().__init__()
        self._architecture = architecture
        self._packing = packing
        self._scales = list(scales)
        self._weights = dict(weights)
        self._tune = fields.instance(tune, bool, "tune")
        self._plans: dict[tuple[TensorSpec, torch.device], NetworkPlan] = {}
        self.eval()

    @property
    def layout(self) -> str:
        return self._packing.value

    @property
    def device(self) -> torch.device:
        return next(iter(self._weights.values())).device

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Any:
        view, scheme, images = self._admit(x)
        with torch.autocast(x.device.type, enabled=False):
            if len(x):
                outputs = self._planned(scheme, images)(images)
            else:
                outputs = [x.new_empty(0, *shape) for _, shape in view.network.outputs]
        return view.returned.unflatten(outputs)

    def plan(self, example: Tensor) -> ExecutionPlan:
        """The plan that serves inputs like this one, for its `explain()`."""
        _, scheme, images = self._admit(example)
        return self._planned(scheme, images).plan

    def save(self, path: file.PathLike, *, overwrite: bool = False) -> None:
        """Write the packed weights and scales as safetensors, for `int8.load`."""
        tensors = self._weights | {_SCALES_NAME: torch.tensor(self._scales, dtype=torch.float64)}
        contents = file.Contents(self.layout, self._architecture.shape, self._architecture.layers, tensors)
        file.write(path, contents, overwrite)

    def extra_repr(self) -> str:
        return f"layers={len(self._scales)}, layout={self.layout!r}, device={self.device}"

    def _save_to_state_dict(self, *arguments: Any) -> None:
        raise NotSupportedError("an Int8Model has no state_dict; call its save(), and read the file with int8.load")

    def _apply(self, fn: Any, recurse: bool = True) -> "Int8Model":
        """What `to`, `cuda` and `half` call. The weights follow to another device, and keep their types."""
        device = fn(torch.empty(0, device=self.device)).device
        self._weights = {name: tensor.to(device) for name, tensor in self._weights.items()}
        return self

    def _admit(self, x: Tensor) -> tuple[_View, Scheme, Tensor]:
        """The layers for an input, and that input as padded images."""
        shape = self._architecture.shape
        if not fields.instance(x, Tensor, "the input").is_floating_point() or x.device != self.device:
            raise BadParamError(f"the input is {x.dtype} on {x.device}, expected floats on {self.device}")
        if x.ndim != len(shape) + 1 or x.shape[1] != shape[0]:
            raise BadParamError(f"the input has shape {list(x.shape)}, expected a batch of samples like {list(shape)}")
        view = self._architecture.view(x.shape[1:])
        scales = {layer: scale for layer, scale in zip(view.network.layers, self._scales, strict=True) if scale}
        scheme = Scheme(view.network, self._packing, scales)
        images = x.detach()
        images = images[..., None, None] if x.ndim == 2 else images
        if missing := scheme.channels(view.network.layers[0]) - shape[0]:
            images = F.pad(images, [0, 0] * (images.ndim - 2) + [0, missing])
        return view, scheme, images

    def _planned(self, scheme: Scheme, images: Tensor) -> NetworkPlan:
        """The plan for images of this spec, built when it is first asked for."""
        key = TensorSpec.of(images, "the input"), images.device
        if key not in self._plans:
            refuse_to_plan_in_capture(images.device)
            self._plans[key] = NetworkPlan(scheme, self._weights, key[0], Handle(images.device), self._tune)
        return self._plans[key]


def _difference(expected: Sequence[str], network: Network) -> str | None:
    """The first difference between a packed model's layers and a network's, in words, or None."""
    names = [*(layer.name for layer in network.layers), "the output"]
    for name, found, wanted in itertools.zip_longest(names, network.describe(), expected, fillvalue="nothing"):
        if found != wanted:
            return f"{name} is {found}, where the packed model has {str(wanted)[:200]}"
    return None


def _check_tensors(tensors: Mapping[str, Tensor], network: Network, packing: Packing) -> None:
    """Raise unless a file's tensors have the names, types and shapes that packing this network gives."""
    vectors = {layer: torch.empty(layer.shape[0], device="meta") for layer in network.layers}
    scales = dict.fromkeys(network.stored, 1.0)
    expected = pack(Scheme(network, packing, scales), Calibration(vectors, scales, vectors))
    expected[_SCALES_NAME] = torch.empty(len(network.layers), dtype=torch.float64)
    for name in sorted(expected.keys() | tensors.keys()):
        found, wanted = (
            f"{side[name].dtype} of shape {list(side[name].shape)}" if name in side else "absent"
            for side in (tensors, expected)
        )
        if found != wanted:
            raise BadParamError(f"its tensor {name[:40]!r} is {found}, expected {wanted}")
    for layer, scale in zip(network.layers, tensors[_SCALES_NAME].tolist(), strict=True):
        fits = 0 < scale < float("inf") if layer in network.stored else scale == 0
        if not fits:
            raise BadParamError(f"its step for {layer.name} is {scale}, which does not fit that layer")
