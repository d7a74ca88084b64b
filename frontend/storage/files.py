"""The graph format and the plan format. A plan is its graph, with a choice for each fusion group."""

from collections.abc import Sequence

from ...layouts.errors import Error
from ...ops.ir.graph import Graph
from ...ops.passes.group import Group
from ...ops.program.device import Device
from ...ops.selection import Choice, fusion_groups
from . import document
from .choices import decode_with_groups, encode_choices
from .graphs import decode_graph, encode_graph

_GRAPH_KEYS = ("format", "version", "tensors", "operations")
_PLAN_KEYS = ("device", "choices")


def dump_graph(graph: Graph) -> str:
    return document.dump("graph", **encode_graph(graph))


def parse_graph(text: str | bytes) -> Graph:
    """The graph in the JSON text of a graph or of a plan."""
    content = document.content_of(document.parse(text, "the graph"), "the graph", "graph", "plan")
    return decode_graph(document.record(content, "the graph", _GRAPH_KEYS, _PLAN_KEYS))


def dump_plan(graph: Graph, choices: Sequence[Choice], device: Device) -> str:
    return document.dump("plan", device=device.name, choices=encode_choices(choices), **encode_graph(graph))


def parse_plan(text: str | bytes, device: Device) -> tuple[Graph, tuple[Choice, ...], tuple[Group, ...]]:
    """A saved plan's graph, choices and fusion groups. A plan serves on any device where its engines do."""
    content = document.content_of(document.parse(text, "the plan"), "the plan", "plan")
    graph = decode_graph(document.record(content, "the plan", (*_GRAPH_KEYS, *_PLAN_KEYS)))
    groups = fusion_groups(graph)
    try:
        return graph, *decode_with_groups(content["choices"], graph, groups, device)
    except Error as error:
        raise type(error)(
            f"the plan, made for {str(content['device'])[:60]!r}, cannot be used: {error}. "
            "Load the same text as a graph to plan it afresh"
        ) from None
