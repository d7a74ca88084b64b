"""Run a region's program on torch's tensors. The region may come from a graph or from a bundle."""

import abc
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...ops.ir.tensor import VECTOR_BYTES
from ...ops.passes.stand_in import follows_batch, for_batch
from ...ops.runtime.executor import executor_for
from ...ops.runtime.torch_private import assert_on_device
from ..classic.call import TensorSpec
from ..execution.binding import address_of
from ..execution.guard_cache import picker
from ..execution.plan import ExecutionPlan, prepared_plan
from ..execution.preparing import Prepared, prepare
from ..planning.batch_plans import Programs
from ..search.options import torch_allows_tf32
from . import reports
from .weights import Scope, is_capturing, refuse_to_plan_in_capture

_FLAG = TensorSpec((1,), (1,), torch.bool, is_aligned=True)

_captured: set["_Ready"] = set()
"""A CUDA graph goes on reading the memory of the executors that it captured, and does not say when it is gone."""


class Ports(NamedTuple):
    """How torch's tensors meet a region's programs. Where the batch is free, the specs are the stand-in's."""

    inputs: tuple[TensorSpec, ...]
    positions: Mapping[int, int]
    """For each id, the input that it is a view of."""
    constants: frozenset[int]
    outputs: Mapping[int, TensorSpec]
    """As torch gets them. A program may write the same memory through another shape."""
    requirements: Mapping[int, str]
    """Further outputs that must be true, with the message for when one is not."""


@dataclass(frozen=True, eq=False)
class Lowered:
    """A region's programs for one layout of its inputs, and how to bind them."""

    ports: Ports
    programs: Programs


class Runner(abc.ABC):
    """The call of a region, as one step among torch's own operators."""

    __name__ = "region"  # for torch.fx

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abc.abstractmethod
    def lowered_for(self, specs: tuple[TensorSpec, ...]) -> Lowered:
        """What serves inputs with these specs. They are copied if its own differ."""

    @abc.abstractmethod
    def constants(self, lowered: Lowered, held: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """New copies of the constants, on the device. `held` has the graph's inputs that they follow from."""

    def input_name(self, position: int) -> str:
        """What messages call an input."""
        return "an input"

    def __call__(self, scope: Scope, held: Sequence[torch.Tensor], *inputs: torch.Tensor) -> list[torch.Tensor]:
        ready: _Ready | None = scope.recent[self].get(inputs)
        if ready is not None and ready.allows_tf32 == torch_allows_tf32():
            addresses = tuple(map(torch.Tensor.data_ptr, inputs))
            if all(addresses) and functools.reduce(operator.or_, addresses, 0) % VECTOR_BYTES == 0:
                return ready.run(inputs, addresses)
        return self._check_and_run(scope, held, inputs)

    def _check_and_run(
        self, scope: Scope, held: Sequence[torch.Tensor], given: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        inputs = [tensor.resolve_neg() for tensor in given]
        specs = tuple(TensorSpec.of(tensor, self.input_name(position)) for position, tensor in enumerate(inputs))
        addresses = [address_of(tensor, self.input_name(position)) for position, tensor in enumerate(inputs)]
        lowered = self.lowered_for(specs)
        key = lowered, torch_allows_tf32()
        if key not in scope.ready:
            refuse_to_plan_in_capture(self.device)
            program = lowered.programs.program(scope.batch)
            prepared = scope.packed.get(program, lambda: prepare(program, self.constants(lowered, held), self.device))
            scope.ready.setdefault(key, _Ready(lowered, prepared, scope.batch, self.device))
        ready = scope.ready[key]
        for position, (spec, wanted) in enumerate(zip(specs, ready.inputs, strict=True)):
            if spec != wanted and not spec.serves_as(wanted):
                inputs[position] = wanted.empty(self.device).copy_(inputs[position])
                addresses[position] = inputs[position].data_ptr()
        if all(map(operator.is_, inputs, given)):
            scope.recent[self].put(given, ready)
        return ready.run(tuple(inputs), tuple(addresses))


class _Ready:
    """A region's executor for one batch size."""

    def __init__(self, lowered: Lowered, prepared: Prepared, batch: int | None, device: torch.device) -> None:
        ports, self.allows_tf32 = lowered.ports, torch_allows_tf32()
        self._lowered, self._batch, self._device = lowered, batch, device
        program = prepared.program if batch is None else prepared.program.at(batch)
        self._executor = executor_for(program, device, prepared.held)
        self.inputs = [_spec_at(spec, batch) for spec in ports.inputs]
        self._made = [_spec_at(spec, batch) for spec in ports.outputs.values()] + [_FLAG] * len(ports.requirements)
        self._output_count, self._messages = len(ports.outputs), list(ports.requirements.values())
        made = enumerate([*ports.outputs, *ports.requirements], start=len(ports.inputs))
        positions = {**ports.positions, **{uid: position for position, uid in made}}
        self._in_order = picker([positions[uid] for uid in self._executor.buffer_ids])

    def run(self, inputs: tuple[torch.Tensor, ...], addresses: tuple[int, ...]) -> list[torch.Tensor]:
        if is_capturing(self._device):
            _captured.add(self)
        reports.note_plan(lambda: self._plan)
        made = [spec.empty(self._device) for spec in self._made]
        addresses = self._in_order((*addresses, *map(torch.Tensor.data_ptr, made)))
        self._executor.launch(self._in_order((*inputs, *made)), addresses)
        for holds, message in zip(made[self._output_count :], self._messages, strict=True):
            if self._device.type == "cuda":  # as torch's own kernels do, so that nothing waits
                assert_on_device(holds, message)
            elif not holds:
                raise IndexError(message)
        return made[: self._output_count]

    @functools.cached_property
    def _plan(self) -> ExecutionPlan | None:
        """A plan that does the same, for a report."""
        config, constants = self._lowered.programs.config(self._batch), self._lowered.ports.constants
        if config is None:
            return None
        return prepared_plan(config, constants, Prepared(self._executor.program, self._executor.held))


def _spec_at(spec: TensorSpec, batch: int | None) -> TensorSpec:
    if batch is None or not any(map(follows_batch, spec.shape + spec.stride)):
        return spec
    shape, stride = (tuple(for_batch(size, batch) for size in sizes) for sizes in (spec.shape, spec.stride))
    return spec._replace(shape=shape, stride=stride)
