"""The sizes and settings that attention's kernels are compiled for. The exact lengths are not among them."""

from typing import NamedTuple

from ..ir.size import SizeFormula, cdiv, formula_of
from .descriptor import DiagonalAlignment
from .problem import LONGEST, Attention

_FEW, _ROUNDING = 256, 16


class Constants(NamedTuple):
    """The constexpr `G` of attention's kernels."""

    batch: SizeFormula
    heads: int
    k_group: int
    """The query heads that share a head of k, as `v_group` do one of v."""
    v_group: int
    k_size: int
    """The head size of q and k, as `v_size` is that of v and o."""
    v_size: int
    left_reach: int | None
    """The most keys before its diagonal that a query sees, as `right_reach` are after it."""
    right_reach: int | None
    bottom_right: bool
    few_walked: int | None
    """If a program walks only a few rows, their number rounded up. Knowing it is then worth a kernel of its own."""
    alibi_heads: int
    """With ALiBi, the largest power of two that is at most `heads`. Otherwise 0."""
    changes_scores: bool
    has_score_gradient: bool
    has_lengths: bool
    has_dropout: bool
    empty_rows_give_nan: bool
    block_m: int
    """A program's own rows, as `block_n` are those of one step."""
    block_n: int
    block_k: int
    """The block of q's and k's head size, as `block_v` is that of v's."""
    block_v: int
    tf32: bool


def constants_of(
    attention: Attention,
    block_m: int,
    block_n: int,
    block_k: int,
    block_v: int,
    tf32: bool = False,
    keys_down: bool = False,
) -> Constants:
    """For a kernel whose own rows are queries, or with `keys_down` keys."""
    batch, heads, queries, keys = attention.scores_shape
    walked, is_decoding = queries if keys_down else keys, queries < _ROUNDING
    desc, k_size, v_size = attention.desc, attention.q.shape[3], attention.v.shape[3]
    return Constants(
        formula_of(batch),
        heads,
        k_group=heads // attention.k.shape[1],
        v_group=heads // attention.v.shape[1],
        k_size=k_size,
        v_size=v_size,
        left_reach=None if desc.left_bound is None else min(desc.left_bound - 1, LONGEST),
        right_reach=None if desc.right_bound is None else min(desc.right_bound, LONGEST),
        bottom_right=desc.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT,
        few_walked=None if walked > _FEW or is_decoding else cdiv(walked, _ROUNDING) * _ROUNDING,
        alibi_heads=2 ** (heads.bit_length() - 1) if desc.alibi else 0,
        changes_scores=attention.changes_scores,
        has_score_gradient=bool(attention.score_gradient),
        has_lengths=attention.has_lengths,
        has_dropout=desc.dropout_probability > 0,
        empty_rows_give_nan=attention.empty_rows_give_nan,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        block_v=block_v,
        tf32=tf32,
    )
