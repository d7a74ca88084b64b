"""From a config to the backward kernel's launches: what each computes, its constants and its use of shared memory."""

from typing import NamedTuple

from ....engine.protocol import Declined
from ....hopper.budgets import RESERVED_SHARED_BYTES
from ....hopper.tma import TmaView
from ....passes.group import Group
from ....program.device import Device
from ...constants import Constants, constants_of
from ...hooks import epilogue_results
from ...operations import SdpaGradients
from ..operands import CONSUMER_ROWS, OPERAND_BYTES, head_block, staged_columns, staged_result

CONSUMERS = 2
"""A third gains nothing."""
_MOST_SUMS = 208  # registers of a thread for the gradients and a step's tiles
_MOST_COLUMNS = 256  # of dk and dv together in one launch
_FEWEST_STAGES, _MOST_STAGES = 2, 4
_COLUMN_BYTES = 8  # a query's statistic and its delta


class Config(NamedTuple):
    """The knobs: the keys of one step towards dq, and the queries of one step towards dk and dv."""

    key_step: int
    query_step: int


class Roles(NamedTuple):
    """The constexpr `P` of the backward kernel: what its roles need beyond `G`."""

    keys_down: bool
    """Whether its own rows are keys."""
    group: int
    """The query heads that a tile walks."""
    sums_ds: bool
    """Whether it computes dq or dk, as `sums_weights` says for dv."""
    sums_weights: bool
    stages: int
    own_stages: int
    """Of each consumer's own rows. With two, the next tile's are loaded early."""


class KernelPlan(NamedTuple):
    """One launch of the kernel."""

    ports: tuple[str, ...]
    """The gradients that it computes."""
    G: Constants
    P: Roles
    staged: dict[str, TmaView | None]
    """For each gradient, the result that leaves by TMA, if one does. The hooks store the others themselves."""


def launched_ports(group: Group) -> list[tuple[str, ...]]:
    """The gradients of each launch. dk and dv share one if they fit the registers."""
    backward = group.anchor_as(SdpaGradients)
    wanted = tuple(port for port in ("dk", "dv") if backward.ports.get(port) in group.stored)
    is_shared = head_block(backward.k) + head_block(backward.v) <= _MOST_COLUMNS
    launches: list[tuple[str, ...]] = [wanted] if wanted and is_shared else [(port,) for port in wanted]
    return [*launches, ("dq",)] if epilogue_results(group) else launches


def plan_kernel(group: Group, ports: tuple[str, ...], block_n: int, device: Device) -> KernelPlan:
    """Raises Declined if the kernel cannot run this way."""
    backward = group.anchor_as(SdpaGradients)
    keys_down, sums_ds = ports != ("dq",), ports != ("dv",)
    blocks = CONSUMER_ROWS * CONSUMERS, block_n, head_block(backward.q), head_block(backward.v)
    G = constants_of(backward, *blocks)
    if keys_down:  # with its steps unrolled, ptxas runs out of registers
        G = G._replace(few_walked=None)
    columns = sum(head_block(backward.ports[port]) for port in ports)
    step_tiles = 1 + sums_ds + (G.changes_scores or G.has_dropout) / 2
    if (columns + step_tiles * block_n) / 2 > _MOST_SUMS:
        raise Declined(f"its consumers lack the registers for steps of {block_n} rows and {columns} columns")

    own_bytes = G.block_m * (G.block_k + G.block_v * sums_ds) * OPERAND_BYTES
    stage_bytes = block_n * ((G.block_k + G.block_v) * OPERAND_BYTES + _COLUMN_BYTES * keys_down)
    spare = device.shared_bytes - RESERVED_SHARED_BYTES - own_bytes - _FEWEST_STAGES * stage_bytes
    if spare < 0:
        raise Declined(f"{_FEWEST_STAGES} stages of {block_n} rows do not fit in shared memory")
    staged = {}
    for port in ports:
        results = (
            [backward.ports[port]] if keys_down else [x for x in epilogue_results(group) if x.shape == group.domain]
        )
        staging_bytes = G.block_m * staged_columns(backward.ports[port]) * OPERAND_BYTES
        staged[port] = staged_result(results) if spare >= staging_bytes else None
        spare -= staging_bytes if staged[port] else 0
    own_stages = 2 if spare >= own_bytes + stage_bytes else 1
    stages = min(_FEWEST_STAGES + (spare - (own_stages - 1) * own_bytes) // stage_bytes, _MOST_STAGES)
    P = Roles(keys_down, G.heads // backward.ports[ports[0]].shape[1], sums_ds, "dv" in ports, stages, own_stages)
    return KernelPlan(ports, G, P, staged)


def plan_kernels(group: Group, config: Config, device: Device) -> list[KernelPlan]:
    return [
        plan_kernel(group, ports, config.key_step if "dq" in ports else config.query_step, device)
        for ports in launched_ports(group)
    ]
