"""Launch a long program as one CUDA graph, once it has run on the same addresses a few times.

A launch costs the host a few microseconds, which for a network at a small batch is more than the GPU's time. torch's
allocator hands out the same few addresses call after call, so a few graphs serve most callers.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from ctypes import c_void_p

from ...layouts.errors import ExecutionError
from . import driver

FEWEST_LAUNCHES = 8
"""A program with fewer gains too little."""
_MOST_GRAPHS, _MOST_COUNTED = 16, 256

_retired: list[c_void_p] = []
"""Graphs whose owners are gone. Destroying one from the garbage collector could break a capture that is under way."""


class Replays:
    """One program's graphs, by the addresses that each has. Its caller holds a lock and the device's context."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, c_void_p] = {}
        self._calls: Counter[Hashable] = Counter()
        self._patience = 3.0  # the calls after which addresses get a graph
        weakref.finalize(self, _retire, self._graphs)

    def replay(self, addresses: Hashable, stream: int) -> bool:
        """Launch the graph for these addresses, if there is one and the stream is not being captured itself."""
        graph = self._graphs.get(addresses)
        if graph is None or driver.is_capturing(stream):
            return False
        driver.launch_graph(graph, stream)
        return True

    def note(self, addresses: Hashable, stream: int, launch_all: Callable[[int], None]) -> None:
        """Count a call that was launched kernel by kernel. `launch_all` launches it again, on the stream given."""
        if len(self._calls) == _MOST_COUNTED:
            self._calls.clear()
        self._calls[addresses] += 1
        if self._calls[addresses] < self._patience or driver.is_capturing(stream):
            return
        del self._calls[addresses]
        if len(self._graphs) == _MOST_GRAPHS:
            _retired.append(self._graphs.pop(next(iter(self._graphs))))
            self._patience *= 2  # so that a caller with many sets of addresses does not pay for graph after graph
        with contextlib.suppress(IndexError):  # other plans' threads empty the list too
            while True:
                driver.destroy_graph(_retired.pop())
        try:
            self._graphs[addresses] = driver.captured(launch_all)
        except ExecutionError:  # a driver before 12.3 cannot capture a dependent launch
            self._patience = float("inf")


def _retire(graphs: dict[Hashable, c_void_p]) -> None:
    _retired.extend(graphs.values())
