"""What `int8.quantize` converts, and the arithmetic of the result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from small_models import (
    Function,
    Residual,
    convnext,
    densenet,
    detector,
    head,
    mobilenet,
    on_evaluator,
    relative_error,
    resnet,
    settled,
    unet,
    unit,
)
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import int8

LAYOUTS = ["x32", "nhwc"]
PRODUCTS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)
pytestmark = pytest.mark.usefixtures("inference")


def images(count=4, size=8):
    """Each has colours of its own, so that the results differ."""
    return torch.randn(count, 3, size, size) + torch.randn(count, 3, 1, 1)


def fitted(model, batch):
    """With the running statistics of its inputs, as training would leave them."""
    torch.optim.swa_utils.update_bn([batch], model)
    return model


def error_in_signal(found, expected):
    """Against what the input changes in the result, since a bias alone would match whatever went wrong."""
    return float((found.cpu() - expected).norm() / (expected - expected.mean(0)).norm())


def in_int8(packed):
    return {layer.name for layer in packed.report() if layer.type == "int8"}


def products(model):
    return {name for name, module in model.named_modules() if isinstance(module, PRODUCTS)}


# The arithmetic


def simulated(model, packed):
    """The model in float64 and in plain torch, with the packed model's whole numbers and scales.

    A layer rounds its input in place, so that a shortcut around the layer reads the same int8 values.
    """
    model, state = copy.deepcopy(model).cpu().double(), packed.state_dict()

    def replace(name, module):
        fields = ("filter", "scale", "shift", "input_scale", "input_zero_point")
        w, *vectors = (state[f"{name}:{field}"].cpu().double() for field in fields)
        w, product, bias = w.T if isinstance(module, nn.Linear) else w, copy.deepcopy(module), module.bias
        product.weight.data, product.bias = w, None

        def forward(x):
            scale, shift, step, zero_point = (vector.view(-1, *[1] * (x.ndim - 2)) for vector in vectors)
            units = (x / step + zero_point).round().clamp(-128, 127) - zero_point
            x.copy_(units * step)
            return product(units) * scale + shift + (0 if bias is None else bias.view_as(shift))

        module.forward = forward

    for name in products(model):
        replace(name, model.get_submodule(name))
    return lambda x: model(x.cpu().double())


def joined(m, x):
    y = m.stem(x)
    return m.last(F.interpolate(torch.cat([m.left(y), m.right(y)], 1), scale_factor=2))


EXACT = {
    "pooling": lambda: nn.Sequential(unit(3, 8, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 5, 3, padding=1)),
    "residual": lambda: nn.Sequential(unit(3, 8), Residual(unit(8, 8, 3, activation=None)), nn.Conv2d(8, 5, 1)),
    "depthwise": lambda: nn.Sequential(unit(3, 96), unit(96, 96, 3, groups=96, activation=nn.SiLU), unit(96, 5)),
    "norm first": lambda: nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 8, 3), nn.Conv2d(8, 5, 1)),
    "transposed": lambda: nn.Sequential(unit(3, 8, 1, 2), nn.ConvTranspose2d(8, 5, 4, 2, 1)),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 24), nn.LeakyReLU(0.2), nn.Linear(24, 16)),
    "concatenation": lambda: Function(
        joined, stem=unit(3, 8, 1, 2), left=unit(8, 32), right=nn.Conv2d(8, 32, 1), last=nn.Conv2d(64, 5, 1)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", EXACT)
def test_the_result_is_that_of_the_stored_numbers(any_handle, name, layout):
    """Only a value near a tie may round the other way. Truncation, or a lost bias, errs as much as int8 does."""
    model, x = settled(EXACT[name]()), images(2) * 1.5  # some values saturate
    packed = int8.quantize(copy.deepcopy(model).to(any_handle.device), images(16), layout=layout)
    assert relative_error(packed(x.to(any_handle.device)), simulated(model, packed)(x)) < 1e-3


@on_evaluator
def test_one_layer_errs_no_more_than_rounding_must():
    """Rounding to 255 steps gives uniform inputs an error of 1/255, and uniform weights as much again."""
    model, x = nn.Conv2d(32, 32, 1), torch.rand(8, 32, 16, 16) * 2 - 1
    errors, signal = int8.quantize(model, x)(x) - model(x), model(x) - model.bias.view(-1, 1, 1)
    assert errors.norm() / signal.norm() < 1.1 * 2**0.5 / 255
    assert errors.mean((0, 2, 3)).abs().max() < 0.1 * errors.std()


@on_evaluator
def test_the_bias_makes_up_for_the_weights_rounding():
    model, batch = nn.Linear(256, 1, bias=False), torch.ones(4, 256)
    model.weight.fill_(0.4 / 127)[0, 0] = 1  # all but one round to zero
    assert relative_error(int8.quantize(model, batch)(batch), model(batch)) < 0.01


@on_evaluator
def test_a_windows_rounding_errors_cancel_on_a_flat_image():
    model, batch = nn.Conv1d(1, 1, 64, bias=False), torch.tensor([-1.0, 1.0]).view(2, 1, 1).expand(2, 1, 64)
    model.weight.fill_(0.4 / 127)[0, 0, 0] = 1
    assert relative_error(int8.quantize(model, batch)(batch), model(batch)) < 0.01


@on_evaluator
@pytest.mark.parametrize(("kind", "sizes"), [(nn.Linear, (196_608, 1)), (nn.Conv2d, (3072, 1, 8))])
def test_a_long_sum_does_not_wrap(kind, sizes):
    layer = kind(*sizes, bias=False)
    x = torch.rand(2, *layer.weight.shape[1:]) * 0.2 + 0.8
    x[1] *= -1
    layer.weight.fill_(1 / 196_608)
    packed = int8.quantize(layer, x)
    assert in_int8(packed) == {"weight"}
    assert relative_error(packed(x), layer(x)) < 0.01


@on_evaluator
def test_a_final_cast_is_kept():
    model = Function(lambda m, x: m.conv(x).float() * 1e5, conv=nn.Conv2d(3, 8, 3)).half()
    found = int8.quantize(model, x := images().half())(x)
    assert found.dtype == torch.float32
    assert relative_error(found, model(x)) < 0.02


# Networks


@on_evaluator
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("network", [resnet, mobilenet, unet, detector, densenet, convnext])
def test_a_network_converts_whole_and_knows_its_error(network, layout):
    x = images(32, 24)
    model = fitted(network(), x)
    packed = int8.quantize(model, x, layout=layout)
    assert in_int8(packed) >= products(model)
    assert relative_error(packed(x), model(x)) == pytest.approx(packed.report().error, rel=0.25)
    assert error_in_signal(packed(x), model(x)) < 0.06


@on_evaluator
@pytest.mark.parametrize(("layout", "lanes"), [("x32", 32), ("nhwc", 1)])
@pytest.mark.parametrize("network", [resnet, unet, detector, densenet])
def test_images_stay_int8_between_kernels(network, layout, lanes):
    x = images(2, 24)
    *inner, _ = int8.quantize(network(64), x, layout=layout).plan(x).engine_config.groups
    between = [tensor for group in inner for tensor in group.stored if tensor.shape[-1] > 1 and len(tensor.shape) == 4]
    assert {(tensor.data_type, tensor.vector_count) for tensor in between} == {(fe.DataType.INT8, lanes)}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("network", [resnet, mobilenet, unet, detector, densenet, convnext])
def test_a_networks_kernels_give_the_evaluators_result(network, layout):
    x = images(8, 24)
    model = fitted(network() if network is mobilenet else network(32), x)
    packed = int8.quantize(model, x, layout=layout)
    expected, noise = packed(x), packed.report().error
    packed, captured = packed.cuda(), torch.zeros_like(x, device="cuda")
    packed(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = packed(captured)
    captured.copy_(x)
    graph.replay()
    assert torch.equal(replayed, packed(captured))
    assert relative_error(replayed, expected) < noise / 2


VIEWS = {
    "slices": lambda y: y[:, :, 1:, ::2],
    "split and concatenation": lambda y: torch.cat(y.split([3, 5], 1)[::-1], 1),
    "channel shuffle": lambda y: y.view(len(y), 2, 4, 8, 8).transpose(1, 2).reshape(y.shape),
    "transpose": lambda y: y.transpose(2, 3),
    "zero padding": lambda y: F.pad(y, (1, 2, 0, 1)),
    "reflection": lambda y: F.pad(y, (1, 1, 2, 2), "reflect"),
    "pixel shuffle": lambda y: F.pixel_shuffle(torch.cat([y] * 4, 1), 2),
    "nearest upsampling": lambda y: F.interpolate(y, scale_factor=2),
    "smooth upsampling": lambda y: F.interpolate(y, scale_factor=2, mode="bilinear"),
    "dilated max pooling": lambda y: F.max_pool2d(y, 2, dilation=2),
    "average pooling": lambda y: F.avg_pool2d(y, 3, 2, 1),
}


@on_evaluator
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_activations_stay_int8_through_a_view(view, layout):
    model = settled(Function(lambda m, x: m.last(VIEWS[view](m.first(x))), first=unit(3, 8), last=nn.Conv2d(8, 4, 1)))
    packed = int8.quantize(model, x := images(16), layout=layout)
    *inner, _ = packed.plan(x).engine_config.groups
    assert {tensor.data_type for group in inner for tensor in group.stored} == {fe.DataType.INT8}
    assert error_in_signal(packed(x), model(x)) < 0.025


@on_evaluator
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: [nn.Conv1d(3, 8, 5, padding="same", dilation=2), nn.GELU(), nn.Conv1d(8, 4, 1)], (3, 40)),
        (lambda: [nn.Conv3d(3, 8, 3, 2, 1), nn.PReLU(8), nn.Conv3d(8, 4, 1)], (3, 6, 6, 6)),
        (lambda: [nn.Conv2d(3, 6, 3, padding=1, padding_mode="replicate"), nn.Conv2d(6, 9, 1, groups=3)], (3, 8, 8)),
        (lambda: [nn.Conv2d(3, 8, 1), nn.ConstantPad2d(1, 0.5), nn.Conv2d(8, 4, 3)], (3, 8, 8)),
        (lambda: [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.Tanh(), nn.Conv2d(6, 4, 1)], (4, 8, 8)),
        (lambda: [nn.Linear(12, 24), nn.SiLU(), nn.Linear(24, 12)], (10, 12)),
    ],
    ids=["1-D", "3-D", "groups", "padded with a value", "transposed", "tokens"],
)
def test_every_kind_of_product(make, shape):
    model, x = nn.Sequential(*make()), torch.randn(16, *shape)
    packed = int8.quantize(model, x)
    assert in_int8(packed) == products(model)
    assert error_in_signal(packed(x), model(x)) < 0.025


RESAMPLINGS = [
    *(
        (getattr(nn, f"{kind}Pool{n}d")(2), n)
        for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
        for n in (1, 2, 3)
    ),
    *((nn.Upsample(scale_factor=2, mode=mode), n) for mode in ("nearest", "nearest-exact") for n in (1, 2, 3)),
    *((nn.Upsample(scale_factor=2, mode=mode), n) for n, mode in enumerate(("linear", "bilinear", "trilinear"), 1)),
    (nn.Upsample(scale_factor=2, mode="bicubic"), 2),
    (nn.MaxPool2d((3, 1), 1, (1, 0)), 1),  # these three slide over the channels
    (nn.MaxPool3d((3, 1, 1), 1, (1, 0, 0)), 2),
    (nn.AdaptiveMaxPool3d((4, 2, 2)), 2),
]


@on_evaluator
@pytest.mark.parametrize(("resampling", "axes"), RESAMPLINGS, ids=str)
def test_every_resampling_between_padded_channels(resampling, axes):
    convolution = getattr(nn, f"Conv{axes}d")
    model, x = nn.Sequential(convolution(8, 4, 1), resampling, convolution(4, 4, 1)), torch.randn(16, 8, *[6] * axes)
    packed = int8.quantize(model, x)
    assert {layer.type for layer in packed.report()} == {"int8"}
    assert relative_error(packed(x), model(x)) == pytest.approx(packed.report().error, rel=0.1)
    assert packed.report().error < 0.03


@on_evaluator
def test_a_max_pooling_may_be_padded_with_minus_infinity():
    pooling = nn.Sequential(nn.ConstantPad2d((0, 1, 0, 1), -torch.inf), nn.MaxPool2d(3, 2))
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), pooling, nn.Conv2d(8, 4, 1)), images(16)
    assert error_in_signal(int8.quantize(model, x)(x), model(x)) < 0.025


@on_evaluator
@pytest.mark.parametrize(("calibrated", "called"), [(8, 9), (9, 8)])
def test_an_operator_that_only_some_sizes_have_moves_no_scales(calibrated, called):
    def function(m, x):
        x = x * 1.01 if x.shape[-1] % 2 else x
        return m.last(m.middle(m.first(x * 255) * 0.01))

    model = Function(function, first=nn.Conv2d(3, 8, 1), middle=nn.Conv2d(8, 8, 1), last=nn.Conv2d(8, 4, 1))
    packed, x = int8.quantize(model, torch.rand(32, 3, calibrated, calibrated)), torch.rand(4, 3, called, called)
    assert relative_error(packed(x), model(x)) < 0.025


@on_evaluator
@pytest.mark.parametrize(
    "scaled", [lambda w, n: w / n, lambda w, n: w * torch.tensor(1 / n), lambda w, n: torch.add(w, w, alpha=n)]
)
def test_weights_that_depend_on_a_size_are_refused_at_another(scaled):
    model = Function(lambda m, x: F.conv2d(x, scaled(m.w, x.shape[-1])), w=nn.Parameter(torch.randn(4, 3, 1, 1)))
    packed = int8.quantize(model, x := images(16))
    assert relative_error(packed(x[:3]), model(x[:3])) < 0.025
    with pytest.raises(fe.NotSupportedError, match=r"uses w in another way .* keep_float"):
        packed(images(size=12))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.depth, self.map, self.classes = unit(3, 8, 3), unit(1, 8, 3), nn.Conv2d(16, 2, 1), head(16)

    def forward(self, image, *, depth, gain=1.0):
        y = torch.cat([self.image(image), self.depth(depth * gain)], 1)
        return {"map": self.map(y), "rest": [self.classes(y)]}


@on_evaluator
def test_several_inputs_keywords_and_outputs():
    model, x, options = settled(TwoHeads()), images(16), {"depth": images(16)[:, :1] * 500, "gain": 0.002}
    packed = int8.quantize(model, {"args": (x,), "kwargs": options})
    found, expected = packed(x, **options), model(x, **options)
    assert in_int8(packed) >= products(model)
    assert error_in_signal(found["map"], expected["map"]) < 0.025
    assert error_in_signal(found["rest"][0], expected["rest"][0]) < 0.025


@on_evaluator
def test_norms_attention_and_unknown_operators_stay_in_float_and_say_so():
    def function(m, x):
        q, k, v = m.qkv(m.norm(m.patches(x).flatten(2).transpose(1, 2)))[:, None].chunk(3, -1)
        return m.out(F.scaled_dot_product_attention(q, k, v).sort(2).values)

    parts = {"norm": nn.LayerNorm(16), "qkv": nn.Linear(16, 48), "out": nn.Linear(16, 4)}
    model, x = Function(function, patches=nn.Conv2d(3, 16, 2, 2), **parts), images(16)
    packed = int8.quantize(model, x)
    reasons = "\n".join(f"{layer.operator}: {layer.reason}" for layer in packed.report() if layer.type == "float")
    assert in_int8(packed) == products(model)
    for expected in ("layer_norm: it has no int8 form", "attention", "sort: torch runs it"):
        assert expected in reasons
    assert error_in_signal(packed(x), model(x)) < 0.025


@on_evaluator
def test_a_layer_that_is_called_twice_has_scales_for_each_call():
    model = Function(lambda m, x: m.conv(m.conv(x) * 100), conv=nn.Conv2d(3, 3, 3, padding=1))
    packed = int8.quantize(model, x := images(16))
    assert in_int8(packed) == {"conv", "conv#2"}
    assert error_in_signal(packed(x), model(x)) < 0.02


@on_evaluator
def test_a_write_through_a_view_is_seen():
    def function(m, x):
        y = m.first(x)
        y.flatten(1).relu_()
        return m.last(y)

    model, x = Function(function, first=nn.Conv2d(3, 8, 1), last=nn.Conv2d(8, 4, 1)), images(16)
    assert error_in_signal(int8.quantize(model, x)(x), model(x)) < 0.02


@on_evaluator
def test_every_shape_shares_the_packed_weights():
    packed = int8.quantize(nn.Sequential(unit(3, 64), unit(64, 64, 3)).eval(), images())

    def weights(count):
        return {tensor.data_ptr() for tensor in packed.plan(images(count)).executor.held.values()}

    assert weights(1)
    assert weights(1) == weights(2) == weights(7)
