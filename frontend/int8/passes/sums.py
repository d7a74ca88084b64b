"""Take a product of two int8 values in int32, with their scales and zero points applied to its sums."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from ...pytorch import lowering
from ...pytorch.quantized import affine, int8_convolution, int8_mm
from .affines import Affine, merged
from .editing import Editor, compact, example
from .products import Product
from .recipe import LOWEST, with_bias

aten = torch.ops.aten
_INT32_LIMIT = 2**31 - 1


def integer_product(editor: Editor, product: Product) -> Node | None:
    """A node for the same values. If the product must stay in float, its `meta["float_reason"]` says why."""
    operands = _int8_operands(editor, product)
    if isinstance(operands, str):
        product.node.meta.setdefault("float_reason", operands)
        return None
    x, w = operands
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
    y = with_bias(editor, product, editor.affine(total, scale, shift, example(product.node).dtype))
    if y.target is not affine and (folded := merged(editor, y)):
        editor.discard(y)
        return folded
    return y


def _int8_operands(editor: Editor, product: Product) -> tuple[Affine, Affine] | str:
    """A product's input and weights, or else why it cannot be taken in integers."""
    x, w = Affine.of(product.x), Affine.of(product.w)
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
    return lowering.refusal(product.node) or (x, w)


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
    """Filters that add up to w, and whose sums cannot overflow. Each has a stretch of w's terms, among zeros."""
    terms, most = example(w).numel() // product.filters, _INT32_LIMIT // (LOWEST * LOWEST)
    if terms <= most:
        return [w]
    weights = product.grouped(editor.value(w))
    if weights.short().abs().sum((2, 3)).max() * -LOWEST <= _INT32_LIMIT:
        return [w]
    stretches = torch.arange(terms, device=weights.device).view(weights.shape[2:]) // most
    parts = (product.ungrouped(weights * (stretches == index)) for index in range(math.ceil(terms / most)))
    return [editor.constant(part, product.node) for part in parts]
