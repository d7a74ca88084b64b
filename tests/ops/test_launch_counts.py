"""Fusions that must take one launch, and at most one more to finish a reduction. Their values are checked too."""

import torch
import torch.nn.functional as F
from support.graphs import check_short, random, reference_conv

HALF = torch.float16


def whole(shape, dtype=HALF):
    """Small whole numbers, channels-last, so that no rounding before a product blurs the comparison."""
    return torch.randint(-3, 4, shape).to(dtype).movedim(1, -1).contiguous().movedim(-1, 1)


def kernels(plan):
    """Each engine's main kernel goes by the name of the product."""
    names = [launch.kernel.__name__ for launch in plan.launches]
    return ["product" if name.startswith(("matmul", "dgrad", "fprop", "hopper")) else name for name in names]


def test_matmul_bias_gelu(handle):
    a, b, bias = random([2, 70, 48], HALF), random([48, 80], HALF), random([80], HALF)
    exact = a.double() @ b.double() + bias

    def layer(a, b, bias):
        return (before := a @ b + bias).output(), before.gelu().output()

    assert kernels(check_short(handle, layer, (a, b, bias), (exact, F.gelu(exact)))[0]) == ["product"]


def test_data_gradient_relu_backward_bias_sum(handle):
    dy, w, x = whole([3, 32, 5, 5]), whole([32, 48, 3, 3]), whole([3, 48, 9, 10])
    exact = torch.nn.grad.conv2d_input(x.shape, w.double(), dy.double(), 2, 1) * (x > 0)

    def layer(dy, w, x):
        dx = x.relu_backward(dy.conv_backward_data(w, x.shape, stride=2, padding=1))
        return dx.output(), dx.sum([0, 2, 3]).output()

    plan = check_short(handle, layer, (dy, w, x), (exact, exact.sum((0, 2, 3))))[0]
    assert kernels(plan) == ["product", "rows_kernel"]


def test_scale_shift_relu_convolution_statistics(handle):
    x, scale, shift, w = whole([3, 32, 9, 10]), whole([1, 32, 1, 1]), whole([1, 32, 1, 1]), whole([48, 32, 3, 3])
    exact = reference_conv(F.relu(x * scale + shift), w, pre=[1, 1])

    def layer(x, scale, shift, w):
        y = (x * scale + shift).relu().conv(w, padding=1)
        return [symbol.output() for symbol in (y, *y.gen_stats())]

    plan = check_short(
        handle, layer, (x, scale, shift, w), (exact, exact.sum((0, 2, 3)), exact.square().sum((0, 2, 3)))
    )[0]
    assert kernels(plan) == ["product", "rows_kernel"]


def test_twenty_pointwise_operations(handle):
    def chain(x, b):
        for _ in range(5):
            x = (x * 0.5 + b).tanh().abs()
        return x

    x, b = random([9, 70], torch.float32), random([70], torch.float32)
    plan = check_short(handle, lambda x, b: [chain(x, b).output()], (x, b), [chain(x.double(), b.double())])[0]
    assert len(plan.engine_config.graph.operations) == 21  # with the copy to the output
    assert kernels(plan) == ["pointwise_kernel"]


def test_residual_add_and_layer_norm(handle):
    x, r, w, b = (random(shape, HALF) for shape in ([4, 9, 96], [4, 9, 96], [96], [96]))
    total = x.double() + r

    def layer(x, r, w, b):
        return (summed := x + r).output(), summed.layer_norm(w, b).output()

    plan = check_short(handle, layer, (x, r, w, b), (total, F.layer_norm(total, [96], w.double(), b.double())))[0]
    assert kernels(plan) == ["rows_kernel"]


def spelled_softmax(x):
    weights = (x - x.max(-1)).exp()
    return weights / weights.sum(-1)


def test_a_spelled_softmax(handle):
    x = random([3, 7, 200], HALF)
    plan = check_short(handle, lambda x: [spelled_softmax(x).output()], [x], [x.double().softmax(-1)])[0]
    assert kernels(plan) == ["rows_kernel"]


def test_a_spelled_softmax_after_a_matmul_stays_whole(handle):
    a, b = random([2, 20, 16], HALF), random([2, 16, 40], HALF)
    exact = (a.double() @ b.double()).softmax(-1)
    plan = check_short(handle, lambda a, b: [spelled_softmax(a @ b).output()], (a, b), [exact])[0]
    assert kernels(plan) == ["product", "rows_kernel"]


def test_an_int8_residual_is_stored_once_and_as_bytes(handle):
    x, w = whole([2, 16, 5, 4], torch.int8), whole([16, 16, 1, 1], torch.int8)
    first = F.conv2d(x.double(), w.double()).clamp(-128, 127)
    exact = F.conv2d(first, w.double()) + first * 0.5 + 3

    def layers(x, w):
        q = x.conv(w).to(torch.int8)
        return [(q.conv(w) + (q * 0.5 + 3)).output()]

    producer, _ = check_short(handle, layers, (x, w), [exact])[0].engine_config.groups
    assert [tensor.data_type.dtype for tensor in producer.stored] == [torch.int8]
