"""Operations in plain torch. This runs plans on CPU tensors, and is the yardstick when tuning checks a candidate."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...layouts.dtypes import convert
from ..ir.operation import Operation
from ..ir.tensor import Tensor


def memory_of(tensor: Tensor, bindings: Mapping[int, Any]) -> torch.Tensor:
    """A torch tensor that starts at a descriptor's first element."""
    buffer = bindings[tensor.storage.id].detach()
    return buffer.as_strided((tensor.layout.span,), (1,), buffer.storage_offset() + tensor.offset)


def evaluate(
    operations: Iterable[Operation], stored: Iterable[Tensor], bindings: Mapping[int, Any], device: torch.device
) -> None:
    """Run `operations` in order, then write the `stored` results to their bindings."""
    results: dict[object, torch.Tensor] = {}

    def read(tensor: Tensor) -> torch.Tensor:
        if tensor.view_key in results:
            return results[tensor.view_key]
        if not tensor.is_by_value:
            return tensor.layout.read(memory_of(tensor, bindings))
        number = bindings[tensor.id] if tensor.const_value is None else tensor.const_value
        exact = torch.float64 if tensor.data_type.is_float else torch.int64
        return convert(torch.full(tensor.shape, number, dtype=exact, device=device), tensor.data_type)

    with torch.autocast(device.type, enabled=False):
        for operation in operations:
            for tensor, value in zip(operation.outputs, operation.evaluate(read), strict=True):
                results[tensor.view_key] = convert(value.to(device), tensor.data_type)
    # A result can be a view of an input, and another output may be bound over that input.
    for tensor, value in [(tensor, results[tensor.view_key].clone()) for tensor in stored]:
        tensor.layout.write(memory_of(tensor, bindings), value)
