"""The `hopper_attention` engine."""

import itertools

from ....codegen.names import kernel_name
from ....engine.cost import LAUNCH_MICROSECONDS, memory_microseconds, overlapped
from ....engine.notes import NumericalNote
from ....engine.protocol import Candidate, Declined, Engine
from ....hopper.budgets import LAUNCH_REGISTERS, WARPGROUP
from ....ir.tensor import Scratch
from ....passes.group import Group
from ....program.device import Device
from ....program.launch import Immediate, Launch
from ...constants import Constants
from ...hooks import Hooks
from ...operations import SdpaForward
from ...portable.engine import lower_rng_dump
from ...problem import Attention
from ..operands import CONSUMER_ROWS, Operands, require_supported, result_maps
from ..walk import Walk
from .plan import Config, plan_kernel

_KNOBS = {"consumers": (2, 3), "block_n": (64, 128)}
# Fitted on an H100. A score takes cycles for its softmax and for each column of k and v, by the number of consumers.
_SOFTMAX_CYCLES = {2: 0.055, 3: 0.034}
_COLUMN_CYCLES = {2: 1 / 3000, 3: 1 / 2400}
_CHANGED_SCORE_CYCLES = 0.12
_STEP_CYCLES = 380
_TILE_CYCLES = 850


def _step_cycles(G: Constants) -> float:
    consumers = G.block_m // CONSUMER_ROWS
    softmax = _SOFTMAX_CYCLES[consumers] + _CHANGED_SCORE_CYCLES * (G.changes_scores + G.has_dropout)
    return _STEP_CYCLES + G.block_m * G.block_n * (softmax + (G.block_k + G.block_v) * _COLUMN_CYCLES[consumers])


def candidates(group: Group, device: Device) -> list[Candidate]:
    attention = Attention.of(group)
    require_supported(attention, device)
    fixed = LAUNCH_MICROSECONDS + Operands(group, "qkv", Scratch()).copy_microseconds(device)
    found, refusals = [], []
    for config in itertools.starmap(Config, itertools.product(*_KNOBS.values())):
        try:
            G = plan_kernel(group, config, device).G
        except Declined as reason:
            refusals.append(str(reason))
            continue
        computing = Walk.of_queries(attention, G).microseconds(_TILE_CYCLES, _step_cycles(G), device)
        microseconds = fixed + overlapped(computing, memory_microseconds(group.traffic, device))
        found.append(Candidate(config, microseconds, frozenset({NumericalNote.TENSOR_CORE})))
    if not found:
        raise Declined(refusals[0])
    return found


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    from .kernel import hopper_attention_kernel  # only a Triton that `candidates` knows is sure to import it

    attention, hooks, operands = Attention.of(group), Hooks(group), Operands(group, "qkv", scratch)
    G, own_stages, staged = plan_kernel(group, config, device)
    walk = Walk.of_queries(attention, G)
    tiles, schedule = len(walk.steps), walk.schedule(_TILE_CYCLES, _step_cycles(G), device)
    constants = {
        "G": G,
        "OWN_STAGES": own_stages,
        "SAMPLE": hooks.sample(),
        "SCORE": hooks.score(),
        **hooks.finishing_softmax(),
    }
    epilogue = hooks.epilogue((tiles * config.consumers, 1), device, scratch, [staged.tensor] if staged else [])
    maps = [operands.tensor_map("q", CONSUMER_ROWS), *(operands.tensor_map(port, G.block_n) for port in "kv")]
    outputs = result_maps(staged, attention.ragged_offset_q is not None)
    main = Launch(
        hopper_attention_kernel,
        schedule.programs,
        (hooks.arguments.collected(), *maps, outputs, Immediate(tiles), schedule),
        {**constants, "EPILOGUE": epilogue.hook, "USE_PDL": device.has_pdl},
        WARPGROUP,
        registers=LAUNCH_REGISTERS[config.consumers + 1],
        extra_warps=WARPGROUP * config.consumers,
        name=kernel_name("hopper_attention", group, (G.block_m, G.block_n)),
    )
    return [*operands.copies(device), main, *epilogue.finishing, *lower_rng_dump(group, device)]


def check(group: Group, config: Config, device: Device) -> None:
    plan_kernel(group, config, device)


HOPPER_ATTENTION = Engine("hopper_attention", (SdpaForward,), Config, candidates, lower, _KNOBS, check, portable=False)
