"""Seeded random layers like those of real networks. A third of them are kept out of the fit, to judge it."""

import math
import random
from typing import Any

import torch

import tridnn.frontend as fe

from ..case import Case, like
from ..layers import Bare, Fused, Layer
from ..products import BatchedProduct, Epilogue, Product

_CHANNELS = (32, 64, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512, 512, 640, 768, 1024, 1280, 2048)
_DEPTHWISE_CHANNELS = (32, 72, 96, 120, 128, 192, 240, 256, 384, 480, 672, 960)
_WIDTHS = (384, 512, 768, 1024, 1280, 1536, 2048, 2304, 3072, 4096, 5120)
_ROWS = (64, 256, 512, 1024, 1536, 2560, 3584, 4096, 6144, 8192, 10240, 12288, 16384, 24576, 49152)
_BATCHED_SIZES = (32, 64, 128, 128, 200, 256, 384, 512, 576, 1024, 1536, 3072)
_EPILOGUES: tuple[Epilogue, ...] = ("", "", "bias, GELU", "bias, fp32 residual")
_KINDS = (
    *("fp16", "product", "int8", "dgrad", "fp16", "product", "x32", "statistics") * 19,
    *("wgrad", "depthwise", "wgrad", "x32", "depthwise", "wgrad", "fp8", "long sum") * 15,
    *("expansion", "large", "expansion", "large wgrad", "large", "depthwise wgrad", "large int8") * 12,
    *("nchw",) * 16,
    *("batched", "batched", "odd nchw", "small", "strided x32") * 15,
    *("int8 depthwise",) * 30,
    *("preactivation", "int8 preactivation", "gated", "int8 gated", "int8 preactivation") * 12,
    *("few waves",) * 60,
)


class _WithStatistics(Bare):
    """A convolution in training, with the sums for the batch norm that follows it."""

    def __init__(self, layer: Layer) -> None:
        super().__init__("statistics", layer)
        self.outputs |= dict.fromkeys(("sums", "squares"), like(1, layer.K, 1, 1, dtype=torch.float32))

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        y = super().in_tridnn(t)["y"]
        return dict(zip(self.outputs, (y, *y.gen_stats()), strict=True))


class _Int8Depthwise(Fused):
    """As in a quantized network, where the activation's result is scaled once more."""

    def __init__(self, group: str, layer: Layer, silu: bool) -> None:
        super().__init__(group, layer, torch.int8)
        self.name, self._silu = layer.name("SiLU" * silu), silu

    def _epilogue(self, y: Any, t: Any) -> Any:
        y = y * t.scale + t.bias
        return (y.silu() if self._silu else y.relu()) * 3.0


class _WithPrologue(Fused):
    """After a batch norm and a ReLU, as in DenseNet, or after a gate for each image, as in EfficientNet."""

    def __init__(self, group: str, layer: Layer, gated: bool) -> None:
        super().__init__(group, layer, torch.float16 if group == "fp16" else torch.int8)
        self.name, self._gated = layer.name("gated" if gated else "preactivation"), gated
        if self.is_int8 or not gated:
            self.weights |= dict.fromkeys(("x_scale", "x_shift"), like(1, layer.C, 1, 1, dtype=torch.float32))
        if gated:
            self.activations["gate"] = like(layer.N, layer.C, 1, 1)

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        x = t.x * t.x_scale + t.x_shift if "x_scale" in self.weights else t.x
        x = x * t.gate if self._gated else x.relu()
        return {"y": self._epilogue(x.to(self.dtype).conv(t.w, **self.layer.geometry), t)}


def _with_prologue(kind: str, draw: random.Random) -> Case:
    """Many channels become fewer, as in a bottleneck."""
    group = draw.choice(("int8", "int8", "x32")) if "int8" in kind else "fp16"
    N, H = draw.choice((4, 16, 64, 64, 128)), draw.choice((8, 10, 12, 16, 20, 24, 32, 48, 64))
    C = 32 * max(1, round(draw.uniform(0.4, 2) * 250 / H))
    if "gated" in kind:
        unit = 32 if group == "x32" else 16
        layer = Layer(N, C, H, unit * math.ceil(C / draw.choice((3, 4, 6)) / unit), 1, residual=draw.random() < 0.6)
    else:
        layer = Layer(N, C, H, draw.choice((64, 128, 128, 192, 256)), draw.choice((1, 1, 1, 3)))
    return _WithPrologue(group, layer, gated="gated" in kind)


def _backbone(kind: str, draw: random.Random) -> Case:
    """A layer of a backbone at a large batch, where the channels grow as the image shrinks."""
    N, H = draw.choice((64, 128, 256)), draw.choice((8, 10, 12, 16, 20, 24, 32, 40, 48, 64))
    C = 64 * max(1, round(draw.uniform(0.6, 1.6) * 56 / H))
    if kind == "expansion":
        layer = Layer(N, C, H, draw.choice((2, 3, 4)) * C, 1, residual=draw.random() < 0.7)
        return Fused("fp16", layer, torch.float16)
    if kind == "depthwise wgrad":
        return Bare("depthwise", Layer(N, 3 * C // 2, H, 3 * C // 2, draw.choice((3, 3, 5, 7)), groups=3 * C // 2), "w")
    layer = Layer(N, C, H, draw.choice((1, 1, 2)) * C, 3, draw.choice((1, 1, 2)))
    if kind == "nchw":
        return Fused(kind, layer._replace(N=N // 2, nchw=True, residual=draw.random() < 0.5), torch.float16)
    if kind == "strided x32":
        return Fused("x32", layer._replace(stride=2), torch.int8)
    if kind == "large wgrad":
        return Bare("wgrad", layer, "w")
    return Fused("fp16", layer, torch.float16) if kind == "large" else Fused("int8", layer, torch.int8)


def _drawn(kind: str, draw: random.Random) -> Case:
    """Its batch is the largest of a bucket, which is the one that estimates are for."""
    if kind == "product":
        M, (K, N) = draw.choice(_ROWS), draw.choices(_WIDTHS, k=2)
        return Product(M, K, N, epilogue=draw.choice(_EPILOGUES))
    if kind == "few waves":
        M, (K, N) = 2 ** draw.randint(6, 10) * draw.randint(5, 8), draw.choices(_WIDTHS[:-1], k=2)
        return Product(M, K, N, epilogue=draw.choice(_EPILOGUES))
    if kind == "long sum":
        return Product(draw.choice((16, 64, 128, 256, 512, 1024)), 2 * draw.choice(_WIDTHS[4:]), draw.choice(_WIDTHS))
    if kind == "batched":
        B, (M, K, N) = draw.choice((4, 16, 64, 128, 256)), draw.choices(_BATCHED_SIZES, k=3)
        return BatchedProduct(B, M, K, N, transposed=draw.random() < 0.5)
    if kind == "odd nchw":
        C, H = draw.choice((64, 96, 160, 192, 256)), draw.choice((14, 18, 22, 26, 30, 36, 44, 56))
        layer = Layer(draw.choice((16, 64, 128)), C, H, C, 3, nchw=True, residual=draw.random() < 0.6)
        return Fused("nchw", layer, torch.float16)
    if kind == "small":
        N, H, (C, K) = draw.choice((4, 16, 64)), draw.choice((5, 6, 8, 10)), draw.choices(_CHANNELS[4:], k=2)
        return Fused("fp16", Layer(N, C, H, K, 1, residual=draw.random() < 0.5), torch.float16)
    if kind == "int8 depthwise":
        N, H = draw.choice((4, 16, 64, 64, 128)), draw.choice((8, 10, 12, 16, 20, 24, 32, 48, 64, 96))
        C = 16 * max(2, round(draw.uniform(0.4, 2) * 400 / H))
        layer = Layer(N, C, H, C, draw.choice((3, 3, 3, 5, 5, 7)), draw.choice((1, 1, 2)), groups=C)
        return _Int8Depthwise("int8" if C % 32 else draw.choice(("int8", "x32")), layer, silu=draw.random() < 0.6)
    if kind.endswith(("preactivation", "gated")):
        return _with_prologue(kind, draw)
    if kind == "fp8":
        return Product(draw.choice(_ROWS), draw.choice(_WIDTHS), draw.choice(_WIDTHS), torch.float8_e4m3fn)
    if kind in ("expansion", "large", "large wgrad", "large int8", "depthwise wgrad", "nchw", "strided x32"):
        return _backbone(kind, draw)
    N, H = draw.choice((1, 4, 16, 16, 64, 64, 128, 256)), draw.choice((7, 8, 14, 16, 20, 28, 32, 40, 56, 64, 80, 112))
    C, K = draw.choices(_CHANNELS, k=2)
    R, stride = draw.choice(((1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2)))
    layer = Layer(N, C, H, K, R, stride)
    if kind == "statistics":
        return _WithStatistics(layer)
    if kind in ("dgrad", "wgrad"):
        return Bare(kind, layer, "x" if kind == "dgrad" else "w")
    if kind == "depthwise":
        R, stride = draw.choice(((3, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)))
        C = draw.choice(_DEPTHWISE_CHANNELS)
        return Bare(kind, Layer(N, C, H, C, R, stride, groups=C), draw.choice("yyxw"))
    return Fused(kind, layer._replace(residual=draw.random() < 0.3), torch.float16 if kind == "fp16" else torch.int8)


def cases() -> dict[str, Case]:
    """By title. Each needs from half a microsecond to 150 at the least."""
    draw, found = random.Random(0), dict[str, Case]()
    while len(found) < len(_KINDS):
        case = _drawn(_KINDS[len(found)], draw)
        if 0.5 < case.floor < 150:
            found[f"{case.group}: {case.name}"] = case
    return found


def is_held_out(position: int) -> bool:
    return position % 3 == 2
