"""Run a Python script or module in which `import cudnn` gives tridnn's module."""

import argparse
import os
import runpy
import sys

from . import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tridnn.frontend.cudnn", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, such as pytest")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or the module, and then its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script to run")
    program = options.command[0]
    if not (options.is_module or os.path.exists(program)):
        parser.error(f"there is no file {program!r}")
    install()
    _install_in_children()
    sys.argv = options.command
    if options.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


def _install_in_children() -> None:
    """Put a `cudnn` that stands for this module on the path of the processes that the program starts."""
    folder = os.path.join(os.path.dirname(__file__), "for_children")
    sys.path.insert(1, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))


if __name__ == "__main__":
    main()
