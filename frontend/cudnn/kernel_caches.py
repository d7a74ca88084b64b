"""The kernel cache: compiled kernels that travel with a program, and the configs that they belong to."""

import base64
import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.engine.protocol import Declined
from ...ops.gemm.problem import asks_for_fast_fp8
from ...ops.ir.buckets import bucket_of
from ...ops.passes.batching import with_batches
from ...ops.passes.group import Group
from ...ops.program.device import INTERPRETING, Backend, Device
from ...ops.program.launch import Launch
from ...ops.program.program import Program, Step
from ...ops.runtime import compiler, store
from ...ops.runtime.binaries import Binary
from ...ops.selection import Choice
from ..execution.engine_config import EngineConfig
from ..execution.plan import ExecutionPlan
from ..planning.graph import OperationGraph
from ..storage import document
from .errors import as_cudnn_errors

_FORMAT = "kernels"
_ANY_BATCH = 2**20


class kernel_cache:
    """Graphs that share one take an earlier graph's kernels wherever those serve their sizes too."""

    def __init__(self, is_shared: bool = True) -> None:
        """One that is not shared serves a single graph's own sizes."""
        self._is_shared = is_shared
        self._binaries: dict[str, Binary] = {}
        """By a digest of all that went into each, so that another release's are never asked for."""
        self._choices: dict[tuple[str, ...], dict[int, tuple[Choice, ...]]] = {}
        """By the groups' operations, and then by the largest batch that their kernels serve."""
        self._built: set[str] = set()
        """The names of the kernels that its plans have, even where those are interpreted."""

    def serialize(self) -> str:
        """The compiled kernels as JSON."""
        return document.dump(_FORMAT, kernels=self.encoded())

    def deserialize(self, json_cache: str) -> None:
        """Fill an empty cache from `serialize`'s text. That holds GPU code, so load only what you trust."""
        what = "the kernel cache"
        with as_cudnn_errors():
            if self._binaries or self._built:
                raise BadParamError(f"{what} is filled already, expected a new one")
            content = document.content_of(document.parse(json_cache, what), what, _FORMAT)
            self.add_encoded(document.record(content, what, ["format", "version", "kernels"])["kernels"])

    def encoded(self, config: EngineConfig | None = None) -> str:
        """All its kernels as text, or those of one config that it has built."""
        names = list(self._binaries if config is None else _names(config).values())
        kernels = {name: _as_json(self._binaries[name]) for name in names if name in self._binaries}
        return base64.b64encode(zlib.compress(json.dumps(kernels).encode())).decode()

    def add_encoded(self, text: Any) -> None:
        try:
            kernels = json.loads(zlib.decompress(base64.b64decode(text, validate=True)))
            self._binaries |= {
                name: Binary(**k | {"cubin": base64.b64decode(k["cubin"])}) for name, k in kernels.items()
            }
        except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
            raise BadParamError(f"its compiled kernels are damaged ({error})") from None

    def plan(self, config: EngineConfig) -> ExecutionPlan:
        """A config's plan. What the cache lacks is compiled, and with it the kernels that later sizes may need."""
        names = _names(config)
        if self._is_shared:
            earlier = self._choices.setdefault(_operations(config), {})
            earlier[reach_of(config)] = config.choices
            if (_ANY_BATCH not in earlier or not self._has_all(names)) and (wide := self._widest(config)):
                earlier[_ANY_BATCH] = wide.choices
        self._compile(names, config.handle.description)
        loaded: dict[Step, Step] = {
            launch: dataclasses.replace(launch, kernel=self._binaries[name])
            for launch, name in names.items()
            if name in self._binaries
        }
        steps = tuple(loaded.get(step, step) for step in config.program.steps)
        return ExecutionPlan(config, None, Program(steps, config.program.held))

    def reusable(self, graph: OperationGraph) -> Iterator[EngineConfig]:
        """The config of the narrowest earlier bucket that holds the graph's batch, if it needs no new kernel."""
        earlier = self._choices.get(_operations(graph), {})
        if reach := min((reach for reach in list(earlier) if reach >= reach_of(graph)), default=0):
            config = _config(widened(graph, reach), earlier[reach])
            if config and self._has_all(_names(config)):
                yield config

    def _has_all(self, names: Mapping[Launch, str]) -> bool:
        return bool(names) and all(name in self._built or name in self._binaries for name in names.values())

    def _widest(self, config: EngineConfig) -> EngineConfig | None:
        """The best config for any batch, if its graph has one. It is compiled side by side with the given one."""
        if reach_of(config) == 1:
            return None
        try:
            wide = widened(OperationGraph(config.handle, config.graph), _ANY_BATCH).config()
            compiler.precompile([*config.program.launches, *wide.program.launches], config.handle.description)
            self._compile(_names(wide), config.handle.description)
        except NotSupportedError:
            return None
        return wide

    def _compile(self, names: Mapping[Launch, str], device: Device) -> None:
        missing = [launch for launch, name in names.items() if name not in self._binaries]
        if device.backend is Backend.CUDA and not INTERPRETING:
            self._binaries |= zip(
                map(names.__getitem__, missing), compiler.compile_launches(missing, device), strict=True
            )
        self._built.update(names.values())


def create_kernel_cache() -> kernel_cache:
    return kernel_cache()


def _operations(graph: OperationGraph | EngineConfig) -> tuple[str, ...]:
    """What graphs must have in common to share their choices."""
    return tuple(group.describe() + " in fast FP8" * asks_for_fast_fp8(group) for group in graph.groups)


class _WidenedGroups(tuple[Group, ...]):
    """The groups of a graph from `widened`."""

    reach: int


def widened(graph: OperationGraph, reach: int) -> OperationGraph:
    """The graph with groups whose kernels serve the batches up to `reach`."""
    if reach <= reach_of(graph):
        return graph
    wide, groups = OperationGraph(graph.handle, graph.graph), _WidenedGroups(with_batches(graph.groups, reach))
    vars(wide)["groups"], groups.reach = groups, reach
    return wide


def reach_of(graph: OperationGraph | EngineConfig) -> int:
    """The largest batch that a graph is planned for. It is 1 if no kernel takes the batch size at run time."""
    if isinstance(graph.groups, _WidenedGroups):
        return graph.groups.reach
    return max((bucket_of(group.batched.batch)[-1] for group in graph.groups if group.batched), default=1)


def _config(graph: OperationGraph, choices: tuple[Choice, ...]) -> EngineConfig | None:
    """The config of choices that were made for other sizes, if their engines take these too."""
    config = EngineConfig(graph.handle, graph.graph, choices, graph.groups)
    try:
        for group, choice in zip(graph.groups, choices, strict=True):
            if choice.engine.check:
                choice.engine.check(group.for_bucket, choice.config, graph.handle.description)
        return config if config.program.steps else None
    except (Declined, NotSupportedError):
        return None


def _names(config: EngineConfig) -> Mapping[Launch, str]:
    """The name of each launch's binary."""
    return _names_in(config.program, config.handle.description)


@functools.lru_cache(maxsize=4)  # a build asks twice
def _names_in(program: Program, device: Device) -> Mapping[Launch, str]:
    return {launch: store.entry_name(compiler.KernelKey.of(launch, device).text) for launch in program.launches}


def _as_json(binary: Binary) -> dict[str, Any]:
    return vars(binary) | {"ptx": binary.header + "{", "cubin": base64.b64encode(binary.cubin).decode()}
