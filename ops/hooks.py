"""Generate the straight-line functions through which kernels reach memory.

A kernel works in coordinates. Hooks turn those into addresses, apply the fused pointwise operations, and load and
store, so one main loop serves every layout and every fusion. A kernel passes each hook `args`, the launch's one tuple
of pointers and scalars, with `coords` and `masks`: a block of indices and a block of truth values per coordinate, all
of which broadcast to the tile.

Only numbers and names made here enter the source.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..layouts import DataType, Layout
from .pointwise.descriptor import PointwiseMode
from .pointwise.modes import Kind
from .pointwise.operation import Pointwise
from .program import Hook, Pointer, Scalar
from .runtime.language import TRITON_TYPES
from .tensor import Tensor

INT32_LIMIT = 2**31


@dataclass(frozen=True)
class Space:
    """How a kernel's coordinates cover a shape. Each counts through its axes in row-major order."""

    shape: tuple[int, ...]
    coordinates: Mapping[str, Sequence[int]]
    """Axes by the name that the coordinate has in the source."""

    def view(self, layout: Layout) -> Layout:
        """A layout with one axis per coordinate."""
        return layout.broadcast_to(self.shape).merge(self.coordinates.values())

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis] for axis in axes) for axes in self.coordinates.values())


class Arguments:
    """Collects the `args` tuple that the hooks of one launch share."""

    def __init__(self) -> None:
        self._slots: dict[int, tuple[int, Pointer | Scalar]] = {}

    def slot(self, tensor: Tensor, written: bool = False) -> str:
        index, known = self._slots.get(tensor.id, (len(self._slots), None))
        if known is None or written:
            self._slots[tensor.id] = index, Scalar(tensor) if tensor.is_by_value else Pointer(tensor, written)
        return f"args[{index}]"

    def collected(self) -> tuple[Pointer | Scalar, ...]:
        return tuple(argument for _, argument in self._slots.values())


class Value(NamedTuple):
    """An expression in the source, and its type."""

    code: str
    data_type: DataType


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def type_code(data_type: DataType) -> str:
    return f"tl.{TRITON_TYPES[data_type].codegen_name()}"


class HookWriter:
    """Writes one hook, a line at a time. Tensors are loaded when they are first needed."""

    def __init__(self, arguments: Arguments, space: Space) -> None:
        self.arguments, self.space = arguments, space
        names = list(space.coordinates)
        self._lines = [f"{_tuple(names)} = coords", f"{_tuple([f'{name}_ok' for name in names])} = masks"]
        self._values: dict[tuple[int, tuple[int, ...]], Value] = {}

    def finish(self, role: str, parameters: str, result: str | None = None) -> Hook:
        return Hook(role, parameters, tuple(self._lines + ([f"return {result}"] if result else [])))

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, code: str, data_type: DataType) -> Value:
        if code.isidentifier():
            return Value(code, data_type)
        name = f"v{len(self._lines) - 2}"
        self.emit(f"{name} = {code}")
        return Value(name, data_type)

    def define(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor.id, tensor.shape] = value

    def value(self, tensor: Tensor) -> Value:
        if (tensor.id, tensor.shape) not in self._values:
            self.define(tensor, self._scalar(tensor) if tensor.is_by_value else self.load(tensor))
        return self._values[tensor.id, tensor.shape]

    def convert(self, value: Value, *types: DataType) -> Value:
        """Round to each of these types in turn."""
        for data_type in types:
            if data_type is not value.data_type:
                value = self.assign(f"convert({value.code}, {type_code(data_type)})", data_type)
        return value

    def apply(self, operation: Pointwise) -> None:
        if operation.desc.mode is PointwiseMode.GEN_INDEX:
            result = self._coordinate(operation.desc.axis, operation.y)
        else:
            code = operation.rule.device.format(**self._operands(operation), **_attributes(operation))
            made = DataType.BOOLEAN if operation.rule.kind is Kind.PREDICATE else operation.working_type
            result = self.convert(self.assign(code, made), operation.result_type)
        self.define(operation.y, self.convert(result, operation.y.data_type))

    def load(self, tensor: Tensor, whole_tile: bool = False) -> Value:
        """A broadcast tensor is loaded only along the coordinates it varies with, unless `whole_tile` is set."""
        offsets = self.offsets(tensor.layout, whole_tile)
        masked = f", mask={self.mask(offsets)}, other={'0.0' if tensor.data_type.is_float else 0}" if offsets else ""
        address = " + ".join([self.arguments.slot(tensor), *_sum(offsets)])
        return self.assign(f"tl.load({address}{masked})", tensor.data_type)

    def store(self, tensor: Tensor) -> None:
        """A tensor smaller than the space is stored from the first position along the axes it lacks."""
        offsets = self.offsets(tensor.layout, whole_tile=True)
        conditions = [self.mask(offsets)]
        if tensor.shape != self.space.shape:
            lacking = Layout.strided(self.space.shape, [int(extent == 1) for extent in tensor.shape])
            conditions.append(f"({' + '.join(self.offsets(lacking).values())} == 0)")
        address = " + ".join([self.arguments.slot(tensor, written=True), *_sum(offsets)])
        self.emit(f"tl.store({address}, {self.value(tensor).code}, mask={' & '.join(conditions)})")

    def mask(self, coordinates: Iterable[str] | None = None) -> str:
        return " & ".join(f"{name}_ok" for name in (self.space.coordinates if coordinates is None else coordinates))

    def offsets(self, layout: Layout, whole_tile: bool = False) -> dict[str, str]:
        """Each coordinate's share of an element's offset. With `whole_tile`, zeros are kept for their shape."""
        view = self.space.view(layout)
        shares = {}
        for name, extent, factors in zip(self.space.coordinates, view.shape, view.axes, strict=True):
            terms, inner = [], extent
            for position, factor in enumerate(factors):
                inner //= factor.extent
                if factor.stride:
                    digit = name + (f" // {inner}" if inner > 1 else "") + (f" % {factor.extent}" if position else "")
                    digit = f"tl.cast({digit}, tl.int64)" if view.span >= INT32_LIMIT else digit
                    terms.append(digit if factor.stride == 1 else f"{digit} * {factor.stride}")
            if terms or whole_tile:
                shares[name] = " + ".join(terms) or f"{name} * 0"
        return shares

    def _scalar(self, tensor: Tensor) -> Value:
        register_type = tensor.data_type.register_type
        if tensor.const_value is None:
            code = self.arguments.slot(tensor)
        else:
            code = f"constant({literal(tensor.const_value)}, {type_code(register_type)})"
        return self.convert(self.assign(code, register_type), tensor.data_type)

    def _coordinate(self, axis: int, like: Tensor) -> Value:
        counting = Layout.strided(like.shape, [int(other == axis) for other in range(len(like.shape))])
        index_type = DataType.INT64 if like.shape[axis] >= INT32_LIMIT else DataType.INT32
        total = " + ".join(self.offsets(counting).values()) or "0"
        return self.assign(f"tl.cast({total}, {type_code(index_type)})", index_type)

    def _operands(self, operation: Pointwise) -> dict[str, str]:
        operands = {}
        for port, (tensor, factor) in operation.scaled_operands.items():
            value = self.convert(self.value(tensor), operation.compute_type, operation.working_type)
            if factor != 1:
                value = self.assign(f"{value.code} * {literal(factor)}", value.data_type)
            operands[port] = value.code
        if operation.t:
            operands["t"] = self.convert(self.value(operation.t), DataType.BOOLEAN).code
        return operands


def load_hook(role: str, arguments: Arguments, space: Space, tensor: Tensor, data_type: DataType) -> Hook:
    """`LOAD(args, coords, masks)` gives a whole tile of `data_type`, with zeros wherever a mask is false."""
    writer = HookWriter(arguments, space)
    value = writer.convert(writer.load(tensor, whole_tile=True), data_type)
    return writer.finish(role, "args, coords, masks", value.code)


def fetch_hook(arguments: Arguments, space: Space, tensors: Sequence[Tensor]) -> Hook:
    """`FETCH(args, coords, masks)` gives these tensors, for a kernel that wants them early."""
    writer = HookWriter(arguments, space)
    return writer.finish("fetch", "args, coords, masks", _tuple([writer.value(tensor).code for tensor in tensors]))


def epilogue_hook(
    arguments: Arguments,
    space: Space,
    operations: Iterable[Pointwise],
    stored: Iterable[Tensor],
    given: Sequence[Tensor] = (),
    returned: Sequence[Tensor] = (),
) -> Hook:
    """`EPILOGUE(args, given, coords, masks)` applies the operations and stores their results.

    The kernel supplies the `given` tensors, its accumulator among them, and itself stores those that are `returned`.
    """
    writer = HookWriter(arguments, space)
    for index, tensor in enumerate(given):
        writer.define(tensor, writer.assign(f"given[{index}]", tensor.data_type))
    for operation in operations:
        writer.apply(operation)
    for tensor in stored:  # after every load, so that an output may share its buffer with an input
        if tensor not in returned:
            writer.store(tensor)
    result = _tuple([writer.value(tensor).code for tensor in returned]) if returned else None
    return writer.finish("epilogue", "args, given, coords, masks", result)


def _attributes(operation: Pointwise) -> dict[str, str]:
    numbers = {key: literal(value) for key, value in vars(operation.desc).items() if isinstance(value, float)}
    return numbers | {"propagates_nan": str(operation.desc.propagates_nan)}


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _sum(offsets: Mapping[str, str]) -> list[str]:
    return [f"({' + '.join(offsets.values())})"] if offsets else []
