"""Attention on torch tensors, with autograd."""

from typing import Any

import torch
from torch import Tensor

from ....ops.attention.descriptor import DiagonalAlignment
from ..errors import cudnnGraphNotSupportedError
from ..operations.out_of_scope import EXPERTS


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

    The cumulative lengths are ragged offsets, in elements. Those of q hold for the result too.
    """
    from ...pytorch import attention  # it registers torch operators, which `import cudnn` alone should not

    if attn_mask is not None or dropout_p:
        raise NotImplementedError("as in cuDNN, this takes no mask and no dropout; tridnn's pytorch.attention does")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")
    o = attention(
        _unpacked(query, cumulative_seq_len_q),
        _unpacked(key, cumulative_seq_len_kv),
        _unpacked(value, cumulative_seq_len_kv),
        scale=scale,
        enable_gqa=True,
        alignment=DiagonalAlignment(int(diagonal_alignment)),
        left_bound=left_bound if left_bound >= 0 else None,
        right_bound=right_bound if right_bound >= 0 else 0 if is_causal else None,
        q_lengths=None if seq_len_q is None else seq_len_q.flatten(),
        kv_lengths=None if seq_len_kv is None else seq_len_kv.flatten(),
    ).contiguous()
    if cumulative_seq_len_q is None:
        return o
    places = _places(o, cumulative_seq_len_q).flatten().clamp(max=o.numel() - 1)
    return o.new_zeros(o.numel()).index_add(0, places, o.flatten()).view_as(o)  # the rows past a length are zeros


def _places(x: Tensor, offsets: Tensor) -> Tensor:
    """Where each element of a ragged tensor lies."""
    places = offsets.flatten()[: len(x)].long()
    for extent, stride in zip(x.shape[1:], x.stride()[1:], strict=True):
        places = places[..., None] + torch.arange(extent, device=x.device) * stride
    return places


def _unpacked(x: Tensor, offsets: Tensor | None) -> Tensor:
    """x with each sample in its own place."""
    if offsets is None:
        return x
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1,), (1,))[_places(x, offsets).clamp(max=last)]


def moe_grouped_matmul(*arguments: Any, **keywords: Any) -> Tensor:
    raise cudnnGraphNotSupportedError(EXPERTS)
