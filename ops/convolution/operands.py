"""What the convolution engines share: copies of x and w with their channels innermost."""

from ...layouts import DataType
from ...layouts.algebra import packed_strides
from ..device import Device
from ..engine import LAUNCH_MICROSECONDS, memory_microseconds
from ..tensor import VECTOR_BYTES, Tensor
from .problem import Problem


def channels_last(tensor: Tensor, problem: Problem, data_type: DataType, uid: int) -> Tensor:
    """A temporary for x or w, in which each position's channels are adjacent and start on a 16-byte boundary."""
    channels = [problem.filter_axes.stop] if tensor is problem.w else list(problem.channel_axes)
    order = [axis for axis in range(problem.rank) if axis not in channels] + channels
    padded, multiple = list(tensor.shape), VECTOR_BYTES // data_type.size
    padded[channels[-1]] += -padded[channels[-1]] % multiple
    return Tensor(uid, tensor.shape, packed_strides(padded, order), data_type, is_virtual=True)


def repack_microseconds(source: Tensor, copy: Tensor, device: Device) -> float:
    return 0.0 if copy is source else LAUNCH_MICROSECONDS + memory_microseconds(source.nbytes + copy.nbytes, device)
