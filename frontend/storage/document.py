"""Reading and writing a JSON document that names its format and version."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from ...layouts import fields
from ...layouts.errors import BadParamError, Error, NotSupportedError

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20
MAX_DEPTH = 32


def dump(kind: str, **content: object) -> str:
    """The JSON text of a document of this kind, with one line per item of a list to keep a graph readable."""

    def shown(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(item, allow_nan=False)}" for item in value) + "\n ]"
        return json.dumps(value, allow_nan=False)

    entries = {"format": f"tridnn.{kind}", "version": FORMAT_VERSION, **content}
    return "{\n" + ",\n".join(f' "{key}": {shown(value)}' for key, value in entries.items()) + "\n}\n"


def parse(text: object, what: str) -> object:
    """The value of a JSON text, within the limits on size and depth. `what` names the text in errors."""
    if not isinstance(text, str | bytes):
        hint = "; read the file first" if isinstance(text, os.PathLike) else ""
        raise BadParamError(f"{what} is a {type(text).__name__}, expected JSON text{hint}")
    if len(text) > MAX_BYTES:
        raise NotSupportedError(f"{what} is longer than the limit of {MAX_BYTES} bytes")
    try:
        parsed = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unique)
        if not _is_too_deep(parsed):
            return parsed
    except RecursionError:
        pass
    except ValueError as error:
        raise BadParamError(f"{what} is not valid JSON: {error}") from None
    raise NotSupportedError(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels")


def content_of(document: object, what: str, *kinds: str) -> dict[str, Any]:
    """A parsed document, checked to be of one of these kinds and of a version that is known here."""
    formats = [f"tridnn.{kind}" for kind in kinds]
    found = document.get("format") if isinstance(document, dict) else None
    if found not in formats:
        named = f"has the format {found[:40]!r}" if isinstance(found, str) else "names no format"
        raise BadParamError(f"{what} {named}, expected {' or '.join(map(repr, formats))}")
    assert isinstance(document, dict)
    version = fields.integer(document.get("version"), f"{what}'s version", least=1)
    if version > FORMAT_VERSION:
        raise NotSupportedError(
            f"{what} has format version {version}, and this tridnn reads up to {FORMAT_VERSION}; upgrade tridnn"
        )
    return document


def record(value: object, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    """`value`, checked to be a JSON object with these keys and no others."""
    if not isinstance(value, dict):
        raise BadParamError(f"{what} is a {type(value).__name__}, expected a JSON object")
    if missing := [key for key in required if key not in value]:
        raise BadParamError(f"{what} lacks the key {missing[0]!r}")
    if unknown := [key for key in value if key not in required and key not in optional]:
        known = ", ".join(dict.fromkeys([*required, *optional]))
        raise BadParamError(f"{what} has the unknown key {unknown[0][:40]!r}, expected only {known}")
    return value


def array(value: object, what: str) -> list[Any]:
    """`value`, checked to be a JSON array."""
    if not isinstance(value, list):
        raise BadParamError(f"{what} is a {type(value).__name__}, expected a JSON array")
    return value


def load(path: str | os.PathLike[str], reader: Callable[[bytes], T]) -> T:
    """Apply `reader` to a file, and put the file's name before any error."""
    if not isinstance(path, str | os.PathLike):
        raise BadParamError(f"the path is a {type(path).__name__}, expected a file's name")
    try:
        with Path(path).open("rb") as file:
            return reader(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BadParamError(f"{path} cannot be read: {error.strerror}") from None
    except Error as error:
        raise type(error)(f"{path}: {error}") from None


def _is_too_deep(document: object) -> bool:
    level: list[Any] = [[document]]
    for _ in range(MAX_DEPTH + 1):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A JSON object from its pairs. Raises ValueError for a repeated key, of which `json` would keep the last."""
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key[:40]!r} appears twice in one object")
        found[key] = value
    return found
