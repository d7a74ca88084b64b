"""One copy of each packed weight, for all the plans that hold it."""

import hashlib
import threading
import weakref
from typing import Any

import torch


class WeightPool:
    """The tensors that some prepared plans hold, by their contents. Each lives as long as a plan needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tensors: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def shared(self, tensor: torch.Tensor) -> torch.Tensor:
        """An earlier tensor with the same memory, or else this one. Nothing may write to either afterwards."""
        memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        digest = hashlib.sha256(memory.cpu().numpy().data).digest()
        with self._lock:
            return self._tensors.setdefault((digest, tensor.dtype, tensor.device), tensor)
