"""Rules for attention."""

from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ..attention import Operands, Settings, attention_result
from ..values import Rules, Value


def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """`rewrite.join_attention` turns each of torch's fused variants into this call."""
    if dropout_p:
        raise NotSupportedError("in this form, its dropout must draw torch's own random numbers")
    options: dict[str, Any] = {"causal": is_causal, "scale": scale}
    if mask is not None:
        options["mask" if mask.view.dtype == torch.bool else "bias"] = mask.symbol
    return Value.of(q.symbol.attention(k.symbol, v.symbol, **options), q.view.dtype)


def _own_attention(*arguments: Any) -> Value:
    count = len(Operands._fields)
    symbols = {name: value.symbol for name, value in Operands(*arguments[:count]).given.items()}
    if "q_offsets" in symbols:
        raise NotSupportedError("over a ragged batch, its own operator first clears the rows that no sample has")
    o = symbols.pop("q").attention(**symbols, **Settings(*arguments[count : count + len(Settings._fields)]).keywords)
    return Value.of(o, arguments[0].view.dtype)


ATTENTION: Rules = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    attention_result: _own_attention,
}
