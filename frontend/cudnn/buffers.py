"""Between the buffers that a program binds and their addresses."""

import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from ...layouts import DataType
from ...layouts.errors import BadParamError
from ..core.arrays import as_tensor

_NUMBERS: dict[DataType, Any] = {
    DataType.FLOAT: ctypes.c_float,
    DataType.DOUBLE: ctypes.c_double,
    DataType.INT32: ctypes.c_int32,
    DataType.INT64: ctypes.c_int64,
}


def array_of(buffer: Any, what: str, written: bool = False) -> torch.Tensor:
    """A torch tensor over a DLPack array's memory. Anything else is a ValueError, as in cuDNN."""
    try:
        array = as_tensor(buffer, what, written)
    except BadParamError as error:
        raise ValueError(str(error)) from None
    if array.layout is not torch.strided or array.is_nested:
        raise ValueError(f"{what} is a sparse or nested tensor, expected plain memory")
    return array


def room_of(array: torch.Tensor) -> int:
    """The bytes from an array's first element to the end of its storage."""
    return array.untyped_storage().nbytes() - int(array.storage_offset()) * array.itemsize


def reach_of(array: torch.Tensor) -> int:
    """The bytes from an array's first element to its own last."""
    last = sum((extent - 1) * step for extent, step in zip(array.shape, array.stride(), strict=True))
    return (1 + last) * array.itemsize if array.numel() else 0


def has_byte_per_element(buffer: Any, count: int) -> bool:
    """Whether a mask's buffer is an array of truth values with room for this many. Any other holds bits."""
    if not hasattr(buffer, "__dlpack__"):
        return False
    array = array_of(buffer, "a mask")
    return array.dtype is torch.bool and room_of(array) >= count


def memory_at(address: int, nbytes: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A flat tensor over memory that belongs to the caller."""
    nbytes -= nbytes % dtype.itemsize
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype)
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=device).view(dtype)


def number_reader(data_type: DataType) -> Callable[[int], Any]:
    """A function that reads a number of this type from a host address."""
    if data_type in _NUMBERS:
        at = _NUMBERS[data_type].from_address
        return lambda address: at(address).value
    memory = functools.partial(memory_at, nbytes=data_type.size, dtype=data_type.dtype, device=torch.device("cpu"))
    return lambda address: memory(address).item()
