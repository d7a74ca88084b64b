"""Plans for a GPU that is only described, and the promise that a default plan fits it."""

import dataclasses
import logging
import pickle
import types
from unittest import mock

import pytest
import torch
from support.searching import small_graph

import tridnn.frontend as fe
from tridnn.ops.program import device
from tridnn.ops.runtime import compiler

NAMES = ["a100", "h100", "h200", "b200", "l4", "rtx3090", "rtx4090", "rtx5090"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_target_plans_explains_and_saves(name, where):
    handle = fe.Handle.for_target(name)
    g = fe.GraphBuilder(handle)
    x, w = (
        g.input_like(torch.empty(shape, dtype=torch.half, device=where)) for shape in ([8, 64, 9, 9], [64, 64, 3, 3])
    )
    x.conv(w).relu().output()
    plan = g.build().plan()
    assert f"Plan for {handle.description.name} (by its description)" in plan.explain()
    assert ("hopper_conv" in plan.engine_config.engine_names) == (name in ("h100", "h200"))
    assert fe.ExecutionPlanBuilder().set_handle(handle).load_from_json(plan.json_representation) == plan
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_targets_differ_from_each_other_and_from_devices():
    assert len({fe.Handle("cpu"), *map(fe.Handle.for_target, NAMES * 2)}) == len(NAMES) + 1
    config = small_graph(fe.Handle.for_target("a100")).config()
    with pytest.raises(fe.BadParamError, match="is for the target l4, expected the graph's the target a100"):
        fe.ExecutionPlanBuilder().set_handle(fe.Handle.for_target("l4")).set_engine_config(config).build()


@pytest.mark.parametrize(("name", "message"), [("v100", "expected one of a100, h100"), (90, "of type str")])
def test_an_unknown_target(name, message):
    with pytest.raises(fe.BadParamError, match=message):
        fe.Handle.for_target(name)


def test_nothing_runs_on_a_target():
    graph = small_graph(fe.Handle.for_target("a100"))
    plan = graph.plan()
    data = {t: torch.empty_strided(t.dim, t.stride, dtype=torch.half) for t in (*graph.inputs, *graph.outputs)}
    for purpose, attempt in [
        ("executing a plan", lambda: plan(data)),
        ("executing a plan", lambda: plan.execute(fe.VariantPackBuilder().set_data_pointers(data).build())),
        ("binding a plan", lambda: plan.bind(data)),
        ("timing candidates", lambda: graph.plan(tune=True)),
        ("timing candidates", lambda: fe.time_sorted_plan([plan])),
    ]:
        with pytest.raises(fe.NotSupportedError, match=rf"{purpose} needs a device, .*for_target\('a100'\)"):
            attempt()


def estimate(name, function, *shapes):
    g = fe.GraphBuilder(fe.Handle.for_target(name))
    function(*(g.input(shape, torch.half) for shape in shapes)).output()
    return g.build().config().choices[0].microseconds


def test_estimates_follow_the_devices_own_rates():
    copying = {name: estimate(name, lambda x: -x, [2**30]) for name in ("h100", "h200", "l4")}
    assert copying["h100"] / copying["h200"] == pytest.approx(4814 / 3352, rel=0.01)
    assert copying["l4"] / copying["h100"] == pytest.approx(3352 / 300, rel=0.01)
    seconds = estimate("rtx4090", lambda a, b: a @ b, [8192, 8192], [8192, 8192]) / 1e6
    assert 0.5 < 2 * 8192**3 / seconds / 165e12 < 1  # of its data sheet's rate


def described(monkeypatch, **changes):
    h100 = {"name": "NVIDIA H100", "major": 9, "minor": 0, "multi_processor_count": 132, "clock_rate": 1_980_000}
    h100 |= {"shared_memory_per_block_optin": 232_448, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(**h100 | changes))
    monkeypatch.setattr(device, "INTERPRETING", False)
    return device.describe_device.__wrapped__(torch.device("cuda", 0))


def test_a_gpu_is_described_from_its_properties(monkeypatch):
    assert described(monkeypatch) == device.H100


@pytest.mark.gpu
def test_a_target_describes_the_gpu_of_its_name(handle):
    here = handle.description
    if here.name != "NVIDIA H100 80GB HBM3":
        pytest.skip("needs the H100 that the target describes")
    assert dataclasses.replace(here, name=device.H100.name) == device.H100


@pytest.mark.every_triton
@pytest.mark.parametrize(
    ("major", "message"), [(7, r"needs 8\.0 or later"), (19, "ptxas of Triton .* does not know sm_190")]
)
def test_a_gpu_that_triton_cannot_compile_for(monkeypatch, major, message):
    with pytest.raises(fe.NotSupportedError, match=rf"NVIDIA X has compute capability {major}\.0.*{message}"):
        described(monkeypatch, name="NVIDIA X", major=major)


def gated_convolution(g):
    a, b, gate = (g.input([8, 256, 28, 28], torch.float32, [200704, 1, 7168, 256]) for _ in range(3))
    w = g.input([256, 256, 3, 3], torch.half, [2304, 1, 768, 256])
    return (a * gate.sigmoid() + b * (1 - gate.sigmoid())).to(torch.half).conv(w, padding=1)


def product_of_products(g):
    a, b, c, d = (g.input([2048, 2048], torch.float32) for _ in range(4))
    return (a * b).to(torch.half) @ (c * d).to(torch.half)


def gated_gradients(g):
    x, dy, a, b = (g.input([8, 256, 28, 28], torch.float32, [200704, 1, 7168, 256]) for _ in range(4))
    (dy * b + a).to(torch.half).conv_backward_data(g.input([256, 256, 1, 1], torch.half), x.shape).output()
    return (dy * a).to(torch.half).conv_backward_filter((x * b).to(torch.half), [256, 256, 1, 1])


def first_choice_is_planned(name, build):
    g = fe.GraphBuilder(fe.Handle.for_target(name))
    build(g).output()
    graph = g.build()
    return graph.plan().engine_config == graph.config()


@pytest.mark.parametrize("name", ["rtx4090", "rtx5090", "a100", "b200"])
@pytest.mark.parametrize("build", [gated_convolution, product_of_products, gated_gradients])
def test_a_prologues_loads_are_counted(compiler_process, name, build):
    assert compiler_process.submit(first_choice_is_planned, name, build).result()


def plan_despite(fault, failing):
    """The rank of the config that is planned when the first few kernels have this fault, and the warnings."""
    graph, compile_kernel = small_graph(fe.Handle.for_target("a100")), compiler._run_compiler
    configs, seen = fe.get_heuristics_list([fe.HeurMode.A], graph), []

    def faulty(source, *arguments):
        if source.hash() not in seen:
            seen.append(source.hash())
        if seen.index(source.hash()) >= failing:
            return compile_kernel(source, *arguments)
        if fault == "crash":
            raise RuntimeError("PassManager::run failed")
        compiled = compile_kernel(source, *arguments)
        compiled.metadata = compiled.metadata._replace(shared=2**20)
        return compiled

    compiler._binaries.clear()
    with (
        mock.patch.object(compiler, "_run_compiler", faulty),
        mock.patch.object(compiler, "binaries", mock.Mock(load=lambda _: None)),
        mock.patch.object(logging.getLogger("tridnn"), "handle") as logged,
    ):
        try:
            return configs.index(graph.plan().engine_config), [c.args[0].getMessage() for c in logged.call_args_list]
        finally:
            compiler._binaries.clear()


def test_a_plan_moves_on_from_a_kernel_that_does_not_fit(compiler_process):
    assert compiler_process.submit(plan_despite, "size", 1).result() == (1, [])


def test_a_plan_moves_on_from_a_kernel_that_triton_fails_on(compiler_process):
    rank, (warning,) = compiler_process.submit(plan_despite, "crash", 1).result()
    assert rank == 1
    assert "for NVIDIA A100: PassManager::run failed" in warning


def test_when_no_config_compiles(compiler_process):
    with pytest.raises(fe.NotSupportedError, match=r"none of the \d+ configs for ConvFwd .* PassManager::run failed"):
        compiler_process.submit(plan_despite, "crash", 1000).result()
