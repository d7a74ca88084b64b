"""The options that `sdpa` and `sdpa_backward` share, as the fields of tridnn's attention."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ....layouts import DataType
from ....layouts.errors import BadParamError
from ....ops.attention.descriptor import DiagonalAlignment, SdpaDesc
from ....ops.attention.problem import Attention
from ....ops.attention.score_function import steps_of
from ....ops.ir.pointwise import Pointwise, broadcast_shape
from ....ops.ir.tensor import Tensor
from ....ops.reduction.operation import Reduction, ReductionDesc, ReductionMode
from ...symbolic.symbol import Symbol
from ..enums import diagonal_alignment
from ..lowering import Lowering, Strides, row_major
from ..nodes import ScoreMod
from ..tensors import tensor

A = TypeVar("A", bound=Attention)
RANK = 4
_ONES = (1,) * RANK


def check_shorthands(arguments: Mapping[str, Any]) -> None:
    """Raise RuntimeError if the band is given in two ways."""
    causal = [name for name in ("use_causal_mask", "use_causal_mask_bottom_right") if arguments.get(name)]
    right, left = (
        [name for name in names if arguments.get(name) is not None]
        for names in (["diagonal_band_right_bound"], ["sliding_window_length", "diagonal_band_left_bound"])
    )
    for given in (causal + right, left):
        if len(given) > 1:
            raise RuntimeError(f"{given[0]} and {given[1]} set the same bound, expected only one of them")


class AttentionPorts:
    """Collects the fields of one attention from its node's arguments."""

    def __init__(self, graph: Lowering) -> None:
        self._graph, self._option = graph, graph.node.arguments.get
        self._is_paged = bool(self._option("paged_attention_k_table") or self._option("paged_attention_v_table"))
        self._ragged: dict[str, tensor] = {}
        self._summed_d_bias: Tensor | None = None
        self.fields: dict[str, Any] = {}
        for port in "qkv":
            self.read(port, graph.node.arguments[port])
        scale = self._option("attn_scale")
        self.fields |= {
            "desc": self._descriptor(),
            "scale": self._constant(scale) if isinstance(scale, float) else graph.optional(scale, RANK),
            "bias": graph.optional(self._option("bias"), RANK),
            "sink": graph.optional(self._option("sink_token"), RANK),
            **self._dropout(),
        }

    def read(self, port: str, operand: tensor | None) -> None:
        """Set a port whose tensor may be ragged."""
        if operand is not None:
            self._set(port, operand, self._graph.read(operand, may_be_ragged=True))

    def write(self, port: str, result: tensor | None, shape: Sequence[int], strides: Strides | None) -> None:
        """The same for an output, as in `Lowering.write`."""
        if result is not None:
            self._set(port, result, self._graph.write(result, shape, strides, may_be_ragged=True))

    def write_bias_gradient(self, result: tensor) -> None:
        """It is the scores' gradient, summed to its own dim, which need not be the bias's."""
        graph, bias = self._graph, self.fields["bias"]
        stored = graph.write(result, (), row_major)
        if bias and bias.shape == stored.shape:
            self.fields["d_bias"] = stored
            return
        given = Symbol.of(graph, bias or self._constant(0.0))
        shape = broadcast_shape([given.tensor.shape, stored.shape])
        if shape is None or len(stored.shape) != RANK:
            raise BadParamError(f"{stored.name} has dim {list(stored.dim)}, expected the scores', or 1 on some axes")
        self.fields["bias"] = given.to(DataType.FLOAT).expand(*shape).tensor
        self.fields["d_bias"], self._summed_d_bias = Tensor.scratch(graph.new_id(), shape, DataType.FLOAT), stored

    def add(self, kind: type[A]) -> None:
        """Add the operation, with its lengths, its offsets and its callbacks."""
        offsets = tuple(self._offsets(self._ragged[port]) for port in sorted(self._ragged))
        attention = kind(**self.fields, **self._lengths(), element_offsets=offsets)
        forward, backward = self._option("score_mod"), self._option("score_mod_bprop")
        if forward or backward:
            attention = self._with_callbacks(attention, forward, backward)
        self._graph.add_operation(attention)
        if self._summed_d_bias:
            total = ReductionDesc(ReductionMode.ADD, DataType.FLOAT)
            self._graph.add_operation(Reduction(total, self.fields["d_bias"], self._summed_d_bias))

    def _set(self, port: str, operand: tensor, descriptor: Tensor) -> None:
        if len(descriptor.dim) != RANK:
            raise BadParamError(f"{descriptor.name} has dim {list(descriptor.dim)}, expected {RANK} axes")
        self.fields[port] = descriptor
        if descriptor.is_ragged:
            self._ragged[port] = operand

    def _constant(self, value: float) -> Tensor:
        return Tensor(self._graph.new_id(), _ONES, _ONES, DataType.DOUBLE, is_by_value=True, const_value=value)

    def _descriptor(self) -> SdpaDesc:
        """Explicit bounds win over the shorthands."""
        option = self._option
        alignment = option("diagonal_alignment", diagonal_alignment.TOP_LEFT)
        left, right = option("diagonal_band_left_bound"), option("diagonal_band_right_bound")
        if option("use_causal_mask") or option("use_causal_mask_bottom_right"):
            right, alignment = right or 0, diagonal_alignment(int(option("use_causal_mask_bottom_right", False)))
        probability = (option("dropout") or [0.0])[0]
        if probability == 1:
            raise ValueError("the dropout probability is 1, expected less")
        return SdpaDesc(
            DiagonalAlignment[alignment.name],
            option("sliding_window_length") if left is None else left,
            right,
            option("use_alibi_mask", False),
            0.0 if isinstance(probability, tensor) else probability,
            max_seq_len_kv=option("paged_attention_max_seq_len_kv") if self._is_paged else None,
        )

    def _dropout(self) -> dict[str, Tensor]:
        read = self._graph.read
        match self._option("dropout"):
            case (tensor() as mask, scale, *_):
                return {"dropout_mask": read(mask, RANK), "dropout_scale": read(scale, RANK)}
            case (probability, seed, offset) if probability:
                return {"seed_desc": read(seed, RANK), "offset_desc": read(offset, RANK)}
        return {}

    def _lengths(self) -> dict[str, Any]:
        """Each side's, as they are given, from their running totals, or else from a ragged tensor's offsets."""
        option, found = self._option, {}
        for side, ports in (("q", ("q", "o", "stats")), ("kv", ("k", "v"))):
            ragged = next((port for port in ports if port in self._ragged), None)
            is_given = option(f"seq_len_{side}") or option(f"cu_seq_len_{side}")
            if option("use_padding_mask") and not is_given:
                raise ValueError("use_padding_mask needs both seq_len_q and seq_len_kv")
            if is_given and not (option("use_padding_mask") or option("score_mod")):
                raise ValueError(f"seq_len_{side} is given, but neither use_padding_mask nor a score_mod")
            if not (option("use_padding_mask") or ragged or self._is_paged):  # they are the score_mod's own business
                continue
            if lengths := option(f"seq_len_{side}"):
                found[f"seq_len_{side}"] = self._column(lengths).tensor
            elif totals := option(f"cu_seq_len_{side}"):
                found[f"seq_len_{side}"] = _differences(self._column(totals)).tensor
            elif ragged:
                rows = _differences(self._starts(self._ragged[ragged])) / self.fields[ragged].stride[2]
                found[f"seq_len_{side}"] = rows.floor().to(DataType.INT32).tensor
        return found

    def _column(self, numbers: tensor) -> Symbol:
        """A number for each sample, along the first of four axes."""
        found = self._graph.read(numbers)
        if math.prod(found.dim[1:]) > 1 or found.data_type.is_float:
            raise BadParamError(f"{found.describe()}; expected INT32 or INT64 with dim [count, 1, 1, 1]")
        return Symbol.of(self._graph, self._graph.unsqueeze(found, 0, max(0, RANK - len(found.dim))))

    def _starts(self, ragged: tensor) -> Symbol:
        """The element at which each sample starts, and that at which the last one ends."""
        attributes = self._graph.attributes(ragged)
        assert attributes.ragged_offset
        starts, factor = self._column(attributes.ragged_offset), attributes.ragged_offset_multiplier
        return starts if factor == 1 else starts.to(DataType.INT64) * factor

    def _offsets(self, ragged: tensor) -> Tensor:
        return self._starts(ragged)[: self.fields["q"].dim[0]].tensor

    def _with_callbacks(self, attention: A, forward: ScoreMod | None, backward: ScoreMod | None) -> A:
        """Nothing is differentiated: without a callback of its own, the scores' gradient passes unchanged."""
        graph, shape, working_type = self._graph, attention.scores_shape, attention.operand_type.register_type
        scores, gradient = (Tensor.scratch(graph.new_id(), shape, working_type) for _ in range(2))

        def steps(mod: ScoreMod | None, argument: Tensor, *more: Tensor) -> tuple[Any, Any]:
            result = (mod and graph.traced(mod, argument)) or argument
            copy = Pointwise.copy(result, Tensor.scratch(graph.new_id(), result.shape, working_type))
            return steps_of(scores, [*graph.pointwise_since(scores, result), copy], *more)

        changes: dict[str, Any] = {}
        if forward:
            changes["score_function"], changes["score_inputs"] = steps(forward, scores)
        if "do" in self.fields:
            changes["score_gradient"], changes["gradient_inputs"] = steps(backward, gradient, gradient)
        return dataclasses.replace(attention, **changes)


def _differences(totals: Symbol) -> Symbol:
    return totals[1:] - totals[:-1]
