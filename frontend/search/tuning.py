"""`plan(tune=True)`: each group's fastest choice by measurement, remembered in memory and on disk."""

import functools
import time
from collections.abc import Hashable, Sequence

from ...ops.passes.canonical import canonical_form
from ...ops.passes.group import Group
from ...ops.selection import Choice
from ..core.handle import Handle
from ..execution.engine_config import EngineConfig
from ..storage import tuning_cache
from .options import Options
from .timing import SamplingTechnique
from .trial import ONE_AT_A_TIME, deadline_after, try_choices

_HOPELESS = 1.6  # times the best estimate
_HOPELESS_ENGINE = 3.0
_MOST_CLOSE = 19


def tune(options: Options, budget: float | None) -> EngineConfig:
    """The config with each group's fastest choice, from the tuning cache or by measurement.

    A search that the budget or a lack of memory cuts short is not cached.
    """
    deadline = deadline_after(budget)
    if all(len(choices) == 1 for choices in options.choices):
        return options.config(choice for (choice,) in options.choices)
    graph_key = tuning_cache.graph_key(options.handle, options.graph, options.key)
    if known := tuning_cache.load(graph_key, options.groups, options.handle.description, options.admits):
        return options.config(known)
    pairs = zip(options.groups, options.choices, strict=True)
    return options.config([_winner(group, choices, options, deadline) for group, choices in pairs])


def _winner(group: Group, choices: tuple[Choice, ...], options: Options, deadline: float) -> Choice:
    """A group's fastest choice. Groups with one canonical form share it, in this graph and in any other."""
    candidates = shortlist(choices)
    if len(candidates) == 1:
        return candidates[0]
    key = tuning_cache.group_key(options.handle, group, choices)
    if known := tuning_cache.load(key, [group], options.handle.description, options.admits):
        return known[0]
    fastest, is_final = _fastest(group, candidates, options.handle, deadline)
    if is_final:
        tuning_cache.save(key, "".join(f"{operation.tag}_" for operation in group.operations), [fastest])
    return fastest


def shortlist(choices: Sequence[Choice]) -> list[Choice]:
    """The choices that might win, and the best of each engine that is not far behind, since estimates err."""
    least = choices[0].microseconds
    close = sorted((c for c in choices if c.microseconds <= _HOPELESS * least), key=lambda c: c.microseconds)
    engines_best = {choice.engine: choice for choice in reversed(choices)}.values()
    kept = {choices[0], *close[:_MOST_CLOSE], *(c for c in engines_best if c.microseconds <= _HOPELESS_ENGINE * least)}
    return [choice for choice in choices if choice in kept]


@functools.lru_cache(maxsize=1024)
def _cache_slot(*key: Hashable) -> list[Choice]:
    """A group's entry in the in-memory tuning cache: a list that is empty, or holds its fastest choice."""
    return []


def _fastest(group: Group, candidates: Sequence[Choice], handle: Handle, deadline: float) -> tuple[Choice, bool]:
    """A group's fastest choice, and whether it was measured against all its rivals."""
    with ONE_AT_A_TIME:  # a thread that waits here then finds the choice of the one before it
        slot = _cache_slot(canonical_form(group), tuple(candidates), handle.description)
        if slot:
            return slot[0], True
        if time.monotonic() >= deadline:
            return candidates[0], False
        outcome = try_choices(group, candidates, handle, SamplingTechnique.MEDIAN_OF_THREE, deadline)
        if not outcome.microseconds:
            raise outcome.failure(group)
        fastest = min(outcome.microseconds, key=outcome.microseconds.__getitem__)
        if outcome.settles(candidates):
            slot.append(fastest)
        return fastest, bool(slot)
