"""Models whose batch size changes: one import serves all sizes, and one set of kernels a bucket."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from backend_checks import compiled, operators
from small_models import (
    convnext,
    densenet,
    detector,
    mobilenet,
    on_evaluator,
    resnet,
    then,
    transformer,
    unet,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import tridnn.frontend as fe
from tridnn.frontend import classic, int8, pytorch
from tridnn.frontend.classic import call
from tridnn.frontend.core.shape_cache import ShapeCache
from tridnn.frontend.pytorch import importer
from tridnn.ops.passes.stand_in import STAND_IN

pytestmark = pytest.mark.usefixtures("inference")


def images(count, size=8, device="cpu"):
    return torch.randn(count, 3, size, size, device=device, dtype=torch.float64)


def marked(x):
    torch._dynamo.mark_dynamic(x, 0)
    return x


@pytest.fixture
def imports():
    with mock.patch.object(importer, "cut", wraps=importer.cut) as cut:
        yield cut


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("network", [resnet, mobilenet, convnext, unet, detector, densenet, transformer])
def test_one_import_serves_every_size(handle, imports, network, frozen):
    model = network().double().to(handle.device)
    ours = compiled(model, options={"frozen": frozen})
    for count in (2, 5, 3) if frozen else (3,):
        x = marked(images(count, device=handle.device))
        torch.testing.assert_close(ours(x), model(x), check_stride=True)
    assert imports.call_count == 1


@on_evaluator
def test_attention_that_is_spelled_out_takes_a_free_batch(imports):
    model = transformer().double()
    with sdpa_kernel(SDPBackend.MATH):
        ours = compiled(model)
        for count in (3, 5):
            torch.testing.assert_close(ours(x := marked(images(count))), model(x))
    assert imports.call_count == 1


TABLE = torch.linspace(0, 1, 10_000, dtype=torch.float64)
WITH_THE_BATCH = {
    "a mean over it": lambda x: x - x.mean(0),
    "its first and last": lambda x: x[0] + x[-1] * x,
    "its size": lambda x: x / x.shape[0] + x.shape[0],
    "a count along it": lambda x: x + torch.arange(x.shape[0], dtype=x.dtype).view(-1, 1, 1, 1),
    "a filling": lambda x: torch.cat([x, x.new_ones(x.shape[0], 2, 6, 6)], 1),
    "twice": lambda x: torch.cat([x, -x]).relu(),
    "reversed": lambda x: x.flip(0) + x,
    "rolled": lambda x: x.roll(1, 0) * 2,
    "all but one": lambda x: x[1:] - x[:-1],
    "halves": lambda x: x[: x.shape[0] // 2] * 2,
    "a softmax over it": lambda x: x.softmax(0),
    "pairs": lambda x: x.flatten(1) @ x.flatten(1).t(),
    "its statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "second in memory": lambda x: x.transpose(0, 1).contiguous()[2:5, :, 1:].sigmoid(),
    "cut differently": lambda x: x.contiguous().view(9, -1).softmax(0),
    "a crop": lambda x: x[:, 3:, 1:, 2:] + 1,
    "looked up": lambda x: x[torch.tensor([1, 0, 1])] + 1,
    "rolled by its size": lambda x: x.tanh().roll(x.shape[0], 1),
    "every eighth row": lambda x: x.tanh().flatten(0, 1)[1::8] * 2,
    "every other of twice": lambda x: torch.cat([x, -x])[::2] + 1,
    "the end of a table": lambda x: x + TABLE[-x.shape[0] :].view(-1, 1, 1, 1),
    "the start of a table": lambda x: x + TABLE[: x.shape[0]].view(-1, 1, 1, 1),
    "an axis one past the stand-in": lambda x: (x.mean((1, 2, 3))[:, None] * TABLE[: STAND_IN + 1]).flip(1)[:, ::2],
    "a crop by the stand-in": lambda x: (x.mean((1, 2, 3))[:, None] * TABLE)[:, -(len(TABLE) - STAND_IN) :] + 1,
    "sorted": lambda x: x.sort(0).values * 2,
}


@on_evaluator
@pytest.mark.parametrize("name", WITH_THE_BATCH)
def test_work_on_the_batch_itself_stays_right(name):
    model = then(WITH_THE_BATCH[name]).double()
    ours = compiled(model)
    for count in (4, 5, 8, 17):
        x = marked(images(count))
        torch.testing.assert_close(ours(x), model(x))


@on_evaluator
def test_the_report_is_of_the_size_in_hand():
    ours = compiled(then(lambda x: x.relu() + x.mean(0)).double())
    for count in (5, 9):
        report = pytorch.report(ours, marked(images(count)))
        assert f"dim [{count}, 3, 8, 8]" in report.plans[0].explain()
        assert operators(report.left) == ["mean"]
        assert "whose size varies" in report.left[0].reason


@on_evaluator
def test_other_free_sizes_get_an_import_each(imports):
    model = resnet().double()
    ours = compiled(model, dynamic=True)
    for count, size in [(2, 8), (4, 8), (2, 12), (7, 12), (5, 8)]:
        torch.testing.assert_close(ours(x := images(count, size)), model(x))
    assert imports.call_count == 2


@on_evaluator
def test_unaligned_inputs_are_taken_at_any_size():
    model = then(torch.relu).double()
    ours = compiled(model)
    for count, shift in [(2, 0), (3, 1), (3, 0), (3, 1)]:
        x = marked(
            torch.randn(count * 192 + 1, dtype=torch.float64)[shift:][: count * 192].view(count, 3, 8, 8).detach()
        )
        torch.testing.assert_close(ours(x), model(x))


def test_all_sizes_share_the_packed_weights(handle):
    ours = compiled(resnet().half().to(handle.device), options={"frozen": True})
    plans = [pytorch.report(ours, images(count, device=handle.device).half()).plans[0] for count in (2, 3, 4)]
    first, *others = ({tensor.data_ptr() for tensor in plan.executor.held.values()} for plan in plans)
    assert first
    assert others == [first, first]


@on_evaluator
@pytest.mark.parametrize("network", [resnet, mobilenet, unet, densenet])
def test_an_int8_model_is_traced_twice_for_all_sizes(imports, network):
    packed, x = int8.quantize(network(), images(8).float()), images(20).float()
    whole = packed(x)
    for count in (3, 7, 18):
        torch.testing.assert_close(packed(x[:count]), whole[:count])
    assert imports.call_count == 2


@on_evaluator
def test_an_int8_model_follows_its_own_branches():
    model = then(lambda x: x * 2 if x.shape[0] > 4 else x.flip(1))
    packed = int8.quantize(model, images(4).float(), keep_float="*")
    for count in (2, 3, 4, 5, 9, 3):
        torch.testing.assert_close(packed(x := images(count).float()), model(x))


@on_evaluator
@pytest.mark.parametrize(("sizes", "warnings"), [([2, 3, 4, 5, 6, 6], 0), ([2, 3, 4] * 3, 1)])
def test_a_cache_that_thrashes_says_so_once(caplog, sizes, warnings):
    ours = compiled(then(torch.relu).double(), options={"max_shapes": 2})
    with caplog.at_level(logging.WARNING, "tridnn"):
        for count in sizes:
            ours(marked(images(count)))
    assert caplog.text.count("more than the 2 input shapes") == warnings


@on_evaluator
def test_the_environment_sets_the_default_size_of_caches(monkeypatch):
    monkeypatch.setattr(call, "_plans", ShapeCache("single calls"))
    monkeypatch.setenv("TRIDNN_MAX_SHAPES", "2")
    for count in (1, 2, 3):
        classic.convolution_forward(images(count), images(4))
    assert len(call._plans) == 2
    monkeypatch.setenv("TRIDNN_MAX_SHAPES", "many")
    with pytest.raises(fe.BadParamError, match="TRIDNN_MAX_SHAPES is 'many', expected a positive integer"):
        classic.convolution_forward(images(4), images(4))
