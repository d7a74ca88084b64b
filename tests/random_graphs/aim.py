"""Find a random layer that an engine serves, and check plans of it."""

import re
from collections import Counter
from dataclasses import dataclass

import pytest
from heads import HEADS
from intervals import fault
from layer import LARGE, SMALL, TINY, Layer
from sketch import Unsuitable
from support.graphs import plan_of

import tridnn.frontend as fe
from tridnn.ops import registry, selection
from tridnn.ops.engine.protocol import Declined
from tridnn.ops.gemm.problem import Product
from tridnn.ops.ir.graph import Graph
from tridnn.ops.passes.partition import partition
from tridnn.ops.program.device import Backend

TARGETS = {
    f"{engine.name}-{kind.__name__}".removesuffix("-NoneType"): (engine, kind)
    for engine in registry.ENGINES
    for kind in HEADS
    if issubclass(kind, engine.anchors) and engine is not registry.EVALUATOR
}
"""Each engine, with each kind of anchor that it is asked about."""
MOST_DRAWS = 2000


@dataclass
class Aimed:
    """A layer, with a random one of the engine's configs wherever it serves, and the best exact one elsewhere."""

    name: str
    layer: Layer
    graph: Graph
    groups: tuple
    choices: tuple

    @property
    def confines_nan(self):
        """Whether it is a product of floats, by a method that keeps a NaN to the results that depend on it."""
        spreads = any(choice.transforms or fe.NumericalNote.SPREADS_NAN in choice.notes for choice in self.choices)
        return isinstance(self.groups[0].anchor, Product) and self.layer.dtype.is_floating_point and not spreads

    def kernels(self, device):
        return {launch.kernel.fn for launch in selection.program_for(self.groups, self.choices, device).launches}

    def plan(self, handle):
        return plan_of(fe.EngineConfig(handle, self.graph, self.choices, self.groups))

    def check(self, handle, data_seed, execute, nan=False):
        """`execute` turns inputs into outputs, both by descriptor. Gives the inputs."""
        device = handle.device if self.layer.size is LARGE else "cpu"
        data = self.layer.data(data_seed, device)
        data = self.layer.with_a_nan(data) if nan else data
        expected = self.layer.expected(data, self.choices, device)
        try:
            results = execute(data)
        except AssertionError as stray_write:
            faults = [str(stray_write)]
        else:
            assert results.keys() == expected.keys()
            faults = [found for y in expected if (found := fault(y.name, results[y], expected[y]))]
        if faults:
            listing = [item.describe() for item in (*self.choices, *self.graph.operations, *self.layer.tensors)]
            pytest.fail(
                "\n".join([f"{self.name}, data set {data_seed}{' with a NaN' * nan}", *faults, *listing]), pytrace=False
            )
        return data


def aim(name, seed, device, layer_type=Layer):
    """Every third seed gives a large layer, except in the interpreter. An engine for other devices is skipped."""
    (engine, kind), refusals = TARGETS[name], Counter()
    size = TINY if device.backend is Backend.INTERPRETER else LARGE if seed % 3 == 2 else SMALL
    for draw in range(MOST_DRAWS):
        try:
            layer = layer_type(f"{name} {seed} {draw}", size, HEADS[kind])
            groups = partition(graph := Graph.of(layer.operations))
            suited = [group for group in groups if isinstance(group.anchor, kind)]
            if suited and engine.candidates(suited[0], device):
                choices = tuple(_choice(layer, engine, group, device) for group in groups)
                return Aimed(f"{name}, seed {seed}", layer, graph, groups, choices)
        except Unsuitable:
            continue
        except Declined as reason:
            refusals[str(reason)] += 1
            if not engine.portable and re.search("CUDA device|compute capability|Triton", str(reason)):
                pytest.skip(f"{name}: {reason}")
    pytest.fail(f"{name} serves none of {MOST_DRAWS} layers, so teach heads.py its shapes: {refusals.most_common(3)}")


def _choice(layer, engine, group, device):
    choices = selection.survey(group, device).choices
    own = [choice for choice in choices if choice.engine is engine]
    return layer.choice(own) if own else next(c for c in choices if not (c.uses_tf32 or c.transforms))
