"""Attention as a torch operator with autograd, over graphs that are kept by their tensors' specs."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import enums
from ...buffers import reach_of
from ...graphs import pygraph
from ...tensors import tensor

_MOST_GRAPHS = 256
_PER_SAMPLE = ("seq_len_q", "seq_len_kv", "q_offsets", "kv_offsets")
_OFFSETS = {**dict.fromkeys(("q", "o", "dO", "dQ"), "q_offsets"), **dict.fromkeys(("k", "v", "dK", "dV"), "kv_offsets")}

Graphs = dict[Hashable, pygraph]
_fprop_cache: Graphs = {}  # these two have NVIDIA's names, by which programs clear them
_bprop_cache: Graphs = {}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    diagonal_alignment: int = 0,
    left_bound: int = -1,
    right_bound: int = -1,
    seq_len_q: Tensor | None = None,
    seq_len_kv: Tensor | None = None,
    cumulative_seq_len_q: Tensor | None = None,
    cumulative_seq_len_kv: Tensor | None = None,
) -> Tensor:
    """As torch's, for `[B, H, S, D]` tensors. A bound of -1 does not limit, and the result is contiguous.

    The cumulative lengths are ragged offsets, in elements. Those of the query hold for the result too.
    """
    if attn_mask is not None or dropout_p:
        raise NotImplementedError("as in cuDNN, this takes no attn_mask and no dropout; pytorch.attention does")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")
    band = [int(diagonal_alignment), left_bound, 0 if is_causal and right_bound < 0 else right_bound]
    per_sample = [seq_len_q, seq_len_kv, cumulative_seq_len_q, cumulative_seq_len_kv]
    return _forward(query, key, value, *per_sample, query.shape[-1] ** -0.5 if scale is None else scale, band)[0]


@torch.library.custom_op("tridnn::cudnn_sdpa", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_q: Tensor | None,
    seq_len_kv: Tensor | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    scale: float,
    band: Sequence[int],
) -> tuple[Tensor, Tensor]:
    o, stats = _results(q, k, v)
    per_sample = seq_len_q, seq_len_kv, q_offsets, kv_offsets
    _run(_fprop_cache, {"q": q, "k": k, "v": v}, {"o": o, "stats": stats}, per_sample, scale, band)
    return o, stats


@torch.library.custom_op("tridnn::cudnn_sdpa_backward", mutates_args=())
def _backward(
    do: Tensor, o: Tensor, stats: Tensor, given: Sequence[Tensor | None], scale: float, band: Sequence[int]
) -> list[Tensor]:
    """`given` has the forward pass's tensors."""
    inputs = {"dO": do.contiguous(), "o": o, "stats": stats} | dict(zip("qkv", given, strict=False))
    gradients = _gradients(do, o, stats, given)
    _run(_bprop_cache, inputs, dict(zip(("dQ", "dK", "dV"), gradients, strict=True)), given[3:], scale, band)
    return gradients


def _results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)


def _gradients(do: Tensor, o: Tensor, stats: Tensor, given: Sequence[Any], *_: Any) -> list[Tensor]:
    return [torch.empty_like(operand) for operand in given[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *given, ctx.scale, ctx.band = inputs
    ctx.save_for_backward(*output, *given)


def _differentiate(ctx: Any, do: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    o, stats, *given = ctx.saved_tensors
    return *_backward(do, o, stats, given, ctx.scale, ctx.band), *[None] * (len(_PER_SAMPLE) + 2)


_forward.register_fake(_results)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)


def _run(
    graphs: Graphs,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Tensor],
    per_sample: Sequence[Tensor | None],
    scale: float,
    band: Sequence[int],
) -> None:
    q, k = inputs["q"], inputs["k"]
    data = {name: x.reshape(-1, 1, 1, 1) for name, x in zip(_PER_SAMPLE, per_sample, strict=True) if x is not None}
    if data.keys() & {"seq_len_q", "seq_len_kv"}:
        for name, operand in (("seq_len_q", q), ("seq_len_kv", k)):
            if name not in data:
                data[name] = q.new_full((len(q), 1, 1, 1), operand.shape[2], dtype=torch.int32)
    data |= {**inputs, **outputs}
    for name, result in outputs.items():
        if _OFFSETS.get(name) in data:
            _check_room(name, result, inputs["q" if _OFFSETS[name] == "q_offsets" else name[1].lower()])
            result.zero_()  # where no sample has rows
    key = (q.device, scale, *band, *((name, x.shape, x.stride(), x.dtype) for name, x in data.items()))
    with torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext():
        if (graph := graphs.get(key)) is None:
            if len(graphs) >= _MOST_GRAPHS:
                graphs.clear()
            graph = graphs[key] = _graph(data, list(outputs), scale, band)
        graph.execute(data)


def _check_room(name: str, result: Tensor, operand: Tensor) -> None:
    if reach_of(result) < reach_of(operand):
        raise ValueError(
            f"{name} shares the ragged offsets of an operand that spans more memory; pass operands without gaps, "
            "and with one head size"
        )


def _graph(data: Mapping[str, Tensor], outputs: Sequence[str], scale: float, band: Sequence[int]) -> pygraph:
    """Either pass, whose tensors have the names in `data`."""
    g, (alignment, left, right) = pygraph(), band
    inputs = {n: g.tensor(x.shape, x.stride(), x.dtype, name=n) for n, x in data.items() if n not in outputs}
    offsets = {name: inputs.pop(name, None) for name in _PER_SAMPLE[2:]}
    options = {
        "attn_scale": scale,
        "use_padding_mask": "seq_len_q" in inputs,
        "diagonal_alignment": enums.diagonal_alignment(alignment),
        "diagonal_band_left_bound": left if left >= 0 else None,
        "diagonal_band_right_bound": right if right >= 0 else None,
    }
    made = g.sdpa_backward(**inputs, **options) if "dO" in inputs else g.sdpa(**inputs, **options, generate_stats=True)
    results: dict[str, tensor] = dict(zip(outputs, made, strict=True))
    for name, result in results.items():
        result.update(name=name, dim=data[name].shape, stride=data[name].stride(), data_type=data[name].dtype)
        result.set_output(True)
    for name, each in (inputs | results).items():
        if name in _OFFSETS:
            each.set_ragged_offset(offsets[_OFFSETS[name]])
    return g
