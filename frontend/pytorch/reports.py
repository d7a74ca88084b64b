"""Where each operator of a compiled model ran, and why."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...layouts.errors import BadParamError
from ...ops.runtime.torch_private import tree_leaves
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
    backward: "Report | None" = None
    """In the report of a training step, the part that is of the backward pass."""

    @property
    def taken(self) -> list[Placement]:
        return [placement for placement in self.placements if placement.reason is None]

    @property
    def left(self) -> list[Placement]:
        return [placement for placement in self.placements if placement.reason is not None]

    @property
    def _summary(self) -> str:
        groups = sum(len(plan.engine_config.groups) for plan in self.plans)
        counts = f"{len(self.taken)} of {len(self.placements)} operators"
        return f"{counts}, as {groups} fusion group(s) in {len(self.plans)} plan(s)"

    def __str__(self) -> str:
        lines = [f"tridnn ran {self._summary}."]
        if self.backward:
            lines.append(f"Of those, the backward pass had {self.backward._summary}.")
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
    return _nonempty(observed(compiled, *arguments, **options))


def training_report(compiled: Callable[..., Any], *arguments: Any, **options: Any) -> Report:
    """As `report`, for a forward and a backward pass. No parameter's `grad` changes, but running statistics do."""
    with _recording() as forward, torch.enable_grad():
        results = tree_leaves(compiled(*arguments, **options))
    _nonempty(forward)
    outputs = [y for y in results if isinstance(y, torch.Tensor) and y.grad_fn]
    if not outputs:
        raise BadParamError("no result of the call needs a gradient, so there is no backward pass to report")
    with _recording() as backward, torch.autograd.set_multithreading_enabled(False):
        torch.autograd.grad(outputs, _leaves_of(outputs), list(map(torch.ones_like, outputs)), allow_unused=True)
    return Report(forward.placements + backward.placements, forward.plans + backward.plans, backward)


def _leaves_of(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward pass from these would give gradients."""
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += (earlier for earlier, _ in step.next_functions)
    return [step.variable for step in seen if hasattr(step, "variable")]


def _nonempty(found: Report) -> Report:
    if not found.placements:
        raise BadParamError(
            "the call ran no operator through tridnn's backend; "
            "pass the result of torch.compile, for a model that torch can trace"
        )
    return found


def observed(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Report:
    """The report of one call without gradients. It is empty if no imported graph ran."""
    with _recording() as found, torch.no_grad():
        function(*arguments, **options)
    return found


@contextlib.contextmanager
def _recording() -> Iterator[Report]:
    token = _current.set(found := Report())
    try:
        yield found
    finally:
        _current.reset(token)


def note_placements(placements: Iterable[Placement]) -> None:
    if current := _current.get():
        current.placements.extend(placements)


def note_plan(make: Callable[[], ExecutionPlan | None]) -> None:
    if (current := _current.get()) and (plan := make()):
        current.plans.append(plan)
