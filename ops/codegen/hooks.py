"""Generate the straight-line functions through which kernels reach memory.

A kernel works in coordinates. Hooks turn those into addresses, apply the fused pointwise operations, and load and
store, so one main loop serves every layout and every fusion. A kernel passes each hook `args`, the launch's one tuple
of pointers and numbers, with `coords` and `masks`: a block of indices and a block of truth values per coordinate, all
of which broadcast to the tile.

Only numbers and names made here enter the source. The batch size and float constants do not: they are in `args`.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from ...layouts import DataType, Layout
from ..ir.pointwise import Pointwise
from ..ir.pointwise_descriptor import PointwiseDesc
from ..ir.pointwise_modes import Kind, PointwiseMode
from ..ir.size import Size, formula_of
from ..ir.tensor import Tensor
from ..program.launch import BatchSize, Hook, Immediate, Leaf, Pointer, Scalar
from .language import TRITON_TYPES

INT32_LIMIT = 2**31
_DEFAULT_ATTRIBUTES = {field.name: field.default for field in fields(PointwiseDesc) if isinstance(field.default, float)}
_OPTIONAL_ATTRIBUTES = ("relu_upper_clip", "relu_lower_clip_slope")  # whose defaults need no arithmetic


@dataclass(frozen=True)
class Space:
    """How a kernel's coordinates cover a shape. Each counts through its axes in row-major order."""

    shape: tuple[int, ...]
    coordinates: Mapping[str, Sequence[int]]
    """Axes by the name that the coordinate has in the source."""
    run_time: Sequence[str] = ()
    """The coordinates whose strides are passed in `args`, so that the same source serves other extents."""
    unit: int = 1
    """The source still says that such a stride is a multiple of this, if it is, for the sake of vector loads."""
    whole_along: str | None = None
    """A tensor that varies with this coordinate is loaded as a whole tile, even if it varies with no other."""

    def tiled_along(self, coordinate: str, block: int, warps: int) -> "Space":
        """For a tile whose memory runs along this coordinate, of which it has `block` values.

        Triton gives a vector with an element for every thread a layout of its own, and rearranges the tile to match.
        """
        return replace(self, whole_along=coordinate) if block >= 32 * warps else self

    def view(self, layout: Layout) -> Layout:
        """A tensor's layout, broadcast to the shape and merged to one axis per coordinate."""
        return layout.broadcast_to(self.shape).merge(self.coordinates.values())

    @property
    def extents(self) -> tuple[int, ...]:
        """The number of values that each coordinate takes."""
        return tuple(math.prod(self.shape[axis] for axis in axes) for axes in self.coordinates.values())


class Arguments:
    """Collects the `args` tuple that the hooks of one launch share. It starts with the batch size."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, tuple[int, Leaf]] = {"batch": (0, BatchSize())}

    def slot(self, tensor: Tensor, written: bool = False) -> str:
        """The expression for a tensor's entry in `args`, which is added on first use."""
        key = tensor.id, tensor.offset
        index, known = self._slots.get(key, (len(self._slots), None))
        if known is None or written:
            argument = Scalar(tensor) if tensor.is_by_value else Pointer(tensor, written)
            self._slots[key] = (index, argument)
        return f"args[{index}]"

    def number(self, owner: Tensor, name: str, value: float, data_type: DataType) -> str:
        """The expression for a constant that goes with a tensor. Its value stays out of the source."""
        index, _ = self._slots.setdefault((owner.id, name), (len(self._slots), Immediate(value, data_type)))
        return f"args[{index}]"

    def size(self, size: int, unit: int = 1) -> str:
        """The expression for an extent or a stride, which shows only what factor it shares with `unit`."""
        if isinstance(size, Size):
            return size_code(size)
        index, unit = len(self._slots), math.gcd(size, unit)
        self._slots[index] = index, Immediate(size // unit, DataType.INT32 if size < INT32_LIMIT else DataType.INT64)
        return f"args[{index}]" if unit == 1 else f"(args[{index}] * {unit})"

    def collected(self) -> tuple[Leaf, ...]:
        return tuple(argument for _, argument in self._slots.values())


class Value(NamedTuple):
    """An expression in the source, and its type."""

    code: str
    data_type: DataType


def literal(number: float) -> str:
    """The source text of a number, infinities and NaN included."""
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def size_code(size: int) -> str:
    """The source text of an extent, a stride or a count. That of a Size works it out from the batch size."""
    if not isinstance(size, Size):
        return str(size)
    formula = formula_of(size)
    batch = "tl.cast(args[0], tl.int64)" if size * formula.unit >= INT32_LIMIT // 2 else "args[0]"
    code = f"{batch} * {formula.per_sample}"
    if formula.unit > 1:
        code = f"({code} + {formula.rounding}) // {formula.unit} * {formula.times}"
    return f"({code} + {formula.plus})" if formula.plus else f"({code})"


def type_code(data_type: DataType) -> str:
    """The source text of a type, such as `tl.float16`."""
    return f"tl.{TRITON_TYPES[data_type].codegen_name()}"


class HookWriter:
    """Writes one hook, a line at a time. Tensors are loaded when they are first needed."""

    def __init__(self, arguments: Arguments, space: Space) -> None:
        self.arguments, self.space = arguments, space
        names = list(space.coordinates)
        self.lines = [f"{tuple_code(names)} = coords", f"{tuple_code([f'{name}_ok' for name in names])} = masks"]
        self._values: dict[tuple[int, Layout, int], Value] = {}
        self._unrounded: dict[Value, Value] = {}  # what each narrow float was made from

    def finish(self, role: str, parameters: str, result: str | None = None) -> Hook:
        """The hook of the lines so far, which returns the expression `result` if there is one."""
        if result:
            return Hook(role, parameters, (*self.lines, f"return {result}"))
        return Hook(role, parameters, tuple(self.lines))

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def move(self, space: Space, line: str) -> None:
        """Emit a line that changes the coordinates. The tensors that follow are loaded anew, in this space."""
        self.emit(line)
        self.space, self._values = space, {}

    def assign(self, code: str, data_type: DataType) -> Value:
        """Give an expression a variable, unless it is one already."""
        if code.isidentifier():
            return Value(code, data_type)
        name = f"v{len(self.lines) - 2}"
        self.emit(f"{name} = {code}")
        return Value(name, data_type)

    def define(self, tensor: Tensor, value: Value) -> None:
        """Record that a tensor's value is at hand, so that it is never loaded."""
        self._values[tensor.view_key] = value

    def take(self, given: Iterable[Tensor]) -> None:
        """Define these tensors as the items of the hook's parameter `given`."""
        for index, tensor in enumerate(given):
            self.define(tensor, self.assign(f"given[{index}]", tensor.data_type))

    def value(self, tensor: Tensor) -> Value:
        """A tensor's value, which is loaded if the hook does not have it yet."""
        if tensor.view_key not in self._values:
            self.define(tensor, self._scalar(tensor) if tensor.is_by_value else self.load(tensor))
        return self._values[tensor.view_key]

    def convert(self, value: Value, *types: DataType) -> Value:
        """A value, rounded to each of these types in turn."""
        for data_type in types:
            if data_type is not value.data_type and value in self._unrounded:
                exact = self.convert(self._unrounded[value], DataType.FLOAT)
                value = self.assign(f"rounded({exact.code}, {type_code(value.data_type)})", DataType.FLOAT)
            if data_type is not value.data_type:
                source = value
                value = self.assign(f"convert({value.code}, {type_code(data_type)})", data_type)
                if data_type.is_float and data_type.size < 4:
                    self._unrounded[value] = source
        return value

    def masked(self, value: Value, outside: str) -> Value:
        """A whole tile, with the expression `outside` wherever a mask is false."""
        return self.assign(f"tl.where({self.mask()}, {value.code}, {outside})", value.data_type)

    def apply(self, operation: Pointwise) -> None:
        """Emit a pointwise operation, and define its result."""
        if operation.desc.mode is PointwiseMode.GEN_INDEX:
            shape = operation.y.shape
            result = self.position(Layout.strided(shape, [int(a == operation.desc.axis) for a in range(len(shape))]))
        else:
            code = operation.rule.device.format(**self._operands(operation), **self._attributes(operation))
            made = DataType.BOOLEAN if operation.rule.kind is Kind.PREDICATE else operation.working_type
            result = self.convert(self.assign(code, made), operation.result_type)
        self.define(operation.y, self.convert(result, operation.y.data_type))

    def load(self, tensor: Tensor, whole_tile: bool = False) -> Value:
        """Emit a masked load of a tensor.

        A broadcast tensor is loaded only along the coordinates it varies with, unless `whole_tile` is set.
        """
        offsets = self.offsets(tensor.layout, whole_tile or self.space.whole_along in self.offsets(tensor.layout))
        masked = f", mask={self.mask(offsets)}, other={'0.0' if tensor.data_type.is_float else 0}" if offsets else ""
        address = _address(self.arguments.slot(tensor), offsets)
        return self.assign(f"tl.load({address}{masked})", tensor.data_type)

    def store(self, tensor: Tensor, whole_tile: bool = True) -> None:
        """Emit a masked store of a tensor's value.

        A tensor smaller than the space is stored from the first position along the axes it lacks. Without `whole_tile`
        it lacks whole coordinates, and so does its value.
        """
        offsets = self.offsets(tensor.layout, whole_tile)
        conditions = [self.mask(offsets)]
        if tensor.shape != self.space.shape and whole_tile:
            lacking = Layout.strided(self.space.shape, [int(extent == 1) for extent in tensor.shape])
            conditions.append(f"({' + '.join(self.offsets(lacking).values())} == 0)")
        address = _address(self.arguments.slot(tensor, written=True), offsets)
        self.emit(f"tl.store({address}, {self.value(tensor).code}, mask={' & '.join(conditions)})")

    def mask(self, coordinates: Iterable[str] | None = None) -> str:
        """The expression that is true where all these coordinates are in range. The default is every coordinate."""
        return " & ".join(f"{name}_ok" for name in (self.space.coordinates if coordinates is None else coordinates))

    def offsets(self, layout: Layout, whole_tile: bool = False) -> dict[str, str]:
        """Each coordinate's share of an element's offset. With `whole_tile`, zeros are kept for their shape."""
        view = self.space.view(layout)
        shares = {}
        for name, extent, factors in zip(self.space.coordinates, view.shape, view.axes, strict=True):
            terms = []
            inner = extent
            for position, factor in enumerate(factors):
                inner //= factor.extent
                if not factor.stride:
                    continue
                digit = name
                if inner > 1:
                    digit += f" // {size_code(inner)}"
                if position > 0:
                    digit += f" % {size_code(factor.extent)}"
                if view.span >= INT32_LIMIT:
                    digit = f"tl.cast({digit}, tl.int64)"
                terms.append(digit if factor.stride == 1 else f"{digit} * {self._stride(name, factor.stride)}")
            if terms:
                shares[name] = " + ".join(terms)
            elif whole_tile:
                shares[name] = f"{name} * 0"
        return shares

    def _stride(self, coordinate: str, stride: int) -> str:
        return self.arguments.size(stride, self.space.unit) if coordinate in self.space.run_time else size_code(stride)

    def _scalar(self, tensor: Tensor) -> Value:
        register_type = tensor.data_type.register_type
        if tensor.const_value is None:
            code = self.arguments.slot(tensor)
        elif register_type.is_float:
            code = self.arguments.number(tensor, "value", tensor.const_value, register_type)
        else:  # dividing by a known integer is much faster
            code = constant_code(tensor.const_value, register_type)
        return self.convert(self.assign(code, register_type), tensor.data_type)

    def position(self, layout: Layout) -> Value:
        """Each element's offset in `layout`, as a number."""
        index_type = DataType.INT64 if layout.span >= INT32_LIMIT else DataType.INT32
        total = " + ".join(self.offsets(layout).values()) or "0"
        return self.assign(f"tl.cast({total}, {type_code(index_type)})", index_type)

    def _operands(self, operation: Pointwise) -> dict[str, str]:
        """The expression for each operand of an operation, converted and scaled, by port."""
        operands = {}
        for port, (tensor, factor) in operation.scaled_operands.items():
            if not factor:
                operands[port] = constant_code(0, operation.working_type)
                continue
            value = self.convert(self.value(tensor), operation.compute_type, operation.working_type)
            if factor != 1:
                scale = self.arguments.number(operation.y, port, factor, value.data_type)
                value = self.assign(f"{value.code} * {scale}", value.data_type)
            operands[port] = value.code
        if operation.t:
            operands["t"] = self.convert(self.value(operation.t), DataType.BOOLEAN).code
        return operands

    def _attributes(self, operation: Pointwise) -> dict[str, str]:
        """The expression for each attribute that an operation's mode uses, by name. Only a default is compiled in."""
        desc, data_type = operation.desc, operation.working_type
        attributes = {"propagates_nan": str(desc.propagates_nan)}
        for name, default in _DEFAULT_ATTRIBUTES.items():
            if f"{{{name}}}" not in operation.rule.device:
                continue
            if getattr(desc, name) != default:
                attributes[name] = self.arguments.number(operation.y, name, getattr(desc, name), data_type)
            elif name in _OPTIONAL_ATTRIBUTES:
                attributes[name] = "None"
            else:
                attributes[name] = constant_code(default, data_type)
        return attributes


def load_hook(
    role: str,
    arguments: Arguments,
    space: Space,
    tensor: Tensor,
    types: DataType | Sequence[DataType],
    prologue: Sequence[Pointwise] = (),
    filler: float = 0,
) -> Hook:
    """`LOAD(args, coords, masks)` gives a whole tile, rounded to `types` in turn, and `filler` where a mask is false.

    `prologue` computes the tensor, if it is not in memory.
    """
    writer = HookWriter(arguments, space)
    source = prologue[0].x if prologue else tensor
    only_copies = all(operation.is_copy for operation in prologue) and not source.is_by_value
    if only_copies:
        writer.define(source, writer.load(source, whole_tile=True))
    for operation in prologue:
        writer.apply(operation)
    value = writer.value(tensor)
    if filler or not only_copies:  # f(0) need not be 0
        value = writer.convert(value, value.data_type.register_type)
        if filler and math.isfinite(filler):
            value = writer.masked(value, arguments.number(tensor, "filler", filler, value.data_type))
        else:
            value = writer.masked(value, constant_code(filler, value.data_type))
    value = writer.convert(value, *([types] if isinstance(types, DataType) else types))
    if value.data_type is DataType.DOUBLE and not (only_copies and source.data_type is DataType.DOUBLE):
        value = writer.assign(f"opaque({value.code})", value.data_type)
    return writer.finish(role, "args, coords, masks", value.code)


def operand_hook(
    arguments: Arguments,
    space: Space,
    given: Sequence[Tensor],
    tensor: Tensor,
    operands: DataType,
    prologue: Sequence[Pointwise],
) -> Hook:
    """`PROLOGUE(args, given, coords, masks)` computes an operand from the `given` tensors, and masks nothing."""
    writer = HookWriter(arguments, space)
    writer.take(given)
    for operation in prologue:
        writer.apply(operation)
    value = writer.convert(writer.value(tensor), operands)
    return writer.finish("prologue", "args, given, coords, masks", value.code)


def store_hook(arguments: Arguments, space: Space, tensor: Tensor, given: DataType) -> Hook:
    """`STORE(args, given, coords, masks, slots)` is an epilogue that only rounds and stores what it is given."""
    writer = HookWriter(arguments, space)
    writer.define(tensor, writer.convert(writer.assign("given[0]", given), tensor.data_type))
    writer.store(tensor)
    return writer.finish("store", "args, given, coords, masks, slots")


def fetch_hook(arguments: Arguments, space: Space, tensors: Sequence[Tensor]) -> Hook:
    """`FETCH(args, coords, masks)` gives these tensors, for a kernel that wants them early."""
    writer = HookWriter(arguments, space)
    return writer.finish("fetch", "args, coords, masks", tuple_code([writer.value(tensor).code for tensor in tensors]))


def constant_code(number: float, data_type: DataType) -> str:
    """The source text of a scalar of this type."""
    return f"constant({literal(number)}, {type_code(data_type)})"


def tuple_code(items: Sequence[str]) -> str:
    """The source text of a tuple of these expressions."""
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"


def _address(pointer: str, offsets: Mapping[str, str]) -> str:
    return f"{pointer} + ({' + '.join(offsets.values())})" if offsets else pointer
