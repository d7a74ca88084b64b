"""Random programs of the short way, run step for step in float64 torch too.

They mix ranks, views and expanded inputs, and use results more than once, which the builders' graphs seldom do.
"""

import random

import torch
import torch.nn.functional as F

import tridnn.frontend as fe

QUICK_PROGRAMS = 16


class Program(random.Random):
    """Each value is a symbol with the tensor that it stands for."""

    def __init__(self, seed, handle):
        super().__init__(seed)
        self.handle, self.builder, self.data, self.values = handle, fe.GraphBuilder(handle), {}, []
        self.values.append(self.input([self.choice([1, 2, 3, 4]) for _ in range(self.randint(1, 4))]))
        steps = (self.binary, self.binary, self.binary, self.unary, self.along, self.view, self.matmul, self.image)
        for _ in range(self.randint(4, 14)):
            self.values.append(self.choice(steps)(*self.choice(self.values[-3:])))

    def input(self, shape):
        order = self.sample(range(len(shape)), len(shape))
        stored = torch.empty_permuted([self.choice([1, n, n, 2 * n]) for n in shape], order, dtype=torch.float64)
        stored = stored.normal_().to(self.handle.device)
        values = stored[tuple(slice(-n, None) for n in shape)].expand(shape)
        self.data[symbol := self.builder.input_like(values)] = values
        return symbol, values.cpu()

    def binary(self, x, t):
        def broadcasts(value):
            return all(a == b or 1 in (a, b) for a, b in zip(t.shape[::-1], value[1].shape[::-1], strict=False))

        shape = [self.choice([1, n, n]) for n in t.shape[self.randrange(t.ndim) :]]
        other = self.choice(list(filter(broadcasts, self.values))) if self.random() < 0.6 else self.input(shape)
        if other[1].ndim > t.ndim or self.random() < 0.5:
            (x, t), other = other, (x, t)
        if 1 in (t.ndim, other[1].ndim) and (x.style.has_channels or other[0].style.has_channels):
            return x, t  # which would mean one value per channel
        name = self.choice(["add", "sub", "mul", "maximum"])
        return getattr(x, name)(other[0]), getattr(t, name)(other[1])

    def unary(self, x, t):
        name = self.choice(["tanh", "neg", "relu", "cos"])
        return getattr(x, name)(), getattr(t, name)()

    def along(self, x, t):
        axis = self.randrange(-t.ndim, t.ndim)
        if self.random() < 0.3:
            return x.softmax(axis), t.softmax(axis)
        if self.random() < 0.2:
            return x.index(axis).to(torch.float64), torch.ones_like(t).cumsum(axis) - 1
        return (x.mean(axis), t.mean(axis, True)) if self.random() < 0.5 else (x.max(axis), t.amax(axis, True))

    def view(self, x, t):
        if self.random() < 0.5:
            order = self.sample(range(t.ndim), t.ndim)
            return x.permute(order), t.permute(order)
        shape = self.choice([[-1], [1, -1], t.shape[::-1], [t.shape[-1], 1, -1]])
        return x.reshape(shape), t.reshape(shape)

    def matmul(self, x, t):
        if t.ndim < 2:
            return x, t
        other, values = (x.transpose(), t.mT) if self.random() < 0.4 else self.input([t.shape[-1], self.randint(1, 4)])
        return (x @ other).tanh(), (t @ values).tanh()

    def image(self, x, t):
        if t.ndim not in (3, 4):
            return x, t
        if self.random() < 0.4:
            return x.max_pool(3, 1, 1), (F.max_pool1d, F.max_pool2d)[t.ndim - 3](t, 3, 1, 1)
        w, weights = (x, t) if self.random() < 0.3 else self.input([2, t.shape[1], *[1] * (t.ndim - 2)])
        return x.conv(w).tanh(), (F.conv1d, F.conv2d)[t.ndim - 3](t, weights).tanh()


def pytest_generate_tests(metafunc):
    first, count = metafunc.config.getoption("--first-seed"), metafunc.config.getoption("--graphs")
    metafunc.parametrize("seed", range(first, first + (count or QUICK_PROGRAMS)))


def test_random_program(any_handle, seed):
    program = Program(seed, any_handle)
    outputs = {symbol.output(): values for symbol, values in (program.values[-1], *program.sample(program.values, 2))}
    graph = program.builder.build()
    used = {tensor.id for tensor in graph.inputs}
    results = graph.plan()({symbol: values for symbol, values in program.data.items() if symbol.id in used})
    for symbol, exact in outputs.items():
        torch.testing.assert_close(results[symbol].cpu(), exact, rtol=1e-11, atol=1e-11)
