"""Damage a stored file at random."""

import copy
import json

import tridnn.frontend as fe

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 32, 2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**400, 0.5, 1e308, float("nan")),
    *("", "x", "inf", "nan", "\ud800", "\0", "__class__", "a\n'\"); import os", [], {}, [[]], [1, 0], [2**40] * 4),
    *(name for kind in (fe.DataType, fe.TensorReordering) for name in kind.__members__),
]


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


def damaged_bytes(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.choice([1, 8, len(data)]) :]


def damaged(text, rng):
    """Mostly sound JSON with a part removed, replaced by an odd value, or replaced by another part."""
    if rng.random() < 0.1:
        return damaged_bytes(text, rng)
    content = json.loads(text)
    for _ in range(rng.choice([1, 1, 2])):
        found = list(places(content))
        (parent, key), (other, other_key) = rng.choices(found, k=2)
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice([other[other_key], rng.choice(ODD_VALUES), rng.choice(ODD_VALUES)]))
    return json.dumps(content).encode()
