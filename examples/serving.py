"""Export a model on the CPU, load its bundle, and answer batches of changing size from several threads."""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from tridnn.frontend import pytorch

LARGEST_BATCH, REQUESTS, THREADS = 16, 40, 4


def classifier() -> nn.Module:
    layers: list[nn.Module] = []
    for channels, filters in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(channels, filters, 3, stride=2, padding=1), nn.BatchNorm2d(filters), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="this machine's GPU, such as h100 (default: serve on the CPU)")
    target = parser.parse_args().target
    model = classifier().half()

    with tempfile.TemporaryDirectory() as folder:
        # Where the model is built. This needs no GPU.
        path = Path(folder) / "classifier.bundle"
        example = torch.empty(1, 3, 32, 32, dtype=torch.half)
        pytorch.export(model, (example,), path, target=target, batch=(1, LARGEST_BATCH))
        print(f"Exported {path.stat().st_size // 1024} KiB for {target or 'the CPU'}.")

        # Where it is served. This needs neither the model's class nor a compiler.
        start = time.perf_counter()
        served = pytorch.load(path, "cuda" if target else "cpu")
        print(f"Loaded {served} in {time.perf_counter() - start:.2f} s.")

    def answer(images: torch.Tensor) -> torch.Tensor:
        parts = images.to(served.device).split(served.batch_sizes[-1])  # a request may exceed the range
        return torch.cat([served(part) for part in parts]).cpu()

    requests = [torch.randn(random.randint(1, 24), 3, 32, 32).half() for _ in range(REQUESTS)]
    with ThreadPoolExecutor(THREADS) as pool:
        answers = list(pool.map(answer, requests))

    with torch.no_grad():
        for images, logits in zip(requests, answers, strict=True):
            torch.testing.assert_close(logits.float(), model.float()(images.float()), atol=2e-3, rtol=0)
    print(f"{REQUESTS} requests of {len(set(map(len, requests)))} sizes from {THREADS} threads match torch.")


if __name__ == "__main__":
    main()
