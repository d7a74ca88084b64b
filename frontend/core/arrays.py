"""Other libraries' arrays as torch tensors, through DLPack and without a copy."""

import ctypes
from typing import Any, Protocol

import torch
from torch.utils.dlpack import from_dlpack

from ...layouts.errors import BadParamError

_READ_ONLY = 1  # DLPACK_FLAG_BITMASK_READ_ONLY

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Array(Protocol):
    """A torch tensor, or an array of NumPy, CuPy, JAX and their like."""

    def __dlpack__(self, *args: Any, **options: Any) -> Any: ...


class _DLTensor(ctypes.Structure):
    """The leading fields of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`, whose flags say whether an array is read-only."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


class _CheckedExport:
    """Reads an array's export on its way to torch, which ignores its flags and ends the process on negative strides."""

    def __init__(self, array: Any, what: str, written: bool) -> None:
        self._array, self._what, self._written = array, what, written

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        if name == b"dltensor_versioned":
            managed = _DLManagedTensorVersioned.from_address(address)
            if self._written and managed.flags & _READ_ONLY:
                raise BadParamError(f"{self._what} is a read-only array, expected one that can be written")
            tensor = managed.dl_tensor
        else:  # the unversioned export, which read-only arrays may not use
            tensor = _DLTensor.from_address(address)
        strides = tensor.strides[: tensor.ndim] if tensor.strides else []
        if min(strides, default=0) < 0:
            raise BadParamError(f"{self._what} has strides {strides}, expected none to be negative; copy it first")
        return capsule


def as_tensor(array: object, what: str, written: bool = False) -> torch.Tensor:
    """A torch tensor that shares the array's memory. With `written`, a read-only array is refused."""
    if isinstance(array, torch.Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise BadParamError(f"{what} is a {type(array).__name__}, expected a torch tensor or an array with __dlpack__")
    try:
        return from_dlpack(_CheckedExport(array, what, written))
    except BadParamError:
        raise
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadParamError(f"{what} is a {type(array).__name__} that torch cannot share: {error}") from error
