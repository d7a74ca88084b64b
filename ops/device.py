"""What planning needs to know about a device. A description can be written down without having the device."""

import enum
import functools
from dataclasses import dataclass

import torch
import triton

from ..layouts.errors import NotSupportedError


class Backend(enum.Enum):
    CUDA = "compiled Triton kernels"
    INTERPRETER = "Triton's interpreter"
    EVALUATOR = "the torch evaluator"


@dataclass(frozen=True)
class Device:
    name: str
    backend: Backend
    capability: int = 80
    multiprocessors: int = 4
    shared_bytes: int = 99 * 1024
    """The most that one program may use."""

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.backend is Backend.CUDA and self.capability >= 90


A100 = Device("NVIDIA A100", Backend.CUDA, 80, 108, 163 * 1024)
H100 = Device("NVIDIA H100", Backend.CUDA, 90, 132, 227 * 1024)
B200 = Device("NVIDIA B200", Backend.CUDA, 100, 148, 227 * 1024)

INTERPRETING: bool = triton.knobs.runtime.interpret
"""Triton reads TRITON_INTERPRET as kernels are defined, so it holds for the whole process."""


@functools.cache
def describe_device(device: torch.device) -> Device:
    if INTERPRETING:
        return Device(device.type.upper(), Backend.INTERPRETER)
    if device.type == "cpu":
        return Device("CPU", Backend.EVALUATOR)
    if torch.version.hip:
        raise NotSupportedError("this torch is built for ROCm; tridnn launches its kernels on NVIDIA GPUs only")
    gpu = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    if capability < 80:
        raise NotSupportedError(f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; Triton needs 8.0 or later")
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Device(gpu.name, Backend.CUDA, capability, gpu.multi_processor_count, shared_bytes)
