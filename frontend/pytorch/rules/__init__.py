"""How each ATen operator is spelled in a graph.

A rule takes the operator's arguments, with a `Value` for each tensor, and returns a value or a tuple of them. It
declines by raising one of tridnn's errors, whose message becomes the reason in the report.
"""

from ..values import Rules
from .attention import ATTENTION
from .elementwise import ELEMENTWISE
from .gradients import GRADIENTS
from .integer import INTEGER
from .layers import LAYERS
from .losses import LOSSES
from .movement import FREE, MOVING
from .norm_gradients import NORM_GRADIENTS
from .resampling import RESAMPLING

RULES: Rules = {**FREE, **MOVING, **ELEMENTWISE, **RESAMPLING, **LAYERS, **ATTENTION, **INTEGER}
RULES |= {**GRADIENTS, **NORM_GRADIENTS, **LOSSES}

__all__ = ["ELEMENTWISE", "FREE", "MOVING", "RESAMPLING", "RULES"]
