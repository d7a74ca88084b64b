"""Copies of a product's operands with their channels innermost."""

from collections.abc import Sequence

from ...layouts import DataType
from ...layouts.algebra import packed_strides
from ..engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ..ir.tensor import VECTOR_BYTES, Tensor
from ..program.device import Device


def channels_last(tensor: Tensor, channels: Sequence[int], data_type: DataType, uid: int) -> Tensor:
    """A temporary in which the `channels` axes are innermost, and start on a 16-byte boundary at each position."""
    order = [*(axis for axis in range(len(tensor.shape)) if axis not in channels), *channels]
    padded, multiple = list(tensor.shape), VECTOR_BYTES // data_type.size
    padded[channels[-1]] += -padded[channels[-1]] % multiple
    return Tensor(uid, tensor.shape, packed_strides(padded, order), data_type, is_virtual=True)


def repack_microseconds(source: Tensor, copy: Tensor, device: Device) -> float:
    """The estimated time to fill a copy from its source, or 0 if the source is read in place."""
    return 0.0 if copy is source else LAUNCH_MICROSECONDS + memory_microseconds(source.nbytes + copy.nbytes, device)
