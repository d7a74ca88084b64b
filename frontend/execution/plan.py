"""The execution plan."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, Self

import torch
from torch.autograd.graph import increment_version

from ...layouts import fields
from ...layouts.dtypes import scalar
from ...layouts.errors import BadParamError
from ...ops.engine.notes import BehaviorNote, NumericalNote
from ...ops.ir.tensor import tensor_name
from ...ops.program.launch import Launch
from ...ops.program.program import Program
from ...ops.runtime.executor import CompileOnlyExecutor, Executor, executor_for
from ..builders.base import Builder
from ..core.arrays import as_tensor
from ..core.handle import Handle
from ..core.workspace import Workspace
from ..storage.container import PathLike
from . import plan_bundle
from .binding import Binder, Checked, allocate, check_data, run_through_copies, snapshot
from .engine_config import EngineConfig, dump_config, parse_config
from .explain import explain
from .preparing import Prepared, prepare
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
    """For a target they are all plain, and on the CPU. Packing them waits until a bundle is loaded."""


class BoundPlan:
    """A plan with its data. A call runs it on what that memory then holds, and returns `outputs`."""

    def __init__(self, run: Callable[[], None], outputs: Results, stream: torch.cuda.Stream | None) -> None:
        self.outputs = outputs
        self._run, self._written, self._stream = run, tuple(outputs.values()), stream

    def __call__(self) -> Results:
        increment_version(self._written)
        if self._stream is None:
            self._run()
        else:
            with torch.cuda.stream(self._stream):
                self._run()
        return self.outputs


@dataclass(frozen=True)
class ExecutionPlan:
    """A graph compiled for one device. Threads may share a plan."""

    engine_config: EngineConfig
    _prepared: _Prepared | None = field(default=None, repr=False)
    _rest: InitVar[Program | None] = None
    """The steps that are left after preparing, if they are at hand already."""
    _explanation: str | None = field(default=None, compare=False, repr=False)
    """What `explain` said when the plan was saved in a bundle."""
    execution_time: float | None = field(default=None, init=False, compare=False)
    """In milliseconds, for a plan that a search returned."""
    _executor: Executor = field(init=False, compare=False, repr=False)
    _binder: Binder = field(init=False, compare=False, repr=False)

    def __post_init__(self, _rest: Program | None) -> None:
        config = self.engine_config
        prepared = self._prepared or _Prepared(frozenset(), {})
        program = _rest or config.program.hoist(prepared.ids)[1]
        binder = Binder(config, prepared.ids, program.workspace_size)
        if self.handle.target:
            executor: Executor = CompileOnlyExecutor(program, self.handle.description)
        else:
            executor = executor_for(program, self.handle.device, prepared.held, list(binder.tensors.values()))
        object.__setattr__(self, "_executor", executor)
        object.__setattr__(self, "_binder", binder)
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
        own = self.engine_config.handle
        if type(pack) is not VariantPack or own.target:
            fields.instance(pack, VariantPack, "the variant pack")
            own.require_device("executing a plan")
        handle = own if handle is None else _for_device(handle, own)
        if handle.stream is None:  # even a context that does nothing costs a tenth of the call
            return self._run(tuple(pack.uids), pack.data_pointers, pack.workspace_pointer)
        with handle.on_stream():
            return self._run(tuple(pack.uids), pack.data_pointers, pack.workspace_pointer)

    def __call__(self, data: Mapping[Any, Data], workspace: torch.Tensor | Workspace | None = None) -> Results:
        """Run with data by symbol, descriptor or id, and return every output. Those not given are allocated."""
        self.handle.require_device("executing a plan")
        with self.handle.on_stream():
            given = self._with_outputs(data)
            self._run(tuple(given), tuple(given.values()), workspace)
        return Results({tensor.id: given[tensor.id] for tensor in self.engine_config.graph.outputs})

    def bind(self, data: Mapping[Any, Data] | VariantPack, workspace: Any = None) -> BoundPlan:
        """A callable with every check done and every address filled in. It keeps the tensors' memory alive.

        `data` is a variant pack, or as in a call of the plan. Without a workspace, the callable has one of its own.
        """
        self.handle.require_device("binding a plan")
        if isinstance(data, VariantPack):
            workspace = data.workspace_pointer if workspace is None else workspace
            data = dict(zip(data.uids, data.data_pointers, strict=True))
        with self.handle.on_stream():
            given = self._with_outputs(data)
            memory = self._executor.new_workspace() if workspace is None else self._memory_of(workspace)
            call = self._binder.check(tuple(given), tuple(given.values()), memory)
        outputs = dict(zip(self._executor.buffer_ids, call.buffers, strict=True))
        results = Results({tensor.id: outputs[tensor.id] for tensor in self.engine_config.graph.outputs})
        # Aliases, which stay where they are if the caller's tensors are given other memory.
        call = replace(call, buffers=tuple(map(torch.Tensor.detach, call.buffers)))
        memory = None if memory is None else memory.detach()
        if call.copied:
            return BoundPlan(functools.partial(self._run_through_copies, call, memory), results, self.handle.stream)
        return BoundPlan(self._executor.bound(call.buffers, call.scalars, memory), results, self.handle.stream)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a bundle for `load_plan`: the plan, its compiled kernels and its prepared data."""
        prepared = self._prepared or _Prepared(frozenset(), {})
        program = self.engine_config.program if self.handle.target else self._executor.program
        saved = plan_bundle.SavedPlan(self.engine_config, program, prepared.ids, prepared.held, self.explain())
        plan_bundle.write(path, saved, overwrite)

    def timed(self, milliseconds: float) -> "ExecutionPlan":
        """An equal plan with this `execution_time`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), execution_time=fields.real(milliseconds, "the execution time"))
        return twin

    def prepare(self, constants: Mapping[Any, Data], pool: WeightPool | None = None) -> "ExecutionPlan":
        """A new plan that holds its own copy of these inputs, packed for its kernels. They are then no longer bound.

        Plans share the copies that come out the same: all those of the process, or else those with one `pool`.
        A plan for a target takes CPU tensors, and holds them for `save`.
        """
        device = torch.device("cpu") if self.handle.target else self.handle.device
        held = dict(self._prepared.held if self._prepared else {})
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
                check_data(tensor, values := as_tensor(data, tensor.name), device)
                held[uid] = snapshot(tensor, values)
        ids = frozenset(given) | (self._prepared.ids if self._prepared else frozenset())
        if self.handle.target:
            return ExecutionPlan(self.engine_config, _Prepared(ids, held))
        return prepared_plan(self.engine_config, ids, prepare(self._executor.program, held, device, pool))

    def explain(self, source: bool = False) -> str:
        """Groups, engines, launches, workspace, and why other engines declined. `source` adds the generated code."""
        if self._explanation and not source:
            return self._explanation
        return explain(self.engine_config, self._prepared.ids if self._prepared else (), source)

    def describe(self) -> str:
        return f"plan {self.tag} on {self.handle.place}, workspace {self.workspace_size} bytes"

    def _with_outputs(self, data: Mapping[Any, Data]) -> dict[int, Any]:
        """The data by id, with new tensors for the outputs that it lacks."""
        given: dict[int, Any] = by_id(_items(data))
        graph = self.engine_config.graph
        for tensor in graph.outputs:
            if tensor.id not in given:
                if getattr(graph.writers[tensor.id], "beta", 0):
                    raise BadParamError(f"{tensor.name} is not bound, but beta adds its earlier contents to the result")
                given[tensor.id] = allocate(tensor, self.handle.device)
        return given

    def _memory_of(self, workspace: Any) -> torch.Tensor | None:
        if isinstance(workspace, Workspace):
            return workspace.get(self.workspace_size, self.handle.device) if self.workspace_size else None
        return as_tensor(workspace, "the workspace", written=True)

    def _run(self, uids: tuple[int, ...], data: Sequence[Data], workspace: Any) -> None:
        if workspace is not None and type(workspace) is not torch.Tensor:
            workspace = self._memory_of(workspace)
        call = self._binder.check(uids, data, workspace)
        # Counting the writes makes autograd refuse a gradient whose saved values are overwritten.
        increment_version(call.buffers[self._binder.first_output :])
        if call.copied:
            self._run_through_copies(call, workspace)
        else:
            self._executor.launch(call.buffers, call.addresses, call.scalars, workspace)

    def _run_through_copies(self, call: Checked, workspace: torch.Tensor | None) -> None:
        run_through_copies(self._executor, self._binder.buffers, self.engine_config.graph.writers, call, workspace)


def prepared_plan(
    config: EngineConfig, ids: frozenset[int], prepared: Prepared, explanation: str | None = None
) -> ExecutionPlan:
    """The plan that is left of a config once the inputs with these ids have been prepared."""
    return ExecutionPlan(config, _Prepared(ids, prepared.held) if ids else None, prepared.program, explanation)


def load_plan(path: PathLike, handle: Handle | None = None) -> ExecutionPlan:
    """The plan that `ExecutionPlan.save` wrote. Nothing is compiled. It holds GPU code, so load only what you trust."""
    handle = Handle.of(handle)
    saved = plan_bundle.read(path, handle)
    if handle.target or not saved.prepared:
        rest, held = saved.program.hoist(saved.prepared)[1], saved.held
    else:
        rest, held = prepare(saved.program, saved.held, handle.device)
    return prepared_plan(saved.config, saved.prepared, Prepared(rest, held), saved.explanation)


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
