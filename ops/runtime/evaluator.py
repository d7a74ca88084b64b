"""Operations in plain torch. This runs plans on CPU tensors, and is the yardstick when tuning checks a candidate."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...layouts.dtypes import convert
from ..attention.in_torch import ragged_places
from ..attention.problem import Attention
from ..ir.operation import Operation
from ..ir.tensor import Tensor


def memory_of(tensor: Tensor, bindings: Mapping[int, Any]) -> torch.Tensor:
    """A torch tensor that starts at a descriptor's first element. A ragged one may reach all that follows."""
    buffer = bindings[tensor.storage.id].detach()
    start = buffer.storage_offset() + tensor.offset
    count = buffer.untyped_storage().nbytes() // buffer.itemsize - start if tensor.is_ragged else tensor.layout.span
    return buffer.as_strided((count,), (1,), start)


def evaluate(
    operations: Iterable[Operation], stored: Iterable[Tensor], bindings: Mapping[int, Any], device: torch.device
) -> None:
    """Run `operations` in order, then write the `stored` results to their bindings."""
    results: dict[object, torch.Tensor] = {}
    ragged: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def read(tensor: Tensor) -> torch.Tensor:
        if tensor.view_key in results:
            return results[tensor.view_key]
        if tensor.is_ragged:
            memory = memory_of(tensor, bindings)
            return memory[ragged[tensor.id][0].clamp(0, len(memory) - 1)]
        if not tensor.is_by_value:
            return tensor.layout.read(memory_of(tensor, bindings))
        number = bindings[tensor.id] if tensor.const_value is None else tensor.const_value
        exact = torch.float64 if tensor.data_type.is_float else torch.int64
        return convert(torch.full(tensor.shape, number, dtype=exact, device=device), tensor.data_type)

    with torch.autocast(device.type, enabled=False):
        for operation in operations:
            if isinstance(operation, Attention):
                ragged |= ragged_places(operation, read)
            for tensor, value in zip(operation.outputs, operation.evaluate(read), strict=True):
                results[tensor.view_key] = convert(value.to(device), tensor.data_type)
    # A result can be a view of an input, and another output may be bound over that input.
    for tensor, value in [(tensor, results[tensor.view_key].clone()) for tensor in stored]:
        if tensor.is_ragged:
            places, exists = ragged[tensor.id]
            memory_of(tensor, bindings)[places[exists]] = value[exists]
        else:
            tensor.layout.write(memory_of(tensor, bindings), value)
