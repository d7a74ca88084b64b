"""Int8 inference from a PyTorch model: calibrate or convert, run, save and load."""

from .converting import convert
from .loading import load
from .model import Int8Model
from .quantizing import quantize
from .report import LayerReport, Report

__all__ = ["Int8Model", "LayerReport", "Report", "convert", "load", "quantize"]
