"""The handle, which names the device that plans are made for."""

from dataclasses import dataclass

import torch

from ..layouts import fields
from ..layouts.errors import BadParamError, NotSupportedError
from ..ops.device import Device, describe_device


@dataclass(frozen=True, init=False)
class Handle:
    """`Handle("cuda")`, `Handle("cuda:1")` or `Handle("cpu")`. The default is CUDA where there is one.

    Plans run on torch's current stream for the device.
    """

    device: torch.device

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        object.__setattr__(self, "device", _resolve(device))

    @classmethod
    def of(cls, handle: object) -> "Handle":
        """The handle that a builder was given, or the default."""
        return cls() if handle is None else fields.instance(handle, Handle, "the handle")

    @property
    def description(self) -> Device:
        return describe_device(self.device)

    def describe(self) -> str:
        return f"{self.description.name} ({self.device}), with {self.description.backend.value}"


def _resolve(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        raise BadParamError(f"the handle's device is {given!r}, expected 'cuda', 'cuda:N' or 'cpu'") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise NotSupportedError(f"the handle's device is {device}; tridnn runs on CUDA devices and the CPU")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise NotSupportedError(f"the handle's device is {device}, but torch sees {count} CUDA device(s)")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
