"""Int8 inference from float models, and its file."""

import copy
import functools
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from small_models import (
    Function,
    Residual,
    convnext,
    head,
    mobilenet,
    on_evaluator,
    relative_error,
    resnet,
    settled,
    unit,
)
from torch import nn

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.frontend import int8
from tridnn.frontend.int8 import equalizing
from tridnn.frontend.int8.files import file


def images(count=4, size=8):
    """Each has colours of its own, so that the results differ."""
    return torch.randn(count, 3, size, size) + torch.randn(count, 3, 1, 1)


def calibration(size=8):
    return [images(16, size) for _ in range(3)]


def fitted(model):
    """With the running statistics of its inputs, as training would leave them."""
    torch.optim.swa_utils.update_bn(calibration(), model)
    return model


def assert_close_to_float(found, expected):
    """Against what the input changes in the result, since a bias alone would match whatever went wrong."""
    assert (found.cpu() - expected).norm() < 0.1 * (expected - expected.mean(0)).norm()


def contents(path):
    with safe_open(path, "pt") as opened:
        return {name: opened.get_tensor(name).clone() for name in opened.keys()}, opened.metadata()  # noqa: SIM118


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A float model, and the file of its int8 form."""
    torch.manual_seed(0)
    model = settled(nn.Sequential(unit(3, 40, 3), unit(40, 8), head(8)))
    int8.quantize(model, calibration()).save(path := tmp_path_factory.mktemp("int8") / "model.safetensors")
    return model, path


@on_evaluator
@pytest.mark.parametrize(("layout", "lanes"), [("x32", 32), ("nhwc", 1)])
@pytest.mark.parametrize(("network", "groups"), [(resnet, 9), (mobilenet, 9)])
def test_activations_stay_int8_and_the_result_is_close(network, groups, layout, lanes):
    model, x = fitted(network()), images(8, 24)
    packed = int8.quantize(model, calibration(24), layout=layout)
    assert_close_to_float(packed(x), model(x))
    _, *inner, _ = found = packed.plan(x).engine_config.groups
    assert len(found) == groups
    between = [tensor for group in inner for tensor in group.stored if tensor.shape[2:] != (1, 1)]
    assert {(tensor.data_type, tensor.vector_count) for tensor in between} == {(fe.DataType.INT8, lanes)}


@pytest.mark.parametrize("layout", ["x32", "nhwc"])
def test_the_kernels_run_a_residual_network(handle, layout):
    model = settled(nn.Sequential(unit(3, 8, 3), nn.MaxPool2d(2), Residual(unit(8, 8, activation=None)), head(8)))
    packed, x = int8.quantize(model.to(handle.device), calibration(), layout=layout), images()
    assert_close_to_float(packed(x.to(handle.device)), model.cpu()(x))


@on_evaluator
def test_the_other_layers_and_nested_outputs():
    def function(m, x):
        y = m.trunk(m.same((x.float() - m.mean) / 2) + x)
        return {"map": y, "rest": [m.classes(y.view(y.size(0), -1)), F.avg_pool2d(y.maximum(m.gate(y)), 3, 2, 1)]}

    parts = {
        "same": nn.Conv2d(3, 3, 3, padding="same", dilation=2),
        "trunk": nn.Sequential(nn.BatchNorm2d(3), nn.PReLU(3), nn.Conv2d(3, 5, 3, 2), nn.LeakyReLU(0.2)),
        "classes": nn.Sequential(nn.Linear(45, 12), nn.BatchNorm1d(12), nn.GELU(), nn.Linear(12, 4), nn.Softmax(1)),
        "gate": nn.Sequential(nn.Conv2d(5, 5, 1), nn.Tanh()),
    }
    model, x = fitted(settled(Function(function, mean=torch.rand(3, 1, 1), **parts))), images(8)
    packed = int8.quantize(model, [(batch, "labels") for batch in calibration()])
    found, expected = packed(x), model(x)
    for ours, theirs in zip([found["map"], *found["rest"]], [expected["map"], *expected["rest"]], strict=True):
        assert_close_to_float(ours, theirs)
    assert packed(x[:0])["map"].shape == (0, 5, 3, 3)


@on_evaluator
def test_vectors_with_torchs_observer():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, batch = nn.Sequential(nn.Linear(20, 24), nn.ReLU(), nn.Linear(24, 3)), torch.randn(64, 20)
    observer = functools.partial(quantization.MinMaxObserver, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
    snug, roomy = (int8.quantize(model, batch, observer=chosen)(batch) for chosen in (observer, None))
    assert_close_to_float(snug, model(batch))
    assert relative_error(snug, model(batch)) < relative_error(roomy, model(batch))
    with pytest.raises(fe.BadParamError, match="a zero point of 0"):
        int8.quantize(model, batch, observer=quantization.MinMaxObserver)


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
def test_quiet_channels_are_equalised_across_a_residual_block(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Residual(nn.Conv2d(4, 4, 1, groups=4)), nn.Conv2d(4, 4, 1, groups=4))
    for layer in (model[0], model[1].body, model[2]):
        layer.bias.zero_()
    model[0].weight.normal_()[1:] /= 8
    x = images(16, 12)
    equalised = int8.quantize(model, x)(x)
    monkeypatch.setattr(equalizing, "_STRENGTH", 0)
    errors = [relative_error(y[:, 1:], model(x)[:, 1:]) for y in (equalised, int8.quantize(model, x)(x))]
    assert errors[0] < errors[1] / 2
    assert_close_to_float(equalised, model(x))


@on_evaluator
def test_a_model_in_training_mode_is_read_in_eval_mode_and_left_alone():
    model, x = settled(unit(3, 4)).train(), images()
    before, packed = copy.deepcopy(model.state_dict()), int8.quantize(model, calibration())
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_close_to_float(packed(x), model.eval()(x))


@on_evaluator
def test_a_saved_model_loads_without_float_weights_and_takes_other_shapes(saved, tmp_path):
    model, path = saved
    loaded, x = int8.load(path, copy.deepcopy(model).to("meta"), device="cpu"), images(5, 6)
    assert_close_to_float(loaded(x), model(x))
    assert loaded(x.half()).dtype == torch.float16
    loaded.half().save(again := tmp_path / "again.safetensors")
    torch.testing.assert_close(contents(again)[0], contents(path)[0], rtol=0, atol=0)
    assert torch.equal(int8.load(again, model)(x), loaded(x))


def test_the_file_holds_cudnns_int8x32_order(saved):
    model, (tensors, metadata) = saved[0], contents(saved[1])
    w = layouts.from_vect_c(layouts.unreorder_filter_int8x32(tensors["3.filter"]))
    exact = model[1][0].weight  # the norm's positive scale cancels against each filter's own step
    assert (w.shape, metadata["version"]) == ((32, 64, 1, 1), "1")
    assert torch.equal(w[:8, :40], (exact / exact.abs().amax(1, keepdim=True) * 127).round().to(torch.int8))
    assert not w[8:].any()
    assert not w[:, 40:].any()


def test_saving_replaces_a_file_only_if_asked(saved, tmp_path):
    packed, path = int8.load(saved[1], saved[0]), tmp_path / "precious"
    path.write_text("keep")
    with pytest.raises(fe.BadParamError, match="exists; pass overwrite=True"):
        packed.save(path)
    with pytest.raises(fe.BadParamError, match="cannot be written: No such file"):
        packed.save(tmp_path / "absent" / "model")
    with pytest.raises(fe.NotSupportedError, match="call its save"):
        packed.state_dict()
    assert path.read_text() == "keep"
    packed.save(path, overwrite=True)
    assert contents(path)[1] == contents(saved[1])[1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Sequential(unit(3, 40, 3), unit(40, 9), head(9)), r"1\.0 is convolution.*\[9, 40, 1, 1\].*\[8, 40"),
        (lambda: nn.Sequential(unit(3, 40, 3, 2), unit(40, 8), head(8)), r"0\.0 is .*stride=\[2, 2\].*stride=\[1, 1\]"),
        (lambda: nn.Sequential(unit(3, 40, 3, activation=nn.SiLU)), r"0\.2 is silu.*the packed model has relu"),
        (lambda: nn.Sequential(unit(3, 40, 3)), "the output is output"),
        (lambda: nn.Conv2d(1, 4, 3), r"cannot take its samples of shape \[3, 8, 8\]"),
    ],
)
def test_a_file_of_another_model_is_refused(saved, other, message):
    with pytest.raises(fe.BadParamError, match=f"model.safetensors: it was packed from another model: .*{message}"):
        int8.load(saved[1], other())


def edited(metadata=(), tensors=(), checksum=False):
    def edit(source, path):
        found, fields = contents(source)
        found, fields = found | dict(tensors), fields | dict(metadata)
        save_file(found, path, fields | ({"sha256": file._checksum(fields["model"], found)} if checksum else {}))

    return edit


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (edited({"version": "2"}), "format version 2, and this tridnn reads up to 1; upgrade"),
        (edited({"version": "one"}), "its format version is 'one'"),
        (edited({"model": json.dumps({"layout": "x32"})}, checksum=True), "its model lacks the key 'shape'"),
        (edited(tensors={"1.bias": torch.zeros(64)}), "checksum does not match"),
        (edited(tensors={"1.bias": torch.zeros(8)}, checksum=True), r"'1\.bias' is .* shape \[8\], expected .*\[64\]"),
        (edited(tensors={"steps": torch.zeros(7).double()}, checksum=True), "its step for input is 0.0"),
        (lambda source, path: save_file({"weight": torch.ones(1)}, path), "it is no packed model"),
        (lambda source, path: path.write_bytes(source.read_bytes()[:-9]), "may be cut short"),
        (lambda source, path: path.write_bytes(b""), "cannot be read as safetensors"),
        (lambda source, path: None, "there is no such file"),
    ],
)
def test_a_bad_file_is_refused(saved, tmp_path, make, message):
    make(saved[1], path := tmp_path / "bad")
    with pytest.raises(fe.Error, match=f"bad: .*{message}"):
        int8.load(path, saved[0])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "the calibration set is empty"),
        (torch.zeros(0, 3, 8, 8), "the calibration set is empty"),
        (None, "the calibration set is a NoneType"),
        ([torch.ones(1, 3, 4, 4), torch.full((1, 3, 4, 4), torch.nan)], "batch 1 holds NaN or infinity"),
        ([torch.full((1, 3, 4, 4), 3e38)], "gives NaN or infinity on the calibration set"),
        ([torch.ones(1, 3, 4, 4), torch.ones(1, 3, 5, 4)], r"batch 1 has samples of shape \[3, 5, 4\], expected"),
        ([torch.zeros(1, 3, 4, 4, dtype=torch.uint8)], "batch 0 is torch.uint8"),
        ([torch.zeros(1, 3, 4, 4)], "holds only zeros"),
        ([{"image": None}], "batch 0 is a dict"),
    ],
)
def test_a_bad_calibration_set_is_refused(batches, message):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
    model[0].weight.fill_(1)
    with pytest.raises(fe.BadParamError, match=message):
        int8.quantize(model, batches)


def written_through_a_view(m, x):
    y = m.conv(x)
    y.flatten(1).relu_()
    return y


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (convnext, "permute in the layer 1 cannot run in int8: tridnn has no int8 form of it"),
        (lambda: nn.Sequential(unit(3, 4), nn.GroupNorm(2, 4)), "group_norm in the layer 1 cannot"),
        (lambda: nn.Sequential(nn.Linear(8, 8)), r"linear in the layer 0 .* more axes than \[N, features\]"),
        (lambda: Function(lambda m, x: x * m.w, w=nn.Parameter(torch.ones(8))), "own code .* not one per channel"),
        (lambda: Function(written_through_a_view, conv=unit(3, 4)), "relu_ .* also read in another shape"),
        (lambda: Function(lambda m, x: m.conv(x) if x.sum() > 0 else x, conv=unit(3, 4)), "torch cannot trace"),
    ],
)
def test_an_unsupported_layer_is_named(make, message):
    with pytest.raises(fe.NotSupportedError, match=message):
        int8.quantize(make(), images())


def test_a_dilated_max_pool(any_handle):
    model, x = settled(nn.Sequential(unit(3, 4), nn.MaxPool2d(2, dilation=2), unit(4, 4))), images()
    model, x = model.to(any_handle.device), x.to(any_handle.device)
    with torch.no_grad():
        assert relative_error(int8.quantize(model, x)(x), model(x)) < 0.05


def test_bad_arguments_and_inputs():
    model = Function(lambda m, x: F.avg_pool2d(m.conv(x), x.shape[-1]), conv=nn.Conv2d(3, 4, 1))
    with pytest.raises(fe.BadParamError, match="the layout is 'x4', expected 'x32' or 'nhwc'"):
        int8.quantize(model, images(), layout="x4")
    packed = int8.quantize(model, images())
    with pytest.raises(fe.BadParamError, match=r"shape \[3, 8, 8\], expected a batch of samples like \[3, 8, 8\]"):
        packed(images()[0])
    with pytest.raises(fe.BadParamError, match=r"torch\.int8 on cpu, expected floats"):
        packed(images().to(torch.int8))
    with pytest.raises(fe.NotSupportedError, match=r"for \[3, 16, 16\] its layers differ: avg_pool2d"):
        packed(images(size=16))
    model.conv.weight[0] = torch.nan
    with pytest.raises(fe.BadParamError, match="the weights of conv hold NaN"):
        int8.quantize(Function(lambda m, x: m.conv(x), conv=model.conv), images())


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_evaluators_result(saved):
    packed, x = int8.load(saved[1], saved[0], device="cuda"), images().cuda()
    packed(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = packed(x)
    x.copy_(images())
    graph.replay()
    assert torch.equal(replayed, packed(x))
    assert_close_to_float(replayed, packed.cpu()(x.cpu()))
