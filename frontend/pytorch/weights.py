"""Plans hold folded and packed copies of the weights. This notices when the weights no longer match them.

A tensor's version counter will not do: writes through `.data` and a batch norm's own updates leave it as it was.
"""

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...layouts import Layout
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
    """The plans that were prepared from some weights, and the bytes that those had then."""

    def __init__(self, weights: Sequence[torch.Tensor], frozen: bool) -> None:
        self._addresses = [weight.data_ptr() for weight in weights]
        self._memory: dict[torch.device, list[torch.Tensor]] = {}  # this also keeps the addresses from being reused
        for weight in weights:
            span = Layout.strided(weight.shape, weight.stride()).span if weight.numel() else 0
            self._memory.setdefault(weight.device, []).append(
                weight.detach().as_strided((span,), (1,)).view(torch.uint8)
            )
        self._copies = {} if frozen else {device: torch.cat(parts) for device, parts in self._memory.items()}
        self._plans: dict[Hashable, ExecutionPlan] = {}

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        """Comparing the bytes waits for the GPU, which cannot be done while a CUDA graph is being captured."""
        return [weight.data_ptr() for weight in weights] == self._addresses and all(
            is_capturing(device) or torch.equal(torch.cat(self._memory[device]), copy)
            for device, copy in self._copies.items()
        )

    def plan(self, key: Hashable, device: torch.device, make: Callable[[], ExecutionPlan]) -> ExecutionPlan:
        if key not in self._plans:
            refuse_to_plan_in_capture(device)
            self._plans[key] = make()
        if is_capturing(device):
            _captured[id(self._plans[key])] = self._plans[key]
        return self._plans[key]


class WeightSets:
    """torch runs all the models of one class through one graph. Each has its own set, which is freed with it."""

    def __init__(self, frozen: bool) -> None:
        self._frozen, self._lock = frozen, threading.Lock()
        self._sets = WeakIdKeyDictionary()
        self._none = WeightSet([], frozen)

    def of(self, weights: Sequence[torch.Tensor]) -> WeightSet:
        if not weights:
            return self._none
        with self._lock:
            found = self._sets.get(weights[-1])
            if found is None or not found.matches(weights):
                found = self._sets[weights[-1]] = WeightSet(weights, self._frozen)
            return found
