"""Turn what a caller passed into a plain value, or say what is wrong with it. `what` names the field."""

import enum
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import TypeVar

from .errors import BadParamError

T = TypeVar("T")


def integer(value: object, what: str, least: int | None = None, most: int = 2**63 - 1) -> int:
    """An int from `least` to `most`, both included. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise BadParamError(f"{what} is {value!r}, expected an integer")
    if least is not None and int(value) < least:
        raise BadParamError(f"{what} is {value}, expected at least {least}")
    if int(value) > most:
        raise BadParamError(f"{what} is {value}, expected at most {most}")
    return int(value)


def integers(values: object, what: str, least: int | None = None, most: int = 2**63 - 1) -> tuple[int, ...]:
    """A sequence of ints, each from `least` to `most`."""
    given = ordered(values, what)
    return tuple(integer(value, f"{what}[{index}]", least, most) for index, value in enumerate(given))


def ordered(values: object, what: str) -> tuple[object, ...]:
    """A sequence in which each position has a meaning."""
    if isinstance(values, Set | Mapping):
        raise BadParamError(f"{what} is a {type(values).__name__}, expected a sequence, which has an order")
    return sequence(values, what)


def sequence(values: object, what: str) -> tuple[object, ...]:
    """The items of any iterable that is not a string or a scalar array."""
    if (
        isinstance(values, str | bytes | bytearray)
        or not isinstance(values, Iterable)
        or getattr(values, "ndim", 1) == 0
    ):
        raise BadParamError(f"{what} is {values!r}, expected a sequence")
    return tuple(values)


def real(value: object, what: str) -> float:
    """A float, from any real number but a bool."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadParamError(f"{what} is {value!r}, expected a real number")
    try:
        return float(value)
    except OverflowError:
        raise BadParamError(f"{what} is too large for a float") from None


def text(value: object, what: str) -> str:
    """A string that can be shown on one line."""
    if not instance(value, str, what) or not str(value).isprintable():
        raise BadParamError(f"{what} is {value!r}, expected one or more printable characters")
    return str(value)


def instance(value: object, kind: type[T], what: str) -> T:
    """The value itself, which must be of this class."""
    if isinstance(value, kind):
        return value
    if issubclass(kind, enum.Enum):
        expected = f"one of {kind.__name__}.{', '.join(kind.__members__)}"
    else:
        expected = f"of type {kind.__name__}"
    if type(value).__name__ == f"{kind.__name__}Builder":
        raise BadParamError(f"{what} is a {type(value).__name__}, expected the {kind.__name__} from its build()")
    shown = repr(value) if isinstance(value, str | numbers.Number | enum.Enum | None) else f"a {type(value).__name__}"
    raise BadParamError(f"{what} is {shown}, expected a value {expected}")
