"""Fusions beyond bias and ReLU. cuDNN gets each whole, and also split in the places where it may have to be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import tridnn.frontend as fe

from .case import Case, Label, Stage, Tensors, like, products_of

_IMAGE, _FILTER, _PER_CHANNEL = (128, 128, 28, 28), (128, 128, 3, 3), (1, 128, 1, 1)
_SIZES = Label(128, 128, "28x28", 128, "3x3", 1)
_SAME: dict[str, Any] = {"padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}
_PIXELS = [0, 2, 3]


def _wide(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Fusion(Case):
    group, compiles = "fusions", True
    products = products_of(like(*_IMAGE), like(*_FILTER))

    def torch_calls(self) -> dict[str, Callable[[Any], Tensors]]:
        return {}


class Statistics(Fusion):
    name = "scale, shift, ReLU, convolution, GEN_STATS"
    label = _SIZES._replace(note=name)

    def __init__(self) -> None:
        self.activations = {"x": like(*_IMAGE)}
        self.weights = {"w": like(*_FILTER), "scale": like(*_PER_CHANNEL), "shift": like(*_PER_CHANNEL)}
        total = like(*_PER_CHANNEL, dtype=torch.float32)
        self.outputs = {"y": like(*_IMAGE), "sums": total, "squares": total}

    def temporaries(self) -> Tensors:
        return {"active": like(*_IMAGE)}

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        y = (t.x * t.scale + t.shift).relu().conv(t.w, **_SAME)
        return dict(zip(self.outputs, (y, *y.gen_stats()), strict=True))

    def in_torch(self, t: Any) -> Tensors:
        y = F.conv2d((t.x * t.scale + t.shift).relu(), t.w, **_SAME)
        return {"y": y, "sums": _wide(y).sum(_PIXELS, True), "squares": _wide(y).square().sum(_PIXELS, True)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def before(g: Any, t: Any) -> dict[str, Any]:
            return {"active": g.relu(g.add(g.mul(t.x, t.scale), t.shift))}

        def rest(g: Any, t: Any, active: Any = None) -> dict[str, Any]:
            y = g.conv_fprop(active or t.active, t.w, **_SAME)
            return dict(zip(self.outputs, (y, *g.genstats(y)), strict=True))

        return [[lambda g, t: rest(g, t, before(g, t)["active"].set_data_type(torch.float16))], [before, rest]]


class ReluBackward(Fusion):
    name = "data gradient, RELU_BWD, bias sum"
    label = _SIZES._replace(note="dgrad, RELU_BWD, bias sum")

    def __init__(self) -> None:
        self.activations, self.weights = {"dy": like(*_IMAGE), "x": like(*_IMAGE)}, {"w": like(*_FILTER)}
        self.outputs = {"dx": like(*_IMAGE), "db": like(*_PER_CHANNEL, dtype=torch.float32)}

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        dx = t.x.relu_backward(t.dy.conv_backward_data(t.w, _IMAGE, **_SAME))
        return {"dx": dx, "db": dx.sum(_PIXELS)}

    def in_torch(self, t: Any) -> Tensors:
        dx = torch.where(t.x > 0, F.conv_transpose2d(t.dy, t.w, **_SAME), 0)
        return {"dx": dx, "db": _wide(dx).sum(_PIXELS, True)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def masked(g: Any, t: Any) -> dict[str, Any]:
            gradient = t.shaped(g.conv_dgrad(loss=t.dy, filter=t.w, **_SAME), "dx")
            return {"dx": g.relu_backward(loss=gradient, input=t.x)}

        def summed(g: Any, t: Any, dx: Any = None) -> dict[str, Any]:
            return {"db": g.reduction(dx or t.dx, mode=t.reductions.ADD)}

        return [[lambda g, t: (first := masked(g, t)) | summed(g, t, first["dx"])], [masked, summed]]


class Residual(Fusion):
    name = "NCHW convolution, bias, SiLU, residual add"
    label = _SIZES._replace(note=name)

    def __init__(self) -> None:
        image = like(*_IMAGE, channels_last=False)
        self.activations, self.outputs = {"x": image, "z": image}, {"y": image}
        self.weights = {"w": like(*_FILTER, channels_last=False), "bias": like(*_PER_CHANNEL, channels_last=False)}

    def temporaries(self) -> Tensors:
        return {"sums": self.outputs["y"]}

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        return {"y": (t.x.conv(t.w, **_SAME) + t.bias).silu() + t.z}

    def in_torch(self, t: Any) -> Tensors:
        return {"y": F.silu(F.conv2d(t.x, t.w, **_SAME) + t.bias) + t.z}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def product(g: Any, t: Any) -> dict[str, Any]:
            return {"sums": g.conv_fprop(t.x, t.w, **_SAME)}

        def rest(g: Any, t: Any, sums: Any = None) -> dict[str, Any]:
            return {"y": g.add(g.swish(g.add(sums or t.sums, t.bias), swish_beta=1.0), t.z)}

        return [[lambda g, t: rest(g, t, product(g, t)["sums"])], [product, rest]]


class Fp8(Fusion):
    name = "FP8 convolution, two descales, scale, AMAX"
    label = _SIZES._replace(note=name)

    def __init__(self) -> None:
        image, number = like(*_IMAGE, dtype=torch.float8_e4m3fn), like(1, 1, 1, 1, dtype=torch.float32)
        self.activations, self.outputs = {"x": image}, {"y": image, "amax": number}
        self.weights = {"w": like(*_FILTER, dtype=image.dtype), "x_scale": number, "w_scale": number, "scale": number}

    def sample(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return torch.full_like(tensor, 0.75, device="cuda") if "scale" in name else super().sample(name, tensor)

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        y = t.x.conv(t.w, **_SAME) * t.x_scale * t.w_scale
        return {"y": y * t.scale, "amax": y.abs_max()}

    def in_torch(self, t: Any) -> Tensors:
        is_exact = t.x.dtype == torch.float64
        x, w = (t.x, t.w) if is_exact else (t.x.half(), t.w.half())
        y = _wide(F.conv2d(x, w, **_SAME)) * t.x_scale * t.w_scale
        return {"y": (y * t.scale).to(t.x.dtype), "amax": y.abs().amax()}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def whole(g: Any, t: Any) -> dict[str, Any]:
            y = g.mul(g.mul(g.conv_fprop(t.x, t.w, **_SAME), t.x_scale), t.w_scale)
            return {"y": g.mul(y, t.scale), "amax": g.reduction(y, mode=t.reductions.AMAX)}

        return [[whole]]


class Volume(Fusion):
    name = "3x3x3 convolution, bias, leaky ReLU"
    label = Label(4, 64, "32x64x64", 64, "3x3x3", 1, "3-D convolution, bias, leaky ReLU")

    def __init__(self) -> None:
        volume = like(4, 64, 32, 64, 64)
        self.activations, self.outputs = {"x": volume}, {"y": volume}
        self.weights = {"w": like(64, 64, 3, 3, 3), "bias": like(1, 64, 1, 1, 1)}
        self.products = products_of(volume, self.weights["w"])

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        return {"y": (t.x.conv(t.w, padding=1) + t.bias).leaky_relu(0.1)}

    def in_torch(self, t: Any) -> Tensors:
        return {"y": F.leaky_relu(F.conv3d(t.x, t.w, padding=1) + t.bias, 0.1)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def whole(g: Any, t: Any) -> dict[str, Any]:
            y = g.conv_fprop(t.x, t.w, padding=[1] * 3, stride=[1] * 3, dilation=[1] * 3)
            return {"y": g.leaky_relu(g.add(y, t.bias), negative_slope=0.1)}

        return [[whole]]


class Gelu(Fusion):
    name = "matmul, bias, GELU, pre-activation stored"
    label = Label(note="matmul of 4096x1024 by 1024x4096, bias, GELU, pre-activation stored")
    products = 4096 * 1024 * 4096

    def __init__(self) -> None:
        a, b, c, bias = (
            like(1, *shape, channels_last=False) for shape in ((4096, 1024), (1024, 4096), (4096, 4096), (1, 4096))
        )
        self.activations, self.weights, self.outputs = {"a": a}, {"b": b, "bias": bias}, {"before": c, "y": c}

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        return {"before": (before := t.a @ t.b + t.bias), "y": before.gelu()}

    def in_torch(self, t: Any) -> Tensors:
        return {"before": (before := torch.addmm(t.bias.flatten(), t.a[0], t.b[0])[None]), "y": F.gelu(before)}

    def in_cudnn(self) -> Sequence[Sequence[Stage]]:
        def product(g: Any, t: Any) -> dict[str, Any]:
            return {"before": g.add(g.matmul(t.a, t.b), t.bias)}

        def rest(g: Any, t: Any, before: Any = None) -> dict[str, Any]:
            return {"y": g.gelu(before or t.before)}

        return [[lambda g, t: (first := product(g, t)) | rest(g, t, first["before"])], [product, rest]]


FUSIONS = (Statistics, ReluBackward, Residual, Fp8, Volume, Gelu)
