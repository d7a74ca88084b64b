"""What all builders share."""

from typing import Any, Self

from ...layouts.errors import BadParamError


class Builder:
    """Collects fields. `build()` checks them and returns a frozen value, and the builder can then be used again."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}

    def _set(self, **values: object) -> Self:
        """Record fields. An iterator or a list is copied now, so that later changes do not reach the builder."""
        for name, value in values.items():
            self._fields[name] = tuple(value) if _is_mutable_sequence(value) else value  # type: ignore[arg-type]
        return self

    def _required(self, field: str, owner: str = "") -> Any:
        """The value of a field that must have been set. `field` is named as in its setter."""
        if field not in self._fields:
            raise BadParamError(f"{owner or type(self).__name__}: {field} is not set; call set_{field} before build")
        return self._fields[field]


def _is_mutable_sequence(value: object) -> bool:
    return isinstance(value, list) or hasattr(value, "__next__")
