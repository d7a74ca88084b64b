"""The Triton releases that tridnn knows, and all that differs among them.

Other modules ask for a capability by name. None compares version numbers.
"""

import enum
import functools
import re
import subprocess
from typing import NamedTuple

import triton

from ...layouts.errors import NotSupportedError


class OverlappingViews(enum.Enum):
    """How Gluon makes views of shared memory that start closer together than their size, as a halo needs."""

    REINTERPRET = "a view may be reinterpreted as a larger one"
    BROADCAST_LAYOUT = "sizes must match, but indexing ignores the size that a layout's zero bases add"
    STATIC_SLICE = "a slice with a constant start may be reinterpreted"


class Capabilities(NamedTuple):
    """What one Triton release does differently from the others."""

    torch_releases: tuple[str, ...]
    """The torch releases that install this Triton."""
    overlapping_views: OverlappingViews
    thread_barrier: str = "barrier"
    """Gluon's name for the barrier among a partition's threads."""
    reinterpret: str = "_reinterpret"
    """Gluon's name for the method that gives shared memory another type or shape."""
    tma_load: str = "async_copy_global_to_shared"
    """Gluon's name for a TMA copy into shared memory."""
    tma_store: str = "async_copy_shared_to_global"
    """Gluon's name for a TMA copy out of shared memory."""
    tracks_shared_bytes: bool = False
    """Whether the compiler lists the bytes of each view of shared memory, which is slow for large ones."""
    splits_stored_bytes: bool = False
    """Whether a store to shared memory takes packed bytes apart, only for ptxas to pack them again."""


KNOWN = {
    "3.6": Capabilities(("2.10", "2.11"), OverlappingViews.REINTERPRET, thread_barrier="thread_barrier"),
    "3.7": Capabilities(("2.12", "2.13"), OverlappingViews.REINTERPRET, splits_stored_bytes=True),
    "3.8": Capabilities(
        ("2.14",),
        OverlappingViews.BROADCAST_LAYOUT,
        tma_load="async_load",
        tma_store="async_store",
        splits_stored_bytes=True,
    ),
    "3.9": Capabilities(
        ("2.15", "2.16"),
        OverlappingViews.STATIC_SLICE,
        reinterpret="reinterpret",
        tma_load="async_load",
        tma_store="async_store",
        tracks_shared_bytes=True,
    ),
}
"""Gluon is experimental, and a way that is right in one release can be silently wrong in the next."""


def installed() -> Capabilities | None:
    """The capabilities of the Triton that is installed, or None if it is not a known one."""
    major, minor, *_ = triton.__version__.split(".")
    return KNOWN.get(f"{major}.{minor}")


def unknown_triton_warning() -> str | None:
    """What to tell the user of a Triton that is not known."""
    if installed():
        return None
    torch_releases = [release for known in KNOWN.values() for release in known.torch_releases]
    return (
        f"Triton {triton.__version__} is not one that tridnn knows ({', '.join(KNOWN)}), so a Hopper GPU gets no "
        f"Hopper engine, and the slower portable kernels that serve in their place are untested with it. "
        f"torch {torch_releases[0]} to {torch_releases[-1]} bring a known Triton: "
        f"pip install 'torch=={torch_releases[-1]}.*'"
    )


def require_architecture(name: str, capability: int) -> None:
    """Raise NotSupportedError unless this Triton can compile for the GPU of this name and compute capability."""
    has = f"{name} has compute capability {capability / 10}"
    if capability < 80:
        raise NotSupportedError(f"{has}; Triton needs 8.0 or later")
    if not _ptxas_knows(capability):
        raise NotSupportedError(
            f"{has}, and the ptxas of Triton {triton.__version__} does not know sm_{capability}; "
            "a later torch may bring one that does"
        )


@functools.cache
def _ptxas_knows(capability: int) -> bool:
    from triton.backends.nvidia.compiler import get_ptxas

    usage = subprocess.check_output([get_ptxas(capability).path, "--help"], text=True)
    return re.search(rf"\bsm_{capability}\b", usage) is not None
