"""Pad the channels of int8 images with zeros, so that they fill whole vectors.

A dense convolution can add channels, by filters of zeros, and drop them again, by weights of zeros. The images between
two such convolutions are padded together, if nothing there mixes or moves their channels.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...pytorch.functions import POINTWISE
from ...pytorch.quantized import ON_FLOATS, affine, int8_convolution, to_int8
from .editing import Editor, argument, example, is_tensor, source
from .movement import mixed_axes

aten = torch.ops.aten
_PER_CHANNEL = {*POINTWISE, affine, to_int8}


def pad_channels(editor: Editor, multiple: int) -> None:
    images = [node for node in editor.graph.nodes if node not in editor.constants and _is_image(node)]
    runs = {node: {node} for node in images if example(node).shape[1] % multiple}
    for node in list(runs):
        for operand in _alike_operands(editor, node):
            if runs[operand] is not runs[node]:
                joined = runs[operand] | runs[node]
                runs |= dict.fromkeys(joined, joined)
    for run in {id(run): run for run in runs.values()}.values():
        if _can_pad(editor, run):
            channels = example(next(iter(run))).shape[1]
            _pad(editor, run, channels, -channels % multiple)


def _is_image(node: Node) -> bool:
    return is_tensor(node) and example(node).ndim > 2


def _is_dense(node: Node) -> bool:
    return node.target is int8_convolution and argument(node, 8) == 1


def _keeps_channels(node: Node) -> bool:
    """Whether each channel of its result depends on that channel of its operands, and on no other."""
    if node.target is int8_convolution:
        return 1 < argument(node, 8) == example(node).shape[1] == example(source(node)).shape[1]
    if node.target in ON_FLOATS:  # a pooling of an image without a batch axis slides over axis 1
        return example(node).ndim == example(source(node)).ndim and min(mixed_axes(node)) > 1
    return node.target in _PER_CHANNEL and all(map(is_tensor, node.all_input_nodes))


def _alike_operands(editor: Editor, node: Node) -> list[Node]:
    """The operands that must be padded if a node is."""
    shape = example(node).shape
    operands = editor.varying(node) if _keeps_channels(node) else []
    return [x for x in operands if example(x).ndim == len(shape) and example(x).shape[1] == shape[1]]


def _can_pad(editor: Editor, run: Collection[Node]) -> bool:
    """Whether a run has int8 to gain by it, starts only at dense convolutions, and is not a concatenation's part."""

    def follows(node: Node) -> bool:
        return _keeps_channels(node) and _alike_operands(editor, node) == editor.varying(node)

    has_int8 = any(example(node).dtype == torch.int8 for node in run)
    is_joined = any(user.target is aten.cat.default for node in run for user in node.users)
    return has_int8 and not is_joined and all(_is_dense(node) or follows(node) for node in run)


def _pad(editor: Editor, run: Collection[Node], channels: int, extra: int) -> None:
    for node in sorted(run):
        for user in [user for user in node.users if user not in run or _is_dense(user)]:
            if _is_dense(user):
                _pad_filter(editor, user, 0 if argument(user, 6) else 1, extra)
            else:
                user.replace_input_with(node, editor.call(node, aten.slice.Tensor, node, 1, 0, channels))
        if _is_dense(node):
            _pad_filter(editor, node, 1 if argument(node, 6) else 0, extra)
        elif node.target is int8_convolution:
            _pad_filter(editor, node, 0, extra)
            node.update_arg(8, channels + extra)
        else:
            node.args = tuple(_padded_operand(editor, node, operand, extra) for operand in node.args)
        batch, _, *pixel = example(node).shape
        editor.reshape(node, (batch, channels + extra, *pixel))


def _pad_filter(editor: Editor, convolution: Node, axis: int, extra: int) -> None:
    convolution.update_arg(1, _padded_constant(editor, argument(convolution, 1), axis, extra))


def _padded_operand(editor: Editor, node: Node, operand: Any, extra: int) -> Any:
    """An argument, padded if it is a constant with a value for each channel."""
    if isinstance(operand, Tensor) and operand.shape[1] > 1:
        return F.pad(operand, _widths(operand.ndim, 1, extra))
    if isinstance(operand, Node) and operand in editor.constants:
        axis = example(operand).ndim - example(node).ndim + 1
        if axis >= 0 and example(operand).shape[axis] > 1:
            return _padded_constant(editor, operand, axis, extra)
    return operand


def _padded_constant(editor: Editor, constant: Node, axis: int, extra: int) -> Node:
    shape = list(example(constant).shape)
    padded = editor.call(constant, aten.constant_pad_nd.default, constant, _widths(len(shape), axis, extra))
    shape[axis] += extra
    editor.reshape(padded, shape)
    return padded


def _widths(rank: int, axis: int, extra: int) -> list[int]:
    return [0, 0] * (rank - 1 - axis) + [0, extra]
