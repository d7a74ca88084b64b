"""Models that torch's own tools quantised, against their own fake-quantised outputs."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from small_models import Function, Residual, on_evaluator, settled, unit
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torchao.quantization import MappingType, PerAxis, PerTensor, pt2e, qat, quantize_
from torchao.quantization.pt2e import _affine_quantization as affine
from torchao.quantization.pt2e import quantizer as annotations
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import tridnn.frontend as fe
from tridnn.frontend import int8

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

PRODUCTS = (aten.conv2d.default, aten.conv_transpose2d.input, aten.linear.default)
ROUNDED = (aten.add.Tensor, aten.add_.Tensor, aten.cat.default, aten.max_pool2d.default, aten.avg_pool2d.default)


def spec(dtype, qscheme, observer=pt2e.MinMaxObserver, **options):
    limits = torch.iinfo(dtype)
    return annotations.QuantizationSpec(dtype, observer, limits.min, limits.max, qscheme, **options)


UINT8, INT8 = spec(torch.uint8, torch.per_tensor_affine), spec(torch.int8, torch.per_tensor_affine)
SYMMETRIC = spec(torch.int8, torch.per_tensor_symmetric)


def per_channel(axis):
    return spec(torch.int8, torch.per_channel_symmetric, pt2e.PerChannelMinMaxObserver, ch_axis=axis)


class Everywhere(annotations.Quantizer):
    """Rounds the operands of products, sums, concatenations and poolings, and the model's result."""

    def __init__(self, activations, weights=per_channel, has_int32_biases=False):
        self.activations, self.weights, self.has_int32_biases = activations, weights, has_int32_biases

    def annotate(self, model):
        (last,) = model.graph.output_node().all_input_nodes
        for node in model.graph.nodes:
            operands = dict.fromkeys(node.all_input_nodes if node.target in ROUNDED else (), self.activations)
            if node.target in PRODUCTS:
                x, w, *bias = node.all_input_nodes
                operands = {x: self.activations, w: self.weights(int(node.target is aten.conv_transpose2d.input))}
                if bias and self.has_int32_biases:
                    operands[bias[0]] = int32_bias([(x, node), (w, node)], operands[w].qscheme)
            result = self.activations if node is last else None
            if operands or result:
                node.meta["quantization_annotation"] = annotations.QuantizationAnnotation(operands, result)
        return model

    def validate(self, model):
        pass


def int32_bias(operands, qscheme):
    def qparams(observers):
        x, w = (observer.calculate_qparams()[0] for observer in observers)
        return x * w, torch.zeros(len(w), dtype=torch.int32)

    return annotations.DerivedQuantizationSpec(operands, qparams, torch.int32, -(2**31), 2**31 - 1, qscheme, ch_axis=0)


def x86_quantizer(**options):
    if torch.__version__ < (2, 13):
        pytest.skip("torchao's X86InductorQuantizer annotates nothing under torch 2.11")
    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))


def images(count=4):
    return torch.randn(count, 3, 8, 8) + 0.5


def exported(model, x, is_dynamic=False):
    return torch.export.export(
        model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}] if is_dynamic else None
    ).module()


def calibrated(model, quantizer, x, is_dynamic=False, **options):
    prepared = prepare_pt2e(exported(model, x, is_dynamic), quantizer)
    prepared(x)
    return convert_pt2e(prepared, **options)


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def with_fixed_scales(model):
    for module in model.modules():
        if hasattr(module, "fake_quant_enabled"):
            module.disable_observer()
    return model


def assert_matches(packed, model, x):
    """To one step, which for a result that is not rounded is that of 256 over its range. Most must be equal."""
    expected = model(x).detach()
    step = max(expected.unique().diff().min(), (expected.max() - expected.min()) / 255)
    differences = (packed(x.to(packed.device)).cpu() - expected).abs() / step
    assert differences.max() < 1.01
    assert differences.mean() < 0.05


def products(packed):
    """For each product, None if it is in int8, and otherwise the reason."""
    return [layer.reason for layer in packed.report() if layer.operator.endswith(("convolution", "linear"))]


def small():
    return settled(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, 2, 1)))


def varied():
    """Padded, grouped, depthwise and transposed convolutions, a residual, poolings, a concatenation and tokens."""

    def forward(m, x):
        skip = m.block(m.stem(x))
        low = m.depthwise(F.max_pool2d(skip, 3, 2, 1))
        joined = F.avg_pool2d(torch.cat([skip, m.up(low)], 1), 2)
        return m.tokens(joined.flatten(2).transpose(1, 2))

    parts = {
        "stem": unit(3, 8, 3),
        "block": Residual(nn.Conv2d(8, 8, 3, padding=1, groups=2)),
        "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "up": nn.ConvTranspose2d(8, 4, 3, 2, 1, 1),
        "tokens": nn.Linear(12, 5),
    }
    return settled(Function(forward, **parts))


@on_evaluator
@pytest.mark.parametrize(
    ("quantizer", "fold_quantize", "layout"),
    [
        (Everywhere(UINT8), True, "x32"),
        (Everywhere(INT8, lambda axis: SYMMETRIC, has_int32_biases=True), True, "nhwc"),
        (Everywhere(SYMMETRIC, has_int32_biases=True), False, "x32"),
    ],
    ids=["uint8", "int8 with int32 biases", "symmetric and unfolded"],
)
def test_pt2e(quantizer, fold_quantize, layout):
    model = calibrated(varied(), quantizer, images(), fold_quantize=fold_quantize)
    code, packed = model.code, int8.convert(model, layout=layout)
    assert products(packed) == [None] * 5
    assert_matches(packed, model, images())
    assert len(packed.plans(images())) == 1
    assert model.code == code


def test_the_kernels_pad_with_the_zero_point(handle):
    model = calibrated(small(), Everywhere(UINT8), images(2))
    packed = int8.convert(model).to(handle.device)
    assert products(packed) == [None, None]
    assert_matches(packed, model, images(2))


@on_evaluator
def test_torchaos_affine_operators():
    def affine_spec(dtype, mapping_type, granularity):
        options = {"mapping_type": mapping_type, "target_dtype": dtype, "granularity": granularity}
        return spec(dtype, None, affine.AffineQuantizedMinMaxObserver.with_args(**options))

    activations = affine_spec(torch.uint8, MappingType.ASYMMETRIC, PerTensor())
    quantizer = Everywhere(activations, lambda axis: affine_spec(torch.int8, MappingType.SYMMETRIC, PerAxis(axis)))
    model = calibrated(small(), quantizer, images())
    packed = int8.convert(model)
    assert "torchao.dequantize_affine" in model.code
    assert products(packed) == [None, None]
    assert_matches(packed, model, images())


@on_evaluator
def test_dynamic_scales_stay_in_float():
    x = torch.randn(6, 16)
    model = calibrated(nn.Sequential(nn.Linear(16, 8)), x86_quantizer(is_dynamic=True), x)
    packed = int8.convert(model)
    assert "fixed scale" in products(packed)[0]
    assert_matches(packed, model, 3 * x)


@on_evaluator
def test_pt2e_qat_that_is_still_in_training_form():
    network = nn.Sequential(unit(3, 4, 3), nn.Dropout(), unit(4, 4, 3)).train()
    model = trained(prepare_qat_pt2e(exported(network, images()), x86_quantizer(is_qat=True)), images())
    state, packed = copy.deepcopy(model.state_dict()), int8.convert(model)
    assert products(packed) == [None, None]
    packed(images())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert_matches(packed, pt2e.move_exported_model_to_eval(with_fixed_scales(model)), images())


def eager_qat():
    model = nn.Sequential(ao.QuantStub(), unit(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1), ao.DeQuantStub()).train()
    model.qconfig = ao.get_default_qat_qconfig("x86")
    return ao.prepare_qat(ao.fuse_modules_qat(model, [["1.0", "1.1", "1.2"]]))


def fx_qat():
    model = nn.Sequential(unit(3, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1)).train()
    return prepare_qat_fx(model, ao.get_default_qat_qconfig_mapping("qnnpack", version=0), (images(),))


@on_evaluator
@pytest.mark.parametrize("prepared", [eager_qat, fx_qat])
def test_torch_ao_qat(prepared):
    model = trained(prepared(), images())
    packed = int8.convert(model)
    assert_matches(packed, with_fixed_scales(model).eval(), images(3))
    assert products(packed) == [None, None]


@on_evaluator
def test_a_disabled_quantiser_rounds_nothing():
    model = with_fixed_scales(trained(eager_qat(), images())).eval()
    model[0].activation_post_process.disable_fake_quant()
    packed = int8.convert(model, example=(images(), "labels"))
    assert products(packed) == ["its input is not quantised with a fixed scale, to 8 bits or fewer", None]
    assert_matches(packed, model, images())


def torchao_qat(activations, weights, *before):
    model = nn.Sequential(*before, nn.Linear(16, 8))
    quantize_(model, qat.QATConfig(activation_config=activations, weight_config=weights, step="prepare"))
    return trained(model, torch.randn(6, 16))


@on_evaluator
def test_torchaos_scales_per_token_and_per_group_stay_in_float():
    tokens = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    model = torchao_qat(tokens, qat.IntxFakeQuantizeConfig(torch.int4, group_size=8))
    packed = int8.convert(model)
    assert_matches(packed, model, torch.randn(2, 5, 16))
    assert "fixed scale" in products(packed)[0]


@on_evaluator
def test_torchaos_weights_per_channel_are_int8_after_a_fixed_scale():
    model = torchao_qat(None, qat.IntxFakeQuantizeConfig(torch.int4, "per_channel"), pt2e.FakeQuantize())
    packed = int8.convert(model)
    assert_matches(packed, with_fixed_scales(model), torch.randn(2, 5, 16))
    assert products(packed) == [None]


@on_evaluator
def test_torchs_functions_in_forward():
    def forward(m, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 100, 0, 255)
        w = torch.fake_quantize_per_channel_affine(m.conv.weight, m.scales, m.zero_points, 0, -127, 127)
        return F.conv2d(x, w, m.conv.bias, padding=1)

    grid = {"scales": torch.tensor([0.002, 0.003]), "zero_points": torch.zeros(2, dtype=torch.int32)}
    model = Function(forward, conv=nn.Conv2d(3, 2, 3), **grid)
    packed = int8.convert(model, example={"kwargs": {"x": images()}})
    assert products(packed) == [None]
    assert_matches(packed, model, images(3))


@on_evaluator
def test_only_a_dynamic_export_takes_other_batch_sizes():
    network = Function(lambda m, x: m.body(x).view(x.shape[0], -1), body=small())
    static, dynamic = (calibrated(network, Everywhere(UINT8), images(), is_dynamic) for is_dynamic in (False, True))
    assert_matches(int8.convert(dynamic), dynamic, images(1))
    with pytest.raises(fe.NotSupportedError, match=r"size 8 along axis 0, .* for 4 alone; .*dynamic_shapes.*again$"):
        int8.convert(static)(images(8))


@on_evaluator
def test_the_file_loads_without_torchao(tmp_path):
    packed, x = int8.convert(calibrated(small(), Everywhere(UINT8), images(), is_dynamic=True)), images(3)
    packed.save(tmp_path / "model")
    torch.save((x, packed(x)), tmp_path / "case")
    script = """
import sys, torch
sys.modules["torchao"] = None
from tridnn.frontend import int8
x, expected = torch.load(sys.argv[1] + "/case")
torch.testing.assert_close(int8.load(sys.argv[1] + "/model", device="cpu")(x), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (small, "no enabled quantiser.*call int8.quantize"),
        (lambda: exported(small(), images()), "no enabled quantiser"),
        (eager_qat, "have not seen any values; run it on some batches"),
        (lambda: prepare_pt2e(exported(small(), images()), Everywhere(UINT8)), "only observers.*convert_pt2e"),
        (lambda: ao.convert(trained(eager_qat(), images()).eval()), "already packed.*after prepare_qat"),
        (lambda: "model", "the model is a str"),
    ],
)
def test_a_model_without_usable_scales_is_refused(make, message):
    with pytest.raises(fe.BadParamError, match=message):
        int8.convert(make())
