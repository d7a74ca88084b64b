"""`attention`, and the `torch.ops.tridnn` operators behind it, with their shape inference and gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...layouts import fields
from ...layouts.errors import BadParamError, NotSupportedError
from ...ops.attention.descriptor import DiagonalAlignment
from ..classic.call import Call, TensorSpec, run_several, tensors_of
from ..symbolic.symbol import Symbol
from .operators import autocast_arguments

SEEDS = 2**62
"""How many seeds dropout draws from."""


class Settings(NamedTuple):
    """The operators' arguments that are not tensors."""

    scale: float
    bottom_right: bool
    left_bound: int | None
    right_bound: int | None
    alibi: bool
    dropout: float
    max_queries: int | None = None
    max_keys: int | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """As `Symbol.attention` takes them."""
        keywords = self._asdict()
        keywords["alignment"] = DiagonalAlignment(int(keywords.pop("bottom_right")))
        return keywords


class Operands(NamedTuple):
    """The operators' first arguments, named as `Symbol.attention` names them. The first five have gradients."""

    q: Any
    k: Any
    v: Any
    bias: Any = None
    sink: Any = None
    mask: Any = None
    q_lengths: Any = None
    kv_lengths: Any = None
    seed: Any = None
    k_pages: Any = None
    v_pages: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: operand for name, operand in self._asdict().items() if operand is not None}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
    left_bound: int | None = None,
    right_bound: int | None = None,
    alibi: bool = False,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    sink: Tensor | None = None,
    k_pages: Tensor | None = None,
    v_pages: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`. The keywords are those of `Symbol.attention`."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if fields.instance(tensor, Tensor, name).ndim < 2:
            raise BadParamError(f"{name} has shape {list(tensor.shape)}, expected [..., positions, head size]")
    options = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    options |= {"sink": sink, "k_pages": k_pages, "v_pages": v_pages}
    for name, option in {"attn_mask": attn_mask, **options}.items():
        if option is not None:
            fields.instance(option, Tensor, name)
    for name, offsets, longest in (("q", q_offsets, max_queries), ("kv", kv_offsets, max_keys)):
        if offsets is not None and (offsets.ndim != 1 or len(offsets) < 2):
            raise BadParamError(f"{name}_offsets has shape {list(offsets.shape)}, expected [batch + 1]")
        if isinstance(longest, float):
            raise BadParamError(f"the most rows of a sample are given as {longest}, expected an integer")
    if is_causal and right_bound not in (None, 0):
        raise BadParamError(f"is_causal is a right bound of 0, and right_bound is {right_bound}")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = autocast_arguments(query.device.type, (query, key, value))

    rank = max(query.ndim, key.ndim, value.ndim)
    is_dense = [True, *(pages is None and kv_offsets is None and q_offsets is None for pages in (k_pages, v_pages))]
    dense = list(itertools.compress((query, key, value), is_dense))
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in dense))
    except RuntimeError:
        shapes = ", ".join(str(list(x.shape)) for x in dense)
        raise BadParamError(
            f"query, key and value have the shapes {shapes}, whose batch axes do not broadcast"
        ) from None
    pairs = zip((query, key, value), is_dense, strict=True)
    q, k, v = (_with_four_axes(x, batch if has_batch else x.shape[:-3]) for x, has_batch in pairs)
    if not enable_gqa:
        heads = max(q.shape[1], k.shape[1], v.shape[1])
        if any(x.shape[1] not in (1, heads) for x in (q, k, v)):
            counts = f"{q.shape[1]}, {k.shape[1]} and {v.shape[1]}"
            raise BadParamError(f"query, key and value have {counts} heads; pass enable_gqa=True to group them")
        q = q.expand(-1, heads, -1, -1)
    if attn_mask is not None:
        attn_mask = _with_four_axes(attn_mask, batch if len(batch) > 1 else attn_mask.shape[:-3])
    bias, mask = (None, attn_mask) if attn_mask is not None and attn_mask.dtype == torch.bool else (attn_mask, None)
    seed = torch.randint(SEEDS, (1,), device=q.device) if dropout_p else None

    settings = Settings(
        max(1, q.shape[3]) ** -0.5 if scale is None else scale,
        fields.instance(alignment, DiagonalAlignment, "alignment") is DiagonalAlignment.BOTTOM_RIGHT,
        left_bound,
        0 if is_causal else right_bound,
        alibi,
        dropout_p,
        max_queries,
        max_keys,
    )
    operands = Operands(q, k, v, bias, mask=mask, seed=seed, **options)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in operands.given.values())
    o, _ = _forward(*operands, *settings, trains)
    return o.reshape(*batch, *o.shape[-min(rank, 3) :])


def _with_four_axes(x: Tensor, batch: Sequence[int]) -> Tensor:
    """With the axes before its last three broadcast to `batch`, and made one."""
    last = (1, 1, 1, *x.shape)[-3:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


@torch.library.custom_op("tridnn::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sink: Tensor | None,
    mask: Tensor | None,
    q_lengths: Tensor | None,
    kv_lengths: Tensor | None,
    seed: Tensor | None,
    k_pages: Tensor | None,
    v_pages: Tensor | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    scale: float,
    bottom_right: bool,
    left_bound: int | None,
    right_bound: int | None,
    alibi: bool,
    dropout: float,
    max_queries: int | None,
    max_keys: int | None,
    with_stats: bool = True,
) -> tuple[Tensor, Tensor]:
    """o and the statistics, which are left unset unless they are asked for."""
    operands = Operands(q, k, v, bias, sink, mask, q_lengths, kv_lengths, seed, k_pages, v_pages, q_offsets, kv_offsets)
    o, stats = _forward_results(q, k, v)
    settings = Settings(scale, bottom_right, left_bound, right_bound, alibi, dropout, max_queries, max_keys)
    _run(_forward_symbols, operands.given, settings, {0: o, 1: stats} if with_stats else {0: o})
    return o, stats


@_forward.register_fake
def _forward_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """As from torch's own kernels, the heads of one position are adjacent in o."""
    batch, heads, queries, _size = q.shape
    stats = q.new_empty(batch, heads, queries, 1, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2), stats


def attention_result(*arguments: Any) -> Tensor:
    """The operator without its statistics, for a graph that does not read them."""
    return _forward(*arguments)[0]


def _forward_symbols(q: Symbol, k: Symbol, v: Symbol, **options: Any) -> tuple[Symbol, Symbol]:
    return q.attention(k, v, return_stats=True, **options)


@torch.library.custom_op("tridnn::attention_backward", mutates_args=())
def _backward(
    do: Tensor,
    o: Tensor,
    stats: Tensor,
    operands: list[Tensor | None],
    wanted: list[int],
    scale: float,
    bottom_right: bool,
    left_bound: int | None,
    right_bound: int | None,
    alibi: bool,
    dropout: float,
    max_queries: int | None,
    max_keys: int | None,
) -> list[Tensor]:
    gradients = _backward_results(do, o, stats, operands, wanted)
    given = {"do": do, "o": o, "stats": stats, **Operands(*operands).given}
    settings = Settings(scale, bottom_right, left_bound, right_bound, alibi, dropout, max_queries, max_keys)
    _run(_backward_symbols, given, settings, dict(zip(wanted, gradients, strict=True)))
    return gradients


@_backward.register_fake
def _backward_results(do: Tensor, o: Tensor, stats: Tensor, operands: Any, wanted: list[int], *_: Any) -> list[Tensor]:
    return [torch.empty_like(operands[index]) for index in wanted]


def _backward_symbols(do: Symbol, **options: Any) -> tuple[Symbol | None, ...]:
    return do.attention_backward(**options)


def _run(function: Any, inputs: dict[str, Tensor], settings: Settings, outputs: dict[int, Tensor]) -> None:
    """Fill `outputs` with the function's results at those positions. Without queries or keys, they are zeros."""
    tensors = tensors_of(**inputs)
    is_empty = not inputs["q"].shape[:3].numel() or not (inputs["k"].numel() or inputs["v"].numel())
    if is_empty or inputs.keys() & {"q_offsets", "kv_offsets"}:  # kernels leave the rows that no sample has
        for output in outputs.values():
            output.zero_()
    if is_empty:
        return
    results = tuple((index, TensorSpec.of(output, "a result")) for index, output in outputs.items())
    options = {"function": function, "names": tuple(inputs), "settings": settings, "results": results}
    call = Call(_stored, tensors[0].device, tuple(map(TensorSpec.of, tensors, inputs)), tuple(options.items()))
    run_several(call, tensors, list(outputs.values()))


def _stored(
    *symbols: Symbol, function: Any, names: tuple[str, ...], settings: Settings, results: tuple[Any, ...]
) -> tuple[Symbol, ...]:
    named = {name: symbol.set_name(name) for name, symbol in zip(names, symbols, strict=True)}
    found = function(**named, **settings.keywords)
    return tuple(found[index].output(spec.dtype, stride=spec.stride) for index, spec in results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    count = len(Operands._fields)
    ctx.save_for_backward(*output, *inputs[:count])
    ctx.settings = inputs[count : count + len(Settings._fields)]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, do: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    o, stats, *operands = ctx.saved_tensors
    if Operands(*operands).given.keys() & {"k_pages", "v_pages"}:
        raise NotSupportedError("attention over pages has no gradient; gather the pages first")
    wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    found = dict(zip(wanted, _backward(do, o, stats, operands, wanted, *ctx.settings), strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


_forward.register_autograd(_gradients, setup_context=_save)
