"""Element types, and what it means to convert between them."""

import enum
import numbers
from functools import cached_property
from typing import NamedTuple

import torch

from . import fields
from .errors import BadParamError, NotSupportedError


class DLDataType(NamedTuple):
    """DLPack's description of a type."""

    code: int
    bits: int
    lanes: int = 1


class DataType(enum.Enum):
    """cuDNN's data types, with its numbers."""

    FLOAT = 0
    DOUBLE = 1
    HALF = 2
    INT8 = 3
    INT32 = 4
    INT8x4 = 5
    UINT8 = 6
    UINT8x4 = 7
    INT8x32 = 8
    BFLOAT16 = 9
    INT64 = 10
    BOOLEAN = 11
    FP8_E4M3 = 12
    FP8_E5M2 = 13
    FAST_FLOAT_FOR_FP8 = 14

    @classmethod
    def of(cls, value: object, what: str = "the data type") -> "DataType":
        """The type of one element, from a DataType or a torch dtype."""
        if isinstance(value, DataType | torch.dtype) and value in _ELEMENT_TYPES:
            return _ELEMENT_TYPES[value]
        if isinstance(value, DataType) and value in _VECTORS:
            raise BadParamError(
                f"{what} is {value}, a whole vector; give the type of one lane and call set_vector_count_and_dimension"
            )
        raise BadParamError(f"{what} is {value!r}, expected one of {', '.join(map(str, _TORCH))} or its torch dtype")

    @classmethod
    def for_compute(cls, value: object, what: str) -> "DataType":
        """A compute type, from a DataType or a torch dtype. FAST_FLOAT_FOR_FP8 is FLOAT to all but products."""
        return cls.FLOAT if value is cls.FAST_FLOAT_FOR_FP8 else cls.of(value, what)

    @classmethod
    def from_dlpack(cls, code: int, bits: int, lanes: int = 1) -> "DataType":
        for data_type in cls:
            if data_type is not cls.FAST_FLOAT_FOR_FP8 and data_type.dlpack == (code, bits, lanes):
                return data_type
        raise NotSupportedError(
            f"no DataType matches the DLPack type with code {code}, {bits} bits and {lanes} lane(s)"
        )

    @property
    def dlpack(self) -> DLDataType:
        if self is DataType.FAST_FLOAT_FOR_FP8:
            raise NotSupportedError(f"{self} is a way to compute, and has no DLPack type")
        return DLDataType(_DLPACK_CODES[self.lane_type], 8 * self.lane_type.size, self.lanes)

    @property
    def lanes(self) -> int:
        """The elements in one vector, or 1 for a type that is no vector."""
        return _VECTORS.get(self, (self, 1))[1]

    @property
    def lane_type(self) -> "DataType":
        """The type of one lane: INT8 for INT8x4 and INT8x32, whose torch tensors have a last axis of `lanes`."""
        return _VECTORS.get(self, (self, 1))[0]

    @cached_property
    def dtype(self) -> torch.dtype:
        """The torch dtype."""
        return _TORCH[DataType.of(self)]

    @cached_property
    def size(self) -> int:
        """Bytes per element."""
        return self.dtype.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.size == 1

    @property
    def register_type(self) -> "DataType":
        """The type of 32 or 64 bits in which arithmetic on this type is done."""
        if self.size == 8:
            return self
        return DataType.FLOAT if self.is_float else DataType.INT32

    def __str__(self) -> str:
        return self.name


_TORCH = {
    DataType.FLOAT: torch.float32,
    DataType.DOUBLE: torch.float64,
    DataType.HALF: torch.float16,
    DataType.BFLOAT16: torch.bfloat16,
    DataType.FP8_E4M3: torch.float8_e4m3fn,
    DataType.FP8_E5M2: torch.float8_e5m2,
    DataType.INT8: torch.int8,
    DataType.UINT8: torch.uint8,
    DataType.INT32: torch.int32,
    DataType.INT64: torch.int64,
    DataType.BOOLEAN: torch.bool,
}
_ELEMENT_TYPES = {key: data_type for data_type, dtype in _TORCH.items() for key in (data_type, dtype)}
_VECTORS = {
    DataType.INT8x4: (DataType.INT8, 4),
    DataType.UINT8x4: (DataType.UINT8, 4),
    DataType.INT8x32: (DataType.INT8, 32),
}
_DLPACK_CODES = {
    **dict.fromkeys((DataType.INT8, DataType.INT32, DataType.INT64), 0),
    DataType.UINT8: 1,
    **dict.fromkeys((DataType.HALF, DataType.FLOAT, DataType.DOUBLE), 2),
    DataType.BFLOAT16: 4,
    DataType.BOOLEAN: 6,
    DataType.FP8_E4M3: 10,
    DataType.FP8_E5M2: 12,
}


def promote(*types: DataType) -> DataType:
    """The register type in which values of all these types meet."""
    if any(data_type.is_float for data_type in types):
        return DataType.DOUBLE if DataType.DOUBLE in types else DataType.FLOAT
    return DataType.INT64 if DataType.INT64 in types else DataType.INT32


def convert(values: torch.Tensor, to: DataType) -> torch.Tensor:
    """Round to nearest, ties to even. Integers and FP8 saturate, and NaN becomes the integer 0."""
    if values.dtype == to.dtype:
        return values
    values = values.to(DataType.of(values.dtype).register_type.dtype)
    if to is DataType.BOOLEAN:
        return values != 0
    if to.is_fp8:
        largest = torch.finfo(to.dtype).max
        return values.float().clamp(-largest, largest).to(to.dtype)
    if to.is_float:
        return values.to(to.register_type.dtype).to(to.dtype)
    limits = torch.iinfo(to.dtype)
    if values.is_floating_point():
        whole = values.double().nan_to_num(0.0).round().clamp(min=limits.min)
        too_large = whole >= float(limits.max + 1)  # INT64's own maximum is no double
        return whole.masked_fill(too_large, 0).to(to.dtype).masked_fill(too_large, limits.max)
    return values.long().clamp(limits.min, limits.max).to(to.dtype)


def scalar(value: object, data_type: DataType, what: str) -> int | float:
    """A host number checked against `data_type`. Floats are left for their reader to round."""
    if type(value) is float and data_type.is_float:  # the usual case, on the way to every launch
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_cpu:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise BadParamError(f"{what} is a {type(value).__name__}, expected a Python number")
    if data_type.is_float:
        return fields.real(value + 0, what)
    low, high = (0, 1) if data_type is DataType.BOOLEAN else _integer_limits(data_type)
    is_whole = isinstance(value, numbers.Integral) or fields.real(value, what).is_integer()
    whole = int(value) if is_whole else None  # type: ignore[call-overload]
    if whole is None or not low <= whole <= high:
        raise BadParamError(f"{what} is {value}, expected a whole number from {low} to {high} for {data_type}")
    return whole


def _integer_limits(data_type: DataType) -> tuple[int, int]:
    limits = torch.iinfo(data_type.dtype)
    return limits.min, limits.max
