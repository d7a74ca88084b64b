"""An engine config: one way to run each fusion group of a graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...ops.engine.notes import BehaviorNote, NumericalNote
from ...ops.ir.graph import Graph
from ...ops.passes.group import Group
from ...ops.program.device import Backend
from ...ops.program.program import Program
from ...ops.selection import Choice, program_for, survey
from ..core.handle import Handle
from ..storage.files import dump_plan, parse_plan


@dataclass(frozen=True)
class EngineConfig:
    """One way to run a graph on a device: an engine and its knobs for each fusion group."""

    handle: Handle
    graph: Graph = field(repr=False)
    choices: tuple[Choice, ...]
    """One per group of `groups`."""
    groups: tuple[Group, ...] = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_config, (dump_config(self), self.handle)

    @property
    def tag(self) -> str:
        return "_".join(choice.tag for choice in self.choices)

    @property
    def engine_names(self) -> tuple[str, ...]:
        return tuple(choice.engine.name for choice in self.choices)

    @property
    def knobs(self) -> tuple[dict[str, int], ...]:
        """The knobs' values by name, for each fusion group."""
        return tuple(choice.config._asdict() for choice in self.choices)

    @property
    def numerical_notes(self) -> frozenset[NumericalNote]:
        return frozenset().union(*(choice.notes for choice in self.choices))

    @property
    def behavior_notes(self) -> frozenset[BehaviorNote]:
        if self.handle.description.backend is Backend.CUDA:
            return frozenset([BehaviorNote.RUNTIME_COMPILATION])
        return frozenset()

    @cached_property
    def program(self) -> Program:
        """The steps that the choices lower to, not yet compiled."""
        return program_for(self.groups, self.choices, self.handle.description)

    @property
    def workspace_size(self) -> int:
        """The bytes of workspace that one execution needs. Asking compiles nothing."""
        return self.program.workspace_size

    @property
    def memory(self) -> int:
        """The bytes of the workspace, and of what the FFT engines' transforms take from torch's allocator."""
        return self.workspace_size + self.program.transform_memory

    def describe(self) -> str:
        return ", ".join(choice.describe() for choice in self.choices)


def dump_config(config: EngineConfig) -> str:
    """The config and its graph, in the plan format."""
    return dump_plan(config.graph, config.choices, config.handle.description)


def parse_config(text: str | bytes, handle: Handle) -> EngineConfig:
    """The config of a text in the plan format. Pickles name this function."""
    return EngineConfig(handle, *parse_plan(text, handle.description))


def ranked_configs(
    handle: Handle, graph: Graph, groups: tuple[Group, ...], preferred: Callable[[Choice], bool] = lambda _: True
) -> tuple[EngineConfig, ...]:
    """A graph's configs, best first: the exact ones, then those with TF32, then Winograd's and FFT's.

    In each tier, the n-th config takes each group's n-th choice, or its first where it has fewer. A group with no
    `preferred` choice in a tier takes its best exact one.
    """

    def tier_of(choice: Choice) -> int:
        return 2 if choice.transforms else int(choice.uses_tf32)

    surveys = [survey(group, handle.description).choices for group in groups]
    exact = [sorted(choices, key=lambda c: (tier_of(c), not preferred(c)))[:1] for choices in surveys]
    configs = []
    for tier in range(3):
        options = [[c for c in choices if tier_of(c) == tier and preferred(c)] for choices in surveys]
        for rank in range(max(map(len, options))):
            chosen = []
            for found, best in zip(options, exact, strict=True):
                if rank < len(found):
                    chosen.append(found[rank])
                elif found:
                    chosen.append(found[0])
                else:
                    chosen.append(best[0])
            configs.append(EngineConfig(handle, graph, tuple(chosen), groups))
    return tuple(configs)
