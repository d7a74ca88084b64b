"""Tensors' names are shown wherever a tensor is, and change nothing else."""

import pytest
import torch

import tridnn.frontend as fe
from tridnn.frontend.execution.picture import picture
from tridnn.frontend.storage import tuning_cache
from tridnn.ops.passes.canonical import canonical_form

H100 = fe.Handle.for_target("h100")
NAMES = 'stem "input"', "stem\\weight", "stem.relu", "logits"


def block(handle, names=NAMES):
    g = fe.GraphBuilder(handle)
    x, w = g.input([1, 16, 4, 4], torch.half, name=names[0]), g.input([16, 16, 1, 1], torch.half, name=names[1])
    hidden = x.conv(w).relu().to(torch.half).set_name(names[2])
    hidden.conv(w).output(name=names[3])
    return g.build(), x, w


def test_explain_and_pictures_show_names():
    plan = block(H100)[0].plan()
    assert all(name in plan.explain() for name in NAMES)
    drawn = picture(plan.engine_config)
    assert all(f'label="{name}\\n' in drawn for name in (r"stem \"input\"", r"stem\\weight", "stem.relu", "logits"))


def test_names_survive_json():
    graph = block(H100)[0]
    loaded = fe.OperationGraphBuilder().set_handle(H100).load_from_json(graph.json_representation)
    assert {tensor.name for op in loaded.ops for tensor in op.ports.values()} >= set(NAMES)


def test_generated_source_does_not_depend_on_names():
    def sources(names):
        return [hook.source for launch in block(H100, names)[0].plan().launches for hook in launch.hooks]

    assert sources(NAMES) == sources("abcd") != []


def test_tuning_is_shared_by_graphs_that_differ_in_names():
    graphs = [block(H100, names)[0] for names in (NAMES, "abcd")]
    assert tuning_cache.graph_key(H100, graphs[0].graph, {}) == tuning_cache.graph_key(H100, graphs[1].graph, {})
    assert canonical_form(graphs[0].groups[0]) == canonical_form(graphs[1].groups[0])


def test_errors_show_names(handle):
    graph, x, w = block(handle)
    plan, data = graph.plan(), torch.zeros(1, 16, 4, 4, dtype=torch.half, device=handle.device)
    with pytest.raises(fe.BadParamError, match=r"stem\\weight"):
        plan({x: data})
    with pytest.raises(fe.BadParamError, match=r"stem\\weight"):
        plan({x: data, w: data.float()})
    with pytest.raises(fe.BadParamError, match="logits cannot be prepared"):
        plan.prepare({graph.outputs[0]: data})
    with pytest.raises(fe.BadParamError, match='stem "input"'):
        x.conv(w[:, :5])


@pytest.mark.parametrize("name", ["", 7, b"x", "two\nlines", "\ud800"], ids=ascii)
def test_a_name_is_one_line_of_text(name):
    with pytest.raises(fe.BadParamError, match="name"):
        fe.GraphBuilder(H100).input([1], torch.half, name=name)
