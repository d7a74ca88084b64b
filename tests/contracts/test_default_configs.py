"""The benchmark's cases keep their untuned H100 configs, since the published figures rest on them.

After measuring a change of these, pin it by running this file with the repository's root on PYTHONPATH.
"""

import json
from pathlib import Path

import pytest

import tridnn.frontend as fe
from benchmarks.cases import GROUPS, cases_of
from benchmarks.ours import Ours

PINNED = Path(__file__).parents[1] / "golden" / "default_configs.json"


def default_configs(group):
    handle = fe.Handle.for_target("h100")
    return {case.name: Ours(case, handle).default_config().describe() for case in cases_of([group])}


@pytest.mark.every_triton
@pytest.mark.parametrize("group", GROUPS)
def test_default_configs(group):
    assert default_configs(group) == json.loads(PINNED.read_text())[group]


if __name__ == "__main__":
    PINNED.write_text(json.dumps({group: default_configs(group) for group in GROUPS}, indent=1) + "\n")
