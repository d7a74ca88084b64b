"""Scratch data for a group, and how far a candidate's results on it are from the evaluator's."""

from typing import Any

import torch

from ...layouts import DataType
from ...layouts.dtypes import convert
from ...ops.attention.problem import Attention
from ...ops.ir.tensor import Tensor
from ...ops.passes.group import Group
from ...ops.runtime.evaluator import evaluate
from ...ops.runtime.executor import Executor
from ...ops.selection import Choice

_CACHE_DEFEATING_BYTES = 128 << 20
_MOST_BUFFER_SETS = 4


class ReferenceCheck:
    """Sample data for a fusion group, and the evaluator's results on it, against which candidates are checked.

    `buffer_sets` holds several copies of the data, so that timed calls do not find it in the L2 cache.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        buffers = {tensor.storage.id: tensor.storage for tensor in (*group.inputs, *group.stored)}
        copies = min(_MOST_BUFFER_SETS, max(1, _CACHE_DEFEATING_BYTES // group.traffic))
        self.buffer_sets = [{uid: _sample(buffer, generator) for uid, buffer in buffers.items()} for _ in range(copies)]
        self._outputs = [tensor.storage for tensor in group.stored]
        self._anchor, self._has_prologue = group.anchor, bool(group.prologue)
        self._expected = self._with_fresh_outputs()
        evaluate(group.operations, group.stored, self._expected, device)

    def share_wrong(self, executor: Executor, choice: Choice) -> float:
        """The fraction of a candidate's elements that differ from the reference, in its worst output."""
        actual = self._with_fresh_outputs()
        executor.run(actual)
        if isinstance(self._anchor, Attention):  # a kernel rounds the weights before it knows their row's maximum
            slack = max(1e-2 if choice.uses_tf32 else 1e-4, 4 * torch.finfo(self._anchor.operand_type.dtype).eps)
        elif choice.uses_tf32 and self._has_prologue:  # TF32 rounds the prologue's results
            slack = 1e-2
        elif choice.transforms:  # they round even the samples' exact operands
            slack = 1e-3
        else:
            slack = 1e-4
        return max(_share_wrong(actual[t.id], self._expected[t.id], t.data_type, slack) for t in self._outputs)

    def _with_fresh_outputs(self) -> dict[int, Any]:
        return self.buffer_sets[0] | {tensor.id: self.buffer_sets[0][tensor.id].clone() for tensor in self._outputs}


def _sample(tensor: Tensor, generator: torch.Generator) -> Any:
    """Random small integers or eighths, whose sums of products are exact in any order."""
    if tensor.is_by_value:
        return 1
    values = torch.randint(-8, 9, (tensor.layout.span,), generator=generator, device=generator.device, dtype=torch.int8)
    return convert(values / 8 if tensor.data_type.is_float else values, tensor.data_type)


def _share_wrong(actual: torch.Tensor, expected: torch.Tensor, data_type: DataType, slack: float) -> float:
    """The fraction of elements outside the tolerance, whose absolute part is `slack` times the mean magnitude."""
    wide = torch.float64 if data_type.size == 8 or data_type is DataType.INT32 else torch.float32
    actual, expected = actual.to(wide), expected.to(wide)
    relative, absolute = 0.0, 0.0
    if data_type.is_float:
        relative = max(2 * torch.finfo(data_type.dtype).eps, 1e-4)
        absolute = slack * expected.nan_to_num(0, 0, 0).abs().mean().item()
    return 1 - torch.isclose(actual, expected, relative, absolute, equal_nan=True).sum().item() / actual.numel()
