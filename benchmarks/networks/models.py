"""Small models of three families that no model library ships: a U-Net, a detector and a diffusion decoder."""

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _block(inputs: int, outputs: int, taps: int = 3, stride: int = 1, act: type[nn.Module] = nn.SiLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


def _relu_pair(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_block(inputs, outputs, act=nn.ReLU), _block(outputs, outputs, act=nn.ReLU))


class UNet(nn.Module):
    """Max pooling on the way down, and bilinear interpolation with concatenated skips on the way up."""

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_relu_pair(narrow, wide) for narrow, wide in pairwise((3, *widths)))
        self.up = nn.ModuleList(_relu_pair(wide + narrow, narrow) for wide, narrow in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, stage in enumerate(self.down):
            x = stage(functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for stage, skip in zip(self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([functional.interpolate(x, scale_factor=2.0, mode="bilinear"), skip], 1))
        return self.head(x)


class CrossStage(nn.Module):
    """Half the channels pass through residual blocks, and every block's result is concatenated."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _block(inputs, outputs, 1), _block((2 + blocks) * half, outputs, 1)
        self.inner = nn.ModuleList(nn.Sequential(_block(half, half), _block(half, half)) for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for inner in self.inner:
            parts.append(parts[-1] + inner(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """A one-stage detector in YOLO's manner: a backbone, a pooling pyramid, a top-down neck and three heads."""

    def __init__(self) -> None:
        super().__init__()
        down = functools.partial(_block, stride=2)
        self.p3 = nn.Sequential(
            down(3, 32), down(32, 64), CrossStage(64, 64, 1), down(64, 128), CrossStage(128, 128, 2)
        )
        self.p4 = nn.Sequential(down(128, 256), CrossStage(256, 256, 2))
        self.p5 = nn.Sequential(down(256, 512), CrossStage(512, 512, 1), _block(512, 256, 1))
        self.mix, self.n4, self.n3 = _block(1024, 512, 1), CrossStage(768, 256, 1), CrossStage(384, 128, 1)
        self.heads = nn.ModuleList(nn.Sequential(_block(C, 128), nn.Conv2d(128, 84, 1)) for C in (128, 256, 512))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.p3(x)
        middle = self.p4(fine)
        pools = [self.p5(middle)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.mix(torch.cat(pools, 1))
        middle = self.n4(torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.n3(torch.cat([functional.interpolate(middle, scale_factor=2.0), fine], 1))
        levels = zip(self.heads, (fine, middle, coarse), strict=True)
        return torch.cat([head(level).flatten(2) for head, level in levels], 2)


def _normed_conv(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


def _upsampling(channels: int) -> list[nn.Module]:
    return [nn.Upsample(scale_factor=2.0), nn.Conv2d(channels, channels, 3, padding=1)]


class Residual(nn.Module):
    """Two convolutions, each behind a group norm and SiLU, added to the input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed_conv(inputs, outputs), *_normed_conv(outputs, outputs))
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


class PixelAttention(nn.Module):
    """One head of self-attention over an image's pixels, added to the input."""

    def __init__(self, C: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.GroupNorm(32, C), nn.Linear(C, 3 * C), nn.Linear(C, C)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x).flatten(2).transpose(1, 2)).unsqueeze(1).chunk(3, -1)
        attended = functional.scaled_dot_product_attention(query, key, value).squeeze(1)
        return x + self.out(attended).transpose(1, 2).reshape(x.shape)


def diffusion_decoder() -> nn.Module:
    """A latent diffusion model's decoder, from four channels to an image eight times as high and wide."""
    layers = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512), PixelAttention(512), Residual(512, 512)]
    layers += [*_upsampling(512), Residual(512, 512)]
    layers += [*_upsampling(512), Residual(512, 256), Residual(256, 256)]
    layers += [*_upsampling(256), Residual(256, 128), Residual(128, 128)]
    return nn.Sequential(*layers, *_normed_conv(128, 3))
