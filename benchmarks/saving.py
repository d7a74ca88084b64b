"""What every benchmark does before and after it measures."""

import argparse
import datetime
import json
import sys
from pathlib import Path

import torch
import triton


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--output", type=Path, help="where to save (default: a new file in benchmarks/results)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA device.")
    options.output = (
        options.output or Path(__file__).parent / "results" / f"{datetime.datetime.now():%Y%m%d-%H%M%S}.json"
    )
    options.output.parent.mkdir(parents=True, exist_ok=True)
    return options


def save(path: Path, **results: object) -> None:
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "cudnn": torch.backends.cudnn.version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    path.write_text(json.dumps(machine | results, indent=1) + "\n")
    print(f"\n{', '.join(f'{name} {value}' for name, value in machine.items())}\nSaved to {path}")
