"""The two gradients of a convolution. Each has one algorithm."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.convolution.descriptor import Window
from ..core.arrays import Array
from ..core.workspace import Workspace
from ..planning.graph import OperationGraph
from ..symbolic.geometry import paddings, per_axis
from ..symbolic.symbol import Symbol
from .call import Call, TensorSpec, blending, frozen, run, shared, tensors_of
from .forward import Geometry, check_keywords, convolution_forward_output_dim, empty_result


def convolution_backward_data(
    dy: Array,
    w: Array,
    dx: Array | Sequence[int] | None = None,
    algo: None = None,
    alpha: float = 1,
    beta: float = 0,
    *,
    tune: bool = False,
    workspace: Array | Workspace | None = None,
    **geometry: Unpack[Geometry],
) -> torch.Tensor:
    """dx = alpha * gradient + beta * dx. `dx` is the output or its shape, and by default the smallest that fits."""
    inputs = tensors_of(dy=dy, w=w)
    out, shape = _output(dx, "dx", algo, geometry)
    if shape is None:
        windows = _windows(inputs[0].shape, inputs[1].shape, geometry)
        sizes = ((w.size - 1) * w.stride + w.reach - w.pre_padding - w.post_padding for w in windows)
        shape = (len(inputs[0]), inputs[1].shape[1] * _groups(geometry, 1), *sizes)
    is_empty = inputs[0].shape[:1] == shape[:1] == (0,)
    call = _call(_data, inputs, out, {**geometry, "x_shape": (1, *shape[1:]) if is_empty else shape}, alpha, beta)
    if is_empty:
        return empty_result(call, out)
    return run(call, inputs, out, (OperationGraph.plan, (tune,)), alpha, beta, workspace)


def convolution_backward_filter(
    x: Array,
    dy: Array,
    dw: Array | Sequence[int] | None = None,
    algo: None = None,
    alpha: float = 1,
    beta: float = 0,
    *,
    tune: bool = False,
    workspace: Array | Workspace | None = None,
    **geometry: Unpack[Geometry],
) -> torch.Tensor:
    """dw = alpha * gradient + beta * dw. `dw` is the output or its shape, which can be left out if only one fits."""
    inputs = tensors_of(x=x, dy=dy)
    out, shape = _output(dw, "dw", algo, geometry)
    images, gradients = inputs
    if shape is None:
        windows = _windows(images.shape, gradients.shape, geometry)
        taps = [_only_filter_size(window._replace(taps=1), window.taps) for window in windows]
        shape = (gradients.shape[1], images.shape[1] // _groups(geometry, 1), *taps)
    if images.shape[:1] == gradients.shape[:1] == (0,):  # the sum over no images is that over one of zeros
        convolution_forward_output_dim(images.shape, shape, **geometry)
        inputs = [tensor.new_zeros(1, *tensor.shape[1:]) for tensor in inputs]
    call = _call(_filter, inputs, out, {**geometry, "w_shape": shape}, alpha, beta)
    return run(call, inputs, out, (OperationGraph.plan, (tune,)), alpha, beta, workspace)


def _data(dy: Symbol, w: Symbol, x_shape: Sequence[int], groups: int | None = None, **geometry: Any) -> Symbol:
    """The data gradient's symbol, once the forward convolution's shapes and groups are checked."""
    convolution_forward_output_dim(x_shape, w.shape, groups=groups, **geometry)
    return dy.conv_backward_data(w, x_shape, **geometry)


def _filter(x: Symbol, dy: Symbol, w_shape: Sequence[int], groups: int | None = None, **geometry: Any) -> Symbol:
    """The filter gradient's symbol, once the forward convolution's shapes and groups are checked."""
    convolution_forward_output_dim(x.shape, w_shape, groups=groups, **geometry)
    return dy.conv_backward_filter(x, w_shape, **geometry)


def _call(
    function: Any, inputs: list[torch.Tensor], out: torch.Tensor | None, options: Any, alpha: float, beta: float
) -> Call:
    specs = tuple(TensorSpec.of(tensor, "an input") for tensor in inputs)
    output = None if out is None else TensorSpec.of(out, "the output")
    return Call(function, inputs[0].device, specs, frozen(options), output, *blending(alpha, beta, out, "an output"))


def _output(
    given: object, name: str, algo: None, geometry: Geometry
) -> tuple[torch.Tensor | None, tuple[int, ...] | None]:
    """The output tensor and its shape, from an argument that is either of them or None."""
    check_keywords(geometry, Geometry)
    if algo is not None:
        raise NotSupportedError(f"algo is {algo!r}, expected None: the gradients have one algorithm each")
    if not hasattr(given, "__dlpack__"):
        return None, None if given is None else fields.integers(given, f"the shape of {name}", least=0)
    out = shared(given, name, written=True)
    return out, tuple(out.shape)


def _groups(geometry: Geometry, default: int) -> int:
    return default if geometry.get("groups") is None else fields.integer(geometry["groups"], "groups", least=1)


def _windows(first: Sequence[int], second: Sequence[int], geometry: Geometry) -> list[Window]:
    """The geometry along each axis, with the two shapes' extents in the places of the size and the taps."""
    if len(first) != len(second) or len(first) < 3:
        raise BadParamError(f"the inputs have shapes {list(first)} and {list(second)}, expected one rank of 3 or more")
    padding = geometry.get("padding", 0)
    if isinstance(padding, str) and padding == "same":
        raise BadParamError("padding is 'same', which depends on the result's shape; give that shape")
    strides, dilations = (per_axis(geometry.get(n, 1), len(first) - 2, n, least=1) for n in ("stride", "dilation"))  # type: ignore[arg-type]
    axes = (first[2:], second[2:], strides, dilations, *paddings(padding, [Window()] * len(strides)))
    return [Window(*axis) for axis in zip(*axes, strict=True)]


def _only_filter_size(window: Window, outputs: int) -> int:
    """The one filter size that gives this many outputs along an axis. Raises if there are none or several."""
    largest = (window.padded_size - (outputs - 1) * window.stride - 1) // window.dilation + 1
    fitting = [taps for taps in (largest, largest - 1) if taps > 0 and window._replace(taps=taps).outputs == outputs]
    if len(fitting) != 1:
        how_many = "several filter sizes give" if fitting else "no filter size gives"
        raise BadParamError(f"{how_many} {outputs} outputs from {window.size} inputs; pass dw or its shape")
    return fitting[0]
