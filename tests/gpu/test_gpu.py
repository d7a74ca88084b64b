"""What only a GPU shows: races at full size, streams, CUDA graphs and large tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.graphs import OTHER_ALGORITHMS, assert_matches, configs_of, plan_of, plans_of, short_graph

import tridnn.frontend as fe
from tridnn import layouts

pytestmark = pytest.mark.gpu


class Layer:
    """Convolution, bias, residual and ReLU on small whole numbers, so that every right result is the same."""

    def __init__(self, kind, x_shape, K, R, stride=1):
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(kind, torch.int8)
        images = torch.randint(-4, 5, x_shape, device="cuda")
        weights = torch.randint(-2, 3, (K, x_shape[1], R, R), device="cuda")
        bias = torch.randint(-9, 10, (K,), device="cuda").float()
        exact = F.conv2d(images.double(), weights.double(), bias.double(), stride, R // 2).round()
        side = torch.randint(-50, 50, exact.shape, device="cuda")

        def stored(values):
            values = values.to(dtype)
            return layouts.to_vect_c(values, 32) if kind == "x32" else values.to(memory_format=torch.channels_last)

        exact = (exact + side).relu()
        self.expected = stored(exact.clamp(max=127) if dtype == torch.int8 else exact)
        g, data = fe.GraphBuilder(), [stored(images), stored(weights), stored(side)]
        x, w, z = (g.input_like(values, vectorized=kind == "x32") for values in data)
        b = g.input_like(bias)
        self.y = x.conv(w, b, stride=stride, padding=R // 2).add(z).relu().output(dtype)
        self.data, self.graph = dict(zip((x, w, z, b), (*data, bias), strict=True)), g.build()

    def check(self, plan):
        out = torch.full_like(self.expected, 77)
        plan(self.data | {self.y: out})
        assert torch.equal(out, self.expected), plan.engine_config.describe()


@pytest.mark.parametrize("kind", ["fp16", "bf16", "int8", "x32"])
@pytest.mark.parametrize(
    "shape",
    [
        ((37, 96, 45, 31), 320, 3),
        ((67, 64, 56, 56), 256, 1),
        ((33, 160, 29, 27), 128, 3, 2),
        ((1, 256, 14, 14), 256, 3),
    ],
    ids=["odd", "1x1", "strided", "small"],
)
def test_every_config_with_many_tiles_per_multiprocessor(kind, shape):
    layer = Layer(kind, *shape)
    configs = [config for config in configs_of(layer.graph) if OTHER_ALGORITHMS.isdisjoint(config.engine_names)]
    if torch.cuda.get_device_capability() == (9, 0):
        assert ("hopper_conv",) in {config.engine_names for config in configs}
    for plan in map(plan_of, configs):
        for _ in range(5):
            layer.check(plan)


def test_a_cuda_graph_captures_a_plan():
    layer = Layer("x32", (4, 64, 14, 14), 64, 3)
    plan, graph = layer.graph.plan(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = plan(layer.data)[layer.y]
    out.fill_(77)
    graph.replay()
    assert torch.equal(out, layer.expected)


def test_threads_share_a_plan_on_their_own_streams():
    layers = [Layer("fp16", (4, 64, 14, 14), 64, 3) for _ in range(4)]
    plan = layers[0].graph.plan()
    torch.cuda.synchronize()

    def work(layer):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                layer.check(plan)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, layers))


def test_a_long_plan_is_replayed_on_its_own_data_from_any_stream_and_in_a_capture():
    def chain(x, w):
        for _ in range(10):
            x = (x @ w).relu()
        return x

    w = torch.eye(256, device="cuda", dtype=torch.half).roll(1, 0)
    g = fe.GraphBuilder()
    x, weights = g.input_like(w), g.input_like(w)
    y = chain(x, weights).output()
    plan = g.build().plan()

    def work(seed):
        generator = torch.Generator("cuda").manual_seed(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            data, result = torch.empty_like(w), torch.empty_like(w)
            for _ in range(12):
                plan({x: data.normal_(generator=generator), weights: w, y: result})
                assert torch.equal(result, data.relu().roll(-10, 1))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    data = {x: torch.randn_like(w), weights: w, y: torch.empty_like(w)}
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
    for _ in range(5):
        plan(data, workspace)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan(data, workspace)
    data[x].normal_()
    graph.replay()
    assert torch.equal(data[y], data[x].relu().roll(-10, 1))


def test_overlapped_launches_wait_for_their_inputs():
    """Each call reads what the one before it has just written."""
    images = torch.zeros(64, 64, 28, 28, dtype=torch.float16, device="cuda").to(memory_format=torch.channels_last)
    shift = torch.eye(64, dtype=torch.float16, device="cuda").roll(1, 0).view(64, 64, 1, 1)
    images[:, 0] = 1
    g = fe.GraphBuilder()
    x, w = g.input_like(images), g.input_like(shift)
    y = x.conv(w).add(1).output()
    for plan in plans_of(g.build()):
        buffers, graph = [images.clone(), torch.empty_like(images)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in range(100):
                plan({x: buffers[call % 2], w: shift, y: buffers[1 - call % 2]})
        graph.replay()
        assert torch.equal(buffers[0], images.roll(100, 1) + 100)


def test_offsets_past_32_bits():
    N, C, size = 130, 64, 512
    images = torch.randint(-4, 5, (N, size, size, C), dtype=torch.int8, device="cuda").permute(0, 3, 1, 2)
    weights = torch.randint(-1, 2, (C, 3, 3, C), dtype=torch.int8, device="cuda").permute(0, 3, 1, 2)
    assert images.numel() > 2**31
    g = fe.GraphBuilder()
    x, w = g.input_like(images), g.input_like(weights)
    y = x.conv(w, padding=1).output(torch.int8)
    exact = F.conv2d(images[[0, -1]].double(), weights.double(), padding=1).round().clamp(-128, 127)
    for plan in plans_of(g.build()):
        assert torch.equal(plan({x: images, w: weights})[y][[0, -1]].double(), exact)


def whole(*shape):
    return torch.randint(-2, 3, shape, device="cuda").half().movedim(1, -1).contiguous().movedim(-1, 1)


def check_every_config(handle, function, tensors, expected):
    """Also that each config repeats its own bits."""
    graph, data, symbols = short_graph(handle, function, *tensors)
    for plan in plans_of(graph, every_config=True):
        first, *later = (plan(data) for _ in range(4))
        for symbol, exact in zip(symbols, expected, strict=True):
            assert_matches(first[symbol], exact.reshape(symbol.shape), label=plan.engine_config.describe())
            assert all(torch.equal(results[symbol], first[symbol]) for results in later)


def test_prologue_and_statistics_at_full_size(handle):
    x, shift, w = whole(37, 96, 29, 31), whole(1, 96, 1, 1), whole(160, 96, 3, 3)
    exact = F.conv2d((x + shift).relu().double(), w.double(), padding=1)

    def layer(x, shift, w):
        y = (x + shift).relu().conv(w, padding=1)
        return [symbol.output() for symbol in (y, *y.gen_stats(), y.max(1), y.abs_max())]

    sums = [values.sum((0, 2, 3)) for values in (exact, exact.square())]
    check_every_config(handle, layer, (x, shift, w), (exact, *sums, exact.amax(1), exact.abs().max()))


@pytest.mark.parametrize("stride", [1, 2])
def test_gradients_at_full_size(handle, stride):
    x, w = whole(37, 96, 29, 31), whole(160, 96, 3, 3)
    leaves = [t.double().requires_grad_() for t in (x, w)]
    y = F.conv2d(*leaves, None, stride, 1)
    dy = whole(*y.shape)
    dx, dw = torch.autograd.grad(y, leaves, dy.double())

    def layer(x, w, dy):
        data = dy.conv_backward_data(w, x.shape, stride=stride, padding=1)
        weights = dy.conv_backward_filter(x, w.shape, stride=stride, padding=1)
        return data.output(), data.sum([0, 2, 3]).output(), weights.output(torch.float32)

    check_every_config(handle, layer, (x, w, dy), (dx, dx.sum((0, 2, 3)), dw))


def test_matmul_at_full_size(handle):
    a, b = whole(3, 1500, 520).contiguous(), whole(1, 520, 1100)
    exact = a.double() @ b.double()
    check_every_config(handle, lambda a, b: [(c := a @ b).output(), c.sum(1).output()], (a, b), (exact, exact.sum(1)))


def test_norms_and_softmax_at_full_size(handle):
    x = torch.randn(33, 96, 57, 55, device="cuda").to(torch.float16, memory_format=torch.channels_last)

    def layers(x):
        results = x.norm(fe.NormMode.BATCH_NORM).y, x.layer_norm(trailing_axes=3), x.softmax(1), x.max_pool(3, 2, 1)
        return [symbol.output() for symbol in results]

    wide = x.double()
    batch, layer = F.batch_norm(wide, None, None, training=True), F.layer_norm(wide, x.shape[1:])
    check_every_config(handle, layers, [x], (batch, layer, wide.softmax(1), F.max_pool2d(wide, 3, 2, 1)))
