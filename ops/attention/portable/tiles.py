"""The configs of attention's portable kernels, and their estimated times."""

import math
from typing import NamedTuple

import triton

from ....layouts import DataType
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, powers_of_two, require_triton
from ...ir.buckets import typical_batches
from ...ir.size import cdiv, largest_batch_of, size_at
from ...ir.tensor import VECTOR_BYTES
from ...passes.group import Group
from ...program.device import Device
from ..hooks import score_tensors
from ..operations import SdpaForward
from ..problem import Attention

_SHAPES = ((128, 64), (64, 64), (128, 32), (64, 32), (32, 32), (16, 128), (16, 64), (16, 32), (16, 16))
_WIDEST_ROW = 512  # bytes of a head that one tile holds
_WIDEST_SCATTERED_ROW = 64  # elements, if they are loaded one by one, which takes registers for each
# Registers of a thread that accumulators may take. Split into parts or off the tensor cores, operands take more.
_MOST_SUMS, _MOST_SUMS_IN_PARTS, _MOST_DOUBLE_SUMS = 192, 112, 48
_PASSES_IN_PARTS = 12  # six products, and as long again to split the operands
_STEP_CYCLES = {4: 200, 8: 500}  # whatever the tile, by its warps: two small programs on an SM hide each other's
_ELEMENTS_PER_CYCLE = 20  # of a program's own rows, which it loads and stores
_SCORES_PER_CYCLE = 12  # that an SM masks, exponentiates and rounds
_CORE_RATE = 32  # multiply-adds of an SM in a cycle, without the tensor cores
_KEPT = 4


class Config(NamedTuple):
    """The knobs: a program's own rows, the rows of one step, the most of a head in one tile, warps, stages and TF32.

    In the forward pass, `splits` programs share the keys of each tile.
    """

    block_m: int
    block_n: int
    block_d: int
    warps: int
    stages: int
    tf32: int = 0
    splits: int = 1

    def head_block(self, head_size: int) -> int:
        return min(self.block_d, max(16, triton.next_power_of_2(head_size)))

    def head_parts(self, head_size: int) -> int:
        return cdiv(head_size, self.head_block(head_size))


KNOBS = {
    "block_m": powers_of_two(16, 128),
    "block_n": powers_of_two(16, 128),
    "block_d": powers_of_two(16, 256),
    "warps": (4, 8),
    "stages": (1, 2, 3, 4),
}
SPLITS = powers_of_two(1, 128)


def packed_heads(group: Group, config: Config) -> int:
    """The query heads whose rows share a forward tile, so that decoding loads each key once for all of them."""
    attention = Attention.of(group)
    _, heads, queries, _ = attention.scores_shape
    if not isinstance(attention, SdpaForward) or group.reductions:
        return 1
    sharing = math.gcd(heads // attention.k.shape[1], heads // attention.v.shape[1])
    return max(count for count in range(1, max(1, config.block_m // queries) + 1) if sharing % count == 0)


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_triton(group, device)
    attention = Attention.of(group)
    operands = attention.operand_type
    found = []
    for tf32 in (0, 1) if operands is DataType.FLOAT else (0,):
        notes = frozenset([NumericalNote.TENSOR_CORE] if tf32 or operands.size == 2 else [])
        configs = [config for shape in _SHAPES if (config := _fitted(group, *shape, tf32, device))]
        timed = [Candidate(*_with_best_splits(group, config, device), notes) for config in configs]
        found += sorted(timed, key=lambda candidate: candidate.microseconds)[:_KEPT]
    return found


def best_config(group: Group, device: Device) -> Config:
    return min(candidates(group, device), key=lambda candidate: candidate.microseconds).config


def _with_best_splits(group: Group, config: Config, device: Device) -> tuple[Config, float]:
    """The config with the splits that suit the batches of the group's bucket, and its time for the largest."""
    batch = Attention.of(group).batch
    batches = [size_at(batch, each) for each in typical_batches(largest_batch_of(batch))]
    configs = [config._replace(splits=count) for count in (SPLITS if isinstance(group.anchor, SdpaForward) else (1,))]
    best = min(configs, key=lambda config: math.prod(_microseconds(group, config, each, device) for each in batches))
    return best, _microseconds(group, best, batches[-1], device)


def _loads_vectors(group: Group, port: str) -> bool:
    """Whether an operand's rows are made of whole, aligned vectors."""
    for tensor in group.prologue_inputs(Attention.of(group).ports[port]):
        *outer, innermost = tensor.layout.axes
        lanes = VECTOR_BYTES // tensor.data_type.size
        counts = [tensor.layout.run(3), *(factor.stride for axis in outer for factor in axis)]
        if innermost and not (tensor.is_aligned and all(count % lanes == 0 for count in counts)):
            return False
    return True


def _fitted(group: Group, block_m: int, block_n: int, tf32: int, device: Device) -> Config | None:
    """The config of this tile with the fewest warps and the most stages that fit an SM, if any do."""
    attention = Attention.of(group)
    operands, is_forward = attention.operand_type, isinstance(attention, SdpaForward)
    has_vectors = all(_loads_vectors(group, port) for port in ("q", "k", "v", "do") if port in attention.ports)
    config = Config(
        block_m, block_n, _WIDEST_ROW // operands.size if has_vectors else _WIDEST_SCATTERED_ROW, 4, 1, tf32
    )
    block_k, block_v = config.head_block(attention.q.shape[3]), config.head_block(attention.v.shape[3])

    columns = block_v + 3 * block_n // 2 if is_forward else block_k + block_v + 2 * block_n
    sums = block_m * columns * operands.register_type.size // 4
    in_parts = operands is DataType.FLOAT and not tf32
    most_sums = _MOST_DOUBLE_SUMS if operands is DataType.DOUBLE else _MOST_SUMS_IN_PARTS if in_parts else _MOST_SUMS
    warps = next((warps for warps in (4, 8) if sums <= most_sums * 32 * warps), None)

    own = block_m * (block_k if is_forward else block_k + block_v) * (6 if in_parts else operands.size)
    scores = sum(block_m * tensor.data_type.size for tensor in score_tensors(attention))
    step = block_n * ((block_k + block_v) * operands.size + scores)
    spare = 4 * block_m * block_n  # for changes of layout
    stages = next((stages for stages in (3, 2, 1) if own + stages * step + spare <= device.shared_bytes), None)
    if not is_forward and warps == 4 and own + 2 * step <= device.shared_bytes // 2 < own + 3 * step:
        stages = 2  # which leaves room for a second program
    return config._replace(warps=warps, stages=stages) if warps and stages else None


def _microseconds(group: Group, config: Config, batch: int, device: Device) -> float:
    attention = Attention.of(group)
    largest_batch, heads, queries, keys = map(int, attention.scores_shape)
    sizes = attention.q.shape[3], attention.v.shape[3]
    width = sum(config.head_parts(size) * config.head_block(size) for size in sizes)
    rate = _CORE_RATE
    if attention.operand_type is not DataType.DOUBLE:
        passes = 1 if attention.operand_type.size == 2 else 2 if config.tf32 else _PASSES_IN_PARTS
        rate = device.tensor_core_rate // passes * min(config.block_m, 64) // 64

    def launch(own: int, others: int, products: float) -> float:
        """For a kernel with this many products over a head's width in each step."""
        scores = config.block_m * config.block_n
        step = _STEP_CYCLES[config.warps] + scores / _SCORES_PER_CYCLE + scores * products * width / 2 / rate
        program = cdiv(others, config.block_n * config.splits) * step + config.block_m * width / _ELEMENTS_PER_CYCLE
        programs = batch * heads // packed_heads(group, config) * cdiv(own, config.block_m) * config.splits
        return cdiv(programs, device.multiprocessors) * program / device.cycles_per_microsecond

    if isinstance(attention, SdpaForward):
        computing = launch(queries, keys, 2)
    else:
        computing = launch(queries, keys, 3) + launch(keys, queries, 4)
    memory = memory_microseconds(int(group.traffic) * batch // largest_batch, device)
    extra = 0.0 if isinstance(attention, SdpaForward) else delta_microseconds(attention, device)
    if config.splits > 1:
        partials = batch * heads * queries * config.splits * sizes[1] * attention.operand_type.register_type.size
        extra = LAUNCH_MICROSECONDS + memory_microseconds(2 * partials, device)
    return LAUNCH_MICROSECONDS + max(computing, memory) + min(computing, memory) / 10 + extra


def delta_microseconds(attention: Attention, device: Device) -> float:
    return LAUNCH_MICROSECONDS + memory_microseconds(attention.ports["o"].nbytes + attention.ports["do"].nbytes, device)
