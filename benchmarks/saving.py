"""What every benchmark does before and after it measures."""

import argparse
import datetime
import json
import os
import sys
from pathlib import Path

import torch
import triton


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="a new file to save to (default: one in benchmarks/results)")


def output_path(options: argparse.Namespace) -> Path:
    """Where the results go. It ends the process if there is no GPU to measure."""
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA device.")
    return new_file(options.output)


def new_file(path: Path | None, prefix: str = "") -> Path:
    """Claim a file for this run's results. It ends the process if the file exists."""
    path = path or Path(__file__).parent / "results" / f"{prefix}{datetime.datetime.now():%Y%m%d-%H%M%S}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x") as file:
            file.write('{"rows": []}\n')
    except FileExistsError:
        sys.exit(f"{path} exists; remove it, or name another.")
    return path


def replace(path: Path, document: dict[str, object]) -> None:
    """Write JSON atomically, so that a run that is cut short leaves a whole file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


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
    replace(path, machine() | results)


def save(path: Path, **results: object) -> None:
    write(path, **results)
    print(f"\n{', '.join(f'{name} {value}' for name, value in machine().items())}\nSaved to {path}")
