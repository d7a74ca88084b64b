"""Attention in plain torch, a block of queries at a time, so that its memory too is linear in the length."""

import math
from collections.abc import Iterator

import torch

from ..gemm.operand_types import host_operands
from ..ir.operation import Reader
from ..rng.operation import philox_uniforms
from .descriptor import DiagonalAlignment
from .problem import Attention

_BLOCK_SCORES = 2**22


class _Inputs:
    """An operation's values, with k and v out of their pages and repeated for each head, and zeros in the padding."""

    def __init__(self, attention: Attention, read: Reader) -> None:
        self.attention, self._read = attention, read
        batch, heads, queries, keys = attention.scores_shape
        q, k, v = host_operands(attention.operand_type, *(read(attention.ports[port]) for port in "qkv"))
        self.dtype, self.device = q.dtype, q.device
        self.scale = self.number("scale", 1).to(self.dtype)
        self.queries = self.number("seq_len_q", queries).clamp(0, queries)
        self.keys = self.number("seq_len_kv", keys).clamp(0, keys)
        self.i = torch.arange(queries, device=self.device)[:, None]
        self.j = torch.arange(keys, device=self.device)
        self.heads = torch.arange(batch * heads, device=self.device).view(batch, heads, 1, 1)
        self.q, self.k, self.v = self.unpadded(q), self._for_each_head("k", k), self._for_each_head("v", v)

    def number(self, port: str, default: float) -> torch.Tensor:
        tensor = self.attention.ports.get(port)
        return (self._read(tensor) if tensor else torch.tensor(default)).to(self.device)

    def unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        """A tensor with a row for each query, and zeros in those past a sample's length."""
        return rows.to(self.dtype).where(self.i < self.queries, 0)

    def rounded(self, operand: torch.Tensor) -> torch.Tensor:
        return host_operands(self.attention.operand_type, operand)[0]

    def blocks(self) -> Iterator[slice]:
        batch, heads, queries, keys = self.attention.scores_shape
        step = max(1, _BLOCK_SCORES // (batch * heads * keys))
        return (slice(start, start + step) for start in range(0, queries, step))

    def scores(self, rows: slice) -> torch.Tensor:
        """The logits of these queries, which are minus infinity for the keys that they do not see."""
        attention, desc, i, j = self.attention, self.attention.desc, self.i[rows], self.j
        scores = self.q[:, :, rows] @ self.k.mT * self.scale
        if attention.bias:
            scores += self.number("bias", 0).expand(attention.scores_shape)[:, :, rows].to(self.dtype)
        if desc.alibi:
            scores += scores.new_tensor(_alibi_slopes(scores.shape[1]))[:, None, None] * (j - i)
        visible = (i < self.queries) & (j < self.keys)
        if attention.mask:
            visible = visible & self.number("mask", True).expand(attention.scores_shape)[:, :, rows]
        diagonal = i + self.keys - self.queries if desc.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT else i
        if desc.left_bound is not None:
            visible = visible & (diagonal - j < desc.left_bound)
        if desc.right_bound is not None:
            visible = visible & (j - diagonal <= desc.right_bound)
        return scores.where(visible, -math.inf)

    def dropout(self, rows: slice) -> torch.Tensor | float:
        """The factor of each weight of these queries."""
        if not self.attention.desc.dropout_probability:
            return 1.0
        kept = 1 - self.attention.desc.dropout_probability
        index = (self.heads * len(self.i) + self.i[rows]) * len(self.j) + self.j
        uniform, _ = philox_uniforms(int(self.number("seed_desc", 0)), index, int(self.number("offset_desc", 0)))
        return (uniform.to(self.attention.operand_type.register_type.dtype) < kept).to(self.dtype) / kept

    def _for_each_head(self, port: str, values: torch.Tensor) -> torch.Tensor:
        if table := self.attention.page_tables.get(port):
            pages = self._read(table).to(self.device)[:, 0, :, 0].long()
            exists = (pages >= 0) & (pages < len(values))
            values = values[pages.where(exists, 0)].where(exists[..., None, None, None], 0)
            values = values.transpose(1, 2).flatten(2, 3)[:, :, : len(self.j)]
        values = values.where(self.j[:, None] < self.keys, 0)
        return values.repeat_interleave(self.heads.shape[1] // values.shape[1], 1)


def forward(attention: Attention, read: Reader) -> tuple[torch.Tensor, torch.Tensor]:
    """o and the statistics."""
    inputs = _Inputs(attention, read)
    sink = inputs.number("sink", -math.inf).to(inputs.dtype)
    o, stats = inputs.q.new_empty(attention.o_shape), inputs.q.new_empty(attention.stats_shape)
    for rows in inputs.blocks():
        scores = inputs.scores(rows)
        highest = _finite(scores.amax(-1, keepdim=True).maximum(sink))
        weights = (scores - highest).exp()
        total = weights.sum(-1, keepdim=True) + (sink - highest).exp()
        o[:, :, rows] = inputs.rounded(weights * inputs.dropout(rows)) @ inputs.v / total.where(total != 0, 1)
        stats[:, :, rows] = highest + total.log()
    return o, stats.where(inputs.i < inputs.queries, -math.inf)


def backward(attention: Attention, read: Reader) -> dict[str, torch.Tensor]:
    """The gradients, by port."""
    inputs, ports = _Inputs(attention, read), attention.ports
    do = inputs.unpadded(inputs.rounded(read(ports["do"])))
    stats, delta = (inputs.unpadded(read(ports[port])) for port in ("stats", "delta"))
    dq, dk, dv = map(torch.zeros_like, (inputs.q, inputs.k, inputs.v))
    d_bias = dq.new_zeros(ports["d_bias"].shape if "d_bias" in ports else (1, 1, 1, 1))
    for rows in inputs.blocks():
        weights, dropout = (inputs.scores(rows) - _finite(stats[:, :, rows])).exp(), inputs.dropout(rows)
        d_scores = weights * (do[:, :, rows] @ inputs.v.mT * dropout - delta[:, :, rows])
        dq[:, :, rows] = inputs.rounded(d_scores) @ inputs.k * inputs.scale
        dk += inputs.rounded(d_scores).mT @ inputs.q[:, :, rows] * inputs.scale
        dv += inputs.rounded(weights * dropout).mT @ do[:, :, rows]
        part = d_bias if d_bias.shape[2] == 1 else d_bias[:, :, rows]
        part += d_scores.sum_to_size(part.shape)
    dk, dv = dk.unflatten(1, (attention.k.shape[1], -1)).sum(2), dv.unflatten(1, (attention.v.shape[1], -1)).sum(2)
    return {"dq": dq, "dk": dk, "dv": dv, "d_bias": d_bias}


def _finite(highest: torch.Tensor) -> torch.Tensor:
    """What to subtract from a row's scores. If all are minus infinity, so that its weights are 0, it is 0."""
    return highest.where(highest != -math.inf, 0)


def _alibi_slopes(heads: int) -> list[float]:
    n = 2 ** (heads.bit_length() - 1)
    return [2 ** (-8 * (h + 1) / n) if h < n else 2 ** (-4 * (2 * (h - n) + 1) / n) for h in range(heads)]
