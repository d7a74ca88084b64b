"""Compiled kernels, and their cache on disk. An entry is one line of JSON and the cubin."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from . import store


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, with what a launch needs to know of it."""

    name: str
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    """All of it or, in a bundle, only its `header`."""
    threads: int
    shared_bytes: int

    @property
    def header(self) -> str:
        """The PTX's declaration of the kernel, with its parameters."""
        start = self.ptx.index(".entry ")
        return self.ptx[start : self.ptx.index("{", start)]

    @property
    def parameter_count(self) -> int:
        """Triton appends scratch pointers to the declared parameters, and their number depends on its version."""
        return len(re.findall(r"\.param\b", self.header))


def folder() -> Path:
    return store.cache_directory() / "kernels"


def load(key: str) -> Binary | None:
    """The binary cached under a key, or None if there is no sound one."""
    if (body := store.load_entry(folder(), key)) is None:
        return None
    header, _, cubin = body.partition(b"\n")
    return Binary(cubin=cubin, **json.loads(header))


def save(key: str, binary: Binary) -> None:
    header = {name: value for name, value in vars(binary).items() if name != "cubin"}
    store.save_entry(folder(), key, json.dumps(header).encode() + b"\n" + binary.cubin)
