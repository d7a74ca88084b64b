"""The short way to a graph: declare the inputs, and let shapes, ids and virtual tensors follow."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ...layouts import DataType, fields
from ...layouts.errors import BadParamError
from ...ops.attention.problem import Attention
from ...ops.ir.graph import Graph
from ...ops.ir.operation import Operation
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.tensor import VECTOR_BYTES, TensorReordering
from ...ops.norm.statistics import GenStats
from ...ops.reduction.operation import Reduction
from ...ops.resample.operations import ResampleForward
from ...ops.rng.operation import Rng, RngDesc, RngDistribution
from ..builders.descriptors import RngDescBuilder
from ..builders.tensor import TensorBuilder
from ..core.arrays import Array, as_tensor
from ..core.handle import Handle
from ..planning.graph import OperationGraph
from .recorder import Recorder
from .symbol import Symbol

Counter = int | Symbol


class GraphBuilder(Recorder):
    """Makes `Symbol`s for the inputs. Their methods add operations, and `output()` marks what the plan returns.

    Without a handle, the graph is for the device of the tensors given to `input_like`.
    """

    def __init__(self, handle: Handle | None = None) -> None:
        super().__init__()
        self._handle = None if handle is None else Handle.of(handle)
        self._devices: set[torch.device] = set()

    def input(
        self,
        dim: Sequence[int],
        dtype: DataType | torch.dtype,
        stride: Sequence[int] | None = None,
        *,
        lanes: int = 1,
        reordered: bool = False,
        weight: bool = False,
        name: str | None = None,
    ) -> Symbol:
        """An input described as `TensorBuilder` would. With `lanes`, axis 1 and the strides count vectors."""
        return Symbol.of(self, self._describe(dim, dtype, stride, lanes, reordered, name).set_weight(weight).build())

    def input_like(
        self,
        example: Array,
        *,
        vectorized: bool = False,
        reordered: bool = False,
        weight: bool = False,
        name: str | None = None,
    ) -> Symbol:
        """An input with this tensor's shape, strides and type. Its values are not kept.

        `vectorized` reads the last axis as the lanes of NCHW_VECT_C. `reordered` declares cuDNN's int8x32 order, for a
        filter (which is then vectorized too) or a float32 bias.
        """
        example = as_tensor(example, "the example given to input_like")
        if example.layout != torch.strided or example.is_nested:
            raise BadParamError("the example given to input_like is sparse or nested, expected a strided tensor")
        if not example.numel():
            raise BadParamError(
                f"the example given to input_like has shape {list(example.shape)}, expected at least one element"
            )
        dim = list(example.shape) or [1]
        stride = list(example.stride()) or [1]
        lanes = 1
        if vectorized or (reordered and example.dtype == torch.int8):
            lanes, lane_stride = dim.pop(), stride.pop()
            whole = all(step % lanes == 0 for extent, step in zip(dim, stride, strict=True) if extent > 1)
            if len(dim) < 2 or (lane_stride != 1 and lanes > 1) or not whole:
                raise BadParamError(
                    f"a vectorized input has shape {list(example.shape)} and strides {list(example.stride())}, "
                    "expected [N, C/lanes, ..., lanes] with the lanes innermost, as to_vect_c gives"
                )
            stride = [step // lanes for step in stride]
        symbol = self.input(dim, example.dtype, stride, lanes=lanes, reordered=reordered, weight=weight, name=name)
        if example.is_meta:
            return symbol
        self._devices.add(example.device)
        return self.unaligned(symbol) if example.data_ptr() % VECTOR_BYTES else symbol

    def unaligned(self, symbol: Symbol) -> Symbol:
        """An input like `symbol`, which may start at any element and is still read in place."""
        tensor = symbol.tensor
        return Symbol.of(self, dataclasses.replace(tensor, id=self.new_id(), alignment=tensor.data_type.size))

    def scalar(self, dtype: DataType | torch.dtype = DataType.FLOAT, *, name: str | None = None) -> Symbol:
        """A by-value input: a Python number that may change with every call. Fixed numbers can be used directly."""
        return Symbol.of(self, self._describe([1], dtype, name=name).set_by_value().build())

    def constant(self, value: float, dtype: DataType | torch.dtype = DataType.FLOAT) -> Symbol:
        """A scalar that is fixed in the graph, and never bound."""
        return Symbol.of(self, self._describe([1], dtype).set_const_value(value).build())

    def cat(self, symbols: Sequence[Symbol], axis: int = 0) -> Symbol:
        """The symbols one after another along an axis. Their producers write straight into the result."""
        first, *others = self._listed(symbols)
        return first.followed_by(others, axis)

    def stack(self, symbols: Sequence[Symbol], axis: int = 0) -> Symbol:
        """The symbols one after another along a new axis."""
        return self.cat([symbol.unsqueeze(axis) for symbol in self._listed(symbols)], axis)

    def _listed(self, symbols: Sequence[Symbol]) -> list[Symbol]:
        listed = [fields.instance(symbol, Symbol, "a symbol to join") for symbol in fields.ordered(symbols, "symbols")]
        if not listed:
            raise BadParamError("there is nothing to concatenate, expected at least one symbol")
        if listed[0].builder is not self:
            raise BadParamError(f"a symbol to join ({listed[0].tensor.name}) belongs to another GraphBuilder")
        return listed

    def bernoulli(self, shape: Sequence[int], p: float = 0.5, *, seed: Counter = 0, offset: Counter = 0) -> Symbol:
        """Random values: 1 with probability p, else 0.

        The seed and offset are integers, or symbols such as `scalar(torch.int64)`.
        """
        desc = RngDescBuilder().set_rng_distribution(RngDistribution.BERNOULLI).set_bernoulli_dist_probability(p)
        return self._random(desc.build(), shape, seed, offset)

    def uniform(
        self, shape: Sequence[int], low: float = 0, high: float = 1, *, seed: Counter = 0, offset: Counter = 0
    ) -> Symbol:
        """Random values, uniform on [low, high). The seed and offset are integers or symbols."""
        desc = RngDescBuilder().set_rng_distribution(RngDistribution.UNIFORM).set_uniform_dist_params(high, low)
        return self._random(desc.build(), shape, seed, offset)

    def normal(
        self, shape: Sequence[int], mean: float = 0, std: float = 1, *, seed: Counter = 0, offset: Counter = 0
    ) -> Symbol:
        """Random values from a normal distribution. The seed and offset are integers or symbols."""
        desc = RngDescBuilder().set_rng_distribution(RngDistribution.NORMAL).set_normal_dist_params(mean, std)
        return self._random(desc.build(), shape, seed, offset)

    def build(self) -> OperationGraph:
        """The graph of all that the outputs depend on."""
        recorded = self.recorded()
        if not recorded.outputs:
            raise BadParamError("the graph has no outputs; call output() on each result that the plan should return")
        if self._handle is None and len(self._devices) > 1:
            raise BadParamError(f"the inputs are on devices {sorted(map(str, self._devices))}, expected one")
        handle = self._handle or (Handle.on(*self._devices) if self._devices else Handle.of(None))
        operations = _tidied(recorded.pruned(recorded.outputs).operations)
        return OperationGraph(handle, Graph.of([operation.with_tensors(self._named) for operation in operations]))

    def _random(self, desc: RngDesc, shape: Sequence[int], seed: Counter, offset: Counter) -> Symbol:
        y = Symbol.of(self, self._describe(shape, DataType.FLOAT).set_virtual().build())
        seed_desc, offset_desc = (y.number(value, DataType.INT64) for value in (seed, offset))
        self.add_operation(Rng(desc, y.tensor, seed_desc=seed_desc, offset_desc=offset_desc))
        return y

    def _describe(
        self,
        dim: Sequence[int],
        dtype: DataType | torch.dtype,
        stride: Sequence[int] | None = None,
        lanes: int = 1,
        reordered: bool = False,
        name: str | None = None,
    ) -> TensorBuilder:
        """A tensor builder with a new id and these fields."""
        builder = TensorBuilder().set_id(self.new_id()).set_dim(dim).set_data_type(dtype)
        if name is not None:
            builder.set_name(name)
        builder.set_vector_count_and_dimension(lanes, 1)
        builder.set_reorder_type(TensorReordering.INT8x32 if reordered else TensorReordering.NONE)
        return builder if stride is None else builder.set_stride(stride)


def _tidied(operations: Sequence[Operation]) -> list[Operation]:
    """Drop the optional results that nothing reads, and let results that are finished late go straight to an output.

    A copy after a reduction, or after an anchor's further result, cannot join its launch, and would need its own.
    """
    readers: dict[int, list[Operation]] = {}
    for operation in operations:
        for tensor in operation.inputs:
            readers.setdefault(tensor.id, []).append(operation)
    tidy = []
    absorbed = set()
    for operation in operations:
        changes: dict[str, Any] = {}
        for port in set(operation.output_ports) & operation.ports.keys():
            tensor = operation.ports[port]
            users = readers.get(tensor.id, [])
            if tensor.is_virtual and not users:
                changes[port] = None
            elif len(users) == 1 and _absorbs_copy(operation, port, users[0]):
                changes[port] = users[0].output_tensor
                absorbed.add(id(users[0]))
        if id(operation) not in absorbed:
            tidy.append(dataclasses.replace(operation, **changes) if changes else operation)
    return tidy


def _absorbs_copy(operation: Operation, port: str, reader: Operation) -> bool:
    """Whether `reader` only copies a late result at `port` to an output, which `operation` can write itself."""
    tensor = operation.ports[port]
    if not isinstance(reader, Pointwise) or not reader.is_copy or reader.x != tensor or not tensor.is_virtual:
        return False
    if isinstance(operation, Attention):
        return port != operation.written[0]
    if reader.y.is_virtual:
        return False
    if isinstance(operation, ResampleForward) and port == "idx":
        return reader.y.data_type is tensor.data_type
    return isinstance(operation, Reduction | GenStats)
