"""`pytorch.export`, `pytorch.load` and `tridnn compile`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from small_models import Function, densenet, mobilenet, on_evaluator, relative_error, resnet, then, transformer, unet
from support.searching import assert_right, small_graph
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import cli, int8, pytorch

pytestmark = pytest.mark.usefixtures("inference")


def images(count, **options):
    return torch.randn(count, 3, 8, 8, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bundle"


@pytest.mark.parametrize("network", [resnet, mobilenet, unet, densenet, transformer])
def test_a_range_runs_on_the_kernels_with_no_tracing(handle, path, network):
    model = network().half().to(handle.device)
    x = images(5, device=handle.device).half().contiguous(memory_format=torch.channels_last)
    pytorch.export(model, (x[:1],), path, batch=(1, 5))
    exact = copy.deepcopy(model).double()(x.double())
    with mock.patch.object(torch.export, "export", None):
        loaded = pytorch.load(path, handle.device)
        assert loaded.batch_sizes == range(1, 6)
        for part in (x[:1], x[:3].contiguous(), x):
            assert relative_error(loaded(part), exact[: len(part)]) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("network", [resnet, mobilenet, transformer])
@pytest.mark.parametrize("layout", [None, "x32"])
def test_a_bundle_from_the_cpu_runs_on_its_target(path, network, layout):
    if fe.Handle().description.multiprocessors != 132:
        pytest.skip("needs an H100")
    model, x = network(), images(40)
    model = int8.quantize(model, x, layout=layout) if layout else model
    pytorch.export(model, x[:2], path, target="h100", batch=(4, 40))
    loaded = pytorch.load(path)
    for count in (4, 5, 17, 40):
        assert relative_error(loaded(x[:count].cuda()), model(x[:count])) < 1e-2


@on_evaluator
@pytest.mark.parametrize("layout", ["x32", "nhwc"])
def test_an_int8_model_keeps_its_results(path, tmp_path, layout):
    packed, x = int8.quantize(resnet(), images(8), layout=layout), images(9)
    packed.save(tmp_path / "int8")
    for model in (packed, int8.load(tmp_path / "int8", device="cpu")):
        pytorch.export(model, [x], path, batch=(1, 9), overwrite=True)
        for count in (1, 2, 9):
            torch.testing.assert_close(pytorch.load(path, "cpu")(x[:count]), packed(x[:count]))


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv2d(3, 4, 3), nn.Embedding(7, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, ids, *, shift, scale=1.0):
        self.calls += 1
        y = self.conv(x) * scale + self.table(ids)[..., None, None] + shift
        return {"top": y.flatten(1).topk(2), "more": [y.cumsum(1), self.calls * 1, None]}


@on_evaluator
def test_arguments_results_state_and_torchs_own_operators(path):
    model, shift = Several(), torch.randn(4, 1, 1)
    example = images(3, device="meta"), torch.zeros(3, dtype=torch.long, device="meta")
    pytorch.export(model, example, path, batch=(2, 9), kwargs={"shift": shift.to("meta"), "scale": 0.5})
    assert model.training
    loaded = pytorch.load(path, "cpu")
    for count in (2, 4, 9):
        args = images(count), torch.randint(7, (count,))
        found, expected = (each(*args, shift=shift, scale=0.5) for each in (loaded, model))
        torch.testing.assert_close(found["more"][:2], expected["more"][:2])
        torch.testing.assert_close(found["top"].values, expected["top"].values)
    with pytest.raises(IndexError):
        loaded(args[0], args[1] + 7, shift=shift, scale=0.5)
    with pytest.raises(fe.BadParamError, match=r"scale=2.*like those that were exported.*scale=0\.5"):
        loaded(*args, shift=shift, scale=2.0)


@on_evaluator
def test_branches_on_the_batch_size_are_kept(path):
    model = then(lambda x: (x * 2 if len(x) > 4 else x - x.mean(0)).squeeze())
    pytorch.export(model, images(6), path, batch=(1, 9))
    loaded = pytorch.load(path, "cpu")
    for count in range(1, 10):
        torch.testing.assert_close(loaded(x := images(count)), model(x))


class Sequences(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        if isinstance(self.layer, nn.TransformerEncoderLayer):
            return self.layer(x, src_key_padding_mask=(x[..., 0] > 0) & (torch.arange(5) > 0)), x.new_ones(len(x), 2)
        return self.layer(x)[0] * len(x) ** -0.5, torch.zeros_like(x)


SEQUENCE_LAYERS = {
    "GRU": lambda: nn.GRU(8, 4, batch_first=True),
    "LSTM": lambda: nn.LSTM(8, 4, batch_first=True, bidirectional=True),
    "masked attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
}


@on_evaluator
@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_models_of_sequences(path, name):
    model = Sequences(SEQUENCE_LAYERS[name]()).eval()
    pytorch.export(model, torch.randn(3, 5, 8), path, batch=(2, 7))
    loaded = pytorch.load(path, "cpu")
    for count in (2, 7):
        torch.testing.assert_close(loaded(x := torch.randn(count, 5, 8)), model(x))


@on_evaluator
def test_it_is_copied_pickled_and_compiled_like_any_module(path):
    model, x = resnet(), images(3)
    pytorch.export(model, x, path)
    loaded = pytorch.load(path, "cpu")
    outer = torch.compile(nn.Sequential(loaded), backend="eager")
    for other in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), outer):
        torch.testing.assert_close(other(x), model(x))


@on_evaluator
def test_threads_share_a_model(path):
    model, batches = resnet(), [images(1 + index % 7) for index in range(28)]
    pytorch.export(model, batches[0], path, batch=(1, 7))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(pytorch.load(path, "cpu"), batches)), list(map(model, batches)))


@on_evaluator
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (images(9), "the batch size is 9, and the bundle covers 2 to 8"),
        (images(1), "the batch size is 1, and the bundle covers 2 to 8"),
        (images(0), "the batch size is 0"),
        (images(4)[..., 1:], r"shape \[4, 3, 8, 7\], expected .* \[4, 3, 8, 8\]"),
        (images(4).half(), "is torch.float16 .* expected torch.float32"),
        (images(4, device="meta"), "is on meta, expected cpu"),
        (torch.tensor(1.0), r"shape \[\], expected"),
    ],
)
def test_calls_that_it_was_not_made_for(path, x, message):
    pytorch.export(then(torch.relu), images(4), path, batch=(2, 8))
    with pytest.raises(fe.BadParamError, match=message):
        pytorch.load(path, "cpu")(x)


@on_evaluator
def test_without_a_range_it_takes_the_examples_size(path):
    model = then(lambda x: x.flip(0).softmax(0))
    pytorch.export(model, x := images(3), path)
    torch.testing.assert_close(pytorch.load(path, "cpu")(x), model(x))
    with pytest.raises(fe.BadParamError, match="covers 3 to 3"):
        pytorch.load(path, "cpu")(images(4))
    with pytest.raises(fe.NotSupportedError, match=r"cannot hold a range of batch sizes, since .*flip.*softmax"):
        pytorch.export(model, x, path, batch=(2, 8), overwrite=True)
    assert pytorch.load(path, "cpu").batch_sizes == range(3, 4)


@torch.library.custom_op("bundle_tests::first", mutates_args=())
def first(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("bundle_tests::second", mutates_args=())
def second(x: torch.Tensor) -> torch.Tensor:
    return x + 2


first.register_fake(torch.empty_like)
second.register_fake(torch.empty_like)


@on_evaluator
def test_all_operators_that_it_cannot_hold_are_named_at_once(path):
    model = nn.Sequential(then(first), Function(lambda m, x: second(F.relu(x))))
    with pytest.raises(fe.NotSupportedError, match=r"cannot hold .*bundle_tests\.first.* in 0, .*second.* in 1"):
        pytorch.export(model, images(2), path)
    assert not path.exists()


@on_evaluator
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch": (8, 2)}, fe.BadParamError, "the lowest size and the highest"),
        ({"batch": (0, 2)}, fe.BadParamError, "batch"),
        ({"batch": 8}, fe.BadParamError, "batch"),
        ({"target": "v100"}, fe.BadParamError, "expected one of a100"),
        ({"target": "h100", "tune": True}, fe.NotSupportedError, "tuning needs a device"),
        ({"args": ()}, fe.BadParamError, "do not fit the model's forward"),
        ({"args": torch.zeros(2, 4, 8, 8)}, fe.BadParamError, "cannot take the inputs"),
        ({"model": torch.jit.trace(nn.ReLU(), images(2))}, fe.NotSupportedError, "TorchScript"),
        ({"model": len}, fe.BadParamError, "expected a torch.nn.Module"),
        ({"model": then(lambda x: x if x.sum() > 0 else -x)}, fe.NotSupportedError, "can trace as one graph"),
    ],
)
def test_bad_exports(path, options, error, message):
    with pytest.raises(error, match=message):
        pytorch.export(**{"model": then(torch.relu), "args": images(2), "path": path} | options)


@on_evaluator
def test_the_command_takes_a_torch_export_file(path, tmp_path, capsys):
    model, x, exported = resnet(), images(5), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), exported)
    command = ["compile", str(exported), "-o", str(path), "--device", "cpu", "--batch", "1,6"]
    assert cli.main(command) == 0
    for count in (1, 2, 6):
        torch.testing.assert_close(pytorch.load(path, "cpu")(x := images(count)), model(x))
    assert cli.main(command) == 1
    assert "pass --force" in capsys.readouterr().err
    torch.export.save(torch.export.export(model, (x,)), exported)
    assert cli.main([*command, "--force"]) == 1
    assert "cannot take the inputs" in capsys.readouterr().err
    exported.write_bytes(exported.read_bytes()[100:])
    assert cli.main([*command, "--force"]) == 1
    assert "model.pt2" in capsys.readouterr().err


def test_the_command_takes_a_graph_or_a_plan(handle, path, tmp_path):
    graph = small_graph(handle)
    for source in (graph, graph.plan(reject=lambda config: config.engine_names != ("direct",))):
        (tmp_path / "in.json").write_text(source.json_representation)
        assert cli.main(["compile", str(tmp_path / "in.json"), "-o", str(path), "--force"]) == 0
        assert_right(plan := fe.load_plan(path))
    assert plan.engine_config.engine_names == ("direct",)
