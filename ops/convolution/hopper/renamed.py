"""Gluon's functions whose names differ among the Triton versions that the Hopper engines know."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma


def _either(owner: object, new: str, old: str) -> Any:
    return getattr(owner, new if hasattr(owner, new) else old)


thread_barrier = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
load_box = _either(tma, "async_load", "async_copy_global_to_shared")
store_box = _either(tma, "async_store", "async_copy_shared_to_global")
