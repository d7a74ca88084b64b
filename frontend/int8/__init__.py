"""Int8 inference from a float PyTorch model: calibrate, quantise, pack, run, save and load."""

from .model import Int8Model, load, quantize

__all__ = ["Int8Model", "load", "quantize"]
