"""From a graph that rounds floats to one that computes on int8.

Each rounded value becomes an `affine` of an int8 tensor. One sweep then moves every `affine` as late as it can go: past
views, pooling and products, and into the next one. What is left between two products is one multiplication and one
addition per filter, the activation, and one rounding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ..pytorch import lowering
from ..pytorch.functions import POINTWISE
from ..pytorch.nodes import ancestors, is_view, operator_name
from ..pytorch.quantized import AVERAGING, PICKING, affine, fake_quantize, int8_convolution, int8_mm, to_int8
from .editing import Editor, argument, compact, example, is_float, is_tensor, source
from .movement import RESHAPING, adds_zeros, averages, carried, moves
from .products import PRODUCTS, Product
from .recipe import HIGHEST, LOWEST, with_bias

aten = torch.ops.aten
_INT32_LIMIT = 2**31 - 1
_NEGLIGIBLE = 1e-3  # of a step; what is left of a zero point that cancels


class Affine(NamedTuple):
    """The arguments of an `affine` node."""

    x: Node
    scale: Tensor
    shift: Tensor

    @classmethod
    def of(cls, node: object) -> "Affine | None":
        return cls(*node.args[:3]) if isinstance(node, Node) and node.target is affine else None  # type: ignore[arg-type]

    @property
    def is_int8(self) -> bool:
        return example(self.x).dtype == torch.int8


def make_integer(editor: Editor) -> None:
    """Each product that stays in float gets the reason as its `meta["float_reason"]`."""
    readers = (node for node in editor.graph.nodes if operator_name(node).startswith("as_strided"))
    laid_out = ancestors(readers, is_view)  # what is read by address must stay as it is
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and node.users and is_float(node) and node not in laid_out:
            if rewritten := _rewritten(editor, node):
                if rewritten.target is affine and is_dense(example(node)):
                    rewritten.meta["example"] = example(node)  # an output keeps its strides
                editor.replace(node, rewritten)
    _dequantize_in_each_reader(editor)


def is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor).stride() == tensor.stride()


def _rewritten(editor: Editor, node: Node) -> Node | None:
    """A better node for the same values, if there is one."""
    if node.target is fake_quantize:
        return _quantized(editor, node)
    if node.target in PRODUCTS:
        return _integer_product(editor, Product(node))
    if moves(node) or averages(node):
        return _moved(editor, node)
    if (step := _as_affine(editor, node)) is None:
        return None
    if inner := Affine.of(step.x):
        step = Affine(inner.x, inner.scale * step.scale, inner.shift * step.scale + step.shift)
    elif node.target is affine:
        return None
    return editor.affine(*step, example(node).dtype)


def _as_affine(editor: Editor, node: Node) -> Affine | None:
    """A batch norm, a conversion from int8, or arithmetic between an `affine` and a constant, as an `Affine`."""
    rank = example(node).ndim

    def known(operand: Any) -> Tensor:
        return compact(editor.value(operand) if isinstance(operand, Node) else operand, rank)

    if node.target is aten.batch_norm.default:
        if argument(node, 5) or editor.varying(node) != [source(node)]:
            return None
        given = zip(node.args[1:5], (1, 0, 0, 1), strict=True)
        gain, bias, mean, variance = (known(neutral if x is None else x).transpose(1, -1) for x, neutral in given)
        scale = gain * (variance + argument(node, 7)).rsqrt()
        return Affine(source(node), scale, bias - mean * scale)
    if node.target is aten._to_copy.default and is_tensor(x := source(node)):
        is_int8 = example(x).dtype == torch.int8 and x.meta["device"] == node.meta["device"]
        return Affine(x, known(1), known(0)) if is_int8 else None
    if node.target not in _ARITHMETIC or node.kwargs:
        return Affine.of(node)
    x, other = node.args
    if not Affine.of(x) and node.target in (aten.add.Tensor, aten.mul.Tensor):
        x, other = other, x
    is_known = other in editor.constants if isinstance(other, Node) else True
    if isinstance(x, Node) and Affine.of(x) and is_known and example(x).shape == example(node).shape:
        if (value := known(other)).isfinite().all() and (node.target is not aten.div.Tensor or value.all()):
            return Affine(x, *map(known, _ARITHMETIC[node.target](value)))
    return None


_ARITHMETIC: dict[Any, Callable[[Tensor], tuple[Any, Any]]] = {
    aten.add.Tensor: lambda value: (1, value),
    aten.sub.Tensor: lambda value: (1, -value),
    aten.mul.Tensor: lambda value: (value, 0),
    aten.div.Tensor: lambda value: (1 / value, 0),
}


def _quantized(editor: Editor, node: Node) -> Node | None:
    """A `fake_quantize` as an `affine` of int8. An unsigned range is moved down, with its zero point."""
    x, *grid, low, high = node.args
    assert isinstance(x, Node) and isinstance(low, int) and isinstance(high, int)  # noqa: PT018
    if high - low > HIGHEST - LOWEST or not editor.constants.issuperset(grid):
        return None
    scale, zero_point = (compact(editor.value(values), example(x).ndim) for values in grid)  # type: ignore[arg-type]
    offset = 0 if low >= LOWEST and high <= HIGHEST else low - LOWEST
    zero_point = zero_point - offset
    q = _rounded(editor, x, 1 / scale, zero_point, low - offset, high - offset)
    return editor.affine(q, scale, -zero_point * scale, example(node).dtype)


def _rounded(editor: Editor, x: Node, scale: Tensor, shift: Tensor, low: float, high: float) -> Node:
    """An int8 node for x * scale + shift, limited to [low, high]."""
    inner = Affine.of(x)
    if inner and inner.is_int8:
        x, scale, shift = inner.x, compact(inner.scale * scale, scale.ndim), inner.shift * scale + shift
        is_same = scale.numel() == 1 and math.isclose(scale, 1, rel_tol=1e-6) and shift.abs().max() < _NEGLIGIBLE
        if is_same and (low, high) == (LOWEST, HIGHEST):
            return x
    if x.target is aten.cat.default and len(x.users) == 1 and all(map(is_tensor, x.all_input_nodes)):
        return _rounded_parts(editor, x, scale, shift, low, high)
    y = _scaled(editor, x, scale, shift)
    if y.target is aten.clamp.default and not y.users:
        low, high = min(max(low, argument(y, 1)), high), max(min(high, argument(y, 2)), low)
        y, unused = source(y), y
        editor.graph.erase_node(unused)
    if low > LOWEST or high < HIGHEST:  # rounding saturates at int8's own limits, which may well be all that a ReLU asks for
        bounds = (low if low > LOWEST else -math.inf, high if high < HIGHEST else math.inf)
        y = editor.call(y, aten.clamp.default, y, *bounds)
    return editor.call(y, to_int8, y, dtype=torch.int8)


def _rounded_parts(editor: Editor, cat: Node, scale: Tensor, shift: Tensor, low: float, high: float) -> Node:
    """Round a concatenation's parts, each where it is computed."""
    axis, start, parts = argument(cat, 1, 0), 0, []
    for part in argument(cat, 0):
        extent = example(part).shape[axis]
        own = (values.narrow(axis, start, extent) if values.shape[axis] > 1 else values for values in (scale, shift))
        parts.append(_rounded(editor, part, *own, low=low, high=high))  # type: ignore[misc]
        start += extent
    return editor.call(cat, aten.cat.default, parts, axis, dtype=torch.int8)


def _scaled(editor: Editor, x: Node, scale: Tensor, shift: Tensor) -> Node:
    """A float32 node for x * scale + shift. Where it can, an earlier `affine` does that work, at no cost."""
    scale, shift = compact(scale, scale.ndim), compact(shift, shift.ndim)
    if inner := Affine.of(x):
        if len(x.users) == 1 or not is_float(inner.x):
            return _scaled(editor, inner.x, inner.scale * scale, inner.shift * scale + shift)
    elif len(x.users) == 1 and is_float(x) and (scale > 0).all():
        if pushed := _scaled_before(editor, x, scale, shift):
            return pushed
    return editor.affine(x, scale, shift)


def _scaled_before(editor: Editor, x: Node, scale: Tensor, shift: Tensor) -> Node | None:
    """As `_scaled`, for an operator that commutes with a positive scale, by scaling its operands."""
    if bounds := _clamp_bounds(x):
        limits = [compact(scale * bound + shift, scale.ndim) for bound in bounds]
        if all(limit.numel() == 1 for limit in limits):
            inner = _scaled(editor, source(x), scale, shift)
            return editor.call(x, aten.clamp.default, inner, *map(float, limits), dtype=torch.float32)
    if x.target is aten.leaky_relu.default and not shift.any():
        inner = _scaled(editor, source(x), scale, shift)
        return editor.call(x, aten.leaky_relu.default, inner, *x.args[1:], dtype=torch.float32)
    if x.target in (aten.add.Tensor, aten.sub.Tensor) and not x.kwargs:
        first, second = map(Affine.of, x.args)
        if first and second and example(first.x).shape == example(second.x).shape:
            if x.target is aten.sub.Tensor:
                second = Affine(second.x, -second.scale, -second.shift)
            if first.is_int8:  # the other is a product's result, which has a shift for each filter anyway
                first, second = second, first
            shifted = editor.affine(first.x, first.scale * scale, (first.shift + second.shift) * scale + shift)
            other = editor.affine(second.x, second.scale * scale, 0)
            return editor.call(x, aten.add.Tensor, shifted, other, dtype=torch.float32)
    return None


def _clamp_bounds(node: Node) -> tuple[float, float] | None:
    if node.target is aten.relu.default:
        return 0, math.inf
    if node.target is aten.hardtanh.default:
        return argument(node, 1, -1), argument(node, 2, 1)
    return None


def _moved(editor: Editor, node: Node) -> Node | None:
    """A node that moves or averages the `affine` of integers, as the `affine` of one that does so to the integers."""
    operands = {operand: found for operand in node.all_input_nodes if (found := Affine.of(operand))}
    if len(operands) < len(node.all_input_nodes):
        return None
    is_reshaped_sum = node.target in RESHAPING and example(operands[source(node)].x).dtype == torch.int32
    if not (is_reshaped_sum or all(operand.is_int8 for operand in operands.values())):
        return None
    scale, shift = carried(node, lambda x: operands[x].scale), carried(node, lambda x: operands[x].shift)
    if scale is None or shift is None or (adds_zeros(node) and shift.any()):
        return None
    if "max_pool" in operator_name(node) and not (scale > 0).all():
        return None
    target = (PICKING | AVERAGING).get(node.target, node.target)
    dtype = torch.float32 if node.target in AVERAGING else example(next(iter(operands.values())).x).dtype
    moved = editor.call(node, target, *map_arg(node.args, lambda x: operands[x].x), dtype=dtype)  # type: ignore[arg-type]
    moved.kwargs = node.kwargs
    return editor.affine(moved, scale, shift, example(node).dtype)


def _integer_product(editor: Editor, product: Product) -> Node | None:
    node, x, w = product.node, Affine.of(product.x), Affine.of(product.w)
    if reason := _float_reason(editor, product, x, w):
        node.meta.setdefault("float_reason", reason)
        return None
    assert x and w  # noqa: PT018
    filter_scales = w.scale.flatten()
    if product.has_channels_first and len(filter_scales) > 1:
        filter_scales = filter_scales.repeat(product.groups)
    group_scales = product.per_weight(x.scale.flatten().expand(product.channels))[:, 0, 0, 0]
    scale = product.along_axis_1(filter_scales * group_scales.repeat_interleave(product.filters // product.groups))
    shift = scale * _zero_point_sums(editor, product, x.shift / x.scale, w.x) if x.shift.any() else 0

    terms = [_sums(editor, product, x.x, part) for part in _parts_within_int32(editor, product, w.x)]
    total = terms[0] if len(terms) == 1 else editor.affine(terms[0], 1, 0)
    for term in terms[1:]:
        total = editor.call(total, aten.add.Tensor, total, editor.affine(term, 1, 0))
    y = with_bias(editor, product, editor.affine(total, scale, shift, example(node).dtype))
    if y.target is not affine and (folded := _rewritten(editor, y)):
        editor.discard(y)
        return folded
    return y


def _float_reason(editor: Editor, product: Product, x: Affine | None, w: Affine | None) -> str | None:
    """Why a product cannot be taken in integers, if it cannot."""
    if not (w and w.is_int8 and w.x in editor.constants) or product.node.kwargs:
        return "its weights are not quantised to 8 bits or fewer"
    if not (x and x.is_int8):
        return "its input is not quantised with a fixed scale, to 8 bits or fewer"
    if w.shift.any():
        return "its weights have a zero point"
    if w.scale.numel() != w.scale.shape[product.has_channels_first]:
        return "its weights have several scales within one filter"
    if any(values.numel() != values.shape[1] for values in x[1:]) or not x.scale.all():
        return "its input's scale varies along another axis than the channels"
    if compact(product.per_weight(x.scale.flatten().expand(product.channels)), 4).shape[2] > 1:
        return "it sums over channels that have different scales"
    return lowering.refusal(product.node)


def _sums(editor: Editor, product: Product, x: Node, w: Node) -> Node:
    """The int32 node. Its filter has the channels innermost, as the tensor cores want them."""
    shape, channel_axis = example(w).shape, int(not product.has_channels_first)
    w = editor.call(w, aten.alias.default, w)
    editor.reshape(w, shape, [*(axis for axis in range(len(shape)) if axis != channel_axis), channel_axis])
    if product.is_convolution:
        return editor.call(product.node, int8_convolution, x, w, None, *product.geometry, dtype=torch.int32)
    return editor.call(product.node, int8_mm, x, w, dtype=torch.int32)


def _zero_point_sums(editor: Editor, product: Product, offsets: Tensor, w: Node) -> Tensor:
    """The product of an input that is `offsets` everywhere. With padding, it differs along the image's borders."""
    weights = editor.value(w)
    offsets = offsets.to(weights.device)
    if product.reads_zeros:
        image = offsets.expand(1, *example(product.x).shape[1:])
        return product.apply(image.contiguous(), weights.double()).cpu()
    per_channel = product.grouped(weights).sum(3, keepdim=True) * product.per_weight(
        offsets.flatten().expand(product.channels)
    )
    return product.along_axis_1(per_channel.sum(2).cpu())


def _parts_within_int32(editor: Editor, product: Product, w: Node) -> list[Node]:
    """Filters that add up to w, and whose sums cannot overflow. Each has a stretch of w's terms, and zeros elsewhere."""
    terms, most = example(w).numel() // product.filters, _INT32_LIMIT // (LOWEST * LOWEST)
    if terms <= most:
        return [w]
    weights = product.grouped(editor.value(w))
    if weights.short().abs().sum((2, 3)).max() * -LOWEST <= _INT32_LIMIT:
        return [w]
    stretches = torch.arange(terms, device=weights.device).view(weights.shape[2:]) // most
    parts = (product.ungrouped(weights * (stretches == index)) for index in range(math.ceil(terms / most)))
    return [editor.constant(part, product.node) for part in parts]


def _dequantize_in_each_reader(editor: Editor) -> None:
    """Give each pointwise reader of an int8 value its own `affine`, in float32, so that only the int8 is stored."""
    for node in editor.graph.find_nodes(op="call_function", target=affine):
        if (found := Affine.of(node)) and found.is_int8:
            for user in [user for user in node.users if user.target in POINTWISE]:
                user.replace_input_with(node, editor.affine(*found))
            editor.discard(node)
