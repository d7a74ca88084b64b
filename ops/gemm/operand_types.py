"""The types in which sums of products are taken, for convolutions and matrix products alike."""

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert
from ...layouts.errors import BadParamError, NotSupportedError
from ..ir.tensor import Tensor


def operand_type(a: Tensor, b: Tensor, compute_type: DataType) -> DataType:
    """The type in which the two operands are multiplied. Raises if they and the compute type do not go together."""
    for tensor in (a, b):
        if tensor.is_by_value:
            raise BadParamError(f"{tensor.name} is by-value, expected a tensor in memory")
        if not tensor.data_type.is_float and tensor.data_type is not DataType.INT8:
            raise NotSupportedError(f"{tensor.name} is {tensor.data_type}; products take a float type or INT8")
    common = _common_type(a, b)
    if common is DataType.INT8:
        allowed = [DataType.INT32]
    elif common is DataType.DOUBLE:
        allowed = [DataType.DOUBLE]
    else:  # a 16-bit compute type is a permission, and the sum is still kept in FLOAT
        allowed = [DataType.FLOAT, DataType.DOUBLE]
        if common.size == 2:
            allowed.append(common)
    if DataType.for_compute(compute_type, "the compute type") not in allowed:
        raise BadParamError(
            f"the compute type is {compute_type}, expected {' or '.join(map(str, allowed))} for {common} data"
        )
    return DataType.DOUBLE if compute_type is DataType.DOUBLE else common


def _common_type(a: Tensor, b: Tensor) -> DataType:
    if a.data_type.is_fp8 and b.data_type.is_fp8:
        return DataType.HALF  # holds both exactly, and unlike the FP8 instructions keeps all of a FLOAT sum's digits
    if a.data_type is b.data_type:
        return a.data_type
    if a.data_type.is_float and b.data_type.is_float:
        for wide, narrow in ((a, b), (b, a)):  # as in cuDNN, a fused result is rounded to match the other operand
            if wide.is_virtual and wide.data_type.size > narrow.data_type.size:
                return DataType.HALF if narrow.data_type.is_fp8 else narrow.data_type
    raise BadParamError(f"{a.name} is {a.data_type} and {b.name} is {b.data_type}, expected one data type")


def host_operands(operands: DataType, *values: torch.Tensor) -> list[torch.Tensor]:
    """Operands for torch to multiply. float64 holds integer sums exactly, and keeps a GPU from using TF32."""
    narrow = operands.register_type is DataType.FLOAT and values[0].is_cpu
    # Contiguous, because oneDNN's channels-last filter gradient can write out of bounds.
    return [convert(value, operands).to(torch.float32 if narrow else torch.float64).contiguous() for value in values]


def host_sums(total: torch.Tensor, operands: DataType) -> torch.Tensor:
    """torch's sums as a kernel's accumulator would hold them, which for integers means wrapped."""
    return (total if operands.is_float else total.round().long()).to(operands.register_type.dtype)
