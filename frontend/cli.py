"""The `tridnn` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from ..layouts.errors import Error
from .commands import cache, compile, demo, explain, find, info, tune

_COMMANDS = {
    "demo": demo,
    "find": find,
    "explain": explain,
    "tune": tune,
    "compile": compile,
    "cache": cache,
    "info": info,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. The library's errors become one line on stderr."""
    parser = argparse.ArgumentParser(prog="tridnn", description="cuDNN's operation graphs on open Triton kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("-v", "--verbose", action="store_true", help="say more: what is tried, and its time")
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    logging.basicConfig(format="tridnn: %(message)s")
    logging.getLogger("tridnn").setLevel(logging.INFO if options.verbose else logging.NOTSET)
    try:
        return _COMMANDS[options.command].run(options)
    except Error as error:
        print(f"tridnn: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
