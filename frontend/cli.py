"""The `tridnn` command."""

import argparse
import sys
from collections.abc import Sequence

from ..layouts.errors import Error
from .demo import demo
from .handle import Handle


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tridnn", description="cuDNN's operation graphs on open Triton kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "build, reorder, run and check an int8x32 convolution with bias and ReLU"
    command = commands.add_parser("demo", help=summary, description=summary)
    command.add_argument("--device", help="cuda, cuda:N or cpu (default: a GPU if there is one)")
    options = parser.parse_args(arguments)
    try:
        return 0 if demo(Handle(options.device)) else 1
    except Error as error:
        print(f"tridnn: {error}", file=sys.stderr)
        return 1
