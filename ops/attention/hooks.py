"""The hooks through which attention's kernels reach their tensors."""

from collections.abc import Sequence
from dataclasses import replace

from ...layouts import DataType
from ..codegen.hooks import Arguments, HookWriter, Space, Value, constant_code, load_hook, store_hook, tuple_code
from ..fusion.epilogue import Band, Epilogue, lower_epilogue
from ..ir.tensor import Scratch, Tensor
from ..passes.group import Group
from ..program.device import Device
from ..program.launch import Hook
from .problem import Attention


def rows_space(shape: tuple[int, ...]) -> Space:
    """For a tensor with a row for each position of each head."""
    return Space(shape, {"b": [0], "h": [1], "i": [2], "j": [3]})


def column_space(shape: tuple[int, ...]) -> Space:
    """For a tensor with one number for each query."""
    return Space(shape, {"b": [0], "h": [1], "i": [2, 3]})


def epilogue_results(group: Group) -> tuple[Tensor, ...]:
    """What a group stores, apart from its anchor's further outputs."""
    further = Attention.of(group).outputs[1:]
    return tuple(tensor for tensor in group.stored if tensor not in further)


class Hooks:
    """Writes the hooks of one launch."""

    def __init__(self, group: Group) -> None:
        self.group, self.attention, self.arguments = group, Attention.of(group), Arguments()
        self._working_type = self.attention.operand_type.register_type

    def sample(self) -> Hook:
        """`SAMPLE(args, coords, masks)` gives a sample's two lengths, and the scale and dropout's three numbers.

        A length is clamped to its tensors, whatever the device holds.
        """
        attention = self.attention
        batch, _, queries, keys = attention.scores_shape
        writer = HookWriter(self.arguments, Space((batch, 1, 1, 1), {"b": range(4)}))

        def number(tensor: Tensor | None, default: int, data_type: DataType) -> str:
            return self._value(writer, tensor, data_type).code if tensor else constant_code(default, data_type)

        def length(tensor: Tensor | None, most: int) -> str:
            return f"tl.minimum(tl.maximum({number(tensor, most, DataType.INT32)}, 0), {most})"

        kept = 1 - attention.desc.dropout_probability
        numbers = [
            length(attention.seq_len_q, queries),
            length(attention.seq_len_kv, keys),
            number(attention.scale, 1, self._working_type),
            number(attention.seed_desc, 0, DataType.INT64),
            number(attention.offset_desc, 0, DataType.INT64),
            self.arguments.number(attention.output_tensor, "kept", kept, self._working_type),
        ]
        return writer.finish("sample", "args, coords, masks", tuple_code(numbers))

    def score(self) -> Hook:
        """`SCORE(args, given, coords, masks)` applies the bias and the mask to a tile of scaled products."""
        attention = self.attention
        writer = HookWriter(self.arguments, rows_space(attention.scores_shape))
        scores = "given[0]"
        if attention.bias:
            scores += f" + {self._value(writer, attention.bias, self._working_type).code}"
        if attention.mask:
            scores = f'tl.where({self._value(writer, attention.mask, DataType.BOOLEAN).code}, {scores}, float("-inf"))'
        return writer.finish("score", "args, given, coords, masks", scores)

    def load_rows(self, port: str) -> Hook:
        """`LOAD(args, coords, masks)` gives a tile of an operand, out of its pages if it has a table."""
        tensor, operands = self.attention.ports[port], self.attention.operand_type
        prologue = self.group.prologue_of(tensor)
        load = load_hook(f"load_{port}", self.arguments, rows_space(tensor.shape), tensor, operands, prologue)
        table = self.attention.page_tables.get(port)
        if table is None:
            return load
        pages, _, page_size, _ = tensor.shape
        writer = HookWriter(self.arguments, rows_space(table.shape))
        writer.emit(f"i, slot = i // {page_size}, i % {page_size}")
        page = self._value(writer, table, DataType.INT64).code
        writer.emit(f"coords, masks = ({page}, h, slot, j), (({page} >= 0) & ({page} < {pages}), h_ok, i_ok, j_ok)")
        writer.lines += load.lines
        return writer.finish(load.role, load.parameters)

    def load_column(self, port: str) -> Hook | None:
        """`LOAD(args, coords, masks)` gives a number for each query of a tile. None if the port is not set."""
        tensor = self.attention.ports.get(port)
        if tensor is None:
            return None
        space, prologue = column_space(self.attention.stats_shape), self.group.prologue_of(tensor)
        return load_hook(f"load_{port}", self.arguments, space, tensor, self._working_type, prologue)

    def store(self, tensor: Tensor, space: Space) -> Hook:
        return store_hook(self.arguments, space, tensor, self._working_type)

    def store_stats(self) -> Hook | None:
        """None if they are not wanted."""
        stats = self.attention.ports.get("stats")
        return self.store(stats, column_space(stats.shape)) if stats else None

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
