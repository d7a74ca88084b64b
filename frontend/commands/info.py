"""Show the versions, the devices, the engines and the cache folder."""

import argparse
import platform

import torch
import triton

from ...layouts.errors import Error
from ...ops.engine.protocol import Declined
from ...ops.hopper.support import require_hopper
from ...ops.program import tritons
from ...ops.registry import ENGINES
from ...ops.runtime import store
from ..core.handle import Handle
from ..core.version import VERSION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments of its own."""


def run(options: argparse.Namespace) -> int:
    print(
        f"tridnn {VERSION}, torch {torch.__version__}, Triton {triton.__version__}, Python {platform.python_version()}"
    )
    if warning := tritons.unknown_triton_warning():
        print(f"warning  {warning}")
    print(f"cache    {store.cache_directory()}")
    print(f"engines  {', '.join(f'{index} {engine.name}' for index, engine in enumerate(ENGINES))}")
    print(f"cpu      {Handle('cpu').description.backend.value}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        print(f"cuda:{index:<4}{_gpu(index)}")
    if not count:
        print("cuda     torch sees no device")
    return 0


def _gpu(index: int) -> str:
    """One line on a CUDA device: its figures, and which kernels it runs."""
    try:
        gpu = Handle(index).description
    except Error as error:
        return f"unusable: {error}"
    facts = f"{gpu.name}, compute capability {gpu.capability / 10}, {gpu.multiprocessors} multiprocessors"
    facts += f" at {gpu.clock:.0f} MHz, {gpu.bandwidth:.0f} GB/s"
    try:
        require_hopper(gpu)
    except Declined as reason:
        return f"{facts}; portable kernels only, since Hopper's declines: {reason}"
    return f"{facts}; Hopper and portable kernels"
