"""Read an int8 model from its file."""

import torch
from torch import nn

from ...layouts.errors import BadParamError, Error
from ..core.handle import Handle
from ..pytorch.programs.architecture import Architecture, eval_copy
from ..pytorch.programs.copies import named_tensors
from ..pytorch.quantized import fake_quantize
from ..storage import container
from .files import version1, version2
from .files.matching import with_code_of
from .model import Int8Model
from .passes.recipe import Recipe


def load(
    path: container.PathLike,
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    tune: bool = False,
) -> Int8Model:
    """The model that `Int8Model.save` wrote.

    The file has the model's operators for calls like those of its calibration, of any sizes that the model treats
    alike. Given the float `model`, it takes whatever that takes. That model's weights are not read, and may be on the
    meta device. The default device is the model's, or else CUDA where there is one. A file of version 1 needs `model`.
    One that was saved from such a file, or from `convert`, takes only the device from it.
    """
    model = None if model is None else eval_copy(model)
    device = Handle(device or _device_of(model)).device
    try:
        with torch.inference_mode(False):
            found = _contents(version2.FORMAT.read(path), model, device)
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    return Int8Model(found.architecture, found.tensors, found.recipe, found.layout, tune, found.report).to(device)


def _device_of(model: nn.Module | None) -> torch.device | None:
    tensors = () if model is None else named_tensors(model).values()
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def _contents(stored: container.Stored, model: nn.Module | None, device: torch.device) -> version2.Contents:
    if stored.version == 1:
        if model is None:
            raise BadParamError("it has format version 1, which needs the float model; call int8.load(path, model)")
        architecture, tensors, layout = version1.migrated(stored.model, stored.tensors, model)
        return version2.Contents(architecture, tensors, Recipe({}, {}), layout, None)
    found = version2.read(stored.model, stored.tensors)
    if model is None or _rounds_by_itself(found.architecture):
        return found
    return found._replace(architecture=with_code_of(model, found.architecture, device))


def _rounds_by_itself(architecture: Architecture) -> bool:
    """Whether its quantisers are among its operators, so that no float model's code can stand for them."""
    return any(step.operator is fake_quantize for step in architecture.programs[0].steps)
