"""torch's private names, which any release may move. No other module uses one, apart from ATen's operators.

Those that only save time have a public stand-in. The others are looked up when they are needed.
"""

from collections.abc import Callable, Iterable, Sequence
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
