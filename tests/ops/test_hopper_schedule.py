"""The Hopper engine's boxes and schedule. Its kernel cannot be interpreted, but these decide what it computes."""

import itertools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.graphs import engine_of, plan_of, with_knobs

import tridnn.frontend as fe
from tridnn.frontend.execution.engine_config import dump_config, parse_config
from tridnn.ops.convolution.descriptor import Window
from tridnn.ops.gemm.hopper import tiling
from tridnn.ops.gemm.problem import ConvAxis
from tridnn.ops.hopper.amendments import amended


def random_window(rng, stride=8, dilation=4):
    while True:
        window = Window(*(rng.randint(1, most) for most in (70, 5, stride, dilation)), *rng.choices(range(10), k=2))
        if window.outputs > 0:
            return window


def product(rows, depth, columns):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    (g.input([rows, depth], torch.half) @ g.input([depth, columns], torch.half)).output()
    return g.build()


def tiles_by_program(schedule):
    """Read from the table, as the kernel does."""
    table = schedule.values
    for program in range(schedule.programs):
        length, first, start, _ = table[4 * program : 4 * program + 4]
        assert (table[start], table[start + length]) == (first, 0)
        yield table[start : start + length]


@pytest.mark.parametrize("backward", [False, True])
def test_each_output_is_in_one_box_which_visits_the_taps_that_reach_it(backward):
    rng = random.Random(0)
    for _ in range(500):
        window = random_window(rng, dilation=1) if backward else random_window(rng)
        axis = tiling.boxed_axis((Window.backward_axis if backward else Window.forward_axis)(window), rng.randint(1, 9))
        pairs = {  # of y's position, x's position and the tap between them
            (o, i, tap)
            for o in range(window.outputs)
            for tap in range(window.taps)
            if 0 <= (i := o * window.stride - window.pre_padding + tap * window.dilation) < window.size
        }
        visited, covered = set(), []
        for origin, taps in zip(tiling.origins(axis), tiling.live_taps(axis), strict=True):
            covered += (outputs := range(origin, axis.outputs, axis.input_dilation)[: axis.box])
            for o, tap in ((o, tap) for o in outputs for tap in taps):
                read, left = divmod(o * axis.stride - axis.padding + tap * axis.dilation, axis.input_dilation)
                assert not left
                if 0 <= read < axis.size:
                    visited.add((read, o, axis.taps - 1 - tap) if backward else (o, read, tap))
        assert sorted(covered) == list(range(axis.outputs))
        assert visited == pairs


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("halo", [False, True])
def test_boxes_fit_the_copy_engine_and_the_schedule_holds_each_tile_once(exact, halo):
    rng = random.Random(1)
    for _ in range(30):
        rows = Window(rng.randint(8, 70), rng.randint(2, 5)) if halo else random_window(rng)
        sweeps = tuple(map(Window.forward_axis, (Window(rng.randint(1, 40)), Window(), rows, random_window(rng))))
        block_m = rng.choice([64, 128, 256])
        axes = tiling.choose_box(sweeps, tiling.BoxLimits(block_m, exact, rng.choice([1, 4])), halo)
        pixels = math.prod(axis.box for axis in axes)
        assert pixels == block_m if exact else pixels <= block_m
        assert all(shift % 8 == 0 for load in tiling.loads_of(axes, halo) for shift in load.shifts)
        assert all((axis.box - 1) * axis.stride < 256 and axis.box * axis.tiles >= axis.outputs for axis in axes)
        tiles = sorted(tile for row in tiles_by_program(tiling.schedule_of(axes, 2, 132)) for tile in row)
        assert tiles == list(range(2 * math.prod(axis.tiles for axis in axes)))


@pytest.mark.parametrize("filters", [64, 256, 640, 1024])
def test_each_program_keeps_to_the_filters_that_it_has_resident(filters):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    x, w = (torch.empty(s, dtype=torch.int8, device="meta") for s in ([64, 56, 56, 64], [filters, 3, 3, 64]))
    g.input_like(x.permute(0, 3, 1, 2)).conv(g.input_like(w.permute(0, 3, 1, 2)), padding=1).output(torch.int8)
    (launch,) = g.build().config().program.launches
    constants, schedule = launch.constants["G"], launch.arguments[-2]
    assert constants.pipeline.resident_steps == 9
    for tiles in tiles_by_program(schedule):
        assert len({tile % constants.filter_tiles for tile in tiles}) == 1


@pytest.mark.parametrize(("rows", "columns"), [(3000, 7000), (8192, 8192)])
def test_a_wave_of_a_large_product_is_a_block(rows, columns):
    (launch,) = product(rows, 4096, columns).config(workspace_limit=0).program.launches
    constants, lists = launch.constants["G"], list(tiles_by_program(launch.arguments[-2]))
    count = math.ceil(rows / constants.block_m) * constants.filter_tiles
    assert sorted(tile for tiles in lists for tile in tiles) == list(range(count))
    boxes, filters = map(set, zip(*(divmod(tiles[0], constants.filter_tiles) for tiles in lists), strict=True))
    assert 0.7 < len(boxes) * constants.block_m / (len(filters) * constants.block_n) < 1.4


@pytest.mark.parametrize(("rows", "columns"), [(100, 256), (1100, 1000), (1200, 1000), (3000, 7160)])
@pytest.mark.parametrize("knob", ["cluster_m", "cluster_n"])
def test_the_programs_of_a_cluster_have_one_operand_in_common(knob, rows, columns):
    knobs = {"block_m": 128, "block_n": 128, knob: 2}
    (launch,) = with_knobs(engine_of(product(rows, 4096, columns), "hopper_conv"), **knobs).program.launches
    filter_tiles, lists = launch.constants["G"].filter_tiles, list(tiles_by_program(launch.arguments[-2]))
    assert launch.programs == len(lists) <= 132
    boxes = math.ceil(rows / 256) * 2 if knob == "cluster_m" else math.ceil(rows / 128)
    assert sorted(itertools.chain(*lists)) == list(range(boxes * filter_tiles))
    shared = 1 if knob == "cluster_m" else 0
    for first, second in zip(lists[::2], lists[1::2], strict=True):
        for a, b in zip(first, second, strict=True):
            assert divmod(a, filter_tiles)[shared] == divmod(b, filter_tiles)[shared]


def test_a_product_that_would_leave_sms_idle_gets_trimmed_tiles_that_fill_them():
    (launch,) = product(1792, 1024, 768).config().program.launches
    assert launch.constants["G"].box_pixels.bit_count() > 1
    assert 120 <= launch.programs <= 132


@pytest.mark.parametrize("rows", [65, 128, 197, 256])
def test_rows_that_fill_most_of_one_tile_are_not_cut_into_two_boxes(rows):
    knobs = {"block_m": 128 if rows <= 128 else 256, "block_n": 64}
    (launch,) = with_knobs(engine_of(product(rows, 4096, 4096), "hopper_conv"), **knobs).program.launches
    assert launch.programs == launch.constants["G"].filter_tiles


def test_knobs_from_before_trimming_and_clusters_choose_neither():
    (knobs,) = with_knobs(engine_of(product(1792, 1024, 768), "hopper_conv"), block_m=128, transposed=1).knobs
    assert (knobs["pixels"], knobs["cluster_m"], knobs["cluster_n"]) == (0, 1, 1)


@pytest.mark.parametrize("kind", ["columns", "multicast", "arrival"])
def test_a_mark_around_no_known_instruction_is_an_error(kind):
    with pytest.raises(RuntimeError, match=f"marks for {kind}"):
        amended(f"// <amend {kind} 2>\n mov.b32 %r1, 0;\n // </amend>")


def test_a_column_s_loads_hold_the_rows_that_each_of_its_taps_reads():
    rng = random.Random(0)
    for _ in range(200):
        rows, height = Window.forward_axis(random_window(rng, stride=4)), rng.randint(1, 6)
        found = {}
        for load in tiling.column_loads(rows, height):
            held = [load.start + row * rows.stride for row in range(load.rows)]
            found |= {tap: held[shift : shift + height] for tap, shift in zip(load.taps, load.shifts, strict=True)}
        assert found == {
            tap: [row * rows.stride + tap * rows.dilation for row in range(height)] for tap in range(rows.taps)
        }


def test_loads_of_pairs_hold_the_pixel_that_each_tap_reads():
    rng = random.Random(0)
    for _ in range(200):
        rows = Window.forward_axis(random_window(rng, stride=4))
        columns = ConvAxis(size=20, outputs=9, taps=rng.randint(2, 7), stride=2, padding=rng.randint(0, 5))
        found = {}
        for load in tiling.in_pairs(tiling.column_loads(rows, 1), columns):
            pair = load.column - tiling.axis_of_pairs(columns).padding
            for tap, shift, side in zip(load.taps, load.shifts, load.sides, strict=True):
                found[divmod(tap, columns.taps)] = load.start + shift * rows.stride, 2 * pair + side
        window = itertools.product(range(rows.taps), range(columns.taps))
        assert found == {(r, s): (r * rows.dilation, s - columns.padding) for r, s in window}


def filter_gradient_plan(x, w, **geometry):
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    y = F.conv2d(torch.empty(x, device="meta"), torch.empty(w, device="meta"), groups=x[1] // w[1], **geometry).shape
    images = (torch.empty(s, dtype=torch.half, device="meta", memory_format=torch.channels_last) for s in (y, x))
    dy, inputs = map(g.input_like, images)
    dy.conv_backward_filter(inputs, w, **geometry).output()
    return g.build().plan()


@pytest.mark.parametrize(("groups", "width"), [(18, 16), (5, 16), (7, 24), (2, 232)])
def test_a_filter_gradient_whose_groups_fill_no_tile_is_not_left_to_the_portable_kernel(groups, width):
    plan = filter_gradient_plan([64, groups * width, 28, 28], [groups * width, width, 3, 3], padding=1)
    assert plan.engine_config.engine_names[0] in ("hopper_filter_gradient", "merged_filter_gradient")


def test_a_filter_gradient_s_boxes_are_full_within_a_bucket():
    """It skips no taps, so a thin box of many images would gain nothing, and be half empty at this batch."""
    plan = filter_gradient_plan([96, 256, 28, 28], [256, 256, 3, 3], padding=1, stride=2)
    assert 96 % plan.launches[0].constants["G"].n.box == 0


def test_a_filter_gradient_saved_without_the_knob_wide_keeps_the_order_of_its_sums():
    plan = filter_gradient_plan([128, 256, 28, 28], [256, 256, 3, 3], padding=1, stride=2)
    saved = json.loads(dump_config(plan.engine_config))
    del saved["choices"][0]["knobs"]["wide"]
    G = plan_of(parse_config(json.dumps(saved), plan.handle)).launches[0].constants["G"]
    assert (G.n.box, G.h.box, G.w.box) == (G.block_pixels, 1, 1)


def test_a_classifier_on_a_float_mean_is_not_left_to_the_portable_kernel():
    g = fe.GraphBuilder(fe.Handle.for_target("h100"))
    mean, w = g.input([1, 2048, 1, 1], torch.float), g.input([1000, 2048, 1, 1], torch.half)
    mean.to(torch.half).conv(w).output()
    assert g.build().config().engine_names == ("hopper_conv",)
