"""`plan.save`, `fe.load_plan`, and the bundle's file."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.graphs import assert_matches, short_graph
from support.searching import on_the_evaluator

import tridnn.frontend as fe
from tridnn.frontend import pytorch
from tridnn.frontend.storage import container


def layer(handle):
    x, w = torch.randn(5, 16, 7, 6).half(), torch.randn(16, 16, 3, 3).half()
    graph, data, y = short_graph(handle, lambda x, w: (x.conv(w * 2, padding=1) * 0.3).relu().output(), x, w)
    return graph.plan(), data, y, (F.conv2d(x.double(), 2 * w.double(), padding=1) * 0.3).relu()


@pytest.fixture
def saved(any_handle, tmp_path):
    layer(any_handle)[0].save(path := tmp_path / "layer.bundle")
    return path


def test_a_plan_comes_back_whole(any_handle, tmp_path):
    plan, data, y, exact = layer(any_handle)
    plan.save(tmp_path / "a")
    fe.load_plan(tmp_path / "a", any_handle).save(tmp_path / "b")
    loaded = fe.load_plan(str(tmp_path / "b"), any_handle)
    assert (loaded.tag, loaded.workspace_size, loaded.explain()) == (plan.tag, plan.workspace_size, plan.explain())
    assert (loaded.json_representation, loaded.numerical_notes) == (plan.json_representation, plan.numerical_notes)
    assert_matches(loaded(data)[y].cpu(), exact)
    x, w = data
    assert_matches(loaded.prepare({w: data[w]}).bind({x: data[x]})()[y].cpu(), exact)
    with pytest.raises(fe.BadParamError, match="has shape"):
        loaded({x: data[x][1:], w: data[w]})


def test_prepared_data_travels_with_it(any_handle, tmp_path):
    plan, data, y, exact = layer(any_handle)
    x, w = data
    plan.prepare({w: data[w]}).save(tmp_path / "a")
    data[w].zero_()
    loaded = fe.load_plan(tmp_path / "a", any_handle)
    assert_matches(loaded({x: data[x]})[y].cpu(), exact)
    with pytest.raises(fe.BadParamError, match="the plan was prepared with it"):
        loaded(data)


@on_the_evaluator
def test_nothing_is_overwritten_unasked(any_handle, saved, tmp_path):
    plan, before = layer(any_handle)[0], saved.read_bytes()
    for path, message in [
        (saved, "exists; pass overwrite=True"),
        (tmp_path, "a directory"),
        (saved / "x", "cannot be"),
    ]:
        with pytest.raises(fe.BadParamError, match=message):
            plan.save(path)
    assert saved.read_bytes() == before
    plan.prepare({}).save(saved, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [saved.name]


def rewritten(path, change=lambda record: None, **metadata):
    with safe_open(path, "pt") as file:
        before = file.metadata()
    tensors, record = {name: t.clone() for name, t in load_file(path).items()}, json.loads(before["model"])
    change(record)
    text = json.dumps(record)
    save_file(tensors, path, before | {"model": text, "sha256": container._checksum(text, tensors)} | metadata)
    return path


@on_the_evaluator
@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda p: rewritten(p, version="2"), fe.NotSupportedError, "format version 2, .* upgrade tridnn"),
        (lambda p: rewritten(p, format="tridnn.int8"), fe.BadParamError, "it is no bundle"),
        (lambda p: rewritten(p, sha256=""), fe.BadParamError, "checksum does not match"),
        (lambda p: rewritten(p, lambda r: r["plan"].clear()), fe.BadParamError, "not those of a bundle"),
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), fe.BadParamError, "cut short or damaged"),
        (lambda p: p.write_text("{}"), fe.BadParamError, "cut short or damaged"),
        (lambda p: p.unlink(), fe.BadParamError, "no such file"),
    ],
)
def test_refusals_name_the_file_and_the_cause(any_handle, saved, damage, error, message):
    damage(saved)
    with pytest.raises(error, match=f"layer.bundle: .*{message}"):
        fe.load_plan(saved, any_handle)


@on_the_evaluator
def test_another_device_and_another_kind_are_refused(any_handle, saved):
    with pytest.raises(fe.NotSupportedError, match=r"made for CPU \(no GPU\), and the device is NVIDIA A100"):
        fe.load_plan(saved, fe.Handle.for_target("a100"))
    with pytest.raises(fe.BadParamError, match="holds a plan, not a model; open it with load_plan"):
        pytorch.load(saved, "cpu")


@on_the_evaluator
def test_no_changed_byte_changes_a_result(any_handle, tmp_path):
    plan, data, y, _ = layer(any_handle)
    x, w = data
    plan.prepare({w: data[w]}).save(path := tmp_path / "a")
    sound, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(sound)
        damaged[rng.randrange(len(sound))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            loaded = fe.load_plan(path, any_handle)
        except fe.Error:
            refused += 1
        else:
            assert torch.equal(loaded({x: data[x]})[y], plan(data)[y])
    assert refused > 140
