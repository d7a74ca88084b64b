"""Rules for attention."""

from collections.abc import Sequence
from typing import Any

import torch

from ....layouts.errors import NotSupportedError
from ..attention import Operands, Settings, attention_result
from ..values import Rules, Value, exact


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


def _options(operands: Sequence[Value | None], settings: Sequence[Any]) -> dict[str, Any]:
    """The arguments of tridnn's operators, as `Symbol.attention` takes them."""
    symbols = {name: value.symbol for name, value in Operands(*operands).given.items()}
    if symbols.keys() & {"q_offsets", "kv_offsets"}:
        raise NotSupportedError("over a ragged batch, its own operator first clears the rows that no sample has")
    return symbols | Settings(*settings[: len(Settings._fields)]).keywords


def _own_attention(*arguments: Any) -> tuple[Value, Value]:
    options = _options(arguments[: len(Operands._fields)], arguments[len(Operands._fields) :])
    o, stats = options.pop("q").attention(return_stats=True, **options)
    return Value.of(o, arguments[0].view.dtype), exact(stats)


def _own_gradients(
    do: Value, o: Value, stats: Value, operands: Sequence[Any], wanted: Sequence[int], *settings: Any
) -> tuple[Value, ...]:
    gradients = do.symbol.attention_backward(o=o.symbol, stats=stats.symbol, **_options(operands, settings))
    found = {position: gradient for position, gradient in enumerate(gradients) if gradient is not None}
    return tuple(Value.of(found[position], operands[position].view.dtype) for position in wanted)


ATTENTION: Rules = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    attention_result: lambda *arguments: _own_attention(*arguments)[0],
    torch.ops.tridnn.attention.default: _own_attention,
    torch.ops.tridnn.attention_backward.default: _own_gradients,
}
