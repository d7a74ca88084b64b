"""Progress bars. They show only on a terminal, and only once the work has taken a while."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would rule out timing by CUDA graph


def progress(items: Iterable[T], title: str, unit: str, total: int | None = None, delay: float = 0.5) -> "tqdm[T]":
    """The items, under a bar that appears after `delay` seconds, and is removed when they end."""
    return _Bar(items, title, total, leave=False, disable=None, unit=unit, delay=delay)
