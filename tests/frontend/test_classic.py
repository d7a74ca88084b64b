"""The classic calls against float64 torch."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_matches, random, reference_conv
from support.searching import make_the_last_fastest, on_the_evaluator, sabotage

import tridnn.frontend as fe
from tridnn import layouts
from tridnn.frontend import classic
from tridnn.frontend.classic import call
from tridnn.ops.convolution.operations import ConvolutionForward
from tridnn.ops.registry import ENGINES, EVALUATOR

ALGO = fe.ConvolutionFwdAlgo
GEOMETRIES = {
    "plain": ([2, 4, 6, 5], [6, 4, 3, 2], {}),
    "strided groups": ([2, 4, 7, 9], [6, 2, 3, 3], {"stride": 2, "padding": (1, 2), "groups": 2}),
    "1-D dilated": ([2, 3, 11], [4, 3, 3], {"dilation": [2], "padding": 1}),
    "3-D": ([1, 2, 4, 4, 4], [3, 2, 2, 3, 1], {"padding": 1}),
}


@pytest.fixture(autouse=True)
def exact_products(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on(handle, *shapes, dtype=torch.float32):
    return [random(shape, dtype).to(handle.device) for shape in shapes]


def eighths(handle, *shapes):
    """Winograd's transforms hardly round these."""
    return [(torch.randint(-8, 9, shape) / 8).to(handle.device) for shape in shapes]


@on_the_evaluator
@pytest.mark.parametrize(("x_shape", "w_shape", "geometry"), GEOMETRIES.values(), ids=GEOMETRIES)
def test_geometries(any_handle, x_shape, w_shape, geometry):
    x, w = on(any_handle, x_shape, w_shape)
    leaves = [t.double().requires_grad_() for t in (x, w)]
    exact = getattr(F, f"conv{x.ndim - 2}d")(*leaves, **geometry)
    dy = torch.randn(exact.shape)
    dx, dw = torch.autograd.grad(exact, leaves, dy.double())
    assert classic.convolution_forward_output_dim(x.shape, w.shape, **geometry) == exact.shape
    assert_matches(classic.convolution_forward(x, w, **geometry), exact.detach())
    assert_matches(classic.convolution_backward_data(dy, w, **geometry), dx)
    assert_matches(classic.convolution_backward_filter(x, dy, w.shape, **geometry), dw)


def test_alpha_and_beta_blend_into_the_output(any_handle):
    x, w, dy = on(any_handle, [1, 4, 5, 5], [4, 4, 2, 2], [1, 4, 4, 4])
    leaves = [t.cpu().double().requires_grad_() for t in (x, w)]
    y = F.conv2d(leaves[0], leaves[1].flip(2, 3))
    dx, dw = torch.autograd.grad(y, leaves, dy.cpu().double())
    for function, inputs, exact in [
        (classic.convolution_forward, (x, w), y.detach()),
        (classic.convolution_backward_data, (dy, w), dx),
        (classic.convolution_backward_filter, (x, dy), dw),
    ]:
        (out,) = on(any_handle, exact.shape)
        expected = 3 * exact - 0.5 * out.cpu().double()
        assert function(*inputs, out, alpha=3, beta=-0.5, mode=fe.ConvolutionMode.CONVOLUTION) is out
        assert_matches(out.cpu(), expected)


@on_the_evaluator
def test_outputs_as_users_hold_them(any_handle):
    x, w = on(any_handle, [2, 4, 5, 5], [3, 4, 3, 3])
    exact, whole = reference_conv(x, w), torch.full((2, 5, 3, 3), torch.nan)
    classic.convolution_forward(x, torch.nn.Parameter(w), whole[:, 1:4], beta=0)
    classic.convolution_forward(x, w, whole[:, 1:4], beta=1)
    assert_matches(whole[:, 1:4], 2 * exact)
    assert whole[:, ::4].isnan().all()
    y = classic.convolution_forward(x.to(memory_format=torch.channels_last), w)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_matches(y, exact)


@on_the_evaluator
def test_one_plan_serves_every_alpha(any_handle):
    x, w = on(any_handle, [1, 2, 3, 3], [2, 2, 1, 1], dtype=torch.float64)
    for alpha in (0.1, 0.2, 0.3):
        assert_matches(classic.convolution_forward(x, w, alpha=alpha), alpha * reference_conv(x, w))
    assert len(call._plans) == 1


def test_int8x32_with_a_reordered_filter(any_handle):
    x, w = on(any_handle, [1, 32, 4, 4], [32, 32, 2, 2], dtype=torch.int8)
    images, weights = layouts.to_vect_c(x, 32), layouts.reorder_filter_int8x32(layouts.to_vect_c(w, 32))
    exact, y = reference_conv(x, w), images.new_empty(1, 1, 3, 3, 32)
    classic.convolution_forward(images, weights, y, alpha=1 / 1024, reordered=True)
    assert_matches(layouts.from_vect_c(y).cpu(), exact / 1024)
    sums = classic.convolution_forward(images, weights, reordered=True)
    assert torch.equal(layouts.from_vect_c(sums).cpu(), exact.int())


@on_the_evaluator
def test_an_empty_batch(any_handle):
    x, w, dy = on(any_handle, [0, 4, 5, 5], [3, 4, 3, 3], [0, 3, 3, 3])
    assert (
        classic.convolution_forward(x, w).shape == classic.convolution_forward_output_dim(x.shape, w.shape) == dy.shape
    )
    assert classic.convolution_backward_data(dy, w).shape == x.shape
    assert torch.equal(classic.convolution_backward_filter(x, dy), torch.zeros_like(w))
    assert torch.equal(classic.convolution_backward_filter(x, dy, w.clone(), beta=2), 2 * w)
    assert classic.softmax_forward(x, 1).shape == x.shape
    assert classic.get_convolution_forward_workspace_size(x, w) == 0


@pytest.mark.parametrize("log", [False, True])
def test_softmax(any_handle, log):
    x, dy = on(any_handle, [3, 7, 2], [3, 7, 2])
    leaf = x.cpu().double().requires_grad_()
    exact = (F.log_softmax if log else F.softmax)(leaf, 1)
    y = classic.softmax_forward(x, 1, log)
    assert_matches(y.cpu(), exact.detach())
    (dx,) = torch.autograd.grad(exact, leaf, dy.cpu().double())
    assert_matches(classic.softmax_backward(y, dy, -2, log).cpu(), dx)


def test_each_forward_engine_belongs_to_one_algorithm():
    forward = [e.name for e in ENGINES if issubclass(ConvolutionForward, e.anchors) and e is not EVALUATOR]
    assert sorted(name for algo in ALGO for name in algo.engine_names) == sorted(forward)


def test_find_lists_all_eight_and_each_runs_in_its_memory(handle, monkeypatch):
    make_the_last_fastest(monkeypatch)
    x, w = eighths(handle, [1, 2, 4, 4], [2, 2, 3, 3])
    y, exact = x.new_full((1, 2, 2, 2), 7), reference_conv(x, w)
    table = classic.find_convolution_forward_algorithm(x, w, y)
    assert (y == 7).all()
    *usable, tiling = table
    assert [row.algo for row in usable] == [algo for algo in reversed(ALGO) if algo is not ALGO.FFT_TILING]
    assert (tiling.time, tiling.status) == (-1, fe.Status.NOT_SUPPORTED)
    for row, line in zip(usable, str(table).splitlines()[1:], strict=False):
        assert line.split() == [row.algo.name, f"{row.time:.4f}", str(row.memory), "SUCCESS"]
        assert row.config.engine_names[0] in row.algo.engine_names
        assert row.memory == classic.get_convolution_forward_workspace_size(x, w, algo=row.algo)
        workspace = x.new_empty(row.memory, dtype=torch.uint8)
        assert_matches(classic.convolution_forward(x, w, algo=row.algo, workspace=workspace).cpu(), exact)
    assert str(table).endswith(f"NOT_SUPPORTED: {tiling.reason}")
    with pytest.raises(fe.NotSupportedError, match=f"FFT_TILING does not run this convolution: {tiling.reason}"):
        classic.convolution_forward(x, w, algo=ALGO.FFT_TILING)


@pytest.mark.parametrize("tune", [False, True])
def test_find_reports_limits_and_wrong_values(handle, monkeypatch, tune):
    make_the_last_fastest(monkeypatch)
    sabotage(monkeypatch, lambda choice: choice.engine.name in ALGO.IMPLICIT_GEMM.engine_names)
    x, w = eighths(handle, [1, 1, 6, 6], [2, 1, 2, 2])
    rows = {row.algo: row for row in classic.find_convolution_forward_algorithm(x, w, tune=tune, workspace_limit=0)}
    assert [algo for algo, row in rows.items() if row.status is fe.Status.SUCCESS] == [ALGO.DIRECT]
    assert rows[ALGO.IMPLICIT_GEMM].status is fe.Status.INTERNAL_ERROR
    assert "past the limit of 0" in rows[ALGO.FFT].reason


def test_gemm_keeps_to_a_limit_by_chunks(handle):
    x, w = torch.empty(8, 64, 56, 56, device=handle.device), torch.empty(64, 64, 3, 3, device=handle.device)
    sizes = [
        classic.get_convolution_forward_workspace_size(x, w, algo=ALGO.GEMM, workspace_limit=limit)
        for limit in (None, 12 << 20)
    ]
    assert sizes[0] > 12 << 20 >= sizes[1]


def test_a_small_workspace_gets_a_config_that_fits(handle):
    x, w = on(handle, [1, 16, 16, 16], [4, 16, 3, 3])
    size = classic.get_convolution_forward_workspace_size(x, w, algo=ALGO.GEMM)
    y = classic.convolution_forward(x, w, algo=ALGO.GEMM, workspace=x.new_empty(size - 1, dtype=torch.uint8))
    assert_matches(y.cpu(), reference_conv(x, w))


def test_a_workspace_that_nothing_fits_is_refused(handle):
    x, w = on(handle, [1, 2, 4, 4], [2, 2, 3, 3])
    with pytest.raises(fe.NotSupportedError, match=r"GEMM does not .* workspace of \d+ bytes, past the limit of 16"):
        classic.convolution_forward(x, w, algo=ALGO.GEMM, workspace=x.new_empty(4))


@on_the_evaluator
def test_the_evaluator_poses_as_no_algorithm(any_handle):
    table = classic.find_convolution_forward_algorithm(*on(any_handle, [1, 2, 4, 4], [2, 2, 3, 3]))
    assert [row.algo for row in table] == list(ALGO)
    assert all("need a CUDA device" in row.reason for row in table)


X, W, DY = torch.ones(1, 4, 6, 6), torch.ones(2, 4, 3, 3), torch.ones(1, 2, 2, 2)
REFUSALS = {
    "no option 'strides'": lambda: classic.convolution_forward(X, W, strides=2),
    "stride is True": lambda: classic.convolution_forward(X, W, stride=True),
    "padding is 1.0": lambda: classic.convolution_forward(X, W, padding=1.0),
    "groups is 2, expected 1": lambda: classic.convolution_forward(X, W, groups=2),
    "algo is 'FFT'": lambda: classic.convolution_forward(X, W, algo="FFT"),
    "mode is 'flip'": lambda: classic.convolution_forward(X, W, mode="flip"),
    "workspace_limit is 1.5": lambda: classic.convolution_forward(X, W, workspace_limit=1.5),
    "alpha is None": lambda: classic.convolution_forward(X, W, alpha=None),
    "without y there are no earlier contents": lambda: classic.convolution_forward(X, W, beta=1),
    r"expected \[1, 2, 4, 4\]": lambda: classic.convolution_forward(X, W, DY),
    "w is a list": lambda: classic.convolution_forward(X, W.tolist()),
    "x is sparse": lambda: classic.convolution_forward(X.to_sparse(), W),
    "w is on meta": lambda: classic.convolution_forward(X, W.to("meta")),
    "several filter sizes": lambda: classic.convolution_backward_filter(X, DY, stride=2),
    "give that shape": lambda: classic.convolution_backward_data(DY, W, padding="same"),
    "expected one rank": lambda: classic.convolution_backward_data(DY[0], W),
    r"expected \[1, 2, 4, 4": lambda: classic.convolution_backward_data(DY, W, X.shape),
    "the axis is 4": lambda: classic.softmax_forward(X, 4),
    "expected y's": lambda: classic.softmax_backward(X, W),
}


@on_the_evaluator
@pytest.mark.parametrize(("message", "attempt"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusals(any_handle, message, attempt):
    with pytest.raises(fe.BadParamError, match=message):
        attempt()
