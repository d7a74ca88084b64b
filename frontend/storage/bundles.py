"""The bundle format: a container with compiled kernels and data, for one kind of device.

Every tensor in the file is bytes. What they mean is in the JSON, which the checksum covers too.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError
from ...ops.program.device import INTERPRETING, Backend, Device
from ...ops.program.program import Program
from ...ops.runtime import store
from ...ops.runtime.binaries import Binary
from ..core.version import VERSION
from . import container
from .programs import decode_program, encode_program

FORMAT = container.Format("tridnn.bundle", 1, "it is no bundle, expected a file from plan.save or pytorch.export")
_READERS = {"plan": "load_plan", "model": "pytorch.load"}


class Writer:
    """Collects a bundle's kernels and data. What recurs is stored once."""

    def __init__(self, path: container.PathLike, overwrite: bool, device: Device) -> None:
        """It refuses a path at once, before the work of filling the bundle."""
        container.check_target(path, fields.instance(overwrite, bool, "overwrite"))
        if device.backend is Backend.CUDA and INTERPRETING:
            raise NotSupportedError("a bundle for a GPU needs compiled kernels, and TRITON_INTERPRET is set")
        self._path, self._overwrite, self._device = path, overwrite, device
        self._kernels: dict[Binary, int] = {}
        self._blobs: dict[str, torch.Tensor] = {}

    def program(self, program: Program) -> Any:
        """A GPU's program as a JSON value."""
        return encode_program(
            program, self._device, lambda binary: self._kernels.setdefault(binary, len(self._kernels))
        )

    def tensor(self, tensor: torch.Tensor) -> Any:
        """A JSON value that stands for a tensor, with its shape and strides."""
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_meta:
            raise BadParamError("a weight is on the meta device, and so has no values to save")
        reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.as_strided((reach + 1 if tensor.numel() else 0,), (1,)).cpu().view(torch.uint8)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"bytes": self._blob(memory), "dtype": dtype, "shape": tensor.shape, "stride": tensor.stride()}

    def held(self, held: Mapping[int, Any]) -> Any:
        """The tensors and numbers that a program holds, as a JSON value."""

        def written(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return self.tensor(value)
            return value.hex() if isinstance(value, float) else value

        return [[uid, written(value)] for uid, value in held.items()]

    def finish(self, kind: str, content: object) -> None:
        """Write the file. `kind` is "plan" or "model"."""
        kernels = [
            vars(binary) | {"ptx": binary.header + "{", "cubin": self._blob(_as_bytes(binary.cubin))}
            for binary in self._kernels
        ]
        device = dataclasses.asdict(self._device) | {"backend": self._device.backend.name}
        made_with = {"tridnn": VERSION, "torch": torch.__version__, "triton": triton.__version__}
        container.check_target(self._path, self._overwrite)  # compiling may have taken minutes
        FORMAT.write(
            self._path, {kind: content, "device": device, "made_with": made_with, "kernels": kernels}, self._blobs
        )

    def _blob(self, memory: torch.Tensor) -> str:
        name = store.digest(memory.numpy().tobytes())[:32]
        self._blobs.setdefault(name, memory)
        return name


def _as_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Reader:
    """A bundle that has passed its checksum, and suits a device."""

    def __init__(self, path: container.PathLike, kind: str, device: Device) -> None:
        _, self._record, self._blobs = FORMAT.read(path)
        if kind not in self._record:
            other = next(other for other in _READERS if other in self._record)
            raise BadParamError(f"it holds a {other}, not a {kind}; open it with {_READERS[other]}")
        self.content = self._record[kind]
        made_for = self._record["device"]
        _check_device(Device(**made_for | {"backend": Backend[made_for["backend"]]}), device)

    @functools.cached_property
    def _kernels(self) -> list[Binary]:
        listed = self._record["kernels"]
        return [Binary(**kernel | {"cubin": self._blobs[kernel["cubin"]].numpy().tobytes()}) for kernel in listed]

    def program(self, value: Any) -> Program:
        return decode_program(value, self._kernels)

    def tensor(self, value: Any, device: torch.device) -> torch.Tensor:
        """A new copy of it."""
        dtype = fields.instance(getattr(torch, value["dtype"]), torch.dtype, "a tensor's type")
        with torch.inference_mode(False):
            memory = self._blobs[value["bytes"]].to(device, copy=True)
            flat = memory.view(dtype) if len(memory) else memory.to(dtype)
            return flat.as_strided(value["shape"], value["stride"])

    def held(self, value: Any, device: torch.device) -> dict[int, Any]:
        def read(item: Any) -> Any:
            if isinstance(item, dict):
                return self.tensor(item, device)
            return float.fromhex(item) if isinstance(item, str) else item

        return {uid: read(item) for uid, item in value}


def _check_device(made_for: Device, device: Device) -> None:
    """GPUs that differ only in their clocks and their memory take the same bundles."""

    def traits(described: Device) -> str:
        if described.backend is not Backend.CUDA:
            return "no GPU"
        shared = f"{described.shared_bytes // 1024} KiB of shared memory"
        return f"compute capability {described.capability / 10}, {described.multiprocessors} SMs, {shared}"

    if traits(made_for) != traits(device):
        raise NotSupportedError(
            f"it was made for {made_for.name} ({traits(made_for)}), and the device is {device.name} "
            f"({traits(device)}); make it again for this device"
        )


@contextlib.contextmanager
def naming_errors(path: container.PathLike) -> Iterator[None]:
    """Put a bundle's name before any error in reading it."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise BadParamError(f"{path}: its contents are not those of a bundle ({error!r:.100})") from error
