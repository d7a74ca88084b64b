"""The handle, which names the device that plans are made for and the stream that they run on."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.program.device import TARGETS, Backend, Device, describe_device

_thread = threading.local()


@dataclass(frozen=True, init=False)
class Handle:
    """The device that plans are made for, and the stream that they run on.

    Write `Handle("cuda")`, `Handle("cuda:1")` or `Handle("cpu")`; the default is CUDA where there is one. Plans run on
    `stream`, or without one on whichever stream is torch's current one at each call.
    """

    device: torch.device
    stream: torch.cuda.Stream | None
    target: str | None = None
    """The name given to `for_target`. The device is then torch's "meta"."""

    def __init__(self, device: torch.device | str | int | None = None, stream: torch.cuda.Stream | None = None) -> None:
        if stream is not None:
            fields.instance(stream, torch.cuda.Stream, "the handle's stream")
            device = stream.device if device is None else device
        object.__setattr__(self, "device", _resolve(device))
        object.__setattr__(self, "stream", stream)
        if stream is not None and stream.device != self.device:
            raise BadParamError(f"the handle's stream is on {stream.device}, expected its device {self.device}")

    @classmethod
    def for_target(cls, name: str) -> "Handle":
        """A handle for a GPU that need not be present, such as "h100". Its plans compile and explain, and never run."""
        if fields.instance(name, str, "the target") not in TARGETS:
            raise BadParamError(f"the target is {name[:40]!r}, expected one of {', '.join(TARGETS)}")
        handle = object.__new__(cls)
        vars(handle).update(device=torch.device("meta"), stream=None, target=name)
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        if self.target:
            return type(self).for_target, (self.target,)
        return type(self), (self.device,)  # a stream means nothing in another process

    @classmethod
    def of(cls, handle: object) -> "Handle":
        """The handle that a builder was given, or the thread's default."""
        return default_handle() if handle is None else fields.instance(handle, Handle, "the handle")

    @classmethod
    def on(cls, device: torch.device) -> "Handle":
        """A handle for a device: the thread's default if it is for that device, and otherwise a new one."""
        chosen = getattr(_thread, "handle", None)
        return chosen if chosen and chosen.device == device else cls(device)

    @property
    def description(self) -> Device:
        """What planning knows of the device, or of the target."""
        return TARGETS[self.target] if self.target else describe_device(self.device)

    @property
    def place(self) -> str:
        """The device, or else the target, as messages name it."""
        return f"the target {self.target}" if self.target else str(self.device)

    def require_device(self, purpose: str) -> None:
        """Raise NotSupportedError if the handle only describes a GPU."""
        if self.target:
            raise NotSupportedError(
                f"{purpose} needs a device, and the handle from for_target({self.target!r}) only describes one; "
                "plan with Handle('cuda') where the GPU is"
            )

    def on_stream(self) -> contextlib.AbstractContextManager[object]:
        """Makes the handle's stream, if it has one, torch's current one."""
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def describe(self) -> str:
        if self.target:
            return f"{self.description.name} (by its description)"
        return f"{self.description.name} ({self.device}), with {self.description.backend.value}"


def default_handle() -> Handle:
    """This thread's handle. Until one is set, it follows torch's current device and stream."""
    return getattr(_thread, "handle", None) or Handle()


def set_default_handle(handle: Handle | None) -> None:
    """Set the default handle of this thread alone. None goes back to following torch."""
    _thread.handle = None if handle is None else Handle.of(handle)


def is_available() -> bool:
    """Whether there is a GPU that the kernels run on. This never raises."""
    try:
        return Handle("cuda").description.backend is Backend.CUDA
    except Exception:  # a broken driver fails in many ways
        return False


def _resolve(given: torch.device | str | int | None) -> torch.device:
    """The CPU, or a CUDA device that exists, with its index filled in."""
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
