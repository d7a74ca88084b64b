"""The tuning cache on disk: one file for each canonical fusion group, device, set of rivals and pair of versions."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import triton

from ...layouts.errors import BadParamError, Error
from ...ops.ir.graph import Graph
from ...ops.passes.canonical import canonical_form
from ...ops.passes.group import Group
from ...ops.program.device import Device
from ...ops.runtime import store
from ...ops.selection import Choice
from ..core.handle import Handle
from ..core.version import VERSION
from . import document
from .choices import decode_choices, encode_choices
from .graphs import encode_graph

logger = logging.getLogger("tridnn")

Key = dict[str, Any]


def folder() -> Path:
    """The directory of the tuning cache's files."""
    return store.cache_directory() / "tuning"


def group_key(handle: Handle, group: Group, choices: Sequence[Choice]) -> Key:
    """All that a group's winner among these choices depends on."""
    rivals = store.digest(repr(sorted(choice.tag for choice in choices)))
    return {"group": store.digest(repr(canonical_form(group))), "rivals": rivals, **_setting(handle)}


def graph_key(handle: Handle, graph: Graph, limits: dict[str, Any]) -> Key:
    """The key of a file that holds a whole graph's choices. tridnn 0.1.0 wrote those, and they are still read."""
    digest = store.digest(json.dumps(encode_graph(graph, renumber=True), sort_keys=True))
    return {"graph": digest, **_setting(handle), **limits}


def _setting(handle: Handle) -> Key:
    device = handle.description
    return {
        "device": device.name,
        "multiprocessors": device.multiprocessors,
        "backend": device.backend.name,
        "tridnn": VERSION,
        "triton": triton.__version__,
    }


def read(data: bytes) -> dict[str, Any]:
    """The content of a cache file, checked for its format, version and keys."""
    content = document.content_of(document.parse(data, "it"), "it", "tuning")
    return document.record(content, "it", ["format", "version", "key", "graph_tag", "choices"])


def load(
    key: Key, groups: Sequence[Group], device: Device, admits: Callable[[Group, Choice], bool]
) -> tuple[Choice, ...] | None:
    """The cached choices for a key, or None. A file that cannot be used is a miss."""
    path = _path(key)
    data = store.read(path)
    if data is None:
        return None
    try:
        content = read(data)
        if content["key"] != key:
            raise BadParamError("it is for another graph, device or version")
        choices = decode_choices(content["choices"], groups, device)
        if not all(map(admits, groups, choices)):
            raise BadParamError("it names a config that the caller's limits exclude")
    except Error as error:
        store.warn_once(f"ignoring the cache file {path}: {error}")
        return None
    logger.debug("took the tuned choices from %s", path)
    return choices


def save(key: Key, tag: str, choices: Sequence[Choice]) -> None:
    """Write a key's choices. A damaged file is replaced, and a sound one of another format or version is kept."""
    path = _path(key)
    if not _is_foreign(store.read(path)):
        text = document.dump("tuning", key=key, graph_tag=tag, choices=encode_choices(choices))
        store.write(path, text.encode())


def _path(key: Key) -> Path:
    return folder() / f"{store.digest(json.dumps(key, sort_keys=True))}.json"


def _is_foreign(data: bytes | None) -> bool:
    """Whether a file is valid JSON of another format or of a later version."""
    parsed = None
    try:
        parsed = document.parse(data, "it")
        document.content_of(parsed, "it", "tuning")
    except Error:
        return parsed is not None
    return False
