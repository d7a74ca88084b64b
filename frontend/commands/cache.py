"""Show or clear the cache folder, which holds tuned winners and compiled kernels."""

import argparse
import re
from pathlib import Path

from ...layouts.errors import BadParamError, Error
from ...ops.runtime import binaries, store
from ..storage import document, tuning_cache

_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(json|bin)|\..*\.partial")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "path", "clear"), default="list")
    parser.add_argument("--only", choices=("tuning", "kernels"), help="what to list or clear (default: both)")


def run(options: argparse.Namespace) -> int:
    print(store.cache_directory())
    folders = {"tuning": tuning_cache.folder(), "kernels": binaries.folder()} if options.action != "path" else {}
    for name, folder in folders.items():
        if options.only in (None, name):
            try:
                _visit(name, sorted(p for p in folder.glob("*") if _OWN_NAME.fullmatch(p.name)), options.action)
            except OSError as error:
                raise BadParamError(f"{error.filename}: {error.strerror}") from None
    return 0


def _visit(name: str, paths: list[Path], action: str) -> None:
    size = sum(map(_size, paths))
    for path in paths if action == "clear" else ():
        path.unlink(missing_ok=True)
    print(f"{name}: {'removed ' * (action == 'clear')}{len(paths)} file(s), {size / 2**20:.1f} MiB")
    for path in paths if (name, action) == ("tuning", "list") else ():
        print(f"  {_summary(path).encode('unicode_escape').decode()}")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # another process has just renamed or removed it
        return 0


def _summary(path: Path) -> str:
    try:
        content = document.load(path, tuning_cache.read)
        key, engines = content["key"], ", ".join(choice["engine"] for choice in content["choices"])
        versions = f"tridnn {key['tridnn']}, Triton {key['triton']}"
        return f"{content['graph_tag'][:60]} on {key['device']} ({versions}): {engines}"
    except Error as error:
        return f"unusable: {error}"
    except (KeyError, TypeError):
        return f"unusable: {path} is damaged"
