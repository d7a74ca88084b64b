"""Views, padding, resampling, masks and look-ups under `torch.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, compiled, on_activations, operators
from small_models import densenet, detector, on_evaluator, relative_error, unet
from torch import nn

from tridnn.frontend import pytorch

pytestmark = pytest.mark.usefixtures("inference")


def image(*shape):
    return torch.randn(shape or (2, 4, 5, 6), dtype=torch.float64)


@on_evaluator
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("network", "groups"), [(unet, 6), (detector, 8), (densenet, 7)])
def test_a_network_that_joins_tensors_is_one_plan_without_copies(network, groups, frozen):
    model, x = network().half(), torch.randn(2, 3, 8, 12).half()
    ours = compiled(model, options={"frozen": frozen})
    assert relative_error(ours(x), copy.deepcopy(model).double()(x.double())) < 2e-3
    report = pytorch.report(ours, x)
    assert (report.left, len(report.plans)) == ([], 1)
    assert "  copies " not in report.plans[0].explain()
    assert len(on_activations(report)) == groups


@pytest.mark.parametrize("network", [unet, detector, densenet])
def test_the_kernels_run_a_network_that_joins_tensors(handle, network):
    model, x = network().to(handle.device).half(), torch.randn(1, 3, 4, 4).to(handle.device).half()
    assert relative_error(compiled(model)(x), copy.deepcopy(model).double()(x.double())) < 3e-3


@on_evaluator
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_views(layout):
    def function(x):
        y = x.relu()
        views = [
            *(y[:, 1:3], y[..., ::2], y[:, :, -3:100], y[1], y[:, -1, None], y[0, 1, 2, 3], y.narrow(2, 1, 2)),
            *(*y.unbind(0), *y.chunk(3, 3), y[:, :1].expand(-1, 3, -1, -1), y.mT[..., 1:].flatten(1)),
            *(torch.stack([x, y], -1), torch.cat([y, x.float(), y], 2), y.roll((1, -7), (1, 3)), y.roll(5)),
            *(y.flip(1, 3), y.repeat(2, 1, 1, 2, 1), F.pixel_shuffle(y, 2), F.pixel_unshuffle(y[:, :, 1:], 2)),
        ]
        return [view * 2 for view in views]

    ours, x = compiled(function), image().contiguous(memory_format=layout)
    torch.testing.assert_close(ours(x), function(x))
    assert not pytorch.report(ours, x).left


@on_evaluator
def test_inputs_that_are_views():
    def function(row, window, shifted):
        return row + 1, torch.cat([row, window]).sum(1), row.mT @ shifted, (window * shifted).reshape(-1) - 1

    ours, inputs = compiled(function), (image(4).expand(3, 4), image(6).unfold(0, 4, 1), image(13)[1:].view(3, 4))
    torch.testing.assert_close(ours(*inputs), function(*inputs))
    assert not pytorch.report(ours, *inputs).left


@on_evaluator
def test_results_share_memory_only_as_in_torch():
    def function(x):
        y = x + 1
        return y, y[:, 1], y.roll(0, 0), torch.cat([y]), F.pad(y, (0, 0)), y.clone(), x.repeat(1, 1), x[1:]

    results = []
    for run in (function, compiled(function)):
        outputs = run(x := torch.arange(6.0).view(2, 3))
        results.append([x, *(y.add_(10**power) for power, y in enumerate(outputs))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_evaluator
def test_assignments_to_slices():
    def function(x, patch):
        y = x.sin()
        y[:, 1:3] = patch
        y[0] *= 2
        y[..., -1] = y[..., 0].float()
        y[:, :, :2] += 1
        return y

    assert not check(function, image(), image(5, 1)).left


@on_evaluator
def test_an_assignment_with_a_step_is_left_to_torch():
    def function(x):
        y = x.sin()
        y[:, ::2] = x[:, 1::2]
        return y + 1

    assert operators(check(function, image()).left) == ["slice_scatter"]


@on_evaluator
def test_a_split_that_is_joined_in_another_order():
    def function(x):
        a, b, c = x.relu().split([2, 2, 3], 1)
        return torch.cat([b, a, c], 1), torch.cat([c, b, a], 1), torch.cat([a, b, c], 1), torch.cat([a, a, c], 1)

    assert not check(function, image(2, 7, 3)).left


@on_evaluator
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    def function(x, w):
        padded = F.pad(x, (1, 2, 3, 0), mode)
        return padded, F.conv2d(padded, w), F.pad(x[0], (2, 1), mode), F.pad(x[None], (1, 0, 2, 2, 0, 3), mode)

    assert not check(function, image(), image(3, 4, 3, 3)).left


@on_evaluator
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_crops(mode):
    check(lambda x: (F.pad(x + 1, (-1, 2, 1, -2), mode), F.pad(x, (-3, 2, 0, 0), mode) * 2), image())


MODES = [(mode, axes) for mode in ("nearest", "nearest-exact", "area") for axes in (1, 2, 3)]
MODES += [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


@on_evaluator
@pytest.mark.parametrize(("mode", "axes"), MODES)
def test_interpolation(mode, axes):
    sizes = [{"size": 7}, {"size": (3, 9, 4)[:axes]}, {"scale_factor": 1.7, "recompute_scale_factor": True}]
    sizes += [{"scale_factor": factor} for factor in (2, 0.6, 1, (1.3, 1, 2.6)[:axes])]
    corners = [None] if mode in ("nearest", "nearest-exact", "area") else [False, True]

    def function(x):
        return [F.interpolate(x, mode=mode, align_corners=aligned, **size) for size in sizes for aligned in corners]

    assert not check(function, image(1, 2, *(5, 6, 4)[:axes])).left


@on_evaluator
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_a_scale_factor_that_barely_changes_a_size(mode):
    """1.1 leaves a short axis as long as it was, and 2.1 doubles it. Some of torch's kernels then take a short cut."""

    def function(x):
        return [F.interpolate(x + 1, scale_factor=factor, mode=mode) for factor in (1.1, 2.1, (1.1, 1.7))]

    assert "torch's kernels differ on a scale factor of 1.1 that takes 5 to 5" in str(check(function, image()))


@on_evaluator
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_empty_batch_is_interpolated(mode):
    assert compiled(lambda x: F.interpolate(x, (7, 8), mode=mode))(image(0, 3, 4, 4)).shape == (0, 3, 7, 8)


@on_evaluator
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_of_changing_sizes(mode):
    def function(x, like):
        return F.interpolate(x, scale_factor=1.5, mode=mode), F.interpolate(x, like.shape[2:], mode=mode) + like

    ours = compiled(function, dynamic=True)
    for height, width in [(5, 6), (7, 4), (8, 9)]:
        inputs = image(2, 3, height, width), image(2, 3, width + 7, height + 9)
        torch.testing.assert_close(ours(*inputs), function(*inputs))
        assert not pytorch.report(ours, *inputs).left


@on_evaluator
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("length", "factor", "expected"), [(118_800, 1 / 300, 396), (200, 0.12, 24)])
def test_a_scaled_size_is_rounded_as_in_eager(length, factor, expected, dynamic):
    def function(x):
        return F.interpolate(x, scale_factor=factor)

    x = torch.randn(1, 1, length)
    assert function(x).shape[-1] == expected
    assert not check(function, x, dynamic=dynamic).left


@on_evaluator
def test_an_interpolation_that_is_left_is_one_operator():
    def function(x, pixels):
        smooth = F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True)
        return smooth, F.interpolate(pixels, scale_factor=2, mode="bilinear")

    report = check(function, image(), torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8))
    assert operators(report.left) == ["_upsample_bilinear2d_aa", "upsample_bilinear2d"]


@on_evaluator
def test_adaptive_dilated_and_overhanging_pooling():
    def function(x):
        return (
            *(pool(x, size) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for size in (3, (7, None))),
            *(F.adaptive_avg_pool1d(x[0], 4), F.adaptive_max_pool3d(x, (3, 2, 4)), F.adaptive_avg_pool2d(x[0], 2)),
            *(F.max_pool2d(x, 2, 1, 1, 2), F.max_pool2d(x, (2, 3), 2, 1, (3, 2), True), F.max_pool3d(x, 2, 1, 0, 2)),
            *(F.avg_pool1d(x[0], 3, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
        )

    assert not check(function, image()).left


@on_evaluator
def test_comparisons_and_masks():
    def function(x, y, mask):
        return (
            *(x > 0, x >= y, x == 0.5, x != x, x < 1, x <= 0.1, (x > y) & mask, mask | (y < 0), mask ^ (x > 0), ~mask),
            *(torch.where(mask, x, y), torch.where(x > 0, x, 0.0), torch.where(mask, 1, x), x * mask, mask.half()),
            *(x.masked_fill(mask, -torch.inf).softmax(0), x.masked_fill(~mask, y[0, 0]), (x * 3).floor(), x.isnan()),
            *(torch.where(mask, mask, x > 0), torch.cat([mask, ~mask]), mask.masked_fill(y[0] > 0, True), x.bool()),
        )

    x = torch.randn(3, 4)
    x[0, :3] = torch.tensor([torch.nan, 0.5, 0.1])
    assert not check(function, x, torch.randn(3, 1), torch.tensor([True, False, False, True])).left


@on_evaluator
def test_integers_keep_every_digit():
    def function(i, j, x):
        big = 2**60 + 1
        return (
            *(i + 1, i * 3 - j, 5 - i, -i, i.abs(), i.maximum(j), i.clamp(-5, 2**55), j + j, i > j, i == 2**53),
            *(i + big, i == big, i.clamp(max=big), i.clamp(min=big), i.masked_fill(j > 0, big), i.relu(), i.floor()),
            *(j / 2, j * 0.5, j.clamp(0, 1.5), j * x, (x * 9).long(), j.long(), i.double(), F.pad(i, (1, 1), value=7)),
            *(i.ceil(), i.isinf(), torch.add(i, j, alpha=big // 8), torch.where(j > 0, i, j), j < 0.5, i.int(), i // 2),
        )

    inputs = torch.tensor([2**53 + 1, -(2**60) - 3, 2**60 + 1, 7]), torch.tensor([3, -2, 0, 1]).int(), torch.randn(4)
    assert {"mul", "maximum", "sub", "where"} <= set(operators(check(function, *inputs).taken))


@on_evaluator
def test_tensors_without_axes():
    def function(x, scale, count):
        total = x.sum()
        return (
            *(total, total * scale, x * scale, x.half() * scale, x + count, count + 1, count > 2, scale.exp()),
            *(
                torch.stack([total, total]),
                scale.expand(3) + 1,
                x.index_select(0, count) - 1,
                total[None] / 2,
                scale.flip(()) + 1,
            ),
        )

    assert check(function, torch.randn(5), torch.tensor(1.5, dtype=torch.float64), torch.tensor(3)).taken


@on_evaluator
def test_look_ups():
    def function(table, ids):
        rows = F.embedding(ids, table, padding_idx=0)
        return rows + 1, table[ids - 5], table[:, ids[0] // 2], table.index_select(0, ids[1].int()), ids[ids[0, :1] * 0]

    report = check(function, image(5, 3), torch.tensor([[0, 4, 2], [1, 1, 3]]))
    assert operators(report.left) == ["floor_divide", "_to_copy"]


@pytest.mark.parametrize("index", [5, -1, 2**32])
def test_an_embedding_out_of_range_raises(any_handle, index):
    if any_handle.device.type == "cuda":
        pytest.skip("as in eager torch, the error would end the use of the GPU")
    model = nn.Embedding(5, 3)
    ours, good = compiled(model), torch.tensor([1, 4])
    for run in (model, ours):
        with pytest.raises(IndexError):
            run(torch.tensor([1, index]))
    torch.testing.assert_close(ours(good), model(good))


@on_evaluator
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x, x[:, 1:]], 2),
        lambda x: F.pad(x, (6, 0, 0, 0), "reflect"),
        lambda x: F.pad(x, (7, 0, 0, 0), "circular"),
        lambda x: F.pad(x, (1, 1), "circular"),
        lambda x: F.interpolate(x, scale_factor=0.1),
        lambda x: x[:, 4] + 1,
    ],
)
def test_bad_input_is_an_error_as_in_eager(function):
    for run in (function, torch.compile(function, backend=pytorch.backend)):
        with pytest.raises((RuntimeError, IndexError)):
            run(image())


@on_evaluator
def test_empty_and_overlong_slices_are_as_in_eager():
    def function(x):
        y = x.relu()
        return y[:, 3:1] + 1, y[:, 9:] * 2, y[:, -9:9] + 1, torch.cat([y[:, :0], y], 1), y.split([0, 4], 1)[1] + 1

    assert "relu" in operators(check(function, image()).taken)


@on_evaluator
def test_filled_tensors_do_not_cut_a_plan():
    def function(x):
        y = x.relu().mT
        filled = torch.cat([y + torch.ones_like(y), y.new_zeros(2, 3), torch.full_like(y, 7), y.new_full((1, 3), -2)])
        return filled, torch.zeros_like(y, dtype=torch.int32)

    report = check(function, torch.randn(3, 4))
    assert (report.left, len(report.plans)) == ([], 1)
