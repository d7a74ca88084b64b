"""The `hopper_attention` engine."""

import itertools

from ...codegen.names import kernel_name
from ...engine.cost import LAUNCH_MICROSECONDS, memory_microseconds
from ...engine.notes import NumericalNote
from ...engine.protocol import Candidate, Declined, Engine
from ...gemm.copies import repack_microseconds
from ...gemm.hopper.lowering import copy_operands
from ...hopper.budgets import LAUNCH_REGISTERS, WARPGROUP
from ...hopper.support import require_hopper
from ...ir.size import cdiv
from ...ir.tensor import Scratch
from ...passes.group import Group
from ...program.device import Device
from ...program.launch import Launch, Table
from ...program.schedule import Schedule
from ..hooks import Hooks
from ..operations import SdpaForward
from .plan import CONSUMER_ROWS, OPERAND_BYTES, Config, KernelPlan, plan_kernel

_KNOBS = {"consumers": (2, 3), "block_n": (64, 128)}
_CACHED_BYTES = 16 << 20  # of k and v, which stay in L2 while their heads' tiles run
# Fitted on an H100. A score takes cycles for its softmax and for each column of k and v, by the number of consumers.
_SOFTMAX_CYCLES = {2: 0.055, 3: 0.034}
_COLUMN_CYCLES = {2: 1 / 3000, 3: 1 / 2400}
_CHANGED_SCORE_CYCLES = 0.1
_STEP_CYCLES = 380
_TILE_CYCLES = 850


def _step_cycles(plan: KernelPlan) -> float:
    G, P = plan.G, plan.P
    softmax = _SOFTMAX_CYCLES[P.consumers] + _CHANGED_SCORE_CYCLES * P.changes_scores
    return _STEP_CYCLES + G.block_m * G.block_n * (softmax + (G.block_k + G.block_v) * _COLUMN_CYCLES[P.consumers])


def _microseconds(group: Group, plan: KernelPlan, device: Device) -> float:
    costs = [_TILE_CYCLES + tile.steps * _step_cycles(plan) for tile in plan.blocks]
    tiles = int(group.domain[0]) * plan.G.heads * len(costs)
    turns = cdiv(tiles, device.multiprocessors) if plan.P.blocks else tiles / device.multiprocessors
    computing = max(turns * sum(costs) / len(costs), *costs) / device.cycles_per_microsecond
    pairs = zip(plan.sources, plan.views, strict=True)
    copies = sum(repack_microseconds(source, view.tensor, device) for source, view in pairs)
    return LAUNCH_MICROSECONDS + copies + max(computing, memory_microseconds(group.traffic, device))


def candidates(group: Group, device: Device) -> list[Candidate]:
    require_hopper(device)
    found, refusals = [], []
    for config in map(Config._make, itertools.product(*_KNOBS.values())):
        try:
            plan = plan_kernel(group, config, device)
        except Declined as reason:
            refusals.append(str(reason))
            continue
        found.append(Candidate(config, _microseconds(group, plan, device), frozenset({NumericalNote.TENSOR_CORE})))
    if not found:
        raise Declined(refusals[0])
    return found


def _schedule(group: Group, plan: KernelPlan, device: Device) -> Schedule:
    G = plan.G
    heads_in_cache = max(1, _CACHED_BYTES // (G.keys * (G.k_size + G.v_size) * OPERAND_BYTES)) * G.k_group
    costs, heads = tuple(tile.steps for tile in plan.blocks), group.domain[0] * G.heads
    return Schedule(costs, heads, device.multiprocessors, _TILE_CYCLES / _step_cycles(plan), heads_in_cache)


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_attention_kernel  # only a Triton that `candidates` knows is sure to import it

    plan = plan_kernel(group, config, device, (scratch.new_id(), scratch.new_id(), scratch.new_id()))
    G, hooks = plan.G, Hooks(group)
    returned = [plan.staged.tensor] if plan.staged else []
    epilogue = hooks.epilogue((len(plan.blocks) * config.consumers, 1), device, scratch, returned)
    constants = {
        "G": G,
        "P": plan.P,
        "SAMPLE": hooks.sample(),
        "SCORE": hooks.score(),
        "LOAD_SINK": hooks.load_column("sink"),
        "STORE_STATS": hooks.store_stats(),
        "EPILOGUE": epilogue.hook,
        "USE_PDL": device.has_pdl,
    }
    tiles = (CONSUMER_ROWS, G.block_k), (G.block_n, G.block_k), (G.block_n, G.block_v)
    operands = [view.tensor_map([1, 1, rows], rows, size) for view, (rows, size) in zip(plan.views, tiles, strict=True)]
    staged = []
    if plan.staged:
        staged.append(plan.staged.tensor_map([1, 1, CONSUMER_ROWS], CONSUMER_ROWS, G.block_v, written=True))
    blocks = Table(tuple(itertools.chain.from_iterable(plan.blocks[:1] if plan.P.blocks else plan.blocks)))
    schedule = _schedule(group, plan, device)
    main = Launch(
        hopper_attention_kernel,
        schedule.programs,
        (hooks.arguments.collected(), *operands, tuple(staged), blocks, schedule),
        constants,
        WARPGROUP,
        registers=LAUNCH_REGISTERS[config.consumers + 1],
        extra_warps=WARPGROUP * config.consumers,
        name=kernel_name("hopper_attention", group, (G.block_m, G.block_n)),
    )
    return [*copy_operands(group, plan.sources, plan.views, device, scratch), main, *epilogue.finishing]


def check(group: Group, config: Config, device: Device) -> None:
    plan_kernel(group, config, device)


HOPPER_ATTENTION = Engine("hopper_attention", (SdpaForward,), Config, candidates, lower, _KNOBS, check, portable=False)
