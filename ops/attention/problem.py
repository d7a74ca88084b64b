"""What attention's two passes share: the ports that make the weights, with their sizes and checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ...layouts import DataType
from ...layouts.errors import NotSupportedError
from ..ir.operation import Operation
from ..ir.size import cdiv
from ..ir.tensor import Tensor
from ..passes.group import Group
from .descriptor import SdpaDesc
from .score_function import ScoreFunction, Step

_TYPES = (DataType.HALF, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE)
_INTEGERS = (DataType.INT32, DataType.INT64)
LONGEST = 2**29
"""The most queries or keys, so that sums of positions and bounds fit in 32 bits."""
STATISTICS = ("stats", "score_max", "score_sum_exp")
"""The forward pass's outputs that have one number for each query."""
MASK_BLOCK = 128
"""The queries, and the keys, that one bit of a block mask stands for."""
_ONE = (1, 1, 1, 1)
_PLAIN = SdpaDesc()


def result_shapes(q: Sequence[int], v: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of o and of the statistics, from those of q and v."""
    return (*q[:3], v[-1]), (*q[:3], 1)


@dataclass(frozen=True, kw_only=True)
class Attention(Operation):
    """The inputs of `softmax(scale * q @ k^T + bias) @ v`. Tensors are `[batch, heads, positions, head size]`."""

    empty_rows_give_nan: ClassVar[bool] = False

    desc: SdpaDesc = _PLAIN
    q: Tensor
    k: Tensor
    v: Tensor
    scale: Tensor | None = None
    """Without one, the scale is 1, as in cuDNN."""
    score_function: tuple[Step, ...] = ()
    """It changes each scaled product, before the bias is added."""
    score_inputs: tuple[Tensor, ...] = ()
    """What the score function reads beside the scores."""
    score_gradient: tuple[Step, ...] = ()
    """In the backward pass, it takes the gradient back through the score function, in the place of its derivative."""
    gradient_inputs: tuple[Tensor, ...] = ()
    bias: Tensor | None = None
    mask: Tensor | None = None
    """True where a query may see a key."""
    block_mask: Tensor | None = None
    """The same for blocks of queries and keys, as bits. A byte holds eight blocks of keys, the first in its lowest."""
    seq_len_q: Tensor | None = None
    seq_len_kv: Tensor | None = None
    ragged_offset_q: Tensor | None = None
    """With it, q and its like have all the samples' rows one after another, and this says where each one's start."""
    ragged_offset_kv: Tensor | None = None
    element_offsets: tuple[Tensor, ...] = ()
    """For each of `ragged_ports`, the element at which each sample starts."""
    sink: Tensor | None = None
    """One more logit for each head, which takes its share of the softmax and has no value."""
    seed_desc: Tensor | None = None
    offset_desc: Tensor | None = None
    dropout_mask: Tensor | None = None
    """A dropout that the caller has drawn: it multiplies the weights, as does `dropout_scale`."""
    dropout_scale: Tensor | None = None
    rng_dump: Tensor | None = None
    """An output, which is 1 where the seed and the offset keep a weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for port, tensor in self.ports.items():
            if len(tensor.shape) != 4:
                raise self.refuse(f"{port} ({tensor.name}) has dim {list(tensor.shape)}, expected 4 axes")
        self._check_ragged()
        self._check_operands()
        self._check_options()
        self._check_element_offsets()

    @staticmethod
    def of(group: Group) -> "Attention":
        """The anchor of a group, which the caller knows to be either pass."""
        assert isinstance(group.anchor, Attention)
        return group.anchor

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return self.batch, self.q.shape[1], self.queries, self.keys

    @property
    def o_shape(self) -> tuple[int, ...]:
        return result_shapes(self.q.shape, self.v.shape)[0]

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return result_shapes(self.q.shape, self.v.shape)[1]

    @property
    def ragged_ports(self) -> list[str]:
        """Those whose tensors are ragged, in alphabetical order."""
        return sorted(port for port, tensor in self.ports.items() if tensor.is_ragged)

    def offsets_of(self, tensor: Tensor) -> Tensor:
        """The element offsets of a ragged tensor."""
        return self.element_offsets[[self.ports[port].id for port in self.ragged_ports].index(tensor.id)]

    def lengths_of(self, tensor: Tensor) -> Tensor | None:
        """The port that counts each sample's rows in one of the tensors, if that is set."""
        has_keys = any(self.ports.get(port) == tensor for port in ("k", "v", "dk", "dv"))
        return self.seq_len_kv if has_keys else self.seq_len_q

    @property
    def page_tables(self) -> dict[str, Tensor]:
        """By the port of the operand, for each that is a pool of pages."""
        return {port: self.ports[f"page_table_{port}"] for port in "kv" if f"page_table_{port}" in self.ports}

    @property
    def batch(self) -> int:
        return self.ragged_offset_q.shape[0] - 1 if self.ragged_offset_q else self.q.shape[0]

    @property
    def queries(self) -> int:
        """The most queries of a sample."""
        return self.desc.max_seq_len_q or self.q.shape[2]

    @cached_property
    def keys(self) -> int:
        """The most keys of a sample. If both k and v are paged, a bias or a mask may say it, or else their tables."""
        if self.desc.max_seq_len_kv:
            return self.desc.max_seq_len_kv
        stated = [self.ports[port].shape[2] for port in "kv" if port not in self.page_tables]
        stated += [t.shape[3] for t in (self.bias, self.mask, self.rng_dump) if t and t.shape[3] > 1]
        return stated[0] if stated else min(map(self._paged_keys, "kv"))

    @cached_property
    def operand_type(self) -> DataType:
        """The narrowest type of q, k and v. As in a matrix product, a wider fused result is rounded to it."""
        return min((tensor.data_type for tensor in (self.q, self.k, self.v)), key=lambda data_type: data_type.size)

    @cached_property
    def function(self) -> ScoreFunction:
        return ScoreFunction(self.score_function, self.score_inputs, self.scores_shape, self.operand_type.register_type)

    @cached_property
    def gradient_function(self) -> ScoreFunction:
        working_type = self.operand_type.register_type
        return ScoreFunction(self.score_gradient, self.gradient_inputs, self.scores_shape, working_type, True)

    @property
    def changes_scores(self) -> bool:
        """Whether there is a score function, a bias, a mask of any kind or ALiBi."""
        masks = self.mask, self.block_mask, self.dropout_mask
        return any((self.score_function, self.score_gradient, self.bias, *masks, self.desc.alibi))

    @property
    def has_lengths(self) -> bool:
        """Whether a sample may have fewer queries or keys than the most."""
        return any((self.seq_len_q, self.seq_len_kv, self.ragged_offset_q, self.ragged_offset_kv))

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        return () if self.ragged_offset_q else ([0], [1], [2], [3])

    def free_axes(self, port: str) -> Sequence[int]:
        return () if port in self.page_tables or self.ragged_offset_q or self.ragged_offset_kv else (0,)

    def require_floats(self, *ports: str) -> None:
        self._require_type(ports, _TYPES)

    def require_page_tables(self) -> None:
        for port, table in self.page_tables.items():
            self.require_shape(f"page_table_{port}", (self.batch, 1, table.shape[2], 1))
            self._require_type([f"page_table_{port}"], _INTEGERS)
            if self._paged_keys(port) < self.keys:
                raise self.refuse(
                    f"page_table_{port} ({table.name}) lists {table.shape[2]} pages of {self.ports[port].shape[2]} "
                    f"keys, expected room for {self.keys} keys"
                )

    def _paged_keys(self, port: str) -> int:
        return self.page_tables[port].shape[2] * self.ports[port].shape[2]

    def _check_ragged(self) -> None:
        if self.ragged_offset_kv and self.page_tables:
            raise self.refuse("k and v have both ragged offsets and a page table, expected one or the other")
        if self.ragged_offset_q:
            self.require_shape("q", (1, *self.q.shape[1:]), ", since a ragged batch has all its rows along axis 2")
        for side, longest in (("q", self.desc.max_seq_len_q), ("kv", self.desc.max_seq_len_kv)):
            port = f"ragged_offset_{side}"
            self.require_shape(port, (max(self.batch, 1) + 1, 1, 1, 1), ": each sample's start, and the last one's end")
            self._require_type([port], _INTEGERS)
            if port in self.ports and not longest:
                raise self.refuse(f"it has {port}, and needs max_seq_len_{side}, the most rows of one sample")
            if longest and port not in self.ports and not (side == "kv" and self.page_tables):
                raise self.refuse(f"max_seq_len_{side} is {longest}, but without {port} the tensors' dims say that")

    def _check_element_offsets(self) -> None:
        if len(self.element_offsets) != len(self.ragged_ports):
            raise self.refuse(f"it has {len(self.element_offsets)} element offsets for the ports {self.ragged_ports}")
        for index, port in enumerate(self.ragged_ports):
            self.require_shape(f"element_offsets[{index}]", (self.batch, 1, 1, 1))
            self._require_type([f"element_offsets[{index}]"], _INTEGERS)
            if port in self.page_tables:
                raise self.refuse(f"{port} is both ragged and a pool of pages, expected one or the other")
            if not port.startswith("page_table") and not self.lengths_of(self.ports[port]):
                raise self.refuse(f"{port} ({self.ports[port].name}) is ragged, and needs the lengths of its samples")

    def _check_operands(self) -> None:
        _, heads, _, head_size = self.q.shape
        operands = {"q": self.q, "k": self.k, "v": self.v}
        for port, tensor in operands.items():
            if tensor.is_by_value:
                raise self.refuse(f"{port} ({tensor.name}) is by-value, expected a tensor in memory")
            if tensor.data_type not in _TYPES:
                raise NotSupportedError(
                    f"{self.describe()}: {port} ({tensor.name}) is {tensor.data_type}; "
                    f"attention takes {_either(_TYPES)}"
                )
        for port, tensor in operands.items():
            is_rounded = tensor.is_virtual and tensor.data_type.size > self.operand_type.size
            if tensor.data_type is not self.operand_type and not is_rounded:
                raise self.refuse(
                    f"{port} ({tensor.name}) is {tensor.data_type}, expected {self.operand_type}: "
                    "q, k and v have one data type"
                )
        for port, tensor, size in (("k", self.k, head_size), ("v", self.v, self.v.shape[3])):
            pages, own_heads, page_size, _ = tensor.shape
            if heads % own_heads:
                raise self.refuse(f"{port} ({tensor.name}) has {own_heads} heads, expected a divisor of q's {heads}")
            if port in self.page_tables:
                self.require_shape(port, (pages, own_heads, page_size, size))
            elif self.ragged_offset_kv:
                self.require_shape(port, (1, own_heads, self.k.shape[2], size))
            else:
                self.require_shape(port, (self.batch, own_heads, self.keys, size))
        if (rows := max(self.queries, self.keys, self.q.shape[2], self.k.shape[2])) > LONGEST:
            raise NotSupportedError(f"{self.describe()}: it has {rows} queries or keys, and the limit is {LONGEST}")

    def _check_options(self) -> None:
        for port in ("scale", "seed_desc", "offset_desc", "dropout_scale"):
            self.require_shape(port, _ONE)
        read = (port for port in self.ports if port.startswith(("score_inputs", "gradient_inputs")))
        for port in ("bias", "mask", "dropout_mask", *read):
            self.require_broadcast(port, self.scores_shape)
        self.require_shape("rng_dump", self.scores_shape)
        blocks = cdiv(self.queries, MASK_BLOCK), cdiv(self.keys, 8 * MASK_BLOCK)
        self.require_broadcast("block_mask", (*self.scores_shape[:2], *blocks))
        self._require_type(["block_mask"], [DataType.UINT8])
        for port in ("seq_len_q", "seq_len_kv"):
            self.require_broadcast(port, (self.batch, 1, 1, 1))
        if self.bias and self.bias.data_type is DataType.BOOLEAN:
            raise self.refuse(f"bias ({self.bias.name}) is BOOLEAN, expected numbers to add; give it as the mask")
        self.require_broadcast("sink", (1, self.q.shape[1], 1, 1))
        self.require_floats("scale", "bias", "sink")
        self._require_type(["mask"], [DataType.BOOLEAN])
        self._require_type(["seq_len_q", "seq_len_kv", "seed_desc", "offset_desc"], _INTEGERS)
        if self.desc.dropout_probability:
            self.require_ports("dropout", "seed_desc")
        if self.score_function or self.score_gradient:
            with self.naming_errors():
                _ = self.function, self.gradient_function

    def _require_type(self, ports: Sequence[str], types: Sequence[DataType]) -> None:
        for port in ports:
            tensor = self.ports.get(port)
            if tensor and tensor.data_type not in types:
                raise self.refuse(f"{port} ({tensor.name}) is {tensor.data_type}, expected {_either(types)}")


def _either(types: Sequence[DataType]) -> str:
    return " or ".join(map(str, types))
