"""What was planned for the latest shapes of a model's or a function's inputs."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ...layouts import fields
from ...layouts.errors import BadParamError

T = TypeVar("T")

logger = logging.getLogger("tridnn")

_VARIABLE = "TRIDNN_MAX_SHAPES"
_MOST_DROPPED = 65536  # that are remembered, to notice one that comes back


class ShapeCache(Generic[T]):
    """It drops the least recently used past its capacity, and warns once when a shape that it dropped comes back."""

    def __init__(self, owner: str, capacity: int | None = None, default: int = 256) -> None:
        """Without a `capacity`, that is TRIDNN_MAX_SHAPES, or else `default`. `owner` is for the warning."""
        self._owner, self._capacity, self._default = owner, checked_capacity(capacity), default
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._dropped: set[int] = set()
        self._has_warned = False
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """A key's entry, from `make` if there is none. Shapes that are known do not wait while that runs."""
        with self._lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return found
        capacity = self._capacity or _capacity_in_environment() or self._default
        made = make()
        with self._lock:
            made = self._entries.setdefault(key, made)
            if hash(key) in self._dropped and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"{self._owner} meets more than the {capacity} input shapes that it keeps, and is planning again "
                    f"for those that it dropped; raise its max_shapes, or {_VARIABLE}"
                )
            while len(self._entries) > capacity:
                dropped, _ = self._entries.popitem(last=False)
                if len(self._dropped) < _MOST_DROPPED:
                    self._dropped.add(hash(dropped))
        return made

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._dropped.clear()


def checked_capacity(max_shapes: object) -> int | None:
    return None if max_shapes is None else fields.integer(max_shapes, "max_shapes", least=1)


def _capacity_in_environment() -> int | None:
    if not (chosen := os.environ.get(_VARIABLE)):
        return None
    if not chosen.isdecimal() or not int(chosen):
        raise BadParamError(f"{_VARIABLE} is {chosen[:20]!r}, expected a positive integer")
    return int(chosen)
