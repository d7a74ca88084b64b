"""What the classic calls share: a graph for the tensors in hand, and its plan, kept for the next call like it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...layouts import DataType, fields
from ...layouts.errors import BadParamError
from ...ops.ir.tensor import VECTOR_BYTES
from ..core.arrays import Array, as_tensor
from ..core.handle import Handle, default_handle
from ..core.shape_cache import ShapeCache
from ..core.workspace import Workspace
from ..execution.binding import allocate
from ..execution.plan import ExecutionPlan
from ..execution.variant_pack import VariantPack
from ..planning.graph import OperationGraph
from ..search.options import torch_allows_tf32
from ..symbolic.graph_builder import GraphBuilder
from ..symbolic.symbol import Symbol


class TensorSpec(NamedTuple):
    """All that a plan needs to know of a torch tensor: its shape, strides, type, alignment and packing."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool
    vectorized: bool = False
    reordered: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, what: str, vectorized: bool = False, reordered: bool = False) -> "TensorSpec":
        if tensor.layout != torch.strided or tensor.is_nested:
            raise BadParamError(f"{what} is sparse or nested, expected a strided tensor")
        is_aligned = tensor.data_ptr() % VECTOR_BYTES == 0
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, is_aligned, vectorized, reordered)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def serves_as(self, wanted: "TensorSpec") -> bool:
        """Whether a plan for another spec can read a tensor with this one. An axis of extent 1 may have any stride."""
        steps = zip(self.shape, self.stride, wanted.stride, strict=False)
        is_alike = (self.shape, self.dtype) == (wanted.shape, wanted.dtype) and self.is_aligned >= wanted.is_aligned
        return is_alike and all(extent == 1 or own == theirs for extent, own, theirs in steps)

    def declare(self, g: GraphBuilder) -> Symbol:
        """Add an input with this spec to a graph."""
        example = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
        symbol = g.input_like(example, vectorized=self.vectorized, reordered=self.reordered)
        return symbol if self.is_aligned else g.unaligned(symbol)


@dataclass(frozen=True)
class Call:
    """A classic call without its data, which keys the cached plans.

    It computes `output = alpha * function(*inputs, **options) + beta * output`. alpha and beta are bound by value, and
    are in the graph only with `scales` and `blends`. A function may instead return several outputs, for `run_several`.
    """

    function: Callable[..., Symbol | tuple[Symbol, ...]]
    device: torch.device
    inputs: tuple[TensorSpec, ...]
    options: tuple[tuple[str, Any], ...]
    output: TensorSpec | None = None
    scales: bool = False
    blends: bool = False

    @functools.cached_property
    def built(self) -> tuple[OperationGraph, tuple[int, ...]]:
        """The graph, and the ids of the inputs, alpha, beta, the output's earlier contents and the output."""
        g = GraphBuilder(Handle(self.device))
        symbols = [spec.declare(g) for spec in self.inputs]
        value = self.function(*symbols, **dict(self.options))
        if isinstance(value, tuple):
            return g.build(), tuple(symbol.id for symbol in (*symbols, *value))
        if self.output is None:
            dtype = value.style.data_type
            stride = lanes = None
        else:
            earlier = self.output.declare(g)
            if earlier.shape != value.shape:
                raise BadParamError(f"the output has shape {list(earlier.shape)}, expected {list(value.shape)}")
            dtype, stride, lanes = earlier.tensor.data_type, earlier.tensor.stride, earlier.tensor.vector_count
        scalar_type = DataType.DOUBLE if dtype in (DataType.DOUBLE, DataType.INT32, DataType.INT64) else DataType.FLOAT
        if self.scales:
            symbols.append(g.scalar(scalar_type))
            value = value * symbols[-1]
        if self.blends:
            symbols += [g.scalar(scalar_type), earlier]
            value = value + earlier * symbols[-2]
        symbols.append(value.output(dtype, stride=stride, lanes=lanes))
        return g.build(), tuple(symbol.id for symbol in symbols)


Chooser = tuple[Callable[..., ExecutionPlan], tuple[Hashable, ...]]
"""A function that plans a graph, and its further arguments."""


_plans: ShapeCache[tuple[ExecutionPlan, tuple[int, ...]]] = ShapeCache("the cache of single calls", default=1024)


def _planned(call: Call, chooser: Chooser) -> tuple[ExecutionPlan, tuple[int, ...]]:
    """A call's plan and the ids to bind. Planning reads torch's TF32 switch, so that is part of the key."""

    def plan() -> tuple[ExecutionPlan, tuple[int, ...]]:
        graph, uids = call.built
        choose, arguments = chooser
        return choose(graph, *arguments), uids

    return _plans.get((call, chooser, torch_allows_tf32()), plan)


def workspace_size(call: Call, chooser: Chooser) -> int:
    """The bytes of workspace that a call's plan needs."""
    return _planned(call, chooser)[0].workspace_size


def run(
    call: Call,
    inputs: Sequence[torch.Tensor],
    output: torch.Tensor | None,
    chooser: Chooser = (OperationGraph.plan, ()),
    alpha: float = 1,
    beta: float = 0,
    workspace: Array | Workspace | None = None,
) -> torch.Tensor:
    """Execute a call's plan on these tensors, and return the output, which is allocated if it is None."""
    plan, uids = _planned(call, chooser)
    handle = Handle.on(call.device)
    if output is None:
        with handle.on_stream():
            output = allocate(plan.engine_config.graph.outputs[0], call.device)
    data: list[Any] = list(inputs)
    if call.scales:
        data.append(alpha)
    if call.blends:
        data += [beta, output]
    plan.execute(VariantPack(uids, (*data, output), workspace), handle)
    return output


def run_several(call: Call, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Execute the default plan of a call that has several outputs."""
    plan, uids = _planned(call, (OperationGraph.plan, ()))
    plan.execute(VariantPack(uids, (*inputs, *outputs), None), Handle.on(call.device))


def shared(array: object, name: str, written: bool = False) -> torch.Tensor:
    """An array as a torch tensor, without a copy.

    DLPack makes torch's current stream wait for the array, so that must be the stream of the call.
    """
    if isinstance(array, torch.Tensor):
        return array
    with default_handle().on_stream():
        return as_tensor(array, name, written)


def tensors_of(**arrays: Array) -> list[torch.Tensor]:
    """Named arrays as torch tensors, which must share a device."""
    tensors = {name: shared(array, name) for name, array in arrays.items()}
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise BadParamError(f"{places}; expected one device")
    return list(tensors.values())


def blending(alpha: float, beta: float, output: torch.Tensor | None, name: str) -> tuple[bool, bool]:
    """Whether alpha scales the result, and whether beta adds to it."""
    if fields.real(beta, "beta") and output is None:
        raise BadParamError(f"beta is {beta}, expected 0: without {name} there are no earlier contents to add")
    return fields.real(alpha, "alpha") != 1, beta != 0


def frozen(options: Mapping[str, object]) -> tuple[tuple[str, Any], ...]:
    """Options such as stride and padding as hashable pairs, in which 1, 1.0 and True do not pass for each other."""

    def freeze(value: object, name: str, depth: int = 0) -> object:
        if value is None or isinstance(value, str) or name == "mode":
            return value if isinstance(value, Hashable) else repr(value)
        if hasattr(value, "__len__") and depth < 2:
            return tuple(freeze(item, name, depth + 1) for item in fields.sequence(value, name))
        return fields.integer(value, name)

    return tuple((name, freeze(value, name)) for name, value in options.items())
