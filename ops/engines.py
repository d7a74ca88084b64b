"""All the engines, and the choice among them."""

import functools
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..layouts import fields
from ..layouts.errors import BadParamError, NotSupportedError
from . import tritons
from .convolution.data_gradient import DATA_GRADIENT
from .convolution.depthwise.engine import DEPTHWISE
from .convolution.direct import DIRECT
from .convolution.fft.engines import FFT, FFT_TILING
from .convolution.filter_gradient import FILTER_GRADIENT
from .convolution.gemm.exact import EXACT_GEMM
from .convolution.gemm.explicit import EXPLICIT_GEMM
from .convolution.gemm.implicit import IMPLICIT_GEMM
from .convolution.gemm.precomputed import PRECOMPUTED_GEMM
from .convolution.hopper.engine import HOPPER_CONV
from .convolution.hopper.gradient_engine import HOPPER_FILTER_GRADIENT
from .convolution.narrow.engines import NARROW_ENGINES
from .convolution.winograd.fused import WINOGRAD
from .convolution.winograd.nonfused import WINOGRAD_NONFUSED
from .device import Backend, Device
from .engine import Candidate, Declined, Engine, NumericalNote
from .group import Group
from .matmul.engine import MATMUL
from .operation import Operation
from .pointwise.engine import POINTWISE
from .program import Evaluation, Program, Step
from .reduction.rows import ROWS
from .reduction.split import SPLIT_REDUCTION
from .resample.engine import RESAMPLE
from .rng.engine import RNG
from .runtime import store
from .tensor import Scratch


class _NoKnobs(NamedTuple):
    pass


def _evaluator_candidates(group: Group, device: Device) -> list[Candidate]:
    if device.backend is not Backend.EVALUATOR:
        raise Declined("it serves CPU tensors, and only while TRITON_INTERPRET is unset")
    return [Candidate(_NoKnobs(), 0.0)]


def _evaluator_steps(group: Group, config: _NoKnobs, device: Device, scratch: Scratch) -> list[Step]:
    return [Evaluation(group.operations, group.inputs, group.stored)]


EVALUATOR = Engine("evaluator", (Operation, types.NoneType), _evaluator_candidates, _evaluator_steps)

ENGINES = (
    IMPLICIT_GEMM,
    HOPPER_CONV,
    POINTWISE,
    EVALUATOR,
    DATA_GRADIENT,
    FILTER_GRADIENT,
    MATMUL,
    ROWS,
    SPLIT_REDUCTION,
    RESAMPLE,
    RNG,
    PRECOMPUTED_GEMM,
    EXPLICIT_GEMM,
    DIRECT,
    WINOGRAD,
    WINOGRAD_NONFUSED,
    FFT,
    FFT_TILING,
    HOPPER_FILTER_GRADIENT,
    DEPTHWISE,
    *NARROW_ENGINES,
    EXACT_GEMM,
)
"""A position here is the engine's global index, so new engines go at the end. Estimated cost does the ranking."""


@dataclass(frozen=True)
class Choice:
    """One way to run one group."""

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
    choices: tuple[Choice, ...]
    """Fastest first, by estimate."""
    declined: dict[str, str]
    """The reason, by engine name."""


def _rank(choice: Choice) -> float:
    """A prologue leaves its kernel only for a gain that is clear, whatever the estimates' errors."""
    return 1.2 * choice.microseconds + 10 if choice.unfused else choice.microseconds


@functools.lru_cache(maxsize=256)
def survey(group: Group, device: Device) -> Survey:
    """Ask every engine that knows this kind of group. Raises NotSupportedError, with their reasons, if all decline."""
    if warning := tritons.unknown_triton_warning():
        store.warn_once(warning)
    choices, declined = [], {}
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
    names = configs[0]._fields if configs else ()
    return {name: tuple(sorted({*engine.knobs.get(name, ()), *(getattr(c, name) for c in configs)})) for name in names}


def choice_with(engine: Engine, knobs: Mapping[str, int], group: Group, device: Device) -> Choice:
    """The engine's best choice with these knobs. Raises, with the cause, unless they are in range and work together."""
    found, ranges = survey(group, device), knob_ranges(engine, group, device)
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
    refusals = []
    for nearest in sorted(
        (c for c in own if differences(c) <= engine.knobs.keys()), key=lambda c: bool(differences(c))
    ):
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
    taken = (tensor.id for group in groups for operation in group.operations for tensor in operation.ports.values())
    scratch = Scratch(min(0, *taken) - 1)
    return [choice.engine.lower(g, choice.config, device, scratch) for g, choice in zip(groups, choices, strict=True)]


def program_for(groups: Sequence[Group], choices: Sequence[Choice], device: Device) -> Program:
    return Program(tuple(step for steps in lower(groups, choices, device) for step in steps))
