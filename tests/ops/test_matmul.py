"""Matrix products, FP8 and reshaping."""

import pytest
import torch
from support.graphs import check, check_short, graph_of, operation, random, reference_conv, tensor

import tridnn.frontend as fe

E4M3, E5M2, HALF = torch.float8_e4m3fn, torch.float8_e5m2, torch.float16


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ([70, 33], [33, 45]),
        ([3, 17, 130], [1, 130, 9]),
        ([2, 1, 5, 16], [1, 3, 16, 1]),
        ([1, 1, 1], [1, 1, 1]),
        ([1, 1100, 4], [1, 4, 20]),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [HALF, torch.int8], ids=str)
def test_shapes(any_handle, a_shape, b_shape, dtype):
    a, b = random(a_shape, dtype), random(b_shape, dtype)
    check_short(any_handle, lambda a, b: [(a @ b).output()], (a, b), [a.double() @ b.double()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8], ids=str)
def test_types_with_transposing_strides(any_handle, dtype):
    left, right = random([2, 20, 40], dtype), random([2, 40, 24], dtype)
    a, b = tensor("a", left.shape, dtype, "nhwc"), tensor("b", right.shape, dtype, "chwn")
    c = tensor("c", [2, 20, 24], torch.float32 if dtype == torch.int8 else dtype, "nhwc_odd")
    compute_type = {torch.int8: torch.int32, torch.float64: dtype}.get(dtype, torch.float32)
    desc = fe.MatMulDescBuilder().set_compute_type(compute_type).build()
    op = operation("MATMUL", matmul_desc=desc, a_mat_desc=a, b_mat_desc=b, c_mat_desc=c)
    check(graph_of(any_handle, op), {a: left, b: right}, {c: left.double() @ right.double()})


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 1], [1, 2], [0, 2], [0, 1, 2]], ids=str)
def test_reductions_in_the_epilogue(handle, axes):
    a, b = random([3, 70, 16], torch.int8), random([3, 16, 40], torch.int8)
    exact = a.double() @ b.double()
    plans = check_short(
        handle,
        lambda a, b: [(c := a @ b).sum(axes).output(), c.max(axes).output()],
        (a, b),
        [exact.sum(axes), exact.amax(axes)],
    )
    for plan in plans:
        copies_b = plan.engine_config.engine_names == ("hopper_conv",)  # wgmma transposes no 8-bit operand
        assert len(plan.launches) == 2 + copies_b


def test_prologues_are_masked_again(handle):
    """sigmoid(0) is not 0, and K is not a multiple of the tile."""
    a, b = random([19, 21], torch.float64), random([21, 23], torch.float64)
    (plan, *_) = check_short(handle, lambda a, b: [(a.sigmoid() @ b.exp()).output()], (a, b), [a.sigmoid() @ b.exp()])
    assert len(plan.launches) == 1


@pytest.mark.parametrize(("a_type", "b_type", "y_type"), [(E4M3, E4M3, E4M3), (E5M2, E4M3, E5M2)], ids=str)
@pytest.mark.parametrize("kind", ["conv", "matmul"])
def test_fp8_with_scales_and_amax(any_handle, kind, a_type, b_type, y_type):
    shapes = ([2, 32, 6, 6], [32, 32, 3, 3]) if kind == "conv" else ([1, 40, 64], [1, 64, 48])
    a, b = (torch.randint(-7, 8, shape).to(dtype) for shape, dtype in zip(shapes, (a_type, b_type), strict=True))
    scales = [torch.tensor(value) for value in (0.5, 0.25, 2048.0 if y_type == E5M2 else 16.0)]
    exact = (reference_conv(a, b) if kind == "conv" else a.double() @ b.double()) / 8

    def scaled(a, b, descale_a, descale_b, scale):
        real = (a.conv(b) if kind == "conv" else a @ b) * descale_a * descale_b
        return (real * scale).output(y_type).output(torch.float32), real.abs_max().output()

    largest = torch.finfo(y_type).max
    assert (exact * scales[2]).abs().max() > largest
    rounded = (exact * scales[2]).clamp(-largest, largest).to(y_type).double()
    check_short(any_handle, scaled, (a, b, *scales), [rounded, exact.abs().max()])


def test_transposes_and_reshapes_cost_no_launch(handle):
    q, k = random([2, 12, 32], HALF), random([2, 20, 32], HALF)

    def scores(q, k):
        return q.reshape([2, 12, 2, -1]).permute([0, 2, 1, 3]) @ k.reshape([2, 20, 2, 16]).permute([0, 2, 3, 1])

    check_short(handle, lambda q, k: [scores(q, k).output()], (q, k), [scores(q.double(), k.double())])
    (plan, *_) = check_short(handle, lambda q, k: [(q @ k.transpose()).output()], (q, k), [q.double() @ k.double().mT])
    assert len(plan.launches) == 1


def test_a_square_result_meets_its_own_transpose(any_handle):
    a = random([24, 24], torch.float64)
    check_short(any_handle, lambda a: [((c := a @ a) - c.transpose()).output()], [a], [a @ a - (a @ a).T])


def test_logical_reshape_ignores_strides(any_handle):
    values = random([2, 8, 3, 5], torch.int8)
    x, y = tensor("x", values.shape, torch.int8, "x4"), tensor("y", [6, 4, 10], torch.int8, "nhwc_gaps")
    op = operation("RESHAPE", x_desc=x, y_desc=y, reshape_mode=fe.ReshapeMode.LOGICAL)
    check(graph_of(any_handle, op), {x: values}, {y: values.reshape(y.dim)})
    with pytest.raises(fe.BadParamError, match="y is no view of x"):
        operation("RESHAPE", x_desc=x, y_desc=y)


def weight_gradient(dy, x):
    return [(dy.permute([1, 0]) @ x).output(torch.float32)]


def test_a_linear_layers_weight_gradient(handle):
    dy, x = (torch.randint(-2, 3, [1500, width]).half() for width in (72, 40))
    check_short(handle, weight_gradient, (dy, x), [dy.double().T @ x.double()])


def test_a_long_weight_gradient_fills_an_h100_and_copies_nothing():
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    weight_gradient(*(g.input([50432, 768], torch.bfloat16) for _ in range(2)))
    plan = g.build().plan()
    assert plan.engine_config.engine_names == ("transposed_matmul",)
    main, _ = plan.launches
    assert main.programs > 120
    assert plan.workspace_size < 32 << 20
