"""plan(tune=True), mostly with the clock replaced so that the winner is known."""

import io
import json
import logging
import math
import sys
from dataclasses import replace

import pytest
import torch
from support.graphs import assert_matches, reference_conv, short_graph
from support.searching import assert_right, finalists, forget_winners, make_the_last_fastest, sabotage, small_graph

import tridnn.frontend as fe
from tridnn.frontend.search import timing, trial, tuning
from tridnn.frontend.search.reference_check import ReferenceCheck
from tridnn.frontend.storage import tuning_cache
from tridnn.ops.runtime.executor import executor_for
from tridnn.ops.selection import program_for, survey


@pytest.fixture(autouse=True)
def three_finalists(monkeypatch):
    monkeypatch.setattr(tuning, "shortlist", lambda choices, full=tuning.shortlist: full(choices)[:3])


@pytest.fixture
def timings(monkeypatch):
    return make_the_last_fastest(monkeypatch)


def test_the_tuned_plan_is_right_and_its_times_are_logged(handle, caplog):
    caplog.set_level(logging.INFO, "tridnn")
    graph = small_graph(handle)
    assert_right(graph.plan(tune=True))
    assert all(f"with {choice.describe()}" in caplog.text for choice in finalists(graph))


def test_the_winner_is_remembered_in_memory_and_on_disk(handle, timings, tuning_folder):
    graph = small_graph(handle)
    config = graph.config(tune=True)
    assert config.choices == (finalists(graph)[-1],)
    forget_winners()
    assert small_graph(handle, ids="abc").config(tune=True).choices == config.choices
    assert timings == [3]

    forget_winners()
    for _ in range(2):
        (path,) = tuning_folder.iterdir()
        path.unlink()
        assert graph.config(tune=True) == config
    assert timings == [3, 3]


def test_repeated_layers_are_timed_once(handle, timings):
    def layers(x, w):
        for _ in range(4):
            x = x.conv(w).output()
        return x

    images = torch.randn(1, 32, 6, 4).half().to(memory_format=torch.channels_last)
    weights = (torch.randn(32, 32, 1, 1) / 4).half()
    graph, _, _ = short_graph(handle, layers, images, weights)
    assert len(graph.config(tune=True).choices) == 4
    assert 0 < len(timings) < 4


def test_a_winner_serves_only_the_limits_and_versions_that_it_was_found_under(handle, timings, monkeypatch):
    graph = small_graph(handle)
    winner = graph.config(tune=True)
    assert graph.config(tune=True, reject=lambda config: config == winner) != winner
    assert graph.config(tune=True) == winner
    assert len(timings) == 2
    forget_winners()
    monkeypatch.setattr(tuning_cache, "VERSION", "99.0.0")
    graph.config(tune=True)
    assert len(timings) == 3


def test_a_wrong_candidate_cannot_win(handle, timings, monkeypatch, caplog):
    graph = small_graph(handle)
    *_, runner_up, quickest = finalists(graph)
    sabotage(monkeypatch, lambda choice: choice == quickest)
    assert graph.config(tune=True).choices == (runner_up,)
    assert f"dropped {quickest.describe()}" in caplog.text


def test_no_plan_is_better_than_a_wrong_one(handle, monkeypatch, tuning_folder):
    sabotage(monkeypatch, lambda choice: True)
    with pytest.raises(fe.Error, match="every candidate differs from the evaluator"):
        small_graph(handle).plan(tune=True)
    assert not tuning_folder.exists()


def test_tf32_is_not_wrong_for_rounding_a_prologue(handle, timings, caplog):
    images, weights = torch.randn(1, 16, 4, 4), torch.randn(16, 16, 1, 1)
    graph, data, y = short_graph(handle, lambda x, w: x.gelu().conv(w).output(), images, weights)
    config = next(c for c in fe.get_heuristics_list([fe.HeurMode.A], graph) if c.knobs[-1].get("tf32"))
    (plan,) = fe.time_sorted_plan([config])
    exact = reference_conv(torch.nn.functional.gelu(images.double()), weights)
    assert_matches(plan(data)[y].cpu(), exact, tf32=True)


def test_a_spent_budget_gives_the_best_estimate_and_is_not_remembered(handle, timings, tuning_folder):
    graph = small_graph(handle)
    assert graph.config(tune=True, budget=0) == graph.config()
    assert not timings
    assert not tuning_folder.exists()
    assert graph.config(tune=True, budget=1e300).choices == (finalists(graph)[-1],)


def test_a_budget_that_ends_midway_keeps_what_was_checked(handle, timings, monkeypatch, tuning_folder):
    graph, checked, check = small_graph(handle), [], trial._Trial.check
    monkeypatch.setattr(trial._Trial, "check", lambda *arguments: checked.append(check(*arguments)))
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 1000 * len(checked))})
    monkeypatch.setattr(trial, "time", clock)
    monkeypatch.setattr(tuning, "time", clock)
    assert graph.config(tune=True, budget=1900).choices == (finalists(graph)[1],)
    assert not tuning_folder.exists()


@pytest.mark.parametrize("budget", [-1, float("nan"), "1"])
def test_a_bad_budget(handle, budget):
    with pytest.raises(fe.BadParamError, match="the time budget is"):
        small_graph(handle).plan(tune=True, budget=budget)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(handle, timings, monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    small_graph(handle).config(tune=True)
    assert ("Tuning ConvFwd" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(
    ("sampling", "samples", "expected"),
    [
        (fe.SamplingTechnique.ONCE, [9], 9),
        (fe.SamplingTechnique.MEDIAN_OF_THREE, [9, 1, 4], 4),
        (fe.SamplingTechnique.TILL_STABLE, [100, 80, 60, 59], 59),
        (fe.SamplingTechnique.TILL_STABLE, [100, 120], 100),
        (fe.SamplingTechnique.TILL_STABLE, [0.5**n for n in range(100)], 0.5**99),
    ],
)
def test_sampling_techniques(sampling, samples, expected):
    left = iter(samples)
    assert timing.sample([left.__next__], sampling) == [expected]
    assert not list(left)


def edited(text, **changes):
    return json.dumps(json.loads(text) | changes).encode()


DAMAGE = {  # what becomes of the file, what the warning says, and whether the file is left alone
    "truncated": (lambda text: text[: len(text) // 2], "not valid JSON", False),
    "empty": (lambda text: b"", "not valid JSON", False),
    "binary": (lambda text: b"\x80\x04\x95" + text, "not valid JSON", False),
    "foreign": (lambda text: b'{"winner": 3}', "names no format", True),
    "newer": (lambda text: edited(text, version=2), "upgrade tridnn", True),
    "misplaced": (lambda text: edited(text, key={}), "another graph", False),
    "unknown engine": (lambda text: edited(text, choices=[{"engine": "x", "knobs": {}}]), "the engine is 'x'", False),
    "not allowed": (lambda text: edited(text, choices=[{"engine": "fft", "knobs": {}}]), "limits exclude", False),
}


@pytest.mark.parametrize(("damage", "cause", "is_kept"), DAMAGE.values(), ids=DAMAGE)
def test_an_unusable_file_is_a_miss_with_one_warning(handle, timings, tuning_folder, caplog, damage, cause, is_kept):
    graph = small_graph(handle)
    config = graph.config(tune=True)
    (path,) = tuning_folder.iterdir()
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    assert graph.config(tune=True) == graph.config(tune=True) == config
    (warning,) = caplog.messages
    assert str(path) in warning
    assert cause in warning
    assert path.read_bytes() == (damage(sound) if is_kept else sound)


@pytest.mark.gpu
@pytest.mark.parametrize("capture", [True, False])
def test_both_clocks_run_every_call(capture):
    counter, calls = torch.zeros((), device="cuda"), []
    (taken,) = timing.microseconds([lambda call: calls.append(counter.add_(1))], counter.device, capture=capture)
    assert taken > 0
    assert counter.item() > len(calls) if capture else counter.item() == len(calls)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_tuning_is_refused_while_a_cuda_graph_is_captured(handle):
    graph = small_graph(handle)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(fe.NotSupportedError, match="tune beforehand"):
        graph.plan(tune=True)


def test_candidates_that_read_and_write_views_are_checked(handle, timings):
    def block(x, w):
        return x.builder.cat([x[:, :16].relu(), x[:, 16:].conv(w)], 1).output()

    x, w = (torch.randint(-2, 3, shape).half() for shape in ([1, 32, 5, 4], [32, 16, 1, 1]))
    graph, data, y = short_graph(handle, block, x.contiguous(memory_format=torch.channels_last), w)
    exact = torch.cat([x[:, :16].relu(), reference_conv(x[:, 16:], w)], 1)
    assert_matches(graph.plan(tune=True)(data)[y].cpu(), exact)
    assert 3 in timings

    index, group = next((index, group) for index, group in enumerate(graph.groups) if group.anchor)
    choice = graph.config().choices[index]
    check, wrong = ReferenceCheck(group, handle.device), replace(group, anchor=replace(group.anchor, alpha=2.0))
    executors = (executor_for(program_for([g], [choice], handle.description), handle.device) for g in (group, wrong))
    right, doubled = (check.share_wrong(executor, choice) for executor in executors)
    assert right == 0
    assert doubled > 0.5


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attentions_own_rounding_drops_no_candidate(handle, dtype, backward):
    """A kernel rounds each weight before it knows the row's maximum, and the evaluator rounds it after."""
    g = fe.GraphBuilder(handle)
    q, k, v, o, do = (g.input([1, 1, 150, 32], dtype) for _ in range(5))
    results = (
        do.attention_backward(q, k, v, o, g.input([1, 1, 150, 1], torch.float32))[:3]
        if backward
        else [q.attention(k, v)]
    )
    for result in results:
        result.output()
    (group,) = g.build().groups
    choices = survey(group, handle.description).choices[:2]
    outcome = trial.try_choices(group, choices, handle, fe.SamplingTechnique.ONCE, math.inf)
    assert (len(outcome.microseconds), outcome.dropped) == (2, {})
