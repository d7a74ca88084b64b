"""cuDNN frontend's Python interface on tridnn: `from tridnn.frontend import cudnn`."""

import sys

from . import datatypes, experimental, ops, wrapper
from .candidates import knob
from .enums import (
    attention_implementation,
    behavior_note,
    build_plan_policy,
    convolution_mode,
    data_type,
    diagonal_alignment,
    heur_mode,
    knob_type,
    moe_grouped_matmul_mode,
    norm_forward_phase,
    numerical_note,
    reduction_mode,
    reshape_mode,
    scalar_type,
    tensor_reordering,
)
from .errors import cudnnGraphNotSupportedError, get_last_error_string
from .graphs import graph, graph_cache, jit, pygraph
from .handles import create_device_properties, create_handle, destroy_handle, device_properties, get_stream, set_stream
from .kernel_caches import create_kernel_cache, kernel_cache
from .tensors import tensor
from .versions import FRONTEND_VERSION, backend_version, backend_version_string
from .wrapper import Graph

__version__ = FRONTEND_VERSION

# NVIDIA's package has its classes and functions in a submodule too, and programs reach some of them through that.
_compiled_module = sys.modules[f"{__name__}._compiled_module"] = sys.modules[__name__]


def install() -> None:
    """Make `import cudnn` give this module in this process. Code that has imported NVIDIA's already keeps it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "cudnn"]:
        del sys.modules[name]
    own = {name: module for name, module in sys.modules.items() if f"{name}.".startswith(f"{__name__}.")}
    sys.modules.update({"cudnn" + name.removeprefix(__name__): module for name, module in own.items()})


def __getattr__(name: str) -> object:
    is_blackwell = name == "NSA" or "sm100" in name.lower()
    reason = "; NVIDIA's kernels for Blackwell are out of scope" if is_blackwell else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{reason}")


__all__ = [
    "Graph",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "datatypes",
    "destroy_handle",
    "device_properties",
    "diagonal_alignment",
    "experimental",
    "get_last_error_string",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "install",
    "jit",
    "kernel_cache",
    "knob",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "ops",
    "pygraph",
    "reduction_mode",
    "reshape_mode",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
    "wrapper",
]
