"""What users stored with a release loads, and gives the results that it gave then."""

import importlib
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import cli, compat, int8

FILES = Path(__file__).parents[1] / "golden" / "released"
EXPECTED = torch.load(FILES / "expected.pt")

on_the_evaluator = pytest.mark.parametrize("any_handle", ["evaluator"], indirect=True)


def assert_gives_its_output(plan):
    results = plan({uid: values.to(plan.handle.device) for uid, values in EXPECTED["inputs"].items()})
    torch.testing.assert_close({uid: values.cpu() for uid, values in results.items()}, EXPECTED["output"])


def plan_from(name, handle):
    return fe.ExecutionPlanBuilder().set_handle(handle).load_from_json((FILES / name).read_bytes())


@pytest.mark.parametrize("name", ["graph.json", "plan.json", "plan-h100.json"])
def test_json_as_a_graph(any_handle, name):
    graph = fe.OperationGraphBuilder().set_handle(any_handle).load_from_json((FILES / name).read_bytes())
    assert_gives_its_output(graph.plan())


@on_the_evaluator
def test_a_plan_for_the_cpu(any_handle):
    assert_gives_its_output(plan_from("plan.json", any_handle))


@on_the_evaluator
def test_pickles(any_handle):
    graph, plan = (pickle.loads((FILES / f"{name}.pickle").read_bytes()) for name in ("graph", "plan"))
    assert_gives_its_output(graph.plan())
    assert_gives_its_output(plan)
    assert plan == plan_from("plan.json", any_handle)
    assert graph.json_representation == (FILES / "graph.json").read_text()


def test_every_name_that_a_pickle_can_hold_is_found():
    for line in (FILES / "pickled_names.txt").read_text().split():
        module, name = line.split(":")
        found = pickle.Unpickler(io.BytesIO()).find_class(module, name)
        assert found.__name__ == {"Fold": "Reduce", "FoldKind": "ReduceKind"}.get(name, name), line


@pytest.mark.parametrize("old", [row for row in compat.OLD_NAMES if row.startswith("frontend") and ":" not in row])
def test_old_import_paths(old):
    module, moved = (importlib.import_module(f"tridnn.{name}") for name in (old, compat.OLD_NAMES[old]))
    own = [name for name, value in vars(moved).items() if getattr(value, "__module__", None) == moved.__name__]
    assert all(getattr(module, name) is getattr(moved, name) for name in own)


@on_the_evaluator
def test_new_pickles_hold_the_versioned_json(any_handle):
    plan = plan_from("plan.json", any_handle)
    graph = fe.OperationGraph(any_handle, plan.engine_config.graph)
    for value in (graph, plan):
        texts = [argument for _, argument, _ in pickletools.genops(pickle.dumps(value)) if isinstance(argument, str)]
        assert value.json_representation in texts
        assert not any(text.startswith("tridnn.ops") for text in texts)
        assert pickle.loads(pickle.dumps(value)) == value


@pytest.mark.every_triton
def test_a_plan_for_an_h100_is_read_anywhere(capsys):
    assert cli.main(["explain", str(FILES / "plan-h100.json")]) == 0
    assert "hopper_conv(block_m=64, block_n=16, consumers=1, warps=4, transposed=0, halo=1," in capsys.readouterr().out


@pytest.mark.gpu
def test_a_plan_for_an_h100_runs(handle):
    if handle.description.capability != 90:
        pytest.skip("needs a Hopper GPU")
    assert_gives_its_output(plan_from("plan-h100.json", handle))


@pytest.mark.parametrize("layout", ["x32", "nhwc"])
def test_int8_models(any_handle, layout):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)),
        *(nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    packed = int8.load(FILES / f"int8-{layout}.safetensors", model, device=any_handle.device)
    torch.testing.assert_close(packed(EXPECTED["images"].to(any_handle.device)).cpu(), EXPECTED[layout])
