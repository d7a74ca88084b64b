"""Run the part of a program that depends on its constants alone, once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...ops.program.program import Program
from ...ops.runtime.executor import executor_for
from .weight_pool import DEFAULT_POOL, WeightPool


class Prepared(NamedTuple):
    """The rest of a program, and what it needs of the constants: packed copies, or else plain copies."""

    program: Program
    held: Mapping[int, Any]


def prepare(
    program: Program, constants: Mapping[int, Any], device: torch.device, pool: WeightPool | None = None
) -> Prepared:
    """`constants` has numbers, and tensors on the device that nothing else will write to."""
    once, rest = program.hoist(constants)
    held = dict(constants)
    for uid in rest.held - held.keys():
        tensor = rest.tensors[uid]  # the gaps are filled too, since a pool compares them
        held[uid] = torch.zeros(tensor.nbytes, dtype=torch.uint8, device=device).view(tensor.data_type.dtype)
    if once.steps:
        executor_for(once, device).run(held)
    if held and device.type == "cuda":  # the rest may run on any stream
        torch.cuda.current_stream(device).synchronize()
    shared = (pool or DEFAULT_POOL).shared
    needed = {uid: value for uid, value in held.items() if uid in rest.tensors}
    return Prepared(rest, {uid: shared(x) if isinstance(x, torch.Tensor) else x for uid, x in needed.items()})
