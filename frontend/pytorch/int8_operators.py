"""The `torch.ops.tridnn` operators on int8. A tensor with a last axis of lanes is NCHW_VECT_C."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layouts.errors import BadParamError
from ..classic.call import Call, TensorSpec, run, tensors_of
from ..symbolic.symbol import Symbol
from .fusion import Geometry, activation_named, empty_image, run_fused


def quantize(x: Tensor, scale: float, lanes: int = 1) -> Tensor:
    """x / scale, rounded and saturated to int8. With `lanes`, as NCHW_VECT_C with the channels padded by zeros."""
    return _quantize(x, scale, lanes)


def dequantize(x: Tensor, scale: float, channels: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """x * scale. Giving `channels` says that x is NCHW_VECT_C, and how many of its channels are not padding."""
    return _dequantize(x, scale, channels, dtype)


def conv_int8(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    activation: str = "none",
    vectorized: bool = False,
    reordered: bool = False,
    dtype: torch.dtype = torch.int8,
) -> Tensor:
    """activation(convolution * scale + bias + residual * residual_scale), rounded once to `dtype`.

    The scales are float32, with one value or one per filter. `vectorized` says that x, w, the residual and the result
    are NCHW_VECT_C, and `reordered` that w is also in cuDNN's int8x32 order.
    """
    vectorized = vectorized or reordered
    geometry = Geometry.of(x.ndim - 2 - vectorized, stride, padding, dilation, groups)
    return _conv_int8(x, w, scale, bias, residual, residual_scale, *geometry, activation, vectorized, reordered, dtype)


@torch.library.custom_op("tridnn::quantize", mutates_args=())
def _quantize(x: Tensor, scale: float, lanes: int) -> Tensor:
    out = _quantized(x, scale, lanes)
    if lanes > 1 and x.shape[1] % lanes:
        x = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 2) + [0, -x.shape[1] % lanes])
    return _rescale(x, 1 / scale, out)


@_quantize.register_fake
def _quantized(x: Tensor, scale: float, lanes: int) -> Tensor:
    _check_scale(scale)
    if not x.is_floating_point():
        raise BadParamError(f"x is {x.dtype}, expected a float type")
    if lanes == 1:
        return torch.empty_like(x, dtype=torch.int8)
    if lanes < 1 or x.ndim < 2:
        raise BadParamError(f"x has shape {list(x.shape)} and lanes is {lanes}, expected [N, C, ...] and at least 1")
    return x.new_empty((x.shape[0], (x.shape[1] + lanes - 1) // lanes, *x.shape[2:], lanes), dtype=torch.int8)


@torch.library.custom_op("tridnn::dequantize", mutates_args=())
def _dequantize(x: Tensor, scale: float, channels: int | None, dtype: torch.dtype) -> Tensor:
    out = _dequantized(x, scale, channels, dtype)
    if channels is None or out.shape == _logical(x):
        return _rescale(x, scale, out)
    return out.copy_(_rescale(x, scale, out.new_empty(_logical(x)))[:, :channels])


@_dequantize.register_fake
def _dequantized(x: Tensor, scale: float, channels: int | None, dtype: torch.dtype) -> Tensor:
    _check_scale(scale)
    if x.dtype != torch.int8 or not dtype.is_floating_point:
        raise BadParamError(f"x is {x.dtype} and dtype is {dtype}, expected torch.int8 and a float type")
    if channels is None:
        return torch.empty_like(x, dtype=dtype)
    batch, held, *spatial = _logical(x)
    if not 0 < channels <= held:
        raise BadParamError(f"channels is {channels}, expected 1 to {held} for x of shape {list(x.shape)}")
    return x.new_empty((batch, channels, *spatial), dtype=dtype)


@torch.library.custom_op("tridnn::conv_int8", mutates_args=())
def _conv_int8(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
    vectorized: bool,
    reordered: bool,
    dtype: torch.dtype,
) -> Tensor:
    operands = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual, "residual_scale": residual_scale}
    geometry = Geometry(stride, padding, dilation, groups)
    y = _convolved(*operands.values(), *geometry, activation, vectorized, reordered, dtype)
    return run_fused(operands, y, geometry, activation, ("x", "w", "residual", "y") * vectorized, reordered)


@_conv_int8.register_fake
def _convolved(*arguments: Any) -> Tensor:
    x, w, scale, bias, residual, residual_scale, *geometry, activation, vectorized, _, dtype = arguments
    activation_named(activation)
    if x.dtype != torch.int8 or w.dtype != torch.int8:
        raise BadParamError(f"x is {x.dtype} and w is {w.dtype}, expected torch.int8")
    shape = Geometry(*geometry).output_shape(*(_logical(t) if vectorized else t.shape for t in (x, w)))
    for name, vector in (("scale", scale), ("bias", bias), ("residual_scale", residual_scale)):
        if vector is not None and (vector.dtype != torch.float32 or vector.shape not in ((), (1,), shape[1:2])):
            raise BadParamError(
                f"{name} is {vector.dtype} of shape {list(vector.shape)}, expected 1 or {shape[1]} float32 values"
            )
    if vectorized:
        if shape[1] % (lanes := x.shape[-1]):
            raise BadParamError(f"w has {shape[1]} filters, expected a multiple of {lanes}; append filters of zeros")
        y = x.new_empty((shape[0], shape[1] // lanes, *shape[2:], lanes), dtype=dtype)
    else:
        y = empty_image(shape, x, dtype)
    if residual is not None and residual.shape != y.shape:
        raise BadParamError(f"the residual has shape {list(residual.shape)}, expected {list(y.shape)}")
    return y


def _logical(x: Tensor) -> tuple[int, ...]:
    if x.ndim < 3:
        raise BadParamError(f"a vectorized tensor has shape {list(x.shape)}, expected [N, C/lanes, ..., lanes]")
    return (x.shape[0], x.shape[1] * x.shape[-1], *x.shape[2:-1])


def _check_scale(scale: float) -> None:
    if not 0 < scale < float("inf"):
        raise BadParamError(f"the scale is {scale}, expected a positive, finite number")


def _rescale(x: Tensor, factor: float, out: Tensor) -> Tensor:
    """Whichever of the two has one axis more is NCHW_VECT_C."""
    if not out.numel():
        return out
    specs = TensorSpec.of(x, "x", x.ndim > out.ndim), TensorSpec.of(out, "the output", out.ndim > x.ndim)
    call = Call(_itself, x.device, specs[:1], (), specs[1], scales=True)
    return run(call, tensors_of(x=x), out, alpha=factor)


def _itself(x: Symbol) -> Symbol:
    return x
