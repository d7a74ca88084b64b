"""Recognise tensors like those of a call that has passed its checks, in a fraction of the time that those take."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from ...ops.runtime.torch_private import tensor_guard

T = TypeVar("T")


class GuardCache(Generic[T]):
    """What was worked out for the specs of the latest call's tensors: their shapes, strides, types and devices.

    It keeps no tensor alive, and knows nothing of addresses.
    """

    def __init__(self) -> None:
        # The number of tensors, the test of their specs, and the value. One tuple, so that threads swap it whole.
        self._known: tuple[int, Any, T | None] = (-1, None, None)

    def get(self, tensors: Sequence[Any]) -> T | None:
        count, guard, value = self._known
        return value if len(tensors) == count and guard(*tensors) else None

    def put(self, tensors: Sequence[Any], value: T) -> None:
        """Remember these specs in the place of the last. Subclasses and other libraries' arrays are not remembered."""
        if all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
            if guard := _guard_with_repeats(tensors):
                self._known = len(tensors), guard, value


def _guard_with_repeats(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """torch's guard takes each object only once, so this one tests that the same positions repeat one."""
    positions: dict[int, int] = {}
    firsts = [positions.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]
    distinct, repeated = picker(list(positions.values())), picker(firsts)
    guard = tensor_guard(distinct(tensors))
    if guard is None or len(positions) == len(tensors):
        return guard
    return lambda *given: all(map(operator.is_, given, repeated(given))) and guard(*distinct(given))


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A fast function that gives the items at these positions, as a tuple however few they are."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: (items[positions[0]],) if positions else ()
