"""tridnn inside PyTorch: `torch.library` operators, the `torch.compile` backend, and models as bundles."""

from .attention import attention
from .bundles.exporting import export
from .bundles.loading import LoadedModel, load
from .compiler import backend
from .int8_operators import conv_int8, dequantize, quantize
from .operators import conv, conv_transpose, softmax
from .reports import Placement, Report, report, training_report

__all__ = [
    "LoadedModel",
    "Placement",
    "Report",
    "attention",
    "backend",
    "conv",
    "conv_int8",
    "conv_transpose",
    "dequantize",
    "export",
    "load",
    "quantize",
    "report",
    "softmax",
    "training_report",
]
