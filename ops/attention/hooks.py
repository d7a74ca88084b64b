"""The hooks through which attention's kernels reach their tensors.

The lengths, and the strides that follow from them, are passed at run time. So a new length needs no new kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...layouts import DataType
from ..codegen.hooks import Arguments, HookWriter, Space, Value, constant_code, load_hook, store_hook, tuple_code
from ..fusion.epilogue import Epilogue, lower_epilogue
from ..fusion.partials import Band
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook
from .dropout import threshold
from .problem import Attention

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


def epilogue_results(group: Group) -> tuple[Tensor, ...]:
    """What a group stores, apart from its anchor's further outputs."""
    further = Attention.of(group).outputs[1:]
    return tuple(tensor for tensor in group.stored if tensor not in further)


def score_tensors(attention: Attention) -> list[Tensor]:
    """The tensors in memory that are read for a tile of scores."""
    given = (attention.bias, attention.mask, *attention.score_inputs)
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
            self._span(writer, queries, attention.q, attention.seq_len_q, attention.ragged_offset_q),
            self._span(writer, keys, attention.k, attention.seq_len_kv, attention.ragged_offset_kv),
            number(attention.scale, 1, self.working_type),
            number(attention.seed_desc, 0, DataType.INT64),
            number(attention.offset_desc, 0, DataType.INT64),
            self.arguments.number(owner, "threshold", threshold(probability), DataType.INT64),
            self.arguments.number(owner, "boost", 1 / (1 - probability), self.working_type),
        ]
        return writer.finish("sample", "args, coords, masks", tuple_code(fields))

    def _span(self, writer: HookWriter, most: str, rows: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> str:
        """The fields of a `Span`. They are clamped to the tensor `rows`, whatever the device holds."""

        def clamped(tensor: Tensor, least: str, limit: str) -> str:
            value = self._value(writer, tensor, DataType.INT32).code
            return writer.assign(f"tl.minimum(tl.maximum({value}, {least}), {limit})", DataType.INT32).code

        length, zero = clamped(lengths, "0", most) if lengths else most, constant_code(0, DataType.INT32)
        if offsets is None:
            return tuple_code(["b", zero, length, most, most])
        space, total = writer.space, self.arguments.size(rows.shape[2])
        writer.move(_samples_space(offsets.shape[0]), "b = coords[0]")
        first = clamped(offsets, "0", total)
        writer.move(writer.space, "b = coords[0] + 1")
        length = writer.assign(f"tl.minimum({clamped(offsets, first, total)} - {first}, {length})", DataType.INT32).code
        writer.move(space, "b = coords[0]")
        return tuple_code([zero, first, length, length, most])

    def score(self, with_slope: bool = False) -> Hook:
        """`SCORE(args, given, coords, masks)` applies the score function, the bias and the mask to scaled products.

        Its second result is the function's slope if that is asked for, and otherwise 1.
        """
        attention, function = self.attention, self.attention.function
        writer = HookWriter(self.arguments, scores_space(attention.scores_shape))
        writer.take([function.scores])
        operations, slope = function.with_slope() if with_slope and function.operations else (function.operations, None)
        for operation in (*(op for x in attention.score_inputs for op in self.group.prologue_of(x)), *operations):
            writer.apply(operation)
        scores = self._value(writer, function.result, self.working_type).code
        if attention.bias:
            scores += f" + {self._value(writer, attention.bias, self.working_type).code}"
        if attention.mask:
            scores = f'tl.where({self._value(writer, attention.mask, DataType.BOOLEAN).code}, {scores}, float("-inf"))'
        slopes = writer.value(slope).code if slope else constant_code(1, self.working_type)
        return writer.finish("score", "args, given, coords, masks", tuple_code([scores, slopes]))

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
        page = self._value(writer, table, DataType.INT64).code
        writer.emit(f"coords, masks = ({page}, h, slot, j), (({page} >= 0) & ({page} < {pages}), h_ok, i_ok, j_ok)")
        writer.lines += load.lines
        return writer.finish(load.role, load.parameters)

    def load_column(self, name: str, tensor: Tensor | None) -> Hook | None:
        """`LOAD(args, coords, masks)` gives a number for each query of a tile. None without a tensor."""
        space = column_space(self.attention.stats_shape)
        return self.load(name, tensor, space, self.working_type) if tensor else None

    def load(self, name: str, tensor: Tensor, space: Space, data_type: DataType) -> Hook:
        return load_hook(f"load_{name}", self.arguments, space, tensor, data_type, self.group.prologue_of(tensor))

    def store(self, tensor: Tensor, space: Space) -> Hook:
        return store_hook(self.arguments, space, tensor, self.working_type)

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
        stats = self.attention.ports.get("stats")
        return {"LOAD_SINK": self.load_column("sink", self.attention.sink), "STORE_STATS": self.store_column(stats)}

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
        space = rows_space(group.domain)
        return lower_epilogue(group, self.arguments, space, bands, device, scratch, anchor.blend, returned=returned)

    def _value(self, writer: HookWriter, tensor: Tensor, data_type: DataType) -> Value:
        for operation in self.group.prologue_of(tensor):
            writer.apply(operation)
        return writer.convert(writer.value(tensor), data_type)


def _samples_space(count: int) -> Space:
    return Space((count, 1, 1, 1), {"b": range(4)})
