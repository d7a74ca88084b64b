"""What is kept for one model's weights: the packed copies of frozen ones, and the executors for each batch size.

Weights that are not frozen are read where they are, on every call.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...layouts.errors import NotSupportedError
from ..core.shape_cache import ShapeCache
from ..execution.guard_cache import GuardCache
from ..execution.preparing import Prepared


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_to_plan_in_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise NotSupportedError("no plan can be made while a CUDA graph is being captured; call the model once before")


class Packed:
    """The programs that were prepared from one set of weights. All the sizes of a bucket share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prepared: dict[Hashable, Prepared] = {}

    def get(self, key: Hashable, make: Callable[[], Prepared]) -> Prepared:
        with self._lock:
            if key not in self._prepared:
                self._prepared[key] = make()
            return self._prepared[key]


class Scope:
    """What the regions of a graph keep for one set of weights and one batch size, or None if the sizes are fixed."""

    def __init__(self, packed: Packed, batch: int | None) -> None:
        self.packed, self.batch = packed, batch
        self.ready: dict[Hashable, Any] = {}
        self.recent: dict[Hashable, GuardCache[Any]] = defaultdict(GuardCache)


class WeightSet:
    """The scopes of the weights at some addresses."""

    def __init__(self, weights: Sequence[torch.Tensor], max_shapes: int | None) -> None:
        self.addresses = list(map(torch.Tensor.data_ptr, weights))
        self._memory = [weight.untyped_storage() for weight in weights]  # so that no other tensor gets an address
        self._packed = Packed()
        self._scopes: ShapeCache[Scope] = ShapeCache("a model", max_shapes)

    def scope(self, batch: int | None) -> Scope:
        return self._scopes.get(batch, lambda: Scope(self._packed, batch))


class WeightSets:
    """torch runs all the models of one class through one graph. Each has its own set, which is freed with it."""

    def __init__(self, max_shapes: int | None) -> None:
        self._lock, self._max_shapes = threading.Lock(), max_shapes
        self._sets = WeakIdKeyDictionary()
        self._none = WeightSet([], max_shapes)

    def of(self, weights: Sequence[torch.Tensor]) -> WeightSet:
        """The set for these weights. It is a new one if any of them has been replaced."""
        if not weights:
            return self._none
        with self._lock:
            found = self._sets.get(weights[-1])
            if found is None or found.addresses != list(map(torch.Tensor.data_ptr, weights)):
                found = self._sets[weights[-1]] = WeightSet(weights, self._max_shapes)
            return found
