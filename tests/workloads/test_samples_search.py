"""cuDNN frontend's legacy samples about finding, blocking, caching and saving plans, with the calls that they use."""

import json

import pytest
from building import FLOAT, HALF, INT8, Workload, reference_wgrad
from samples import basic_convolution, conv_bias_act, conv_bias_scale_act, vectorised_convolution
from support.graphs import conv_desc, engine_of, plan_of

import tridnn.frontend as fe

is_nondeterministic = fe.has_numerical_note(fe.NumericalNote.NONDETERMINISTIC)


def heuristics(graph):
    return fe.get_heuristics_list(["heuristics_instant"], graph, is_nondeterministic)[:2]


def fallback(graph):
    return fe.EngineFallbackListBuilder().set_operation_graph(graph).build().fallback_list[:1]


GENERATOR = fe.EngineConfigGenerator([heuristics, fallback])


def check_found(work, expected, technique):
    plans = GENERATOR.find_plan(work.graph(), fe.exceeds_workspace(1 << 20), technique)
    times = [plan.execution_time for plan in plans]
    assert len(plans) == len(GENERATOR.generate_engine_config(work.graph()))
    assert times == sorted(times)
    work.verify(plans[0], expected)


def test_sample_7_find_plan(any_handle):
    check_found(*basic_convolution(any_handle), fe.SamplingTechnique.ONCE)


def test_sample_8_conv_bias_act_with_find_plan(handle):
    work = Workload(handle, HALF)
    check_found(work, conv_bias_act(work), fe.SamplingTechnique.MEDIAN_OF_THREE)


def test_sample_9_get_plan(any_handle):
    work, expected = basic_convolution(any_handle)
    work.verify(GENERATOR.get_plan(work.graph(), is_nondeterministic)[0], expected)


def test_sample_13_a_plan_through_json(any_handle):
    work, expected = conv_bias_scale_act(any_handle)
    plan = work.graph().plan()
    loaded = fe.ExecutionPlanBuilder().set_handle(any_handle).load_from_json(plan.json_representation)
    assert loaded.tag == plan.tag
    work.verify(loaded, expected)


def test_sample_23_errata_block_an_engine_with_one_knob(handle):
    work = Workload(handle, FLOAT, "nchw")
    x, dy = work.input("x", [1, 32, 10, 10]), work.input("y", [1, 32, 8, 8])
    dw = work.wgrad(x, dy, work.tensor("w", [32, 32, 3, 3]), flip=True)
    engine = engine_of(work.graph(), "filter_gradient")
    rule = {"rule_id": "wgrad", "operation": work.graph().tag, "engine": engine.index, "knob": ["stages=1"]}
    shapes = {"input_shape": [1, 32, -1, -1], "shape_format": "NCHW", "filter_shape": [32, 32, 3, 3]}
    errata = fe.Errata.from_json(json.dumps({"version": 1, "rules": [rule | shapes]}))
    (stages,) = (knob for knob in engine.supported_knobs if knob.name == "stages")
    builder = fe.EngineConfigBuilder().set_engine(engine)
    blocked, allowed = (builder.set_knob_choice(stages, stages.min_value + more).build() for more in (0, 1))
    assert fe.filter_configs([blocked, allowed], errata) == [allowed]
    work.verify(plan_of(allowed), {dw: reference_wgrad(work[x], work[dy], dw.shape, flip=True)})


def test_sample_24_int8x4_with_find_plan(handle):
    work = Workload(handle, INT8, "x4")
    check_found(work, vectorised_convolution(work)[1], fe.SamplingTechnique.ONCE)


def test_sample_25_int8x32_on_every_plan_that_errata_leave(handle):
    work = Workload(handle, INT8, "x32")
    w, expected = vectorised_convolution(work, reorder_type=fe.TensorReordering.INT8x32)
    rules = [{"operation": "ConvFwd", "engine": name} for name in ("implicit_gemm", "direct")]
    errata = fe.Errata.from_json(json.dumps({"version": 1, "rules": rules}))
    plans = fe.EngineConfigGenerator().get_plan(work.graph(), errata, max_plans=2)
    assert len(plans) == 2
    for plan in plans:
        assert {"implicit_gemm", "direct"}.isdisjoint(plan.engine_config.engine_names)
        buffers = work.buffers()
        fe.reorder_filter_and_bias_int8x32(handle, w, conv_desc(INT8, flip=True), buffers[w].data, buffers[w].data)
        work.verify(plan, expected, buffers)


def test_sample_26_the_plan_cache(any_handle):
    cache, (first, _), (second, expected) = fe.ExecutionPlanCache("sample"), *map(basic_convolution, [any_handle] * 2)
    plan = GENERATOR.find_plan_and_cache(first.graph(), cache, technique=fe.SamplingTechnique.ONCE)
    assert fe.EngineConfigGenerator([pytest.fail]).find_plan_and_cache(second.graph(), cache) is plan
    second.verify(plan, expected)
