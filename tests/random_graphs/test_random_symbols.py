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
        steps += (self.index, self.join, self.join, self.rejoin, self.move)
        for _ in range(self.randint(4, 14)):
            self.values.append(self.choice(steps)(*self.choice(self.values[-3:])))

    def input(self, shape):
        order = self.sample(range(len(shape)), len(shape))
        stored = torch.empty_permuted([self.choice([1, n, n, 2 * n]) for n in shape], order, dtype=torch.float64)
        stored = stored.normal_().to(self.handle.device)
        values = stored[tuple(slice(-n, None) for n in shape)].expand(shape)
        self.data[symbol := self.builder.input_like(values, weight=self.random() < 0.4)] = values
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

    def index(self, x, t):
        def item(extent):
            start = self.randrange(extent)
            run = slice(start, self.randint(start + 1, extent), self.choice([1, 1, 2]))
            return self.choice([slice(None), slice(None), run, run, start - extent if t.ndim > 2 else run])

        items = [item(extent) for extent in t.shape]
        if t.ndim < 4 and (self.random() < 0.2 or all(isinstance(item, int) for item in items)):
            items.insert(self.randint(0, t.ndim), None)
        return (x[tuple(items)], t[tuple(items)]) if t[tuple(items)].ndim else (x, t)

    def join(self, x, t):
        axis = self.randrange(t.ndim)

        def fits(value):
            return value[1].ndim == t.ndim and value[1].select(axis, 0).shape == t.select(axis, 0).shape

        if t.numel() > 300:
            return x, t
        if t.ndim < 4 and self.random() < 0.2:
            return self.builder.stack([x, x.cos()], axis), torch.stack([t, t.cos()], axis)
        options = [*filter(fits, self.values), self.unary(x, t), self.unary(x, t)]
        parts = [(x, t), *self.choices(options, k=self.randint(1, 2))]
        symbols, tensors = zip(*(parts[::-1] if self.random() < 0.3 else parts), strict=True)
        return self.builder.cat(symbols, axis), torch.cat(tensors, axis)

    def rejoin(self, x, t):
        axis, count = self.randrange(t.ndim), self.randint(2, 3)
        parts = list(zip(x.chunk(count, axis), t.chunk(count, axis), strict=True))
        self.values += parts
        symbols, tensors = zip(*parts, self.unary(*parts[-1]), strict=True)
        return self.builder.cat(symbols, axis), torch.cat(tensors, axis)

    def move(self, x, t):
        axis, shift = self.randrange(-t.ndim, t.ndim), self.randint(-5, 5)
        match self.choice(["flip", "roll", "pad", "expand", "take", "shuffle", "shuffle"]):
            case "flip":
                return x.flip(axis), t.flip(axis)
            case "roll":
                return x.roll(shift, axis), t.roll(shift, axis)
            case "pad":
                widths = [self.randint(0, 2) for _ in range(2 * min(t.ndim, 2))]
                return x.pad(widths, value=shift % 2), F.pad(t, widths, value=shift % 2)
            case "expand":
                shape = [2] * (t.ndim < 4) + [3 if extent == 1 else -1 for extent in t.shape]
                return x.expand(shape), t.expand(shape)
            case "take":
                positions = torch.tensor(self.choices(range(t.shape[axis]), k=4), device=self.handle.device)
                self.data[idx := self.builder.input_like(positions)] = positions
                return x.take(idx[1:], axis), t.index_select(axis, positions[1:].cpu())
            case "shuffle" if t.ndim > 2 and t.shape[-3] % 4 == 0:
                return x.pixel_shuffle(2), F.pixel_shuffle(t.contiguous(), 2)
            case "shuffle" if t.ndim > 2 and t.shape[-1] % 2 == t.shape[-2] % 2 == 0:
                return x.pixel_unshuffle(2), F.pixel_unshuffle(t.contiguous(), 2)
        return x, t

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
