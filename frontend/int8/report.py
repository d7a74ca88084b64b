"""Which layers of a packed model are in int8, why the others are not, and how much each errs."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ...layouts import fields
from ..pytorch import lowering, quantized
from ..pytorch.importer import simplified
from ..pytorch.nodes import is_operator, layer_name, operator_name
from ..pytorch.programs.trace import Trace
from ..pytorch.rules import ELEMENTWISE, FREE, MOVING
from ..storage import document
from .passes.editing import Editor
from .passes.lowering import to_integers
from .passes.products import PRODUCTS, Product, named_products
from .passes.recipe import Recipe

_INT8_PRODUCTS = (quantized.int8_convolution, quantized.int8_mm)
_UNLISTED = {*FREE, *MOVING, *ELEMENTWISE, quantized.affine, quantized.to_int8}


class LayerReport(NamedTuple):
    """One layer of a packed model."""

    name: str
    """The path of its module. A module's second call is `path#2`."""
    operator: str
    type: str
    """`int8` or `float`."""
    reason: str | None = None
    """Why it is in float, if it is."""
    error: float | None = None
    """The relative error that int8 gives, or would give, in its result when its input is exact. None if unmeasured."""


@dataclass(frozen=True, repr=False)
class Report:
    """A packed model's layers, in order. Views and pointwise work are listed only if they are left to torch."""

    layers: Sequence[LayerReport]
    error: float | None = None
    """The largest relative error among the model's outputs, on the calibration samples."""

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        rows = [("Layer", "Operator", "Type", "Error", "Reason")]
        for name, operator_, kind, reason, error in self.layers:
            rows.append((name or "(the model)", operator_, kind, "" if error is None else f"{error:.1%}", reason or ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(f"{sum(layer.type == 'int8' for layer in self.layers)} of {len(self.layers)} layers are in int8.")
        if self.error is not None:
            lines.append(f"The relative error on the calibration samples is {self.error:.1%}.")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Errors are text, since JSON has no infinity."""
        layers = [[*layer[:3], layer.reason or "", _text(layer.error)] for layer in self.layers]
        return {"layers": layers, "error": _text(self.error)}

    @classmethod
    def from_json(cls, value: object) -> "Report":
        """Raises BadParamError for anything that `to_json` did not write."""
        record, layers = document.record(value, "its report", ("layers", "error")), []
        for row in document.array(record["layers"], "its report's layers"):
            texts = (fields.instance(text, str, "an entry in its report") for text in document.array(row, "a layer"))
            name, operator_, kind, reason, error, *_ = (*texts, *[""] * len(LayerReport._fields))
            layers.append(LayerReport(name, operator_, kind, reason or None, _number(error)))
        return cls(layers, _number(fields.instance(record["error"], str, "its report's error")))


def _text(number: float | None) -> str:
    return "" if number is None else repr(number)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def describe(
    trace: Trace,
    inputs: Sequence[Tensor],
    recipe: Recipe,
    reasons: Mapping[str, str] | None = None,
    errors: Mapping[str, float] | None = None,
) -> Report:
    """What becomes of a traced model's layers. `reasons` and `errors` are what calibration knows of its products."""
    editor = Editor(simplified(trace.module, inputs), trace.module)
    for name, product in named_products(editor).items():
        product.node.meta["layer"] = name, _product_kind(product)
    to_integers(editor, recipe)
    editor.finish()
    layers: dict[object, LayerReport] = {}
    for node in editor.graph.nodes:
        if node in editor.constants or not is_operator(node) or not node.users:
            continue
        if node.target in (*PRODUCTS, *_INT8_PRODUCTS):
            name, kind = node.meta["layer"]
            reason = None if node.target in _INT8_PRODUCTS else (reasons or {}).get(name, _float_reason(node))
            layers[name] = LayerReport(name, kind, "float" if reason else "int8", reason, (errors or {}).get(name))
        elif node.target in quantized.ON_FLOATS:
            layers[node] = LayerReport(layer_name(node), operator_name(node).removeprefix("int8_"), "int8")
        elif node.target not in _UNLISTED or (node.target is not operator.getitem and lowering.refusal(node)):
            layers[node] = LayerReport(layer_name(node), operator_name(node), "float", _float_reason(node))
    return Report(list(layers.values()))


def _product_kind(product: Product) -> str:
    if product.is_transposed:
        return "transposed convolution"
    return "convolution" if product.is_convolution else "linear"


def _float_reason(node: Node) -> str:
    if "float_reason" in node.meta:
        return node.meta["float_reason"]
    if refusal := lowering.refusal(node):
        return f"torch runs it, since {refusal}"
    if node.target in quantized.ON_FLOATS.values():
        return "its input is in float"
    return "it has no int8 form"
