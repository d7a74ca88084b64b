"""The terms that every engine's estimate of its time has."""

from ..program.device import Device

LAUNCH_MICROSECONDS = 2.0


def memory_microseconds(traffic: int, device: Device) -> float:
    """The time to move this many bytes."""
    return traffic / device.bytes_per_microsecond
