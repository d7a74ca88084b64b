"""A config's choices as a tag and as JSON, and back. Both name an engine and its knobs for each fusion group."""

import re
from collections.abc import Sequence
from typing import Any

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError
from ...ops.ir.graph import Graph
from ...ops.passes.group import Group
from ...ops.passes.partition import partition
from ...ops.program.device import Device
from ...ops.registry import ENGINES
from ...ops.selection import Choice, choice_with
from . import document

_ENGINES = {engine.name: engine for engine in ENGINES}


def encode_choices(choices: Sequence[Choice]) -> list[dict[str, Any]]:
    """Each fusion group's engine name and knobs, as JSON values."""
    return [{"engine": choice.engine.name, "knobs": choice.config._asdict()} for choice in choices]


def decode_choices(value: object, groups: Sequence[Group], device: Device) -> tuple[Choice, ...]:
    """A choice for each fusion group from JSON values, checked to run that group on the device."""
    entries = document.array(value, "choices")
    choices = []
    if len(entries) != len(groups):
        raise BadParamError(f"it names {len(entries)} engine(s), expected {len(groups)}, one per fusion group")
    for index, (entry, group) in enumerate(zip(entries, groups, strict=True)):
        what = f"choices[{index}]"
        given = document.record(entry, what, ["engine", "knobs"])
        name = fields.instance(given["engine"], str, f"{what}: engine")
        if name not in _ENGINES:
            raise NotSupportedError(f"{what}: the engine is {name[:40]!r}, expected one of {', '.join(_ENGINES)}")
        knobs = fields.instance(given["knobs"], dict, f"{what}: knobs")
        choices.append(choice_with(_ENGINES[name], knobs, group, device))
    return tuple(choices)


def decode_with_groups(
    value: object, graph: Graph, groups: tuple[Group, ...], device: Device
) -> tuple[tuple[Choice, ...], tuple[Group, ...]]:
    """The choices for a graph's `groups`, and those groups.

    tridnn 0.1.0 fused less, and did not recognise attention. Choices that it made come with the groups that it had.
    """
    try:
        return decode_choices(value, groups, device), groups
    except Error:
        earlier = partition(graph, as_in_first_release=True)
        if earlier == groups or len(earlier) != len(document.array(value, "choices")):
            raise
        return decode_choices(value, earlier, device), earlier


def parse_tag(tag: str) -> list[dict[str, Any]]:
    """A config's tag as the JSON values that `decode_choices` takes."""
    before, *parts = re.split(r"(?:^|_)eng(\d{1,3})(?=_|$)", tag)
    if before or not parts:
        raise BadParamError(f"the tag {tag!r} does not start with this graph's tag or with 'eng' and an index")
    entries = []
    for index, rest in zip(map(int, parts[::2]), parts[1::2], strict=True):
        name = ENGINES[fields.integer(index, "the tag's engine index", most=len(ENGINES) - 1)].name
        match = re.fullmatch(rf"_{name}((?:_[a-z][a-z0-9_]*=\d{{1,9}})*)", rest)
        if not match:
            raise BadParamError(f"the tag has {rest!r} after eng{index}, expected _{name} and then _knob=value pairs")
        entries.append({"engine": name, "knobs": {k: int(v) for k, v in re.findall(r"_(\w+)=(\d+)", match[1])}})
    return entries
