"""cuDNN's call that puts an int8x32 filter and its bias into the order that `TensorReordering.INT8x32` declares."""

import math
import warnings

import torch

from ...layouts import fields, int8x32
from ...layouts.errors import BadParamError
from ...ops.convolution.descriptor import ConvDesc
from ...ops.ir.tensor import Tensor, TensorReordering
from ..core.handle import Handle
from .binding import size_hint


def reorder_filter_and_bias_int8x32(
    handle: Handle | None,
    filter_desc: Tensor,
    conv_desc: ConvDesc,
    filter_data: torch.Tensor | None,
    reordered_filter: torch.Tensor | None,
    bias_data: torch.Tensor | None = None,
    reordered_bias: torch.Tensor | None = None,
) -> None:
    """Write the reordered filter and bias to their destinations, which may be the sources themselves.

    `filter_desc` has dim `[K, C/32, ...]`, or `[G, K/G, C/32, ...]`, over two or three spatial axes. As in cuDNN, only
    its dim is consulted. The filter is packed int8 with the 32 lanes last, and the bias is K float32 values. A source
    of None is skipped. Nothing is written unless everything is in order.

    Reordering a filter whose descriptor is not marked INT8x32 warns, since a plan would misread the result.
    """
    fields.instance(filter_desc, Tensor, "the filter descriptor")
    K, rest = _filter_dim(filter_desc, fields.instance(conv_desc, ConvDesc, "the convolution descriptor"))
    device = None if handle is None or Handle.of(handle).target else handle.device
    writes = []
    if filter_data is not None:
        shape = (K, *rest, int8x32.LANES)
        _check_buffers("filter", filter_data, reordered_filter, torch.int8, shape, device, filter_desc)
        int8x32.filter_layout([K, rest[0] * int8x32.LANES], f"the filter ({filter_desc.name})")
        writes.append((reordered_filter, int8x32.reorder_filter_int8x32(filter_data.reshape(shape))))
    if bias_data is not None:
        _check_buffers("bias", bias_data, reordered_bias, torch.float32, (K,), device)
        writes.append((reordered_bias, int8x32.reorder_bias_int8x32(bias_data)))
    if filter_data is not None and filter_desc.reorder_type is not TensorReordering.INT8x32:
        warnings.warn(
            f"the filter ({filter_desc.name}) is being reordered, but its descriptor is not marked INT8x32, so a plan "
            "built with it would read the bytes in plain order and give wrong results; add "
            "set_reorder_type(TensorReordering.INT8x32) to it, and to the descriptor of a reordered bias",
            UserWarning,
            stacklevel=2,
        )
    with torch.inference_mode():
        for destination, values in writes:
            assert destination is not None
            destination.detach().copy_(values.view(destination.shape))


def _filter_dim(filter_desc: Tensor, conv_desc: ConvDesc) -> tuple[int, tuple[int, ...]]:
    """The number of filters, and the dim of one."""
    dim = filter_desc.dim
    spatial = conv_desc.spatial_dim_count or len(dim) - (3 if filter_desc.vector_dimension == 2 else 2)
    if spatial not in (2, 3):
        raise BadParamError(f"the convolution has {spatial} spatial axes, expected 2 or 3 for the int8x32 order")
    if len(dim) - spatial not in (2, 3):
        raise BadParamError(
            f"the filter ({filter_desc.name}) has dim {list(dim)} of rank {len(dim)}, "
            f"expected {spatial + 2} or {spatial + 3} for {spatial} spatial axes"
        )
    return math.prod(dim[: -spatial - 1]), dim[-spatial - 1 :]


def _check_buffers(
    what: str,
    source: object,
    destination: object,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: torch.device | None,
    descriptor: Tensor | None = None,
) -> None:
    """Raise unless the source and destination are contiguous tensors of this type and shape, on one device."""
    if destination is None:
        raise BadParamError(f"the {what} is given without a destination, expected a tensor for the reordered {what}")
    for name, given in ((f"the {what}", source), (f"the reordered {what}", destination)):
        data = fields.instance(given, torch.Tensor, name)
        if data.dtype != dtype:
            raise BadParamError(f"{name} has dtype {data.dtype}, expected {dtype}")
        device = device or data.device
        if data.device != device:
            raise BadParamError(f"{name} is on device {data.device}, expected {device}")
        # A plain [K, C, R, S] filter has the right number of bytes, in the wrong places.
        inner = [extent for extent in shape[1:] if extent != 1]
        has_lanes = data.ndim == 1 or not inner or [n for n in data.shape if n != 1][-len(inner) :] == inner
        if data.numel() != math.prod(shape) or not has_lanes:
            hint = size_hint(descriptor, data) if descriptor else ""
            raise BadParamError(
                f"{name} has shape {list(data.shape)}, expected {list(shape)} or as many values flat{hint}"
            )
        if not data.is_contiguous():
            raise BadParamError(f"{name} has strides {list(data.stride())}, expected a contiguous tensor")
