"""A file of tensors: safetensors, whose metadata holds the format, its version, the rest as JSON, and a checksum."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.store import write_atomically
from . import document

PathLike = str | os.PathLike[str]


class Stored(NamedTuple):
    """What a file of any version holds."""

    version: int
    model: Any
    """A JSON value."""
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Format:
    """One kind of such files."""

    name: str
    version: int
    """The one that is written, and the latest that is read."""
    stranger: str
    """What to say of a file of another kind."""

    def write(self, path: PathLike, model: object, tensors: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        text = json.dumps(model, separators=(",", ":"))
        document.parse(text, "the model")  # it must be within the reader's limits
        metadata = {"format": self.name, "version": str(self.version), "model": text}
        data = safetensors.torch.save(tensors, metadata | {"sha256": _checksum(text, tensors)})
        try:
            write_atomically(Path(os.path.realpath(path)), data)
        except OSError as error:
            raise BadParamError(f"{path} cannot be written: {error.strerror}") from None

    def read(self, path: PathLike) -> Stored:
        """A file's contents, checked against its checksum. The caller puts the file's name before any error."""
        if not os.path.isfile(_path(path)):
            is_folder = os.path.isdir(path)
            raise BadParamError("it is a directory, expected a file" if is_folder else "there is no such file")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = self._version(metadata)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
        except (OSError, safetensors.SafetensorError) as error:
            reason = f"it cannot be read as safetensors, and may be cut short or damaged ({error})"
            raise BadParamError(reason) from None
        if metadata.get("sha256") != _checksum(metadata.get("model", ""), tensors):
            raise BadParamError("its checksum does not match, so it was damaged or edited after it was saved")
        return Stored(version, document.parse(metadata.get("model"), "its model"), tensors)

    def _version(self, metadata: Mapping[str, str]) -> int:
        if metadata.get("format") != self.name:
            raise BadParamError(self.stranger)
        version = metadata.get("version", "")
        if not (version.isdecimal() and len(version) < 10 and int(version)):
            raise BadParamError(f"its format version is {version[:20]!r}, expected a positive integer")
        if int(version) > self.version:
            raise NotSupportedError(
                f"it has format version {version}, and this tridnn reads up to {self.version}; upgrade tridnn"
            )
        return int(version)


def check_target(path: PathLike, overwrite: bool) -> None:
    """Raise for the usual reasons why a file cannot be written, before the work of making it."""
    target = _path(path)
    try:
        if target.is_dir():
            raise BadParamError(f"{path} cannot be written: it is a directory")
        if target.exists() and not overwrite:
            raise BadParamError(f"{path} exists; pass overwrite=True to replace it")
        target.parent.stat()
    except OSError as error:
        raise BadParamError(f"{path} cannot be written: {error.strerror}") from None


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadParamError(f"the path is a {type(path).__name__}, expected a file's name")
    return Path(path)


def _checksum(model: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(model.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
