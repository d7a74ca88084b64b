"""Tensors past 2^31 bytes, past 2^31 elements, and with batches past 65,535, on every engine that takes them.

A large tensor repeats a few samples of small whole numbers in random order, so that float64 torch need only work on
those, and every element of the result can be checked. Without a GPU the batches are small.
"""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_matches, configs_of, plan_of
from support.philox import philox, uniforms

import tridnn.frontend as fe
from tridnn.ops.program.device import INTERPRETING

KINDS = ("forward", "data", "filter")
HALF, INT8, SAMPLES = torch.float16, torch.int8, 5
PAST_BYTES, PAST_ELEMENTS = 2**30 + 2**26, 2**31 + 2**26  # elements, of two bytes each for the first
MOST_WORKSPACE, CHUNK = 14 << 30, 2**27
LOCK = Path(tempfile.gettempdir()) / f"tridnn-large-tensors-{os.getuid()}.lock"


@contextlib.contextmanager
def alone():
    """One process at a time holds large tensors. The block must have dropped them by its end."""
    with LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def whole(*shape, dtype=HALF, most=1):
    return torch.randint(-most, most + 1, shape).to(dtype)


def channels_last(t):
    return t.movedim(1, -1).contiguous().movedim(-1, 1)


class Batch:
    """A random order of the samples along an axis."""

    def __init__(self, handle, count, axis=0):
        self.handle, self.axis = handle, axis
        self.order = torch.randint(SAMPLES, [6 if INTERPRETING else count])

    def like(self, samples, device):
        """An empty tensor of the whole batch, laid out like the samples."""
        shape = [len(self.order) if axis == self.axis else extent for axis, extent in enumerate(samples.shape)]
        axes = sorted(range(samples.ndim), key=lambda axis: -samples.stride(axis))
        return torch.empty_permuted(shape, axes, dtype=samples.dtype, device=device)

    def chunks(self, large, samples):
        """Parts of a large tensor, each with the samples that belong there."""
        length, samples = max(1, CHUNK * SAMPLES // samples.numel()), samples.to(large.device)
        for part, order in zip(large.split(length, self.axis), self.order.to(large.device).split(length), strict=True):
            yield part, samples.index_select(self.axis, order)

    def spread(self, samples):
        large = self.like(samples, self.handle.device)
        for part, values in self.chunks(large, samples):
            part.copy_(values)
        return large

    def total(self, terms):
        """The sum over the batch of a result that each sample has."""
        return sum(count * term for count, term in zip(self.order.bincount(minlength=SAMPLES), terms, strict=True))

    def matches(self, large, exact, error):
        """Within a rounding and `error`."""
        error += torch.finfo(large.dtype).eps * exact.abs() if large.is_floating_point() else 0
        low, high = (self.chunks(large, end.float()) for end in (exact - error, exact + error))
        verdicts = [((a <= part) & (part <= b)).all() for (part, a), (_, b) in zip(low, high, strict=True)]
        return bool(torch.stack(verdicts).all())

    def check(self, function, batched, shared, exact, summed=False, error=0, engines=None, portable=False):
        """`function` takes symbols for the `batched` samples and the `shared` tensors, and gives an output.

        `exact` is the result of each sample, or if the batch is `summed` that of all. Each engine runs its best
        config, unless only so many `engines` or only the `portable` ones are asked for.
        """
        g = fe.GraphBuilder(self.handle)
        symbols = [g.input_like(t) for t in (*(self.like(t, "meta") for t in batched), *(t.to("meta") for t in shared))]
        y, graph = function(*symbols), g.build()
        best = {}
        for config in configs_of(graph):
            if not (portable and not all(choice.engine.portable for choice in config.choices)):
                best.setdefault(config.engine_names, config)
        wanted = list(best.values())[: 1 if INTERPRETING else engines]
        plans = [plan_of(config) for config in wanted if config.memory <= MOST_WORKSPACE]

        def wrong_plans():
            data = [*map(self.spread, batched), *(t.to(self.handle.device) for t in shared)]
            out = torch.empty_strided(y.shape, y.tensor.stride, dtype=y.tensor.data_type.dtype, device=data[0].device)
            for plan in plans:
                plan({**dict(zip(symbols, data, strict=True)), y: out.fill_(101)})
                torch.cuda.empty_cache()
                slack = 0.25 if any(choice.transforms for choice in plan.engine_config.choices) else error
                if summed:
                    is_right = torch.allclose(out.cpu().double(), exact.view(y.shape), 0, slack)
                else:
                    is_right = self.matches(out, exact, slack)
                if not is_right:
                    yield plan.engine_config.describe()

        with alone():
            wrong = list(wrong_plans())
        assert plans
        assert not wrong


def gradient(function, like, dy):
    x = torch.zeros(like.shape, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x), x, dy.double())[0]


@pytest.fixture(params=[pytest.param(PAST_BYTES, marks=pytest.mark.gpu), PAST_ELEMENTS], ids=["bytes", "elements"])
def batch(request, handle):
    """Of `images`, of which there are then more than 65,535."""
    return Batch(handle, request.param // 16384)


@pytest.fixture
def images():
    return channels_last(whole(SAMPLES, *((16, 2, 2) if INTERPRETING else (64, 16, 16))))


@pytest.mark.parametrize("kind", KINDS)
def test_convolution(batch, images, kind):
    check_convolution(batch, images, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [8, 64])
@pytest.mark.parametrize("kind", KINDS)
def test_grouped_convolution(handle, images, kind, groups):
    check_convolution(Batch(handle, PAST_ELEMENTS // 16384), images, kind, groups, engines=2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_convolution_of_few_channels(handle, kind):
    check_convolution(Batch(handle, PAST_ELEMENTS // 16384), channels_last(whole(SAMPLES, 8, 64, 32)), kind, engines=2)


@pytest.mark.gpu
def test_transformed_operands_past_2_to_the_31_bytes(handle, images):
    """At the other sizes, the engines that keep these in the workspace would need too much memory."""
    check_convolution(Batch(handle, 6 * 4096), images, "forward")


def check_convolution(batch, x, kind, groups=1, **options):
    w, dy = channels_last(whole(x.shape[1], x.shape[1] // groups, 3, 3)), x.roll(1, 0)

    def convolve(x, w):
        return F.conv2d(x.double(), w.double(), padding=1, groups=groups)

    if kind == "forward":
        batch.check(lambda x, w: x.conv(w, padding=1).output(), [x], [w], convolve(x, w), **options)
    elif kind == "data":
        exact = gradient(lambda x: convolve(x, w), x, dy)
        batch.check(lambda dy, w: dy.conv_backward_data(w, dy.shape, padding=1).output(), [dy], [w], exact, **options)
    else:
        each = [gradient(lambda w, i=i: convolve(x[[i]], w), w, dy[[i]]) for i in range(SAMPLES)]

        def function(x, dy):
            return dy.conv_backward_filter(x, w.shape, padding=1).output(torch.float32)

        batch.check(function, [x, dy], [], batch.total(each), summed=True, **options)


@pytest.mark.parametrize("is_shared", [False, True])
def test_matmul(batch, images, is_shared):
    a, b = images.flatten(2).mT.contiguous(), whole(1 if is_shared else SAMPLES, images.shape[1], 64)
    operands = ([a], [b]) if is_shared else ([a, b], [])
    batch.check(lambda a, b: (a @ b).output(), *operands, a.double() @ b.double())


METHODS = {  # on a symbol, on a tensor, and the error beyond the last rounding
    "transposing copy": (lambda x: x.permute([0, 1, 3, 2]).neg(), lambda x: -x.mT, 0),
    "max pool": (lambda x: x.max_pool(3, 1, 1), lambda x: F.max_pool2d(x, 3, 1, 1), 0),
    "pooling gradient": (lambda x: x.avg_pool_backward(x.shape, 3, 1, 1), lambda x: F.avg_pool2d(x, 3, 1, 1), 1e-6),
    "softmax": (lambda x: x.softmax(1), lambda x: x.softmax(1), 1e-6),
    "layer norm": (lambda x: x.layer_norm(trailing_axes=3), lambda x: F.layer_norm(x, x.shape[1:]), 1e-5),
}


@pytest.mark.parametrize("name", METHODS)
def test_other_operations(batch, images, name):
    method, reference, error = METHODS[name]
    batch.check(lambda x: method(x).output(), [images], [], reference(images.double()), error=error)


def test_a_sum_over_the_batch(batch, images):
    batch.check(lambda x: x.sum([0, 2]).output(), [images], [], batch.total(images.double().sum(2)), summed=True)


@pytest.mark.parametrize("name", ["convolution", "data gradient", "matmul", "max pool", "sum"])
def test_more_than_2_to_the_31_pixels(handle, name):
    """One channel of int8, so that a kernel's own coordinates pass 32 bits."""
    side = 4 if INTERPRETING else 64
    batch, x = Batch(handle, PAST_ELEMENTS // 4096), whole(SAMPLES, 1, side, side, dtype=INT8, most=20)
    w = torch.tensor([[[[2, -3]]]], dtype=INT8)
    function, shared, exact = {
        "convolution": (lambda x, w: x.conv(w).output(INT8), [w], F.conv2d(x.double(), w.double())),
        "data gradient": (
            lambda x, w: x.conv_backward_data(w, [*x.shape[:3], side + 1]).output(INT8),
            [w],
            F.conv_transpose2d(x.double(), w.double()),
        ),
        "matmul": (
            lambda x, w: (x.reshape([-1, 1]) @ w).to(INT8).reshape(x.shape).output(),
            [w[0, 0, :, :1]],
            2 * x.double(),
        ),
        "max pool": (lambda x: x.max_pool(3, 1, 1).output(), [], F.max_pool2d(x.double(), 3, 1, 1)),
        "sum": (lambda x: x.sum().output(torch.int32), [], batch.total(x.double()).sum()),
    }[name]
    batch.check(function, [x], shared, exact, summed=name == "sum", portable=True)


@pytest.mark.gpu
def test_one_image_past_2_to_the_31_elements(handle):
    """The batch cannot be split here. The samples are channels, and their filters are summed for the reference."""
    batch, x, w = Batch(handle, 514, axis=1), whole(1, SAMPLES, 2048, 2048), whole(1, 514, 3, 3)
    summed = torch.zeros(1, SAMPLES, 3, 3).index_add(1, batch.order, w.float())
    exact = F.conv2d(x.to(handle.device).double(), summed.to(handle.device).double(), padding=1).round().cpu()
    batch.check(lambda x, w: x.conv(w, padding=1).output(torch.float32), [x], [w], exact, summed=True)


@pytest.mark.gpu
def test_a_volume_past_2_to_the_31_bytes(handle):
    x, w = whole(1, 16, SAMPLES, 1282, 722, dtype=torch.bfloat16), whole(16, 16, 1, 3, 3, dtype=torch.bfloat16)
    planes = x[0].transpose(0, 1).to(handle.device).double()
    exact = F.conv2d(planes, w[:, :, 0].to(handle.device).double(), padding=1).round().transpose(0, 1)[None].float()
    Batch(handle, 124, axis=2).check(lambda x, w: x.conv(w, padding=[0, 1, 1]).output(), [x], [w], exact)


@pytest.mark.gpu
def test_a_copy_past_2_to_the_32_elements(handle):
    x = whole(SAMPLES, 128256, most=1000)
    Batch(handle, 40960).check(lambda x: x.output(), [x], [], x.double())


def test_random_numbers_count_past_32_bits(handle):
    size, g = 5000 if INTERPRETING else 2**32 + 2**20, fe.GraphBuilder(handle)
    y = g.bernoulli([size], seed=7, offset=9).output(torch.bool)
    plan, starts = g.build().plan(), [start for start in (0, 2**31 - 1000, 2**32 - 1000, size - 2000) if start < size]
    with alone():
        out = plan({})[y]
        actual = [out[start : start + 2000].cpu() for start in starts]
        del out
    for start, values in zip(starts, actual, strict=True):
        assert_matches(values, uniforms(philox(7, 2000, 9, start)[0]) < 0.5)
