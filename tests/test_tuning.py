"""plan(tune=True), with the clock replaced so that the winner is known."""

import dataclasses

import pytest
import torch
from support import assert_matches, conv, graph_of, random, reference_conv, run, tensor

import tridnn.frontend as fe
from tridnn.frontend.search import tuning
from tridnn.ops import engines

X, W, Y = (
    tensor(uid, dim, torch.float16, "nhwc")
    for uid, dim in (("x", [2, 16, 8, 8]), ("w", [32, 16, 3, 3]), ("y", [2, 32, 6, 6]))
)


@pytest.fixture(autouse=True)
def forget_winners():
    tuning.fastest.cache_clear()


def sabotage(monkeypatch, is_victim):
    """Make some candidates flip the filter."""

    def program_for(groups, choices, device):
        if is_victim(choices[0]):
            groups = [dataclasses.replace(groups[0], anchor=conv(X, W, Y, beta=0.5, flip=True))]
        return engines.program_for(groups, choices, device)

    monkeypatch.setattr(tuning, "program_for", program_for)


def test_the_tuned_plan_is_right_and_remembered(handle, monkeypatch):
    plan = graph_of(handle, conv(X, W, Y, beta=0.5)).plan(tune=True)
    values = {desc: random(desc.dim, torch.float16) for desc in (X, W, Y)}
    assert_matches(run(plan, values)[Y], reference_conv(values[X], values[W]) + 0.5 * values[Y])
    monkeypatch.setattr(tuning, "microseconds", None)
    assert graph_of(handle, conv(X, W, Y, beta=0.5)).plan(tune=True) == plan


def test_the_fastest_right_candidate_wins(handle, monkeypatch, caplog):
    graph = graph_of(handle, conv(X, W, Y, beta=0.5))
    *_, runner_up, quickest = tuning.shortlist(engines.survey(graph.groups[0], handle.description).choices)
    monkeypatch.setattr(tuning, "microseconds", lambda runs, device: list(range(len(runs), 0, -1)))
    assert graph.plan(tune=True).engine_config.choices == (quickest,)

    tuning.fastest.cache_clear()
    sabotage(monkeypatch, lambda choice: choice == quickest)
    assert graph.plan(tune=True).engine_config.choices == (runner_up,)
    assert f"dropped {quickest.describe()}" in caplog.text


def test_no_plan_is_better_than_a_wrong_one(handle, monkeypatch):
    sabotage(monkeypatch, lambda choice: True)
    with pytest.raises(fe.Error, match="every candidate differs from the evaluator"):
        graph_of(handle, conv(X, W, Y, beta=0.5)).plan(tune=True)
