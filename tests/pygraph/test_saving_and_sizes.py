"""Serialised graphs, device properties, the kernel cache and shape overrides."""

import contextlib
import json
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from attention_programs import attention
from programs import FIXED, script_of
from script import DEVICE, Script
from small_graphs import A, Linear, new_graph, poisoned, whole
from support.damage import damaged

import tridnn.frontend as fe
from benchmarks import pygraph as benchmark
from tridnn.frontend import cudnn
from tridnn.ops.runtime import compiler

SAMPLES = Path(__file__).parents[1] / "golden" / "formats"


def _loaded(saved, **options):
    g = cudnn.pygraph(**options)
    g.deserialize(saved)
    return g


def _h100():
    return cudnn.create_device_properties((SAMPLES / "device.json").read_text())


@pytest.mark.parametrize("title", list(FIXED)[::3])
def test_a_program_survives_its_bytes(evaluator, title):
    script = script_of(cudnn, title)
    script.build()
    first, script.g = script.g, _loaded(script.g.serialize())
    assert (repr(script.g), script.g.key()) == (repr(first), first.key())
    script.check(script.run())


def test_a_loaded_graph_keeps_its_plan(handle):
    g = (linear := Linear()).g
    g.create_execution_plans(A)
    g.build_plan_at_index(1)
    loaded = cudnn.pygraph()
    loaded.deserialize(cudnn.create_handle(), bytes(g.serialize()))
    assert loaded.get_plan_name_at_index(0) == g.get_plan_name_at_index(1)
    linear.check(loaded)
    with pytest.raises(RuntimeError, match="has operations already"):
        loaded.deserialize(g.serialize())


def test_the_json_restores_only_the_structure(handle):
    loaded = _loaded(repr((linear := Linear()).g))
    assert loaded.get_execution_plan_count() == 0
    loaded.build(A)
    linear.check(loaded)


def test_the_key_leaves_sizes_out_under_dynamic_shapes():
    assert Linear(32).g.key() == Linear(32).g.key() != Linear(48).g.key()
    dynamic = {"is_dynamic_shape_enabled": True}
    assert Linear(32, **dynamic).g.key() == Linear(48, **dynamic).g.key()


def test_device_properties_round_trip():
    text = cudnn.create_device_properties(0).serialize()
    assert cudnn.create_device_properties(text).serialize() == text
    assert _h100().description == fe.Handle.for_target("h100").description


def test_the_stored_sample_runs(handle):
    """It was built for an H100, and anywhere else is planned again."""
    Linear().check(_loaded((SAMPLES / "pygraph.json").read_bytes()))


_READERS = {
    "pygraph.json": _loaded,
    "kernels.json": lambda text: cudnn.create_kernel_cache().deserialize(text.decode(errors="replace")),
    "device.json": lambda text: cudnn.create_device_properties(text.decode(errors="replace")),
}


@pytest.mark.parametrize("name", _READERS)
def test_a_damaged_file_loads_or_says_why(evaluator, name):
    text, loaded = (SAMPLES / name).read_bytes(), 0
    _READERS[name](text)
    for seed in range(300):
        with contextlib.suppress(RuntimeError, ValueError, cudnn.cudnnGraphNotSupportedError):
            _READERS[name](damaged(text, random.Random(seed)))
            loaded += 1
    assert loaded < 300


def _without_a_compiler():
    """And without the kernels in tridnn's own caches."""
    return mock.patch.multiple(compiler, _cached=lambda key: None, _compile=mock.Mock(side_effect=AssertionError))


def _reload_for_an_h100():
    """The names of the plan as it was built, as it was loaded, and from a loaded cache at another size."""
    cache, loaded_cache = cudnn.create_kernel_cache(), cudnn.create_kernel_cache()
    g = Linear(640, 64, 64, device_property=_h100(), kernel_cache=cache).g
    g.build(A)
    loaded_cache.deserialize(cache.serialize())
    with _without_a_compiler():
        loaded = _loaded(g.serialize(), device_property=_h100())
        (other := Linear(648, 64, 64, device_property=_h100(), kernel_cache=loaded_cache).g).build(A)
    return [each.get_plan_name_at_index(0) for each in (g, loaded, other)]


def test_saved_kernels_are_not_compiled_again(compiler_process):
    assert len(set(compiler_process.submit(_reload_for_an_h100).result())) == 1


def _build_other_sizes(title):
    program, options = benchmark.PROGRAMS[title], {"device_property": _h100()}
    cache = cudnn.create_kernel_cache()
    benchmark.built(cudnn, program, benchmark.FIRST, kernel_cache=cache, **options)
    with _without_a_compiler():
        return [
            benchmark.built(cudnn, program, sizes, kernel_cache=cache, **options)[0].key() for sizes in benchmark.LATER
        ]


@pytest.mark.parametrize("title", benchmark.PROGRAMS)
def test_other_sizes_compile_nothing_under_a_kernel_cache(compiler_process, title):
    assert len(set(compiler_process.submit(_build_other_sizes, title).result())) == 1


def _fp8_plans(compute_types):
    cache, names = cudnn.create_kernel_cache(), []
    for compute_type in compute_types:
        g = cudnn.pygraph(compute_data_type=cudnn.data_type[compute_type], kernel_cache=cache, device_property=_h100())
        a, b = (
            g.tensor(dim=[1, 2048, 2048], stride=[2048**2, *strides], data_type=cudnn.data_type.FP8_E4M3)
            for strides in ([2048, 1], [1, 2048])
        )
        g.matmul(a, b).set_output(True).set_data_type(cudnn.data_type.BFLOAT16)
        g.build(A)
        names.append(g.get_plan_name_at_index(0))
    return names


def test_a_kernel_cache_does_not_pass_the_fp8_instructions_on(compiler_process):
    fast, exact = compiler_process.submit(_fp8_plans, ["FAST_FLOAT_FOR_FP8", "FLOAT"]).result()
    assert "fp8=1" in fast
    assert "fp8=1" not in exact


def test_a_filled_cache_takes_no_other(handle):
    cache = cudnn.create_kernel_cache()
    Linear(kernel_cache=cache).check()
    with pytest.raises(RuntimeError, match="filled already"):
        cache.deserialize(cache.serialize())


def test_shared_kernels_are_right_at_every_size(handle):
    cache = cudnn.create_kernel_cache()
    for rows in (300, 2, 1, 77, 1500, 299):
        (linear := Linear(rows, 64, 64, kernel_cache=cache)).check()
        linear.check(_loaded(linear.g.serialize()))


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_shared_attention_is_right_at_every_length(backward):
    cache = cudnn.create_kernel_cache()
    for lengths in ((512, 512), (300, 333), (1, 700), (40, 56), (900, 1030)):
        script = Script(cudnn, 0, kernel_cache=cache)
        attention(script, backward=backward, lengths=lengths, sizes=(64, 64), band="bottom right")
        script.build()
        script.check(script.run())


@pytest.mark.parametrize("title", list(benchmark.PROGRAMS)[: None if DEVICE == "cuda" else 0])
def test_shared_kernels_agree_with_a_graphs_own(title):
    cache = cudnn.create_kernel_cache()
    for sizes in (benchmark.FIRST, *benchmark.LATER[3:6]):
        g, tensors = benchmark.built(cudnn, benchmark.PROGRAMS[title], sizes, kernel_cache=cache)
        own, _ = benchmark.built(cudnn, benchmark.PROGRAMS[title], sizes)
        data = {t.get_uid(): x.uniform_(0, 0.5) for t, x in benchmark.buffers_for(cudnn, tensors).items()}
        expected = {uid: x.clone() for uid, x in data.items()}
        g.execute(data)
        own.execute(expected)
        for uid, x in expected.items():
            torch.testing.assert_close(data[uid], x, rtol=0, atol=float(x.abs().max()) / 64)


def test_overrides_reach_a_virtual_tensor_whose_dim_was_set(handle):
    g, x, y = new_graph(is_override_shape_enabled=True), whole(3, 16), poisoned(3, 16)
    g.relu(g.neg(g.tensor([8, 16], uid=1)).set_dim([8, 16]).set_stride([16, 1])).set_output(True).set_uid(2)
    g.execute({1: x, 2: y}, 0, None, [1, 2], [x.shape] * 2, [x.stride()] * 2)
    assert torch.equal(y, (-x).relu())


def test_overrides(handle):
    g = (linear := Linear(is_override_shape_enabled=True)).g
    g.build(A)
    for rows in (5, 100, 32, 5):
        a, b, y = whole(1, rows, 16, dtype=torch.half), linear.arrays[1], poisoned(1, rows, 16, dtype=torch.half)
        sizes = {"override_uids": [1, 3], "override_shapes": [a.shape, y.shape]}
        sizes["override_strides"] = [a.stride(), y.stride()]
        for run in (g.execute, lambda data, workspace, **sizes: g.execute_plan_at_index(data, workspace, 0, **sizes)):
            run({1: a, 2: b, 3: y.zero_()}, poisoned(g.get_workspace_size(**sizes)), **sizes)
            assert torch.equal(y, (a.float() @ b.float()).relu().half())
    linear.check()
    with pytest.raises(ValueError, match="differ in length"):
        g.execute(linear.pack(), 0, override_uids=[1])
    with pytest.raises(RuntimeError, match="no tensor with the uid 77"):
        g.execute(linear.pack(), 0, None, [77], [[1]], [[1]])
    assert json.loads(repr(g))["context"]["is_override_shape_enabled"]
