"""A workspace to share among plans."""

import threading

import torch

from ...layouts import fields
from ...ops.runtime.torch_private import current_raw_stream
from .handle import Handle


class Workspace:
    """Scratch memory that plans share. It grows to the largest size asked of it, and never shrinks.

    Pass it wherever a workspace tensor goes. Work on two streams, or from two threads, can interleave, so each stream
    of each thread gets memory of its own.
    """

    def __init__(self) -> None:
        self._thread = threading.local()

    def get(self, size: int, device: torch.device | str | None = None) -> torch.Tensor:
        """A buffer of at least `size` bytes, for work on the device's current stream."""
        size = fields.integer(size, "the workspace's size", least=0)
        device = Handle(device).device
        stream = 0
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():  # the CUDA graph must own what it will go on using
                return torch.empty(size, dtype=torch.uint8, device=device)
            stream = current_raw_stream(device.index)
        buffers = vars(self._thread).setdefault("buffers", {})
        if (device, stream) not in buffers or buffers[device, stream].nbytes < size:
            buffers[device, stream] = torch.empty(size, dtype=torch.uint8, device=device)
        return buffers[device, stream]

    @property
    def nbytes(self) -> int:
        """The bytes held for this thread."""
        return sum(buffer.nbytes for buffer in vars(self._thread).get("buffers", {}).values())
