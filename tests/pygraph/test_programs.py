"""Every program gives what float64 torch does."""

import pytest
import torch
from attention_programs import attention
from programs import ATTENTION, FIXED, RANDOM, script_of
from script import Script

from tridnn.frontend import cudnn
from tridnn.frontend.cudnn.operations.out_of_scope import OutOfScopeMethods
from tridnn.frontend.cudnn.recording import Method
from tridnn.ops.registry import ENGINES

_ONLY_HERE = ("given dropout", "ragged and empty", "some ragged", "all statistics", "block mask", "ragged page tables")
_INTERPRETED = [
    *(title for title in FIXED if title not in ATTENTION or title.endswith((*_ONLY_HERE, "no derivative"))),
    *RANDOM[:20],
]
"""The interpreter is slow, so of attention it runs the options that no other interface has."""


def check(script):
    script.build()
    script.check(script.run())


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the module runs there")
@pytest.mark.parametrize("title", [*FIXED, *RANDOM])
def test_on_the_evaluator(evaluator, title):
    check(script_of(cudnn, title))


@pytest.mark.parametrize("title", [*FIXED, *RANDOM] if torch.cuda.is_available() else _INTERPRETED)
def test_on_the_kernels(handle, title):
    check(script_of(cudnn, title))


@pytest.mark.gpu
@pytest.mark.parametrize("title", ATTENTION)
def test_attention_on_the_hopper_engines(title):
    """The programs' own sizes are too small for these engines to be chosen."""
    script, options = Script(cudnn, 0), ATTENTION[title]
    sizes = {"sizes": (64, 64), "lengths": (200, 264), "scale": options.get("scale") or "number"}
    attention(script, **options | sizes)
    name = "hopper_attention_gradients" if options.get("backward") else "hopper_attention"
    try:
        script.g.create_execution_plan([engine.name for engine in ENGINES].index(name), {})
    except RuntimeError as refusal:
        pytest.skip(str(refusal))
    script.g.build_plans()
    script.check(script.run())


def test_every_operation_has_a_program():
    methods = {
        name: getattr(cudnn.pygraph, name) for name in dir(cudnn.pygraph) if not hasattr(OutOfScopeMethods, name)
    }
    names = {method.__name__ for method in methods.values() if isinstance(method, Method)}
    assert {"sdpa", "conv_fprop", "relu"} < names
    assert names == {node.method for title in FIXED for node in script_of(cudnn, title).g._nodes}
