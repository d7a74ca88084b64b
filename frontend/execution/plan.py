"""The execution plan."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch.autograd.graph import increment_version

from ...layouts import fields
from ...layouts.dtypes import scalar
from ...layouts.errors import BadParamError
from ...ops.engine.notes import BehaviorNote, NumericalNote
from ...ops.ir.tensor import tensor_name
from ...ops.program.launch import Launch
from ...ops.runtime.executor import CompileOnlyExecutor, Executor, executor_for
from ..builders.base import Builder
from ..core.arrays import as_tensor
from ..core.handle import Handle
from ..core.workspace import Workspace
from .binding import Binder, allocate, check_data, snapshot
from .engine_config import EngineConfig, dump_config, parse_config
from .explain import explain
from .guard_cache import GuardCache
from .variant_pack import Data, Key, VariantPack, by_id, id_of
from .weight_pool import WeightPool

logger = logging.getLogger("tridnn")


class Results(dict[Key, torch.Tensor]):
    """A plan's outputs by id. A descriptor, a symbol or a character finds them too."""

    def __missing__(self, key: Key) -> torch.Tensor:
        if id_of(key) not in self:
            raise KeyError(f"{tensor_name(id_of(key))} is not an output of the plan")
        return self[id_of(key)]


@dataclass(frozen=True, eq=False)
class _Prepared:
    """The inputs that a plan holds, and what it keeps of them: packed copies, or else plain copies."""

    ids: frozenset[int]
    held: Mapping[int, Any]


@dataclass(frozen=True)
class ExecutionPlan:
    """A graph compiled for one device. Threads may share a plan."""

    engine_config: EngineConfig
    _prepared: _Prepared | None = field(default=None, repr=False)
    execution_time: float | None = field(default=None, init=False, compare=False)
    """In milliseconds, for a plan that a search returned."""
    _executor: Executor = field(init=False, compare=False, repr=False)
    _binder: Binder = field(init=False, compare=False, repr=False)
    _guards: GuardCache = field(default_factory=GuardCache, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        config = self.engine_config
        prepared = self._prepared or _Prepared(frozenset(), {})
        _, program = config.program.hoist(prepared.ids)
        if self.handle.target:
            executor: Executor = CompileOnlyExecutor(program, self.handle.description)
        else:
            executor = executor_for(program, self.handle.device, prepared.held)
        object.__setattr__(self, "_executor", executor)
        object.__setattr__(self, "_binder", Binder(config, prepared.ids, program.workspace_size))
        logger.debug("built %s", self.describe())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.engine_config, self._prepared)

    @property
    def handle(self) -> Handle:
        return self.engine_config.handle

    @property
    def tag(self) -> str:
        return self.engine_config.graph.tag + self.engine_config.tag

    @property
    def workspace_size(self) -> int:
        """The bytes of workspace that one execution needs."""
        return self._executor.program.workspace_size

    @property
    def memory(self) -> int:
        """The bytes of the workspace, and of what the FFT engines' transforms take from torch's allocator."""
        return self.workspace_size + self._executor.program.transform_memory

    @property
    def behavior_notes(self) -> frozenset[BehaviorNote]:
        return self.engine_config.behavior_notes

    @property
    def json_representation(self) -> str:
        """What `ExecutionPlanBuilder.load_from_json` takes: the graph and the config, and no code."""
        if self._prepared:
            raise BadParamError(
                "a prepared plan holds data, which JSON would lose; save the plan that it was prepared from"
            )
        return dump_config(self.engine_config)

    @property
    def numerical_notes(self) -> frozenset[NumericalNote]:
        return self.engine_config.numerical_notes

    @property
    def executor(self) -> Executor:
        """What runs the kernels, and checks nothing. It is for tridnn's own callers that have checked their tensors."""
        return self._executor

    @property
    def launches(self) -> tuple[Launch, ...]:
        """The kernel launches of one execution. The CPU evaluator makes none."""
        return self._executor.program.launches

    def execute(self, pack: VariantPack, handle: Handle | None = None) -> None:
        """Run on the stream of `handle`, or else of the plan's own.

        Every check comes first, so a refused call leaves the outputs as they were.
        """
        fields.instance(pack, VariantPack, "the variant pack")
        self.handle.require_device("executing a plan")
        handle = self.handle if handle is None else _for_device(handle, self.handle)
        given = dict(zip(pack.uids, pack.data_pointers, strict=True))
        if handle.stream is None:  # even a context that does nothing costs a tenth of the call
            return self._run(given, pack.workspace_pointer)
        with handle.on_stream():
            return self._run(given, pack.workspace_pointer)

    def __call__(self, data: Mapping[Any, Data], workspace: torch.Tensor | Workspace | None = None) -> Results:
        """Run with data by symbol, descriptor or id, and return every output. Those not given are allocated."""
        self.handle.require_device("executing a plan")
        given: dict[int, Any] = by_id(_items(data))
        graph = self.engine_config.graph
        with self.handle.on_stream():
            for tensor in graph.outputs:
                if tensor.id not in given:
                    if getattr(graph.writers[tensor.id], "beta", 0):
                        raise BadParamError(
                            f"{tensor.name} is not bound, but beta adds its earlier contents to the result"
                        )
                    given[tensor.id] = allocate(tensor, self.handle.device)
            self._run(given, workspace)
        return Results({tensor.id: given[tensor.id] for tensor in graph.outputs})

    def timed(self, milliseconds: float) -> "ExecutionPlan":
        """An equal plan with this `execution_time`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), execution_time=fields.real(milliseconds, "the execution time"))
        return twin

    def prepare(self, constants: Mapping[Any, Data], pool: WeightPool | None = None) -> "ExecutionPlan":
        """A new plan that holds its own copy of these inputs, packed for its kernels. They are then no longer bound.

        Plans that are prepared with one `pool` share the copies that come out the same.
        """
        self.handle.require_device("preparing a plan")
        held = dict(self._executor.held)
        given = by_id(_items(constants))
        for uid, data in given.items():
            tensor = self._binder.tensors.get(uid)
            if tensor is None or uid in self.engine_config.graph.writers:
                known = self.engine_config.graph.tensors.get(uid)
                name = known.name if known else tensor_name(uid)
                raise BadParamError(f"{name} cannot be prepared: it is not an input that this plan takes")
            if tensor.is_by_value:
                held[uid] = scalar(data, tensor.data_type, f"by-value {tensor.name}")
            else:
                check_data(tensor, values := as_tensor(data, tensor.name), self.handle.device)
                held[uid] = snapshot(tensor, values)
        once, rest = self._executor.program.hoist(held)
        for uid in rest.held - held.keys():
            held[uid] = allocate(rest.tensors[uid], self.handle.device)
            held[uid].untyped_storage().fill_(0)  # the gaps too, which a pool compares
        executor_for(once, self.handle.device).run(held)
        if self.handle.device.type == "cuda":  # the new plan may run on any stream
            torch.cuda.current_stream(self.handle.device).synchronize()
        ids = frozenset(given) | (self._prepared.ids if self._prepared else frozenset())
        held = {uid: value for uid, value in held.items() if uid in rest.tensors}
        if pool is not None:
            held |= {uid: pool.shared(value) for uid, value in held.items() if isinstance(value, torch.Tensor)}
        return ExecutionPlan(self.engine_config, _Prepared(ids, held))

    def explain(self, source: bool = False) -> str:
        """Groups, engines, launches, workspace, and why other engines declined. `source` adds the generated code."""
        return explain(self.engine_config, self._prepared.ids if self._prepared else (), source)

    def describe(self) -> str:
        return f"plan {self.tag} on {self.handle.place}, workspace {self.workspace_size} bytes"

    def _run(self, given: Mapping[int, Data], workspace: Any) -> None:
        """Run with data by id, skipping the checks for a call that the guard cache knows."""
        if isinstance(workspace, Workspace):
            workspace = workspace.get(self.workspace_size, self.handle.device) if self.workspace_size else None
        elif workspace is not None:
            workspace = as_tensor(workspace, "the workspace", written=True)
        if self._guards.includes(given, workspace):
            self._mark_outputs(given)
            self._executor.run(given, workspace)
        else:
            self._check_and_run(given, workspace)

    def _mark_outputs(self, bound: Mapping[int, Any]) -> None:
        """Count a write to each output, so that autograd refuses a gradient whose saved values are overwritten."""
        increment_version([bound[tensor.id] for tensor in self.engine_config.graph.outputs])

    def _check_and_run(self, given: Mapping[int, Data], workspace: torch.Tensor | None) -> None:
        bound, unaligned = self._binder.bind(given, workspace)
        self._mark_outputs(bound)
        if not unaligned and not any(tensor.is_by_value for tensor in self._binder.tensors.values()):
            self._guards.add(given, workspace)
        # Kernels assume alignment unless a descriptor denies it, so these few make the trip through aligned copies.
        originals = {tensor.id: bound[tensor.id] for tensor in unaligned}
        for tensor in unaligned:
            bound[tensor.id] = snapshot(tensor, bound[tensor.id])
        self._executor.run(bound, workspace)
        for tensor in unaligned:
            if tensor.id in self.engine_config.graph.writers:
                with torch.inference_mode():
                    tensor.layout.write(originals[tensor.id].detach(), tensor.layout.read(bound[tensor.id]))


def _items(data: Mapping[Any, Data]) -> Any:
    if not isinstance(data, Mapping):
        raise BadParamError(f"the data is a {type(data).__name__}, expected a mapping from tensors to their values")
    return data.items()


def _for_device(handle: object, own: Handle) -> Handle:
    """`handle`, checked to be for the same device or target as `own`."""
    given = Handle.of(handle)
    if (given.device, given.target) != (own.device, own.target):
        raise BadParamError(f"the plan's handle is for {given.place}, expected the graph's {own.place}")
    return given


class ExecutionPlanBuilder(Builder):
    """Builds an `ExecutionPlan` from an engine config, or loads one from JSON."""

    def set_handle(self, handle: Handle) -> Self:
        """An optional handle, on whose stream the plan then runs. It must be for the graph's device."""
        return self._set(handle=handle)

    def set_engine_config(self, config: EngineConfig) -> Self:
        return self._set(engine_config=config)

    def build(self) -> ExecutionPlan:
        """Compile the config's kernels into a plan."""
        config = fields.instance(self._required("engine_config"), EngineConfig, "the engine config")
        return ExecutionPlan(
            replace(config, handle=_for_device(self._fields.get("handle", config.handle), config.handle))
        )

    def load_from_json(self, text: str | bytes) -> ExecutionPlan:
        """In the place of `build`: the plan of a `json_representation`, for the handle's device."""
        return ExecutionPlan(parse_config(text, Handle.of(self._fields.get("handle"))))
