"""The hooks through which attention's kernels reach their tensors.

The lengths, and the strides that follow from them, are passed at run time. So a new length needs no new kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...layouts import DataType
from ..codegen.hooks import Arguments, HookWriter, Space, Value, constant_code, load_hook, store_hook, tuple_code
from ..fusion.epilogue import Epilogue, lower_epilogue
from ..fusion.partials import Band
from ..ir.pointwise import Pointwise
from ..ir.tensor import VECTOR_BYTES, Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook
from .dropout import threshold
from .problem import MASK_BLOCK, STATISTICS, Attention

_AXES = {"b": [0], "h": [1], "i": [2], "j": [3]}
_KEY_VECTOR = 8  # a bias or a mask is loaded in vectors if the keys are a multiple of this


def rows_space(shape: tuple[int, ...]) -> Space:
    """For a tensor with a row for each position of each head."""
    return Space(shape, _AXES, ("b", "h"), math.gcd(shape[3], 16))


def scores_space(shape: tuple[int, ...]) -> Space:
    """For a tensor that broadcasts to the scores."""
    return Space(shape, _AXES, ("b", "h", "i"), 1 if shape[3] % _KEY_VECTOR else _KEY_VECTOR)


def column_space(shape: tuple[int, ...]) -> Space:
    """For a tensor with one number for each query."""
    return Space(shape, {"b": [0], "h": [1], "i": [2, 3]}, ("b", "h"))


def offset_unit(tensor: Tensor) -> int:
    """The elements that a ragged tensor's offsets must be multiples of: the vector that its rows are made of."""
    strides = (factor.stride for axis in tensor.layout.axes[1:3] for factor in axis)
    return math.gcd(VECTOR_BYTES // tensor.data_type.size, tensor.layout.run(3), *strides)


def epilogue_results(group: Group) -> tuple[Tensor, ...]:
    """What a group stores, apart from its anchor's further outputs."""
    further = Attention.of(group).outputs[1:]
    return tuple(tensor for tensor in group.stored if tensor not in further)


def score_tensors(attention: Attention) -> list[Tensor]:
    """The tensors in memory that are read for a tile of scores."""
    given = (
        attention.bias,
        attention.mask,
        attention.dropout_mask,
        *attention.score_inputs,
        *attention.gradient_inputs,
    )
    return [tensor for tensor in given if tensor and not tensor.is_by_value]


class Hooks:
    """Writes the hooks of one launch."""

    def __init__(self, group: Group) -> None:
        self.group, self.attention, self.arguments = group, Attention.of(group), Arguments()
        self.working_type = self.attention.operand_type.register_type

    def sample(self) -> Hook:
        """`SAMPLE(args, coords, masks)` gives the fields of a `Sample` after its index."""
        attention, owner = self.attention, self.attention.output_tensor
        writer = HookWriter(self.arguments, _samples_space(attention.batch))

        def number(tensor: Tensor | None, default: int, data_type: DataType) -> str:
            return self._value(writer, tensor, data_type).code if tensor else constant_code(default, data_type)

        unit = scores_space(attention.scores_shape).unit if score_tensors(attention) else 1
        queries, keys = self.arguments.size(attention.queries), self.arguments.size(attention.keys, unit)
        probability = attention.desc.dropout_probability
        fields = [
            self._span(writer, queries, "q", ["q", "do", attention.output_ports[0]]),
            self._span(writer, keys, "kv", ["k", "v", "dk", "dv"]),
            number(attention.scale, 1, self.working_type),
            number(attention.seed_desc, 0, DataType.INT64),
            number(attention.offset_desc, 0, DataType.INT64),
            self.arguments.number(owner, "threshold", threshold(probability), DataType.INT64),
            self.arguments.number(owner, "boost", 1 / (1 - probability), self.working_type),
        ]
        return writer.finish("sample", "args, coords, masks", tuple_code(fields))

    def _span(self, writer: HookWriter, most: str, side: str, ports: Sequence[str]) -> str:
        """The fields of a `Span` with the places of these ports. They are clamped, whatever the device holds."""
        tensors = [self.attention.ports.get(port) for port in ports]
        lengths, offsets = (self.attention.ports.get(f"{name}_{side}") for name in ("seq_len", "ragged_offset"))

        def clamped(tensor: Tensor, least: str, limit: str) -> str:
            value = self._value(writer, tensor, DataType.INT32).code
            return writer.assign(f"tl.minimum(tl.maximum({value}, {least}), {limit})", DataType.INT32).code

        length, zero = clamped(lengths, "0", most) if lengths else most, constant_code(0, DataType.INT32)
        if offsets is None:
            places = [f"tl.cast({self._start(writer, t)}, tl.int32)" if t and t.is_ragged else "b" for t in tensors]
            return tuple_code(["b", zero, length, most, most, tuple_code(places)])
        space, total = writer.space, self.arguments.size(self.attention.ports[ports[0]].shape[2])
        writer.move(_samples_space(offsets.shape[0]), "b = coords[0]")
        first = clamped(offsets, "0", total)
        writer.move(writer.space, "b = coords[0] + 1")
        length = writer.assign(f"tl.minimum({clamped(offsets, first, total)} - {first}, {length})", DataType.INT32).code
        writer.move(space, "b = coords[0]")
        return tuple_code([zero, first, length, length, most, tuple_code([zero] * len(ports))])

    def score(self, with_slope: bool = False) -> Hook:
        """`SCORE(args, given, coords, masks)` applies the score function, the bias and the masks to scaled products.

        Its second result is the function's slope if that is asked for, and otherwise 1. Its third is the caller's
        own dropout, or 1. With the caller's own gradient, the second is the products again. Given those and the
        scores' gradient, it then returns the products' gradient.
        """
        attention, function = self.attention, self.attention.function
        writer = HookWriter(self.arguments, scores_space(attention.scores_shape))
        writer.take([function.scores])
        operations, slope = function.operations, None
        if with_slope and attention.score_gradient:
            slope = function.scores
        elif with_slope and operations:
            operations, slope = function.with_slope()
        self._apply(writer, operations, attention.score_inputs)
        scores = self._value(writer, function.result, self.working_type).code
        if attention.bias:
            scores += f" + {self._value(writer, attention.bias, self.working_type).code}"
        if attention.mask:
            scores = f'tl.where({self._value(writer, attention.mask, DataType.BOOLEAN).code}, {scores}, float("-inf"))'
        slopes = dropout = constant_code(1, self.working_type)
        if slope:
            slopes = writer.value(slope).code
        if attention.dropout_mask:
            factors = filter(None, (attention.dropout_mask, attention.dropout_scale))
            dropout = " * ".join(self._value(writer, factor, self.working_type).code for factor in factors)
        if attention.block_mask:
            scores = f'tl.where({self._block_is_visible(writer, attention.block_mask)}, {scores}, float("-inf"))'
        hook = writer.finish("score", "args, given, coords, masks", tuple_code([scores, slopes, dropout]))
        return self._with_gradient(hook) if with_slope and attention.score_gradient else hook

    def _with_gradient(self, score: Hook) -> Hook:
        function = self.attention.gradient_function
        writer = HookWriter(self.arguments, scores_space(self.attention.scores_shape))
        writer.take(function.arguments)
        self._apply(writer, function.operations, self.attention.gradient_inputs)
        writer.emit(f"return {self._value(writer, function.result, self.working_type).code}")
        forward, backward = ([f"    {line}" for line in lines] for lines in (score.lines, writer.lines))
        return replace(score, lines=("if len(given) == 1:", *forward, "else:", *backward))

    def _block_is_visible(self, writer: HookWriter, block_mask: Tensor) -> str:
        shape = (*self.attention.scores_shape[:2], *block_mask.shape[2:])
        writer.move(scores_space(shape), f"i, j, bit = i // {MASK_BLOCK}, j // {8 * MASK_BLOCK}, j // {MASK_BLOCK} % 8")
        return f"({self._value(writer, block_mask, DataType.INT32).code} >> bit) & 1 != 0"

    def load_rows(self, port: str, data_type: DataType | None = None) -> Hook:
        """`LOAD(args, coords, masks)` gives a tile of an operand, out of its pages if it has a table."""
        tensor = self.attention.ports[port]
        load = self.load(port, tensor, rows_space(tensor.shape), data_type or self.attention.operand_type)
        table = self.attention.page_tables.get(port)
        if table is None:
            return load
        pages, page_size = self.arguments.size(tensor.shape[0]), tensor.shape[2]
        writer = HookWriter(self.arguments, rows_space(table.shape))
        writer.emit(f"i, slot = i // {page_size}, i % {page_size}")
        page = self._value(writer, self._enter_sample(writer, table), DataType.INT64).code
        writer.emit(f"coords, masks = ({page}, h, slot, j), (({page} >= 0) & ({page} < {pages}), h_ok, i_ok, j_ok)")
        writer.lines += load.lines
        return writer.finish(load.role, load.parameters)

    def load_column(self, name: str, tensor: Tensor | None) -> Hook | None:
        """`LOAD(args, coords, masks)` gives a number for each query of a tile. None without a tensor."""
        space = column_space(self.attention.stats_shape)
        return self.load(name, tensor, space, self.working_type) if tensor else None

    def load(self, name: str, tensor: Tensor, space: Space, data_type: DataType) -> Hook:
        role, prologue = f"load_{name}", self.group.prologue_of(tensor)
        return self._in_sample(tensor, space, lambda x, at: load_hook(role, self.arguments, at, x, data_type, prologue))

    def store(self, tensor: Tensor, space: Space) -> Hook:
        return self._in_sample(tensor, space, lambda x, at: store_hook(self.arguments, at, x, self.working_type))

    def _in_sample(self, tensor: Tensor, space: Space, hook_for: Callable[[Tensor, Space], Hook]) -> Hook:
        """A tensor's hook. That of a ragged one first finds its sample, and leaves out the rows past its length."""
        if not tensor.is_ragged:
            return hook_for(tensor, space)
        writer, lengths = HookWriter(self.arguments, space), self.attention.lengths_of(tensor)
        if lengths and tensor in self.attention.outputs:
            writer.emit(f"i_ok = i_ok & (i < {self._value(writer, lengths, DataType.INT32).code})")
        hook = hook_for(self._enter_sample(writer, tensor), writer.space)
        return replace(hook, lines=(*writer.lines, *hook.lines[len(HookWriter(self.arguments, space).lines) :]))

    def _enter_sample(self, writer: HookWriter, tensor: Tensor) -> Tensor:
        """The descriptor by which a writer reaches a tensor. For a ragged one, b then counts units from its start."""
        if not tensor.is_ragged:
            return tensor
        view = replace(tensor, dim=(2, *tensor.dim[1:]), stride=(offset_unit(tensor), *tensor.stride[1:]))
        writer.move(replace(writer.space, shape=view.shape), f"b = {self._start(writer, tensor)}")
        return view

    def _start(self, writer: HookWriter, tensor: Tensor) -> str:
        """Where a ragged tensor's sample starts, in its `offset_unit`."""
        return f"{self._value(writer, self.attention.offsets_of(tensor), DataType.INT64).code} // {offset_unit(tensor)}"

    def rounding(self, tensor: Tensor) -> Hook:
        """An epilogue that returns what it is given in a tensor's type, for the kernel to store."""
        writer = HookWriter(self.arguments, rows_space(tensor.shape))
        value = writer.convert(writer.assign("given[0]", self.working_type), tensor.data_type)
        return writer.finish("rounding", "args, given, coords, masks, slots", tuple_code([value.code]))

    def store_column(self, tensor: Tensor | None) -> Hook | None:
        """None without a tensor."""
        return self.store(tensor, column_space(tensor.shape)) if tensor else None

    def finishing_softmax(self) -> dict[str, Hook | None]:
        """The hooks of `finish_softmax`."""
        lines: list[str] = []
        for position, port in enumerate(STATISTICS):
            if store := self.store_column(self.attention.ports.get(port)):
                lines += [f"given = (statistics[{position}],)", *store.lines]
        store = Hook("store_stats", "args, statistics, coords, masks, slots", tuple(lines)) if lines else None
        return {"LOAD_SINK": self.load_column("sink", self.attention.sink), "STORE_STATS": store}

    def loading_columns(self, delta: Tensor) -> dict[str, Hook | None]:
        """The hooks that load what the backward pass needs of each query."""
        stats = self.attention.ports["stats"]
        return {"LOAD_STATS": self.load_column("stats", stats), "LOAD_DELTA": self.load_column("delta", delta)}

    def epilogue(
        self, tiles: tuple[int, int], device: Device, scratch: Scratch, returned: Sequence[Tensor] = ()
    ) -> Epilogue:
        """For a kernel that covers one head's result with this many tiles down and across."""
        group, anchor = replace(self.group, stored=epilogue_results(self.group)), self.group.anchor
        assert anchor is not None
        batch, heads, _, _ = group.domain
        bands = [Band("b", None, batch), Band("h", None, heads), Band("i", 0, tiles[0]), Band("j", 1, tiles[1])]
        space, result = rows_space(group.domain), anchor.output_tensor
        if result.is_ragged:  # nothing is fused after it
            return Epilogue(self.rounding(result) if returned else self.store(result, space), [])
        return lower_epilogue(group, self.arguments, space, bands, device, scratch, anchor.blend, returned=returned)

    def _apply(self, writer: HookWriter, operations: Sequence[Pointwise], inputs: Sequence[Tensor]) -> None:
        for operation in (*(op for x in inputs for op in self.group.prologue_of(x)), *operations):
            writer.apply(operation)

    def _value(self, writer: HookWriter, tensor: Tensor, data_type: DataType) -> Value:
        for operation in self.group.prologue_of(tensor):
            writer.apply(operation)
        return writer.convert(writer.value(tensor), data_type)


def _samples_space(count: int) -> Space:
    return Space((count, 1, 1, 1), {"b": range(4)})
