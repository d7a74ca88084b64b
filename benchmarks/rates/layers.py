"""Seeded random layers like those of real networks. A third of them are kept out of the fit, to judge it."""

import random
from typing import Any

import torch

import tridnn.frontend as fe

from ..case import Case, like
from ..layers import Bare, Fused, Layer
from ..products import Epilogue, Product

_COUNT = 150
_CHANNELS = (32, 64, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512, 512, 640, 768, 1024, 1280, 2048)
_WIDTHS = (384, 512, 768, 1024, 1280, 1536, 2048, 2304, 3072, 4096, 5120)
_ROWS = (64, 256, 512, 1024, 1536, 2560, 3584, 4096, 6144, 8192, 10240, 12288, 16384, 24576, 49152)
_EPILOGUES: tuple[Epilogue, ...] = ("", "", "bias, GELU", "bias, fp32 residual")
_KINDS = ("fp16", "product", "int8", "dgrad", "fp16", "product", "x32", "statistics")


class _WithStatistics(Bare):
    """A convolution in training, with the sums for the batch norm that follows it."""

    def __init__(self, layer: Layer) -> None:
        super().__init__("statistics", layer)
        self.outputs |= dict.fromkeys(("sums", "squares"), like(1, layer.K, 1, 1, dtype=torch.float32))

    def in_tridnn(self, t: Any) -> dict[str, fe.Symbol]:
        y = super().in_tridnn(t)["y"]
        return dict(zip(self.outputs, (y, *y.gen_stats()), strict=True))


def _drawn(kind: str, draw: random.Random) -> Case:
    """Its batch is the largest of a bucket, which is the one that estimates are for."""
    if kind == "product":
        M, (K, N) = draw.choice(_ROWS), draw.choices(_WIDTHS, k=2)
        return Product(M, K, N, epilogue=draw.choice(_EPILOGUES))
    N, H = draw.choice((1, 4, 16, 16, 64, 64, 128, 256)), draw.choice((7, 8, 14, 16, 20, 28, 32, 40, 56, 64, 80, 112))
    C, K = draw.choices(_CHANNELS, k=2)
    R, stride = draw.choice(((1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2)))
    layer = Layer(N, C, H, K, R, stride)
    if kind == "statistics":
        return _WithStatistics(layer)
    if kind == "dgrad":
        return Bare(kind, layer, "x")
    return Fused(kind, layer._replace(residual=draw.random() < 0.3), torch.float16 if kind == "fp16" else torch.int8)


def cases() -> dict[str, Case]:
    """By title. Each needs from half a microsecond to 150 at the least."""
    draw, found = random.Random(0), dict[str, Case]()
    while len(found) < _COUNT:
        case = _drawn(_KINDS[len(found) % len(_KINDS)], draw)
        if 0.5 < case.floor < 150:
            found[f"{case.group}: {case.name}"] = case
    return found


def is_held_out(position: int) -> bool:
    return position % 3 == 2
