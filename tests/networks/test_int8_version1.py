"""Files of version 1 give the results that their release gave, and are checked as they were then."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from small_models import on_evaluator
from torch import nn
from version1_models import MODELS, Blocks, Nested, WholeImage

import tridnn.frontend as fe
from tridnn.frontend import int8
from tridnn.frontend.int8.files import version1, version2

FILES = Path(__file__).parents[1] / "golden" / "released"
EXPECTED = torch.load(FILES / "int8-expected.pt")

assert_same = functools.partial(torch.testing.assert_close, rtol=1e-6, atol=0)  # a flipped rounding is far more


def path_of(name):
    return FILES / f"int8-{name}.safetensors"


@on_evaluator
@pytest.mark.parametrize("name", MODELS)
def test_the_results_are_those_of_the_release(name):
    with torch.device("meta"):
        model = MODELS[name]()
    packed = int8.load(path_of(name), model, device="cpu")
    for x, expected in EXPECTED[name]:
        assert_same(packed(x), expected)
    assert packed.layout == name.rpartition("-")[2]
    assert {layer.type for layer in packed.report() if layer.operator == "convolution"} == {"int8"}


@on_evaluator
def test_it_saves_as_version_2(tmp_path):
    int8.load(path_of("nested-nhwc"), Nested()).save(path := tmp_path / "again")
    ((x, expected),) = EXPECTED["nested-nhwc"]
    assert version2.FORMAT.read(path).version == 2
    assert_same(int8.load(path, device="cpu")(x), expected)
    assert int8.load(path, Nested())(x[:1])["rest"][1].shape == (1, 5, 1, 1)


@on_evaluator
def test_the_input_has_the_float_models_name():
    packed = int8.load(path_of("blocks-x32"), Blocks())
    assert packed(images=torch.ones(0, 3, 8, 8)).shape == (0, 4)


@on_evaluator
def test_a_size_with_other_layers_is_refused_and_stays_so_in_a_new_file(tmp_path):
    packed, x = int8.load(path_of("whole-image-nhwc"), WholeImage()), torch.ones(2, 3, 16, 16)
    with pytest.raises(fe.NotSupportedError, match=r"\[3, 16, 16\] its layers differ: avg_pool2d is .*\[16, 16\]"):
        packed(x)
    packed.save(tmp_path / "again")
    with pytest.raises(fe.NotSupportedError, match="does not cover"):
        int8.load(tmp_path / "again", device="cpu")(x)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Blocks(classes=9), "head is a product with 9 filters of 6 weights, where .* 4 filters"),
        (lambda: Blocks(stride=2), r"stem\.0 is .*stride=\[2, 2\]"),
        (lambda: Blocks(activation=F.silu), r"silu is silu\(\), where the packed model has relu"),
        (lambda: Blocks().stem, "the next layer is nothing"),
        (Nested, "it has 3 outputs, where the packed model has 1"),
        (lambda: nn.Conv2d(1, 4, 3), r"cannot take .* shape \[2, 3, 8, 8\]"),
    ],
)
def test_a_file_of_another_model_is_refused(other, message):
    with pytest.raises(fe.BadParamError, match=f"safetensors: it was packed from another model: .*{message}"):
        int8.load(path_of("blocks-x32"), other())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"1.bias": torch.zeros(8)}, r"'1\.bias' is torch.float32 of shape \[8\], expected .*\[16\]"),
        ({"1.filter": torch.zeros(16, 1, 1, 3)}, r"'1\.filter' is torch.float32 .*, expected torch.int8"),
        ({"2.bias": torch.zeros(16)}, r"'2\.bias' is .*, expected absent"),
        ({"steps": torch.zeros(3).double()}, "its step for input is 0.0"),
    ],
)
def test_bad_tensors_are_refused(tensors, message):
    stored = version2.FORMAT.read(path_of("whole-image-nhwc"))
    with pytest.raises(fe.BadParamError, match=message):
        version1.migrated(stored.model, stored.tensors | tensors, WholeImage())


@pytest.mark.parametrize(
    "line",
    [
        "print(#1) with 4 channels",
        "relu(#2) with 4 channels",
        "mul(#1, abs(2)) with 4 channels",
        "convolution(#1, weights[4, 3, 1, 1], weights[4], groups=1) with 4 channels",
        "relu(#1",
        None,
    ],
)
def test_a_bad_line_is_refused(line):
    stored = version2.FORMAT.read(path_of("whole-image-nhwc"))
    stored.model["layers"][2] = line
    with pytest.raises(fe.BadParamError, match=r"its layer 2 is .*, which describes no layer"):
        version1.migrated(stored.model, stored.tensors, WholeImage())
