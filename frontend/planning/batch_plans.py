"""The programs of a graph that is built once, and run at many batch sizes."""

import threading
from collections.abc import Hashable
from typing import Protocol

from ...layouts.errors import Error, NotSupportedError
from ...ops.ir.buckets import bucket_of
from ...ops.passes import stand_in
from ...ops.program.program import Program
from ...ops.selection import lower_for_buckets, program_of
from ..execution.engine_config import EngineConfig
from ..search.options import torch_allows_tf32
from .graph import OperationGraph


class NeedsOneBatchSize(NotSupportedError):
    """A graph cannot be built once for all batch sizes. The message names each operation that is in the way."""


class Programs(Protocol):
    """What gives a graph's program for a batch size. That is None for a graph whose sizes are all fixed."""

    def program(self, batch: int | None) -> Program:
        """The same object for all the sizes of a bucket. `Program.at` gives it for one of them."""

    def config(self, batch: int | None) -> EngineConfig | None:
        """The config for just this size, to show to the user, if it is known."""


class Plans:
    """A graph's programs, each planned when it is first asked for."""

    def __init__(self, graph: OperationGraph, tune: bool, is_stand_in: bool) -> None:
        """With `is_stand_in`, the graph is that of the stand-in batch, and serves all sizes from 2 on."""
        if is_stand_in:
            _require_any_batch(graph)
        self.graph, self._tune, self._lock = graph, tune, threading.Lock()
        self._planned: dict[Hashable, tuple[EngineConfig, Program]] = {}

    def program(self, batch: int | None) -> Program:
        return self._bucket(batch)[1]

    def config(self, batch: int | None) -> EngineConfig:
        config, _ = self._bucket(batch)
        if batch is None:
            return config
        graph = self._graph_for(batch)
        return EngineConfig(graph.handle, graph.graph, config.choices, graph.groups)

    def _bucket(self, batch: int | None) -> tuple[EngineConfig, Program]:
        largest = None if batch is None else bucket_of(batch)[-1]
        key = largest, torch_allows_tf32()
        with self._lock:
            if key not in self._planned:
                self._planned[key] = self._plan(largest)
            return self._planned[key]

    def _plan(self, largest: int | None) -> tuple[EngineConfig, Program]:
        if largest is None:
            config = self.graph.plan(self._tune).engine_config
            return config, config.program
        config = self._graph_for(largest).plan(self._tune).engine_config
        return config, program_of(lower_for_buckets(config.groups, config.choices, config.handle.description))

    def _graph_for(self, batch: int) -> OperationGraph:
        """It keeps the stand-in's groups. Cut anew, it might join tensors that are alike for this size alone."""
        graph = OperationGraph(self.graph.handle, stand_in.graph_for_batch(self.graph.graph, batch))
        vars(graph)["groups"] = tuple(stand_in.group_for_batch(group, batch) for group in self.graph.groups)
        return graph


def _require_any_batch(graph: OperationGraph) -> None:
    if names := dict.fromkeys(stand_in.obstacles(graph.groups)):
        raise NeedsOneBatchSize(f"{', '.join(names)} would pick or combine samples")
    try:
        stand_in.graph_for_batch(graph.graph, 2)
    except Error as error:
        raise NeedsOneBatchSize(f"a view does not follow the batch ({error})") from None
