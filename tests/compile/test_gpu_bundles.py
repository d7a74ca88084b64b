"""Bundles for a GPU, against a stand-in for libcuda. Functions without `test_` run in the compiler process."""

import os
from unittest import mock

import pytest
import torch
from support.fake_cuda import TensorMap, faked
from support.processes import python
from torch import nn

import tridnn.frontend as fe
from tridnn.frontend import pytorch
from tridnn.frontend.storage import bundles, programs
from tridnn.ops import selection
from tridnn.ops.program.schedule import Schedule
from tridnn.ops.runtime import compiler


def nhwc(*shape):
    return torch.randn(shape).half().contiguous(memory_format=torch.channels_last)


def without_addresses(launches):
    def plain(parameter):
        if isinstance(parameter, TensorMap):
            return parameter._replace(address=0)
        return parameter if parameter < 2**32 else "an address"

    return [launch._replace(parameters=list(map(plain, launch.parameters))) for launch in launches]


def from_a_bundle(target, load, *calls):
    """The launches of each call of what `load` gives. No engine is asked, and nothing is compiled."""
    with (
        faked(target) as (cuda, handle),
        mock.patch.object(compiler.KernelKey, "of", None),
        mock.patch.object(selection, "_ranked_choices", None),
    ):
        cuda.binaries += compiler._binaries.values()  # with all their PTX, which the stand-in reads
        loaded, found = load(handle), []
        for call in calls:
            loaded(call)  # which may pack the weights
            cuda.launches.clear()
            loaded(call)
            found.append(without_addresses(cuda.launches))
        return found


def plan_launches(path, target, engine):
    x, w = nhwc(5, 32, 9, 7), torch.randn(32, 32, 3, 3).half()

    def prepared(handle):
        g = fe.GraphBuilder(handle)
        symbols = g.input_like(x), g.input_like(w), g.scalar(torch.float32)
        (symbols[0].conv(symbols[1], padding=1) * symbols[2] + 0.25).output()
        plan = g.build().plan(allow=[fe.NumericalNote.FFT], reject=lambda config: config.engine_names != (engine,))
        return plan.prepare({symbols[1]: w, symbols[2]: 1.5}), {symbols[0]: x}

    prepared(fe.Handle.for_target(target))[0].save(path)
    with faked(target) as (cuda, handle):
        plan, data = prepared(handle)
        cuda.launches.clear()
        plan(data)
    return without_addresses(cuda.launches), *from_a_bundle(target, lambda handle: fe.load_plan(path, handle), data)


@pytest.mark.parametrize(("target", "engine"), [("h100", "hopper_conv"), ("a100", "implicit_gemm"), ("a100", "fft")])
def test_a_loaded_plan_launches_what_a_planned_one_does(compiler_process, tmp_path, target, engine):
    planned, loaded = compiler_process.submit(plan_launches, tmp_path / "a", target, engine).result()
    assert planned
    assert loaded == planned
    assert fe.load_plan(tmp_path / "a", fe.Handle.for_target(target)).engine_config.engine_names == (engine,)
    with pytest.raises(fe.NotSupportedError, match=r"made for NVIDIA .* and the device is NVIDIA L4 .* 8\.9, 58 SMs"):
        fe.load_plan(tmp_path / "a", fe.Handle.for_target("l4"))


def test_a_schedule_keeps_all_its_fields():
    schedule = Schedule((1, 2), 5, 66, 0.5, run=2, band=3, parts=4, partner=7)
    assert programs._leaf(programs._encode_leaf(schedule), {}) == schedule


@torch.no_grad()
def model_launches(path):
    layers = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, batches = nn.Sequential(*layers, nn.Linear(64, 16)).half().eval(), [nhwc(n, 32, 9, 7) for n in (5, 11, 16)]
    pytorch.export(model, batches[0], path, target="h100", batch=(5, 16))
    planned = []
    with faked("h100") as (cuda, _):
        compiled = torch.compile(model, backend=pytorch.backend, dynamic=False, options={"frozen": True})
        for x in batches:
            compiled(x)
            cuda.launches.clear()
            compiled(x)
            planned.append(without_addresses(cuda.launches))
    return planned, from_a_bundle("h100", lambda _: pytorch.load(path, "cpu"), *batches)


def test_a_model_launches_at_each_size_what_a_plan_for_that_size_does(compiler_process, tmp_path):
    planned, loaded = compiler_process.submit(model_launches, tmp_path / "a").result()
    assert loaded == planned
    assert planned[0] != planned[1]
    assert len(bundles.FORMAT.read(tmp_path / "a").model["kernels"]) <= 5
    with pytest.raises(fe.NotSupportedError, match=r"made for NVIDIA H100 .* \(no GPU\)"):
        pytorch.load(tmp_path / "a", "cpu")


COMPILE_SEVERAL = """
import os, sys, tridnn.frontend as fe, torch
from tridnn.ops.runtime import compiler
here, build = [], compiler._run_compiler
compiler._run_compiler = lambda *arguments: here.append(1) or build(*arguments)
g = fe.GraphBuilder(fe.Handle.for_target("h100"))
for size in range(3, 8):
    (-g.input([2, size], torch.half)).output()
if sys.argv[1:]:
    sys.executable = sys.argv[1]
print(len(g.build().plan().launches), len(here), compiler._server._process and compiler._server._process.pid)
"""


@pytest.mark.parametrize(
    ("workers", "arguments", "here"), [("3", [], 1), ("1", [], 5), ("3", ["/bin/false"], 5), ("3", ["/missing"], 5)]
)
def test_the_compile_server_takes_the_work_unless_it_cannot(tmp_path, workers, arguments, here):
    done = python(
        "-W", "error", "-c", COMPILE_SEVERAL, *arguments, TRIDNN_CACHE_DIR=tmp_path, TRIDNN_COMPILE_WORKERS=workers
    )
    launches, compiled_here, server = done.stdout.split()
    assert (launches, int(compiled_here), done.stderr) == ("5", here, "")
    assert not os.path.exists(f"/proc/{server}")
