"""Kernels take the batch size and float constants at run time."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import check_short

import tridnn.frontend as fe
from tridnn.ops import selection
from tridnn.ops.program.device import H100
from tridnn.ops.runtime.compiler import KernelKey

HALF, FLOAT = torch.float16, torch.float32


def image(*shape, dtype=HALF):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last)


def gradient(function, x, dy):
    return torch.autograd.functional.vjp(function, x, dy)[1]


def centred(x, axes):
    return x - x.mean(axes, keepdim=True)


CASES = {  # inputs for a batch size, the graph, and its meaning
    "fprop": (
        lambda n: (image(n, 16, 6, 5), image(32, 16, 3, 3), image(n, 32, 6, 5)),
        lambda x, w, z: [(x.conv(w, padding=1) + z).relu()],
        lambda x, w, z: [(F.conv2d(x, w, padding=1) + z).relu()],
    ),
    "one tap, a gate and statistics": (
        lambda n: (image(n, 16, 7, 5), image(32, 16, 1, 1), image(n, 32, 1, 1)),
        lambda x, w, gate: [y := x.conv(w) * gate, y.mean([0, 2, 3])],
        lambda x, w, gate: [y := F.conv2d(x, w) * gate, y.mean((0, 2, 3))],
    ),
    "prologue": (
        lambda n: (image(n, 64, 7, 5), image(32, 64, 1, 1)),
        lambda x, w: [(-x).relu().conv(w)],
        lambda x, w: [F.conv2d((-x).relu(), w)],
    ),
    "planes": (
        lambda n: (torch.randn(n, 3, 9, 7).half(), torch.randn(16, 3, 3, 3).half()),
        lambda x, w: [x.conv(w, stride=2)],
        lambda x, w: [F.conv2d(x, w, stride=2)],
    ),
    "dgrad": (
        lambda n: (image(n, 16, 3, 3), image(16, 16, 3, 3)),
        lambda dy, w: [dy.conv_backward_data(w, [dy.shape[0], 16, 7, 7], stride=2)],
        lambda dy, w: [F.conv_transpose2d(dy, w, stride=2)],
    ),
    "wgrad": (
        lambda n: (image(n, 16, 14, 12), image(n, 16, 14, 12)),
        lambda dy, x: [dy.conv_backward_filter(x, [16, 16, 3, 3], padding=1)],
        lambda dy, x: [gradient(lambda w: F.conv2d(x, w, padding=1), x.new_zeros(16, 16, 3, 3), dy)],
    ),
    "depthwise": (
        lambda n: (image(n, 24, 6, 7), image(24, 1, 3, 3)),
        lambda x, w: [x.conv(w, padding=1, groups=24)],
        lambda x, w: [F.conv2d(x, w, padding=1, groups=24)],
    ),
    "depthwise wgrad": (
        lambda n: (image(n, 8, 4, 7), image(n, 8, 4, 7)),
        lambda dy, x: [dy.conv_backward_filter(x, [8, 1, 3, 3], padding=1)],
        lambda dy, x: [gradient(lambda w: F.conv2d(x, w, padding=1, groups=8), x.new_zeros(8, 1, 3, 3), dy)],
    ),
    "rows of a matmul": (
        lambda n: (torch.randn(n, 40).half(), torch.randn(40, 24).half()),
        lambda a, b: [a @ b],
        lambda a, b: [a @ b],
    ),
    "batched matmul": (
        lambda n: (torch.randn(n, 9, 16).half(), torch.randn(n, 16, 8).half()),
        lambda a, b: [a @ b],
        lambda a, b: [a @ b],
    ),
    "ragged pointwise": (lambda n: (torch.randn(n, 333),), lambda x: [x * x], lambda x: [x * x]),
    "softmax": (lambda n: (torch.randn(n, 37),), lambda x: [x.softmax(1)], lambda x: [x.softmax(1)]),
    "moments of a batch": (
        lambda n: (image(n, 4, 20, 20, dtype=FLOAT),),
        lambda x: [((d := x - x.mean([0, 2, 3])) * d).mean([0, 2, 3])],
        lambda x: [centred(x, (0, 2, 3)).square().mean((0, 2, 3))],
    ),
    "pooling": (lambda n: (image(n, 8, 6, 6),), lambda x: [x.max_pool(2)], lambda x: [F.max_pool2d(x, 2)]),
    "padding": (
        lambda n: (torch.randn(n, 3, 5),),
        lambda x: [x.pad([1, 2], "reflect")],
        lambda x: [F.pad(x, [1, 2], "reflect")],
    ),
}


def stored(function):
    return lambda *symbols: [y.output(FLOAT if y.shape[0] == 1 else None) for y in function(*symbols)]


@pytest.mark.parametrize("name", CASES)
def test_the_smallest_batch_of_a_bucket_is_right_on_every_engine(handle, name):
    inputs, function, meaning = CASES[name]
    tensors = inputs(5)
    plans = check_short(handle, stored(function), tensors, meaning(*(t.double() for t in tensors)))
    assert all(group.batched.batch == 5 for plan in plans for group in plan.engine_config.groups)


def kernels(function, tensors):
    """Those of each engine's best config for an H100."""
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    stored(function)(*map(g.input_like, tensors))
    found = []
    for group in g.build().groups:
        for choice in {choice.engine: choice for choice in reversed(selection.survey(group, H100).choices)}.values():
            found.append(
                {KernelKey.of(launch, H100).text for launch in selection.program_for([group], [choice], H100).launches}
            )
    return found


@pytest.mark.parametrize("name", CASES)
def test_the_sizes_of_a_bucket_share_every_engines_kernels(name):
    inputs, function, _ = CASES[name]
    assert kernels(function, inputs(17)) == kernels(function, inputs(40)) == kernels(function, inputs(64))


CONSTANTS = {
    "a factor": (lambda x, c: x * c + c, lambda x, c: x * c + c),
    "clips": (lambda x, c: x.clamp(-c, 2 * c), lambda x, c: x.clamp(-c, 2 * c)),
    "a slope": (lambda x, c: x.leaky_relu(c), F.leaky_relu),
    "elu": (lambda x, c: x.elu(c), F.elu),
    "a filler": (lambda x, c: x.pad([1, 1], value=c), lambda x, c: F.pad(x, [1, 1], value=c)),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_float_constants_share_a_kernel(handle, name):
    (function, meaning), x, found = CONSTANTS[name], torch.randn(3, 50), []
    for constant in (0.25, 0.7):
        check_short(handle, lambda x, c=constant: [function(x, c).output()], [x], [meaning(x.double(), constant)])
        found.append(kernels(lambda x, c=constant: [function(x, c)], [x]))
    assert found[0] == found[1]


def test_a_float64_constant_keeps_its_digits(handle):
    x = torch.ones(2, 3, dtype=torch.float64)
    check_short(handle, lambda x: [(x * 0.1 + 1e-300).output()], [x], [x * 0.1])


def test_a_filter_with_as_many_filters_as_the_batch_has_samples_stays_fixed(handle):
    x = image(8, 8, 3, 3, dtype=torch.float64)
    check_short(handle, lambda x: [x.conv(x, padding=1).output()], [x], [F.conv2d(x, x, padding=1)])


def test_alike_groups_are_estimated_once_and_decline_in_their_own_names(monkeypatch, tmp_path):
    def declined(name, batch):
        g = fe.GraphBuilder(fe.Handle.for_target("h100"))
        x = g.input_like(image(batch, 16, 9, 9), name=name)
        x.conv(g.input_like(image(16, 16, 3, 3))).output()
        return selection.survey(g.build().groups[0], H100)

    monkeypatch.setenv("TRIDNN_CACHE_DIR", str(tmp_path))
    selection._ranked_choices.cache_clear()
    first = declined("first", 20)
    monkeypatch.setattr(selection, "_estimated", None)
    assert declined("second", 33).choices is first.choices
    selection._ranked_choices.cache_clear()
    from_disk = declined("third", 64)
    assert [c.values for c in from_disk.choices] == [c.values for c in first.choices]
    assert "first" not in str(from_disk.declined)
    assert from_disk.declined.keys() == first.declined.keys()
