"""Print untuned times beside the peers' on seeded random layers, to which nothing was fitted or tuned."""

import argparse
import functools
import random
from collections.abc import Sequence

import torch

from .case import Case
from .layers import Bare, Fused, Layer
from .products import BatchedProduct, Product
from .report import Row, ratio, spread_table
from .workers import add_options, measure_and_save

KINDS = {
    "fp16": "fp16, with bias and ReLU",
    "int8": "int8",
    "x32": "int8x32, against cuDNN's NHWC int8",
    "dgrad": "Data gradients",
    "wgrad": "Filter gradients",
    "depthwise": "Depthwise, in all three directions",
    "grouped": "Grouped, in all three directions",
    "matmul": "Matmul, against cuBLAS",
    "batched": "Batched matmul, against cuBLAS",
}
SEED = 2
_PER_KIND = 12
_BATCHES = (1, 2, 8, 12, 16, 24, 32, 32, 48, 64, 64, 96, 128, 256)
_IMAGES = (7, 8, 10, 13, 14, 14, 16, 17, 19, 20, 26, 28, 28, 32, 35, 38, 40, 52, 56, 64, 80, 112, 160)
_CHANNELS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 240, 256, 288, 320, 384, 512, 576, 768, 1024, 1536, 2048)
_TAPS_AND_STRIDES = ((1, 1), (1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2), (1, 2), (5, 1))
_ROWS = (1, 8, 32, 77, 197, 384, 512, 1000, 1576, 2048, 3000, 4096, 6304, 8192, 16384, 25088)
_WIDTHS = (384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 11008)
_BATCHED_SIZES = (64, 128, 196, 256, 384, 512, 768, 1024)


def _layer(draw: random.Random, multiple: int) -> Layer:
    """As in real networks, the channels change by a small factor, and are few where the image is large."""
    channels = [count for count in _CHANNELS if count % multiple == 0]
    while True:
        N, H, (C, K) = draw.choice(_BATCHES), draw.choice(_IMAGES), draw.choices(channels, k=2)
        if max(C, K) <= 6 * min(C, K) and C * H <= 16000:
            return Layer(N, C, H, K, *draw.choice(_TAPS_AND_STRIDES))


def _job(kind: str, draw: random.Random) -> list[Case]:
    if kind == "matmul":
        M, (K, N) = draw.choice(_ROWS), draw.choices(_WIDTHS, k=2)
        return [Product(M, K, N)]
    if kind == "batched":
        B, (M, K, N) = draw.choice((4, 8, 12, 32, 64, 96, 192)), draw.choices(_BATCHED_SIZES, k=3)
        return [BatchedProduct(B, M, K, N, transposed=draw.random() < 0.5)]
    layer = _layer(draw, 32 if kind == "int8" else 16)
    if kind in ("dgrad", "wgrad"):
        return [Bare(kind, layer, "x" if kind == "dgrad" else "w")]
    if kind == "depthwise":
        return [Bare(kind, layer._replace(K=layer.C, R=draw.choice((3, 3, 5, 7)), groups=layer.C), draw.choice("yxw"))]
    if kind == "grouped":
        return [Bare(kind, layer._replace(K=layer.C, R=3, groups=layer.C // draw.choice((8, 16))), draw.choice("yxw"))]
    layer = layer._replace(residual=draw.random() < 0.25)
    if kind == "int8":
        return [Fused(group, layer, torch.int8) for group in ("int8", "x32")]
    return [Fused(kind, layer, torch.float16)]


def jobs(seed: int) -> list[list[Case]]:
    """Each needs from one microsecond to 150 at the least. An int8 layer runs in both layouts."""
    draw, found = random.Random(seed), list[list[Case]]()
    for kind in (kind for kind in KINDS if kind != "x32"):
        own: dict[str, list[Case]] = {}
        while len(own) < _PER_KIND:
            job = _job(kind, draw)
            if 1 < job[0].floor < 150:
                own[job[0].name] = job
        found += own.values()
    return found


def table(rows: Sequence[Row]) -> str:
    by_kind = {title: [ratio(row) for row in rows if row["group"] == kind] for kind, title in KINDS.items()}
    return spread_table({title: own for title, own in by_kind.items() if own} | {"All": list(map(ratio, rows))})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen", description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED, help="another one draws other layers")
    add_options(parser)
    options = parser.parse_args()
    measure_and_save(options, functools.partial(jobs, options.seed), KINDS, table, tune=False)


if __name__ == "__main__":
    main()
