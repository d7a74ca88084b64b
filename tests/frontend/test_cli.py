"""The `tridnn` command, called in this process. tests/test_package.py starts it as users do."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from support.graphs import short_graph
from support.searching import (
    assert_right,
    finalists,
    forget_winners,
    make_the_last_fastest,
    on_the_evaluator,
    small_graph,
)

import tridnn.frontend as fe
from tridnn.frontend import cli
from tridnn.frontend.search import tuning
from tridnn.ops.runtime import store


@pytest.fixture
def tridnn(capsys, caplog, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Gives its output, or its complaint if it is expected to fail."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.NOTSET, "tridnn")  # so that the level is put back

    def run(command, status=0):
        try:
            found = cli.main(command.split())
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return err or out if status else out

    return run


@pytest.fixture
def saved(handle, tridnn):
    graph = small_graph(handle)
    Path("graph.json").write_text(graph.json_representation)
    return graph


def test_info(tridnn):
    out = tridnn("info")
    assert out.startswith(f"tridnn {fe.__version__}, torch {torch.__version__}")
    assert str(store.cache_directory()) in out
    assert "0 implicit_gemm, " in out
    assert ("cuda:0" if torch.cuda.is_available() else "torch sees no device") in out


def test_find_prints_all_eight(tridnn, monkeypatch):
    make_the_last_fastest(monkeypatch)
    out = tridnn("find -x 1,4,5,5 -w 4x4x3x3 --stride 2 --padding 0,1 --dtype int8 --layout x4 --workspace-limit 1MiB")
    title, _, _, *rows = out.splitlines()
    assert title.startswith("int8 x4 [1, 4, 5, 5] * [4, 4, 3, 3] -> [1, 4, 2, 3] on ")
    assert sorted(row.split()[0] for row in rows) == sorted(fe.ConvolutionFwdAlgo.__members__)
    assert [row.split()[3] for row in rows] == ["SUCCESS"] * 4 + ["NOT_SUPPORTED:"] * 4


def test_find_as_json(tridnn):
    before = torch.backends.cudnn.allow_tf32
    rows = json.loads(tridnn("find -x 1,1,8 -w 2,1,2 --dtype fp32 --layout nchw --flip --workspace-limit 0 --json"))
    usable = [row for row in rows if row["status"] == "SUCCESS"]
    assert {row["algo"] for row in usable} == {"IMPLICIT_GEMM", "DIRECT"}
    assert 0 < usable[0]["time"] <= usable[1]["time"]
    assert not any("tf32=1" in row["config"] for row in usable)
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.parametrize(("flag", "precision"), [("--tf32", "ieee"), ("", "tf32")])
def test_the_tf32_flag_after_torchs_newer_switches(tridnn, request, flag, precision):
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cudnn.conv.fp32_precision = precision
    torch.backends.cudnn.rnn.fp32_precision = "ieee" if precision == "tf32" else "tf32"
    rows = json.loads(tridnn(f"find -x 1,32,16 -w 32,32,2 --dtype fp32 --workspace-limit 0 --json {flag}"))
    assert any("tf32=1" in (row["config"] or "") for row in rows) == bool(flag)
    assert torch.backends.cudnn.conv.fp32_precision == precision


@on_the_evaluator
def test_find_fails_if_nothing_ran(any_handle, tridnn):
    assert tridnn("find -x 1,4,5,5 -w 4,4,3,3 --device cpu", 1).count("need a CUDA device") == 8


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-x 1,4,5,5", 2, "required: -w"),
        ("-x 1,4,five -w 4,4,3", 2, "not a list of integers"),
        ("-x 1,4,5 -w 4,4,3 --workspace-limit lots", 2, "not a size"),
        ("-x 1,4 -w 4,4", 1, "--input has 2 numbers"),
        ("-x 1,4,0 -w 4,4,3", 1, "--input[2] is 0"),
        ("-x 1,4,5 -w 4,4,3 --stride 1,1", 1, "stride is [1, 1]"),
        ("-x 1,4,5 -w 4,2,3 --groups 4", 1, "groups is 4, expected 2"),
        ("-x 1,4,5 -w 4,4,3 --layout x32", 1, "multiple of 32"),
        ("-x 1,4,5 -w 4,4,3 --device gpu", 1, "expected 'cuda'"),
    ],
)
def test_bad_find_flags(tridnn, flags, status, message):
    assert message in tridnn(f"find {flags}", status)


def test_explain_needs_no_gpu(tridnn, saved):
    assert tridnn("explain graph.json").startswith("Plan for NVIDIA")
    out = tridnn("explain graph.json --target a100 --source")
    assert out.startswith("Plan for NVIDIA A100")
    assert "declined hopper_conv: " in out
    assert "tl.store(" in out


def test_explain_takes_a_plan_on_its_own_device(tridnn, any_handle):
    plan = small_graph(any_handle).plan()
    Path("plan.json").write_text(plan.json_representation)
    assert tridnn("explain plan.json") == plan.explain() + "\n"


def test_pictures(tridnn, handle, monkeypatch):
    graph, _, _ = short_graph(handle, lambda x: (x @ x).relu().matmul(x).output(), torch.ones(16, 16))
    Path("graph.json").write_text(graph.json_representation)
    tridnn("explain graph.json --picture graph.dot")
    dot = Path("graph.dot").read_text()
    assert (dot.count("subgraph cluster"), dot.count('"Matmul"'), dot.count("dashed")) == (2, 2, 1)
    assert "expected it to end in" in tridnn("explain graph.json --picture graph.gif", 1)
    if shutil.which("dot"):
        tridnn("explain graph.json --picture graph.svg")
        assert "2: matmul" in Path("graph.svg").read_text()
    monkeypatch.setenv("PATH", "")
    assert "needs Graphviz" in tridnn("explain graph.json --picture graph.png", 1)


def test_tune_saves_the_winner_and_fills_the_cache(tridnn, saved, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "shortlist", lambda choices: choices[:2])
    timings, winner = make_the_last_fastest(monkeypatch), finalists(saved)[-1]
    assert winner.describe() in tridnn("tune graph.json -o plan.json -v")
    assert "10.0 us" in caplog.text
    plan = fe.ExecutionPlanBuilder().load_from_json(Path("plan.json").read_bytes())
    assert plan.engine_config.choices == (winner,)
    assert_right(plan)
    forget_winners()
    timings.clear()
    assert saved.plan(tune=True) == plan
    assert not timings
    assert f"ConvFwd_ on {saved.handle.description.name}" in tridnn("cache --only tuning")


def test_tune_follows_errata(tridnn, saved):
    others = {name for config in fe.get_heuristics_list([fe.HeurMode.A], saved) for name in config.engine_names}
    rules = [{"operation": "ConvFwd", "engine": name} for name in others - {"fft"}]
    Path("errata.json").write_text(json.dumps({"rules": rules}))
    assert "was rejected" in tridnn("tune graph.json --errata errata.json", 1)
    assert tridnn("tune graph.json --errata errata.json --allow fft").startswith("fft(")


@pytest.mark.parametrize("command", ["tune graph.json --budget 0 -o", "explain graph.json --picture"])
def test_nothing_is_overwritten_unasked(tridnn, saved, command):
    Path("kept.dot").write_text("precious")
    Path("link.dot").symlink_to("kept.dot")
    Path("folder.dot").mkdir()
    assert "pass --force" in tridnn(f"{command} kept.dot", 1)
    assert Path("kept.dot").read_text() == "precious"
    for target in ("folder.dot", "absent/new.dot"):
        assert "cannot be written" in tridnn(f"{command} {target} --force", 1)
    tridnn(f"{command} link.dot --force")
    assert Path("link.dot").is_symlink()
    assert Path("kept.dot").read_text().startswith(("digraph", '{\n "format": "tridnn.plan"'))


@pytest.mark.parametrize("command", ["explain", "tune"])
def test_unusable_files_are_named(tridnn, command):
    assert tridnn(f"{command} absent.json", 1) == "tridnn: absent.json cannot be read: No such file or directory\n"
    Path("cut.json").write_text('{"format": ')
    assert tridnn(f"{command} cut.json", 1).startswith("tridnn: cut.json: ")


def test_cache_clears_only_its_own_files(tridnn, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIDNN_CACHE_DIR", str(tmp_path))
    assert tridnn("cache path") == f"{tmp_path}\n"
    assert "kernels: 0 file(s)" in tridnn("cache")
    own = [f"tuning/{'a' * 64}.json", f"kernels/{'b' * 64}.bin", "kernels/.c.partial"]
    for name in (*own, "tuning/notes.json"):
        store.write(tmp_path / name, b"{}")
    assert "unusable: " in tridnn("cache list")
    assert "kernels: removed 2 file(s)" in tridnn("cache clear --only kernels")
    assert "tuning: removed 1 file(s)" in tridnn("cache clear")
    assert [path.name for path in tmp_path.glob("*/*")] == ["notes.json"]
