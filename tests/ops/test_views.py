"""Concatenations, slices, padding and look-ups: their values against torch, and the copies that they avoid."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support.graphs import assert_matches, check, check_short, graph_of, operation, random, short_graph, tensor

import tridnn.frontend as fe
from tridnn.ops.convolution.operations import ConvolutionForward

H100 = fe.Handle.for_target("h100")
NHWC = torch.channels_last


def image(*shape, dtype=torch.half):
    """Small whole numbers, whose sums of products are exact."""
    return torch.randint(-2, 3, shape).to(dtype).contiguous(memory_format=NHWC)


def on_h100(function, *tensors):
    """The plan of `function`, for an H100."""
    g = fe.GraphBuilder(H100)
    function(*(g.input_like(t.to("meta"), name=f"input {index}") for index, t in enumerate(tensors)))
    return g.build().plan()


def copies(plan):
    return re.findall(r"^  copies +(.*)", plan.explain(), re.MULTILINE)


def cat(parts, axis):
    return torch.cat(parts, axis) if isinstance(parts[0], torch.Tensor) else parts[0].builder.cat(parts, axis)


def conv(x, w, **options):
    return F.conv2d(x.double(), w.double(), **options).half() if isinstance(x, torch.Tensor) else x.conv(w, **options)


def check_alike(handle, function, *tensors):
    """`function` takes symbols or tensors. Gives its plan for an H100."""

    def outputs(*symbols):
        return [result.output() for result in function(*symbols)]

    check_short(handle, outputs, tensors, function(*tensors))
    return on_h100(outputs, *tensors)


@pytest.mark.parametrize("dtype", [torch.half, torch.float64, torch.int64, torch.bool], ids=str)
def test_indexing_and_joining(any_handle, dtype):
    def views(x):
        return [
            x[1],
            x[:, 1:7:2, ..., -3:],
            x[None, ..., -1, None],
            x[:, :1].expand(2, -1, 3, -1, -1),
            x.flip((1, 3)),
            x.roll((-3, 9), (1, 2)),
            x.split([3, 5], 1)[1],
            cat([*x.chunk(3, 1)[::-1], x], 1),
            cat([cat([x, x[:, :2]], 1), x[:, 5:]], 1)[:, 7:12],
        ]

    check_alike(any_handle, views, random([2, 8, 4, 5], dtype).contiguous(memory_format=NHWC))


@pytest.mark.parametrize("layout", [torch.contiguous_format, NHWC], ids=str)
def test_padding_and_shuffles(any_handle, layout):
    x = random([2, 8, 4, 6], torch.half).contiguous(memory_format=layout)
    cases = [((2, 5, -1, 3), mode, None) for mode in ("constant", "reflect", "replicate")]
    cases += [
        ((6, 1, 0, 4), "circular", None),
        *(((1, 0, 0, 0, 2, -3), "constant", v) for v in (0.1, -math.inf, math.nan)),
    ]
    expected = [*(F.pad(x, *case) for case in cases), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)]

    def views(x):
        return [y.output() for y in (*(x.pad(*case) for case in cases), x.pixel_shuffle(2), x.pixel_unshuffle(2))]

    (plan, *_) = check_short(any_handle, views, [x], expected)
    text = fe.OperationGraph(any_handle, plan.engine_config.graph).json_representation
    assert fe.OperationGraphBuilder().set_handle(any_handle).load_from_json(text).json_representation == text


def test_views_of_scalars(any_handle):
    g = fe.GraphBuilder(any_handle)
    values = torch.arange(3.0, device=any_handle.device)
    x, given, fixed = g.input_like(values), g.scalar(), g.constant(7)
    views = [g.cat([fixed, x, given]), given.expand(2, 2)[1], fixed.pad((1, 0)), given.pad((0, 2), "replicate")]
    outputs = [view.output() for view in views]
    results = g.build().plan()({x: values, given: 5})
    assert [results[y].tolist() for y in outputs] == [[7, 0, 1, 2, 5], [5, 5], [0, 7], [5, 5, 5]]


@pytest.mark.parametrize("dtype", [torch.half, torch.int32], ids=str)
def test_an_index_outside_the_table_reads_nothing(any_handle, dtype):
    table, idx = random([5, 8], dtype), torch.tensor([[4, -1, 0], [5, 2**32 + 1, -(2**63)]])
    rows = torch.where(((idx >= 0) & (idx < 5))[..., None], table[idx % 5], math.nan if dtype == torch.half else 0)
    check_short(any_handle, lambda table, idx: [table.take(idx).output()], (table, idx), [rows])


def test_computed_and_expanded_indices(any_handle):
    table, idx = random([6, 8], torch.half), torch.tensor([[4], [0]])

    def look_ups(table, idx):
        return [(table * 2).take(i, 1).output() for i in (idx + 1, idx.expand(2, 3), idx.flip(0), cat([idx, idx], 1))]

    positions = idx + 1, idx.expand(2, 3), idx.flip(0), torch.cat([idx, idx], 1)
    check_short(any_handle, look_ups, (table, idx), [(table * 2)[:, i] for i in positions])


@pytest.mark.parametrize(("layout", "widths"), [("x4", (4, 8)), ("x32", (32, 32)), ("x4", (3, 5))])
def test_vectorized_concatenations_and_slices(any_handle, layout, widths):
    total, lanes = sum(widths), int(layout[1:])
    parts = [tensor(uid, [2, n, 3, 2], torch.int8, "nhwc" if n % lanes else layout) for uid, n in enumerate(widths)]
    y, z = tensor("y", [2, total, 3, 2], torch.int8, layout), tensor("z", [2, 4, 3, 1], torch.int8, "x4")
    cut = fe.OperationBuilder(fe.OperationType.SLICE).set_x_desc(y).set_y_desc(z)
    cut.set_slice([0, 1, 0, 1], [2, 8, 3, 2], [1, 2, 1, 1])
    graph = graph_of(any_handle, operation("CONCAT", input_descs=parts, axis=1, y_desc=y), cut.build())
    values = {part: random(part.shape, torch.int8) for part in parts}
    whole = torch.cat(list(values.values()), 1)
    check(graph, values, {y: whole, z: whole[:, 1:8:2, :, 1:]})


def test_producers_write_into_a_concatenation(handle):
    def branches(x, w, v):
        return [cat([conv(x, w).relu(), conv(x, v, padding=1)], 1)]

    plan = check_alike(handle, branches, image(1, 16, 5, 4), image(16, 16, 1, 1), image(32, 16, 3, 3))
    (output,) = plan.engine_config.graph.outputs
    assert [[y.storage.id for y in launch.writes] for launch in plan.launches] == [[output.id]] * 2
    assert plan.workspace_size == 0
    assert not copies(plan)


@pytest.mark.parametrize("nested", [False, True], ids=["listed", "nested"])
def test_the_prefixes_of_a_dense_block_share_one_buffer(handle, nested):
    def block(x, first, *filters):
        features = [conv(x, first)]
        for w in filters[:-1]:
            joined = cat(features, 1)
            features = [*([joined] if nested else features), conv(joined.relu(), w)]
        return [conv(cat(features, 1), filters[-1])]

    filters = [image(16, channels, 1, 1) / 16 for channels in (16, 16, 32, 48, 64)]
    x = image(1, 16, 4, 4)
    signs = [(w.sign() * (torch.rand(w.shape) < 0.1)).contiguous(memory_format=NHWC) for w in filters]
    plan = check_alike(handle, block, x, *signs)
    assert len(plan.launches) == len(filters)
    assert not copies(plan)
    assert plan.workspace_size == 64 * 4 * 4 * 2


def test_slices_are_read_in_place(handle):
    def split_block(x, w, v):
        a, b = conv(x, w).chunk(2, 1)
        return [conv(cat([a, b, conv(b, v)], 1)[:, 16:], w[:, :32, :, :]), conv(x[:, 16:, 1:, ::2], v)]

    plan = check_alike(handle, split_block, image(1, 32, 3, 4), image(32, 32, 1, 1) / 4, image(16, 16, 1, 1).relu() / 2)
    assert len(plan.launches) == 4
    assert not copies(plan)
    assert plan.workspace_size <= 2 * 48 * 3 * 4 + 256


def test_zero_padding_joins_its_convolution(handle):
    x, w = image(1, 16, 5, 4), image(16, 16, 3, 3)

    def layer(x, w):
        return [x.pad((0, 1, 2, 0)).conv(w, stride=2, padding=1).output()]

    check_short(handle, layer, (x, w), [conv(F.pad(x, (0, 1, 2, 0)), w, stride=2, padding=1)])
    (group,) = on_h100(layer, x, w).engine_config.groups
    assert isinstance(group.anchor, ConvolutionForward)
    assert (group.anchor.desc.pre_padding, group.anchor.desc.post_padding) == ((3, 1), (1, 2))


def test_a_padded_input_of_a_wider_type_than_its_filter(any_handle):
    x, w = torch.randint(-3, 4, (2, 4, 5, 5)).float(), torch.randint(-3, 4, (4, 4, 3, 3)).half()
    exact = F.conv2d(x.double(), w.double(), padding=1)
    check_short(any_handle, lambda x, w: [x.pad([1, 1, 1, 1]).conv(w).output()], [x, w], [exact])


def test_a_padded_tensor_that_is_its_own_filter(any_handle):
    x = image(2, 3, 2, 2)
    padded = F.pad(x, (1, 0, 0, 1))

    def layers(x):
        p = x.pad((1, 0, 0, 1))
        return [p.conv(p, padding=1).output(), x.conv(p, padding=1).output()]

    check_short(any_handle, layers, [x], [conv(padded, padded, padding=1), conv(x, padded, padding=1)])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: cat([x, conv(x, w)], 1), "input 0 to .*caller's memory"),
        (lambda x, w: conv(x.pad((1, 1), "reflect"), w), "input 0, since no strides read an axis"),
        (lambda x, w: x[:, 3:], "input 0 to .*an output"),
        (lambda x, w: cat([y := conv(x, w).to(torch.half), y], 1), "as it is stored, since it lies in another"),
        (lambda x, w: cat([(y := conv(x, w).to(torch.half))[:, :3].relu(), y], 1), "need another layout"),
    ],
    ids=["input", "reflection", "output", "twice", "misaligned"],
)
def test_explain_says_why_it_copies(function, reason):
    found = copies(on_h100(lambda x, w: function(x, w).output(), image(1, 16, 4, 4), image(16, 16, 1, 1)))
    assert len(found) == 1
    assert re.search(reason, found[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: cat([x, y], 1), "other has 5 on axis 2, expected 4 like image"),
        (lambda x, y: cat([x, y[0].set_name("first")], 1), "first has 3 axes, expected 4 like image"),
        (lambda x, y: x.builder.stack([x, y], 4), "other has 5 on axis 2, expected 4 like image"),
        (lambda x, y: x.builder.cat([]), "nothing to concatenate"),
        (lambda x, y: x[:, 3:3], "image on axis 1 is empty"),
        (lambda x, y: x[:, 8:], "image on axis 1 is out of range"),
        (lambda x, y: x[:, :, :5], "image on axis 2"),
        (lambda x, y: x[..., 6], "image on axis 3"),
        (lambda x, y: x[:, 1.5], "image on axis 1"),
        (lambda x, y: x[::0], "image on axis 0 has a step of 0"),
        (lambda x, y: x[0, 0, 0, 0, 0], "image is indexed by 5 items"),
        (lambda x, y: x.split([3, 4], 1), "image's 8 on axis 1"),
        (lambda x, y: x.pad((0, 0, 4, 0), "reflect"), "image on axis 2 is too wide to reflect"),
        (lambda x, y: x.pad((7, 0), "circular"), "image on axis 3 wraps around"),
        (lambda x, y: x.pad((-3, -3)), "image on axis 3 removes too much"),
        (lambda x, y: x.pad((1, 1), "reflect", 2), "only CONSTANT takes one"),
        (lambda x, y: x.expand(2, 8, 8, 6), "image.* axis 2"),
        (lambda x, y: x.pixel_shuffle(3), "image has 8 on axis 1, expected a multiple of 9"),
        (lambda x, y: x.pixel_unshuffle(4), "image has 6 on axis 3, expected a multiple of 4"),
        (lambda x, y: x.take(y), r"idx \(other\) is HALF, expected an integer type"),
    ],
)
def test_bad_views_name_the_tensor_and_the_axis(function, message):
    g = fe.GraphBuilder(H100)
    x, y = g.input([2, 8, 4, 6], torch.half, name="image"), g.input([2, 8, 5, 6], torch.half, name="other")
    with pytest.raises(fe.BadParamError, match=message):
        function(x, y)


def test_the_builders_refuse_bad_views():
    x, other, y = tensor("x", [2, 4], name="left"), tensor("o", [3, 4], name="right"), tensor("y", [2, 8])

    def started(kind):
        return fe.OperationBuilder(fe.OperationType[kind]).set_y_desc(y)

    for builder, message in [
        (started("CONCAT").set_input_descs([x, other]).set_axis(1), "right has 3 on axis 0, expected 2 like left"),
        (started("CONCAT").set_input_descs([x, x]).set_axis(2), "the axis is 2"),
        (started("CONCAT").set_input_descs([x]).set_axis(1), r"expected \[2, 4\]"),
        (started("CONCAT").set_input_descs([]).set_axis(1), "nothing to concatenate"),
        (started("CONCAT").set_input_descs([x, x]), "set_axis"),
        (started("CONCAT").set_input_descs([x, x]).set_axis(1).set_in_place_index(2), "in-place index is 2"),
        (started("SLICE").set_x_desc(x).set_slice([0, 0], [2, 8]), "left on axis 1 is out of range"),
        (started("SLICE").set_x_desc(x).set_slice([0], [2]), "one per axis of left"),
        (started("SLICE").set_x_desc(x), "set_slice"),
        (started("PAD").set_x_desc(x).set_padding([0, 4], [0, 0]).set_pad_mode(fe.PadMode.REFLECT), "left on axis 1"),
        (started("PIXEL_SHUFFLE").set_x_desc(x), "left has dim"),
    ]:
        with pytest.raises(fe.BadParamError, match=message):
            builder.build()


def test_an_input_may_be_bound_to_its_place_in_a_concatenation(any_handle):
    g, memory = fe.GraphBuilder(any_handle), random([2, 32], torch.float32).to(any_handle.device)
    before = memory[:, 16:].cpu().clone()
    x = g.input_like(memory[:, 16:])
    y = g.cat([x * 2, x], 1).output()
    plan = g.build().plan()
    plan({x: memory[:, 16:], y: memory})
    assert_matches(memory.cpu(), torch.cat([before * 2, before], 1))
    with pytest.raises(fe.BadParamError, match="shares memory"):
        plan({x: memory[:, :16], y: memory})


def test_an_output_may_not_be_bound_over_a_shifted_slice(any_handle):
    memory = random([4096], torch.float32).to(any_handle.device)
    graph, data, y = short_graph(any_handle, lambda x: (x[8:] * 2).output(), memory)
    with pytest.raises(fe.BadParamError, match="shares memory"):
        graph.plan()(data | {y: memory[:-8]})
