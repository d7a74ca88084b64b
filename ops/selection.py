"""The choice of an engine and a config for a fusion group, and the steps that follow from it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..layouts import fields
from ..layouts.errors import BadParamError, NotSupportedError
from .engine.notes import NumericalNote
from .engine.protocol import Declined, Engine
from .fusion.batch import batched
from .ir.tensor import Scratch
from .passes.group import Group
from .program import tritons
from .program.device import Device
from .program.program import Program, Step
from .registry import ENGINES
from .runtime import store


@dataclass(frozen=True)
class Choice:
    """One way to run one group: an engine and its config, with their notes and estimated time."""

    engine: Engine
    config: Any
    notes: frozenset[NumericalNote] = frozenset()
    microseconds: float = field(default=0.0, compare=False)
    unfused: bool = field(default=False, compare=False)

    @property
    def uses_tf32(self) -> bool:
        return bool(getattr(self.config, "tf32", False))

    @property
    def transforms(self) -> frozenset[NumericalNote]:
        """The notes of methods that mix many inputs before they multiply, and so round and spread NaN differently."""
        return self.notes & {NumericalNote.WINOGRAD, NumericalNote.FFT}

    @property
    def tag(self) -> str:
        knobs = "".join(f"_{name}={value}" for name, value in self.config._asdict().items())
        return f"eng{ENGINES.index(self.engine)}_{self.engine.name}{knobs}"

    def describe(self) -> str:
        knobs = ", ".join(f"{name}={value}" for name, value in self.config._asdict().items())
        return f"{self.engine.name}({knobs})"


class Survey(NamedTuple):
    """The engines' answers for one group on one device."""

    choices: tuple[Choice, ...]
    """Fastest first, by estimate."""
    declined: dict[str, str]
    """The reason, by engine name."""


def _rank(choice: Choice) -> float:
    """A choice's sort key, in microseconds.

    An unfused prologue is penalised, so that it wins only by more than the estimates' errors.
    """
    return 1.2 * choice.microseconds + 10 if choice.unfused else choice.microseconds


@functools.lru_cache(maxsize=256)
def survey(group: Group, device: Device) -> Survey:
    """Ask every engine that knows this kind of group. Raises NotSupportedError, with their reasons, if all decline."""
    if warning := tritons.unknown_triton_warning():
        store.warn_once(warning)
    choices = []
    declined = {}
    for engine in ENGINES:
        if isinstance(group.anchor, engine.anchors):
            try:
                found = engine.candidates(group, device)
                choices += [Choice(engine, c.config, c.notes, c.microseconds, c.unfused) for c in found]
            except Declined as reason:
                declined[engine.name] = str(reason)
    if not choices:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
        raise NotSupportedError(f"no engine runs {group.describe()} on {device.name} ({reasons})")
    return Survey(tuple(sorted(choices, key=_rank)), declined)


def knob_ranges(engine: Engine, group: Group, device: Device) -> dict[str, tuple[int, ...]]:
    """The values of each field of the engine's configs. Empty if it declines the group."""
    configs = [choice.config for choice in survey(group, device).choices if choice.engine == engine]
    if not configs:
        return {}
    ranges = {}
    for name in configs[0]._fields:
        offered = {getattr(config, name) for config in configs}
        ranges[name] = tuple(sorted(offered.union(engine.knobs.get(name, ()))))
    return ranges


def choice_with(engine: Engine, knobs: Mapping[str, int], group: Group, device: Device) -> Choice:
    """The engine's best choice with these knobs. Raises, with the cause, unless they are in range and work together."""
    found = survey(group, device)
    ranges = knob_ranges(engine, group, device)
    own = sorted((choice for choice in found.choices if choice.engine == engine), key=lambda choice: choice.uses_tf32)
    if not own:
        reason = found.declined.get(engine.name, "it serves other operations")
        raise NotSupportedError(f"{engine.name} does not run {group.describe()} on {device.name}: {reason}")
    for name, value in knobs.items():
        if name not in ranges:
            raise BadParamError(f"{engine.name} has no knob {name!r}, expected one of {list(ranges)}")
        if fields.integer(value, f"{engine.name}: the knob {name}") not in ranges[name]:
            shown = list(ranges[name]) if len(ranges[name]) < 20 else f"{ranges[name][0]} to {ranges[name][-1]}"
            raise BadParamError(f"{engine.name}: the knob {name} is {value}, expected one of {shown}")

    def differences(choice: Choice) -> set[str]:
        return {name for name, value in knobs.items() if getattr(choice.config, name) != value}

    # The fields without a range of their own settle the notes, so they have to be some candidate's.
    reachable = [choice for choice in own if differences(choice) <= engine.knobs.keys()]
    exact_first = sorted(reachable, key=lambda choice: bool(differences(choice)))
    refusals = []
    for nearest in exact_first:
        choice = replace(nearest, config=nearest.config._replace(**{name: int(v) for name, v in knobs.items()}))
        try:
            if engine.check and choice != nearest:
                engine.check(group, choice.config, device)
            return choice
        except Declined as refusal:
            refusals.append(str(refusal))
    reason = refusals[0] if refusals else "no candidate has that combination"
    raise NotSupportedError(f"{engine.name} does not run {group.describe()} with {dict(knobs)}: {reason}")


def lower(groups: Sequence[Group], choices: Sequence[Choice], device: Device) -> list[Sequence[Step]]:
    """The steps of each group."""
    tensors = (tensor for group in groups for operation in group.operations for tensor in operation.ports.values())
    scratch = Scratch(min(0, *(min(tensor.id, tensor.storage.id) for tensor in tensors)) - 1)
    return [choice.engine.lower(g, choice.config, device, scratch) for g, choice in zip(groups, choices, strict=True)]


def program_for(groups: Sequence[Group], choices: Sequence[Choice], device: Device) -> Program:
    return program_of(lower(groups, choices, device))


def program_of(stages: Sequence[Sequence[Step]]) -> Program:
    """The groups' steps in order, except that those on weights alone come first, and share launches."""
    program = Program(tuple(step for steps in stages for step in steps))
    on_weights, rest = program.hoist([uid for uid, tensor in program.tensors.items() if tensor.is_weight])
    return Program((*batched(on_weights.steps), *rest.steps))
