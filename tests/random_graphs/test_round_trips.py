"""Random graphs, which have every kind of operation, come back from JSON and from tags as they were."""

from growth import QUICK_GRAPHS, grow
from support.graphs import configs_of, graph_of

import tridnn.frontend as fe
from tridnn.frontend.execution.engine_config import dump_config, parse_config


def test_round_trips(handle):
    kinds = set()
    for seed in range(QUICK_GRAPHS):
        graph = graph_of(handle, *grow(seed).operations)
        kinds |= {operation.type for operation in graph.ops}
        loaded = fe.OperationGraphBuilder().set_handle(handle).load_from_json(graph.json_representation)
        assert (loaded, loaded.describe()) == (graph, graph.describe()), seed
        configs = configs_of(graph)
        config = configs[seed % len(configs)]
        assert parse_config(dump_config(config), handle) == graph.config_from_tag(config.tag) == config, seed
    assert kinds == set(fe.OperationType) - {fe.OperationType.PAGED_CACHE_LOAD}
