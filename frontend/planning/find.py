"""cuDNN's calls that gather a graph's configs, build their plans and time them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.runtime.compiler import precompile
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan
from ..search.filters import filter_configs
from ..search.options import Reject, predicate
from ..search.timing import SamplingTechnique
from ..search.trial import deadline_after, try_choices
from .graph import OperationGraph
from .heuristics import EngineHeuristicsBuilder, HeurMode
from .plan_cache import ExecutionPlanCache

logger = logging.getLogger("tridnn")

Source = Callable[[OperationGraph], Iterable[EngineConfig]]

_MODE_NAMES = {
    "heuristics_instant": HeurMode.INSTANT,
    "heuristics_mode_a": HeurMode.A,
    "heuristics_mode_b": HeurMode.B,
    "heuristics_fallback": HeurMode.FALLBACK,
}


def get_heuristics_list(
    modes: Sequence[HeurMode | str], graph: OperationGraph, reject: Reject | None = None
) -> list[EngineConfig]:
    """The configs of these modes, each once. A mode may be given by cuDNN's name, such as "heuristics_mode_a"."""
    configs: list[EngineConfig] = []
    for mode in fields.sequence(modes, "the heuristic modes"):
        if isinstance(mode, str) and mode not in _MODE_NAMES:
            raise BadParamError(f"a heuristic mode is {mode!r}, expected one of {', '.join(_MODE_NAMES)}")
        known = fields.instance(_MODE_NAMES[mode] if isinstance(mode, str) else mode, HeurMode, "a heuristic mode")
        configs += EngineHeuristicsBuilder().set_operation_graph(graph).set_heur_mode(known).build().engine_configs
    return filter_configs(dict.fromkeys(configs), predicate(reject))


def time_sorted_plan(
    candidates: Iterable[ExecutionPlan | EngineConfig],
    technique: SamplingTechnique = SamplingTechnique.MEDIAN_OF_THREE,
    budget: float | None = None,
) -> list[ExecutionPlan]:
    """The plans of one graph that run and give right values, fastest first, each with its `execution_time`.

    They run on scratch buffers, a fusion group at a time. After `budget` seconds, those not yet tried are left out.
    """
    deadline = deadline_after(budget)
    given = fields.sequence(candidates, "the candidates")
    configs = [
        c.engine_config if isinstance(c, ExecutionPlan) else fields.instance(c, EngineConfig, "a candidate")
        for c in given
    ]
    if len({(config.graph, config.handle.place) for config in configs}) > 1:
        raise BadParamError("the candidates are for several graphs or devices, expected one")
    if not configs:
        return []
    times = dict.fromkeys(configs, 0.0)
    for index, group in enumerate(configs[0].groups):
        choices = list(dict.fromkeys(config.choices[index] for config in times))
        outcome = try_choices(group, choices, configs[0].handle, technique, deadline)
        if not outcome.microseconds:
            raise outcome.failure(group)
        taken = outcome.microseconds
        times = {
            config: t + taken[config.choices[index]] for config, t in times.items() if config.choices[index] in taken
        }
    timed = [
        (candidate if isinstance(candidate, ExecutionPlan) else ExecutionPlan(config)).timed(times[config] / 1000)
        for candidate, config in zip(given, configs, strict=True)
        if config in times
    ]
    return sorted(timed, key=lambda plan: plan.execution_time or 0)


class EngineConfigGenerator:
    """Gathers a graph's configs from sources, and builds or times their plans.

    Each source maps a graph to configs. The default is heuristic mode A, which lists them all.
    """

    def __init__(self, sources: Sequence[Source] = ()) -> None:
        given: tuple[Any, ...] = fields.sequence(sources, "the sources")
        if not all(map(callable, given)):
            raise BadParamError("a source cannot be called, expected functions from a graph to its configs")
        self._sources: tuple[Source, ...] = given or (lambda graph: get_heuristics_list([HeurMode.A], graph),)

    def generate_engine_config(self, graph: OperationGraph, reject: Reject | None = None) -> list[EngineConfig]:
        """The sources' configs in order, each once, less those that `reject` is true for."""
        fields.instance(graph, OperationGraph, "the graph")
        configs = (fields.instance(c, EngineConfig, "what a source gave") for s in self._sources for c in s(graph))
        return filter_configs(dict.fromkeys(configs), predicate(reject))

    def get_plan(
        self, graph: OperationGraph, reject: Reject | None = None, max_plans: int = 1000
    ) -> list[ExecutionPlan]:
        """Plans in the sources' order, compiled in parallel. Those that do not fit the device are left out."""
        configs = self.generate_engine_config(graph, reject)
        most = fields.integer(max_plans, "max_plans", least=1)
        plans: list[ExecutionPlan] = []
        precompile((launch for c in configs[:most] for launch in c.program.launches), graph.handle.description)
        for config in configs:
            try:
                plans.append(ExecutionPlan(config))
            except NotSupportedError as reason:
                logger.info("%s: dropped %s: %s", graph.tag, config.describe(), reason)
            if len(plans) == most:
                break
        return plans

    def find_plan(
        self,
        graph: OperationGraph,
        reject: Reject | None = None,
        technique: SamplingTechnique = SamplingTechnique.MEDIAN_OF_THREE,
        budget: float | None = None,
    ) -> list[ExecutionPlan]:
        """The plans of the sources' configs, fastest first, as `time_sorted_plan` gives them."""
        return time_sorted_plan(self.generate_engine_config(graph, reject), technique, budget)

    def find_plan_and_cache(
        self,
        graph: OperationGraph,
        cache: ExecutionPlanCache,
        reject: Reject | None = None,
        technique: SamplingTechnique = SamplingTechnique.MEDIAN_OF_THREE,
        budget: float | None = None,
    ) -> ExecutionPlan:
        """The cached plan, or else the fastest, which is cached once it has won as often as the cache asks."""
        cached = fields.instance(cache, ExecutionPlanCache, "the cache").get_plan_from_cache(graph)
        if cached and not predicate(reject)(cached.engine_config):
            return cached
        plans = self.find_plan(graph, reject, technique, budget)
        if not plans:
            raise NotSupportedError(f"the sources gave no config for {graph.tag} that was not rejected")
        if cache.is_fastest_plan_stable(graph, plans[0].tag):
            cache.add_plan_to_cache(graph, plans[0])
        return plans[0]
