"""What serves the calls of one spec."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...layouts.errors import Error
from ..pytorch.importer import Imported, Policy
from ..pytorch.weights import refuse_to_plan_in_capture
from .tracing.architecture import Architecture
from .tracing.calls import Call, CallSpec, Spec
from .tracing.nests import Nest, filled
from .tracing.trace import Trace


class Planned(NamedTuple):
    """A traced graph with its plans."""

    trace: Trace
    imported: Imported

    def __call__(self, call: Call, tensors: Mapping[str, Tensor]) -> Any:
        inputs = self.trace.inputs(call, tensors)
        return self.trace.finish(self.imported(inputs), inputs)


class Empty(NamedTuple):
    """The result for an empty batch, which a model cannot compute if it says `view(len(x), -1)`."""

    result: Nest
    specs: list[Spec]

    def __call__(self, call: Call, tensors: Mapping[str, Tensor]) -> Any:
        return filled(self.result, map(Spec.empty, self.specs))


def runner(architecture: Architecture, tensors: Mapping[str, Tensor], policy: Policy, key: CallSpec) -> Planned | Empty:
    refuse_to_plan_in_capture(key.device)
    if key.batch_size == 0 and (empty := _extrapolated(architecture, tensors, key)):
        return empty
    call = key.stand_in("meta")
    trace = architecture.traced(call, tensors)
    return Planned(trace, Imported(trace.module, trace.inputs(call, tensors), policy))


def _extrapolated(architecture: Architecture, tensors: Mapping[str, Tensor], key: CallSpec) -> Empty | None:
    """From batches of 2 and 3, if every output grows in proportion to the batch."""
    try:
        two, three = (architecture.traced(key.with_batch_size(size).stand_in("meta"), tensors) for size in (2, 3))
    except Error:
        return None
    if two.written or two.result != three.result:
        return None
    specs = []
    for smaller, larger in zip(_outputs(two), _outputs(three), strict=True):
        if smaller is None or larger is None or len(smaller.shape) != len(larger.shape):
            return None
        shape = [a - 2 * (b - a) for a, b in zip(smaller.shape, larger.shape, strict=True)]
        if min(shape, default=1) != 0:
            return None
        specs.append(smaller.resized(shape))
    return Empty(two.result, specs)


def _outputs(trace: Trace) -> list[Spec | None]:
    """None for an output that is no tensor of known sizes."""
    outputs: Any = trace.module.graph.output_node().args[0]
    values = (y.meta["val"] if isinstance(y, Node) else y for y in outputs)
    return [Spec.of(y) if isinstance(y, Tensor) and torch.SymInt not in map(type, y.shape) else None for y in values]
