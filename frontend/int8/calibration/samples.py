"""The calibration batches: their forms, and the few that are kept to measure the error on."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from tqdm import tqdm

from ....layouts.errors import BadParamError

Batch = TypeVar("Batch")
_KEPT_SAMPLES = 32
_FORMS = 'a tensor, a pair that starts with one, or {"args": (...), "kwargs": {...}}'


def arguments_of(batch: object, what: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as the model's positional and keyword arguments."""
    if isinstance(batch, tuple | list) and batch:  # a DataLoader's inputs and labels
        batch = batch[0]
    if isinstance(batch, Tensor):
        return (batch,), {}
    if not isinstance(batch, Mapping) or not batch or batch.keys() - {"args", "kwargs"}:
        hint = '; give a mapping of inputs as {"kwargs": batch}' if isinstance(batch, Mapping) else ""
        raise BadParamError(f"{what} is a {type(batch).__name__}, expected {_FORMS}{hint}")
    args, kwargs = batch.get("args", ()), batch.get("kwargs", {})
    if not isinstance(args, tuple | list):
        raise BadParamError(f'the "args" of {what} are a {type(args).__name__}, expected a tuple')
    if not isinstance(kwargs, Mapping):
        raise BadParamError(f'the "kwargs" of {what} are a {type(kwargs).__name__}, expected a mapping')
    return tuple(args), dict(kwargs)


def each_batch(batches: object) -> Iterator[tuple[str, tuple[Any, ...], dict[str, Any]]]:
    """What messages call each batch, and its arguments. A terminal shows the progress."""
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable):
        raise BadParamError(f"the calibration set is a {type(batches).__name__}, expected batches or one batch")
    for number, batch in enumerate(tqdm(batches, desc="Calibrating", unit="batch", disable=None, leave=False)):
        what = f"calibration batch {number}"
        yield what, *arguments_of(batch, what)


class Reservoir(Generic[Batch]):
    """A random choice of whole batches, with about `_KEPT_SAMPLES` samples, and the batch with the largest value."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._chosen: list[Batch] = []
        self._seen = 0
        self._loudest: list[Batch] = []
        self._peak = -math.inf

    def add(self, batch: Batch, tensors: Sequence[Tensor]) -> None:
        self._seen += 1
        samples = next((len(tensor) for tensor in tensors if tensor.ndim), 1)
        if len(self._chosen) * samples < _KEPT_SAMPLES:
            self._chosen.append(batch)
        elif (place := self._random.randrange(self._seen)) < len(self._chosen):
            self._chosen[place] = batch
        floats = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel())
        if (peak := max((float(tensor.abs().max()) for tensor in floats), default=0)) > self._peak:
            self._loudest, self._peak = [batch], peak

    @property
    def batches(self) -> list[Batch]:
        return list({id(batch): batch for batch in (*self._chosen, *self._loudest)}.values())
