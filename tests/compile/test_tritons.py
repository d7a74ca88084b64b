"""What differs among the Tritons: the ways to overlapping views, and the warning about one that is not known."""

import operator
import re

import pytest
import torch
import triton
from support.searching import small_graph
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import tridnn.frontend as fe
from tridnn.frontend import cli
from tridnn.ops import selection
from tridnn.ops.program import device, tritons
from tridnn.ops.program.launch import Immediate, Launch, Pointer
from tridnn.ops.runtime import compiler

if tritons.installed():
    from tridnn.ops.hopper.compat import allocate_overlapping, overlapping_view, untracked

STAGES, STAGE_ROWS, FIRST, ROWS = (gl.constexpr(value) for value in (3, 168, 24, 128))
INSTRUCTIONS = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "setp.eq": operator.eq,
    "selp": lambda a, b, chosen: a if chosen else b,
}


@gluon.jit
def read_a_view(out, stage, COLUMNS: gl.constexpr):
    units = untracked(allocate_overlapping(gl.float16, STAGES * STAGE_ROWS, COLUMNS))
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    values = overlapping_view(units, stage, STAGE_ROWS, FIRST, ROWS).load(LAYOUT)
    gl.store(out + rows[:, None] * COLUMNS + columns[None, :], values)


def compile_a_view(columns):
    out = fe.TensorBuilder().set_id(0).set_dim([ROWS.value, columns]).set_data_type(torch.half).build()
    launch = Launch(read_a_view, 1, (Pointer(out, written=True), Immediate(0)), {"COLUMNS": columns})
    return compiler.compile_launch(launch, device.H100)


def first_shared_address(ptx, stage):
    """Where the first thread first loads from, by following the integer instructions."""
    known = {"%tid.x": 0, "global_smem": 0}
    for name, operands in re.findall(r"^\s*([a-z][\w.:]*)\s+(.*);", ptx, re.MULTILINE):
        if name.startswith(("ld.shared", "ldmatrix")):
            register, offset = re.search(r"\[\s*(%\w+)\s*\+?\s*(\d*)\s*\]", operands).groups()
            return known[register] + int(offset or 0)
        result, *sources = operands.split(", ")
        values = [int(source) if re.fullmatch(r"-?\d+", source) else known.get(source) for source in sources]
        function = next((f for prefix, f in INSTRUCTIONS.items() if name.startswith(f"{prefix}.")), None)
        if name.startswith("ld.param") and "param_1]" in operands:
            known[result] = stage
        elif function and None not in values:
            known[result] = function(*values)
    raise AssertionError("the kernel does not load from shared memory")


@pytest.mark.every_triton
@pytest.mark.skipif(not tritons.installed(), reason="the Hopper engines decline")
@pytest.mark.parametrize("columns", [16, 64])
def test_overlapping_views_start_where_they_should(compiler_process, columns):
    """One Triton's way gives other addresses under the next, with no error."""
    binary, row_bytes = compiler_process.submit(compile_a_view, columns).result(), 2 * columns
    assert binary.shared_bytes == STAGES.value * STAGE_ROWS.value * row_bytes
    for stage in range(STAGES.value):
        assert first_shared_address(binary.ptx, stage) == (stage * STAGE_ROWS.value + FIRST.value) * row_bytes


@pytest.fixture
def unknown_triton(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0+git1234")
    selection._ranked_choices.cache_clear()
    yield
    selection._ranked_choices.cache_clear()


def test_an_unknown_triton_is_warned_of_once(unknown_triton, caplog):
    configs = [small_graph(fe.Handle.for_target(name)).config() for name in ("h100", "h200", "a100")]
    assert all(choice.engine.portable for config in configs for choice in config.choices)
    (warning,) = caplog.messages
    assert re.match(r"Triton 4\.0\.0\+git1234 is not one .* no Hopper engine.* pip install 'torch==2\.", warning)
    declined = selection.survey(configs[0].groups[0], device.H100).declined
    assert "it is written for Triton 3.6, 3.7, 3.8, 3.9" in declined["hopper_conv"]


def test_info_shows_the_warning(unknown_triton, capsys):
    assert cli.main(["info"]) == 0
    assert f"warning  {tritons.unknown_triton_warning()}" in capsys.readouterr().out


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0+gitabc", "3.9.0"])
def test_a_known_triton_is_not(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    assert tritons.unknown_triton_warning() is None
