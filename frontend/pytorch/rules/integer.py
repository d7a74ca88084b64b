"""Rules for the operators that the int8 passes put into a graph."""

import torch

from ...symbolic.symbol import Symbol
from .. import quantized
from ..values import Rules, Value, pointwise
from .layers import ANY_TYPE_LAYERS
from .resampling import ANY_TYPE_RESAMPLING

aten = torch.ops.aten


def _affine(x: Value, scale: Value | float | None, shift: Value | float | None, dtype: torch.dtype) -> Value:
    def apply(x: Symbol, scale: Symbol | float | None, shift: Symbol | float | None) -> Symbol:
        if scale is not None:
            x = x * scale
        elif not x.tensor.data_type.is_float:
            x = x.to(torch.float32)
        return x if shift is None else x + shift

    return pointwise(apply, x, scale, shift)


_ANY_TYPE = ANY_TYPE_LAYERS | ANY_TYPE_RESAMPLING

INTEGER: Rules = {
    quantized.affine: _affine,
    quantized.to_int8: lambda x: pointwise(lambda symbol: symbol.to(torch.int8), x),
    quantized.int8_convolution: _ANY_TYPE[aten.convolution.default],
    quantized.int8_mm: _ANY_TYPE[aten.mm.default],
    **{on_int8: _ANY_TYPE[operator] for operator, on_int8 in (quantized.PICKING | quantized.AVERAGING).items()},
}
