"""What cuDNN frontend calls experimental."""

from . import ops

__all__ = ["ops"]
