"""torch's private names stay in one module, and the package does without those that only save time."""

import re
from pathlib import Path

from support.processes import python

ROOT = Path(__file__).parents[2]

WITHOUT_THEM = """
import torch
del torch._C._dynamo.guards.TensorGuards, torch.cuda._sleep
vars(torch._C).pop("_cuda_getCurrentRawStream", None)
import tridnn.frontend as fe

g = fe.GraphBuilder()
x = g.input([4], torch.float32)
y = (-x).output()
plan, ones = g.build().plan(), torch.ones(4, device=fe.Handle().device)
print([plan({x: ones})[y].sum().item() for _ in range(2)])
"""


def test_only_one_module_names_them():
    sources = (path for folder in ("frontend", "ops", "layouts") for path in (ROOT / folder).rglob("*.py"))
    private = re.compile(r"\btorch(\.(?!ops\.)\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]")
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_private.py"]


def test_plans_run_without_them():
    done = python("-c", WITHOUT_THEM)
    assert done.stdout == "[-4.0, -4.0]\n", done.stderr
