"""A graph's list of execution plans, as cuDNN's heuristics, engines and filters make it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.registry import ENGINES
from ..execution.engine_config import EngineConfig
from ..planning.graph import OperationGraph
from ..planning.heuristics import Engine, EngineHeuristics, HeurMode
from .enums import behavior_note, heur_mode, knob_type, numerical_note

Bar = Callable[[EngineConfig], str | None]
"""It gives the reason why a config is not wanted, or None."""
_LISTED = 8  # by one heuristic mode, since programs that tune compile them all


@dataclass(frozen=True)
class knob:
    """A knob's range, both ends included."""

    type: knob_type = knob_type.NOT_SET
    max_value: int = 0
    min_value: int = 0
    stride: int = 1


def numerical_notes(config: EngineConfig) -> set[numerical_note]:
    return {numerical_note[note.name] for note in config.numerical_notes if note.name in numerical_note.__members__}


def behavior_notes(config: EngineConfig) -> set[behavior_note]:
    """On the CPU they are those of a GPU, so that a program takes the same path on both."""
    return {behavior_note.RUNTIME_COMPILATION} | {behavior_note[note.name] for note in config.behavior_notes}


def engine_configs(graph: OperationGraph, index: int) -> list[EngineConfig]:
    """What the values of an engine's one knob, KERNEL_CFG, stand for. The engine must run some part of the graph."""
    if not 0 <= index < len(ENGINES):
        raise BadParamError(f"the engine is {index}, expected 0 to {len(ENGINES) - 1}")
    try:
        return Engine(graph, index).engine_configs
    except NotSupportedError as refusal:
        raise BadParamError(str(refusal)) from None


def config_with(graph: OperationGraph, index: int, knobs: Mapping[knob_type, int]) -> EngineConfig:
    configs = engine_configs(graph, index)
    if unknown := [name for name in knobs if name is not knob_type.KERNEL_CFG]:
        raise BadParamError(f"engine {index} has no knob {unknown[0]}, only KERNEL_CFG")
    if not 0 <= (value := knobs.get(knob_type.KERNEL_CFG, 0)) < len(configs):
        raise BadParamError(f"KERNEL_CFG is {value}, expected 0 to {len(configs) - 1} for engine {index}")
    return configs[value]


def _ranked(graph: OperationGraph, mode: heur_mode) -> Iterator[EngineConfig]:
    """The config that `graph.plan()` would take, and then the others but for Winograd's and FFT's."""
    if mode is not heur_mode.FALLBACK:
        yield graph.config()
    configs = EngineHeuristics(graph, HeurMode.FALLBACK if mode is heur_mode.FALLBACK else HeurMode.A).engine_configs
    yield from (config for config in configs if not any(choice.transforms for choice in config.choices))


class Candidates:
    """Configs in the order in which they were added. Heuristics are asked only as far as the list is read."""

    def __init__(self, graph: OperationGraph, bars: list[Bar]) -> None:
        self._graph, self._bars = graph, bars
        self._listed: list[EngineConfig] = []
        self._pending: Iterator[EngineConfig] = iter(())
        self._modes: list[heur_mode] = []

    def add(self, configs: Iterable[EngineConfig]) -> None:
        self._pending = itertools.chain(self._pending, configs)

    def add_heuristic(self, mode: heur_mode) -> None:
        self._modes.append(mode)
        self.add(itertools.islice(self._unlisted(mode), _LISTED))

    def __iter__(self) -> Iterator[EngineConfig]:
        for index in itertools.count():
            if index == len(self._listed):
                self._listed += itertools.islice(self._pending, 1)
            if index == len(self._listed):
                return
            yield self._listed[index]

    def count(self) -> int:
        return sum(1 for _ in self)

    def at(self, index: int) -> EngineConfig:
        if found := index >= 0 and next(itertools.islice(self, index, None), None):
            return found
        raise BadParamError(f"the plan index is {index}, and the graph has {self.count()} execution plan(s)")

    def objection(self, config: EngineConfig) -> str | None:
        return next(filter(None, (bar(config) for bar in self._bars)), None)

    def allowed(self) -> Iterator[int]:
        """The indices of those that no filter bars. If all are barred, the heuristics' best other one is added."""
        has_any = False
        for index, config in enumerate(self):
            if not self.objection(config):
                has_any = True
                yield index
        if has_any:
            return
        with contextlib.suppress(StopIteration):
            others = (config for mode in self._modes for config in self._unlisted(mode))
            self._listed.append(next(config for config in others if not self.objection(config)))
            yield len(self._listed) - 1
            return
        if not self._listed:
            raise NotSupportedError("the graph has no execution plans; call create_execution_plans first")
        raise NotSupportedError(f"every execution plan is barred. The first, since {self.objection(self._listed[0])}")

    def _unlisted(self, mode: heur_mode) -> Iterator[EngineConfig]:
        for config in _ranked(self._graph, mode):
            if not any(config.choices == own.choices and config.groups is own.groups for own in self._listed):
                yield config
