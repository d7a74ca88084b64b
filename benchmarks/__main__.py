"""Print tridnn's times beside cuDNN's, and save them as JSON."""

import argparse
import datetime
import importlib.util
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import triton

from .workers import measure_all

GROUPS = ("fp16", "int8", "x32")


def print_group(group: str, rows: list[dict[str, Any]], mean: float) -> None:
    x32 = group == "x32"
    print(f"\n{group}" + ", against cuDNN's NHWC int8" * x32)
    print(f"{'N, C, H=W, K, R=S, stride':<38}{'cuDNN us':>10}{'tridnn us':>11}{'ratio':>7}" + "  cuDNN x32 us" * x32)
    for row in rows:
        own = f"{row['cudnn_x32_us'] or 'fails':>14}" if x32 else ""
        print(f"{row['layer']:<38}{row['cudnn_us']:>10.1f}{row['tridnn_us']:>11.1f}{row['ratio']:>7.2f}{own}")
    print(f"{'geometric mean':<59}{mean:>7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--jobs", type=int, default=min(10, os.cpu_count() or 1), help="layers to build at once")
    parser.add_argument("--output", type=Path, help="where to save (default: a new file in benchmarks/results)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA device.")
    if importlib.util.find_spec("cudnn") is None:
        sys.exit('The benchmark needs nvidia-cudnn-frontend: pip install ".[benchmark]"')
    now = datetime.datetime.now()
    output = options.output or Path(__file__).parent / "results" / f"{now:%Y%m%d-%H%M%S}.json"
    output.parent.mkdir(parents=True, exist_ok=True)

    machine = {
        "gpu": torch.cuda.get_device_name(),
        "cudnn": torch.backends.cudnn.version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    rows, means = measure_all(tuple(options.groups), max(1, options.jobs)), {}
    for group in options.groups:
        members = [row for row in rows if row["group"] == group]
        means[group] = round(statistics.geometric_mean(row["ratio"] for row in members), 3)
        print_group(group, members, means[group])
    output.write_text(json.dumps({**machine, "geometric_means": means, "rows": rows}, indent=1) + "\n")
    print(f"\nSaved to {output}")


if __name__ == "__main__":
    main()
