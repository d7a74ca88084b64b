"""Errata: rules, in cuDNN's JSON format, that block engines for some graphs."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...layouts import fields
from ...layouts.errors import BadParamError
from ...ops.convolution.operations import Convolution
from ...ops.ir.graph import Graph
from ...ops.registry import ENGINES
from ...ops.runtime import store
from ...ops.selection import Choice
from ..core.version import VERSION
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan
from ..storage import document

_KEYS = ("rule_id", "operation", "engine", "knob", "input_shape", "shape_format", "filter_shape")
_OWN_VERSIONS = ("tridnn_version_start", "tridnn_version_end")
_CUDNN_VERSIONS = ("cudnn_version_start", "cudnn_version_end")


@dataclass(frozen=True)
class Rule:
    """One erratum: an engine, with some of its knobs, that is blocked for graphs of one tag and of some shapes."""

    operation: str
    engine: str
    knobs: frozenset[str]
    input_shape: tuple[int, ...] | None
    """The input's dims in logical order. -1 matches any extent, here and in the filter's."""
    filter_shape: tuple[int, ...] | None
    filter_shape_as_nhwc: tuple[int, ...] | None = field(default=None, compare=False)
    """The filter's dims read as K, R, S, C, which is how files stored for tridnn 0.1.0 mean them with NHWC."""

    def matches(self, graph: Graph, choice: Choice) -> bool:
        knobs = {f"{name}={value}" for name, value in choice.config._asdict().items()}
        if (graph.tag.rstrip("_"), choice.engine.name) != (self.operation, self.engine) or not self.knobs <= knobs:
            return False
        convolutions = [operation for operation in graph.operations if isinstance(operation, Convolution)]
        return (self.input_shape, self.filter_shape) == (None, None) or any(map(self._has_shapes, convolutions))

    def _has_shapes(self, conv: Convolution) -> bool:
        filter_shapes = self.filter_shape, self.filter_shape_as_nhwc or self.filter_shape
        return _fits(conv.x.dim, self.input_shape) and any(_fits(conv.w.dim, shape) for shape in filter_shapes)


@dataclass(frozen=True)
class Errata:
    """A set of rules, and a predicate: called with a config or a plan, it says whether a rule blocks that."""

    rules: tuple[Rule, ...] = ()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Errata":
        found = document.record(document.parse(text, "the errata"), "the errata", ["rules"], ["version"])
        fields.integer(found.get("version", 1), "the errata's version", least=1, most=1)
        rules = document.array(found["rules"], "the errata's rules")
        parsed = (_rule(rule, f"errata rule {index}") for index, rule in enumerate(rules))
        return cls(tuple(rule for rule in parsed if rule is not None))

    def __call__(self, candidate: EngineConfig | ExecutionPlan) -> bool:
        config = candidate.engine_config if isinstance(candidate, ExecutionPlan) else candidate
        return any(rule.matches(config.graph, choice) for rule in self.rules for choice in config.choices)


def load_errata(path: str | os.PathLike[str] | None = None) -> Errata:
    """The errata in the file that TRIDNN_ERRATA_JSON_FILE names, or else in `path`. With neither, no rules."""
    chosen = os.environ.get("TRIDNN_ERRATA_JSON_FILE") or path
    return Errata() if chosen is None else document.load(chosen, Errata.from_json)


def _rule(value: object, what: str) -> Rule | None:
    """The rule in a JSON object, or None if it is for other versions or for cuDNN."""
    given = document.record(value, what, ["operation", "engine"], (*_KEYS, *_OWN_VERSIONS, *_CUDNN_VERSIONS))
    knobs = frozenset(_knob(knob, f"{what}: a knob") for knob in document.array(given.get("knob", []), f"{what}: knob"))
    if sign := _sign_of_cudnn(given, knobs):
        store.warn_once(f"ignoring {what}: it has {sign}, so its engine index is taken to be cuDNN's")
        return None
    input_shape, filter_shape = _shape(given, "input_shape", what), _shape(given, "filter_shape", what)
    order = given.get("shape_format")
    if input_shape and order not in ("NCHW", "NHWC"):
        raise BadParamError(f"{what}: shape_format is {order!r}, expected 'NCHW' or 'NHWC' with input_shape")
    rule = Rule(
        fields.instance(given["operation"], str, f"{what}: operation").rstrip("_"),
        _engine_name(given["engine"], f"{what}: engine"),
        knobs,
        _channels_first(input_shape) if order == "NHWC" else input_shape,
        filter_shape,
        _channels_first(filter_shape) if order == "NHWC" else None,
    )
    start, end = (_version(given.get(key), f"{what}: {key}") for key in _OWN_VERSIONS)
    own = _version(VERSION, "the version")
    return rule if start <= own and (not end or own < end) else None


def _sign_of_cudnn(given: dict[str, Any], knobs: frozenset[str]) -> str | None:
    """What shows that a rule is about one of cuDNN's engines. An engine's name or tridnn's versions rule that out."""
    if type(given["engine"]) is not int or given.keys() & _OWN_VERSIONS:
        return None
    if given.keys() & _CUDNN_VERSIONS:
        return "only cuDNN's versions"
    if any(re.match(r"k\d+=", knob) for knob in knobs):
        return "cuDNN's numbered knobs"
    if given["engine"] >= len(ENGINES):
        return f"the engine {given['engine']}, and tridnn's end at {len(ENGINES) - 1}"
    return None


def _channels_first(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return (shape[0], shape[-1], *shape[1:-1]) if shape else shape


def _engine_name(value: object, what: str) -> str:
    """The name of the engine that a rule gives by name or by index."""
    names = [engine.name for engine in ENGINES]
    if not isinstance(value, str):
        return names[fields.integer(value, what, least=0, most=len(names) - 1)]
    if value not in names:
        raise BadParamError(f"{what} is {value!r}, expected an index or one of {', '.join(names)}")
    return value


def _knob(value: object, what: str) -> str:
    """A rule's "name=value" text, checked."""
    text = fields.instance(value, str, what)
    if not re.fullmatch(r"[a-z][a-z0-9_]*=(0|[1-9][0-9]*)", text):
        raise BadParamError(f"{what} is {text[:40]!r}, expected a name and a value such as 'block_m=64'")
    return text


def _shape(given: dict[str, Any], key: str, what: str) -> tuple[int, ...] | None:
    if key not in given:
        return None
    return fields.integers(document.array(given[key], f"{what}: {key}"), f"{what}: {key}", least=-1)


def _version(value: object, what: str) -> tuple[int, ...]:
    """The three numbers of a version, or () for an open bound."""
    if value is None or value == -1:
        return ()
    if not isinstance(value, str) or not re.fullmatch(r"\d{1,9}\.\d{1,9}\.\d{1,9}", value):
        raise BadParamError(f"{what} is {value!r}, expected a version such as '{VERSION}'")
    return tuple(map(int, value.split(".")))


def _fits(dim: Sequence[int], pattern: Sequence[int] | None) -> bool:
    """Whether dims match a pattern, in which -1 matches any extent. No pattern matches all dims."""
    if pattern is None:
        return True
    return len(dim) == len(pattern) and all(wanted in (-1, n) for n, wanted in zip(dim, pattern, strict=True))
