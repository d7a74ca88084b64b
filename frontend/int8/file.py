"""The packed model's file: safetensors, whose metadata holds the format's version, the layers and a checksum."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.store import write_atomically
from ..storage import document

FORMAT, FORMAT_VERSION = "tridnn.int8", 1
PathLike = str | os.PathLike[str]


class Contents(NamedTuple):
    """What a packed model's file holds: its layout, sample shape, described layers and tensors."""

    layout: str
    shape: Sequence[int]
    """The shape of one calibration sample."""
    layers: Sequence[str]
    tensors: Mapping[str, torch.Tensor]


def write(path: PathLike, contents: Contents, overwrite: bool) -> None:
    if Path(path).exists() and not overwrite:
        raise BadParamError(f"{path} exists; pass overwrite=True to replace it")
    tensors = {name: tensor.cpu() for name, tensor in contents.tensors.items()}
    model = json.dumps({"layout": contents.layout, "shape": list(contents.shape), "layers": list(contents.layers)})
    metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "model": model, "sha256": _checksum(model, tensors)}
    try:
        write_atomically(Path(path), safetensors.torch.save(tensors, metadata))
    except OSError as error:
        raise BadParamError(f"{path} cannot be written: {error.strerror}") from None


def read(path: PathLike) -> Contents:
    """A file's contents, checked against its checksum. The caller puts the file's name before any error."""
    if not Path(path).is_file():
        raise BadParamError("there is no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise BadParamError(f"it cannot be read as safetensors, and may be cut short or damaged ({error})") from None
    if metadata.get("sha256") != _checksum(metadata.get("model", ""), tensors):
        raise BadParamError("its checksum does not match, so it was damaged or edited after it was saved")
    model = document.record(document.parse(metadata.get("model"), "its model"), "its model", Contents._fields[:3])
    shape = fields.integers(model["shape"], "its shape", least=1)
    layers = document.array(model["layers"], "its layers")
    return Contents(model["layout"], shape, layers, tensors)


def _check_format(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise BadParamError("it is no packed model; for float weights, load them into the model and call quantize")
    version = metadata.get("version", "")
    if not (version.isdecimal() and len(version) < 10 and int(version)):
        raise BadParamError(f"its format version is {version[:20]!r}, expected a positive integer")
    if int(version) > FORMAT_VERSION:
        raise NotSupportedError(
            f"it has format version {version}, and this tridnn reads up to {FORMAT_VERSION}; upgrade tridnn"
        )


def _checksum(model: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(model.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
