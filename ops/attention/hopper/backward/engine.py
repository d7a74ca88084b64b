"""The `hopper_attention_gradients` engine. delta and the bias's gradient come from the portable kernels."""

import contextlib
import itertools

from ....codegen.names import kernel_name
from ....engine.cost import LAUNCH_MICROSECONDS, memory_microseconds, overlapped
from ....engine.notes import NumericalNote
from ....engine.protocol import Candidate, Declined, Engine
from ....hopper.budgets import LAUNCH_REGISTERS, WARPGROUP
from ....ir.tensor import Scratch, Tensor
from ....passes.group import Group
from ....program.device import Device
from ....program.launch import Immediate, Launch
from ...hooks import Hooks, rows_space
from ...operations import SdpaGradients
from ...portable import tiles as portable
from ...portable.engine import lower_bias_gradient, lower_delta, lower_rng_dump
from ...problem import Attention
from ..operands import CONSUMER_ROWS, Operands, require_supported, result_maps
from ..walk import Walk
from .plan import CONSUMERS, Config, KernelPlan, launched_ports, plan_kernel, plan_kernels

_STEPS = (32, 64, 128)
_KNOBS = dict.fromkeys(Config._fields, _STEPS)
_PORTS = ("q", "k", "v", "do")
_KEPT = 2
# Fitted on an H100. A score takes cycles for its weight and gradient, and for each column of each product.
_SCORE_CYCLES = 0.02
_COLUMN_CYCLES = 1 / 2200
_CHANGED_SCORE_CYCLES = 0.07
_STEP_CYCLES = 200
_TILE_CYCLES = 2500


def _step_cycles(plan: KernelPlan) -> float:
    G, P = plan.G, plan.P
    columns = G.block_k * (1 + P.sums_ds) + G.block_v * (P.sums_ds + P.sums_weights)
    score = _SCORE_CYCLES + _CHANGED_SCORE_CYCLES * (G.changes_scores + G.has_dropout)
    return _STEP_CYCLES + G.block_m * G.block_n * (score + columns * _COLUMN_CYCLES)


def _walk(attention: Attention, plan: KernelPlan) -> Walk:
    return Walk.of_keys(attention, plan.G, plan.P.group) if plan.P.keys_down else Walk.of_queries(attention, plan.G)


def _best_steps(group: Group, launches: list[tuple[str, ...]], device: Device) -> list[tuple[float, int]]:
    """The estimated times of these launches with the steps that suit them best, and those steps."""
    found, memory = [], memory_microseconds(group.traffic, device) * 2 / 3
    for block_n in _STEPS:
        with contextlib.suppress(Declined):
            plans = [plan_kernel(group, ports, block_n, device) for ports in launches]
            times = [_walk(Attention.of(group), x).microseconds(_TILE_CYCLES, _step_cycles(x), device) for x in plans]
            found.append((sum(LAUNCH_MICROSECONDS + overlapped(time, memory) for time in times), block_n))
    return sorted(found)[: _KEPT if launches else 1]


def candidates(group: Group, device: Device) -> list[Candidate]:
    backward, launches = group.anchor_as(SdpaGradients), launched_ports(group)
    require_supported(backward, device)
    if backward.k.shape[1] != backward.v.shape[1]:
        raise Declined("it keeps a tile of k together with one of v, so it needs as many heads of each")
    if not launches:
        raise Declined("it computes dq, dk and dv, and none of them is stored")
    fixed = portable.delta_microseconds(backward, device) + Operands(group, _PORTS, Scratch()).copy_microseconds(device)
    of_queries = _best_steps(group, [ports for ports in launches if "dq" in ports], device)
    of_keys = _best_steps(group, [ports for ports in launches if "dq" not in ports], device)
    return [
        Candidate(Config(key_step, query_step), fixed + first + second, frozenset({NumericalNote.TENSOR_CORE}))
        for (first, key_step), (second, query_step) in itertools.product(of_queries, of_keys)
    ]


def lower(group: Group, config: Config, device: Device, scratch: Scratch) -> list[Launch]:
    operands = Operands(group, _PORTS, scratch)
    delta, first = lower_delta(group, device, scratch)
    launches = [*operands.copies(device), first]
    if group.anchor_as(SdpaGradients).d_bias:
        launches += lower_bias_gradient(group, portable.best_config(group, device), device, delta)
    for plan in plan_kernels(group, config, device):
        launches += _lower_kernel(group, plan, operands, delta, device, scratch)
    return launches + lower_rng_dump(group, device)


def _lower_kernel(
    group: Group, plan: KernelPlan, operands: Operands, delta: Tensor, device: Device, scratch: Scratch
) -> list[Launch]:
    from .kernel import hopper_gradient_kernel  # only a Triton that `candidates` knows is sure to import it

    attention, hooks, G, P = Attention.of(group), Hooks(group), plan.G, plan.P
    walk = _walk(attention, plan)
    tiles, schedule = len(walk.steps), walk.schedule(_TILE_CYCLES, _step_cycles(plan), device)
    constants = {"G": G, "P": P, "SAMPLE": hooks.sample(), "SCORE": hooks.score(with_slope=P.sums_ds)}
    constants |= {**hooks.loading_columns(delta), "STORE_DS": None, "STORE_DV": None, "USE_PDL": device.has_pdl}
    finishing: list[Launch] = []
    for port, staged in plan.staged.items():
        if port == "dq":
            returned = [staged.tensor] if staged else []
            store, finishing, _ = hooks.epilogue((tiles * CONSUMERS, 1), device, scratch, returned)
        else:
            tensor = attention.ports[port]
            store = hooks.rounding(tensor) if staged else hooks.store(tensor, rows_space(tensor.shape))
        constants["STORE_DV" if port == "dv" else "STORE_DS"] = store

    own, walked = (("k", "v"), ("q", "do")) if P.keys_down else (("q", "do"), ("k", "v"))
    is_ragged = (attention.ragged_offset_kv if P.keys_down else attention.ragged_offset_q) is not None
    arguments = (
        hooks.arguments.collected(),
        tuple(operands.tensor_map(port, CONSUMER_ROWS) for port in own[: 1 + P.sums_ds]),
        tuple(operands.tensor_map(port, G.block_n) for port in walked),
        result_maps(plan.staged.get("dq") or plan.staged.get("dk"), is_ragged),
        result_maps(plan.staged.get("dv"), is_ragged),
        Immediate(tiles),
        schedule,
    )
    main = Launch(
        hopper_gradient_kernel,
        schedule.programs,
        arguments,
        constants,
        WARPGROUP,
        registers=LAUNCH_REGISTERS[CONSUMERS + 1],
        extra_warps=WARPGROUP * CONSUMERS,
        name=kernel_name("_".join(["hopper_attention", *plan.ports]), group, (G.block_m, G.block_n)),
    )
    return [main, *finishing]


def check(group: Group, config: Config, device: Device) -> None:
    plan_kernels(group, config, device)


HOPPER_ATTENTION_GRADIENTS = Engine(
    "hopper_attention_gradients", (SdpaGradients,), Config, candidates, lower, _KNOBS, check, portable=False
)
