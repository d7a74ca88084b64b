"""Flags and files that several commands have."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...layouts.errors import BadParamError
from ...ops.runtime import store

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def add_device(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: a GPU if there is one)")


def add_workspace_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workspace-limit", type=byte_count, metavar="BYTES", help="such as 0, 4096 or 64M")


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output file if it exists")


def byte_count(text: str) -> int:
    """The bytes in a size such as 4096, 512K or 64M."""
    match = re.fullmatch(r"(\d+) ?([kmg]?)(?:i?b)?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 512K or 64M")
    return int(match[1]) * _UNITS[match[2]]


def integers(text: str) -> list[int]:
    """The numbers in a text such as "8,64,56,56" or "8x64x56x56"."""
    try:
        return [int(part) for part in re.split(r"\s*[,x]\s*|\s+", text.strip(" []()"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers such as 8,64,56,56") from None


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Set torch's TF32 switch for convolutions, which plans follow, for the length of a block.

    It goes through `fp32_precision`, which unlike `allow_tf32` can be read whichever of the two was set before.
    """
    backends: Any = torch.backends
    before = backends.cudnn.conv.fp32_precision
    backends.cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        backends.cudnn.conv.fp32_precision = before


def check_output(path: Path, force: bool) -> None:
    """Raise if an output file cannot be written. Call it before the work, so that none is wasted."""
    exists = os.path.exists(path)
    if (exists and not path.is_file()) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise BadParamError(f"{path} cannot be written: expected a file's name in a writable folder")
    if exists and not force:
        raise BadParamError(f"{path} exists; pass --force to replace it")


def write_output(path: Path, data: bytes) -> None:
    try:
        store.write_atomically(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise BadParamError(f"{path} cannot be written: {error.strerror}") from None
    print(f"Wrote {path}")
