"""An int8 model's file, which needs no class and holds no code."""

import copy
import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from small_models import EVALUATED_INFERENCE, Function, head, settled, then, unit
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import int8
from tridnn.frontend.pytorch.programs import exporting
from tridnn.frontend.storage import container

pytestmark = EVALUATED_INFERENCE


def images(count=4, size=8):
    return torch.randn(count, 3, size, size)


def contents(path):
    with safe_open(path, "pt") as opened:
        return {name: opened.get_tensor(name).clone() for name in opened.keys()}, opened.metadata()  # noqa: SIM118


def reloaded(packed, folder):
    packed.save(folder / "model")
    return int8.load(folder / "model", device="cpu")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A float model, the file of its int8 form, and that form."""
    torch.manual_seed(0)
    model = settled(nn.Sequential(unit(3, 40, 3), unit(40, 8), head(8)))
    packed = int8.quantize(model, images(16))
    packed.save(path := tmp_path_factory.mktemp("int8") / "model.safetensors")
    return model, path, packed


@pytest.mark.parametrize("x", [images(0), images(1, 12), images(5, 6).half()], ids=["none", "one", "half"])
def test_it_loads_without_the_model_and_takes_other_sizes(saved, x):
    _, path, packed = saved
    loaded = int8.load(path, device="cpu")
    assert_equal(loaded(x), packed(x))
    assert (loaded.layout, loaded.report()) == (packed.layout, packed.report())


@pytest.mark.parametrize("with_model", [False, True])
def test_a_loaded_model_saves_the_same_file(saved, tmp_path, with_model):
    model, path, packed = saved
    loaded = int8.load(path, copy.deepcopy(model).half().to("meta") if with_model else None, device="cpu")
    assert_equal(loaded(x := images()), packed(x))
    loaded.half().save(again := tmp_path / "again")
    assert_equal(contents(again)[0], contents(path)[0])
    assert contents(again)[1] == contents(path)[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.view(len(y), -1) / y.shape[0] ** 0.5,
        lambda y: y.mean((2, 3), keepdim=True).squeeze(),
        lambda y: -y if y.shape[0] == 1 else y,
        lambda y: F.interpolate(F.avg_pool2d(y, 2), scale_factor=1.5).contiguous(),
        lambda y: y.clamp(max=float("inf")) + torch.arange(y.shape[-1], device=y.device) * torch.tensor([2.0]),
        lambda y: y[y > 0],
    ],
)
def test_a_model_that_reads_its_sizes_gives_the_same_results(function, tmp_path):
    packed = int8.quantize(then(function), images())
    loaded = reloaded(packed, tmp_path)
    for x in (images(1), images(3, 12).contiguous(memory_format=torch.channels_last)):
        assert_equal(loaded(x), packed(x))


def test_samples_of_one_image_serve_larger_batches(tmp_path):
    packed, x = int8.quantize(then(lambda y: y / len(y)), [images(1) for _ in range(8)]), images(3)
    assert_equal(reloaded(packed, tmp_path)(x), packed(x))


@pytest.mark.parametrize(
    ("function", "covered", "other"),
    [
        (lambda y: -y if len(y) > 5 else y, images(5), images(6)),
        (lambda y: -y if y.shape[-1] % 2 else y, images(2, 10), images(2, 9)),
        (lambda y: y / int(y.shape[-1]), images(7), images(4, 10)),
        (lambda y: torch.stack([image * index for index, image in enumerate(y)]), images(4, 10), images(3)),
        (lambda y: -y if y.shape[-1] == 1 else y, images(2, 4), images(2, 3)),
        (lambda y: y.as_strided(y.shape, y.stride()), images(2), images(2).to(memory_format=torch.channels_last)),
    ],
)
def test_a_call_that_was_not_traced_needs_the_model(function, covered, other, tmp_path):
    packed = int8.quantize(model := then(function), images())
    loaded = reloaded(packed, tmp_path)
    assert_equal(loaded(covered), packed(covered))
    with pytest.raises(fe.NotSupportedError, match=r"does not cover .* pass it to int8\.load"):
        loaded(other)
    assert_equal(int8.load(tmp_path / "model", model)(other), packed(other))


def test_sizes_with_long_formulas_are_fixed_but_for_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_LONGEST_SIZE", 5)
    packed = int8.quantize(then(lambda y: F.avg_pool2d(y, 2)), images())
    loaded = reloaded(packed, tmp_path)
    assert_equal(loaded(x := images(7)), packed(x))
    with pytest.raises(fe.NotSupportedError, match="does not cover"):
        loaded(images(4, 10))


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    rest: object


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs, gain=1.0, *, activation=F.relu):
        self.calls += 1
        y = activation(self.conv(inputs["a"] + inputs["b"][0])) * gain
        return Result(y, {"rest": [len(y), None, (0.5, y.max(1))]})


def test_signatures_structures_and_state(tmp_path):
    inputs = {"a": images(), "b": [images()]}
    packed = int8.quantize(Several(), [{"args": (inputs,), "kwargs": {"gain": 2.0}}])
    loaded = reloaded(packed, tmp_path)
    found, expected = loaded(gain=2.0, inputs=inputs), packed(inputs, 2.0)
    assert_equal((found._asdict(), loaded.state_dict()), (vars(expected), packed.state_dict()))
    assert_equal(found.rest["rest"][2][1].indices, expected.rest["rest"][2][1].indices)
    with pytest.raises(fe.NotSupportedError, match=r"gain=2\.0\).* does not cover .*gain=3\.0"):
        loaded(inputs, 3.0)


@torch.library.custom_op("tridnn_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def test_all_that_a_file_cannot_hold_is_named(tmp_path):
    packed = int8.quantize(nn.Sequential(then(twice), Function(lambda m, x: twice(x))), images())
    with pytest.raises(fe.NotSupportedError, match=r"cannot hold the operator tridnn_tests\.twice.* in 0, .* in 1"):
        packed.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_saving_replaces_a_file_only_if_asked(saved, tmp_path):
    packed, path = saved[2], tmp_path / "precious"
    path.write_text("keep")
    for target, message in [
        (path, "exists; pass overwrite=True"),
        (tmp_path / "absent" / "model", "cannot be written: No such file"),
        (path / "model", "cannot be written: Not a directory"),
        (tmp_path, "cannot be written: it is a directory"),
        (None, "the path is a NoneType"),
    ]:
        with pytest.raises(fe.BadParamError, match=message):
            packed.save(target)
    assert path.read_text() == "keep"
    packed.save(path, overwrite=True)
    assert contents(path)[1] == contents(saved[1])[1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Sequential(unit(3, 40, 3), unit(40, 9), head(9)), r"1\.0 is convolution.*\[9, 40, 1, 1\].*\[8, 40"),
        (lambda: nn.Sequential(unit(3, 40, 3, 2), unit(40, 8), head(8)), r"0\.0 is .*None, \[2, 2\].*None, \[1, 1\]"),
        (lambda: nn.Sequential(unit(3, 40, 3, activation=nn.SiLU)), r"0\.2 is silu.*the packed model has relu"),
        (lambda: nn.Sequential(unit(3, 40, 3)), r"the output is .*convolution.* as 1\.0"),
        (lambda: nn.Conv2d(1, 4, 3), r"cannot take its samples .*\[16, 3, 8, 8\]"),
    ],
)
def test_a_file_of_another_model_is_refused(saved, other, message):
    with pytest.raises(fe.BadParamError, match=f"model.safetensors: it was packed from another model: .*{message}"):
        int8.load(saved[1], other())


def edited(metadata=(), tensors=(), checksum=False):
    def edit(source, path):
        found, fields = contents(source)
        found, fields = found | dict(tensors), fields | dict(metadata)
        save_file(found, path, fields | ({"sha256": container._checksum(fields["model"], found)} if checksum else {}))

    return edit


def with_first_step(**changes):
    def edit(source, path):
        model = json.loads(contents(source)[1]["model"])
        model["architecture"]["programs"][0]["steps"][0] |= changes
        edited({"model": json.dumps(model)}, checksum=True)(source, path)

    return edit


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (edited({"version": "3"}), "format version 3, and this tridnn reads up to 2; upgrade"),
        (edited({"version": "one"}), "its format version is 'one'"),
        (edited({"version": "1"}), "version 1, which needs the float model"),
        (edited({"model": json.dumps({"layout": "x32"})}, checksum=True), "its model lacks the key 'architecture'"),
        (edited(tensors={"0.1.bias": torch.zeros(40)}), "checksum does not match"),
        (edited(tensors={"0.1.bias": torch.zeros(8)}, checksum=True), r"'0\.1\.bias' is .* \[8\], expected .*\[40\]"),
        (edited(tensors={"more": torch.zeros(8)}, checksum=True), "'more' is .*, expected absent"),
        (edited(tensors={"0.0:input_scale": torch.zeros(3)}, checksum=True), "a scale that is zero"),
        (with_first_step(operator="aten.from_file.default"), "no operator that a file may use"),
        (with_first_step(operator="aten.save.default"), "no operator that a file may use"),
        (with_first_step(operator="aten.conv2d.overloads"), "no operator that a file may use"),
        (with_first_step(operator="prims.add.default"), "no operator that a file may use"),
        (with_first_step(operator="operator.attrgetter"), "no operator that a file may use"),
        (with_first_step(kwargs={"no name": 1}), "unknown key 'no name'"),
        (with_first_step(args=[{"ref": 1000}]), "an earlier value is 1000, expected at most"),
        (with_first_step(args=[{"named": "torch.load"}]), "unknown value"),
        (lambda source, path: save_file({"weight": torch.ones(1)}, path), "it is no packed model"),
        (lambda source, path: path.write_bytes(source.read_bytes()[:-9]), "may be cut short"),
        (lambda source, path: path.write_bytes(b""), "cannot be read as safetensors"),
        (lambda source, path: path.mkdir(), "it is a directory"),
        (lambda source, path: None, "there is no such file"),
    ],
)
def test_a_bad_file_is_refused(saved, tmp_path, make, message):
    make(saved[1], path := tmp_path / "bad")
    with pytest.raises(fe.Error, match=f"bad: .*{message}"):
        int8.load(path)
