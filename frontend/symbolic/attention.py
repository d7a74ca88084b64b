"""Attention and its gradients."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypedDict, TypeVar, Unpack

from ...layouts import DataType, fields
from ...layouts.dtypes import promote
from ...layouts.errors import BadParamError
from ...ops.attention.descriptor import DiagonalAlignment, SdpaDesc
from ...ops.attention.operations import SdpaBackward, SdpaForward
from ...ops.attention.problem import Attention, result_shapes
from ...ops.attention.score_function import steps_of
from ...ops.ir.pointwise import Pointwise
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


class Options(TypedDict, Generic[S], total=False):
    """The options of attention that both passes take. docs/reference/attention.md has their meaning."""

    scale: S | float | None
    """As in torch, the default is `1 / sqrt(head size)`."""
    score_function: Callable[[S], S] | None
    """It is called once, with a symbol for the scaled scores, and may apply any pointwise methods."""
    bias: S | None
    mask: S | None
    causal: bool
    alignment: DiagonalAlignment
    left_bound: int | None
    right_bound: int | None
    alibi: bool
    q_lengths: S | None
    """`[batch]`, as is `kv_lengths`."""
    kv_lengths: S | None
    q_offsets: S | None
    """`[batch + 1]`, as is `kv_offsets`. They need `max_queries` and `max_keys`."""
    kv_offsets: S | None
    max_queries: int | None
    max_keys: int | None
    sink: S | None
    """`[heads]`."""
    dropout: float
    seed: S | int | None
    offset: S | int | None


class AttentionMethods(ViewMethods):
    """`Symbol`'s attention."""

    def attention(
        self,
        k: Self,
        v: Self,
        *,
        k_pages: Self | None = None,
        v_pages: Self | None = None,
        return_stats: bool = False,
        **options: Unpack[Options[Self]],
    ) -> Any:
        """Attention with this symbol as q. With `return_stats` it gives o and the statistics, and otherwise o.

        q, k and v are `[batch, heads, positions, head size]`, and a page table is `[batch, pages]`.
        """
        ports = self._attention_ports(k, v, options)
        for port, table in (("page_table_k", k_pages), ("page_table_v", v_pages)):
            ports[port] = self._along(table, "a page table", 0, 2)
        o_shape, stats_shape = result_shapes(self.shape, v.shape)
        o = self._result(o_shape)
        stats = self._result(stats_shape, promote(o.tensor.data_type, DataType.FLOAT))
        self._add_attention(SdpaForward(**ports, o=o.tensor, stats=stats.tensor), options)
        return (o, stats) if return_stats else o

    def attention_backward(
        self, q: Self, k: Self, v: Self, o: Self, stats: Self, **options: Unpack[Options[Self]]
    ) -> AttentionGradients[Self]:
        """The gradients of `attention`, with this symbol as that of o. The options must repeat the forward pass's."""
        ports = self._own(q, "q")._attention_ports(k, v, options)
        ports |= {"o": self._own(o, "o")._rounded().tensor, "stats": self._own(stats, "stats").tensor}
        dq, dk, dv, bias, sink = q._result(), k._result(), v._result(), options.get("bias"), options.get("sink")
        d_bias = None if bias is None else bias._result(ports["bias"].shape)
        d_sink = None if sink is None else sink._result(ports["sink"].shape)
        for port, result in AttentionGradients(dq, dk, dv, d_bias, d_sink)._asdict().items():
            ports[port] = None if result is None else result.tensor
        self._add_attention(SdpaBackward(**ports, do=self._rounded().tensor), options)
        if bias is not None and d_bias is not None:
            d_bias = d_bias.reshape(bias.shape)
        if sink is not None and d_sink is not None:
            d_sink = d_sink.reshape(sink.shape)
        return AttentionGradients(dq, dk, dv, d_bias, d_sink)

    def _attention_ports(self, k: Self, v: Self, options: Options[Self]) -> dict[str, Any]:
        """The fields that both passes have, with this symbol as q."""
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise BadParamError(
                f"attention has no option {unknown[0]!r}, expected {', '.join(Options.__annotations__)}"
            )
        desc, scale = _descriptor(options), options.get("scale")
        bias, mask, seed, offset = options.get("bias"), options.get("mask"), options.get("seed"), options.get("offset")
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
            "seq_len_q": self._along(options.get("q_lengths"), "q_lengths", 0),
            "seq_len_kv": self._along(options.get("kv_lengths"), "kv_lengths", 0),
            "ragged_offset_q": self._along(options.get("q_offsets"), "q_offsets", 0),
            "ragged_offset_kv": self._along(options.get("kv_offsets"), "kv_offsets", 0),
            "sink": self._along(options.get("sink"), "the sink", 1),
            "seed_desc": None if seed is None else self._with_four_axes(self.number(seed, DataType.INT64)),
            "offset_desc": None if offset is None else self._with_four_axes(self.number(offset, DataType.INT64)),
        }

    def _add_attention(self, attention: Attention, options: Options[Self]) -> None:
        """Record an operation, with the steps that its score function takes on scores of its shape."""
        function = options.get("score_function")
        if function is not None:
            if not callable(function):
                raise BadParamError(f"score_function is a {type(function).__name__}, expected a function of the scores")
            scores = self._virtual(attention.scores_shape, attention.operand_type.register_type, None)
            result = self._own(function(self.of(self.builder, scores)), "the score function's result")
            last = self._with_four_axes(result.tensor)
            copy = Pointwise.copy(last, self._virtual(last.shape, scores.data_type, None))
            steps, inputs = steps_of(scores, [*self.builder.pointwise_since(scores, last), copy])
            attention = dataclasses.replace(attention, score_function=steps, score_inputs=inputs)
        self.builder.add_operation(attention)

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


def _descriptor(options: Options[Any]) -> SdpaDesc:
    right_bound = options.get("right_bound")
    if fields.instance(options.get("causal", False), bool, "causal"):
        if right_bound not in (None, 0):
            raise BadParamError(f"attention is causal, which is a right bound of 0, and right_bound is {right_bound}")
        right_bound = 0
    for offsets, longest in (("q_offsets", "max_queries"), ("kv_offsets", "max_keys")):
        if options.get(offsets) is not None and options.get(longest) is None:
            raise BadParamError(f"attention has {offsets}, and needs {longest}, the most rows of one sample")
    builder = SdpaDescBuilder().set_diagonal_alignment(options.get("alignment", DiagonalAlignment.TOP_LEFT))
    builder.set_left_bound(options.get("left_bound")).set_right_bound(right_bound)
    builder.set_max_seq_len_q(options.get("max_queries")).set_max_seq_len_kv(options.get("max_keys"))
    return builder.set_alibi(options.get("alibi", False)).set_dropout_probability(options.get("dropout", 0.0)).build()
