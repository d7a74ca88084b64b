"""Recognise a call that is just like one that has passed its checks, in a fraction of the time that those take."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...ops.runtime.torch_private import tensor_guard

_MOST_REMEMBERED = 64


class GuardCache:
    """The calls of one plan that have passed their checks.

    The checks depend on the tensors' specs (shape, strides, type and device) and addresses alone, so only those are
    remembered, and no tensor is kept alive.
    """

    def __init__(self) -> None:
        # The roles, torch's guard on the specs, and the addresses seen. One tuple, so that threads swap it whole.
        self._known: tuple[tuple[int, ...], Any, set[tuple[int, ...]]] = ((), None, set())

    def includes(self, given: Mapping[int, Any], workspace: torch.Tensor | None) -> bool:
        """Whether a call with these specs and addresses has passed its checks."""
        roles, distinct = _roles(given, workspace)
        known_roles, guard, seen = self._known
        return roles == known_roles and guard(*distinct) and tuple(map(torch.Tensor.data_ptr, distinct)) in seen

    def add(self, given: Mapping[int, Any], workspace: torch.Tensor | None) -> None:
        """Remember a call that has passed its checks. One with new specs replaces all earlier calls."""
        roles, distinct = _roles(given, workspace)
        known_roles, guard, seen = self._known
        if not all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in distinct):
            return
        if roles != known_roles or not guard(*distinct):
            guard = tensor_guard(distinct)
            seen = set()
            if guard is None:  # every call is then checked in full
                return
            self._known = roles, guard, seen
        if len(seen) == _MOST_REMEMBERED:
            seen.clear()
        seen.add(tuple(map(torch.Tensor.data_ptr, distinct)))


def _roles(given: Mapping[int, Any], workspace: torch.Tensor | None) -> tuple[tuple[int, ...], Collection[Any]]:
    """A key that says which ids are bound to the same object, and the distinct objects.

    torch's guards take each object only once.
    """
    tensors = (*given.values(),) if workspace is None else (*given.values(), workspace)
    if len(set(map(id, tensors))) == len(tensors):
        return (*given, len(tensors)), tensors
    last = {id(tensor): position for position, tensor in enumerate(tensors)}
    return (*given, -1, *(last[id(tensor)] for tensor in tensors)), [tensors[position] for position in last.values()]
