"""`int8.quantize` on awkward data and bad arguments, and what it says of its own error."""

import copy
import functools
import gc
import io
import sys
import weakref

import pytest
import torch
from small_models import EVALUATED_INFERENCE, Function, relative_error, settled, unit
from support.modes import MODES
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import int8
from tridnn.frontend.int8.calibration.samples import Reservoir

pytestmark = EVALUATED_INFERENCE


def images(count=16, size=12):
    return torch.randn(count, 3, size, size)


def two_layers():
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 5, 3, bias=False))


def in_float(packed):
    return {layer.name: layer.reason for layer in packed.report() if layer.type == "float"}


# Awkward data


def test_features_of_unlike_sizes_before_a_norm():
    model, sizes = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8, bias=False)).eval(), torch.tensor([1, 10, 1e3, 1e5])
    model[0].running_var, x = sizes**2, torch.randn(256, 4) * sizes
    assert relative_error(int8.quantize(model, x)(x), model(x)) < 0.03


def test_input_channels_of_unlike_sizes():
    model, sizes = two_layers(), torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    model[0].weight /= sizes
    x = images() * sizes
    assert relative_error(int8.quantize(model, x)(x), model(x)) < 0.02


def test_one_loud_channel():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 5, 3, bias=False)).eval()
    model[1].running_var[0] = 0
    model[3].weight[:, 0] /= 316
    assert relative_error(int8.quantize(model, x := images())(x), model(x)) < 0.02


def test_one_outlier_is_clipped_with_a_warning_and_spares_the_other_samples():
    model, x = two_layers(), images(256)
    x[-1, 0, 5, 5] = 1000
    with pytest.warns(UserWarning, match=r"relative error .* is \d+%. The worst layers are \d \(\d+"):
        packed = int8.quantize(model, x.split(16))
    assert packed.report().error > 0.2
    assert relative_error(packed(x[:-1]), model(x[:-1])) < 0.03


def test_a_dead_filter_and_a_dead_channel():
    model = two_layers()
    model[0].weight[0] = model[2].weight[1] = 0
    assert relative_error(int8.quantize(model, x := images())(x), model(x)) < 0.02


# The samples


def test_batches_of_any_form_shape_and_float_type():
    model, x = two_layers(), images()
    batches = [(x, "labels"), [images(3, 8).double()], images(0), {"args": [images(1).half()]}]
    assert relative_error(int8.quantize(model, iter(batches))(x), model(x)) < 0.02


def test_a_loader_may_fill_one_buffer_again_and_again():
    model, batches, buffer = two_layers(), [images(4) * size for size in (1, 2, 0.5)], torch.empty(4, 3, 12, 12)
    reused, fresh = int8.quantize(model, map(buffer.copy_, batches)), int8.quantize(model, batches)
    assert reused.report().error == fresh.report().error
    assert torch.equal(reused(batches[0]), fresh(batches[0]))


def test_the_batches_in_memory_do_not_grow_with_their_number(monkeypatch):
    seen, alive, add = [], [], Reservoir.add

    def watching(self, batch, tensors):
        seen.append(weakref.ref(tensors[0]))
        add(self, batch, tensors)

    def batches():
        for _ in range(60):
            seen.append(weakref.ref(batch := images(16, 6)))
            yield batch
        gc.collect()
        alive.append(sum(reference() is not None for reference in seen))

    monkeypatch.setattr(Reservoir, "add", watching)
    int8.quantize(two_layers(), batches())
    assert len(seen) == 120
    assert alive[0] < 10


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_the_progress(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    int8.quantize(two_layers(), [images(), images()])
    assert ("Calibrating" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "the calibration set is empty"),
        (torch.zeros(0, 3, 8, 8), "the calibration set is empty"),
        (None, "the calibration set is a NoneType"),
        ([torch.ones(1, 3, 4, 4), torch.full((1, 3, 4, 4), torch.nan)], "batch 1 .*NaN or infinity"),
        ([torch.full((1, 3, 4, 4), 3e38)], "gives NaN or infinity .* batch 0"),
        ([torch.ones(1, 3, 4, 4), torch.ones(1, 5, 4, 4)], r"batch 1: .*\[1, 5, 4, 4\].* 3 channels"),
        ([torch.zeros(1, 3, 4, 4, dtype=torch.uint8)], "batch 0 is .*uint8.* which the model does not take"),
        ([torch.zeros(1, 3, 4, 4)], "holds only zeros"),
        ([{"image": None}], 'batch 0 is a dict.* {"kwargs": batch}'),
        ([{"args": torch.ones(1, 3, 4, 4)}], 'the "args" of calibration batch 0 are a Tensor'),
        ([torch.ones(1, 3, 4, 4, device="meta")], "batch 0 is on the meta device"),
    ],
)
def test_a_bad_calibration_set_is_refused(batches, message):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))
    model[0].weight.fill_(1)
    with pytest.raises(fe.BadParamError, match=message):
        int8.quantize(model, batches)


# The report, and layers that stay in float


def cancelling():
    """The first layer takes the differences of channels that are nearly alike, which int8 cannot tell apart."""
    first = nn.Conv2d(3, 2, 1, bias=False)
    first.weight.copy_(torch.tensor([[1, -1, 0], [0, 1, -1]]).view(2, 3, 1, 1))
    return nn.Sequential(first, nn.Conv2d(2, 8, 3, bias=False), nn.Conv2d(8, 4, 1, bias=False))


def greyish():
    return images()[:, :1] + 0.005 * images()


def test_the_warning_names_the_worst_layer():
    with pytest.warns(UserWarning, match="The worst layers are 0 .*keep_float or max_error"):
        report = int8.quantize(cancelling(), greyish()).report()
    errors = {layer.name: layer.error for layer in report}
    assert errors["2"] < 0.02 < 0.2 < errors["0"]
    assert str(report).splitlines()[-2:] == [
        "3 of 3 layers are in int8.",
        f"The relative error on the calibration samples is {report.error:.1%}.",
    ]


def test_max_error_leaves_just_the_worst_layers_in_float():
    packed = int8.quantize(model := cancelling(), x := greyish(), max_error=0.05)
    assert in_float(packed) == {"0": "max_error keeps it so"}
    assert relative_error(packed(x), model(x)) < 0.05


@pytest.mark.parametrize(("limit", "count"), [(0.5, 0), (1e-5, 2)])
def test_max_error_may_leave_none_or_all(limit, count):
    packed = int8.quantize(model := two_layers(), x := images(), max_error=limit)
    assert len(in_float(packed)) == count
    assert relative_error(packed(x), model(x)) < limit


@pytest.mark.parametrize(
    ("keep_float", "names"), [("body.1.0", {"body.1.0"}), (["body"], {"body.0.0", "body.1.0"}), (["*st"], {"last"})]
)
def test_keep_float_takes_names_modules_and_patterns(keep_float, names):
    parts = {"body": nn.Sequential(unit(3, 8), unit(8, 8)), "last": nn.Conv2d(8, 4, 1)}
    model, x = settled(Function(lambda m, x: m.last(m.body(x)), **parts)), images()
    packed = int8.quantize(model, x, keep_float=keep_float)
    assert in_float(packed) == dict.fromkeys(names, "keep_float names it")
    assert relative_error(packed(x), model(x)) < 0.02


def test_the_error_of_a_complex_output():
    model, x = Function(lambda m, x: torch.fft.rfft2(m.conv(x)), conv=nn.Conv2d(3, 4, 1)), images()
    packed = int8.quantize(model, x)
    assert packed.report().error == pytest.approx(float((packed(x) - model(x)).norm() / model(x).norm()), rel=0.1)


def test_a_model_with_nothing_for_int8_says_so():
    with pytest.warns(UserWarning, match="none of the model's layers can be in int8"):
        packed = int8.quantize(model := nn.GroupNorm(1, 3), x := images())
    torch.testing.assert_close(packed(x), model(x))


# Options and modes


def test_torchs_observer_chooses_the_scales():
    quantization = pytest.importorskip("torch.ao.quantization")
    observer = functools.partial(quantization.MinMaxObserver, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
    model, x = two_layers(), images()
    packed = int8.quantize(model, x, observer=observer)
    torch.testing.assert_close(packed.state_dict()["0:input_scale"], x.abs().max().expand(3) / 127.5)
    assert relative_error(packed(x), model(x)) < 0.03
    with pytest.raises(fe.BadParamError, match="a zero point of 0"):
        int8.quantize(model, x, observer=quantization.MinMaxObserver)
    with pytest.raises(fe.BadParamError, match="a MinMaxObserver instance, expected a function that makes one"):
        int8.quantize(model, x, observer=observer())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "x4"}, "the layout is 'x4', expected 'x32' or 'nhwc'"),
        ({"keep_float": ["22"]}, "keep_float has '22', which matches none .* did you mean '2'"),
        ({"keep_float": nn.ReLU()}, "keep_float is a ReLU, expected layer names"),
        ({"max_error": 0}, "max_error is 0, expected a positive"),
        ({"max_error": "5%"}, "max_error"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(fe.BadParamError, match=message):
        int8.quantize(two_layers(), images(), **options)


def with_nan():
    model = two_layers()
    model[2].weight[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_nan, "the weights of 2 hold NaN"),
        (lambda: nn.LazyConv2d(4, 1), "weight belongs to a lazy module"),
        (lambda: two_layers().to("meta"), "the model is on the meta device"),
        (nn.ReLU, "no float parameters"),
    ],
)
def test_a_model_without_usable_weights_is_refused(make, message):
    with pytest.raises(fe.BadParamError, match=message):
        int8.quantize(make(), images())


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_change_nothing(mode):
    model, x = settled(nn.Sequential(unit(3, 8, 3), unit(8, 4))), images()
    with mode():
        found = int8.quantize(model, x)(x)
    assert relative_error(found, int8.quantize(model, x)(x)) < 1e-3


def test_a_model_in_training_mode_is_read_in_eval_mode_and_left_alone():
    model, x = settled(unit(3, 4)).train(), images()
    before, packed = copy.deepcopy(model.state_dict()), int8.quantize(model, x)
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert relative_error(packed(x), model.eval()(x)) < 0.02


def test_calibration_does_not_advance_a_buffer_that_forward_updates():
    model, x = Function(lambda m, x: m.conv(x) * m.calls.add_(1), conv=nn.Conv2d(3, 4, 1)), images()
    model.register_buffer("calls", torch.zeros(()))
    packed = int8.quantize(model, [x, x, x])
    assert model.calls == 0
    for _ in range(3):
        assert relative_error(packed(x), model(x)) < 0.02
