"""The layers that are measured, their data, and the right answers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

BUFFER_SETS = 4

Run = Callable[[int], torch.Tensor]
"""Runs on the buffer set that a call's number selects, and returns the output."""


class Layer(NamedTuple):
    """A square convolution with "same" padding, the residual add where marked, bias and ReLU."""

    N: int
    C: int
    H: int
    K: int
    R: int
    stride: int = 1
    residual: bool = False

    def __str__(self) -> str:
        return ", ".join(map(str, self[:6])) + ", residual" * self.residual


CORE_LAYERS = (
    Layer(128, 64, 56, 64, 3),
    Layer(128, 128, 28, 128, 3),
    Layer(128, 256, 14, 256, 3),
    Layer(128, 512, 7, 512, 3),
    Layer(128, 256, 28, 256, 3, stride=2),
    Layer(128, 64, 56, 256, 1, residual=True),
    Layer(128, 1024, 14, 256, 1),
    Layer(128, 256, 14, 1024, 1, residual=True),
    Layer(1, 256, 14, 256, 3),
    Layer(4, 256, 128, 256, 3),
)


class Case:
    """Random channels-last data for a layer. Int8 also scales each channel, and has a float32 bias."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        N, C, H, K, R, stride, residual = layer
        self.layer, self.dtype, self.is_int8 = layer, dtype, dtype == torch.int8
        y_shape = (N, K, -(-H // stride), -(-H // stride))
        self.xs = [self._random(N, C, H, H) for _ in range(BUFFER_SETS)]
        self.ys = [self._random(*y_shape) for _ in range(BUFFER_SETS)]
        self.zs = [self._random(*y_shape) for _ in range(BUFFER_SETS * residual)]
        self.w = self._random(K, C, R, R)
        self.bias = torch.randn(1, K, 1, 1, device="cuda", dtype=torch.float32 if self.is_int8 else dtype)
        # The channels' scales are equal, so that cuDNN's calls with a single scale reach the same result.
        self.alpha = 2.0 ** -round(math.log2(80 * math.sqrt(C * R * R))) if self.is_int8 else 1.0
        self.scale = torch.full((1, K, 1, 1), self.alpha, device="cuda")
        exact = F.conv2d(self.xs[0].double(), self.w.double(), None, stride, R // 2) * self.alpha + self.bias
        exact = (exact + self.zs[0] if residual else exact).relu()
        self.expected = (exact.round().clamp(max=127) if self.is_int8 else exact).float()

    def is_right(self, run: Run) -> bool:
        run(0).fill_(55)
        y = run(0)
        y = y.movedim(-1, 2).flatten(1, 2) if y.ndim == 5 else y
        tolerance = 1e-3 if self.is_int8 else torch.finfo(self.dtype).eps
        return bool((y.float() - self.expected).norm() <= tolerance * self.expected.norm())

    def _random(self, N: int, C: int, H: int, W: int) -> torch.Tensor:
        if self.is_int8:
            return torch.randint(-100, 100, (N, H, W, C), dtype=self.dtype, device="cuda").permute(0, 3, 1, 2)
        return torch.randn(N, H, W, C, dtype=self.dtype, device="cuda").permute(0, 3, 1, 2)
