"""From a config to all that the Hopper kernel's launch needs: its operands' views, its blocks and its shared memory."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton

from ....layouts import DataType
from ...engine.protocol import Declined
from ...gemm.copies import channels_last
from ...hopper.budgets import RESERVED_SHARED_BYTES
from ...hopper.tma import TmaView, tma_view
from ...ir.size import cdiv
from ...ir.tensor import Tensor
from ...passes.group import Group
from ...program.device import Device
from ..constants import Constants, constants_of
from ..hooks import epilogue_results
from ..operations import SdpaForward

CONSUMER_ROWS = 64
"""The queries of one consumer, which is a warpgroup."""
KEY_STAGES = 2
"""Of k, and likewise of v. More gain nothing."""
OPERAND_BYTES = 2
_LARGEST_HEAD = 256
_MOST_SUMS = {2: 208, 3: 128}  # registers of a thread for o, the scores and the weights, by the number of consumers


class Config(NamedTuple):
    """The knobs: the consumers, each with 64 queries, and the keys of one step."""

    consumers: int
    block_n: int


class KeyBlocks(NamedTuple):
    """The blocks of keys that a tile of queries walks, from the last one down. Each count includes those before it."""

    last: int
    masked: int
    """The steps that reach past the band's right edge or the last key. It is at least 1."""
    clear: int
    """The steps before those that reach past the band's left edge."""
    steps: int


class Roles(NamedTuple):
    """The constexpr `P` of the Hopper kernel: what its roles need beyond `G`."""

    consumers: int
    blocks: KeyBlocks | None
    """Those of every tile, if they are the same. Otherwise a table has them."""
    masks_first: bool
    """Whether any tile needs a mask in its first step, in later ones up to `masked`, and in those from `clear` on."""
    masks_right: bool
    masks_left: bool
    changes_scores: bool
    """Whether there is a bias, a mask or ALiBi. Without them the scale joins the exponential's own factor."""


@dataclass(frozen=True)
class KernelPlan:
    """One config of the kernel for one group."""

    G: Constants
    P: Roles
    sources: tuple[Tensor, ...]
    """q, k and v."""
    views: tuple[TmaView, ...]
    """Of the sources, or of copies of those that TMA cannot read."""
    staged: TmaView | None
    """The result that leaves by TMA, if one does. The epilogue stores the others itself."""
    blocks: tuple[KeyBlocks, ...]
    """For each tile of one head's queries."""


def plan_kernel(group: Group, config: Config, device: Device, ids: tuple[int, ...] = (-1, -1, -1)) -> KernelPlan:
    """Raises Declined if the kernel cannot run this way. `ids` are for the copies of q, k and v."""
    attention = group.anchor_as(SdpaForward)
    _require_supported(attention)
    block_k, block_v = (max(16, triton.next_power_of_2(x.shape[3])) for x in (attention.q, attention.v))
    G = constants_of(attention, CONSUMER_ROWS * config.consumers, config.block_n, block_k, block_v)
    changes_scores = bool(attention.bias or attention.mask or attention.desc.alibi)
    if block_v // 2 + G.block_n * (5 if changes_scores else 3) // 4 > _MOST_SUMS[config.consumers]:
        raise Declined(f"{config.consumers} consumers lack the registers for {G.block_n} keys and {block_v} columns")

    spare = device.shared_bytes - RESERVED_SHARED_BYTES
    spare -= (G.block_m * block_k + KEY_STAGES * G.block_n * (block_k + block_v)) * OPERAND_BYTES
    if spare < 0:
        raise Declined(f"{KEY_STAGES} stages of {G.block_n} keys do not fit in shared memory")
    results = (tensor for tensor in epilogue_results(group) if tensor.shape == group.domain)
    views = (tma_view(t, t.layout, written=True) for t in results if t.data_type.size == OPERAND_BYTES)
    has_room = spare >= G.block_m * block_v * OPERAND_BYTES
    staged = next((view for view in views if view and not view.lanes and has_room), None)

    blocks = _key_blocks(G)
    P = Roles(
        config.consumers,
        blocks=blocks[0] if len(set(blocks)) == 1 else None,
        masks_first=G.keys % G.block_n > 0 or G.right_reach is not None or G.left_reach is not None,
        masks_right=any(tile.masked > 1 for tile in blocks),
        masks_left=any(tile.clear < tile.steps for tile in blocks),
        changes_scores=changes_scores,
    )
    operands = (attention.q, attention.k, attention.v)
    sources, operand_views = zip(*(_read(group, x, uid) for x, uid in zip(operands, ids, strict=True)), strict=True)
    return KernelPlan(G, P, sources, operand_views, staged, blocks)


def _require_supported(attention: SdpaForward) -> None:
    if attention.operand_type not in (DataType.HALF, DataType.BFLOAT16):
        raise Declined(f"it takes HALF and BFLOAT16, and not {attention.operand_type}")
    if (size := max(attention.q.shape[3], attention.v.shape[3])) > _LARGEST_HEAD:
        raise Declined(f"it takes head sizes up to {_LARGEST_HEAD}, and not {size}")
    if attention.seq_len_q or attention.seq_len_kv or attention.page_tables:
        raise Declined("it loads whole blocks of keys, so it takes neither lengths nor pages")
    if attention.desc.dropout_probability:
        raise Declined("it takes no dropout")


def _read(group: Group, operand: Tensor, uid: int) -> tuple[Tensor, TmaView]:
    """An operand's source, and its view if TMA can read it as it is, or else that of a copy."""
    source, data_type = group.behind_views(operand), group.anchor_as(SdpaForward).operand_type
    if source.data_type is data_type and source.shape == operand.shape and not group.prologue_of(source):
        view = tma_view(source, source.layout)
        if view and not view.lanes:
            return source, view
    copy = channels_last(operand, [3], data_type, uid)
    view = tma_view(copy, copy.layout)
    if view is None:
        raise Declined(f"TMA cannot address {operand.name}")
    return operand, view


@functools.lru_cache(maxsize=64)
def _key_blocks(G: Constants) -> tuple[KeyBlocks, ...]:
    """A tile that sees no key takes one step too, in which all are masked."""
    shift, found = (G.keys - G.queries) * G.bottom_right, []
    for row in range(0, G.queries, G.block_m):
        first, last = row + shift, min(row + G.block_m, G.queries) - 1 + shift  # the keys on their diagonals
        start, clear_start, clear_end, end = 0, 0, G.keys // G.block_n, cdiv(G.keys, G.block_n)
        if G.right_reach is not None:
            end = min(end, max(last + G.right_reach, 0) // G.block_n + 1)
            clear_end = min(clear_end, max(first + G.right_reach + 1, 0) // G.block_n)
        if G.left_reach is not None:
            start = min(max(first - G.left_reach, 0) // G.block_n, end - 1)
            clear_start = cdiv(max(last - G.left_reach, 0), G.block_n)
        masked = min(max(end - clear_end, 1), end - start)
        found.append(KeyBlocks(end - 1, masked, max(end - clear_start, masked), end - start))
    return tuple(found)
