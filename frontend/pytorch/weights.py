"""The plans that hold packed copies of frozen weights. Other weights are read where they are, on every call."""

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...layouts.errors import NotSupportedError
from ..execution.plan import ExecutionPlan

_captured: dict[int, ExecutionPlan] = {}
"""A CUDA graph goes on reading the memory of the plans that it captured, and does not say when it is gone."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_to_plan_in_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise NotSupportedError("no plan can be made while a CUDA graph is being captured; call the model once before")


class WeightSet:
    """The plans that were prepared from the weights at some addresses."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.addresses = list(map(torch.Tensor.data_ptr, weights))
        self._memory = [weight.untyped_storage() for weight in weights]  # so that no other tensor gets an address
        self._plans: dict[Hashable, ExecutionPlan] = {}

    def plan(self, key: Hashable, device: torch.device, make: Callable[[], ExecutionPlan]) -> ExecutionPlan:
        """The plan for a key, which `make` prepares if there is none yet."""
        if key not in self._plans:
            refuse_to_plan_in_capture(device)
            self._plans[key] = make()
        if is_capturing(device):
            _captured[id(self._plans[key])] = self._plans[key]
        return self._plans[key]


class WeightSets:
    """torch runs all the models of one class through one graph. Each has its own set, which is freed with it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sets = WeakIdKeyDictionary()
        self._none = WeightSet([])

    def of(self, weights: Sequence[torch.Tensor]) -> WeightSet:
        """The set for these weights. It is a new one if any of them has been replaced."""
        if not weights:
            return self._none
        with self._lock:
            found = self._sets.get(weights[-1])
            if found is None or found.addresses != list(map(torch.Tensor.data_ptr, weights)):
                found = self._sets[weights[-1]] = WeightSet(weights)
            return found
