"""The `torch.ops.tridnn` operators on floats, with their shape inference, gradients and autocast rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layouts.errors import BadParamError
from ..classic import convolution_backward_data, convolution_backward_filter, softmax_backward, softmax_forward
from ..classic.call import Call, TensorSpec, run, tensors_of
from ..symbolic.symbol import Symbol
from .fusion import ACTIVATIONS, Geometry, activation_named, empty_image, run_fused

_library = torch.library.Library("tridnn", "FRAGMENT")


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """activation(convolution + bias + residual) in one plan, over one to three spatial axes."""
    if isinstance(padding, str):
        x, padding = _padded_by_name(x, w, Geometry.of(x.ndim - 2, stride, 0, dilation, groups), padding)
    return _conv(x, w, bias, residual, *Geometry.of(x.ndim - 2, stride, padding, dilation, groups), activation)


def _padded_by_name(x: Tensor, w: Tensor, geometry: Geometry, name: str) -> tuple[Tensor, list[int]]:
    """x and the padding on each side. As in torch, x gets the odd zero that an even filter needs, at its end."""
    if name == "valid":
        return x, [0]
    if name != "same":
        raise BadParamError(f"padding is {name!r}, expected numbers, 'same' or 'valid'")
    if any(step != 1 for step in geometry.stride):
        raise BadParamError(f"padding is 'same', which needs a stride of 1, and the stride is {list(geometry.stride)}")
    totals = [(taps - 1) * gap for taps, gap in zip(w.shape[2:], geometry.dilation, strict=False)]
    if any(total % 2 for total in totals):
        x = torch.nn.functional.pad(x, [width for total in reversed(totals) for width in (0, total % 2)])
    return x, [total // 2 for total in totals]


def conv_transpose(
    x: Tensor,
    w: Tensor,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d` and its siblings, except that the bias is given by keyword."""
    if stride is None or (isinstance(stride, Tensor) and stride.is_floating_point()):
        raise BadParamError("conv_transpose's third argument is the stride, where torch has the bias; pass bias=")
    geometry = Geometry.of(x.ndim - 2, stride, padding, dilation, groups)
    y = _data_gradient(x, w, geometry.transposed_shape(x.shape, w.shape, output_padding), *geometry)
    if bias is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise BadParamError(f"the bias has shape {list(bias.shape)}, expected {list(y.shape[1:2])}")
    return y + bias.to(y.dtype).view(-1, *[1] * (y.ndim - 2))


def softmax(x: Tensor, axis: int = -1, log: bool = False) -> Tensor:
    return _softmax(x, axis, log)


@torch.library.custom_op("tridnn::conv", mutates_args=())
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
) -> Tensor:
    y = _conv_result(x, w, bias, residual, stride, padding, dilation, groups, activation)
    geometry = Geometry(stride, padding, dilation, groups)
    return run_fused({"x": x, "w": w, "bias": bias, "residual": residual}, y, geometry, activation)


@_conv.register_fake
def _conv_result(x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, *options: Any) -> Tensor:
    *geometry, activation = options
    activation_named(activation)
    if not x.is_floating_point() or w.dtype != x.dtype:
        raise BadParamError(f"x is {x.dtype} and w is {w.dtype}, expected one float type; for int8 call conv_int8")
    shape = Geometry(*geometry).output_shape(x.shape, w.shape)
    for name, tensor, expected in (("bias", bias, shape[1:2]), ("residual", residual, shape)):
        if tensor is not None and tensor.shape != expected:
            raise BadParamError(f"the {name} has shape {list(tensor.shape)}, expected {list(expected)}")
    return empty_image(shape, x)


def _conv_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, residual, *ctx.geometry, ctx.activation = inputs
    if ACTIVATIONS[ctx.activation].keeps_sign:
        ctx.save_for_backward(x, w, *[output] * (ctx.activation != "none"))
    else:
        ctx.save_for_backward(x, w, bias, residual)


def _conv_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w, *rest = ctx.saved_tensors
    if ctx.activation != "none":
        # The activation's input was never stored. Where the output cannot stand in for it, it is computed again.
        before = rest[0] if ACTIVATIONS[ctx.activation].keeps_sign else _conv(x, w, *rest, *ctx.geometry, "none")
        dy = _activation_gradient(dy, before, ctx.activation)
    needs_x, needs_w, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    return (
        _data_gradient(dy, w, x.shape, *ctx.geometry) if needs_x else None,
        _filter_gradient(x, dy, w.shape, *ctx.geometry) if needs_w else None,
        _bias_gradient(dy) if needs_bias else None,
        dy if needs_residual else None,
        *[None] * 5,
    )


@torch.library.custom_op("tridnn::conv_backward_data", mutates_args=())
def _data_gradient(
    dy: Tensor,
    w: Tensor,
    x_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    geometry = Geometry(stride, padding, dilation, groups)
    return convolution_backward_data(dy, w, empty_image(x_shape, dy), **geometry._asdict())


@torch.library.custom_op("tridnn::conv_backward_filter", mutates_args=())
def _filter_gradient(
    x: Tensor,
    dy: Tensor,
    w_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    geometry = Geometry(stride, padding, dilation, groups)
    return convolution_backward_filter(x, dy, empty_image(w_shape, x), **geometry._asdict())


def _gradient_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[3:]


def _data_gradient_backward(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    (dy, w), (needs_dy, needs_w) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    return (
        _conv(x, w, None, None, *ctx.geometry, "none") if needs_dy else None,
        _filter_gradient(x, dy, w.shape, *ctx.geometry) if needs_w else None,
        *[None] * 5,
    )


def _filter_gradient_backward(ctx: Any, w: Tensor) -> tuple[Tensor | None, ...]:
    (x, dy), (needs_x, needs_dy) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    return (
        _data_gradient(dy, w, x.shape, *ctx.geometry) if needs_x else None,
        _conv(x, w, None, None, *ctx.geometry, "none") if needs_dy else None,
        *[None] * 5,
    )


@torch.library.custom_op("tridnn::conv_backward_bias", mutates_args=())
def _bias_gradient(dy: Tensor) -> Tensor:
    if not dy.numel():
        return dy.new_zeros(dy.shape[1])
    sums = dy.new_empty(1, dy.shape[1], *[1] * (dy.ndim - 2))
    return _into(sums, Symbol.sum, {"dy": dy}, axes=(0, *range(2, dy.ndim))).flatten()


@torch.library.custom_op("tridnn::activation_backward", mutates_args=())
def _activation_gradient(dy: Tensor, x: Tensor, activation: str) -> Tensor:
    return _into(torch.empty_like(x), _slope_times, {"dy": dy, "x": x}, activation=activation)


def _slope_times(dy: Symbol, x: Symbol, activation: str) -> Symbol:
    return activation_named(activation).backward(x, dy)


def _into(out: Tensor, function: Any, tensors: dict[str, Tensor], **options: object) -> Tensor:
    if not out.numel():
        return out
    inputs = tensors_of(**tensors)
    specs = tuple(map(TensorSpec.of, inputs, tensors))
    return run(Call(function, out.device, specs, tuple(options.items()), TensorSpec.of(out, "the output")), inputs, out)


@torch.library.custom_op("tridnn::softmax", mutates_args=())
def _softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    _softmax_result(x, axis, log)
    return softmax_forward(x, axis, log).contiguous()


@_softmax.register_fake
def _softmax_result(x: Tensor, axis: int, log: bool) -> Tensor:
    if not x.is_floating_point():
        raise BadParamError(f"x is {x.dtype}, expected a float type")
    return x.new_empty(x.shape)


@torch.library.custom_op("tridnn::softmax_backward", mutates_args=())
def _softmax_gradient(y: Tensor, dy: Tensor, axis: int, log: bool) -> Tensor:
    return softmax_backward(y, dy, axis, log).contiguous()


def _softmax_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[1:]


def _softmax_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _softmax_gradient(*ctx.saved_tensors, dy, *ctx.options), None, None


def autocast_arguments(device_type: str, arguments: Sequence[Any]) -> list[Any]:
    """With each float tensor but a float64 one in the type of the autocast region."""
    dtype = torch.get_autocast_dtype(device_type)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return [a.to(dtype) if isinstance(a, Tensor) and a.dtype in eligible else a for a in arguments]


def _follow_autocast(name: str, device_type: str) -> None:
    """`torch.library.register_autocast` takes one fixed type, and a convolution is to use the region's own."""

    def lowered(*arguments: object) -> Tensor:
        cast = autocast_arguments(device_type, arguments)
        with torch.autocast(device_type, enabled=False):
            return getattr(torch.ops.tridnn, name)(*cast)

    _library.impl(name, lowered, f"Autocast{device_type.upper()}")


_data_gradient.register_fake(lambda dy, w, x_shape, *geometry: empty_image(x_shape, dy))
_filter_gradient.register_fake(lambda x, dy, w_shape, *geometry: empty_image(w_shape, x))
_bias_gradient.register_fake(lambda dy: dy.new_empty(dy.shape[1]))
_activation_gradient.register_fake(lambda dy, x, activation: torch.empty_like(x))
_softmax_gradient.register_fake(lambda y, dy, axis, log: dy.new_empty(dy.shape))

_conv.register_autograd(_conv_backward, setup_context=_conv_context)
_data_gradient.register_autograd(_data_gradient_backward, setup_context=_gradient_context)
_filter_gradient.register_autograd(_filter_gradient_backward, setup_context=_gradient_context)
_softmax.register_autograd(_softmax_backward, setup_context=_softmax_context)

_softmax.register_autocast("cuda", torch.float32)  # as torch's own, which the CPU's autocast leaves alone
for _device_type in ("cpu", "cuda"):
    _follow_autocast("conv", _device_type)
    _follow_autocast("conv_backward_data", _device_type)
