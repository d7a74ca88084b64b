"""BOOLEAN tensors as cuDNN stores them: eight neighbours in memory to a byte, the first in its lowest bit."""

from dataclasses import replace

from ...layouts import DataType
from ...layouts.errors import NotSupportedError
from ...ops.ir.pointwise import Pointwise
from ...ops.ir.size import cdiv
from ...ops.ir.tensor import Tensor
from ...ops.shape.reshape import Reshape
from ..symbolic.recorder import Recorder
from ..symbolic.symbol import Symbol

_BITS = 8


def can_pack(mask: Tensor) -> bool:
    return not mask.layout.may_overlap and mask.layout.span == mask.packed_element_count


def descriptors(recorder: Recorder, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The virtual mask that operations use, and the bytes that are bound in its place."""
    count = mask.packed_element_count
    if not can_pack(mask):
        raise NotSupportedError(
            f"{mask.name} has gaps or repeats, so it cannot be packed as bits; bind an array of dtype bool to it"
        )
    packed = Tensor(recorder.new_id(), (cdiv(count, _BITS), 1), (1, 1), DataType.UINT8, label=mask.label)
    return replace(mask, is_virtual=True), packed


def pack(recorder: Recorder, mask: Tensor, packed: Tensor) -> None:
    flat = Tensor.scratch(recorder.new_id(), [mask.packed_element_count], DataType.BOOLEAN)
    recorder.add_operation(Reshape(mask, flat))
    bits = Symbol.of(recorder, flat)
    if spare := -mask.packed_element_count % _BITS:
        bits = bits.pad([0, spare])
    bits = bits.reshape([-1, _BITS])
    recorder.add_operation(Pointwise.copy(_values_of(bits).where(bits, 0).sum(1).tensor, packed))


def unpack(recorder: Recorder, packed: Tensor, mask: Tensor) -> None:
    whole = Symbol.of(recorder, packed).to(DataType.INT32).expand(-1, _BITS)
    bits = (whole / _values_of(whole)).floor().fmod(2).to(DataType.BOOLEAN)
    recorder.add_operation(Reshape(bits.reshape([-1])[: mask.packed_element_count].tensor, mask))


def _values_of(bits: Symbol) -> Symbol:
    """What each column's bit is worth."""
    return (2 ** bits.index(1).to(DataType.FLOAT)).to(DataType.INT32)
