"""What serves an int8 model's calls."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...layouts.errors import Error
from ...ops.passes.stand_in import STAND_IN
from ..core.shape_cache import ShapeCache
from ..pytorch.importer import Imported, Policy
from ..pytorch.programs.architecture import Architecture
from ..pytorch.programs.calls import Call, CallSpec, Spec
from ..pytorch.programs.nests import Nest, filled
from ..pytorch.programs.trace import Trace
from ..pytorch.weights import refuse_to_plan_in_capture


class Planned(NamedTuple):
    """A traced graph with its plans."""

    trace: Trace
    imported: Imported
    batch: int | None = None
    """The batch size, if the graph serves several."""

    def __call__(self, call: Call, tensors: Mapping[str, Tensor]) -> Any:
        inputs = self.trace.inputs(call, tensors)
        return self.trace.ending.finish(self.imported(list(inputs), self.batch), inputs)


class Empty(NamedTuple):
    """The result for an empty batch, which a model cannot compute if it says `view(len(x), -1)`."""

    result: Nest
    specs: list[Spec]

    def __call__(self, call: Call, tensors: Mapping[str, Tensor]) -> Any:
        return filled(self.result, map(Spec.empty, self.specs))


class Runners:
    """What serves each call of a model. Once a second batch size comes, the model is traced with that size free."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, Tensor], policy: Policy) -> None:
        self._architecture, self._tensors, self._policy = architecture, tensors, policy
        self._by_call: ShapeCache[Planned | Empty] = ShapeCache("an int8 model", policy.max_shapes)
        self._families: ShapeCache[_Family] = ShapeCache("an int8 model", policy.max_shapes)

    def __call__(self, key: CallSpec) -> Planned | Empty:
        return self._by_call.get(key, lambda: self._new(key))

    def _new(self, key: CallSpec) -> Planned | Empty:
        refuse_to_plan_in_capture(key.device)
        batch = key.batch_size or 0
        if key.batch_size == 0 and (empty := _extrapolated(self._architecture, self._tensors, key)):
            return empty
        if batch < 2 or key.with_batch_size(batch) != key:  # only dense tensors have strides that follow the batch
            return self._planned(key, frees_batch=False)
        family = self._families.get(key.with_batch_size(STAND_IN), lambda: _Family(batch))
        with family.lock:
            if batch != family.first_batch and not family.is_traced:
                family.is_traced = True
                with contextlib.suppress(Error):  # a real fault shows again below
                    family.free = self._planned(key, frees_batch=True)
        if family.free and family.free.trace.serves(batch):
            return family.free._replace(batch=batch)
        return self._planned(key, frees_batch=False)

    def _planned(self, key: CallSpec, frees_batch: bool) -> Planned:
        call = key.stand_in("meta")
        trace = self._architecture.traced(call, self._tensors, frees_batch)
        inputs = trace.inputs(call, self._tensors)
        return Planned(trace, Imported(trace.module, inputs, self._policy, trace.conditions is not None))


@dataclass
class _Family:
    """The calls that differ only in their batch size."""

    first_batch: int
    is_traced: bool = False
    free: Planned | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


def _extrapolated(architecture: Architecture, tensors: Mapping[str, Tensor], key: CallSpec) -> Empty | None:
    """From batches of 2 and 3, if every output grows in proportion to the batch."""
    try:
        two, three = (architecture.traced(key.with_batch_size(size).stand_in("meta"), tensors) for size in (2, 3))
    except Error:
        return None
    if two.ending.written or two.ending.result != three.ending.result:
        return None
    specs = []
    for smaller, larger in zip(_outputs(two), _outputs(three), strict=True):
        if smaller is None or larger is None or len(smaller.shape) != len(larger.shape):
            return None
        shape = [a - 2 * (b - a) for a, b in zip(smaller.shape, larger.shape, strict=True)]
        if min(shape, default=1) != 0:
            return None
        specs.append(smaller.resized(shape))
    return Empty(two.ending.result, specs)


def _outputs(trace: Trace) -> list[Spec | None]:
    """None for an output that is no tensor of known sizes."""
    outputs: Any = trace.module.graph.output_node().args[0]
    values = (y.meta["val"] if isinstance(y, Node) else y for y in outputs)
    return [Spec.of(y) if isinstance(y, Tensor) and torch.SymInt not in map(type, y.shape) else None for y in values]
