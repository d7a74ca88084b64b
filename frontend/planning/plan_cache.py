"""Plans kept in memory, by graph."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from ...layouts import fields
from ...layouts.errors import BadParamError
from ..core.handle import Handle
from ..execution.plan import ExecutionPlan
from .graph import OperationGraph

_Key = tuple[Handle, str]


@dataclass
class _Entry:
    """One graph's cached plan, and how many searches each plan's tag has won."""

    plan: ExecutionPlan | None = None
    wins: Counter[str] = field(default_factory=Counter)


class ExecutionPlanCache:
    """Plans in memory, by graph and handle. Past `capacity` graphs, the least recently used is dropped."""

    def __init__(self, name: str = "", capacity: int = 256) -> None:
        self.name = fields.instance(name, str, "the cache's name")
        self.capacity = fields.integer(capacity, "the cache's capacity", least=1)
        self._saturation_count = 1
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(entry.plan is not None for entry in self._entries.values())

    def set_saturation_count(self, count: int) -> None:
        """How many searches a plan must win before `is_fastest_plan_stable` says so."""
        self._saturation_count = fields.integer(count, "the saturation count", least=1)

    def add_plan_to_cache(self, graph: OperationGraph, plan: ExecutionPlan) -> None:
        """Cache a graph's plan. As in cuDNN, a plan that is there already stays."""
        key = _key(graph)
        config = fields.instance(plan, ExecutionPlan, "the plan").engine_config
        if (config.graph, config.handle.place) != (graph.graph, graph.handle.place):
            raise BadParamError(f"the {plan.describe()} was made for another graph or device than the one given")
        with self._lock:
            entry = self._entry(key)
            entry.plan = entry.plan or plan

    def get_plan_from_cache(self, graph: OperationGraph) -> ExecutionPlan | None:
        key = _key(graph)
        with self._lock:
            return self._entry(key).plan if key in self._entries else None

    def is_fastest_plan_stable(self, graph: OperationGraph, tag: str) -> bool:
        """Count one more win for the plan with this tag, and say whether it has reached the saturation count."""
        with self._lock:
            wins = self._entry(_key(graph)).wins
            wins[tag] += 1
            return wins[tag] >= self._saturation_count

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _entry(self, key: _Key) -> _Entry:
        """A key's entry, made if it is new and marked as the most recently used."""
        entry = self._entries.setdefault(key, _Entry())
        self._entries.move_to_end(key)
        if len(self._entries) > self.capacity:
            self._entries.popitem(last=False)
        return entry


def _key(graph: OperationGraph) -> _Key:
    """A graph's handle and JSON text. Unlike `==`, the text tells 0.0 from -0.0, and takes one NaN for another."""
    return fields.instance(graph, OperationGraph, "the graph").handle, graph.json_representation
