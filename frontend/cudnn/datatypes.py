"""Between cuDNN's data types and torch's. Programs call these functions, underscores and all."""

import torch

from ...layouts import DataType
from .enums import data_type

_FROM_TORCH = {
    **{own.dtype: data_type[own.name] for own in DataType if own.lanes == 1 and own is not DataType.FAST_FLOAT_FOR_FP8},
    torch.float8_e8m0fnu: data_type.FP8_E8M0,
    torch.float4_e2m1fn_x2: data_type.FP4_E2M1,
}
_TO_TORCH = {member: dtype for dtype, member in _FROM_TORCH.items()}


def is_torch_available() -> bool:
    return True


def _torch_to_cudnn_data_type(torch_data_type: torch.dtype) -> data_type | None:
    return _FROM_TORCH.get(torch_data_type)


def _cudnn_to_torch_data_type(cudnn_data_type: data_type) -> torch.dtype | None:
    return _TO_TORCH.get(cudnn_data_type)
