"""All the cases, by group."""

from collections.abc import Sequence

import torch

from .case import Case
from .fusions import FUSIONS
from .layers import Bare, Fused, Layer
from .products import BatchedProduct, Product

GROUPS = {
    "fp16": "fp16 core layers",
    "bf16": "bf16 core layers, against tridnn's tuned fp16",
    "int8": "int8 core layers",
    "x32": "int8x32 core layers, against cuDNN's NHWC int8",
    "gradients": "Gradients",
    "narrow": "Narrow layers",
    "other": "Other layers",
    "fusions": "Fusions",
    "odd": "Odd sizes",
    "hard": "Hard layers from other networks",
    "matmul": "Matmul, against cuBLAS",
    "batched": "Batched matmul, against cuBLAS",
}

_CORE = (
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
_CORE_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "x32": torch.int8}
_NARROW = (
    Layer(128, 3, 224, 64, 7, stride=2),
    Layer(128, 144, 56, 144, 3, groups=144),
    Layer(128, 192, 28, 192, 7, groups=192),
    Layer(128, 256, 28, 256, 3, groups=32),
)
_OTHER = (
    (Layer(16, 256, 32, 256, 3, dilation=6), ""),
    (Layer(128, 128, 28, 128, 3, nchw=True), ""),
    (Layer(32, 128, 28, 128, 3, nchw=True), "TF32"),
    (Layer(32, 128, 28, 128, 3, nchw=True), "exact fp32"),
    (Layer(32, 32, 64, 32, 15, nchw=True), "exact fp32"),
)
_ODD = (Layer(37, 48, 45, 96, 3, W=31), Layer(51, 320, 14, 320, 3, W=18), Layer(33, 96, 30, 320, 1, W=22))
_HARD = (
    Bare("hard", Layer(64, 144, 56, 144, 5, stride=2, groups=144)),
    Fused("hard", Layer(64, 1152, 7, 192, 1, residual=True), torch.float16),
    Bare("hard", Layer(8, 512, 7, 2048, 1), "x"),
    Bare("hard", Layer(64, 240, 28, 40, 1), "x"),
    Bare("hard", Layer(2, 1280, 8, 1280, 3), "x"),
    Bare("hard", Layer(8, 512, 7, 2048, 1), "w"),
    Bare("hard", Layer(2, 320, 64, 320, 3), "w"),
)
_PRODUCTS = (
    Product(4096, 4096, 4096),
    Product(8192, 8192, 8192),
    Product(12608, 768, 2304),
    Product(12608, 3072, 768),
    Product(16, 4096, 4096),
    Product(128, 8192, 1024),
    Product(4096, 4096, 4096, torch.float8_e4m3fn),
    Product(4096, 4096, 4096, torch.int8),
    BatchedProduct(8, 2048, 2048, 2048),
    BatchedProduct(8, 512, 4096, 1408, transposed=True),
    BatchedProduct(96, 1024, 64, 1024, transposed=True),
    BatchedProduct(96, 1024, 1024, 64),
    BatchedProduct(48, 200, 512, 360),
)


def jobs(groups: tuple[str, ...]) -> list[list[Case]]:
    """The cases of one job are measured together, and may share their peers."""
    found: list[list[Case]] = [[fusion()] for fusion in FUSIONS]
    for kinds in (("int8", "x32"), ("fp16", "bf16")):
        found += [[Fused(group, layer, _CORE_TYPES[group]) for group in kinds] for layer in _CORE]
    found += [[Fused("odd", layer, dtype)] for layer in _ODD for dtype in (torch.float16, torch.int8)]
    found += [[Bare("odd", layer, result)] for layer in _ODD[:2] for result in "xw"]
    found += [[Bare("gradients", layer, result)] for result in "xw" for layer in _CORE[0:8:2]]
    found += [[Bare("narrow", layer, result)] for layer in _NARROW for result in "yxw"]
    found += [[Bare("other", layer, kind=kind)] for layer, kind in _OTHER]
    found += [[case] for case in (*_HARD, *_PRODUCTS)]
    return [job for job in found if any(case.group in groups for case in job)]


def cases_of(groups: Sequence[str]) -> list[Case]:
    found = [case for job in jobs(tuple(groups)) for case in job]
    return [case for group in groups for case in found if case.group == group]
