"""Recognise a call that is just like one that has passed its checks, in a fraction of the time that those take."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

_MOST_REMEMBERED = 64


class Repeats:
    """The checks depend on the tensors' forms and addresses alone. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._known: tuple[tuple[int, ...], Any, set[tuple[int, ...]]] = ((), None, set())

    def includes(self, given: Mapping[int, Any], workspace: torch.Tensor | None) -> bool:
        uids, guards, seen = self._known
        tensors = (*given.values(),) if workspace is None else (*given.values(), workspace)
        return (
            (*given, len(tensors)) == uids
            and guards.check(*tensors)
            and tuple(map(torch.Tensor.data_ptr, tensors)) in seen
        )

    def add(self, given: Mapping[int, Any], workspace: torch.Tensor | None) -> None:
        uids, guards, seen = self._known
        tensors = (*given.values(),) if workspace is None else (*given.values(), workspace)
        if not all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
            return
        if (*given, len(tensors)) != uids or not guards.check(*tensors):
            guards, seen = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None), set()
            self._known = (*given, len(tensors)), guards, seen
        if len(seen) == _MOST_REMEMBERED:
            seen.clear()
        seen.add(tuple(map(torch.Tensor.data_ptr, tensors)))
