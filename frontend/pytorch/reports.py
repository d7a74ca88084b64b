"""Where each operator of a compiled model ran, and why."""

import contextvars
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...layouts.errors import BadParamError
from ..execution.plan import ExecutionPlan
from .nodes import layer_name, operator_name

_LAYERS_SHOWN = 4


class Placement(NamedTuple):
    """One operator of a compiled model, and the side that ran it."""

    layer: str
    """The path of the module that called it, which is empty for the model itself."""
    operator: str
    reason: str | None = None
    """Why it was left to torch, if it was."""

    @classmethod
    def of(cls, node: Node, reason: str | None) -> "Placement":
        return cls(layer_name(node), operator_name(node), reason)


@dataclass(frozen=True)
class Report:
    """What ran where in one call. Views, which cost nothing on either side, are not listed."""

    placements: list[Placement] = field(default_factory=list)
    plans: list[ExecutionPlan] = field(default_factory=list)
    """In the order in which they ran."""

    @property
    def taken(self) -> list[Placement]:
        return [placement for placement in self.placements if placement.reason is None]

    @property
    def left(self) -> list[Placement]:
        return [placement for placement in self.placements if placement.reason is not None]

    def __str__(self) -> str:
        groups = sum(len(plan.engine_config.groups) for plan in self.plans)
        lines = [
            f"tridnn ran {len(self.taken)} of {len(self.placements)} operators, "
            f"as {groups} fusion group(s) in {len(self.plans)} plan(s)."
        ]
        alike: dict[tuple[str, str | None], list[str]] = {}
        for layer, operator, reason in self.left:
            alike.setdefault((operator, reason), []).append(layer or "the model")
        for (operator, reason), layers in alike.items():
            names = list(dict.fromkeys(layers))
            places = ", ".join(names[:_LAYERS_SHOWN]) + " and others" * (len(names) > _LAYERS_SHOWN)
            lines.append(f"Left to torch: {len(layers)} x {operator} in {places}: {reason}.")
        return "\n".join(lines)


_current: contextvars.ContextVar[Report | None] = contextvars.ContextVar("report", default=None)


def report(compiled: Callable[..., Any], *arguments: Any, **options: Any) -> Report:
    """Call a model that was compiled with this backend, once and without gradients, and say what ran where."""
    found = observed(compiled, *arguments, **options)
    if not found.placements:
        raise BadParamError(
            "the call ran no operator through tridnn's backend; "
            "pass the result of torch.compile, for a model that torch can trace"
        )
    return found


def observed(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Report:
    """The report of one call without gradients. It is empty if no imported graph ran."""
    token = _current.set(found := Report())
    try:
        with torch.no_grad():
            function(*arguments, **options)
    finally:
        _current.reset(token)
    return found


def note_placements(placements: Iterable[Placement]) -> None:
    if current := _current.get():
        current.placements.extend(placements)


def note_plan(make: Callable[[], ExecutionPlan | None]) -> None:
    if (current := _current.get()) and (plan := make()):
        current.plans.append(plan)
