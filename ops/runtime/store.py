"""The cache folder. Entries are whole files that appear atomically, so any number of processes can share it."""

import functools
import hashlib
import logging
import os
import uuid
from pathlib import Path

import triton

logger = logging.getLogger("tridnn")

_LOCATIONS = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_INTERPRET")  # the variables that change no binary


def cache_directory() -> Path:
    """TRIDNN_CACHE_DIR, or else `tridnn` in the user's cache folder."""
    if chosen := os.environ.get("TRIDNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tridnn"


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()


@functools.cache
def _toolchain() -> str:
    """The source of `ops` and Triton's settings, which shape every kernel and estimate."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    settings = sorted((k, v) for k, v in os.environ.items() if k.startswith("TRITON_") and k not in _LOCATIONS)
    return repr((digest(sources), settings))


def entry_name(key: str) -> str:
    """A digest of all that went into an entry, which so is never out of date, only no longer asked for."""
    return digest(_toolchain() + triton.__version__ + key)


def entry_path(folder: Path, key: str) -> Path:
    return folder / f"{entry_name(key)}.bin"


def load_entry(folder: Path, key: str) -> bytes | None:
    """What `save_entry` was given, or None if there is no sound file."""
    path = entry_path(folder, key)
    if (data := read(path)) is None:
        return None
    checksum, body = data[:64], data[64:]
    if checksum != digest(path.name.encode() + body).encode():
        warn_once(f"ignoring the cache file {path}: it is damaged, or not tridnn's")
        return None
    return body


def save_entry(folder: Path, key: str, body: bytes) -> None:
    """Write a file of a checksum and the body."""
    path = entry_path(folder, key)
    write(path, digest(path.name.encode() + body).encode() + body)


def read(path: Path) -> bytes | None:
    """The bytes of a cache file, or None if it is missing or unreadable."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        warn_once(f"ignoring the cache file {path}: {error.strerror}")
        return None


def write(path: Path, data: bytes) -> None:
    """Write a cache file, or warn if that fails. A cache that cannot be written only costs time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        warn_once(f"cannot write to the cache folder {path.parent}: {error.strerror}")


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.write_bytes(data)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@functools.lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
