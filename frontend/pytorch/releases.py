"""Where to end a backward pass's regions, so that saved activations are freed on the way.

A plan holds its inputs, its outputs and its workspace from start to end. As one plan, a backward pass would need room
for all the activations and all the gradients at once. So a short region comes first, and each further one is as long as
all before it, since it can use the memory that they have freed.
"""

from collections.abc import Set

import torch
from torch.fx import Graph, Node

from .nodes import is_view

aten = torch.ops.aten
PRODUCTS = (aten.convolution_backward.default, aten.mm.default, aten.bmm.default)
_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the activations' bytes, which are done with at each break
_FEWEST_BYTES = 128 << 20  # of activations, below which further regions cost more time than their memory is worth


def release_points(graph: Graph, weights: Set[Node]) -> set[Node]:
    """The operators that start a region. They are data gradients, whose operand goes through memory anyway."""
    activations = [node for node in graph.find_nodes(op="placeholder") if node not in weights]
    sizes = [(_last_reader(node), node.meta["example"].nbytes) for node in activations if "example" in node.meta]
    total = sum(size for _, size in sizes)
    if total < _FEWEST_BYTES:
        return set()
    starts = [node for node in graph.nodes if node.target in PRODUCTS and weights & set(node.all_input_nodes)]
    freed = {start: sum(size for reader, size in sizes if reader < start) for start in starts}
    points = (next((start for start in starts if freed[start] >= share * total), None) for share in _SHARES)
    return set(filter(None, points))


def _last_reader(node: Node) -> Node:
    return max((_last_reader(user) if is_view(user) else user for user in node.users), default=node)
