"""Where an element lives: data types, the layout algebra, NCHW_VECT_C and cuDNN's int8x32 orders."""

from .algebra import Factor, Layout
from .dtypes import DataType, DLDataType
from .int8x32 import reorder_bias_int8x32, reorder_filter_int8x32, unreorder_bias_int8x32, unreorder_filter_int8x32
from .vect_c import from_vect_c, to_vect_c

__all__ = [
    "DLDataType",
    "DataType",
    "Factor",
    "Layout",
    "from_vect_c",
    "reorder_bias_int8x32",
    "reorder_filter_int8x32",
    "to_vect_c",
    "unreorder_bias_int8x32",
    "unreorder_filter_int8x32",
]
