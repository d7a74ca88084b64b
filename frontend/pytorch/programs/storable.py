"""The operators that a file may name. None of them reaches beyond the tensors and numbers that it is given."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from ....ops.runtime.torch_private import is_dispatched

_OPERATOR = "add sub mul truediv floordiv mod neg pos abs eq ne lt le gt ge and_ or_ not_ getitem"
_TORCH = "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sqrt sym_sum"


def _power(base: float, exponent: float) -> float:
    """`base ** exponent`, which raises OverflowError where Python's integers would grow for hours."""
    if isinstance(base, int) and isinstance(exponent, int):
        math.pow(base, exponent)
    return base**exponent


ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATOR.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _TORCH.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "pow")},
    "operator.pow": _power,
    "round": round,
}
"""The functions on sizes, by their names in a file."""
_NAMES = {function: name for name, function in ARITHMETIC.items()} | {operator.pow: "operator.pow"}

_OPERATOR_NAME = re.compile(r"(aten|tridnn|torchvision)\.(\w+)\.(\w+)", re.ASCII)
_UNSAFE = re.compile(
    r"from_file|_print|_backward|set_?|set_data|record_stream|_reshape_alias.*|_unsafe_(index|masked).*"
    r"|_(cufft|nested|sparse|test).*"
)
"""ATen's operators that reach files or the terminal, or memory without checking its bounds."""


def name_of(function: Callable[..., Any]) -> str | None:
    """Such as `aten.conv2d.default`, or None if a file cannot hold it."""
    name = _NAMES.get(function, str(function))
    return name if named(name) else None


def named(name: str) -> Callable[..., Any] | None:
    """The operator that a file means, or None if there is none that it may use."""
    if name in ARITHMETIC:
        return ARITHMETIC[name]
    if not (match := _OPERATOR_NAME.fullmatch(name)) or _UNSAFE.fullmatch(match[2]):
        return None
    found: Any = torch.ops
    try:
        for part in match.groups():
            found = getattr(found, part)
    except (AttributeError, RuntimeError):
        return None
    return found if is_dispatched(found) else None
