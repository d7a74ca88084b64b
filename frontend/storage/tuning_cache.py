"""The tuning cache on disk: one file of tuned choices for each graph, device, set of limits and pair of versions."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import triton

from ...layouts.errors import BadParamError, Error
from ...ops.ir.graph import Graph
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


def key_for(handle: Handle, graph: Graph, limits: dict[str, Any]) -> Key:
    """The cache key: all that a tuned choice depends on. Tensor ids are no part of it."""
    device = handle.description
    return {
        "graph": store.digest(json.dumps(encode_graph(graph, renumber=True), sort_keys=True)),
        "device": device.name,
        "multiprocessors": device.multiprocessors,
        "backend": device.backend.name,
        "tridnn": VERSION,
        "triton": triton.__version__,
        **limits,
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


def save(key: Key, graph: Graph, choices: Sequence[Choice]) -> None:
    """Write a key's choices. A damaged file is replaced, and a sound one of another format or version is kept."""
    path = _path(key)
    if not _is_foreign(store.read(path)):
        text = document.dump("tuning", key=key, graph_tag=graph.tag, choices=encode_choices(choices))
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
