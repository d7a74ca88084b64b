"""Element types, and what it means to convert between them."""

import enum
import numbers

import torch

from .errors import BadParamError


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
        for data_type, dtype in _TORCH.items():
            if value is data_type or value is dtype:
                return data_type
        if value in (cls.INT8x4, cls.UINT8x4, cls.INT8x32):
            raise BadParamError(
                f"{what} is {value}, a whole vector; give the type of one lane and call set_vector_count_and_dimension"
            )
        raise BadParamError(f"{what} is {value!r}, expected one of {', '.join(map(str, _TORCH))} or its torch dtype")

    @classmethod
    def for_compute(cls, value: object, what: str) -> "DataType":
        """Like `of`, for a compute type. FP8 products always accumulate in full FLOAT."""
        return cls.FLOAT if value is cls.FAST_FLOAT_FOR_FP8 else cls.of(value, what)

    @property
    def dtype(self) -> torch.dtype:
        return _TORCH[DataType.of(self)]

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.dtype.itemsize

    @property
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
    if isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_cpu:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise BadParamError(f"{what} is a {type(value).__name__}, expected a Python number")
    if data_type.is_float:
        return float(value)
    low, high = (0, 1) if data_type is DataType.BOOLEAN else _integer_limits(data_type)
    whole = int(value) if isinstance(value, numbers.Integral) or float(value).is_integer() else None  # type: ignore[call-overload]
    if whole is None or not low <= whole <= high:
        raise BadParamError(f"{what} is {value}, expected a whole number from {low} to {high} for {data_type}")
    return whole


def _integer_limits(data_type: DataType) -> tuple[int, int]:
    limits = torch.iinfo(data_type.dtype)
    return limits.min, limits.max
