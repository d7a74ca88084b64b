"""Nodes that multiply by constants and add constants, which is the form in which a scale travels through a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...pytorch.quantized import affine
from .editing import Editor, argument, arguments, compact, example, is_tensor, source

aten = torch.ops.aten
_ARITHMETIC: dict[Any, Callable[[Tensor], tuple[Any, Any]]] = {
    aten.add.Tensor: lambda value: (1, value),
    aten.sub.Tensor: lambda value: (1, -value),
    aten.mul.Tensor: lambda value: (value, 0),
    aten.div.Tensor: lambda value: (1 / value, 0),
}


class Affine(NamedTuple):
    """The arguments of an `affine` node."""

    x: Node
    scale: Tensor
    shift: Tensor

    @classmethod
    def of(cls, node: object) -> "Affine | None":
        if not isinstance(node, Node) or node.target is not affine:
            return None
        return cls(*arguments(node)[:3])

    @property
    def is_int8(self) -> bool:
        return example(self.x).dtype == torch.int8


def merged(editor: Editor, node: Node) -> Node | None:
    """One `affine` for a node and for the `affine` that it reads, if that is a change."""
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
    if node.target is aten._to_copy.default and is_tensor(cast := source(node)):
        is_int8 = example(cast).dtype == torch.int8 and cast.meta["device"] == node.meta["device"]
        return Affine(cast, known(1), known(0)) if is_int8 else None
    if node.target not in _ARITHMETIC or node.kwargs:
        return Affine.of(node)
    x, other = arguments(node)
    if not Affine.of(x) and node.target in (aten.add.Tensor, aten.mul.Tensor):
        x, other = other, x
    is_known = not isinstance(other, Node) or other in editor.constants
    if Affine.of(x) and is_known and example(x).shape == example(node).shape:
        if (value := known(other)).isfinite().all() and (node.target is not aten.div.Tensor or value.all()):
            return Affine(x, *map(known, _ARITHMETIC[node.target](value)))
    return None
