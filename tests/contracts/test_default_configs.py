"""The benchmark's cases keep their untuned H100 configs, since the published figures rest on them.

After measuring a change of these, pin it by running this file with the repository's root on PYTHONPATH.
"""

import json
from pathlib import Path

import pytest
import torch

import tridnn.frontend as fe
from benchmarks.cases import GROUPS, cases_of
from benchmarks.layers import Fused, Layer
from benchmarks.ours import Ours

PINNED = Path(__file__).parents[1] / "golden" / "default_configs.json"


def default_configs(group):
    handle = fe.Handle.for_target("h100")
    return {case.name: Ours(case, handle).default_config().describe() for case in cases_of([group])}


@pytest.mark.every_triton
@pytest.mark.parametrize("group", GROUPS)
def test_default_configs(group):
    assert default_configs(group) == json.loads(PINNED.read_text())[group]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
@pytest.mark.parametrize(("C", "H"), [(64, 56), (128, 28), (256, 14)])
def test_batches_past_all_timings_keep_the_engine_of_the_largest_timed_ones(dtype, C, H):
    handle = fe.Handle.for_target("h100")
    layers = [Layer(N * C // 64, C, H, 4 * C, 1, residual=True) for N in (128, 512, 2048)]
    engines = {Ours(Fused("core", layer, dtype), handle).default_config().engine_names for layer in layers}
    assert len(engines) == 1


if __name__ == "__main__":
    PINNED.write_text(json.dumps({group: default_configs(group) for group in GROUPS}, indent=1) + "\n")
