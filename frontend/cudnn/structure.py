"""A graph's nodes and tensors as JSON values, and back. Reading checks them as the calls themselves are checked."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...layouts import fields
from ...layouts.errors import BadParamError
from ..storage import document
from . import enums
from .nodes import Node, ScoreMod
from .recording import Method, Recording
from .tensors import Attributes, tensor

_DEFAULTS = Attributes()
_SIZES = ("dim", "stride")


class Writer:
    """Numbers the tensors as it meets them."""

    def __init__(self, given: Mapping[tensor, Attributes], uids: Mapping[tensor, int]) -> None:
        """Those that these mappings lack are written as they are now."""
        self._given, self._uids = given, uids
        self._positions: dict[tensor, int] = {}
        self._tensors: list[Any] = []

    def graph(self, nodes: Sequence[Node], with_sizes: bool = True) -> dict[str, Any]:
        written = list(map(self._node, nodes))
        left_out = () if with_sizes else _SIZES
        return {"nodes": written, "tensors": [{k: v for k, v in t.items() if k not in left_out} for t in self._tensors]}

    def value(self, value: Any) -> Any:
        match value:
            case tensor():
                return {"tensor": self._position(value)}
            case enums.Member():
                return {"member": str(value)}
            case slice():
                return {
                    "slice": [None if bound is None else int(bound) for bound in (value.start, value.stop, value.step)]
                }
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case tuple() | list():
                return list(map(self.value, value))
            case dict():  # the keywords of an operation that is out of scope
                return {keyword: self.value(item) for keyword, item in value.items()}
            case ScoreMod():
                nodes = None if value.nodes is None else list(map(self._node, value.nodes))
                return {"callback": [self.value(value.argument), nodes, self.value(value.result)]}
        return value

    def _node(self, node: Node) -> dict[str, Any]:
        arguments = {keyword: self.value(value) for keyword, value in node.arguments.items()}
        outputs = {port: self.value(output) for port, output in node.outputs.items()}
        return {"method": node.method, "name": node.name, "arguments": arguments, "outputs": outputs}

    def _position(self, each: tensor) -> int:
        if each not in self._positions:
            self._positions[each] = len(self._tensors)
            self._tensors.append(entry := {"uid": self._uids.get(each, each.uid)})
            given = self._given.get(each, each.given)._asdict()
            entry |= {name: self.value(value) for name, value in given.items() if value != getattr(_DEFAULTS, name)}
        return self._positions[each]


class Reader:
    """Makes the tensors of a document, and then its nodes."""

    def __init__(self, kind: type[Recording], tensors: Any) -> None:
        self._kind, entries = kind, document.array(tensors, "tensors")
        self.tensors = [tensor() for _ in entries]
        for index, (each, entry) in enumerate(zip(self.tensors, entries, strict=True)):
            given = dict(document.record(entry, f"tensors[{index}]", ["uid"], Attributes._fields))
            if (uid := given.pop("uid")) is not None:
                each.set_uid(uid)
            each.update(**{name: self.value(value) for name, value in given.items()})

    def nodes(self, entries: Any) -> list[Node]:
        return list(map(self._node, document.array(entries, "nodes")))

    def value(self, value: Any) -> Any:
        match value:
            case {"tensor": position}:
                return self.tensors[fields.integer(position, "a position in tensors", 0, len(self.tensors) - 1)]
            case {"member": str(name)} if name in _MEMBERS:
                return _MEMBERS[name]
            case {"slice": [start, stop, step]}:
                return slice(
                    *(None if n is None else fields.integer(n, "a slice's bound") for n in (start, stop, step))
                )
            case {"float": "inf" | "-inf" | "nan" as name}:
                return float(name)
            case {"callback": [_, None, _]}:
                raise BadParamError("it was written before its score_mod was called; call build_operation_graph first")
            case {"callback": [argument, nodes, result]}:
                return ScoreMod(None, self._tensor(argument), self.nodes(nodes), self._tensor(result))
            case list():
                return tuple(map(self.value, value))
        return value

    def _tensor(self, value: Any) -> tensor:
        return fields.instance(self.value(value), tensor, "an output")

    def _node(self, entry: Any) -> Node:
        given = document.record(entry, "a node", ["method", "name", "arguments", "outputs"])
        method = getattr(self._kind, fields.instance(given["method"], str, "a node's method"), None)
        if not isinstance(method, Method):
            raise BadParamError(f"a node's method is {given['method'][:40]!r}, which is no operation")
        arguments = fields.instance(given["arguments"], dict, "a node's arguments")
        spare = Recording()
        method(spare, **{keyword: self.value(value) for keyword, value in arguments.items()})
        (node,) = spare._nodes
        outputs = document.record(given["outputs"], f"the outputs of {node.method}", node.outputs)
        node.name = fields.instance(given["name"], str, "a node's name")
        node.outputs = {port: self._tensor(outputs[port]) for port in node.outputs}
        return node


_MEMBERS = {str(member): member for kind in enums.Member.__subclasses__() for member in kind}
