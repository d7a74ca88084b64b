"""The settings of attention."""

import enum
from dataclasses import dataclass

from ...layouts.errors import BadParamError


class DiagonalAlignment(enum.Enum):
    """The corner of the scores that the diagonal passes through, with cuDNN's numbers."""

    TOP_LEFT = 0
    BOTTOM_RIGHT = 1


@dataclass(frozen=True)
class SdpaDesc:
    """Which keys a query sees, ALiBi, dropout, and the longest sequences of a ragged batch.

    A query whose diagonal is at key c sees the keys j with `c - left_bound < j <= c + right_bound`. A bound of None
    does not limit, so causal attention has a right bound of 0 and no other.
    """

    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT
    left_bound: int | None = None
    right_bound: int | None = None
    alibi: bool = False
    dropout_probability: float = 0.0
    max_seq_len_q: int | None = None
    max_seq_len_kv: int | None = None

    def __post_init__(self) -> None:
        if self.left_bound is not None and self.left_bound < 1:
            raise BadParamError(
                f"attention's left bound is {self.left_bound}, expected at least 1, since it counts the diagonal"
            )
        if self.right_bound is not None and self.right_bound < 0:
            raise BadParamError(f"attention's right bound is {self.right_bound}, expected at least 0")
        for name, longest in (("queries", self.max_seq_len_q), ("keys", self.max_seq_len_kv)):
            if longest is not None and longest < 1:
                raise BadParamError(f"attention's longest sequence has {longest} {name}, expected at least 1")
        if not 0 <= self.dropout_probability < 1:
            raise BadParamError(
                f"attention's dropout probability is {self.dropout_probability}, expected at least 0 and below 1"
            )

    def describe(self) -> str:
        traits = {
            f"left bound {self.left_bound}": self.left_bound is not None,
            f"right bound {self.right_bound}": self.right_bound is not None,
            "from the bottom right": self.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT,
            "ALiBi": self.alibi,
            f"dropout {self.dropout_probability}": self.dropout_probability > 0,
            f"up to {self.max_seq_len_q} queries": self.max_seq_len_q is not None,
            f"up to {self.max_seq_len_kv} keys": self.max_seq_len_kv is not None,
        }
        return ", ".join(["attention", *(trait for trait, holds in traits.items() if holds)])
