"""Softmax and log-softmax along one axis."""

from collections.abc import Callable

import torch

from ...layouts import fields
from ...layouts.errors import BadParamError
from ..core.arrays import Array
from ..symbolic.symbol import Symbol
from .call import Call, TensorSpec, run, tensors_of


def softmax_forward(x: Array, axis: int = -1, log: bool = False) -> torch.Tensor:
    return _along(Symbol.softmax, axis, log, x=x)


def softmax_backward(y: Array, dy: Array, axis: int = -1, log: bool = False) -> torch.Tensor:
    """Softmax's gradient dx, from the forward result y and its gradient dy."""
    return _along(Symbol.softmax_backward, axis, log, dy=dy, y=y)


def _along(function: Callable[..., Symbol], axis: int, log: bool, **arrays: Array) -> torch.Tensor:
    """Run a softmax method of `Symbol` on arrays of one shape."""
    inputs = tensors_of(**arrays)
    first = inputs[0]
    rank = max(1, first.ndim)
    if first.shape != inputs[-1].shape:
        raise BadParamError(f"dy has shape {list(first.shape)}, expected y's {list(inputs[-1].shape)}")
    options = ("axis", fields.integer(axis, "the axis", -rank, rank - 1)), ("log", fields.instance(log, bool, "log"))
    if not first.numel():
        return torch.empty_like(first)
    specs = tuple(map(TensorSpec.of, inputs, arrays))
    return run(Call(function, first.device, specs, options), inputs, None).view(first.shape)
