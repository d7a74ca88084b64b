"""What attention's two passes share: the ports that make the weights, with their sizes and checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...layouts import DataType
from ...layouts.errors import NotSupportedError
from ..ir.operation import Operation
from ..ir.tensor import Tensor
from ..passes.group import Group
from .descriptor import SdpaDesc

_TYPES = (DataType.HALF, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE)
_INTEGERS = (DataType.INT32, DataType.INT64)
_LONGEST = 2**29  # queries or keys, so that sums of positions and bounds fit in 32 bits
_ONE = (1, 1, 1, 1)
_PLAIN = SdpaDesc()


@dataclass(frozen=True, kw_only=True)
class Attention(Operation):
    """The inputs of `softmax(scale * q @ k^T + bias) @ v`. Tensors are `[batch, heads, positions, head size]`."""

    desc: SdpaDesc = _PLAIN
    q: Tensor
    k: Tensor
    v: Tensor
    scale: Tensor | None = None
    """Without one, the scale is 1, as in cuDNN."""
    bias: Tensor | None = None
    mask: Tensor | None = None
    """True where a query may see a key."""
    seq_len_q: Tensor | None = None
    seq_len_kv: Tensor | None = None
    seed_desc: Tensor | None = None
    offset_desc: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for port, tensor in self.ports.items():
            if len(tensor.shape) != 4:
                raise self.refuse(f"{port} ({tensor.name}) has dim {list(tensor.shape)}, expected 4 axes")
        self._check_operands()
        self._check_options()

    @staticmethod
    def of(group: Group) -> "Attention":
        """The anchor of a group, which the caller knows to be either pass."""
        assert isinstance(group.anchor, Attention)
        return group.anchor

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.keys)

    @property
    def o_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], 1)

    @property
    def page_tables(self) -> dict[str, Tensor]:
        """By the port of the operand, for each that is a pool of pages."""
        return {port: self.ports[f"page_table_{port}"] for port in "kv" if f"page_table_{port}" in self.ports}

    @cached_property
    def keys(self) -> int:
        """The most keys of a sample. If both k and v are paged, a bias or a mask may say it, or else their tables."""
        stated = [self.ports[port].shape[2] for port in "kv" if port not in self.page_tables]
        stated += [tensor.shape[3] for tensor in (self.bias, self.mask) if tensor and tensor.shape[3] > 1]
        return stated[0] if stated else min(map(self._paged_keys, "kv"))

    @cached_property
    def operand_type(self) -> DataType:
        """The narrowest type of q, k and v. As in a matrix product, a wider fused result is rounded to it."""
        return min((tensor.data_type for tensor in (self.q, self.k, self.v)), key=lambda data_type: data_type.size)

    @property
    def bands(self) -> Sequence[Sequence[int]]:
        return [0], [1], [2], [3]

    def free_axes(self, port: str) -> Sequence[int]:
        return () if port in self.page_tables else (0,)

    def require_floats(self, *ports: str) -> None:
        self._require_type(ports, _TYPES)

    def require_page_tables(self) -> None:
        for port, table in self.page_tables.items():
            self.require_shape(f"page_table_{port}", (self.q.shape[0], 1, table.shape[2], 1))
            self._require_type([f"page_table_{port}"], _INTEGERS)
            if self._paged_keys(port) < self.keys:
                raise self.refuse(
                    f"page_table_{port} ({table.name}) lists {table.shape[2]} pages of {self.ports[port].shape[2]} "
                    f"keys, expected room for {self.keys} keys"
                )

    def _paged_keys(self, port: str) -> int:
        return self.page_tables[port].shape[2] * self.ports[port].shape[2]

    def _check_operands(self) -> None:
        batch, heads, queries, head_size = self.q.shape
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
            else:
                self.require_shape(port, (batch, own_heads, self.keys, size))
        if max(queries, self.keys) > _LONGEST:
            raise NotSupportedError(
                f"{self.describe()}: it has {queries} queries and {self.keys} keys, and the limit is {_LONGEST}"
            )

    def _check_options(self) -> None:
        for port in ("scale", "seed_desc", "offset_desc"):
            self.require_shape(port, _ONE)
        for port in ("bias", "mask"):
            self.require_broadcast(port, self.scores_shape)
        for port in ("seq_len_q", "seq_len_kv"):
            self.require_broadcast(port, (self.q.shape[0], 1, 1, 1))
        if self.bias and self.bias.data_type is DataType.BOOLEAN:
            raise self.refuse(f"bias ({self.bias.name}) is BOOLEAN, expected numbers to add; give it as the mask")
        self.require_floats("scale", "bias")
        self._require_type(["mask"], [DataType.BOOLEAN])
        self._require_type(["seq_len_q", "seq_len_kv", "seed_desc", "offset_desc"], _INTEGERS)
        if self.desc.dropout_probability:
            self.require_ports("dropout", "seed_desc")

    def _require_type(self, ports: Sequence[str], types: Sequence[DataType]) -> None:
        for port in ports:
            tensor = self.ports.get(port)
            if tensor and tensor.data_type not in types:
                raise self.refuse(f"{port} ({tensor.name}) is {tensor.data_type}, expected {_either(types)}")


def _either(types: Sequence[DataType]) -> str:
    return " or ".join(map(str, types))
