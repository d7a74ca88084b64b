"""Predicates on configs and plans, and cuDNN's way to apply them."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from ...layouts import fields
from ...ops.engine.notes import BehaviorNote, NumericalNote
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan

Candidate = TypeVar("Candidate", EngineConfig, ExecutionPlan)
Predicate = Callable[[EngineConfig | ExecutionPlan], bool]


def filter_configs(candidates: Iterable[Candidate], *rejects: Callable[[Candidate], bool]) -> list[Candidate]:
    """The configs or plans for which no predicate is true. Unlike cuDNN's `filter`, it leaves its source whole."""
    return [candidate for candidate in candidates if not any(reject(candidate) for reject in rejects)]


def has_numerical_note(note: NumericalNote) -> Predicate:
    fields.instance(note, NumericalNote, "the note")
    return lambda candidate: note in candidate.numerical_notes


def has_behavior_note(note: BehaviorNote) -> Predicate:
    fields.instance(note, BehaviorNote, "the note")
    return lambda candidate: note in candidate.behavior_notes


def exceeds_workspace(limit: int) -> Predicate:
    """A predicate for candidates that need more than `limit` bytes, counting what FFT transforms allocate."""
    limit = fields.integer(limit, "the workspace limit", least=0)
    return lambda candidate: candidate.memory > limit
