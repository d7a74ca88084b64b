"""From a graph that rounds floats to one that computes on int8.

Each rounded value becomes an `affine` of an int8 tensor. One sweep then moves every `affine` as late as it can go: past
views, pooling and products, and into the next one. What is left between two products is one multiplication and one
addition per filter, the activation, and one rounding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ...pytorch.functions import POINTWISE
from ...pytorch.nodes import ancestors, is_view, operator_name
from ...pytorch.quantized import AVERAGING, PICKING, affine, fake_quantize
from .affines import Affine, merged
from .editing import Editor, example, is_float, source
from .movement import RESHAPING, adds_zeros, averages, carried, moves
from .products import PRODUCTS, Product
from .rounding import quantized
from .sums import integer_product


def make_integer(editor: Editor) -> None:
    """Each product that stays in float gets the reason as its `meta["float_reason"]`."""
    readers = (node for node in editor.graph.nodes if operator_name(node).startswith("as_strided"))
    laid_out = ancestors(readers, is_view)  # what is read by address must stay as it is
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and node.users and is_float(node) and node not in laid_out:
            if rewritten := _rewritten(editor, node):
                if rewritten.target is affine and _is_dense(example(node)):
                    rewritten.meta["example"] = example(node)  # an output keeps its strides
                editor.replace(node, rewritten)
    _dequantize_in_each_reader(editor)


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor).stride() == tensor.stride()


def _rewritten(editor: Editor, node: Node) -> Node | None:
    """A better node for the same values, if there is one."""
    if node.target is fake_quantize:
        return quantized(editor, node)
    if node.target in PRODUCTS:
        return integer_product(editor, Product(node))
    if moves(node) or averages(node):
        return _moved(editor, node)
    return merged(editor, node)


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
    target: Any = (PICKING | AVERAGING).get(node.target, node.target)
    dtype = torch.float32 if node.target in AVERAGING else example(next(iter(operands.values())).x).dtype
    moved = editor.call(node, target, *map_arg(node.args, lambda x: operands[x].x), dtype=dtype)
    moved.kwargs = node.kwargs
    return editor.affine(moved, scale, shift, example(node).dtype)


def _dequantize_in_each_reader(editor: Editor) -> None:
    """Give each pointwise reader of an int8 value its own `affine`, in float32, so that only the int8 is stored."""
    for node in editor.graph.find_nodes(op="call_function", target=affine):
        if (found := Affine.of(node)) and found.is_int8:
            for user in [user for user in node.users if user.target in POINTWISE]:
                user.replace_input_with(node, editor.affine(*found))
            editor.discard(node)
