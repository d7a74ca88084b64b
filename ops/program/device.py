"""What planning needs to know about a device. A description can be written down without having the device."""

import enum
import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton

from ...layouts.errors import NotSupportedError
from . import tritons

# What kernels reach of a data sheet's figures, as measured on an H100.
_SHARE_OF_BANDWIDTH = 2772 / 3352
_SHARE_OF_CLOCK = 1700 / 1980


class Backend(enum.Enum):
    """What runs a plan's steps."""

    CUDA = "compiled Triton kernels"
    INTERPRETER = "Triton's interpreter"
    EVALUATOR = "the torch evaluator"


@dataclass(frozen=True)
class Device:
    """A device's limits and peak rates. The defaults are a sliver of an H100, for the devices that are no GPU."""

    name: str
    backend: Backend
    capability: int = 80
    multiprocessors: int = 4
    """The number of SMs."""
    shared_bytes: int = 99 * 1024
    """The most shared memory that one program may use."""
    bandwidth: float = 3352 * 4 / 132
    """The peak rate of the device's memory, in GB/s."""
    clock: float = 1980
    """The boost clock, in MHz."""
    tensor_core_rate: int = 2048
    """Multiply-adds of 16-bit floats into float32, per cycle and SM."""

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start while the one before it drains: programmatic dependent launch (PDL)."""
        return self.backend is Backend.CUDA and self.capability >= 90

    @property
    def bytes_per_microsecond(self) -> float:
        """The bandwidth that a kernel reaches when it streams memory."""
        return 1000 * self.bandwidth * _SHARE_OF_BANDWIDTH

    @property
    def cycles_per_microsecond(self) -> float:
        """The clock under sustained load."""
        return self.clock * _SHARE_OF_CLOCK


def _gpu(name: str, capability: int, multiprocessors: int, shared_kib: int, bandwidth: float, clock: float) -> Device:
    rate = _tensor_core_rate(name, capability)
    return Device(name, Backend.CUDA, capability, multiprocessors, shared_kib * 1024, bandwidth, clock, rate)


def _tensor_core_rate(name: str, capability: int) -> int:
    """A GPU's `Device.tensor_core_rate`, which the driver does not report.

    GeForce cards run at half their architecture's rate when they sum in float32.
    """
    if capability in (80, 87):
        return 1024
    if capability == 90:
        return 2048
    if 100 <= capability < 120:
        return 4096
    return 256 if "GeForce" in name else 512


A100 = _gpu("NVIDIA A100", 80, multiprocessors=108, shared_kib=163, bandwidth=2039, clock=1410)
H100 = _gpu("NVIDIA H100", 90, multiprocessors=132, shared_kib=227, bandwidth=3352, clock=1980)
B200 = _gpu("NVIDIA B200", 100, multiprocessors=148, shared_kib=227, bandwidth=7672, clock=1965)
TARGETS = {
    "a100": A100,
    "h100": H100,
    "h200": _gpu("NVIDIA H200", 90, multiprocessors=132, shared_kib=227, bandwidth=4814, clock=1980),
    "b200": B200,
    "l4": _gpu("NVIDIA L4", 89, multiprocessors=58, shared_kib=99, bandwidth=300, clock=2040),
    "rtx3090": _gpu("NVIDIA GeForce RTX 3090", 86, multiprocessors=82, shared_kib=99, bandwidth=936, clock=1695),
    "rtx4090": _gpu("NVIDIA GeForce RTX 4090", 89, multiprocessors=128, shared_kib=99, bandwidth=1008, clock=2520),
    "rtx5090": _gpu("NVIDIA GeForce RTX 5090", 120, multiprocessors=170, shared_kib=99, bandwidth=1792, clock=2407),
}
"""The GPUs that can be planned for without being present."""

INTERPRETING: bool = triton.knobs.runtime.interpret
"""Triton reads TRITON_INTERPRET as kernels are defined, so it holds for the whole process."""


@functools.cache
def describe_device(device: torch.device) -> Device:
    """The description of a torch device. Raises NotSupportedError for a GPU that the kernels cannot run on."""
    if INTERPRETING:
        return Device(device.type.upper(), Backend.INTERPRETER)
    if device.type == "cpu":
        return Device("CPU", Backend.EVALUATOR)
    if torch.version.hip:
        raise NotSupportedError("this torch is built for ROCm; tridnn launches its kernels on NVIDIA GPUs only")
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    tritons.require_architecture(gpu.name, capability)
    transfers_per_second = 2 * 1000 * gpu.memory_clock_rate  # torch gives kHz, and memory moves data on both edges
    return _gpu(
        gpu.name,
        capability,
        gpu.multi_processor_count,
        shared_kib=gpu.shared_memory_per_block_optin // 1024,
        bandwidth=round(transfers_per_second * gpu.memory_bus_width / 8 / 1e9),
        clock=gpu.clock_rate // 1000,
    )
