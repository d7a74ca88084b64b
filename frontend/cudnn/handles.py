"""Handles, which here are numbers, and the devices that graphs are planned for."""

import dataclasses
import itertools
from dataclasses import dataclass

import torch

from ...layouts import fields
from ...ops.program.device import Backend, Device
from ..core.handle import Handle
from ..storage import document
from .arguments import checked
from .errors import as_cudnn_errors

_FORMAT = "device"


@dataclass
class _State:
    """What a handle's number stands for."""

    device: torch.device
    stream: int = 0


_numbers = itertools.count(1)
_states: dict[int, _State] = {}


def create_handle() -> int:
    """A handle for torch's current device, or without a GPU for the CPU. It starts on the default stream."""
    number = next(_numbers)
    _states[number] = _State(Handle().device)
    return number


def destroy_handle(handle: int) -> None:
    state_of(handle)
    del _states[handle]


def set_stream(handle: int, stream: int) -> None:
    """`stream` is a raw cudaStream_t, such as `torch.cuda.current_stream().cuda_stream`."""
    state_of(handle).stream = stream if type(stream) is int else checked(stream, int, "the stream")


def get_stream(handle: int) -> int:
    return state_of(handle).stream


def state_of(handle: int) -> _State:
    if state := _states.get(handle):
        return state
    number = checked(handle, int, "the handle")
    raise RuntimeError(f"the handle {number} is not from this module's create_handle, or it was destroyed")


class device_properties:
    """A description of a GPU, for which graphs can be built and saved without a handle."""

    def __init__(self, description: Device) -> None:
        self.description = description

    def serialize(self) -> str:
        return document.dump(_FORMAT, **vars(self.description) | {"backend": self.description.backend.name})


def create_device_properties(device_id: int | str = -1, json_str: str | None = None) -> device_properties:
    """Those of a CUDA device, by default the current one, or those in a text from their `serialize`."""
    source = checked(device_id if json_str is None else json_str, int | str, "the device")
    with as_cudnn_errors():
        if isinstance(source, str):
            return device_properties(_parsed(source))
        return device_properties(Handle(source if source >= 0 and torch.cuda.is_available() else None).description)


def _parsed(text: str) -> Device:
    what, counts = "the device properties", ("capability", "multiprocessors", "shared_bytes", "tensor_core_rate")
    content = document.content_of(document.parse(text, what), what, _FORMAT)
    document.record(content, what, ["format", "version", *(field.name for field in dataclasses.fields(Device))])
    for name in counts:
        fields.integer(content[name], f"{what}: {name}", least=1)
    for name in ("bandwidth", "clock"):
        fields.real(content[name], f"{what}: {name}")
    backend = fields.instance(Backend.__members__.get(str(content["backend"])), Backend, f"{what}: backend")
    numbers = {name: content[name] for name in (*counts, "bandwidth", "clock")}
    return Device(fields.text(content["name"], f"{what}: name"), backend, **numbers)


@dataclass(frozen=True, init=False)
class _Described(Handle):
    """A handle that plans for a description of its own."""

    _description: Device | None = None

    @property
    def description(self) -> Device:
        assert self._description
        return self._description


def planning_handle(handle: int | None, properties: device_properties | None, sm_count: int | None) -> Handle:
    """tridnn's handle for a graph. If the properties are another GPU's, its plans can only be saved."""
    own = Handle() if handle is None else Handle(state_of(handle).device)
    description = properties.description if properties else own.description
    target = None if description == own.description else description.name
    if sm_count is not None and sm_count > 0:
        description = dataclasses.replace(description, multiprocessors=min(sm_count, description.multiprocessors))
    if description == own.description:
        return own
    described = object.__new__(_Described)
    vars(described).update(vars(own), target=target, _description=description)
    return described
