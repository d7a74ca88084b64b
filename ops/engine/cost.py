"""The terms that every engine's estimate of its time has."""

import statistics
from collections.abc import Sequence

from ..program.device import Device

LAUNCH_MICROSECONDS = 2.0
LINE_BYTES = 128
"""Of memory. A load that uses part of a line takes nearly as long as one that uses all of it."""


def memory_microseconds(traffic: float, device: Device) -> float:
    """The time to move this many bytes."""
    return traffic / device.bytes_per_microsecond


def overlapped(computing: float, memory: float) -> float:
    """The time of two kinds of work that mostly hide each other."""
    return max(computing, memory) + min(computing, memory) / 10


def longer(a: float, b: float, power: float = 4) -> float:
    """Two things at once take a little more than the longer of them, and less so with a higher power."""
    return (a**power + b**power) ** (1 / power)


def over_bucket(estimates: Sequence[Sequence[float]]) -> list[float]:
    """One time for each config, from its times at the bucket's typical batches, of which the last is the largest.

    Configs rank by their geometric means. Those are scaled so that the best is the least time at the largest
    batch, which is what all engines estimate.
    """
    means = list(map(statistics.geometric_mean, estimates))
    least = min(times[-1] for times in estimates)
    return [least * (mean / min(means)) for mean in means]
