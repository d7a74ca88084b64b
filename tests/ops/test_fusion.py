"""Epilogues generated from the graph, and graphs that need more than one group."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import check, conv, graph_of, main_launches, pointwise, random, reference_conv, run, tensor, virtual

HALF = torch.float16
X_SHAPE, W_SHAPE, SHAPE, CHANNEL, SCALAR = [3, 16, 6, 7], [32, 16, 3, 3], [3, 32, 6, 7], [1, 32, 1, 1], [1, 1, 1, 1]


class Layer:
    """A convolution into `c`, to which a test adds inputs and operations."""

    def __init__(self, result=None):
        self.values = {}
        self.x, self.w = self.input("x", X_SHAPE), self.input("w", W_SHAPE, scale=0.125)
        self.c = result or virtual("c", SHAPE)
        self.conv = conv(self.x, self.w, self.c, pre=[1, 1])
        self.exact = reference_conv(self.values[self.x], self.values[self.w], pre=[1, 1])

    def input(self, uid, shape, dtype=HALF, layout="nhwc", scale=None):
        desc = tensor(uid, shape, dtype, layout)
        self.values[desc] = random(shape, dtype) * scale if scale else random(shape, dtype)
        return desc

    def __getitem__(self, desc):
        return self.values[desc].double()

    def check(self, handle, operations, expected, groups=1):
        graph = graph_of(handle, *reversed(operations), self.conv)
        assert len(graph.groups) == groups
        for plan in check(graph, self.values, expected):
            assert len(main_launches(plan)) == (0 if "evaluator" in plan.tag else groups)


def output(uid, shape=SHAPE, dtype=HALF, layout="nhwc"):
    return tensor(uid, shape, dtype, layout)


def test_residual_bias_relu(any_handle):
    layer = Layer()
    z, b, y = layer.input("z", SHAPE), layer.input("b", CHANNEL), output("y")
    added, shifted = virtual(1, SHAPE), virtual(2, SHAPE)
    operations = [
        pointwise("ADD", added, layer.c, z, alpha=0.5, alpha2=2.0),
        pointwise("ADD", shifted, added, b),
        pointwise("RELU_FWD", y, shifted),
    ]
    layer.check(any_handle, operations, {y: F.relu(0.5 * layer.exact + 2 * layer[z] + layer[b])})


def test_a_side_input_scaled_by_zero_is_not_read(any_handle):
    layer = Layer()
    z, y = layer.input("z", SHAPE, scale=float("nan")), output("y")
    layer.check(any_handle, [pointwise("ADD", y, layer.c, z, alpha2=0.0)], {y: layer.exact})


def test_a_diamond_with_outputs_of_several_types_and_layouts(any_handle):
    stored = output("s", dtype=torch.float32)
    layer = Layer(stored)
    gate, y, planar, positive = (
        virtual(1, SHAPE),
        output("y"),
        output("p", layout="nchw"),
        output("m", dtype=torch.bool),
    )
    bf16 = output("q", dtype=torch.bfloat16, layout="nhwc_gaps")
    operations = [
        pointwise("SIGMOID_FWD", gate, stored),
        pointwise("MUL", y, stored, gate),
        pointwise("TANH_FWD", planar, gate),
        pointwise("NEG", bf16, gate),
        pointwise("CMP_GT", positive, gate, tensor("h", SCALAR, const_value=-0.5)),
    ]
    exact = layer.exact
    expected = {stored: exact, y: F.silu(exact), planar: exact.sigmoid().tanh(), bf16: -exact.sigmoid()}
    layer.check(any_handle, operations, expected | {positive: torch.ones(SHAPE, dtype=torch.bool)})


def test_operands_broadcast_along_any_axes(any_handle):
    layer = Layer()
    shapes = [
        [3, 1, 1, 1],
        [1, 32, 1, 7],
        [3, 1, 6, 7],
        [1, 1, 6, 1],
        SCALAR,
        CHANNEL,
        CHANNEL,
        CHANNEL,
        SHAPE,
        SHAPE,
        SHAPE,
    ]
    last, exact, operations = layer.c, layer.exact, []
    for uid, shape in enumerate(shapes):
        operand = layer.input(200 + uid, shape, torch.int8 if uid % 3 == 2 else HALF)
        result = output("y", dtype=torch.float32) if uid == len(shapes) - 1 else virtual(uid, SHAPE)
        operations.append(pointwise("SUB", result, operand, last))
        last, exact = result, layer[operand] - exact
    layer.check(any_handle, operations, {last: exact})


@pytest.mark.parametrize("scale", [0.1, -3.0])
def test_by_value_scalars(any_handle, scale):
    layer = Layer()
    factor, shift = tensor("f", SCALAR, HALF, by_value=True), tensor("s", SCALAR, torch.int32, by_value=True)
    scaled, y = virtual(1, SHAPE), output("y", dtype=torch.float32)
    layer.values |= {factor: scale, shift: 7}
    operations = [pointwise("MUL", scaled, layer.c, factor), pointwise("ADD", y, scaled, shift)]
    layer.check(any_handle, operations, {y: layer.exact * torch.tensor(scale, dtype=HALF).item() + 7})


def test_a_side_branch_is_computed_and_stored_in_the_same_launch(any_handle):
    layer = Layer()
    variance, gamma = layer.input("v", CHANNEL), layer.input("g", CHANNEL)
    spread, scale, y = virtual(1, CHANNEL), output("s", CHANNEL, torch.float32), output("y")
    operations = [
        pointwise("EXP", spread, variance),
        pointwise("MUL", scale, spread, gamma),
        pointwise("MUL", y, layer.c, scale),
    ]
    exact_scale = layer[variance].exp() * layer[gamma]
    layer.check(any_handle, operations, {scale: exact_scale, y: layer.exact * exact_scale})


def test_masking_rows_by_index(any_handle):
    layer = Layer()
    index, y = virtual(1, SHAPE, torch.int32), output("y")
    above, below, outside = (virtual(uid, SHAPE, torch.bool) for uid in (2, 3, 4))
    top, bottom = (tensor(uid, SCALAR, torch.int32) for uid in "tb")
    layer.values |= {top: torch.full(SCALAR, 2), bottom: torch.full(SCALAR, 4)}
    operations = [
        pointwise("GEN_INDEX", index, layer.c, axis=2),
        pointwise("CMP_LT", above, index, top, compute_type=torch.bool),
        pointwise("CMP_GT", below, index, bottom, compute_type=torch.bool),
        pointwise("LOGICAL_OR", outside, above, below, compute_type=torch.bool),
        pointwise("BINARY_SELECT", y, tensor("z", SCALAR, const_value=0), layer.c, outside),
    ]
    layer.check(any_handle, operations, {y: layer.exact * torch.tensor([0, 0, 1, 1, 1, 0]).view(6, 1)})


def test_the_input_can_also_feed_the_epilogue(any_handle):
    images, weights = random(SHAPE, HALF), random([32, 32, 3, 3], HALF)
    x, w, c, y = (
        tensor("x", SHAPE, HALF, "nhwc"),
        tensor("w", weights.shape, HALF, "nhwc"),
        virtual("c", SHAPE),
        output("y"),
    )
    graph = graph_of(any_handle, conv(x, w, c, pre=[1, 1]), pointwise("ADD", y, c, x))
    check(graph, {x: images, w: weights}, {y: reference_conv(images, weights, pre=[1, 1]) + images})


def test_two_convolutions_meet_through_the_workspace(any_handle):
    layer = Layer()
    w2, other, y = layer.input("v", [32, 16, 1, 1]), virtual("d", SHAPE, layout="nhwc"), output("y")
    operations = [conv(layer.x, w2, other), pointwise("MAX", y, layer.c, other)]
    exact = torch.maximum(layer.exact, reference_conv(layer.values[layer.x], layer.values[w2]))
    layer.check(any_handle, operations, {y: exact}, groups=2)


def test_a_result_that_is_broadcast_up_gets_a_second_launch(any_handle):
    images, weights, other = random([2, 16, 4, 4], HALF), random([1, 16, 1, 1], HALF), random([2, 5, 4, 4], HALF)
    x, w, b = (tensor(uid, v.shape, HALF) for uid, v in (("x", images), ("w", weights), ("b", other)))
    c, y = virtual("c", [2, 1, 4, 4]), output("y", other.shape)
    graph = graph_of(any_handle, conv(x, w, c), pointwise("MUL", y, c, b))
    assert len(graph.groups) == 2
    check(graph, {x: images, w: weights, b: other}, {y: reference_conv(images, weights) * other})


def test_a_chain_of_convolutions_reuses_its_workspace(any_handle):
    shape, depth = [1, 16, 8, 8], 6
    images, weights = random(shape, torch.int8), torch.randint(-2, 3, [16, 16, 3, 3]).to(torch.int8)
    w = tensor("w", weights.shape, torch.int8, "nhwc")
    stages = [tensor(uid, shape, torch.int8, "nhwc", virtual=0 < uid < depth) for uid in range(depth + 1)]
    operations, exact = [], images
    for uid in range(depth):
        operations.append(conv(stages[uid], w, stages[uid + 1], alpha=1 / 16, pre=[1, 1]))
        exact = (reference_conv(exact, weights, pre=[1, 1]) / 16).round().clamp(-128, 127)
    for plan in check(graph_of(any_handle, *operations), {stages[0]: images, w: weights}, {stages[-1]: exact}):
        assert plan.workspace_size == 2 * images.numel()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_narrow_result_that_is_stored_and_used_again_is_rounded(handle, dtype):
    a, b = (random([4096], torch.float16) for _ in "ab")
    product = (a.float() * b.float()).to(dtype)
    x, y = (tensor(uid, [4096], torch.float16) for uid in "ab")
    narrow, total = tensor("p", [4096], dtype), tensor("s", [4096], torch.float16)
    graph = graph_of(handle, pointwise("MUL", narrow, x, y), pointwise("ADD", total, narrow, y))
    results = run(graph.plan(), {x: a, y: b})
    assert torch.equal(results[narrow].float(), product.float())
    assert torch.equal(results[total], (product.float() + b.float()).half())
