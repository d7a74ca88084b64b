"""What every benchmark does before and after it measures."""

import argparse
import datetime
import json
import sys
from pathlib import Path

import torch
import triton


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="where to save (default: a new file in benchmarks/results)")


def output_path(options: argparse.Namespace) -> Path:
    """Where the results go. It ends the process if there is no GPU to measure."""
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA device.")
    path = options.output or Path(__file__).parent / "results" / f"{datetime.datetime.now():%Y%m%d-%H%M%S}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    add_output(parser)
    options = parser.parse_args()
    options.output = output_path(options)
    return options


def machine() -> dict[str, object]:
    return {
        "gpu": torch.cuda.get_device_name(),
        "cudnn": torch.backends.cudnn.version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }


def write(path: Path, **results: object) -> None:
    path.write_text(json.dumps(machine() | results, indent=1) + "\n")


def save(path: Path, **results: object) -> None:
    write(path, **results)
    print(f"\n{', '.join(f'{name} {value}' for name, value in machine().items())}\nSaved to {path}")
