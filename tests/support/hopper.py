"""The Hopper kernel's tiles, and plans that are forced to them by their knobs."""

import torch

from support.graphs import assert_matches, engine_of, plan_of, run, with_knobs

TRANSPOSED = {"block_m": 256, "block_n": 64, "consumers": 2, "warps": 4, "transposed": 1}
UPRIGHT = {"block_m": 128, "block_n": 32, "consumers": 2, "warps": 4, "transposed": 0}
LONE = {"block_m": 128, "block_n": 256, "consumers": 1, "warps": 8, "transposed": 0}
SMALL = {"block_m": 64, "block_n": 64, "consumers": 1, "warps": 4, "transposed": 0}


def plan_with(graph, engine, knobs):
    return plan_of(with_knobs(engine_of(graph, engine), **knobs))


def check_knobs(graph, values, expected, knobs, engine="hopper_conv"):
    plan = plan_with(graph, engine, knobs)
    for desc, actual in run(plan, values).items():
        assert_matches(actual, expected[desc], actual.dtype == torch.float32, plan.engine_config.describe())
