"""Stored samples of each file format go on loading, and damaged ones give a result or an `fe.Error`."""

import contextlib
import dataclasses
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.damage import damaged, damaged_bytes
from support.searching import assert_right, small_graph

import tridnn.frontend as fe
from tridnn.frontend import cli, pytorch
from tridnn.frontend.execution.engine_config import parse_config
from tridnn.frontend.storage import files, tuning_cache
from tridnn.ops.runtime import binaries, store

SAMPLES = Path(__file__).parents[1] / "golden" / "formats"
(TUNING,) = (SAMPLES / "tuning").iterdir()
KNOBS = {"block_m": 16, "block_n": 32, "block_k": 32, "warps": 8, "stages": 1, "tf32": 0}
CASES = 300
A100, H100 = fe.Handle.for_target("a100"), fe.Handle.for_target("h100")


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def as_sampled(text):
    """The content, less the knobs that are newer than the samples."""
    content = json.loads(text)
    for choice in content["choices"]:
        choice["knobs"] = {name: choice["knobs"][name] for name in KNOBS}
    return content


def defaults_of(graph):
    """What each key that a file leaves out stands for."""
    records = [*graph.inputs, *graph.ops, *(operation.desc for operation in graph.ops if hasattr(operation, "desc"))]
    return {
        record.type.name if isinstance(record, fe.Operation) else type(record).__name__: {
            field.name: "required" if field.default is dataclasses.MISSING else str(field.default)
            for field in dataclasses.fields(record)
        }
        for record in records
    }


@pytest.fixture
def tuning_file(tuning_folder, monkeypatch):
    """The sample, in the cache folder of the versions that wrote it."""
    monkeypatch.setattr(tuning_cache, "VERSION", "0.1.0")
    monkeypatch.setattr(tuning_cache, "triton", type("Triton", (), {"__version__": "3.6.0"}))
    tuning_folder.mkdir()
    return Path(shutil.copyfile(TUNING, tuning_folder / TUNING.name))


def test_the_graph_format(handle):
    kinds, found = set(), {}
    for name in ("graph.json", "views.json", "attention.json", "ragged.json"):
        text = (SAMPLES / name).read_text()
        graph = fe.OperationGraphBuilder().set_handle(handle).load_from_json(text)
        assert graph.json_representation == text
        kinds |= {op.type for op in graph.ops}
        found |= defaults_of(graph)
    assert kinds == set(fe.OperationType) - {fe.OperationType.PAGED_CACHE_LOAD}
    for name, defaults in sample("defaults.json").items():
        assert defaults.items() <= found[name].items(), name


def test_the_plan_format(handle):
    plan = fe.ExecutionPlanBuilder().set_handle(handle).load_from_json((SAMPLES / "plan.json").read_bytes())
    assert plan.engine_config.graph == small_graph(handle).graph
    assert as_sampled(plan.json_representation) == sample("plan.json") | {"device": handle.description.name}
    assert_right(plan)


def test_the_tuning_format(tuning_file):
    config = small_graph(A100).config(tune=True, budget=0)
    assert KNOBS.items() <= config.knobs[0].items()
    tuning_file.unlink()
    tuning_cache.save(sample(TUNING)["key"], config.graph.tag, config.choices)
    assert as_sampled(tuning_file.read_text()) == sample(TUNING)


@pytest.mark.parametrize("name", ["cpu", pytest.param("h100", marks=pytest.mark.gpu)])
def test_the_bundle_format(name):
    if name == "h100" and fe.Handle().description.multiprocessors != H100.description.multiprocessors:
        pytest.skip("needs an H100")
    model, stored = (
        pytorch.load(SAMPLES / f"{name}.bundle", "cuda" if name == "h100" else "cpu"),
        load_file(SAMPLES / "bundle.safetensors"),
    )
    for count in (1, 2, 3, 4):
        found = model(stored["x"][:count].to(model.device))
        torch.testing.assert_close(found.cpu().double(), stored["y"][:count], atol=2e-3, rtol=2e-3)


def test_a_plans_bundle():
    plan = fe.load_plan(SAMPLES / "plan.bundle", H100)
    assert [launch.describe() for launch in plan.launches] == ["hopper_fprop_f16_64x16x32, grid 5, block 256"]
    assert "prepared pointwise_copy" in plan.explain()


def test_the_errata_format():
    config = parse_config((SAMPLES / "plan.json").read_bytes(), A100)
    assert fe.Errata.from_json((SAMPLES / "errata.json").read_bytes())(config)


@pytest.mark.parametrize("knob", KNOBS)
def test_files_from_before_a_knob_was_added(tuning_file, knob):
    plan, tuning = sample("plan.json"), sample(TUNING)
    for content in (plan, tuning):
        del content["choices"][0]["knobs"][knob]
    tuning_file.write_text(json.dumps(tuning))
    for config in (parse_config(json.dumps(plan), A100), small_graph(A100).config(tune=True, budget=0)):
        assert plan["choices"][0]["knobs"].items() < config.knobs[0].items()


def plan_from(text):
    return parse_config(text, H100).program


LOADERS = {
    "graph.json": lambda text: fe.OperationGraph(H100, files.parse_graph(text)).groups,
    "plan.json": plan_from,
    "errata.json": lambda text: fe.Errata.from_json(text)(small_graph(A100).config()),
}


@pytest.mark.parametrize("name", LOADERS)
def test_fuzzed_files(name):
    text, loaded = (SAMPLES / name).read_bytes(), 0
    for seed in range(CASES):
        try:
            with contextlib.suppress(fe.Error):
                LOADERS[name](damaged(text, random.Random(seed)))
                loaded += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert 0 < loaded < CASES


def test_fuzzed_tuning_files(tuning_file, capsys):
    graph, text, sources = small_graph(A100), TUNING.read_bytes(), set()
    for seed in range(CASES // 2):
        tuning_file.write_bytes(damaged(text, random.Random(seed)))
        config = graph.config(tune=True, budget=0)
        sources.add("estimate" if config == graph.config() else "file")
        assert cli.main(["cache", "--only", "tuning"]) == 0
        assert capsys.readouterr().out.count("\n") == 3, seed
    assert sources == {"estimate", "file"}


def test_fuzzed_tags():
    graph = small_graph(H100)
    tag, parsed = graph.tag + graph.config().tag, []
    for seed in range(CASES):
        with contextlib.suppress(fe.Error):
            parsed.append(graph.config_from_tag(damaged_bytes(tag.encode(), random.Random(seed)).decode("latin-1")))
    assert 0 < len(parsed) < CASES


def test_fuzzed_kernel_files_are_misses(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIDNN_CACHE_DIR", str(tmp_path))
    binary = binaries.Binary("kernel", b"\x7fELF\n\0", ".entry kernel()\n", 128, 0)
    binaries.save("key", binary)
    assert (binaries.load("key"), binaries.load("another key")) == (binary, None)
    (path,) = binaries.folder().iterdir()
    sound = path.read_bytes()
    for data in {damaged_bytes(sound, random.Random(seed)) for seed in range(200)} - {sound}:
        store.write(path, data)
        assert binaries.load("key") is None
