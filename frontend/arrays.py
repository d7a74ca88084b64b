"""Other libraries' arrays as torch tensors, through DLPack and without a copy."""

from typing import Any, Protocol

import torch
from torch.utils.dlpack import from_dlpack

from ..layouts.errors import BadParamError


class Array(Protocol):
    """A torch tensor, or an array of NumPy, CuPy, JAX and their like."""

    def __dlpack__(self, *args: Any, **options: Any) -> Any: ...


def as_tensor(array: object, what: str, written: bool = False) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise BadParamError(f"{what} is a {type(array).__name__}, expected a torch tensor or an array with __dlpack__")
    strides = getattr(array, "strides", None) or ()
    if min(strides, default=0) < 0:  # torch would end the process
        raise BadParamError(f"{what} has strides {list(strides)}, expected none to be negative; copy it first")
    if written and not getattr(getattr(array, "flags", None), "writeable", True):
        raise BadParamError(f"{what} is a read-only array, expected one that can be written")
    try:
        return from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadParamError(f"{what} is a {type(array).__name__} that torch cannot share: {error}") from error
