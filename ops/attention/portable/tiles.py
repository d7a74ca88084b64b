"""The configs of attention's portable kernels, and their estimated times."""

import math
from typing import NamedTuple

import triton

from ....layouts import DataType
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds, overlapped
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, powers_of_two, require_triton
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
_SPLITTING_ROWS = 640  # FLOAT takes six products of parts, and splitting a block takes as long as one of so many rows
_STEP_CYCLES = {4: 200, 8: 500}  # whatever the tile, by its warps: two small programs on an SM hide each other's
_ELEMENTS_PER_CYCLE = 20  # of a program's own rows, which it loads and stores
_SCORES_PER_CYCLE = 12  # that an SM masks, exponentiates and rounds
_CHANGED_SCORE_CYCLES = 0.07  # more for each, with dropout, and again with a bias or its like
_ALONE = 2  # how many times as long a program of four warps takes if no other on its SM hides its waits
_CORE_RATE = 32  # multiply-adds of an SM in a cycle, without the tensor cores
_KEPT = 4
_WGMMA_ROWS = 64  # a tile with fewer is multiplied by mma.sync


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
    if not found:
        raise Declined("what its scores read does not fit in shared memory, even for the smallest tile")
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


def check(group: Group, config: Config, device: Device) -> None:
    """ptxas 12.8 can give a wgmma a wild descriptor if the head size is not innermost in its shared memory."""
    if config.block_m >= _WGMMA_ROWS and not _loads_vectors(group):
        raise Declined(f"its rows are not whole, aligned vectors, so block_m must be under {_WGMMA_ROWS}")


def _loads_vectors(group: Group) -> bool:
    """Whether the operands' rows are made of whole, aligned vectors."""
    operands = (x for port, x in Attention.of(group).ports.items() if port in ("q", "k", "v", "do"))
    for tensor in (source for operand in operands for source in group.prologue_inputs(operand)):
        *outer, innermost = tensor.layout.axes
        lanes = VECTOR_BYTES // tensor.data_type.size
        counts = [tensor.layout.run(3), *(factor.stride for axis in outer for factor in axis)]
        if innermost and not (tensor.is_aligned and all(count % lanes == 0 for count in counts)):
            return False
    return True


def _fitted(group: Group, block_m: int, block_n: int, tf32: int, device: Device) -> Config | None:
    """The config of this tile with the fewest warps and the most stages that fit an SM, if any do."""
    attention, has_vectors = Attention.of(group), _loads_vectors(group)
    operands, is_forward = attention.operand_type, isinstance(attention, SdpaForward)
    if (block_m >= _WGMMA_ROWS and not has_vectors) or (block_n > 64 and not (is_forward and operands.size == 2)):
        return None
    block_d = _WIDEST_ROW // operands.size if has_vectors else _WIDEST_SCATTERED_ROW
    config = Config(block_m, block_n, block_d, 4, 1, tf32)
    block_k, block_v = config.head_block(attention.q.shape[3]), config.head_block(attention.v.shape[3])

    columns = block_v + 3 * block_n // 2 if is_forward else block_k + block_v + 2 * block_n
    sums = block_m * columns * operands.register_type.size // 4
    most_sums, choices = _MOST_DOUBLE_SUMS if operands is DataType.DOUBLE else _MOST_SUMS, [4, 8]
    if operands is DataType.FLOAT and not tf32:  # two warpgroups on the same rows would each split all the operands
        most_sums, choices = _MOST_SUMS_IN_PARTS, [4, 8] if block_m > _WGMMA_ROWS else [4]
    warps = next((warps for warps in choices if sums <= most_sums * 32 * warps), None)

    needed = {stages: _shared_bytes(attention, config._replace(stages=stages)) for stages in (3, 2, 1)}
    spare = 4 * block_m * block_n  # for changes of layout
    stages = next((stages for stages, size in needed.items() if size + spare <= device.shared_bytes), None)
    if not is_forward and warps == 4 and needed[2] <= device.shared_bytes // 2 < needed[3]:
        stages = 2  # which leaves room for a second program
    return config._replace(warps=warps, stages=stages) if warps and stages else None


def _shared_bytes(attention: Attention, config: Config) -> int:
    """What a program's own rows and its stages take."""
    size = attention.operand_type.size
    block_k, block_v = config.head_block(attention.q.shape[3]), config.head_block(attention.v.shape[3])
    own = config.block_m * (block_k if isinstance(attention, SdpaForward) else block_k + block_v)
    own *= 6 if attention.operand_type is DataType.FLOAT and not config.tf32 else size  # three parts of two bytes
    scores = sum(config.block_m * tensor.data_type.size for tensor in score_tensors(attention))
    return own + config.stages * config.block_n * ((block_k + block_v) * size + scores)


def _microseconds(group: Group, config: Config, batch: int, device: Device) -> float:
    attention = Attention.of(group)
    largest_batch, heads, queries, keys = map(int, attention.scores_shape)
    sizes = attention.q.shape[3], attention.v.shape[3]
    width = sum(config.head_parts(size) * config.head_block(size) for size in sizes)
    changes, rate = attention.changes_scores + bool(attention.desc.dropout_probability), _CORE_RATE
    if attention.operand_type is not DataType.DOUBLE:
        passes = 1 if attention.operand_type.size == 2 else 2 if config.tf32 else 6 + _SPLITTING_ROWS // config.block_m
        rate = device.tensor_core_rate // passes * min(config.block_m, _WGMMA_ROWS) // _WGMMA_ROWS

    has_room_for_two = 2 * _shared_bytes(attention, config) <= device.shared_bytes

    def launch(own: int, others: int, products: float) -> float:
        """For a kernel with this many products over a head's width in each step."""
        scores = config.block_m * config.block_n
        score = 1 / _SCORES_PER_CYCLE + changes * _CHANGED_SCORE_CYCLES + products * width / 2 / rate
        step = _STEP_CYCLES[config.warps] + scores * score
        program = cdiv(others, config.block_n * config.splits) * step + config.block_m * width / _ELEMENTS_PER_CYCLE
        programs = batch * heads // packed_heads(group, config) * cdiv(own, config.block_m) * config.splits
        turns = cdiv(programs, device.multiprocessors)
        if config.warps == 4 and has_room_for_two:
            turns = max(turns, _ALONE)
        elif config.warps == 4 and config.block_m >= _WGMMA_ROWS:
            turns *= _ALONE
        return turns * program / device.cycles_per_microsecond

    if isinstance(attention, SdpaForward):
        computing = launch(queries, keys, 2)
    else:
        computing = launch(queries, keys, 3) + launch(keys, queries, 4)
    memory = memory_microseconds(int(group.traffic) * batch // largest_batch, device)
    extra = 0.0 if isinstance(attention, SdpaForward) else delta_microseconds(attention, device)
    if config.splits > 1:
        partials = batch * heads * queries * config.splits * sizes[1] * attention.operand_type.register_type.size
        extra = LAUNCH_MICROSECONDS + memory_microseconds(2 * partials, device)
    return LAUNCH_MICROSECONDS + overlapped(computing, memory) + extra


def delta_microseconds(attention: Attention, device: Device) -> float:
    return LAUNCH_MICROSECONDS + memory_microseconds(attention.ports["o"].nbytes + attention.ports["do"].nbytes, device)
