"""The steps from a graph's nodes to its execution plans."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, TypeVar

import torch

from ...layouts.errors import BadParamError
from ...ops.registry import ENGINES
from ..execution.engine_config import EngineConfig
from . import candidates, kernel_caches
from .arguments import checked
from .building import BuiltGraph
from .candidates import Bar, knob
from .enums import behavior_note, build_plan_policy, data_type, heur_mode, knob_type, numerical_note
from .errors import as_cudnn_errors
from .handles import device_properties, planning_handle, state_of
from .lowering import Lowering, Types
from .recording import Recording
from .running import Runner

Note = TypeVar("Note", numerical_note, behavior_note)


class LifeCycle(Recording):
    """`pygraph`'s methods from `validate` to `build_plans`. Each takes the earlier steps if they are missing."""

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: data_type | torch.dtype = data_type.NOT_SET,
        intermediate_data_type: data_type | torch.dtype = data_type.NOT_SET,
        compute_data_type: data_type | torch.dtype = data_type.NOT_SET,
        handle: int | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: kernel_caches.kernel_cache | None = None,
        device_property: device_properties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
    ) -> None:
        """`sm_version` has no effect, since no graph is refused for its GPU's architecture."""
        super().__init__()
        types = (io_data_type, intermediate_data_type, compute_data_type)
        self._name = checked(name, str, "name")
        self._types = Types(
            *(checked(kind, data_type, f"{role}_data_type") for role, kind in zip(Types._fields, types, strict=True))
        )
        self._handle, self._sm_count = checked(handle, int | None, "handle"), checked(sm_count, int | None, "sm_count")
        self._device = checked(device_property, device_properties | None, "device_property")
        self._cache = checked(kernel_cache, kernel_caches.kernel_cache | None, "kernel_cache")
        self._is_dynamic = bool(is_dynamic_shape_enabled or kernel_cache)
        self._takes_overrides = bool(is_override_shape_enabled)
        if handle is not None:
            state_of(self._handle)
        self._validated: tuple[Lowering, int] | None = None
        """The latest lowering, and the number of its nodes."""
        self._built_graph: BuiltGraph | None = None
        self._bars: list[Bar] = []
        self._chosen: int | None = None
        self._runner: Runner | None = None
        """That of the chosen plan, if no call can ask for a variant of it by its masks."""

    @as_cudnn_errors()
    def validate(self) -> None:
        """Check the graph, and fill in the dims, strides and types that are missing."""
        self._lower(traces=False)

    @as_cudnn_errors()
    def build_operation_graph(self) -> None:
        """Call the callbacks, assign the remaining uids, and freeze the graph."""
        if self._built_graph:
            if len(self._nodes) > len(self._built_graph.nodes):
                raise BadParamError("operations were added after the graph was built; record them in a new graph")
            return
        lowering = self._lower(traces=True)
        taken = {each.uid for each in (*lowering.inferred, *self._made)}
        free = (uid for uid in itertools.count(1) if uid not in taken)
        for each in (*lowering.bound, *lowering.inferred, *self._made):
            each.uid = next(free) if each.uid is None else each.uid
        handle = planning_handle(self._handle, self._device, self._sm_count)
        cache = self._cache or kernel_caches.kernel_cache(is_shared=self._takes_overrides)
        self._built_graph = BuiltGraph(self._nodes, lowering, handle, cache, self._bars)

    @as_cudnn_errors()
    def create_execution_plans(self, modes: Sequence[heur_mode]) -> None:
        self._built.add_heuristics(checked(modes, Sequence[heur_mode], "the heuristic modes"))

    def get_engine_count(self) -> int:
        return len(ENGINES)

    @as_cudnn_errors()
    def get_knobs_for_engine(self, engine: int) -> list[knob]:
        """One knob, KERNEL_CFG, which numbers the engine's configs from the best on."""
        configs = candidates.engine_configs(self._built.graph, checked(engine, int, "the engine"))
        return [knob(knob_type.KERNEL_CFG, len(configs) - 1)]

    @as_cudnn_errors()
    def create_execution_plan(self, engine: int, knobs: Mapping[knob_type, int]) -> None:
        values = {name: checked(value, int, str(name)) for name, value in checked(knobs, dict, "the knobs").items()}
        self._built.candidates.add(
            [candidates.config_with(self._built.graph, checked(engine, int, "the engine"), values)]
        )

    def select_numeric_notes(self, notes: Sequence[numerical_note]) -> None:
        self._bar_by_notes(notes, numerical_note, candidates.numerical_notes, are_wanted=True)

    def deselect_numeric_notes(self, notes: Sequence[numerical_note]) -> None:
        self._bar_by_notes(notes, numerical_note, candidates.numerical_notes, are_wanted=False)

    def select_behavior_notes(self, notes: Sequence[behavior_note]) -> None:
        self._bar_by_notes(notes, behavior_note, candidates.behavior_notes, are_wanted=True)

    def deselect_behavior_notes(self, notes: Sequence[behavior_note]) -> None:
        self._bar_by_notes(notes, behavior_note, candidates.behavior_notes, are_wanted=False)

    def deselect_engines(self, names: Sequence[str]) -> None:
        """Bar the plans whose names have any of these parts."""
        parts = checked(names, Sequence[str], "the engines' names")
        self._bars.append(lambda config: next((f"its name has {p!r}" for p in parts if p in config.tag), None))

    def deselect_workspace_greater_than(self, size: int) -> None:
        limit = checked(size, int, "the workspace's limit")
        self._bars.append(
            lambda c: f"it needs {c.workspace_size} bytes of workspace" if c.workspace_size > limit else None
        )

    @as_cudnn_errors()
    def check_support(self) -> None:
        next(self._built.candidates.allowed())

    @as_cudnn_errors()
    def build_plans(self, policy: build_plan_policy = build_plan_policy.HEURISTICS_CHOICE) -> None:
        """Compile the first plan that works, or with ALL every one. Nothing is timed."""
        self._choose(self._built.build(checked(policy, build_plan_policy, "policy") is build_plan_policy.ALL))

    @as_cudnn_errors()
    def build_plan_at_index(self, index: int) -> None:
        """Compile one plan, which `execute` then runs."""
        self._choose(checked(index, int, "index"))

    def build(self, modes: Sequence[heur_mode] | None = None) -> None:
        """All the steps to `build_plans`. Without modes, only the first two."""
        self.build_operation_graph()
        if modes is not None:
            self.create_execution_plans(modes)
            self.build_plans()

    @as_cudnn_errors()
    def get_execution_plan_count(self) -> int:
        return self._built_graph.candidates.count() if self._built_graph else 0

    def get_plan_name_at_index(self, index: int) -> str:
        return self._config_at(index).tag

    def get_behavior_notes(self) -> list[behavior_note]:
        return self.get_behavior_notes_for_plan_at_index(self._chosen_index())

    def get_behavior_notes_for_plan_at_index(self, index: int) -> list[behavior_note]:
        return sorted(candidates.behavior_notes(self._config_at(index)), key=int)

    @property
    def _built(self) -> BuiltGraph:
        if self._built_graph is None:
            self.build_operation_graph()
        assert self._built_graph
        return self._built_graph

    @as_cudnn_errors()
    def _config_at(self, index: int) -> EngineConfig:
        return self._built.candidates.at(checked(index, int, "index"))

    def _choose(self, index: int) -> None:
        runner = self._built.runner(index)
        self._chosen, self._runner = index, None if self._built.mask_bytes else runner

    def _chosen_index(self) -> int:
        if self._chosen is None:
            self.build([] if self.get_execution_plan_count() else [heur_mode.A, heur_mode.FALLBACK])
        assert self._chosen is not None
        return self._chosen

    def _lower(self, traces: bool) -> Lowering:
        """The lowering of the graph as it is now, whose findings the tensors then show."""
        lowering, count = self._validated or (None, 0)
        is_current = lowering and count == len(self._nodes) and all(t.given is a for t, a in lowering.given.items())
        if lowering is None or not is_current or (traces and not lowering.is_complete):
            lowering = Lowering(self._types, trace=self._trace if traces else None)
            lowering.run(self._nodes)
            for each, inferred in lowering.inferred.items():
                each.current = inferred
                # As in cuDNN, a type stays once it is inferred, even if the tensor then becomes an output.
                each.given = lowering.given[each] = each.given._replace(data_type=inferred.data_type)
            self._validated = lowering, len(self._nodes)
        owners: dict[int, Any] = {}
        for each in lowering.inferred:
            if each.uid is not None and (other := owners.setdefault(each.uid, each)) is not each:
                raise BadParamError(f"the uid {each.uid} is given to both {other.get_name()!r} and {each.get_name()!r}")
        return lowering

    def _bar_by_notes(
        self,
        notes: Sequence[Note],
        kind: type[Note],
        notes_of: Callable[[EngineConfig], AbstractSet[Note]],
        are_wanted: bool,
    ) -> None:
        listed = checked(notes, Sequence[kind], "the notes")  # type: ignore[valid-type]

        def bar(config: EngineConfig) -> str | None:
            wrong = [note for note in listed if (note in notes_of(config)) is not are_wanted]
            return f"it {'lacks' if are_wanted else 'has'} the note {wrong[0].name}" if wrong else None

        self._bars.append(bar)
