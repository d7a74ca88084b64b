"""The `torch.library` operators."""

import pytest
import torch
import torch.nn.functional as F
from small_models import on_evaluator
from support.graphs import assert_matches, random, reference_conv

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.frontend import pytorch
from tridnn.frontend.classic import call
from tridnn.frontend.pytorch.fusion import ACTIVATIONS

ops = torch.ops.tridnn
IN_TORCH = {"none": lambda x: x, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_same_gradients(ours, theirs, inputs, **tolerances):
    dy = torch.randn_like(theirs)
    found, expected = ((y, *torch.autograd.grad(y, inputs, dy)) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, **tolerances)


@on_evaluator
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_gradients_match_torch(activation):
    x, w, bias, residual = inputs = leaves((2, 4, 5, 6), (6, 2, 3, 2), (6,), (2, 6, 3, 4))
    geometry = ((2, 1), (1, 0), (1, 2), 2)
    expected = (IN_TORCH.get(activation) or getattr(F, activation))(F.conv2d(x, w, bias, *geometry) + residual)
    assert_same_gradients(
        pytorch.conv(x, w, bias, *geometry, residual=residual, activation=activation), expected, inputs
    )


def test_the_kernels_train_a_channels_last_layer(handle, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, w, bias = inputs = leaves((2, 4, 5, 5), (3, 4, 3, 3), (3,), dtype=torch.float32, device=handle.device)
    y = pytorch.conv(x.contiguous(memory_format=torch.channels_last), w, bias, padding=1, activation="relu")
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same_gradients(y, F.conv2d(x, w, bias, padding=1).relu(), inputs, atol=1e-4, rtol=1e-4)


@on_evaluator
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (
            lambda x, w, b, r: pytorch.conv(x, w, b, 2, 1, residual=r, activation="silu"),
            [(1, 2, 5), (2, 2, 3), (2,), (1, 2, 3)],
        ),
        (lambda x, w: pytorch.conv(x, w, groups=2), [(1, 2, 2, 3, 2), (2, 1, 2, 2, 1)]),
        (lambda x, w: pytorch.conv_transpose(x, w, 2, 1, 1), [(1, 2, 2, 2), (2, 1, 3, 3)]),
        (lambda x: pytorch.softmax(x, 0), [(3, 2)]),
        (lambda x: pytorch.softmax(x, log=True), [(3, 2)]),
    ],
    ids=["conv1d", "conv3d", "transposed", "softmax", "log_softmax"],
)
def test_gradcheck(function, shapes):
    assert torch.autograd.gradcheck(function, leaves(*shapes))


@on_evaluator
def test_a_plain_convolution_has_second_gradients():
    assert torch.autograd.gradgradcheck(lambda x, w: pytorch.conv(x, w, stride=2), leaves((1, 1, 5), (2, 1, 2)))


@on_evaluator
def test_transposed_convolution_and_softmax_match_torch():
    x, w = inputs = leaves((2, 4, 3, 4), (4, 3, 3, 2))
    geometry = ((2, 3), (1, 0), (1, 2), 2, (2, 1))
    assert_same_gradients(pytorch.conv_transpose(x, w, *geometry), F.conv_transpose2d(x, w, None, *geometry), inputs)
    assert_same_gradients(pytorch.softmax(x.mT, 1), x.mT.softmax(1), [x])


@on_evaluator
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_named_paddings_and_a_transposed_convolutions_bias():
    x, w, bias = inputs = leaves((2, 4, 5, 7), (4, 4, 2, 3), (4,))
    for options in ({"padding": "same", "dilation": (3, 2)}, {"padding": "valid", "stride": 2}):
        assert_same_gradients(pytorch.conv(x, w, bias, **options), F.conv2d(x, w, bias, **options), inputs)
    assert_same_gradients(pytorch.conv_transpose(x, w, 2, bias=bias), F.conv_transpose2d(x, w, bias, 2), inputs)


def opcheck_cases():
    x, w, bias, y = leaves((2, 2, 5, 4), (3, 2, 3, 2), (3,), (2, 3, 5, 5), dtype=torch.float32)
    geometry, packed = ([1, 1], [1, 1], [1, 1], 1), random((2, 1, 3, 3, 4), torch.int8)
    last = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    filters = random((4, 1, 3, 3, 4), torch.int8), torch.rand(4), torch.rand(4), packed, torch.rand(())
    return {
        "conv": (last, w, bias, y, *geometry, "gelu"),
        "conv_backward_data": (y, w, list(x.shape), *geometry),
        "conv_backward_filter": (x, y, list(w.shape), *geometry),
        "conv_backward_bias": (y.detach(),),
        "activation_backward": (x.detach(), last.detach(), "relu"),
        "softmax": (last, 1, False),
        "softmax_backward": (x.detach(), last.detach(), 1, True),
        "quantize": (x.detach(), 0.1, 4),
        "dequantize": (packed, 0.1, 3, torch.float16),
        "conv_int8": (packed, *filters, *geometry, "relu", True, False, torch.int8),
    }


@on_evaluator
@pytest.mark.parametrize("name", opcheck_cases())
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(ops, name).default, opcheck_cases()[name]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["nhwc", "x32"])
def test_the_int8_path_is_exact(any_handle, layout):
    images, residual = torch.randn(1, 30, 4, 4), random((1, 32, 4, 4), torch.int8)
    w, scale, bias = random((32, 30, 3, 3), torch.int8), 2.0 ** torch.randint(-11, -8, (32,)), torch.randn(32).round()
    sums = reference_conv((images * 32).round().clamp(-128, 127), w, pre=[1, 1])
    exact = (sums * scale.view(-1, 1, 1) + bias.view(-1, 1, 1) + residual / 2).relu()

    is_x32, device = layout == "x32", any_handle.device
    if is_x32:
        w, residual = layouts.reorder_filter_int8x32(layouts.to_vect_c(w, 32)), layouts.to_vect_c(residual, 32)
    x = pytorch.quantize(images.to(device, memory_format=torch.channels_last), 1 / 32, lanes=32 if is_x32 else 1)
    extras = {"residual": residual.to(device), "residual_scale": torch.tensor(0.5, device=device)}
    operands = (tensor.to(device) for tensor in (w, scale, bias))
    y = pytorch.conv_int8(x, *operands, padding=1, activation="relu", reordered=is_x32, **extras)
    assert_matches((layouts.from_vect_c(y) if is_x32 else y).cpu(), exact)
    floats = pytorch.dequantize(y, 0.25, channels=20 if is_x32 else None)
    assert torch.equal(floats[:, :20].cpu(), exact.round().clamp(max=127)[:, :20].float() / 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_uses_the_regions_type(any_handle, dtype):
    x, w, bias = inputs = leaves((1, 4, 3, 3), (2, 4, 1, 1), (2,), dtype=torch.float32, device=any_handle.device)
    with torch.autocast(any_handle.device.type, dtype):
        ours, theirs = pytorch.conv(x, w, bias), F.conv2d(x, w, bias)
        assert pytorch.softmax(ours, 1).dtype == theirs.softmax(1).dtype
    assert ours.dtype == dtype
    assert_same_gradients(ours, theirs, inputs, atol=4 * torch.finfo(dtype).eps, rtol=4 * torch.finfo(dtype).eps)


@on_evaluator
def test_plans_are_kept():
    x, w = torch.randn(1, 2, 4), torch.randn(2, 2, 1)
    pytorch.conv(x, w)
    kept = len(call._plans)
    torch.testing.assert_close(pytorch.conv(x + 1, 2 * w), F.conv1d(x + 1, 2 * w))
    assert len(call._plans) == kept


@on_evaluator
def test_an_empty_batch():
    x, w, bias = inputs = leaves((0, 2, 4, 4), (3, 2, 3, 3), (3,))
    assert_same_gradients(pytorch.conv(x, w, bias, activation="relu"), F.conv2d(x, w, bias).relu(), inputs)


X, W, Q = torch.zeros(1, 4, 5, 5), torch.zeros(6, 4, 3, 3), torch.zeros(3, 1, 3, 3, 4, dtype=torch.int8)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: pytorch.conv(X, W, activation="swoosh"), "'swoosh', expected one of none, relu"),
        (lambda: pytorch.conv(X, W.half()), "torch.float32 and w is torch.float16"),
        (lambda: pytorch.conv(X, W[:, :3]), "x has 4 channels, and w has 6 filters of 3"),
        (lambda: pytorch.conv(X, W, dilation=3), "does not fit"),
        (lambda: pytorch.conv(X[0], W), "expected one rank"),
        (lambda: pytorch.conv(X, W, stride=0), r"stride is \[0, 0\]"),
        (lambda: pytorch.conv(X, W, padding="full"), "padding is 'full', expected numbers, 'same' or 'valid'"),
        (lambda: pytorch.conv(X, W, stride=2, padding="same"), "which needs a stride of 1"),
        (lambda: pytorch.conv_transpose(X, W[:4], torch.zeros(4)), "where torch has the bias; pass bias="),
        (lambda: pytorch.conv_transpose(X, W[:4], None, 2), "where torch has the bias; pass bias="),
        (lambda: pytorch.conv_transpose(X, W[:4], bias=torch.zeros(6)), r"bias has shape \[6\], expected \[4\]"),
        (lambda: pytorch.conv(X, W, torch.zeros(4)), r"bias has shape \[4\], expected \[6\]"),
        (lambda: pytorch.conv(X, W, residual=X), r"residual has shape \[1, 4, 5, 5\], expected \[1, 6, 3, 3\]"),
        (lambda: pytorch.conv_transpose(X, W[:4], output_padding=1), "output_padding"),
        (lambda: pytorch.softmax(X, 4), "the axis is 4"),
        (lambda: pytorch.quantize(X, 0.0), "the scale is 0.0"),
        (lambda: pytorch.dequantize(Q, 1.0, 5), "channels is 5, expected 1 to 4"),
        (lambda: pytorch.conv_int8(X, W, torch.ones(6)), "expected torch.int8"),
        (lambda: pytorch.conv_int8(Q, Q, torch.ones(2), vectorized=True), "expected 1 or 3 float32 values"),
        (lambda: pytorch.conv_int8(Q, Q, torch.ones(3), vectorized=True), "3 filters, expected a multiple of 4"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(fe.BadParamError, match=message):
        function()


@pytest.mark.gpu
def test_a_cuda_graph_replays_forward_and_backward():
    x, w, bias = inputs = leaves((4, 32, 8, 8), (32, 32, 3, 3), (32,), dtype=torch.float16, device="cuda")

    def step():
        y = pytorch.conv(x, w, bias, padding=1, activation="relu")
        return y.detach(), *torch.autograd.grad(y, inputs, torch.ones_like(y))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = step()
    with torch.no_grad():
        x.normal_(), w.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
