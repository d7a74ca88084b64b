"""Convolution layers: fused with their usual epilogue, or bare in any of the three directions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn import grad

import tridnn.frontend as fe

from .case import Case, Label, Stage, Tensors, like, products_of


class Layer(NamedTuple):
    """With "same" padding. The image is square unless W is given."""

    N: int
    C: int
    H: int
    K: int
    R: int
    stride: int = 1
    residual: bool = False
    groups: int = 1
    dilation: int = 1
    W: int | None = None
    nchw: bool = False

    def name(self, *notes: str) -> str:
        """The sizes, the marks and any of these notes that are not empty, in one line."""
        sizes = (self.N, self.C, f"{self.H}x{self.W}" if self.W else self.H, self.K, self.R, self.stride)
        return ", ".join([*map(str, sizes), *self._marks, *filter(None, notes)])

    def label(self, *notes: str) -> Label:
        """The same as `name`, in columns."""
        note = ", ".join([*self._marks, *filter(None, notes)])
        return Label(self.N, self.C, f"{self.H}x{self.W or self.H}", self.K, f"{self.R}x{self.R}", self.stride, note)

    @property
    def _marks(self) -> list[str]:
        marks = {
            "residual": self.residual,
            "depthwise" if self.groups == self.C else f"{self.groups} groups": self.groups > 1,
            f"dilation {self.dilation}": self.dilation > 1,
            "NCHW": self.nchw,
        }
        return [mark for mark, holds in marks.items() if holds]

    @property
    def geometry(self) -> dict[str, Any]:
        steps = {"stride": self.stride, "padding": self.R // 2 * self.dilation, "dilation": self.dilation}
        return {name: [step, step] for name, step in steps.items()}

    def tensors(self, dtype: torch.dtype) -> Sequence[torch.Tensor]:
        """x, w and y."""
        sizes = self.H, self.W or self.H
        x, w = (self.N, self.C, *sizes), (self.K, self.C // self.groups, self.R, self.R)
        y = (self.N, self.K, *(-(-size // self.stride) for size in sizes))
        return [like(*shape, dtype=dtype, channels_last=not self.nchw) for shape in (x, w, y)]


class Fused(Case):
    """Convolution, the residual add where marked, bias and ReLU. Int8 also scales each channel."""

    def __init__(self, group: str, layer: Layer, dtype: torch.dtype) -> None:
        self.group, self.layer, self.is_int8 = group, layer, dtype == torch.int8
        note = "int8" if self.is_int8 and group not in ("int8", "x32") else ""
        self.name, self.label = layer.name(note), layer.label(note)
        x, w, y = layer.tensors(dtype)
        self.activations, self.outputs = {"x": x} | ({"z": y} if layer.residual else {}), {"y": y}
        per_channel = like(1, layer.K, 1, 1, dtype=torch.float32 if self.is_int8 else dtype)
        self.weights = {"w": w, "bias": per_channel} | ({"scale": per_channel} if self.is_int8 else {})
        self.products = products_of(y, w)
        self.alpha = 2.0 ** -round(math.log2(80 * math.sqrt(w[0].numel())))

    def sample(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The channels' scales are equal, so that cuDNN's calls with a single scale reach the same result."""
        return torch.full_like(tensor, self.alpha, device="cuda") if name == "scale" else super().sample(name, tensor)

    def _epilogue(self, y: Any, t: Any) -> Any:
        y = y * t.scale if self.is_int8 else y
        return ((y + t.z if self.layer.residual else y) + t.bias).relu()

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        return {"y": self._epilogue(t.x.conv(t.w, **self.layer.geometry), t)}

    def in_torch(self, t: Any) -> Tensors:
        return {"y": self._epilogue(F.conv2d(t.x, t.w, **self.layer.geometry), t)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def whole(one_scale: bool, g: Any, t: Any) -> dict[str, Any]:
            y = g.conv_fprop(t.x, t.w, **self.layer.geometry, **t.summing)
            y = g.mul(y, t.first_of("scale") if one_scale else t.scale) if self.is_int8 else y
            return {"y": g.relu(g.add(g.add(y, t.z) if self.layer.residual else y, t.bias))}

        return [[functools.partial(whole, one_scale)] for one_scale in (False, True)[: 1 + self.is_int8]]

    def torch_calls(self) -> dict[str, Callable[[Any], Tensors]]:
        def fused(t: Any) -> Tensors:
            rest: Any = (t.bias.flatten(), *self.layer.geometry.values(), 1)
            if self.layer.residual:
                return {"y": torch.cudnn_convolution_add_relu(t.x, t.w, t.z, 1, *rest)}
            return {"y": torch.cudnn_convolution_relu(t.x, t.w, *rest)}

        return {} if self.is_int8 else {"torch, cudnn.benchmark": fused}


class Bare(Case):
    """`result` is "y", or "x" or "w" for that gradient."""

    def __init__(self, group: str, layer: Layer, result: str = "y", kind: str = "") -> None:
        self.group, self.layer, self.result, self.tf32 = group, layer, result, kind == "TF32"
        self.name = layer.name(kind, {"y": "", "x": "data gradient", "w": "filter gradient"}[result])
        self.label = layer.label(kind, {"y": "", "x": "dgrad", "w": "wgrad"}[result])
        given = dict(zip("xwy", layer.tensors(torch.float32 if kind else torch.float16), strict=True))
        self.products, self.outputs = products_of(given["y"], given["w"]), {result: given.pop(result)}
        self.weights = {"w": given.pop("w")} if "w" in given else {}
        self.activations, self.shape = given, list(self.outputs[result].shape)

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        if self.result == "x":
            return {"x": t.y.conv_backward_data(t.w, self.shape, **self.layer.geometry)}
        if self.result == "w":
            return {"w": t.y.conv_backward_filter(t.x, self.shape, **self.layer.geometry)}
        return {"y": t.x.conv(t.w, **self.layer.geometry)}

    def in_torch(self, t: Any) -> Tensors:
        options: Any = self.layer.geometry | {"groups": self.layer.groups}
        if self.result == "y":
            return {"y": F.conv2d(t.x, t.w, **options)}
        if self.result == "w":
            return {"w": grad.conv2d_weight(t.x, self.shape, t.y, **options)}
        return {"x": grad.conv2d_input(self.shape, t.w, t.y, **options)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def whole(g: Any, t: Any) -> dict[str, Any]:
            if self.result == "x":
                return {"x": g.conv_dgrad(loss=t.y, filter=t.w, **self.layer.geometry)}
            if self.result == "w":
                return {"w": g.conv_wgrad(image=t.x, loss=t.y, **self.layer.geometry)}
            return {"y": g.conv_fprop(t.x, t.w, **self.layer.geometry)}

        return [[whole]]

    def torch_calls(self) -> dict[str, Callable[[Any], Tensors]]:
        def backward(t: Any) -> Tensors:
            """As autograd calls it. `torch.nn.grad` passes a placeholder, whose layout costs a copy."""
            options = (*self.layer.geometry.values(), False, [0, 0], self.layer.groups)
            wanted = [self.result == name for name in "xwb"]
            found = torch.ops.aten.convolution_backward(t.y, t.x, t.w, None, *options, wanted)
            return {self.result: found["xw".index(self.result)]}

        return {"torch, cudnn.benchmark": self.in_torch if self.result == "y" else backward}
