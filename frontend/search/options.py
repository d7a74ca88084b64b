"""The choices that `graph.plan` picks among, once the caller's limits are applied."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.attention.problem import Attention
from ...ops.engine.notes import NumericalNote
from ...ops.ir.graph import Graph
from ...ops.matmul.operation import MatMul
from ...ops.passes.group import Group
from ...ops.program.program import Evaluation, Program
from ...ops.runtime import store
from ...ops.runtime.progress import progress
from ...ops.selection import Choice, survey
from ..core.handle import Handle
from ..execution.engine_config import EngineConfig

Reject = Callable[[EngineConfig], bool]
"""As in cuDNN, true means that a config is not wanted."""


class Options:
    """Each fusion group's choices, best first, within the caller's limits on notes, workspace and configs."""

    def __init__(
        self,
        handle: Handle,
        graph: Graph,
        groups: tuple[Group, ...],
        allow: Iterable[NumericalNote],
        reject: Reject | None,
        workspace_limit: int | None,
    ) -> None:
        self.handle, self.graph, self.groups = handle, graph, groups
        self._allow = {fields.instance(n, NumericalNote, "an allowed note") for n in fields.sequence(allow, "allow")}
        self._limit = None if workspace_limit is None else fields.integer(workspace_limit, "workspace_limit", least=0)
        self._reject = predicate(reject)
        self._rejected: list[list[str]] = []
        self._between = 0  # bytes of the results that pass between groups
        if self._limit is not None:
            self._between = Program(tuple(Evaluation((), g.inputs, g.stored) for g in groups)).workspace_size
        self.choices = [self._choices(group) for group in progress(groups, "Planning", "group")]

    @property
    def key(self) -> dict[str, Any]:
        """What the choices depend on, besides the graph and the device."""
        return {
            "tf32": [any(choice.uses_tf32 for choice in choices) for choices in self.choices],
            "allow": sorted(note.name for note in self._allow),
            "workspace_limit": self._limit,
            "rejected": store.digest(repr(self._rejected)) if any(self._rejected) else None,
        }

    def admits(self, group: Group, choice: Choice) -> bool:
        """Whether one choice for a group is within the caller's limits."""
        fits = self._limit is None or self._memory(group, choice) <= self._limit
        return fits and self._is_eligible(group, choice) and not self._reject(self._alone(group, choice))

    def config(self, choices: Iterable[Choice]) -> EngineConfig:
        """The config of these choices. Raises if together they exceed the workspace limit."""
        config = EngineConfig(self.handle, self.graph, tuple(choices), self.groups)
        if self._limit is not None and config.memory > self._limit:
            raise NotSupportedError(f"{self.graph.tag} needs {config.memory} bytes, past the limit of {self._limit}")
        return config

    def _choices(self, group: Group) -> tuple[Choice, ...]:
        found = survey(group, self.handle.description, NumericalNote.REDUCED_PRECISION_REDUCTION in self._allow)
        eligible = [choice for choice in found.choices if self._is_eligible(group, choice)]
        wanted = [choice for choice in eligible if not self._reject(self._alone(group, choice))]
        self._rejected.append(sorted(choice.tag for choice in {*eligible} - {*wanted}))
        if not wanted:
            raise NotSupportedError(f"every config for {group.describe()} was rejected")
        if self._limit is None:
            return tuple(wanted)
        needs = {choice: self._memory(group, choice) for choice in wanted}
        if min(needs.values()) > self._limit:
            raise NotSupportedError(
                f"{group.describe()} needs a workspace of {min(needs.values())} bytes, past the limit of {self._limit}"
            )
        return tuple(choice for choice in wanted if needs[choice] <= self._limit)

    def _alone(self, group: Group, choice: Choice) -> EngineConfig:
        """A config of one group, to show to the caller's `reject`."""
        return EngineConfig(self.handle, self.graph, (choice,), (group,))

    def _is_eligible(self, group: Group, choice: Choice) -> bool:
        """Whether the caller allows a choice's transforms, and torch its use of TF32."""
        return choice.transforms <= self._allow and (not choice.uses_tf32 or torch_allows_tf32(group))

    def _memory(self, group: Group, choice: Choice) -> int:
        """The bytes of a choice's own temporaries, and of the results that pass between groups."""
        outside = frozenset(tensor.id for tensor in (*group.inputs, *group.stored))
        program = Program(self._alone(group, choice).program.steps, outside)
        return self._between + program.workspace_size + program.transform_memory


def predicate(reject: Reject | None) -> Reject:
    """`reject`, checked to be callable. None becomes a function that rejects nothing."""
    if reject is not None and not callable(reject):
        raise BadParamError(f"reject is a {type(reject).__name__}, expected a function from a config to a bool")
    return (lambda _: False) if reject is None else reject


def torch_allows_tf32(group: Group | None = None) -> bool:
    """Whether torch's switch for convolutions allows TF32 and, for matmul or attention, its switch for matmuls too."""
    backends: Any = torch.backends
    allowed = backends.cudnn.conv.fp32_precision == "tf32"  # `allow_tf32` sets it, and may refuse to be read
    is_matmul = group is not None and isinstance(group.anchor, MatMul | Attention)
    return allowed and (not is_matmul or backends.cuda.matmul.fp32_precision == "tf32")
