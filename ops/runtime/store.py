"""The cache folder. Entries are whole files that appear atomically, so any number of processes can share it."""

import functools
import hashlib
import logging
import os
import uuid
from pathlib import Path

logger = logging.getLogger("tridnn")


def cache_directory() -> Path:
    """TRIDNN_CACHE_DIR, or else `tridnn` in the user's cache folder."""
    if chosen := os.environ.get("TRIDNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tridnn"


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()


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
