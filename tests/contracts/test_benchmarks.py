"""The networks' benchmark runs the int8 sides that it is asked for, and reports them truly."""

import sys

import pytest
import torch
from torch import nn

from benchmarks import unseen
from benchmarks.networks.__main__ import jobs_for, parse_options
from benchmarks.networks.inference import int8_facts
from benchmarks.networks.report import int8_table, tables
from tridnn.frontend import int8


def options_of(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["networks", *map(str, arguments)])
    return parse_options()


def row(side, us, is_right=True):
    counts = {"dense_convolutions": 15, "dense_convolutions_in_int8": 14}
    return {"model": "unet", "batch": 16, "side": side, "us": us, "is_right": is_right, **counts}


def test_every_network_and_batch_has_both_layouts(monkeypatch):
    options = options_of(monkeypatch, "--sides", "int8", "--networks", "unet", "resnet50:2", "resnet50:4")
    cases = [("unet", 16), ("resnet50", 2), ("resnet50", 4)]
    expected = [(*case, side) for case in cases for side in ("int8 x32", "int8 nhwc")]
    assert [(job.model, job.batch, job.side) for job in jobs_for(options)] == expected


def test_the_rate_is_that_of_the_faster_layout():
    rows = [row("tridnn", 3000), row("int8 nhwc", 2000), row("int8 x32", 1000)]
    assert int8_table(rows).endswith("| U-Net | 16 | 3,000 | 2,000 | 1,000 | 1.50 | 3.00 | 16,000 | 14 of 15 |")


def test_a_wrong_layout_has_no_ratio_and_no_rate():
    rows = [row("tridnn", 3000), row("int8 nhwc", 2000), row("int8 x32", 1000, is_right=False)]
    assert int8_table(rows).endswith("| 2,000 | 1,000 (wrong) | 1.50 | | 8,000 | 14 of 15 |")


def test_a_failed_side_alone_makes_a_table():
    rows = [{"model": "unet", "batch": 16, "side": "int8 x32", "failure": "its process died"}]
    assert tables(rows) == int8_table(rows)
    assert "failed" in tables(rows)


def test_only_dense_convolutions_in_int8_count():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1))
    facts = int8_facts(model, int8.quantize(model, torch.randn(2, 4, 8, 8), keep_float="2"))
    assert (facts["dense_convolutions_in_int8"], facts["dense_convolutions"]) == (1, 2)
    assert "convolution in 2: keep_float names it" in facts["left_in_float"]


def test_the_agreement_refuses_a_photograph_that_calibrated_it(monkeypatch, tmp_path, capsys):
    weights, seen, unseen = tmp_path / "weights", tmp_path / "seen" / "a.jpg", tmp_path / "unseen" / "b.jpg"
    for path in (weights, seen, unseen):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"the same")
    folders = ("--calibration", seen.parent, "--photographs", unseen.parent)
    with pytest.raises(SystemExit):
        options_of(monkeypatch, "--agreement", "resnet50", "--weights", weights, *folders)
    assert "both folders hold b.jpg" in capsys.readouterr().err


def test_the_unseen_layers_follow_from_their_seed():
    """Each process of the benchmark draws them for itself."""
    first, again, other = ([(case.group, case.name) for job in unseen.jobs(seed) for case in job] for seed in (7, 7, 8))
    assert first == again != other
    assert len(set(first)) == len(first)
    assert {group for group, _ in first} == set(unseen.KINDS)
