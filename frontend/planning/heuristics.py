"""Finding engine configs for a graph: by heuristic, from the fallback list, or by engine index."""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ...layouts import fields
from ...layouts.errors import NotSupportedError
from ...ops.registry import ENGINES
from ...ops.selection import choice_with, knob_ranges, survey
from ..builders.base import Builder
from ..execution.engine_config import EngineConfig, ranked_configs
from .graph import OperationGraph


class HeurMode(enum.Enum):
    """cuDNN's heuristic modes. INSTANT, A and B rank by one cost model, and FALLBACK keeps to portable engines."""

    INSTANT = 0
    B = 1
    FALLBACK = 2
    A = 3


class _GraphQuery(Builder):
    """The base of the builders that need an operation graph."""

    def set_operation_graph(self, graph: OperationGraph) -> Self:
        return self._set(operation_graph=graph)

    def _graph(self) -> OperationGraph:
        return fields.instance(self._required("operation_graph"), OperationGraph, "the operation graph")


@dataclass(frozen=True)
class EngineHeuristics:
    """A graph's configs, as one heuristic mode ranks them."""

    graph: OperationGraph
    mode: HeurMode

    @property
    def engine_configs(self) -> list[EngineConfig]:
        """The configs in a new list, best first: the exact ones, those that use TF32, then Winograd and FFT."""
        graph = self.graph
        anything = self.mode is not HeurMode.FALLBACK
        return list(ranked_configs(graph.handle, graph.graph, graph.groups, lambda c: anything or c.engine.portable))

    @property
    def engine_config_count(self) -> int:
        return len(self.engine_configs)

    def describe(self) -> str:
        return "\n".join(config.describe() for config in self.engine_configs)


class EngineHeuristicsBuilder(_GraphQuery):
    """Builds an `EngineHeuristics`. It needs a graph, and the mode is INSTANT by default."""

    def set_heur_mode(self, mode: HeurMode) -> Self:
        return self._set(heur_mode=mode)

    def build(self) -> EngineHeuristics:
        mode = fields.instance(self._fields.get("heur_mode", HeurMode.INSTANT), HeurMode, "the heuristic mode")
        return EngineHeuristics(self._graph(), mode)


class EngineFallbackList(EngineHeuristics):
    """A graph's configs on the portable engines, best first."""

    @property
    def fallback_list(self) -> list[EngineConfig]:
        return self.engine_configs


class EngineFallbackListBuilder(_GraphQuery):
    """Builds an `EngineFallbackList`. It needs a graph."""

    def build(self) -> EngineFallbackList:
        return EngineFallbackList(self._graph(), HeurMode.FALLBACK)


class Knob(NamedTuple):
    """A field of an engine's configs. Not every combination of several knobs' values works."""

    name: str
    values: tuple[int, ...]

    @property
    def min_value(self) -> int:
        return self.values[0]

    @property
    def max_value(self) -> int:
        return self.values[-1]


@dataclass(frozen=True)
class Engine:
    """One engine on one graph. It runs the fusion groups that it can, and the rest get their best choice."""

    graph: OperationGraph
    index: int

    def __post_init__(self) -> None:
        surveys = [survey(group, self.graph.handle.description) for group in self.graph.groups]
        if not any(choice.engine.name == self.name for found in surveys for choice in found.choices):
            reasons = [found.declined[self.name] for found in surveys if self.name in found.declined]
            reason = reasons[0] if reasons else "it serves other operations"
            raise NotSupportedError(f"engine {self.index} ({self.name}) does not run {self.graph.tag}: {reason}")

    @property
    def name(self) -> str:
        return ENGINES[self.index].name

    @property
    def tag(self) -> str:
        return f"{self.graph.tag}eng{self.index}"

    @property
    def engine_configs(self) -> list[EngineConfig]:
        """This engine's configs, best first."""
        graph = self.graph
        return list(ranked_configs(graph.handle, graph.graph, graph.groups, lambda c: c.engine.name == self.name))

    @property
    def supported_knobs(self) -> tuple[Knob, ...]:
        """The engine's knobs, with the values that every group which it serves can take."""
        device = self.graph.handle.description
        per_group = (knob_ranges(ENGINES[self.index], group, device) for group in self.graph.groups)
        ranges = [found for found in per_group if found]
        if not ranges:
            return ()
        knobs = []
        for name, values in ranges[0].items():
            shared = tuple(value for value in values if all(value in found[name] for found in ranges))
            knobs.append(Knob(name, shared))
        return tuple(knobs)

    def describe(self) -> str:
        return f"engine {self.index} ({self.name}) for {self.graph.tag}"


class EngineBuilder(_GraphQuery):
    """Builds an `Engine`. It needs a graph and an engine index."""

    def set_global_engine_idx(self, index: int) -> Self:
        """The engine's index, from 0 to the graph's `engine_count` - 1."""
        return self._set(global_engine_idx=index)

    def build(self) -> Engine:
        """The engine. Raises NotSupportedError, with its reason, if it runs no part of the graph."""
        index = fields.integer(self._required("global_engine_idx"), "the engine index", 0, len(ENGINES) - 1)
        return Engine(self._graph(), index)


class EngineConfigBuilder(Builder):
    """Builds an `EngineConfig`. It needs an engine, and knobs are optional."""

    def set_engine(self, engine: Engine) -> Self:
        return self._set(engine=engine)

    def set_knob_choice(self, knob: Knob | str, value: int) -> Self:
        name = knob.name if isinstance(knob, Knob) else fields.instance(knob, str, "the knob")
        return self._set(knobs={**self._fields.get("knobs", {}), name: value})

    def build(self) -> EngineConfig:
        """The engine's best config, by estimate, among those with the chosen knobs."""
        engine = fields.instance(self._required("engine"), Engine, "the engine")
        best = engine.engine_configs[0]
        knobs = self._fields.get("knobs")
        choices = []
        for group, choice in zip(best.groups, best.choices, strict=True):
            if knobs and choice.engine.name == engine.name:
                choices.append(choice_with(choice.engine, knobs, group, best.handle.description))
            else:
                choices.append(choice)
        return replace(best, choices=tuple(choices))
