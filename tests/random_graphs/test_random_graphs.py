"""Random graphs over all operations, layouts and types, against float64 torch.

Each seed is one test. For a long run, or to repeat one seed:

    pytest tests/random_graphs --graphs 2000 --first-seed 1000
"""

import random

import pytest
from growth import MOSTLY_VIEWS, QUICK_GRAPHS, WEIGHTS, grow
from intervals import fault
from sketch import TYPES
from support.graphs import Buffer, configs_of, graph_of, plan_of, run

import tridnn.frontend as fe
from tridnn.ops.passes import partition

QUICK_VIEWS = 30


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = metafunc.config.getoption("--first-seed"), metafunc.config.getoption("--graphs")
        usual = QUICK_VIEWS if metafunc.function is test_random_views else QUICK_GRAPHS
        metafunc.parametrize("seed", range(first, first + (count or usual)))


def test_random_graph(any_handle, seed):
    check_seed(any_handle, seed)


def test_random_views(any_handle, seed):
    check_seed(any_handle, seed, MOSTLY_VIEWS)


@pytest.mark.parametrize("any_handle", ["evaluator"], indirect=True)
@pytest.mark.parametrize("full_group", [1, 2, 3])
def test_groups_may_be_cut_anywhere(any_handle, monkeypatch, full_group):
    monkeypatch.setattr(partition, "FULL_GROUP", full_group)
    monkeypatch.setattr(partition, "_LONGEST_REPEAT", 0)
    for seed in range(full_group, 45, 3):
        check_seed(any_handle, seed)


def check_seed(handle, seed, weights=WEIGHTS):
    """Every other seed prepares its weights."""
    case = grow(seed, weights)
    graph = graph_of(handle, *case.operations)
    config = some_config(graph, random.Random(seed))
    plan, fixed = plan_of(config), {desc for desc in graph.inputs if desc.is_weight and seed % 2}
    if fixed:
        plan = plan.prepare({desc: Buffer(desc, handle.device, case.inputs[desc]).data for desc in fixed})
    results = run(plan, {desc: values for desc, values in case.inputs.items() if desc not in fixed})
    assert results.keys() == case.expected.keys()
    faults = [fault(desc.name, results[desc], expected) for desc, expected in case.expected.items()]
    if any(faults):
        pytest.fail("\n".join([f"seed {seed} by {config.describe()}", *filter(None, faults), graph.describe()]), False)


def test_quick_seeds_cover_the_interface():
    operations = [operation for seed in range(QUICK_GRAPHS) for operation in grow(seed).operations]
    tensors = [tensor for operation in operations for tensor in operation.ports.values()]
    assert {op.type for op in operations} == set(fe.OperationType) - {fe.OperationType.PAGED_CACHE_LOAD}
    assert {op.desc.mode for op in operations if op.type is fe.OperationType.POINTWISE} == set(fe.PointwiseMode)
    assert {tensor.data_type.dtype for tensor in tensors} >= set(TYPES)
    assert {tensor.vector_count for tensor in tensors} == {1, 4, 32}
    assert any(tensor.is_weight for tensor in tensors)


def some_config(graph, rng):
    """The best or any other, of those that use neither TF32 nor a transform."""
    exact = [config for config in configs_of(graph) if not any(c.uses_tf32 or c.transforms for c in config.choices)]
    return rng.choice([exact[0], rng.choice(exact)])
