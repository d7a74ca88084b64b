"""A small convolution with several candidates, and stand-ins for the clock and for faulty candidates."""

import dataclasses

import pytest
import torch

from support.graphs import assert_matches, conv, graph_of, random, reference_conv, run, tensor
from tridnn.frontend.search import trial, tuning
from tridnn.ops import selection

on_the_evaluator = pytest.mark.parametrize("any_handle", ["evaluator"], indirect=True)


def operands(dtype=torch.float16, ids="xwy", taps=2):
    shapes = [1, 16, 5 + taps, 3 + taps], [32, 16, taps, taps], [1, 32, 6, 4]
    return [tensor(uid, shape, dtype, "nhwc") for uid, shape in zip(ids, shapes, strict=True)]


def small_graph(handle, **options):
    return graph_of(handle, conv(*operands(**options), beta=0.5))


def assert_right(plan):
    """For a plan of `small_graph`."""
    (operation,) = plan.engine_config.graph.operations
    x, w, y = operation.x, operation.w, operation.y
    values = {desc: random(desc.dim, desc.data_type.dtype) for desc in (x, w, y)}
    assert_matches(run(plan, values)[y], reference_conv(values[x], values[w]) + 0.5 * values[y].double())


def finalists(graph):
    """The choices that tuning tries, in order."""
    found = selection.survey(graph.groups[0], graph.handle.description).choices
    return tuning.shortlist([choice for choice in found if not choice.transforms])


def forget_winners():
    """Like a new process, which still has the cache folder."""
    tuning._cache_slot.cache_clear()


def make_the_last_fastest(monkeypatch):
    """Replace the clock. The list that is returned gets the number of candidates in each timing."""
    timings = []

    def microseconds(runs, *arguments, **options):
        timings.append(len(runs))
        return [10.0 * rank for rank in range(len(runs), 0, -1)]

    monkeypatch.setattr(trial, "microseconds", microseconds)
    return timings


def sabotage(monkeypatch, is_victim):
    """Make some candidates double their sums."""

    def program_for(groups, choices, device):
        if is_victim(choices[0]):
            groups = [dataclasses.replace(groups[0], anchor=dataclasses.replace(groups[0].anchor, alpha=2.0))]
        return selection.program_for(groups, choices, device)

    monkeypatch.setattr(trial, "program_for", program_for)
