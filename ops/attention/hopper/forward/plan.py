"""From a config to the forward kernel's constants and its use of shared memory."""

from typing import NamedTuple

from ....engine.protocol import Declined
from ....hopper.budgets import RESERVED_SHARED_BYTES
from ....hopper.tma import TmaView
from ....passes.group import Group
from ....program.device import Device
from ...constants import Constants, constants_of
from ...hooks import epilogue_results
from ...problem import Attention
from ..operands import CONSUMER_ROWS, OPERAND_BYTES, head_block, staged_columns, staged_result

KEY_STAGES = 2
"""Of k, and likewise of v. More gain nothing."""
_MOST_SUMS = {2: 208, 3: 128}  # registers of a thread for o, the scores and the weights, by the number of consumers


class Config(NamedTuple):
    """The knobs: the consumers, each with 64 queries, and the keys of one step."""

    consumers: int
    block_n: int


class KernelPlan(NamedTuple):
    """One config of the kernel for one group."""

    G: Constants
    own_stages: int
    """Of each consumer's q. With two, the next tile's is loaded early."""
    staged: TmaView | None
    """The result that leaves by TMA, if one does. The epilogue stores the others itself."""


def plan_kernel(group: Group, config: Config, device: Device) -> KernelPlan:
    """Raises Declined if the kernel cannot run this way."""
    attention = Attention.of(group)
    block_k, block_v = head_block(attention.q), head_block(attention.v)
    G = constants_of(attention, CONSUMER_ROWS * config.consumers, config.block_n, block_k, block_v)
    if block_v // 2 + G.block_n * (5 if G.changes_scores or G.has_dropout else 3) // 4 > _MOST_SUMS[config.consumers]:
        raise Declined(f"{config.consumers} consumers lack the registers for {G.block_n} keys and {block_v} columns")

    own_bytes = G.block_m * block_k * OPERAND_BYTES
    spare = device.shared_bytes - RESERVED_SHARED_BYTES - own_bytes
    spare -= KEY_STAGES * G.block_n * (block_k + block_v) * OPERAND_BYTES
    if spare < 0:
        raise Declined(f"{KEY_STAGES} stages of {G.block_n} keys do not fit in shared memory")
    spare -= G.block_m * staged_columns(attention.v) * OPERAND_BYTES
    staged = staged_result(x for x in epilogue_results(group) if x.shape == group.domain) if spare >= 0 else None
    return KernelPlan(G, 2 if spare >= own_bytes else 1, staged)
