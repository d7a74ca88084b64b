"""`plan.bind`, and the calls of `execute` that skip checks which an earlier call has passed."""

import gc
from unittest import mock

import pytest
import torch

import tridnn.frontend as fe
from tridnn.frontend.execution import binding


@pytest.fixture
def scaling(any_handle):
    """A plan for y = (x @ x @ x) * factor, which needs a workspace, with its symbols and a maker of x."""
    g = fe.GraphBuilder(any_handle)
    x, factor = g.input([16, 16], torch.float64), g.scalar(torch.float64)
    y = (x @ x @ x * factor).output()
    return g.build().plan(), x, factor, y, lambda: torch.randn(16, 16, dtype=torch.float64, device=any_handle.device)


def test_a_bound_call_reads_what_its_memory_holds(scaling):
    plan, x, factor, y, new = scaling
    first, second = new(), new()
    calls = plan.bind({x: first, factor: 2.0}), plan.bind({x: second, factor: -1})
    for _ in range(2):
        first.copy_(new())
        plan({x: new(), factor: 7.0})
        assert calls[0]() is calls[0].outputs
        torch.testing.assert_close(calls[1]()[y], -second @ second @ second)
        torch.testing.assert_close(calls[0].outputs[y], 2 * first @ first @ first)


def test_it_keeps_the_memory_that_it_was_given(scaling):
    plan, x, factor, y, new = scaling
    data, output = new(), new()
    expected, version = data @ data @ data, output._version
    call = plan.bind(fe.VariantPackBuilder().set_data_pointers({x: data, factor: 1.0, y: output}).build())
    data.data = new()
    gc.collect()
    call()
    torch.testing.assert_close(output, expected)
    assert output._version > version


def test_unaligned_data_is_copied_on_each_call(scaling):
    plan, x, factor, y, new = scaling
    data, output = (torch.cat([new().flatten(), new().flatten()])[1:257].view(16, 16) for _ in range(2))
    call = plan.bind({x: data, factor: 1.0, y: output})
    data.copy_(new())
    call()
    torch.testing.assert_close(output, data @ data @ data)


def test_binding_checks_everything(scaling):
    plan, x, factor, y, new = scaling
    data = new()
    for given, workspace, message in [
        ({x: data}, None, "is not bound"),
        ({x: data.float(), factor: 1}, None, "has dtype"),
        ({x: data, factor: "1"}, None, "expected a Python number"),
        ({x: data, factor: 1, y: data}, None, "shares memory"),
        ({x: data, factor: 1}, data[0], "the workspace has 128 bytes"),
    ]:
        with pytest.raises(fe.BadParamError, match=message):
            plan.bind(given, workspace)


def test_new_addresses_and_scalars_skip_only_the_checks_of_specs(scaling):
    plan, x, factor, y, new = scaling
    plan({x: new(), factor: 1.0, y: new()})
    buffers = [new() for _ in range(100)]
    with mock.patch.object(binding, "check_data", side_effect=AssertionError):
        for number, data in enumerate(buffers[:3]):
            torch.testing.assert_close(plan({factor: number, x: data, y: new()})[y], number * data @ data @ data)
        with pytest.raises(fe.BadParamError, match="shares memory"):
            plan({x: buffers[0], factor: 1.0, y: buffers[0].view(16, 16)})
        with pytest.raises(fe.BadParamError, match="expected a Python number"):
            plan({x: buffers[0], factor: None, y: new()})
        buffers[-1].untyped_storage().resize_(0)
        with pytest.raises(fe.BadParamError, match="no memory of its own"):
            plan({x: buffers[-1], factor: 1.0, y: new()})
    with pytest.raises(fe.BadParamError, match="has strides"):
        plan({x: new().t(), factor: 1.0, y: new()})
