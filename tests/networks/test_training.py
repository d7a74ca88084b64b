"""Training through `torch.compile`, against eager torch."""

import copy
import subprocess
import sys
from pathlib import Path

import backend_checks
import data_parallel
import pytest
import small_models
import torch
import torch.nn.functional as F
from backend_checks import compiled, groups_of, operators
from small_models import Function, on_evaluator, relative_error, unit
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import tridnn.frontend as fe
from tridnn.frontend import pytorch
from tridnn.frontend.pytorch import partition, releases, runner

MODELS = ["resnet", "mobilenet", "convnext", "unet", "detector", "densenet", "transformer"]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def training(name):
    model = getattr(small_models, name)().train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def step(run, model, x, autocast=None):
    """The result, and the gradients of x and of the parameters for a loss that is the same for every caller."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = run(x)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *(w for w in model.parameters() if w.requires_grad)], dy)]


def check(model, *inputs):
    """Compares values, strides and buffers with eager torch's in float64, over a step for each input."""
    ours, theirs = copy.deepcopy(model).double(), copy.deepcopy(model).double()
    run = compiled(ours)
    for x in inputs:
        torch.testing.assert_close(step(run, ours, x.double()), step(theirs, theirs, x.double()), check_stride=True)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    return pytorch.training_report(run, x.double().requires_grad_())


@on_evaluator
@pytest.mark.parametrize("name", MODELS)
def test_each_pass_is_one_plan_with_eagers_results(name):
    report = check(training(name), *torch.randn(2, 3, 3, 8, 8))
    assert (operators(report.left), len(report.plans), len(report.backward.plans)) == ([], 2, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["resnet", "convnext", "transformer"])
def test_under_autocast_the_kernels_are_as_exact_as_eager_and_repeat_their_bits(handle, name, dtype):
    model, x = training(name).to(handle.device), torch.randn(4, 3, 8, 8, device=handle.device)
    exact_model = copy.deepcopy(model).double()
    exact, eager = step(exact_model, exact_model, x.double()), step(model, model, x, dtype)
    run = compiled(model)
    found = step(run, model, x, dtype)
    assert [y.dtype for y in found] == [y.dtype for y in eager]
    ours, theirs = (torch.tensor(list(map(relative_error, results, exact))).norm() for results in (found, eager))
    assert ours <= 2 * theirs
    assert all(map(torch.equal, found, step(run, model, x, dtype)))


@pytest.fixture
def memory_of_nans():
    """torch fills each new tensor with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("memory_of_nans")
def test_overhanging_windows_chunks_and_strided_convolutions(any_handle):
    def function(line, rows, modulation, x, w):
        a, b, c, d = modulation.chunk(4)
        normed = F.layer_norm(F.layer_norm(rows, (3,)) * a + b, (3,)) * c + d
        pooled = F.avg_pool1d(line, 3, 2, ceil_mode=True)
        return pooled.sum() + normed.square().sum() + F.conv2d(x, w, stride=2, padding=2).square().sum()

    shapes = [(1, 1, 6), (2, 3), (12,), (1, 3, 4, 4), (3, 3, 3, 3)]
    inputs = [torch.randn(shape, device=any_handle.device).double().requires_grad_() for shape in shapes]
    found, expected = (torch.autograd.grad(run(*inputs), inputs) for run in (compiled(function), function))
    torch.testing.assert_close(found, expected, check_stride=True)
    assert found[0][0, 0, -1] == 1 / 2
    assert not pytorch.training_report(compiled(function), *inputs).left


@on_evaluator
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_an_interpolation_is_one_operator_in_each_pass(mode):
    report = check(Function(lambda m, x: F.interpolate(x, scale_factor=1.7, mode=mode)), torch.randn(2, 3, 5, 4))
    assert ["upsample" in name for name in operators(report.taken)] == [True, True]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.adaptive_max_pool2d(x, 1) + F.adaptive_max_pool2d(x, (2, 3)), (2, 3, 4, 6)),
        (lambda x: F.adaptive_max_pool3d(x, (1, 2, 1)), (2, 3, 2, 4, 3)),
        (lambda x: F.pad(x, (2, -1, 0, 1, 1, 1), "reflect"), (2, 1, 2, 3, 4)),
        (lambda x: F.pad(x, (3, 0, -1, 2, 1, 1), "replicate"), (2, 1, 1, 3, 4)),
        (lambda x: (x.floor() + x * 0).amax(1), (3, 9)),
    ],
    ids=["adaptive", "adaptive 3-D", "reflect", "replicate", "ties"],
)
def test_gradients_that_no_opinfo_sample_reaches(any_handle, function, shape):
    assert not check(Function(lambda m, x: function(x)), torch.randn(shape, device=any_handle.device)).left


@on_evaluator
def test_a_symbolic_size_is_rounded_as_in_eager():
    model = Function(lambda m, x: F.interpolate(x, scale_factor=0.12, mode="linear"))
    check(model, torch.randn(2, 2, 100), torch.randn(2, 2, 200))


@on_evaluator
def test_a_backward_pass_frees_activations_on_the_way(monkeypatch):
    monkeypatch.setattr(releases, "_FEWEST_BYTES", 0)
    for name in ("resnet", "mobilenet", "unet", "transformer"):
        assert len(check(training(name), torch.randn(3, 3, 8, 8)).backward.plans) > 1

    def keep(x):
        saved.append(StorageWeakRef(x.untyped_storage()))
        return x.detach()

    def counting(ready, *arguments):
        freed.append(sum(memory.expired() for memory in saved))
        return run(ready, *arguments)

    saved, freed, run = [], [], runner._Ready.run
    model = nn.Sequential(*(unit(4, 4, 3) for _ in range(8)))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss = compiled(lambda x: model(x).sum())(torch.randn(2, 4, 6, 6))
    monkeypatch.setattr(runner._Ready, "run", counting)
    loss.backward()
    assert len(freed) > 2
    assert freed == sorted(set(freed))


@on_evaluator
def test_nothing_is_stored_in_float32_only_because_autocast_widens_it():
    def forward(m, x):
        y = m.first(x)
        y = torch.cat([F.interpolate(F.max_pool2d(y, 2).float(), scale_factor=2.0, mode="bilinear"), y], 1)
        return F.layer_norm(m.second(y).permute(0, 2, 3, 1).float(), (8,)).bfloat16()

    model = Function(forward, first=nn.Conv2d(8, 8, 1), second=nn.Conv2d(16, 8, 1))
    x = torch.randn(4, 8, 16, 16).bfloat16().contiguous(memory_format=torch.channels_last)
    ours = compiled(model)
    pairs = zip(step(ours, model, x, torch.bfloat16), step(model, model, x, torch.bfloat16), strict=True)
    assert all(relative_error(*pair) < 2**-6 for pair in pairs)
    with torch.autocast("cpu", torch.bfloat16):
        report = pytorch.training_report(ours, x.requires_grad_())
    images = [y for group in groups_of(report) for y in group.stored if y.packed_element_count >= x.numel() // 4]
    assert {y.data_type for y in images} == {fe.DataType.BFLOAT16, fe.DataType.INT8}


@on_evaluator
def test_a_smaller_last_batch_and_other_image_sizes():
    check(training("unet"), *(torch.randn(batch, 3, size, size) for batch, size in ((4, 8), (3, 8), (1, 8), (2, 12))))
    check(training("transformer"), *(torch.randn(batch, 3, 8, 8) for batch in (4, 3, 2)))


@on_evaluator
def test_a_frozen_backbone_under_a_trainable_head():
    model = training("resnet").double()
    model[:-1].requires_grad_(False).eval()
    ours, x = compiled(model), torch.randn(2, 3, 8, 8).double()
    found, expected = (torch.autograd.grad(run(x).square().sum(), model[-1].parameters()) for run in (ours, model))
    torch.testing.assert_close(found, expected)
    report = pytorch.training_report(ours, x)
    assert not report.left
    assert "convolution_backward" not in operators(report.taken)


@on_evaluator
def test_frozen_statistics_and_switching_between_train_and_eval():
    model, x = training("resnet").double(), torch.randn(3, 3, 8, 8).double()
    ours, theirs = compiled(model), copy.deepcopy(model)
    for is_training in (True, False, True):
        for each in (model, theirs):
            each.train(is_training)
        torch.testing.assert_close(step(ours, model, x), step(theirs, theirs, x))
        with torch.no_grad():
            torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(model.state_dict(), theirs.state_dict())
    assert not pytorch.training_report(ours.eval(), x).left


@on_evaluator
def test_shared_weights_accumulation_and_an_optimizer():
    block = unit(4, 4, 3)
    model = nn.Sequential(block, block, nn.Conv2d(4, 2, 1)).double()
    theirs, batches = copy.deepcopy(model), torch.randn(2, 2, 3, 4, 6, 6).double()
    for run in (compiled(model), theirs):
        optimizer = torch.optim.SGD(run.parameters(), lr=0.1, momentum=0.9)
        for parts in batches:
            optimizer.zero_grad()
            for x in parts:
                run(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), theirs.state_dict())


def test_a_grad_scaler_skips_the_step_that_overflows(any_handle):
    model = nn.Sequential(unit(3, 8, 3), small_models.head(8)[:2], nn.Linear(8, 3)).to(any_handle.device)
    ours, x = compiled(model), torch.randn(4, 3, 6, 6, device=any_handle.device)
    optimizer, changed = torch.optim.SGD(model.parameters(), lr=0.1), []
    scaler = torch.amp.GradScaler(x.device.type, init_scale=2.0**30, backoff_factor=2.0**-25)
    for _ in range(2):
        before = model[0][0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            loss = F.cross_entropy(ours(x), torch.tensor([0, 1, 2, 0], device=x.device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(before, model[0][0].weight))
    assert changed == [False, True]


@on_evaluator
def test_a_checkpoint_is_computed_again_in_the_backward_plan():
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3), nn.Tanh())
    model = Function(lambda m, x: checkpoint(m.body, x, use_reentrant=False).sum(1), body=body)
    report = check(model, torch.randn(2, 3, 8, 8))
    assert not report.left
    assert operators(report.backward.taken).count("convolution") == 2


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("dropout", [F.dropout, F.dropout2d, lambda x, p: torch.native_dropout(x, p, True)[0]])
def test_dropout_passes_gradients_where_it_kept_values(any_handle, dropout, is_checkpointed):
    def twice(x):
        return dropout(x, 0.25), dropout(x, 0.25)

    x = torch.ones(20, 100, 2, 2, device=any_handle.device, requires_grad=True)
    ours = compiled((lambda x: checkpoint(twice, x, use_reentrant=False)) if is_checkpointed else twice)
    torch.manual_seed(1)
    y, other = ours(x)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(y, other)
    assert not torch.equal(y, ours(x)[0])
    torch.manual_seed(1)
    assert torch.equal(y, ours(x)[0])
    assert not pytorch.training_report(ours, x).left


CLASSES, WEIGHTS = torch.tensor([2, 0, -100, 4]), torch.rand(5).double()
LOSSES = {
    "cross entropy": lambda y: F.cross_entropy(y, CLASSES),
    "weighted": lambda y: F.cross_entropy(y, CLASSES, WEIGHTS),
    "for each pixel": lambda y: F.cross_entropy(y.view(2, 5, 2, 1), CLASSES.view(2, 2, 1), WEIGHTS, reduction="none"),
    "soft targets": lambda y: F.cross_entropy(y, y.detach().roll(1, 0).softmax(1), label_smoothing=0.1),
    "squares": lambda y: F.mse_loss(y, y.detach().sin()),
    "distances": lambda y: F.l1_loss(y, y.detach().sin()) + F.smooth_l1_loss(y, y.detach().cos()),
    "binary": lambda y: F.binary_cross_entropy_with_logits(y, y.detach().cos().abs()),
}


@on_evaluator
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    assert not check(Function(lambda m, x: LOSSES[name](m.layer(x)), layer=nn.Linear(3, 5)), torch.randn(4, 3)).left


@on_evaluator
def test_a_target_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="a target is out of range for 3 classes"):
        compiled(F.cross_entropy)(torch.randn(2, 3, requires_grad=True), torch.tensor([0, 3]))


@on_evaluator
def test_tridnns_own_operators_join_the_plans():
    def forward(m, x):
        y = pytorch.conv(x, m.conv.weight, m.conv.bias, padding="same", activation="gelu")
        y = pytorch.conv_transpose(y, m.conv.weight, 2, bias=m.conv.bias)
        return pytorch.softmax(pytorch.attention(y, y, y, is_causal=True), 1)

    assert not check(Function(forward, conv=nn.Conv2d(4, 4, (2, 3))), torch.randn(2, 4, 5, 5)).left


@on_evaluator
def test_operators_that_torch_runs_take_what_a_plan_saved():
    def forward(m, x):
        y, indices = F.max_pool2d(F.glu(m.first(x), 1), 2, return_indices=True)
        return m.second(y).as_strided((2, 3), (5, 2)).sum() + (y * indices).sum()

    report = check(Function(forward, first=unit(3, 8, 3), second=unit(4, 4, 3)), torch.randn(2, 3, 8, 8))
    assert {"glu", "glu_backward", "max_pool2d_with_indices_backward"} <= set(operators(report.left))


@on_evaluator
def test_torch_runs_the_joint_graphs_own_operators_where_no_plan_can(monkeypatch):
    monkeypatch.setattr(partition, "refusal", lambda node: "nothing is taken")
    model = nn.Sequential(unit(3, 4, 3), nn.MaxPool2d((3, 2), 2, 1, (1, 2), ceil_mode=True), nn.Conv2d(4, 2, 1))
    left = operators(check(model, torch.randn(2, 3, 8, 9)).left)
    assert {"normalized", "max_pool_with_positions", "max_pool_backward"} <= set(left)
    x = torch.ones(4000, requires_grad=True)
    y = compiled(lambda x: F.dropout(x, 0.25))(x)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@on_evaluator
def test_an_input_is_written_only_after_its_old_values_are_read():
    def function(x, state):
        old = F.glu(F.glu(x * 2).sin().repeat(2)) * state
        state.add_(1)
        return old * 3

    x, state = torch.randn(4), torch.ones(2)
    torch.testing.assert_close(compiled(function)(x, state), function(x, torch.ones(2)))
    assert state.tolist() == [2, 2]


@on_evaluator
def test_a_second_gradient_gets_torchs_error():
    x = torch.randn(3, requires_grad=True)
    (dx,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dx.sum().backward()


@on_evaluator
def test_a_batch_norms_sums_are_taken_in_the_epilogues():
    model = nn.Sequential(unit(8, 8, 3), unit(8, 8, 3), nn.Conv2d(8, 8, 1))
    with torch.autocast("cpu", torch.bfloat16):
        report = pytorch.training_report(compiled(model), torch.randn(4, 8, 32, 32))
    sums = [(group.anchor.label, len(group.reductions)) for group in groups_of(report) if group.anchor]
    assert [pair for pair in sums if pair[1]] == [("fprop", 2), ("fprop", 2), ("dgrad", 2), ("dgrad", 2)]


@on_evaluator
def test_a_bias_gradient_that_is_summed_in_float32_is_still_tridnns():
    """As CUDA's autocast asks for it."""
    x = torch.randn(2000, 8).bfloat16()
    assert not backend_checks.check(lambda x: x.sum(0, dtype=torch.float32), x).left


@on_evaluator
def test_a_global_poolings_gradient_stays_channels_last():
    model = nn.Sequential(unit(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    backward = pytorch.training_report(compiled(model), torch.randn(4, 8, 20, 20)).backward
    images = [y for group in groups_of(backward) for y in group.stored if y.shape == (4, 8, 20, 20)]
    assert [y.stride[1] for y in images] == [1]


@on_evaluator
def test_the_report_leaves_the_gradients_alone_and_needs_some():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GLU()), torch.randn(2, 4)
    lines = str(pytorch.training_report(compiled(model), x)).splitlines()
    assert lines[1].startswith("Of those, the backward pass had ")
    assert [line.split()[5] for line in lines[2:]] == ["glu", "glu_backward"]
    assert model[0].weight.grad is None
    with pytest.raises(fe.BadParamError, match="no result of the call needs a gradient"):
        pytorch.training_report(compiled(model.requires_grad_(False)), x)


def test_two_processes_train_as_one_does_on_both_batches(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, Path(__file__).with_name("data_parallel.py"), tmp_path]
    processes = [subprocess.Popen([*command, str(rank)], stderr=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        for process in processes:
            _, errors = process.communicate(timeout=600)
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()
    model = data_parallel.new_model()
    last = model.layers[-1]
    last.forward = lambda x: F.conv2d(x, last.weight, last.bias).relu().log_softmax(1)
    expected = data_parallel.train(model, data_parallel.batches().flatten(1, 2))
    for rank in range(2):
        for name, (weights, taken, left) in torch.load(tmp_path / f"{rank}.pt").items():
            torch.testing.assert_close(weights, expected)
            assert (taken.count("convolution_backward"), left) == (0 if name == "eager" else 4, 0), name


@pytest.mark.gpu
def test_a_step_is_captured_in_a_cuda_graph(handle):
    model, x = training("resnet").to(handle.device), torch.randn(4, 3, 8, 8, device=handle.device)
    ours, stream, graph = compiled(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, model, x)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(ours, model, x)
    x.normal_()
    graph.replay()
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        called = step(ours, model, x)
    torch.cuda.synchronize()
    assert all(map(torch.equal, replayed, called))
