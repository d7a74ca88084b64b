"""A program of either pass of attention, with any of its options. The reference follows cuDNN's formulas."""

import math
import types

import torch
from script import packed_bits, strides
from support.attention import alibi_bias

_DEFAULTS = {
    "backward": False,
    "heads": (4, 4, 4),
    "lengths": (40, 56),
    "sizes": (32, 32),
    "order": (0, 2, 1, 3),
    "scale": "number",
    "stats": ("Stats",),
    **dict.fromkeys(("bias", "d_bias", "alibi", "padding", "empty", "band", "dropout", "ragged", "gaps", "paged")),
    **dict.fromkeys(("ragged_table", "score_mod", "block_mask", "sink", "keywords", "unused_lengths")),
}
BANDS = {
    "causal": ({"use_causal_mask": True}, (False, None, 0)),
    "bottom right": ({"use_causal_mask_bottom_right": True}, (True, None, 0)),
    "window": ({"use_causal_mask": True, "sliding_window_length": 9}, (False, 9, 0)),
    "both bounds": ({"diagonal_band_left_bound": 12, "diagonal_band_right_bound": 5}, (False, 12, 5)),
    "aligned": (
        {"diagonal_band_left_bound": 17, "diagonal_band_right_bound": 0, "diagonal_alignment": 1},
        (True, 17, 0),
    ),
    "flag and bound": ({"use_causal_mask_bottom_right": True, "diagonal_band_right_bound": 1}, (True, None, 1)),
}
"""The keywords, and what they mean: whether the diagonal is at the bottom right, and the two bounds."""
SHARED_BANDS = list(BANDS)[:-1]  # only the backward pass takes the last
_BATCH, _PAGE, _CAP = 3, 16, 2.0


class _Attention:
    def __init__(self, s, options):
        self.s, self.o = s, types.SimpleNamespace(**_DEFAULTS | options)
        o = self.o
        self.shape = (_BATCH, o.heads[0], *o.lengths)
        self.keywords = dict(o.keywords or {})
        self.offset_type = torch.int64 if o.gaps else torch.int32  # cuDNN wants one type for all
        self.lengths = [torch.full((_BATCH, 1, 1, 1), most) for most in o.lengths]
        if o.padding or o.ragged or o.paged:
            self._draw_lengths()
        if o.unused_lengths:
            self.keywords |= dict.fromkeys(
                ("seq_len_q", "seq_len_kv"), s.input(self.lengths[0] - 9, dtype=torch.int32).tensor
            )
        self.exists = [torch.arange(most)[:, None] < n for most, n in zip(o.lengths, self.lengths, strict=True)]
        self.q = self._operand("q", 0, o.heads[0], o.sizes[0])
        self.k = self._operand("k", 1, o.heads[1], o.sizes[0])
        self.v = self._operand("v", 1, o.heads[2], o.sizes[1])
        self.slope = 1
        self.scores = self._hidden(self._biased(self._modified(self._scaled())))
        self.sink = torch.tensor(-math.inf)
        if o.sink:
            self.sink = self._given("sink_token", [1, o.heads[0], 1, 1], torch.float32)
        self.highest = self.scores.amax(-1, keepdim=True).maximum(self.sink).masked_fill(~self.exists[0], -math.inf)
        shift = self.highest.nan_to_num(neginf=0)
        self.total = ((self.scores - shift).exp().sum(-1, keepdim=True) + (self.sink - shift).exp()) * self.exists[0]
        self.stats = shift + self.total.log()
        self.weights = (self.scores - self.stats).exp().nan_to_num(0)
        self.dropout = self._dropout()

    def forward(self):
        s, o = self.s, self.o
        rows = [*self.shape[:3], 1]
        for name, exact in (("score_max", self.highest), ("score_sum_exp", self.total)):
            if name in o.stats:
                self.keywords[name] = s.g.tensor(dim=rows, stride=strides(rows, "rows"))
                self._store("stats", self.keywords[name], 0, rows, exact, torch.float32)
        result, stats = s.g.sdpa(generate_stats="Stats" in o.stats, **self.keywords)
        if stats is not None:
            self._store("stats", stats, 0, rows, self.stats, torch.float32)
        dim = [*self.shape[:3], o.sizes[1]]
        self._store("o", result, 0, dim, lambda results: self.weights * self.dropout(results) @ self._repeated(self.v))

    def backward(self):
        s, o = self.s, self.o
        result = self._operand("o", 0, o.heads[0], o.sizes[1], self.weights @ self._repeated(self.v))
        do = self._operand("dO", 0, o.heads[0], o.sizes[1])
        self._operand("stats", 0, o.heads[0], 1, self.stats, torch.float32)
        delta = (do * result).sum(-1, keepdim=True)

        def d_scores(results):
            return self.weights * (self.dropout(results) * (do @ self._repeated(self.v).mT) - delta)

        def d_products(results):
            return (d_scores(results).clamp(-0.05, 0.05) if o.score_mod == "clip" else d_scores(results)) * self.slope

        def over_group(terms, operand):
            return terms.unflatten(1, (operand.shape[1], -1)).sum(2)

        if o.d_bias:
            dim = self._bias_dim(o.bias if o.d_bias is True else o.d_bias)
            self._further_output("dBias", dim, s.dtype, lambda r: d_scores(r).sum_to_size(dim))
        if o.sink:
            terms = (-(self.sink - self.stats).exp() * delta).where(self.exists[0], 0)
            self._further_output("dSink_token", self.sink.shape, torch.float32, terms.sum((0, 2), keepdim=True))
        dq, dk, dv = s.g.sdpa_backward(**self.keywords)
        self._store("dQ", dq, 0, self.q.shape, lambda r: self.scale * d_products(r) @ self._repeated(self.k))
        self._store("dK", dk, 1, self.k.shape, lambda r: over_group(self.scale * d_products(r).mT @ self.q, self.k))
        self._store("dV", dv, 1, self.v.shape, lambda r: over_group((self.weights * self.dropout(r)).mT @ do, self.v))

    def _draw_lengths(self):
        s, o = self.s, self.o
        keys = [s.random.randint(o.lengths[1] // 2 + 1, o.lengths[1]) for _ in range(_BATCH)]
        queries = [s.random.randint(1, min(n, o.lengths[0])) for n in keys]
        if o.empty:
            queries[0], keys[1] = 0, 0
        self.lengths = [torch.tensor(lengths).view(-1, 1, 1, 1) for lengths in (queries, keys)]
        self.keywords["use_padding_mask"] = True
        for name, lengths in zip(("seq_len_q", "seq_len_kv"), self.lengths, strict=True):
            self._given(name, lengths, torch.int32)

    def _given(self, name, values, dtype=None):
        self.keywords[name], exact = self.s.input(values, dtype=dtype)
        return exact

    def _layout(self, name, side, dim):
        """The stride, and for a ragged tensor its offsets, as a tensor and as numbers."""
        o = self.o
        if not (o.ragged is True or name in (o.ragged or ())) or (side and o.paged):
            return strides(dim, "rows" if dim[3] == 1 else o.order), None, None
        has_gaps = o.gaps and dim[3] > 1
        row = dim[1] * dim[3] + (self.s.random.choice([0, 8, 64]) if has_gaps else 0)
        sizes = self.lengths[side].flatten() * row + (8 * self.s.random.randint(1, 5) if has_gaps else 0)
        starts = torch.cat([torch.zeros(1, dtype=torch.long), sizes.cumsum(0)])
        offsets = self.s.input(starts.view(-1, 1, 1, 1), dtype=self.offset_type)
        return [dim[2] * row, dim[3], row, 1], offsets.tensor, starts

    def _operand(self, name, side, heads, size, values=None, dtype=None):
        s, dim = self.s, [_BATCH, heads, self.o.lengths[side], size]
        values = s.normal(dim) if values is None else values
        if name in (self.o.paged or ()):
            return self._paged(name, values)
        stride, offsets, starts = self._layout(name, side, dim)
        exists = True if offsets is None else self.exists[side]
        self.keywords[name], exact = s.input(values, dtype=dtype, stride=stride, starts=starts, exists=exists)
        if offsets is not None:
            self.keywords[name].set_ragged_offset(offsets)
        return exact

    def _paged(self, name, values):
        s, count = self.s, math.ceil(values.shape[2] / _PAGE)
        pages = torch.nn.functional.pad(values, (0, 0, 0, -values.shape[2] % _PAGE)).unflatten(2, (count, _PAGE))
        table = torch.tensor(s.random.sample(range(_BATCH * count), _BATCH * count))
        self.keywords[name] = s.input(pages.transpose(1, 2).flatten(0, 1)[table.argsort()], self.o.order).tensor
        layout = {}
        if self.o.ragged_table:
            used = (self.lengths[1] + _PAGE - 1) // _PAGE
            starts = torch.cat([torch.zeros(1, dtype=torch.long), used.flatten().cumsum(0)])
            layout = {"starts": starts, "exists": torch.arange(count)[:, None] < used}
        tensor = s.input(table.view(_BATCH, 1, count, 1), dtype=torch.int32, **layout).tensor
        if layout:
            tensor.set_ragged_offset(s.input(starts.view(-1, 1, 1, 1), dtype=torch.int32).tensor)
        self.keywords |= {f"paged_attention_{name}_table": tensor, "paged_attention_max_seq_len_kv": values.shape[2]}
        return values

    def _store(self, name, tensor, side, dim, exact, dtype=None):
        stride, offsets, starts = self._layout(name, side, dim)
        if name != "stats" or offsets is not None:
            tensor.set_dim(dim).set_stride(stride)
        if offsets is not None:
            tensor.set_ragged_offset(offsets)
        exists = True if offsets is None else self.exists[side]
        is_defined = self.exists[side] & (self.lengths[1] > 0)  # cuDNN 9.19 skips a sample without keys
        self.s.output(self.s.result(tensor, exact), dtype, starts=starts, exists=exists, is_defined=is_defined)

    def _further_output(self, name, dim, dtype, exact):
        self.keywords[name] = self.s.g.tensor(dim=dim, stride=strides(dim, "rows"), data_type=dtype)
        self.s.output(self.s.result(self.keywords[name], exact))

    def _repeated(self, operand):
        return operand.repeat_interleave(self.shape[1] // operand.shape[1], 1)

    def _scaled(self):
        kind, self.scale = self.o.scale, 0.125 if self.o.scale else 1
        if kind == "device":
            self._given("attn_scale", torch.full((1, 1, 1, 1), self.scale), torch.float32)
        elif kind:
            self.keywords["attn_scale"] = self.s.scalar(self.scale, 4).tensor if kind == "value" else self.scale
        return self.scale * self.q @ self._repeated(self.k).mT

    def _modified(self, scores):
        s, kind, kept = self.s, self.o.score_mod, {}
        if not kind:
            return scores
        if kind == "documents":
            documents = [
                s.input((torch.arange(n) // 16 % 2).view(dim), dtype=torch.int32)
                for n, dim in zip(self.o.lengths, ((1, 1, -1, 1), (1, 1, 1, -1)), strict=True)
            ]
            lowest = s.scalar(-1e9, 4).tensor

            def within_documents(g, x):
                column = g.gen_index(x, 3, compute_data_type=s.types.INT32).set_data_type(s.types.INT32)
                ones = g.cmp_le(column, column).set_data_type(s.types.INT32)
                down, across = (g.mul(ones, each.tensor).set_data_type(s.types.INT32) for each in documents)
                return g.binary_select(x, lowest, g.cmp_eq(down, across).set_data_type(s.types.BOOLEAN))

            self.keywords["score_mod"] = within_documents
            return scores.where(documents[0].exact == documents[1].exact, -1e9)
        cap = s.scalar(_CAP, 4).tensor

        def capped(g, x):
            kept["inner"] = g.div(x, cap)
            return g.mul(g.tanh(kept["inner"]), cap)

        self.keywords["score_mod"] = capped
        if self.o.backward and kind == "cap":
            self.keywords["score_mod_bprop"] = lambda g, d: g.tanh_backward(d, kept["inner"])
            self.slope = 1 - (scores / _CAP).tanh() ** 2
        elif self.o.backward and kind == "clip":
            self.keywords["score_mod_bprop"] = lambda g, d: g.relu(d, lower_clip=-0.05, upper_clip=0.05)
        return (scores / _CAP).tanh() * _CAP

    def _bias_dim(self, varying):
        return [*(n if varies else 1 for n, varies in zip(self.shape, varying, strict=False)), *self.o.lengths]

    def _biased(self, scores):
        if self.o.bias:
            scores = scores + self._given("bias", self._bias_dim(self.o.bias))
        if self.o.alibi:
            self.keywords["use_alibi_mask"] = True
            scores = scores + alibi_bias(*self.shape[1:])
        return scores

    def _hidden(self, scores):
        s, (queries, keys) = self.s, self.o.lengths
        visible, i, j = self.exists[0] & self.exists[1].mT, torch.arange(queries)[:, None], torch.arange(keys)
        if self.o.band:
            keywords, (is_bottom_right, left, right) = BANDS[self.o.band]
            self.keywords |= keywords
            if "diagonal_alignment" in keywords:
                self.keywords["diagonal_alignment"] = s.cudnn.diagonal_alignment.BOTTOM_RIGHT
            diagonal = i + (self.lengths[1] - self.lengths[0]) * is_bottom_right
            visible = visible & (j > diagonal - (left or 2**20)) & (j <= diagonal + right)
        if self.o.block_mask:
            blocks = s.normal([*self.shape[:2], math.ceil(queries / 128), math.ceil(keys / 128)]) > 0
            self._given("block_mask", packed_bits(blocks), torch.uint8)
            visible = visible & blocks[:, :, i // 128, j // 128]
        return scores.where(visible, -math.inf)

    def _dropout(self):
        """A function of the results that gives each weight's factor."""
        s = self.s
        if self.o.dropout == "seeded":
            seed, offset = (s.input(torch.full((1, 1, 1, 1), n), dtype=torch.int64).tensor for n in (1234, 56))
            self.keywords["dropout"] = (0.25, seed, offset)
            self._further_output("rng_dump", self.shape, torch.float32, None)
            return lambda results: results[self.keywords["rng_dump"]].clamp(max=1) / 0.75
        if self.o.dropout == "given":
            mask, scales = s.input(s.normal(self.shape) > -0.5), (2, 0.5)[: 1 + self.o.backward]
            self.keywords["dropout"] = (mask.tensor, *(s.scalar(scale, 4).tensor for scale in scales))
            return lambda results: mask.exact * 2
        return lambda results: 1


def attention(s, **options):
    program = _Attention(s, options)
    program.backward() if options.get("backward") else program.forward()
