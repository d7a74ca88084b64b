"""Finding engine configs for a graph: by heuristic, from the fallback list, or by engine index."""

import enum
from dataclasses import dataclass
from typing import Self

from ..layouts import fields
from ..layouts.errors import NotSupportedError
from ..ops.engines import ENGINES, survey
from .builders.base import Builder
from .engine_config import EngineConfig, ranked_configs
from .graph import OperationGraph


class HeurMode(enum.Enum):
    """INSTANT, A and B are the same ranking, by a cost model. FALLBACK keeps to the portable engines."""

    INSTANT = 0
    B = 1
    FALLBACK = 2
    A = 3


class _GraphQuery(Builder):
    def set_operation_graph(self, graph: OperationGraph) -> Self:
        return self._set(operation_graph=graph)

    def _graph(self) -> OperationGraph:
        return fields.instance(self._required("operation_graph"), OperationGraph, "the operation graph")


@dataclass(frozen=True)
class EngineHeuristics:
    graph: OperationGraph
    mode: HeurMode

    @property
    def engine_configs(self) -> list[EngineConfig]:
        """A new list, best first. For FLOAT data the exact configs precede those that use TF32."""
        graph, anything = self.graph, self.mode is not HeurMode.FALLBACK
        return list(ranked_configs(graph.handle, graph.graph, graph.groups, lambda c: anything or c.engine.portable))

    @property
    def engine_config_count(self) -> int:
        return len(self.engine_configs)

    def describe(self) -> str:
        return "\n".join(config.describe() for config in self.engine_configs)


class EngineHeuristicsBuilder(_GraphQuery):
    def set_heur_mode(self, mode: HeurMode) -> Self:
        return self._set(heur_mode=mode)

    def build(self) -> EngineHeuristics:
        mode = fields.instance(self._fields.get("heur_mode", HeurMode.INSTANT), HeurMode, "the heuristic mode")
        return EngineHeuristics(self._graph(), mode)


class EngineFallbackList(EngineHeuristics):
    @property
    def fallback_list(self) -> list[EngineConfig]:
        return self.engine_configs


class EngineFallbackListBuilder(_GraphQuery):
    def build(self) -> EngineFallbackList:
        return EngineFallbackList(self._graph(), HeurMode.FALLBACK)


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
        configs = ranked_configs(graph.handle, graph.graph, graph.groups, lambda c: c.engine.name == self.name)
        return [config for config in configs if self.name in config.engine_names]

    def describe(self) -> str:
        return f"engine {self.index} ({self.name}) for {self.graph.tag}"


class EngineBuilder(_GraphQuery):
    def set_global_engine_idx(self, index: int) -> Self:
        """From 0 to the graph's `engine_count` - 1."""
        return self._set(global_engine_idx=index)

    def build(self) -> Engine:
        """Raises NotSupportedError, with the engine's reason, if it runs no part of the graph."""
        index = fields.integer(self._required("global_engine_idx"), "the engine index", 0, len(ENGINES) - 1)
        return Engine(self._graph(), index)


class EngineConfigBuilder(Builder):
    def set_engine(self, engine: Engine) -> Self:
        return self._set(engine=engine)

    def build(self) -> EngineConfig:
        """The engine's best config, by estimate."""
        return fields.instance(self._required("engine"), Engine, "the engine").engine_configs[0]
