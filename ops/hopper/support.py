"""Where the Hopper kernels run."""

import triton

from ..engine.protocol import Declined
from ..program import tritons
from ..program.device import Backend, Device


def require_hopper(device: Device) -> None:
    if device.backend is not Backend.CUDA:
        raise Declined("Gluon kernels run only compiled, on a CUDA device")
    if device.capability != 90:
        raise Declined(f"it needs compute capability 9.0, and {device.name} has {device.capability / 10}")
    if not tritons.installed():
        raise Declined(f"it is written for Triton {', '.join(tritons.KNOWN)}, and not for {triton.__version__}")
