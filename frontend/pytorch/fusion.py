"""The fused convolution behind the float and int8 operators: its geometry, its activations and its graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError
from ...ops.ir.pointwise_modes import PointwiseMode
from ..classic.call import Call, TensorSpec, run, tensors_of
from ..symbolic.geometry import PerAxis
from ..symbolic.symbol import Symbol


class Activation(NamedTuple):
    """An activation that the operators can fuse, with its gradient."""

    forward: Callable[[Symbol], Symbol]
    backward: Callable[[Symbol, Symbol], Symbol]
    """From the forward input and dy."""
    keeps_sign: bool = False
    """Whether the forward output serves `backward` as well as the input does."""


def _backward(mode: PointwiseMode, **attributes: float) -> Callable[[Symbol, Symbol], Symbol]:
    return lambda x, dy: x.pointwise(mode, dy, **attributes)


ACTIVATIONS = {
    "none": Activation(lambda x: x, lambda x, dy: dy, keeps_sign=True),
    "relu": Activation(Symbol.relu, Symbol.relu_backward, keeps_sign=True),
    "relu6": Activation(lambda x: x.clamp(0, 6), _backward(PointwiseMode.RELU_BWD, relu_upper_clip=6), True),
    "leaky_relu": Activation(Symbol.leaky_relu, _backward(PointwiseMode.RELU_BWD, relu_lower_clip_slope=0.01), True),
    "elu": Activation(Symbol.elu, _backward(PointwiseMode.ELU_BWD)),
    "gelu": Activation(Symbol.gelu, _backward(PointwiseMode.GELU_BWD)),
    "gelu_tanh": Activation(lambda x: x.gelu("tanh"), _backward(PointwiseMode.GELU_APPROX_TANH_BWD)),
    "silu": Activation(Symbol.silu, _backward(PointwiseMode.SWISH_BWD)),
    "sigmoid": Activation(Symbol.sigmoid, _backward(PointwiseMode.SIGMOID_BWD)),
    "tanh": Activation(Symbol.tanh, _backward(PointwiseMode.TANH_BWD)),
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise BadParamError(f"the activation is {name!r}, expected one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


class Geometry(NamedTuple):
    """A convolution's arguments as torch takes them. The arithmetic also takes the symbolic sizes of a trace."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @classmethod
    def of(cls, axes: int, stride: PerAxis, padding: PerAxis, dilation: PerAxis, groups: int) -> "Geometry":
        if isinstance(padding, str):
            raise BadParamError(f"padding is {padding!r}, expected numbers")
        return cls(each_axis(stride, axes), each_axis(padding, axes), each_axis(dilation, axes), groups)

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        sizes = [(size + 2 * pad - reach) // step + 1 for size, reach, step, pad in self._axes(x, w)]
        if x[1] != w[1] * self.groups or w[0] % self.groups:
            raise BadParamError(
                f"x has {x[1]} channels, and w has {w[0]} filters of {w[1]}; that does not make {self.groups} group(s)"
            )
        if any(size < 1 for size in sizes):
            raise BadParamError(f"w of shape {list(w)} does not fit into x of shape {list(x)}, with {self}")
        return (x[0], w[0], *sizes)

    def transposed_shape(self, x: Sequence[int], w: Sequence[int], output_padding: PerAxis) -> tuple[int, ...]:
        axes, extras = self._axes(x, w), each_axis(output_padding, len(x) - 2)
        if len(extras) != len(axes) or any(not 0 <= e < step for e, step in zip(extras, self.stride, strict=True)):
            raise BadParamError(f"output_padding is {list(extras)}, expected less than the stride {list(self.stride)}")
        sizes = [(size - 1) * step + reach - 2 * pad for size, reach, step, pad in axes]
        return (x[0], w[1] * self.groups, *(size + extra for size, extra in zip(sizes, extras, strict=True)))

    def _axes(self, x: Sequence[int], w: Sequence[int]) -> list[tuple[int, int, int, int]]:
        """Per spatial axis: x's size, the dilated filter's, the stride and the padding."""
        if not 3 <= len(x) == len(w) <= 5:
            raise BadParamError(f"x has shape {list(x)} and w has {list(w)}, expected one rank, from 3 to 5")
        for name, least in (("stride", 1), ("padding", 0), ("dilation", 1)):
            values = getattr(self, name)
            if len(values) != len(x) - 2 or any(value < least for value in values):
                raise BadParamError(f"{name} is {list(values)}, expected {len(x) - 2} number(s) of at least {least}")
        if self.groups < 1:
            raise BadParamError(f"groups is {self.groups}, expected at least 1")
        reaches = [(taps - 1) * gap + 1 for taps, gap in zip(w[2:], self.dilation, strict=True)]
        return list(zip(x[2:], reaches, self.stride, self.padding, strict=True))


def each_axis(value: PerAxis, count: int) -> list[int]:
    """As torch reads it: a number, or a list of one, stands for every axis."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def empty_image(shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Channels-last if `like` is, and otherwise contiguous."""
    is_channels_last = like.stride(1) == 1 and not like.is_contiguous()
    order = (0, *range(2, len(shape)), 1) if is_channels_last else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=dtype or like.dtype, device=like.device)


def fused(operands: Mapping[str, Symbol], geometry: Geometry, activation: str) -> Symbol:
    """activation(conv(x, w) * scale + bias + residual * residual_scale), with whichever operands there are."""
    y = operands["x"].conv(operands["w"], **geometry._asdict())
    if "scale" in operands:
        y = y * operands["scale"]
    if "bias" in operands:
        y = y + operands["bias"]
    if "residual" in operands:
        residual = operands["residual"]
        y = y + (residual * operands["residual_scale"] if "residual_scale" in operands else residual)
    return activation_named(activation).forward(y)


def run_fused(
    operands: Mapping[str, torch.Tensor | None],
    y: torch.Tensor,
    geometry: Geometry,
    activation: str,
    vectorized: Sequence[str] = (),
    reordered: bool = False,
) -> torch.Tensor:
    """Compute `fused` into y. `vectorized` names the NCHW_VECT_C tensors, and `reordered` is said of w."""
    given = {name: tensor for name, tensor in operands.items() if tensor is not None}
    inputs = tensors_of(**given)
    specs = tuple(TensorSpec.of(t, name, name in vectorized, reordered and name == "w") for name, t in given.items())
    steps = (fields.integers(values, "the geometry") for values in geometry[:3])
    options = ("names", tuple(given)), ("geometry", Geometry(*steps, geometry.groups)), ("activation", activation)  # type: ignore[call-arg, arg-type]
    call = Call(_by_position, y.device, specs, options, TensorSpec.of(y, "y", "y" in vectorized))
    return run(call, inputs, y) if len(y) else y


def _by_position(*symbols: Symbol, names: Sequence[str], **options: Any) -> Symbol:
    return fused(dict(zip(names, symbols, strict=True)), **options)
