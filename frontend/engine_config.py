"""An engine config: one way to run each fusion group of a graph."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..ops.engine import NumericalNote
from ..ops.engines import Choice, survey
from ..ops.graph import Graph
from ..ops.group import Group
from .handle import Handle


@dataclass(frozen=True)
class EngineConfig:
    handle: Handle
    graph: Graph = field(repr=False)
    choices: tuple[Choice, ...]
    """One per group of `groups`."""
    groups: tuple[Group, ...] = field(compare=False, repr=False)

    @property
    def tag(self) -> str:
        return "_".join(choice.tag for choice in self.choices)

    @property
    def engine_names(self) -> tuple[str, ...]:
        return tuple(choice.engine.name for choice in self.choices)

    @property
    def numerical_notes(self) -> frozenset[NumericalNote]:
        return frozenset().union(*(choice.notes for choice in self.choices))

    def describe(self) -> str:
        return ", ".join(choice.describe() for choice in self.choices)


def choices_for(group: Group, handle: Handle, tf32: bool) -> list[Choice]:
    """A group's choices, best first: those that use TF32 if that is wanted and there are any, else the exact ones."""
    choices = survey(group, handle.description).choices
    return [c for c in choices if tf32 and c.uses_tf32] or [c for c in choices if not c.uses_tf32]


def ranked_configs(
    handle: Handle, graph: Graph, groups: tuple[Group, ...], preferred: Callable[[Choice], bool] = lambda _: True
) -> tuple[EngineConfig, ...]:
    """The n-th config takes each group's n-th choice. Exact configs come before TF32 ones.

    A group keeps to its `preferred` choices if it has any.
    """
    configs = []
    for tf32 in (False, True):
        options = [choices_for(group, handle, tf32) for group in groups]
        options = [list(filter(preferred, choices)) or choices[:1] for choices in options]
        for rank in range(max(map(len, options))):
            configs.append(EngineConfig(handle, graph, tuple(c[rank if rank < len(c) else 0] for c in options), groups))
    return tuple(dict.fromkeys(configs))
