"""The Hopper engine's boxes and schedule. Its kernel cannot be interpreted, but these decide what it computes."""

import math
import random

import pytest

from tridnn.ops.convolution.descriptor import Window
from tridnn.ops.convolution.hopper.schedule import balance, boxed_axis, choose_box, live_taps, tile_taps


def random_window(rng):
    while True:
        window = Window(
            rng.randint(1, 70),
            rng.randint(1, 5),
            rng.randint(1, 8),
            rng.randint(1, 4),
            rng.randint(0, 9),
            rng.randint(0, 9),
        )
        if window.outputs > 0:
            return window


def test_no_tap_that_reaches_the_input_is_skipped():
    rng = random.Random(0)
    for window in (random_window(rng) for _ in range(500)):
        axis = boxed_axis(window, rng.randint(1, 9))
        for origin, count in zip(range(0, axis.outputs, axis.box), live_taps(axis), strict=True):
            outputs = range(origin, min(origin + axis.box, axis.outputs))
            reads = [
                (tap, o * axis.stride - axis.padding + tap * axis.dilation) for tap in range(axis.taps) for o in outputs
            ]
            live = [tap for tap, position in reads if 0 <= position < axis.size] or [0]
            assert max(live) - min(live) < count <= axis.taps


@pytest.mark.parametrize("exact", [False, True])
def test_boxes_fit_the_copy_engine_and_the_schedule_holds_each_tile_once(exact):
    rng = random.Random(1)
    for _ in range(40):
        windows = (Window(rng.randint(1, 40)), Window(), random_window(rng), random_window(rng))
        block_m = rng.choice([64, 128, 256])
        axes = choose_box(windows, block_m, exact, rng.choice([1, 4]))
        pixels = math.prod(axis.box for axis in axes)
        assert pixels == block_m if exact else pixels <= block_m
        assert all((axis.box - 1) * axis.stride < 256 and axis.box * axis.tiles >= axis.outputs for axis in axes)
        taps = tile_taps(axes, 2)
        assert sorted(tile for row in balance(taps, 132) for tile in row) == list(range(len(taps)))
