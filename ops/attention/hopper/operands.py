"""How the Hopper kernels' tensors move by TMA."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import triton

from ....layouts import DataType
from ...engine.protocol import Declined
from ...gemm.copies import channels_last, repack_microseconds
from ...gemm.hopper.lowering import copy_operands
from ...hopper.support import require_hopper
from ...hopper.tma import TmaView, tma_view
from ...ir.tensor import Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, TensorMap
from ..problem import Attention

CONSUMER_ROWS = 64
"""The rows of one consumer, which is a warpgroup."""
OPERAND_BYTES = 2
_LARGEST_HEAD = 256


def require_supported(attention: Attention, device: Device) -> None:
    require_hopper(device)
    if attention.operand_type not in (DataType.HALF, DataType.BFLOAT16):
        raise Declined(f"it takes HALF and BFLOAT16, and not {attention.operand_type}")
    if (size := max(attention.q.shape[3], attention.v.shape[3])) > _LARGEST_HEAD:
        raise Declined(f"it takes head sizes up to {_LARGEST_HEAD}, and not {size}")
    if attention.page_tables:
        raise Declined("it loads whole blocks of keys, so it takes no pages")


def head_block(tensor: Tensor) -> int:
    """The columns of a tile of this tensor."""
    return max(16, triton.next_power_of_2(tensor.shape[3]))


def staged_columns(tensor: Tensor) -> int:
    """The columns of a buffer through which this result leaves. The widest takes two turns."""
    return min(head_block(tensor), _LARGEST_HEAD // 2)


class Operands:
    """The inputs that TMA loads: each as it lies if it can, and otherwise from a copy."""

    def __init__(self, group: Group, ports: Sequence[str], scratch: Scratch) -> None:
        self._group, self._attention, self._scratch = group, Attention.of(group), scratch
        self._sources: dict[str, Tensor] = {}
        self._views: dict[str, TmaView] = {}
        for port in ports:
            self._sources[port], self._views[port] = self._read(self._attention.ports[port])

    def copy_microseconds(self, device: Device) -> float:
        return sum(repack_microseconds(self._sources[port], view.tensor, device) for port, view in self._views.items())

    def copies(self, device: Device) -> list[Launch]:
        sources, views = list(self._sources.values()), list(self._views.values())
        return copy_operands(self._group, sources, views, device, self._scratch)

    def tensor_map(self, port: str, rows: int) -> TensorMap:
        """For blocks of this many rows. Those past a sample's length read as zeros."""
        attention, view = self._attention, self._views[port]
        if port in ("k", "v") and (attention.seq_len_kv or attention.ragged_offset_kv):
            view = _with_lengths(view, attention.keys)
        if port in ("q", "do") and (attention.seq_len_q or attention.ragged_offset_q):
            view = _with_lengths(view, attention.queries)
        return _tensor_map(view, rows, head_block(view.tensor))

    def _read(self, operand: Tensor) -> tuple[Tensor, TmaView]:
        source, data_type = self._group.behind_views(operand), self._attention.operand_type
        if source.data_type is data_type and source.shape == operand.shape and not self._group.prologue_of(source):
            view = tma_view(source, source.layout)
            if view and not view.lanes:
                return source, view
        copy = channels_last(operand, [3], data_type, self._scratch.new_id())
        view = tma_view(copy, copy.layout)
        if view is None:
            raise Declined(f"TMA cannot address {operand.name}")
        return operand, view


def staged_result(results: Iterable[Tensor]) -> TmaView | None:
    """The view of the first of these that TMA can store from a consumer's buffer."""
    views = (tma_view(x, x.layout, written=True) for x in results if x.data_type.size == OPERAND_BYTES)
    return next((view for view in views if view and not view.lanes), None)


def result_maps(view: TmaView | None, ragged_most: int | None) -> tuple[TensorMap, ...]:
    """The map of a staged result, if there is one. In a ragged batch it has at most `ragged_most` rows of a sample."""
    if view is None:
        return ()
    view = _with_lengths(view, ragged_most) if ragged_most else view
    return (_tensor_map(view, CONSUMER_ROWS, staged_columns(view.tensor), written=True),)


def _tensor_map(view: TmaView, rows: int, columns: int, written: bool = False) -> TensorMap:
    box = [*[1] * (len(view.shape) - 2), rows]
    return view.tensor_map(box, rows, columns, written=written)


def _with_lengths(view: TmaView, most: int) -> TmaView:
    """A view whose bounds check stops at a row that the kernel chooses, by a new second coordinate.

    The view starts `most` rows before the tensor. Of a sample that has `length` rows and ends before the tensor's row
    `end`, row i then has the coordinates `end` and `most - length + i`.
    """
    (batch, heads, rows, size), (batch_stride, head_stride, row_stride, _) = view.shape, view.strides
    earlier = replace(view.tensor, buffer=view.tensor.storage, offset=view.tensor.offset - most * row_stride)
    return TmaView(
        earlier, (batch, rows + 1, heads, most, size), (batch_stride, row_stride, head_stride, row_stride, 1)
    )
