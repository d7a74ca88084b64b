"""Attention in plain torch, a block of queries at a time, so that its memory too is linear in the length."""

import math
from collections.abc import Iterator, Sequence

import torch

from ...layouts.dtypes import convert
from ..gemm.operand_types import host_operands
from ..ir.operation import Reader
from ..ir.pointwise import Pointwise
from ..ir.pointwise_modes import PointwiseMode
from ..ir.size import cdiv
from ..ir.tensor import Tensor
from .descriptor import DiagonalAlignment
from .dropout import draw_in_torch, threshold
from .problem import MASK_BLOCK, Attention
from .score_function import ScoreFunction

_BLOCK_SCORES = 2**22


class _Spans:
    """Where each sample's queries lie, or its keys. It pads their rows to the most, and packs them again."""

    def __init__(self, most: int, rows: int, lengths: torch.Tensor, offsets: torch.Tensor | None) -> None:
        self.positions = torch.arange(most, device=lengths.device)[:, None]
        self.lengths, self._rows, self._starts = lengths.clamp(0, most), rows, None
        if offsets is not None:
            offsets = offsets.clamp(0, rows)
            self._starts = offsets[:-1]
            self.lengths = self.lengths.minimum(offsets.diff(dim=0).clamp(min=0))
        self.exists = self.positions < self.lengths

    def padded(self, values: torch.Tensor) -> torch.Tensor:
        """With zeros past each sample's length."""
        if self._starts is not None:
            rows = (self._starts + self.positions).clamp(max=self._rows - 1)
            values = values[0][:, rows[:, 0, :, 0]].transpose(0, 1)
        return values.where(self.exists, 0)

    def stored(self, padded: torch.Tensor, padding: float = 0) -> torch.Tensor:
        """In the shape of a result, with `padding` in the rows that belong to no sample."""
        if self._starts is None:
            return padded.where(self.exists, padding)
        packed, exists = (
            padded.new_full((self._rows, padded.shape[1], padded.shape[3]), padding),
            self.exists[:, 0, :, 0],
        )
        packed[(self._starts + self.positions)[:, 0, :, 0][exists]] = padded.transpose(1, 2)[exists]
        return packed.transpose(0, 1)[None]


class _Inputs:
    """An operation's values, with k and v out of their pages and repeated for each head, and zeros in the padding."""

    def __init__(self, attention: Attention, read: Reader) -> None:
        self.attention, self._read = attention, read
        q, k, v = host_operands(attention.operand_type, *(read(attention.ports[port]) for port in "qkv"))
        self.dtype, self.device = q.dtype, q.device
        self.scale = self.number("scale", 1).to(self.dtype)
        self.queries = self._spans("q", attention.queries, q.shape[2])
        self.keys = self._spans("kv", attention.keys, k.shape[2])
        self.i, self.j = self.queries.positions, self.keys.positions.T
        self.q, self.k, self.v = self.queries.padded(q), self._for_each_head("k", k), self._for_each_head("v", v)

    def number(self, port: str, default: float) -> torch.Tensor:
        tensor = self.attention.ports.get(port)
        return (self._read(tensor) if tensor else torch.tensor(default)).to(self.device)

    def rounded(self, operand: torch.Tensor) -> torch.Tensor:
        return host_operands(self.attention.operand_type, operand)[0]

    def blocks(self) -> Iterator[slice]:
        batch, heads, queries, keys = self.attention.scores_shape
        step = max(1, _BLOCK_SCORES // (batch * heads * keys))
        return (slice(start, start + step) for start in range(0, queries, step))

    def scores(self, rows: slice) -> torch.Tensor:
        """The logits of these queries, which are minus infinity for the keys that they do not see."""
        attention, desc, i, j = self.attention, self.attention.desc, self.i[rows], self.j
        scores = self._result_of(attention.function, rows)
        if attention.bias:
            scores = scores + self._part(attention.bias, rows).to(self.dtype)
        if desc.alibi:
            scores = scores + scores.new_tensor(_alibi_slopes(self.q.shape[1]))[:, None, None] * (j - i)
        visible = (i < self.queries.lengths) & (j < self.keys.lengths)
        if attention.mask:
            visible = visible & self._part(attention.mask, rows)
        if attention.block_mask:
            blocks = self._read(attention.block_mask).to(self.device).long()
            blocks = blocks.expand(-1, -1, cdiv(attention.queries, MASK_BLOCK), cdiv(attention.keys, 8 * MASK_BLOCK))
            visible = visible & (blocks[:, :, i // MASK_BLOCK, j // (8 * MASK_BLOCK)] >> j // MASK_BLOCK % 8 & 1).bool()
        diagonal = i
        if desc.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT:
            diagonal = i + self.keys.lengths - self.queries.lengths
        if desc.left_bound is not None:
            visible = visible & (diagonal - j < desc.left_bound)
        if desc.right_bound is not None:
            visible = visible & (j - diagonal <= desc.right_bound)
        return scores.where(visible, -math.inf).expand(*self.q.shape[:2], -1, -1)

    def d_products(self, d_scores: torch.Tensor, rows: slice) -> torch.Tensor:
        """The gradient of these queries' scores, taken back through the score function."""
        function = self.attention.function
        if self.attention.score_gradient:
            return self._result_of(self.attention.gradient_function, rows, d_scores)
        return d_scores * self._through(function, *function.with_slope(), rows) if function.operations else d_scores

    def dropout(self, rows: slice) -> torch.Tensor | float:
        """The factor of each weight of these queries."""
        mask = self.attention.dropout_mask
        given = self._part(mask, rows).to(self.dtype) * self.number("dropout_scale", 1).to(self.dtype) if mask else 1.0
        return given * self._drawn_dropout(rows)

    def rng_dump(self) -> dict[str, torch.Tensor]:
        """By its port, if that is set."""
        if not self.attention.rng_dump:
            return {}
        return {"rng_dump": self.q.new_ones(self.attention.scores_shape) * self._drawn_dropout(slice(None)) != 0}

    def _drawn_dropout(self, rows: slice) -> torch.Tensor | float:
        probability = self.attention.desc.dropout_probability
        if not probability:
            return 1.0
        b, h = (torch.arange(count, device=self.device) for count in self.q.shape[:2])
        seed, offset = int(self.number("seed_desc", 0)), int(self.number("offset_desc", 0))
        numbers = draw_in_torch(seed, offset, b[:, None, None, None], h[:, None, None], self.i[rows], self.j)
        return (numbers <= threshold(probability)).to(self.dtype) / (1 - probability)

    def _result_of(self, function: ScoreFunction, rows: slice, *more: torch.Tensor) -> torch.Tensor:
        return self._through(function, function.operations, function.result, rows, *more)

    def _through(
        self, function: ScoreFunction, operations: Sequence[Pointwise], result: Tensor, rows: slice, *more: torch.Tensor
    ) -> torch.Tensor:
        """A result of operations on a function's arguments: the scaled products of these queries, and any `more`."""
        given = (self.q[:, :, rows] @ self.k.mT * self.scale, *more)
        values = {argument.id: value for argument, value in zip(function.arguments, given, strict=True)}

        def read(tensor: Tensor) -> torch.Tensor:
            return values[tensor.id] if tensor.id in values else self._part(tensor, rows)

        for operation in operations:
            (value,) = operation.evaluate(read)
            counts_queries = operation.desc.mode is PointwiseMode.GEN_INDEX and operation.desc.axis == 2
            if counts_queries and operation.y.shape[2] > 1:
                value = value + rows.start
            values[operation.y.id] = convert(value, operation.y.data_type)
        return read(result).to(self.dtype)

    def _part(self, tensor: Tensor, rows: slice) -> torch.Tensor:
        """What these queries need of a tensor that broadcasts to the scores."""
        values = self._read(tensor).to(self.device)
        return values if values.shape[2] == 1 else values[:, :, rows]

    def _spans(self, side: str, most: int, rows: int) -> _Spans:
        port = f"ragged_offset_{side}"
        offsets = self.number(port, 0).long() if port in self.attention.ports else None
        return _Spans(most, rows, self.number(f"seq_len_{side}", most).long(), offsets)

    def _for_each_head(self, port: str, values: torch.Tensor) -> torch.Tensor:
        if table := self.attention.page_tables.get(port):
            pages = self._read(table).to(self.device)[:, 0, :, 0].long()
            exists = (pages >= 0) & (pages < len(values))
            values = values[pages.where(exists, 0)].where(exists[..., None, None, None], 0)
            values = values.transpose(1, 2).flatten(2, 3)[:, :, : self.attention.keys]
        return self.keys.padded(values).repeat_interleave(self.attention.q.shape[1] // values.shape[1], 1)


def ragged_places(attention: Attention, read: Reader) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """For each ragged tensor by id: where each element lies, and whether it is within its sample's length."""
    found = {}
    for tensor in (attention.ports[port] for port in attention.ragged_ports):
        starts, lengths = read(attention.offsets_of(tensor)).long(), attention.lengths_of(tensor)
        h, i, d = torch.meshgrid([torch.arange(n, device=starts.device) for n in tensor.shape[1:]], indexing="ij")
        places = starts + h * tensor.stride[1] + i * tensor.stride[2] + d * tensor.stride[3]
        found[tensor.id] = places, (i < (read(lengths) if lengths else tensor.shape[2])).expand_as(places)
    return found


def forward(attention: Attention, read: Reader) -> dict[str, torch.Tensor]:
    """o and the statistics, by port."""
    inputs = _Inputs(attention, read)
    sink = inputs.number("sink", -math.inf).to(inputs.dtype)
    o, maxima, totals = (inputs.q.new_empty(*inputs.q.shape[:3], width) for width in (inputs.v.shape[3], 1, 1))
    for rows in inputs.blocks():
        scores = inputs.scores(rows)
        maxima[:, :, rows] = scores.amax(-1, keepdim=True).maximum(sink)
        highest = _finite(maxima[:, :, rows])
        weights = (scores - highest).exp()
        total = weights.sum(-1, keepdim=True) + (sink - highest).exp()
        divisor = total if attention.empty_rows_give_nan else total.where(total != 0, 1)
        o[:, :, rows] = inputs.rounded(weights * inputs.dropout(rows)) @ inputs.v / divisor
        totals[:, :, rows] = total
    return {
        "o": inputs.queries.stored(o),
        "stats": inputs.queries.stored(_finite(maxima) + totals.log(), -math.inf),
        "score_max": inputs.queries.stored(maxima, -math.inf),
        "score_sum_exp": inputs.queries.stored(totals),
        **inputs.rng_dump(),
    }


def backward(attention: Attention, read: Reader) -> dict[str, torch.Tensor]:
    """The gradients, by port."""
    inputs, ports = _Inputs(attention, read), attention.ports
    o, do, stats = (inputs.queries.padded(read(ports[port]).to(inputs.dtype)) for port in ("o", "do", "stats"))
    delta, do, stats = (o * do).sum(-1, keepdim=True), inputs.rounded(do), _finite(stats)
    dq, dk, dv = map(torch.zeros_like, (inputs.q, inputs.k, inputs.v))
    d_bias = dq.new_zeros(ports["d_bias"].shape if "d_bias" in ports else (1, 1, 1, 1))
    for rows in inputs.blocks():
        weights, dropout = (inputs.scores(rows) - stats[:, :, rows]).exp(), inputs.dropout(rows)
        d_scores = weights * (do[:, :, rows] @ inputs.v.mT * dropout - delta[:, :, rows])
        d_products = inputs.rounded(inputs.d_products(d_scores, rows).where(d_scores != 0, 0))
        dq[:, :, rows] = d_products @ inputs.k * inputs.scale
        dk += d_products.mT @ inputs.q[:, :, rows] * inputs.scale
        dv += inputs.rounded(weights * dropout).mT @ do[:, :, rows]
        part = d_bias if d_bias.shape[2] == 1 else d_bias[:, :, rows]
        part += d_scores.sum_to_size(part.shape)
    dk, dv = dk.unflatten(1, (attention.k.shape[1], -1)).sum(2), dv.unflatten(1, (attention.v.shape[1], -1)).sum(2)
    sink_terms = -(inputs.number("sink", -math.inf).to(inputs.dtype) - stats).exp() * delta
    return {
        "dq": inputs.queries.stored(dq),
        "dk": inputs.keys.stored(dk),
        "dv": inputs.keys.stored(dv),
        "d_bias": d_bias,
        "sink_terms": sink_terms.where(inputs.queries.exists, 0),
        **inputs.rng_dump(),
    }


def _finite(highest: torch.Tensor) -> torch.Tensor:
    """What to subtract from a row's scores. If all are minus infinity, so that its weights are 0, it is 0."""
    return highest.where(highest != -math.inf, 0)


def _alibi_slopes(heads: int) -> list[float]:
    n = 2 ** (heads.bit_length() - 1)
    return [2 ** (-8 * (h + 1) / n) if h < n else 2 ** (-4 * (2 * (h - n) + 1) / n) for h in range(heads)]
