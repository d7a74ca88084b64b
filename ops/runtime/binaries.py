"""Compiled kernels, and their cache on disk.

A file is a checksum, one line of JSON and the cubin. Its name is a digest of everything that went into the kernel, the
package's own source included, so an entry is never out of date: it is merely no longer asked for.
"""

import functools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import triton

from . import store

_LOCATIONS = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_INTERPRET")  # the variables that change no binary


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, with what a launch needs to know of it."""

    name: str
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    threads: int
    shared_bytes: int

    @property
    def parameter_count(self) -> int:
        """The number of parameters in the PTX.

        Triton appends scratch pointers to the declared ones, and their number depends on its version.
        """
        header = re.search(r"\.entry \w+\((.*?)\)", self.ptx, re.DOTALL)
        return header[1].count(".param") if header else 0


@functools.cache
def _toolchain() -> str:
    """Everything outside a launch that shapes its binary: the source of `ops`, and Triton's version and settings."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    settings = sorted((k, v) for k, v in os.environ.items() if k.startswith("TRITON_") and k not in _LOCATIONS)
    return repr((store.digest(sources), triton.__version__, settings))


def folder() -> Path:
    return store.cache_directory() / "kernels"


def _path(key: str) -> Path:
    return folder() / f"{store.digest(_toolchain() + key)}.bin"


def load(key: str) -> Binary | None:
    """The binary cached under a key, or None if there is no sound one."""
    path = _path(key)
    if (data := store.read(path)) is None:
        return None
    checksum, body = data[:64], data[64:]
    if checksum != store.digest(path.name.encode() + body).encode():
        store.warn_once(f"ignoring the cache file {path}: it is damaged, or not tridnn's")
        return None
    header, _, cubin = body.partition(b"\n")
    return Binary(cubin=cubin, **json.loads(header))


def save(key: str, binary: Binary) -> None:
    path = _path(key)
    header = {name: value for name, value in vars(binary).items() if name != "cubin"}
    body = json.dumps(header).encode() + b"\n" + binary.cubin
    store.write(path, store.digest(path.name.encode() + body).encode() + body)
