"""tridnn inside PyTorch: `torch.library` operators, and the backend of `torch.compile(model, backend="tridnn")`."""

from .compiler import backend
from .int8_operators import conv_int8, dequantize, quantize
from .operators import conv, conv_transpose, softmax
from .reports import Placement, Report, report

__all__ = [
    "Placement",
    "Report",
    "backend",
    "conv",
    "conv_int8",
    "conv_transpose",
    "dequantize",
    "quantize",
    "report",
    "softmax",
]
