"""Work on weights alone comes first, shares its launches, and can be prepared."""

import itertools

import pytest
import torch
from support.graphs import assert_matches, pointwise, random, tensor

import tridnn.frontend as fe

WIDTHS = 16, 24, 40, 8


def chain(handle):
    """Matrix products whose weights are scaled first. Gives the plan, its input, weights, output and exact result."""
    g, exact = fe.GraphBuilder(handle), random([5, WIDTHS[0]], torch.float64)
    y = g.input_like(exact.to("meta"))
    inputs, weights = {y: exact.to(handle.device)}, {}
    for shape in itertools.pairwise(WIDTHS):
        values = random(shape, torch.float64), random([1, shape[1]], torch.float64)
        w, scale = (g.input_like(t.to("meta"), weight=True) for t in values)
        weights |= {w: values[0].to(handle.device), scale: values[1].to(handle.device)}
        y, exact = y @ (w * scale.tanh()), exact @ (values[0] * values[1].tanh())
    y = y.output()
    return g.build().plan(), inputs, weights, y, exact


def test_launches_on_weights_are_batched(handle):
    plan, inputs, weights, y, exact = chain(handle)
    assert [launch.name == "prepare_weights" for launch in plan.launches] == [True, False, False, False]
    assert plan.explain().count("\n  batched ") == 3
    assert_matches(plan(inputs | weights)[y].cpu(), exact)
    next(iter(weights.values())).mul_(2)
    assert_matches(plan(inputs | weights)[y].cpu(), 2 * exact)


@pytest.mark.parametrize("count", [2, 3, 6])
def test_preparing_some_or_all_of_the_weights(handle, count):
    plan, inputs, weights, y, exact = chain(handle)
    fixed = {symbol: weights.pop(symbol) for symbol in list(weights)[:count]}
    prepared = plan.prepare(fixed)
    for values in fixed.values():
        values.zero_()
    assert len(prepared.launches) == (4 if weights else 3)
    assert prepared.explain().count("\n  prepared ") == (1 if weights else 3)
    assert_matches(prepared(inputs | weights)[y].cpu(), exact)


def test_a_weight_is_an_input():
    with pytest.raises(fe.BadParamError, match="both virtual and a weight"):
        tensor("w", [4], weight=True, virtual=True)
    with pytest.raises(fe.BadParamError, match="which is a weight"):
        pointwise("NEG", tensor("y", [4], weight=True), tensor("x", [4]))


def test_plans_that_are_prepared_with_one_pool_share_equal_weights(handle):
    pool, (plan, inputs, weights, y, exact) = fe.WeightPool(), chain(handle)
    first, second = (plan.prepare(weights, pool) for _ in range(2))
    other = plan.prepare({symbol: values + 1 for symbol, values in weights.items()}, pool)
    memory = [{held.data_ptr() for held in each.executor.held.values()} for each in (first, second, other)]
    assert memory[0] == memory[1]
    assert memory[0].isdisjoint(memory[2])
    del first
    assert_matches(second(inputs)[y].cpu(), exact)
