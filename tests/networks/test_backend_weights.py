"""What the backend does with weights: it reads them on every call, or holds them if they are frozen."""

import pytest
import torch
from backend_checks import check, compiled
from small_models import Function, on_evaluator, relative_error, settled, unit
from torch import nn

pytestmark = pytest.mark.usefixtures("inference")


def layers():
    def forward(m, x):
        y = m.unit(x) * m.gain[1:].sigmoid().view(4, 1, 1) + m.offset
        return m.dense(y.mean((2, 3)))

    model = Function(forward, unit=unit(3, 4, 3), dense=nn.Linear(4, 6), gain=nn.Parameter(torch.randn(5)))
    model.register_buffer("offset", torch.randn(4, 1, 1))
    return settled(model)


def train_norm(model):
    model.train()(3 * torch.randn(4, 3, 4, 4) + 5)
    model.eval()


def step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.5).step()


CHANGES = {
    "in place": lambda m: m.unit[0].weight.neg_(),
    "through data": lambda m: m.dense.weight.data.mul_(2),
    "through numpy": lambda m: m.gain.detach().numpy().fill(3),
    "a buffer": lambda m: m.offset.add_(1),
    "running statistics": train_norm,
    "an optimiser": step,
    "a state dict": lambda m: m.load_state_dict(layers().state_dict()),
    "an assigned state dict": lambda m: m.load_state_dict(layers().state_dict(), assign=True),
    "new data": lambda m: setattr(m.unit[0].weight, "data", torch.randn(4, 3, 3, 3)),
    "unaligned data": lambda m: setattr(m.dense.weight, "data", torch.randn(25)[1:].view(6, 4)),
    "a new parameter": lambda m: setattr(m.unit[1], "bias", nn.Parameter(torch.randn(4) + 2)),
    "another layout": lambda m: m.to(memory_format=torch.channels_last).unit[0].weight.neg_(),
}


@pytest.mark.parametrize("autocast", [False, True])
def test_every_change_of_weights_is_seen(any_handle, autocast):
    if any_handle.device.type == "cuda":
        pytest.skip("the changes are made on the CPU")
    model, x = layers(), torch.randn(2, 3, 4, 4)
    ours = torch.autocast("cpu", torch.float16, enabled=autocast)(compiled(model))
    for name, change in CHANGES.items():
        before = ours(x)
        change(model)
        assert relative_error(before, model(x)) > 2e-2, name
        assert relative_error(ours(x), model(x)) < (3e-3 if autocast else 1e-5), name


@on_evaluator
@pytest.mark.parametrize("autocast", [False, True])
def test_frozen_weights_are_held_until_they_are_replaced(autocast):
    model, x = layers(), torch.randn(2, 3, 4, 4)
    ours = torch.autocast("cpu", torch.float16, enabled=autocast)(compiled(model, options={"frozen": True}))
    for name in ("a buffer", "new data", "unaligned data", "a new parameter", "an assigned state dict"):
        ours(x)
        CHANGES[name](model)
        assert relative_error(ours(x), model(x)) < (3e-3 if autocast else 1e-5), name
    before = ours(x)
    CHANGES["in place"](model)
    assert torch.equal(ours(x), before)


def test_frozen_views_of_weights(any_handle):
    def forward(m, x):
        first, second = m.w.chunk(2)
        return x @ m.w[1:, 1:].t(), x * first[0, 1:] + second[:, 1:], m.w[:1, 1:].expand(2, 4) - x, m.w * 2

    model = Function(forward, w=nn.Parameter(torch.randn(4, 5).double())).to(any_handle.device)
    assert not check(model, torch.randn(2, 4).double().to(any_handle.device), options={"frozen": True}).left


@on_evaluator
def test_explain_names_the_layers():
    (plan,) = check(layers(), torch.randn(2, 3, 4, 4)).plans
    for name in ("unit.1/batch_norm", "unit.0.weight", "dense/addmm"):
        assert name in plan.explain()
