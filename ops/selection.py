"""The choice of an engine and a config for a fusion group, and the steps that follow from it."""

import functools
import json
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..layouts import fields
from ..layouts.errors import BadParamError, NotSupportedError
from .attention.recognition import recognize_attention
from .engine.notes import NumericalNote
from .engine.protocol import Declined, Engine
from .fusion.batch import batched
from .gemm.problem import asks_for_fast_fp8
from .ir.graph import Graph
from .ir.tensor import Scratch
from .passes.canonical import canonical_form
from .passes.group import Group
from .passes.partition import partition
from .program import tritons
from .program.device import Backend, Device
from .program.program import Program, Step, steps_at
from .registry import ENGINES
from .runtime import store

_ONLY_BY_NAME = {"parts": 1, "height": 0, "fp8": 0, "pairs": 0, "wide": 0, "pixels": 0, "cluster_m": 1, "cluster_n": 1}
"""Knobs that have these values unless they are named, so that programs and files from before them keep their bits."""


@dataclass(frozen=True)
class Choice:
    """One way to run one group: an engine and its config, with their notes and estimated time."""

    engine: Engine
    config: Any
    notes: frozenset[NumericalNote] = frozenset()
    microseconds: float = field(default=0.0, compare=False)
    unfused: bool = field(default=False, compare=False)

    @classmethod
    def from_values(cls, index: int, knobs: dict[str, int], notes: list[str], *estimate: Any) -> "Choice":
        """The choice that has these `values`. No engine is asked whether it suits a group."""
        engine = ENGINES[index]
        return cls(engine, engine.config(**knobs), frozenset(NumericalNote[name] for name in notes), *estimate)

    @property
    def values(self) -> list[Any]:
        """Its fields as JSON values."""
        notes = sorted(note.name for note in self.notes)
        return [ENGINES.index(self.engine), self.config._asdict(), notes, self.microseconds, self.unfused]

    @property
    def uses_tf32(self) -> bool:
        return bool(getattr(self.config, "tf32", False))

    @property
    def uses_fp8(self) -> bool:
        """Whether it multiplies on the FP8 instructions, whose sums keep fewer digits than float32's."""
        return NumericalNote.REDUCED_PRECISION_REDUCTION in self.notes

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


@dataclass(frozen=True)
class Survey:
    """The engines' answers for one group on one device."""

    group: Group
    device: Device
    choices: tuple[Choice, ...]
    """Fastest first, by their estimates for the largest batch of the group's bucket."""

    @functools.cached_property
    def declined(self) -> dict[str, str]:
        """The reason, by engine name. The engines are asked again, since a reason names the group's own tensors."""
        serving = {choice.engine for choice in self.choices}
        return _ask(self.group, self.device, [engine for engine in ENGINES if engine not in serving])[1]


@dataclass(frozen=True)
class _Question:
    """A group, as equal to all that have its canonical form."""

    form: Hashable
    group: Group = field(compare=False)


def fusion_groups(graph: Graph) -> tuple[Group, ...]:
    """A graph's groups, with attention in one even where it is spelled out."""
    return partition(recognize_attention(graph))


def _rank(choice: Choice) -> float:
    """A choice's sort key, in microseconds.

    An unfused prologue is penalised, so that it wins only by more than the estimates' errors.
    """
    return 1.1 * choice.microseconds + 1 if choice.unfused else choice.microseconds


def survey(group: Group, device: Device, fast_fp8: bool = False) -> Survey:
    """Ask every engine that knows this kind of group. Raises NotSupportedError, with their reasons, if all decline.

    Choices that use the FP8 instructions are left out, unless the caller or the product's compute type asks for them.
    """
    choices = _ranked_choices(_Question(canonical_form(group), group), device)
    if any(choice.uses_fp8 for choice in choices) and not (fast_fp8 or asks_for_fast_fp8(group)):
        choices = tuple(choice for choice in choices if not choice.uses_fp8)
    return Survey(group, device, choices)


def estimates_folder() -> Path:
    return store.cache_directory() / "estimates"


def unseen_count(groups: Sequence[Group], device: Device) -> int:
    """How many unlike groups have no estimates on disk, and so most likely no compiled kernels either."""
    keys = {_disk_key(form, device) for form in map(canonical_form, groups)}
    return sum(not os.path.exists(store.entry_path(estimates_folder(), key)) for key in keys)


def _disk_key(form: Hashable, device: Device) -> str:
    return repr((form, device))


@functools.lru_cache(maxsize=4096)
def _ranked_choices(question: _Question, device: Device) -> tuple[Choice, ...]:
    """For a GPU they are kept on disk too, since a network's take seconds to work out."""
    if warning := tritons.unknown_triton_warning():
        store.warn_once(warning)
    if device.backend is not Backend.CUDA:
        return _estimated(question.group, device)
    key = _disk_key(question.form, device)
    if saved := store.load_entry(estimates_folder(), key):
        return tuple(Choice.from_values(*values) for values in json.loads(saved))
    choices = _estimated(question.group, device)
    store.save_entry(estimates_folder(), key, json.dumps([choice.values for choice in choices]).encode())
    return choices


def _estimated(group: Group, device: Device) -> tuple[Choice, ...]:
    choices, declined = _ask(group, device, ENGINES)
    if not choices:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
        raise NotSupportedError(f"no engine runs {group.describe()} on {device.name} ({reasons})")
    return tuple(sorted(choices, key=_rank))


def _ask(group: Group, device: Device, engines: Sequence[Engine]) -> tuple[list[Choice], dict[str, str]]:
    """The choices that these engines offer, and by name the reasons of those that decline."""
    choices, declined = [], {}
    for engine in engines:
        if isinstance(group.anchor, engine.anchors):
            try:
                for found in engine.candidates(group.for_bucket, device):
                    config = engine.config._make(map(int, found.config))  # a knob is one number for the whole bucket
                    choices.append(Choice(engine, config, found.notes, found.microseconds, found.unfused))
            except Declined as reason:
                declined[engine.name] = str(reason)
    return choices, declined


def knob_ranges(engine: Engine, group: Group, device: Device, fast_fp8: bool = False) -> dict[str, tuple[int, ...]]:
    """The values of each field of the engine's configs. Empty if it declines the group."""
    configs = [choice.config for choice in survey(group, device, fast_fp8).choices if choice.engine == engine]
    if not configs:
        return {}
    ranges = {}
    for name in configs[0]._fields:
        offered = {getattr(config, name) for config in configs}
        ranges[name] = tuple(sorted(offered.union(engine.knobs.get(name, ()))))
    return ranges


def choice_with(engine: Engine, knobs: Mapping[str, int], group: Group, device: Device) -> Choice:
    """The engine's best choice with these knobs. Raises, with the cause, unless they are in range and work together."""
    if knobs:
        knobs = {name: value for name, value in _ONLY_BY_NAME.items() if name in engine.config._fields} | dict(knobs)
    fast_fp8 = knobs.get("fp8") == 1
    found = survey(group, device, fast_fp8)
    ranges = knob_ranges(engine, group, device, fast_fp8)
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

    def distance(choice: Choice) -> tuple[bool, bool]:
        return bool(differences(choice) - _ONLY_BY_NAME.keys()), bool(differences(choice))

    # The fields without a range of their own settle the notes, so they have to be some candidate's.
    reachable = [choice for choice in own if differences(choice) <= engine.knobs.keys()]
    exact_first = sorted(reachable, key=distance)
    refusals = []
    for nearest in exact_first:
        choice = replace(nearest, config=nearest.config._replace(**{name: int(v) for name, v in knobs.items()}))
        try:
            if engine.check and choice != nearest:
                engine.check(group.for_bucket, choice.config, device)
            return choice
        except Declined as refusal:
            refusals.append(str(refusal))
    reason = refusals[0] if refusals else "no candidate has that combination"
    raise NotSupportedError(f"{engine.name} does not run {group.describe()} with {dict(knobs)}: {reason}")


def lower_for_buckets(groups: Sequence[Group], choices: Sequence[Choice], device: Device) -> list[Sequence[Step]]:
    """The steps of each group, with Sizes where it has a batch."""
    tensors = (tensor for group in groups for operation in group.operations for tensor in operation.ports.values())
    scratch = Scratch(min(0, *(min(tensor.id, tensor.storage.id) for tensor in tensors)) - 1)
    pairs = zip(groups, choices, strict=True)
    return [choice.engine.lower(group.for_bucket, choice.config, device, scratch) for group, choice in pairs]


def lower(groups: Sequence[Group], choices: Sequence[Choice], device: Device) -> list[Sequence[Step]]:
    """The steps of each group, for the batch size that it has."""
    stages = zip(groups, lower_for_buckets(groups, choices, device), strict=True)
    return [steps_at(steps, group.batched.batch) if group.batched else steps for group, steps in stages]


def program_for(groups: Sequence[Group], choices: Sequence[Choice], device: Device) -> Program:
    return program_of(lower(groups, choices, device))


def program_of(stages: Sequence[Sequence[Step]]) -> Program:
    """The groups' steps in order, except that those on weights alone come first, and share launches."""
    program = Program(tuple(step for steps in stages for step in steps))
    on_weights, rest = program.hoist([uid for uid, tensor in program.tensors.items() if tensor.is_weight])
    return Program((*batched(on_weights.steps), *rest.steps))
