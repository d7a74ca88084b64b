"""Attention and its gradients."""

import math
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.attention.descriptor import DiagonalAlignment, SdpaDesc
from ...ops.attention.operations import SdpaBackward, SdpaForward
from ...ops.ir.tensor import Tensor
from ..builders.descriptors import SdpaDescBuilder
from .views import ViewMethods

S = TypeVar("S")


class AttentionGradients(NamedTuple, Generic[S]):
    """What `attention_backward` gives. Only those that an output depends on are computed."""

    dq: S
    dk: S
    dv: S
    d_bias: S | None
    d_sink: S | None


class AttentionMethods(ViewMethods):
    """`Symbol`'s attention."""

    def attention(
        self,
        k: Self,
        v: Self,
        *,
        scale: Self | float | None = None,
        bias: Self | None = None,
        mask: Self | None = None,
        causal: bool = False,
        alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        alibi: bool = False,
        q_lengths: Self | None = None,
        kv_lengths: Self | None = None,
        sink: Self | None = None,
        dropout: float = 0.0,
        seed: Self | int | None = None,
        offset: Self | int | None = None,
        k_pages: Self | None = None,
        v_pages: Self | None = None,
        return_stats: bool = False,
    ) -> Any:
        """Attention with this symbol as q. With `return_stats` it gives o and the statistics, and otherwise o.

        q, k and v are `[batch, heads, positions, head size]`. As in torch, the scale defaults to `1 / sqrt(head size)`.
        The lengths are `[batch]`, the sink `[heads]`, and a page table `[batch, pages]`.
        """
        desc = _descriptor(causal, alignment, left_bound, right_bound, alibi, dropout)
        ports = self._attention_ports(desc, k, v, scale, bias, mask, q_lengths, kv_lengths, sink, seed, offset)
        for port, table in (("page_table_k", k_pages), ("page_table_v", v_pages)):
            ports[port] = self._along(table, "a page table", 0, 2)
        o = self._result((*self.shape[:3], v.shape[-1]))
        stats = self._result((*self.shape[:3], 1), promote(o.tensor.data_type, DataType.FLOAT))
        self.builder.add_operation(SdpaForward(**ports, o=o.tensor, stats=stats.tensor))
        return (o, stats) if return_stats else o

    def attention_backward(
        self,
        q: Self,
        k: Self,
        v: Self,
        o: Self,
        stats: Self,
        *,
        scale: Self | float | None = None,
        bias: Self | None = None,
        mask: Self | None = None,
        causal: bool = False,
        alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        alibi: bool = False,
        q_lengths: Self | None = None,
        kv_lengths: Self | None = None,
        sink: Self | None = None,
        dropout: float = 0.0,
        seed: Self | int | None = None,
        offset: Self | int | None = None,
    ) -> AttentionGradients[Self]:
        """The gradients of `attention`, with this symbol as that of o. The options must repeat the forward pass's."""
        q, desc = self._own(q, "q"), _descriptor(causal, alignment, left_bound, right_bound, alibi, dropout)
        ports = q._attention_ports(desc, k, v, scale, bias, mask, q_lengths, kv_lengths, sink, seed, offset)
        ports |= {"o": self._own(o, "o")._rounded().tensor, "stats": self._own(stats, "stats").tensor}
        dq, dk, dv = q._result(), k._result(), v._result()
        d_bias = None if bias is None else bias._result(ports["bias"].shape)
        d_sink = None if sink is None else sink._result(ports["sink"].shape)
        for port, result in AttentionGradients(dq, dk, dv, d_bias, d_sink)._asdict().items():
            ports[port] = None if result is None else result.tensor
        self.builder.add_operation(SdpaBackward(**ports, do=self._rounded().tensor))
        if bias is not None and d_bias is not None:
            d_bias = d_bias.reshape(bias.shape)
        if sink is not None and d_sink is not None:
            d_sink = d_sink.reshape(sink.shape)
        return AttentionGradients(dq, dk, dv, d_bias, d_sink)

    def _attention_ports(
        self,
        desc: SdpaDesc,
        k: Self,
        v: Self,
        scale: Self | float | None,
        bias: Self | None,
        mask: Self | None,
        q_lengths: Self | None,
        kv_lengths: Self | None,
        sink: Self | None,
        seed: Self | int | None,
        offset: Self | int | None,
    ) -> dict[str, Any]:
        """The fields that both passes have, with this symbol as q."""
        if desc.dropout_probability and seed is None:
            raise BadParamError("attention has dropout and no seed; pass seed=, and the same to the backward pass")
        return {
            "desc": desc,
            "q": self._rounded().tensor,
            "k": self._own(k, "k")._rounded().tensor,
            "v": self._own(v, "v")._rounded().tensor,
            "scale": self._with_four_axes(self.number(1 / math.sqrt(self.shape[-1]) if scale is None else scale)),
            "bias": None if bias is None else self._with_four_axes(self._own(bias, "the bias").tensor),
            "mask": None if mask is None else self._with_four_axes(self._own(mask, "the mask").tensor),
            "seq_len_q": self._along(q_lengths, "q_lengths", 0),
            "seq_len_kv": self._along(kv_lengths, "kv_lengths", 0),
            "sink": self._along(sink, "the sink", 1),
            "seed_desc": None if seed is None else self._with_four_axes(self.number(seed, DataType.INT64)),
            "offset_desc": None if offset is None else self._with_four_axes(self.number(offset, DataType.INT64)),
        }

    def _with_four_axes(self, tensor: Tensor) -> Tensor:
        return self.builder.unsqueeze(tensor, max(0, 4 - len(tensor.shape)), 0)

    def _along(self, given: Self | None, what: str, *axes: int) -> Tensor | None:
        """A tensor with four axes, from one that has only these. Any other is left for the operation to check."""
        if given is None:
            return None
        symbol = self._own(given, what)
        if len(symbol.shape) != len(axes):
            return symbol.tensor
        extents = dict(zip(axes, symbol.shape, strict=True))
        return symbol.reshape([extents.get(axis, 1) for axis in range(4)]).tensor


def _descriptor(
    causal: bool,
    alignment: DiagonalAlignment,
    left_bound: int | None,
    right_bound: int | None,
    alibi: bool,
    dropout: float,
) -> SdpaDesc:
    if fields.instance(causal, bool, "causal"):
        if right_bound not in (None, 0):
            raise BadParamError(f"attention is causal, which is a right bound of 0, and right_bound is {right_bound}")
        right_bound = 0
    builder = SdpaDescBuilder().set_diagonal_alignment(alignment).set_alibi(alibi).set_dropout_probability(dropout)
    return builder.set_left_bound(left_bound).set_right_bound(right_bound).build()
