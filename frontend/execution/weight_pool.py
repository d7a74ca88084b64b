"""One copy of each packed weight, for all the plans that hold it."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch


class WeightPool:
    """The tensors that some prepared plans hold, by their contents. Each lives as long as a plan needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tensors: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def shared(self, tensor: torch.Tensor) -> torch.Tensor:
        """An earlier tensor with the same memory, or else this one. Nothing may write to either afterwards."""
        memory = bytes_of(tensor)
        words = memory[: len(memory) // 8 * 8].view(torch.int64)
        fingerprint = tensor.dtype, tensor.device, len(memory), words.sum().item()
        with self._lock:
            rival = 0  # the tensors with one fingerprint are numbered
            while (known := self._tensors.setdefault((fingerprint, rival), tensor)) is not tensor:
                if torch.equal(bytes_of(known), memory):
                    break
                rival += 1
            return known


DEFAULT_POOL = WeightPool()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
