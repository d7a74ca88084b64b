"""How the Hopper kernels' tensors move by TMA."""

from collections.abc import Iterable, Sequence

import triton

from ....layouts import DataType
from ...engine.protocol import Declined
from ...gemm.copies import channels_last, repack_microseconds
from ...gemm.hopper.lowering import copy_operands
from ...hopper.support import require_hopper
from ...hopper.tma import TmaView, tma_view
from ...ir.tensor import VECTOR_BYTES, Scratch, Tensor
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, TensorMap
from ..hooks import offset_unit
from ..problem import Attention

CONSUMER_ROWS = 64
"""The rows of one consumer, which is a warpgroup."""
OPERAND_BYTES = 2
FAR, ADDRESS_UNIT = 2**30, VECTOR_BYTES // OPERAND_BYTES
"""Of `_with_lengths`: its rows, and the elements in a step of its second axis."""
_LARGEST_HEAD = 256


def require_supported(attention: Attention, device: Device) -> None:
    require_hopper(device)
    if attention.operand_type not in (DataType.HALF, DataType.BFLOAT16):
        raise Declined(f"it takes HALF and BFLOAT16, and not {attention.operand_type}")
    if (size := max(attention.q.shape[3], attention.v.shape[3])) > _LARGEST_HEAD:
        raise Declined(f"it takes head sizes up to {_LARGEST_HEAD}, and not {size}")
    if attention.page_tables:
        raise Declined("it loads whole blocks of keys, so it takes no pages")
    if attention.has_lengths and max(x.nbytes for x in attention.ports.values()) >= FAR * VECTOR_BYTES:
        raise Declined("with lengths, it takes tensors of less than 16 GiB")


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
            view = _with_lengths(view)
        if port in ("q", "do") and (attention.seq_len_q or attention.ragged_offset_q):
            view = _with_lengths(view)
        return _tensor_map(view, rows, head_block(view.tensor))

    def _read(self, operand: Tensor) -> tuple[Tensor, TmaView]:
        source, data_type = self._group.behind_views(operand), self._attention.operand_type
        if source.data_type is data_type and source.shape == operand.shape and not self._group.prologue_of(source):
            view = tma_view(source, source.layout)
            if view and _is_usable(view):
                return source, view
        if operand.is_ragged:
            raise Declined(f"TMA cannot address {operand.name}, and a ragged tensor has no copy")
        copy = channels_last(operand, [3], data_type, self._scratch.new_id())
        view = tma_view(copy, copy.layout)
        if view is None:
            raise Declined(f"TMA cannot address {operand.name}")
        return operand, view


def staged_result(results: Iterable[Tensor]) -> TmaView | None:
    """The view of the first of these that TMA can store from a consumer's buffer."""
    views = (tma_view(x, x.layout, written=True) for x in results if x.data_type.size == OPERAND_BYTES)
    return next((view for view in views if view and _is_usable(view)), None)


def _is_usable(view: TmaView) -> bool:
    return not view.lanes and (not view.tensor.is_ragged or offset_unit(view.tensor) == ADDRESS_UNIT)


def result_maps(view: TmaView | None, is_ragged: bool) -> tuple[TensorMap, ...]:
    """The map of a staged result, if there is one."""
    if view is None:
        return ()
    view = _with_lengths(view) if is_ragged or view.tensor.is_ragged else view
    return (_tensor_map(view, CONSUMER_ROWS, staged_columns(view.tensor), written=True),)


def _tensor_map(view: TmaView, rows: int, columns: int, written: bool = False) -> TensorMap:
    box = [*[1] * (len(view.shape) - 2), rows]
    return view.tensor_map(box, rows, columns, written=written)


def _with_lengths(view: TmaView) -> TmaView:
    """A view whose bounds check stops at a row that the kernel chooses.

    It has FAR rows, and row i of a sample with `length` rows is its row `FAR - length + i`. The second coordinate
    moves the address on to that sample's end. The first is always FAR, and takes back FAR rows by overflowing 64 bits.
    The view cannot simply start that much earlier: TMA touches its base address when a box lies wholly outside.

    The first axis's extent tells the kernel the distance between samples, or between a ragged tensor's places.
    """
    (_, heads, _, size), (batch_stride, head_stride, row_stride, _) = view.shape, view.strides
    sample_units = 1 if view.tensor.is_ragged else batch_stride // ADDRESS_UNIT
    shape = (FAR + 1 + sample_units, 2 * FAR - 1, heads, FAR, size)
    return TmaView(view.tensor, shape, (2**64 // FAR - row_stride, ADDRESS_UNIT, head_stride, row_stride, 1))
