"""Time each layer's likely configs."""

import math

import tridnn.frontend as fe
from tridnn.frontend.search.timing import SamplingTechnique
from tridnn.frontend.search.trial import try_choices
from tridnn.ops.passes.group import Group
from tridnn.ops.runtime.compiler import precompile
from tridnn.ops.selection import Choice, program_for, survey

from ..case import Case
from ..ours import Ours

FITTED = ("hopper_conv", "hopper_filter_gradient", "depthwise")
_HOPELESS = 1.6  # times the best estimate


def group_of(case: Case, handle: fe.Handle) -> Group:
    (group,) = Ours(case, handle, plain_weights=True).graph.groups
    return group


def choices_of(group: Group, handle: fe.Handle) -> list[Choice]:
    """Those that the benchmark allows, best first."""
    return [choice for choice in survey(group, handle.description, fast_fp8=True).choices if not choice.transforms]


def _likely(group: Group, handle: fe.Handle) -> list[Choice]:
    """The fitted engines' that may win, and the best of any other engine."""
    choices = choices_of(group, handle)
    others = [choice for choice in choices if choice.engine.name not in FITTED]
    kept = [choice for choice in choices if choice not in others[1:]]
    return [choice for choice in kept if choice.microseconds < _HOPELESS * choices[0].microseconds]


def compile_all(groups: list[Group], handle: fe.Handle) -> None:
    device = handle.description
    programs = (program_for([group], [choice], device) for group in groups for choice in _likely(group, handle))
    precompile([launch for program in programs for launch in program.launches], device)


def microseconds(group: Group, handle: fe.Handle) -> dict[str, float]:
    """By each config's `title`. Every one's values are checked first."""
    outcome = try_choices(group, _likely(group, handle), handle, SamplingTechnique.MEDIAN_OF_THREE, math.inf)
    return {title(choice): round(time, 2) for choice, time in outcome.microseconds.items()}


def title(choice: Choice) -> str:
    return " ".join([choice.engine.name, *map(str, choice.config)])
