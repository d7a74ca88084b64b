"""Show or clear the cache folder, which holds the tuning cache, compiled kernels and estimates."""

import argparse
import re
from pathlib import Path

from ...layouts.errors import BadParamError, Error
from ...ops.runtime import binaries, store
from ...ops.selection import estimates_folder
from ..storage import document, tuning_cache

_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(json|bin)|\..*\.partial")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "path", "clear"), default="list")
    parser.add_argument("--only", choices=("tuning", "kernels", "estimates"), help="which part (default: all)")


def run(options: argparse.Namespace) -> int:
    print(store.cache_directory())
    if options.action == "path":
        return 0
    folders = {"tuning": tuning_cache.folder(), "kernels": binaries.folder(), "estimates": estimates_folder()}
    for name, folder in folders.items():
        if options.only in (None, name):
            try:
                _visit(name, sorted(p for p in folder.glob("*") if _OWN_NAME.fullmatch(p.name)), options.action)
            except OSError as error:
                raise BadParamError(f"{error.filename}: {error.strerror}") from None
    return 0


def _visit(name: str, paths: list[Path], action: str) -> None:
    """List or clear the files of one part of the cache."""
    amount = f"{len(paths)} file(s), {sum(map(_size, paths)) / 2**20:.1f} MiB"
    if action == "clear":
        for path in paths:
            path.unlink(missing_ok=True)
        print(f"{name}: removed {amount}")
        return
    print(f"{name}: {amount}")
    if name == "tuning":
        for path in paths:
            print(f"  {_summary(path).encode('unicode_escape').decode()}")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # another process has just renamed or removed it
        return 0


def _summary(path: Path) -> str:
    """One line on a file of the tuning cache: its graph, device, versions and engines."""
    try:
        content = document.load(path, tuning_cache.read)
        key = content["key"]
        engines = ", ".join(choice["engine"] for choice in content["choices"])
        versions = f"tridnn {key['tridnn']}, Triton {key['triton']}"
        return f"{content['graph_tag'][:60]} on {key['device']} ({versions}): {engines}"
    except Error as error:
        return f"unusable: {error}"
    except (KeyError, TypeError):
        return f"unusable: {path} is damaged"
