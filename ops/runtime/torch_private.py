"""torch's private names, which any release may move. No other module uses one, apart from ATen's operators.

Those that only save time have a public stand-in. The others are looked up when they are needed.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch


def _public_raw_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)
"""The handle of a device's current stream. torch's own function takes a tenth of the time of making a Stream."""


def tensor_guard(tensors: Iterable[torch.Tensor]) -> Callable[..., bool] | None:
    """A fast test that its arguments have these tensors' types, devices, shapes and strides, if torch has one."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None


def keep_gpu_busy(cycles: int) -> None:
    """Queue about this many cycles of idle work on the current stream."""
    if hasattr(torch.cuda, "_sleep"):
        torch.cuda._sleep(cycles)
    else:
        scratch = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")  # which takes some 2**15 cycles to fill
        for _ in range(cycles >> 15):
            scratch.zero_()


def aot_autograd(decomposed: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """A `torch.compile` backend that traces to ATen, decomposes these operators and calls the compilers given."""
    from torch._decomp import get_decompositions  # these take seconds to import, and only the backend needs them
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(decompositions=get_decompositions(decomposed), **options)


@contextlib.contextmanager
def traced_as(substitutes: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Set aside the decompositions that torch's tracer has for these operators, for a function or for none."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    originals = {operator: dict(operator.py_kernels) for operator in substitutes}

    def install(operator: Any, kernels: Mapping[Any, Any]) -> None:
        operator.py_kernels.clear()
        operator.py_kernels.update(kernels)
        operator._dispatch_cache.clear()

    try:
        for operator, function in substitutes.items():
            others = {key: kernel for key, kernel in originals[operator].items() if key not in keys}
            install(operator, others | (dict.fromkeys(keys, function) if function else {}))
        yield
    finally:
        for operator, kernels in originals.items():
            install(operator, kernels)


def static_input_positions() -> Sequence[int]:
    """Which inputs of the graph that is being compiled are parameters and buffers, if torch says."""
    try:
        return torch._guards.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return ()


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Queue a kernel that stops the device's work unless the one element of `condition` is true."""
    torch._assert_async(condition, message)
